# Reports the changes under a folder, with inotify. Argument: FOLDER.

sub FRAME_CREATED() { 'c' }
sub FRAME_MODIFIED() { 'm' }
sub FRAME_REMOVED() { 'd' }
sub FRAME_OVERFLOWED() { 'v' }

sub IN_MODIFY() { 0x2 }
sub IN_ATTRIB() { 0x4 }
sub IN_MOVED_FROM() { 0x40 }
sub IN_MOVED_TO() { 0x80 }
sub IN_CREATE() { 0x100 }
sub IN_DELETE() { 0x200 }
sub IN_DELETE_SELF() { 0x400 }
sub IN_MOVE_SELF() { 0x800 }
sub IN_Q_OVERFLOW() { 0x4000 }
sub IN_IGNORED() { 0x8000 }
sub IN_ONLYDIR() { 0x1000000 }
sub IN_EXCL_UNLINK() { 0x4000000 }
sub IN_ISDIR() { 0x40000000 }

sub ENTRY_CAME() { IN_CREATE | IN_MOVED_TO }
sub ENTRY_WENT() { IN_DELETE | IN_MOVED_FROM }
sub FOLDER_WENT() { IN_DELETE_SELF | IN_MOVE_SELF }
sub WATCH_MASK() { IN_MODIFY | IN_ATTRIB | ENTRY_CAME | ENTRY_WENT | FOLDER_WENT | IN_ONLYDIR | IN_EXCL_UNLINK }

my ($root) = @ARGV;
my $inotify_fd;
my $root_watch;
# inotify watches one folder at a time, and names each watch by a number.
my %folder_by_watch;
# The two events of a rename share a cookie. This is that of the last scratch file to replace a file.
my $replacing_cookie;

sub open_inotify {
    $inotify_fd = sys(inotify_init1 => 0);
    die "cannot watch: $!\n" if $inotify_fd < 0;
    open my $inotify, '<&=', $inotify_fd or die "cannot watch: $!\n";
    binmode $inotify;
    return $inotify;
}

sub path_in {
    my ($folder, $name) = @_;
    return $folder eq '/' ? "/$name" : "$folder/$name";
}

# Returns the watch's number, or undef if the folder has gone or cannot be read.
sub watch_folder {
    my ($folder) = @_;
    my $watch = sys(inotify_add_watch => $inotify_fd, "$folder", WATCH_MASK);
    die "the limits under fs.inotify allow no more watches\n" if $watch < 0 && $! == ENOSPC;
    return undef if $watch < 0;
    $folder_by_watch{$watch} = $folder;
    return $watch;
}

# A new folder may fill before its watch is set, so with `is_new` what it holds is reported too.
sub watch_tree {
    my ($top, %options) = @_;
    my @folders = ($top);
    while (defined(my $folder = pop @folders)) {
        watch_folder($folder) // next;
        for my $name (grep { !is_scratch_name($_) } names_in($folder)) {
            my $path = path_in($folder, $name);
            send_frame(FRAME_CREATED, $path) if $options{is_new};
            push @folders, $path if is_real_folder($path);
        }
    }
}

# A watch follows a folder that is moved, and would report it under its old path.
sub unwatch_tree {
    my ($top) = @_;
    for my $watch (keys %folder_by_watch) {
        next if index("$folder_by_watch{$watch}/", "$top/") != 0;
        delete $folder_by_watch{$watch};
        sys(inotify_rm_watch => $inotify_fd, 0 + $watch);
    }
}

sub report_change {
    my ($path, $mask, $cookie) = @_;
    my $is_replacement = $mask & IN_MOVED_TO && $cookie == $replacing_cookie;
    if ($mask & ENTRY_WENT) {
        send_frame(FRAME_REMOVED, $path);
        unwatch_tree($path) if $mask & IN_ISDIR && $mask & IN_MOVED_FROM;
    } elsif ($mask & ENTRY_CAME && !$is_replacement) {
        send_frame(FRAME_CREATED, $path);
        watch_tree($path, is_new => 1) if $mask & IN_ISDIR;
    } else {
        send_frame(FRAME_MODIFIED, $path);
    }
}

sub handle_event {
    my ($watch, $mask, $cookie, $name) = @_;
    if ($mask & IN_Q_OVERFLOW) {
        # The lost events may have told of new folders.
        watch_tree($root);
        return send_frame(FRAME_OVERFLOWED, $root);
    }
    if ($watch == $root_watch && $mask & FOLDER_WENT) {
        send_frame(FRAME_REMOVED, $root);
        exit 0;
    }
    delete $folder_by_watch{$watch} if $mask & IN_IGNORED;
    my $folder = $folder_by_watch{$watch};
    # An event with no name is about a watched folder itself, whose parent reports it too.
    return if !length $name || !defined $folder;
    $replacing_cookie = $cookie if $mask & IN_MOVED_FROM && is_replacing_name($name);
    report_change(path_in($folder, $name), $mask, $cookie) if !is_scratch_name($name);
}

my $inotify = open_inotify();
$root_watch = watch_folder($root) // die "$!\n";
watch_tree($root);
send_frame(FRAME_REPLY);
while (sysread $inotify, my $events, CHUNK_BYTES) {
    # Each `struct inotify_event` gives the four arguments of `handle_event`.
    my @values = unpack '(i L L L/Z)*', $events;
    handle_event(splice @values, 0, 4) while @values;
}
