# Merges a tree into a folder: FOLDER [KEEP_OWNERS].

my ($root, $keeps_owners) = @ARGV;
my @folders;

sub stamp { sys(utimensat => -100, "$_[0]", pack('q4', ($_[1], $_[2]) x 2), 0x100) == 0 or fail() }

make_folder($root) or fail();
my ($type, $facts) = receive_into();
while ($type eq 'e') {
    my ($name, $kind, $mode, $uid, $gid, $seconds, $nanos, $target) = unpack '(N/a*)*', $facts;
    my ($path, $file) = "$root/$name";
    if ($kind eq 'folder') {
        make_folder($path) && (!$keeps_owners || give("$path/.", $uid, $gid)) or fail();
        chmod 0700 | (stat $path)[2] & 07777, $path;
        push @folders, [$path, $mode, $seconds, $nanos] if $keeps_owners || -o $path;
        ($type, $facts) = receive_into();
        next;
    }
    scratch_beside($path, scalar lstat $path);
    $kind eq 'link' ? symlink $target, $scratch : ($file = create($scratch)) or fail();
    ($type, $facts) = receive_into($file);
    !$keeps_owners || give($scratch, $uid, $gid) or fail();
    !$file || chmod $mode, $file or fail();
    stamp($scratch, $seconds, $nanos);
    rename $scratch, $path or fail();
}
for (reverse @folders) {
    my ($path, $mode, @time) = @$_;
    stamp("$path/.", @time);
    chmod $mode, $path or fail();
}
