# Reports the changes under a folder, with inotify: FOLDER.

my ($root) = @ARGV;
my ($MOVED_FROM, $MOVED_TO, $CREATE, $DELETE, $SELF) = (0x40, 0x80, 0x100, 0x200, 0xc00);
my ($OVERFLOW, $IGNORED, $IS_FOLDER) = (0x4000, 0x8000, 0x40000000);
# Those, changes of content and of metadata, only on a folder, and not of what is unlinked.
my $WANTED = 0xfc6 | 0x5000000;
my $descriptor = sys(inotify_init1 => 0);
$descriptor >= 0 and open my $inotify, '<&=', $descriptor or die "cannot watch: $!\n";
binmode $inotify;
my (%folders, $replacing);

sub inside { return $_[0] eq '/' ? "/$_[1]" : "$_[0]/$_[1]" }

sub is_scratch { return $_[0] =~ /\A\.sandkit-(?:creating|replacing)-/ }

sub add {
    my $number = sys(inotify_add_watch => $descriptor, "$_[0]", $WANTED);
    die "the limits under fs.inotify allow no more watches\n" if $number < 0 && $! == 28;
    return $number < 0 ? undef : ($folders{$number} = $_[0]) && $number;
}

# A new folder may fill before its watch is set, so with $announce what it holds is reported too.
sub add_below {
    my ($announce, @ahead) = @_;
    while (defined(my $folder = pop @ahead)) {
        add($folder) // next;
        for my $path (map { inside($folder, $_) } grep { !is_scratch($_) } names_in($folder)) {
            say_frame('c', $path) if $announce;
            push @ahead, $path if lstat($path) && -d _;
        }
    }
}

my $top = add($root) // die "$!\n";
add_below(0, $root);
say_frame('r');
while (sysread $inotify, my $notices, 1 << 16) {
    my @notices = unpack '(i L L L/Z)*', $notices;
    while (my ($number, $flags, $cookie, $name) = splice @notices, 0, 4) {
        if ($flags & $OVERFLOW) { add_below(0, $root); say_frame('v', $root); next }
        if ($number == $top && $flags & $SELF) { say_frame('d', $root); exit 0 }
        delete $folders{$number} if $flags & $IGNORED;
        next unless length $name && defined $folders{$number};
        $replacing = $cookie if $flags & $MOVED_FROM && $name =~ /\A\.sandkit-replacing-/;
        next if is_scratch($name);
        my $path = inside($folders{$number}, $name);
        my $is_new = $flags & $CREATE || $flags & $MOVED_TO && $cookie != $replacing;
        say_frame($flags & ($DELETE | $MOVED_FROM) ? 'd' : $is_new ? 'c' : 'm', $path);
        next unless $flags & $IS_FOLDER;
        add_below(1, $path) if $is_new;
        next unless $flags & $MOVED_FROM;
        for my $moved (grep { index("$folders{$_}/", "$path/") == 0 } keys %folders) {
            delete $folders{$moved};
            sys(inotify_rm_watch => $descriptor, 0 + $moved);
        }
    }
}
