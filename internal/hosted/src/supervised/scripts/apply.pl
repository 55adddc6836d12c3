# Makes the changes that pack.pl printed, and passes on the mounts that it left out.

my %time_of;

sub remove {
    my ($path) = @_;
    lstat $path or return;
    return unlink($path) || fail() if !-d _;
    remove("$path/$_") for names_in($path);
    rmdir $path or fail();
}

# Whether the path leads through no link. One may have taken the place of a folder whose entries are to go.
sub is_plain {
    my $parent = parent_of($_[0]) =~ s{/\z}{}r;
    return !length($parent) || lstat($parent) && -d _ && is_plain($parent);
}

my ($type, $facts) = receive_into();
while ($type ne 'z') {
    if ($type eq 'l') { write_all(\*STDOUT, "$facts\0"); ($type, $facts) = receive_into(); next }
    my ($path, @rest) = $type eq 'x' ? $facts : unpack '(N/a*)*', $facts;
    my ($parent, $was) = (parent_of($path), $type);
    if (!is_plain($path)) { $type eq 'x' or fail(20); ($type, $facts) = receive_into(); next }
    $time_of{$parent} //= (stat $parent)[9];
    my ($mode, $uid, $gid, $time, $target, %attributes) = $type eq 'e' ? @rest : (0);
    my ($kind, $file) = $mode >> 12;
    remove($path) unless $kind == 4 && lstat($path) && -d _;
    $type eq 'x' || ($type eq 'h' ? link($rest[0], $path)
        : $kind == 4 ? -d $path || mkdir($path)
        : $kind == 8 ? ($file = create($path))
        : $kind == 10 ? symlink($target, $path)
        : sys(mknodat => -100, "$path", 010600, 0) == 0) or fail();
    ($type, $facts) = receive_into($file);
    next if $was ne 'e';
    give($path, $uid, $gid) && ($kind == 10 || chmod $mode & 07777, $path) or fail();
    sys(lsetxattr => "$path", "$_", "$attributes{$_}", length $attributes{$_}, 0) == 0 or fail() for keys %attributes;
    $kind == 4 ? ($time_of{"$path/"} = $time) : sys(utimensat => -100, "$path", pack('q4', ($time, 0) x 2), 0x100);
}
utime $time_of{$_}, $time_of{$_}, $_ for keys %time_of;
# A service may save the disk as it is.
sys('sync');
