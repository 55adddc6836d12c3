# Lists a tree for a workspace's save, with the content of the files that have changed since a cursor:
# FOLDER SINCE ALL_CHANGED WITH_CONTENT PATH... A PATH is `-` and a path to skip, or `+` and one that counts as changed.

my ($root, $since, $all_changed, $with_content, @paths) = @ARGV;
my %marks = map { substr($_, 1) => substr($_, 0, 1) } @paths;
my ($ENOENT, $EACCES, $ENOTDIR, $ENAMETOOLONG) = (2, 13, 20, 36);
# The client reads the files past these limits itself, once it knows that the workspace has room.
my ($MAX_FILE_BYTES, $room) = (16 << 20, 1 << 30);
# A cursor is a time in microseconds. The kernel stamps files from a clock that lags by up to a tick.
my $CLOCK_LAG = 20_000;
my $started = "\0" x 16;
sys(clock_gettime => 0, $started);

sub microseconds { return $_[0] * 1_000_000 + int($_[1] / 1000) }

# Perl's own `lstat` has only whole seconds. The times here are pairs of seconds and nanoseconds.
sub facts {
    my $buffer = "\0" x 256;
    sys(statx => -100, "$_[0]", 0x100, 0x7ff, $buffer) == 0 or return;
    my ($mode, $size, @times) = unpack 'x28 S x10 Q x48 q L x4 q L', $buffer;
    return { mode => $mode, size => $size, ctime => [@times[0, 1]], mtime => [@times[2, 3]] };
}

sub report_failure {
    my ($path) = @_;
    return if $! == $ENOENT || $! == $ENOTDIR;
    length $path && ($! == $EACCES || $! == $ENAMETOOLONG) or die "$!\n";
    print frame('u', $path);
}

sub has_new_ctime {
    my ($seconds, $nanoseconds) = @{ $_[0]{ctime} };
    # A file system that keeps whole seconds rounds down.
    return length $since && microseconds($seconds, $nanoseconds) + ($nanoseconds ? $CLOCK_LAG : 2_000_000) >= $since;
}

# Prints the entry and any content, and returns whether the path is a folder.
sub report {
    my ($path, $facts, $is_changed) = @_;
    my $type = $facts->{mode} >> 12;
    my ($content, $file) = ($type == 8 && $is_changed ? 'changed' : 'unchanged');
    if ($content eq 'changed' && $with_content && $facts->{size} <= $MAX_FILE_BYTES && $facts->{size} <= $room) {
        # O_NONBLOCK, in case a pipe has taken the file's place.
        sysopen $file, "$root/$path", 04000 or do { report_failure($path); return 0 };
        $content = 'follows';
        $room -= $facts->{size};
    }
    my $target = $type == 10 ? readlink("$root/$path") // return 0 : '';
    print frame('e', pack('L> Q> q> L>', @$facts{qw(mode size)}, @{$facts->{mtime}}) . fields($content, $path, $target));
    my $chunk;
    print frame('d', $chunk) while $file && (sysread($file, $chunk, 1 << 18) // die "$!\n");
    return $type == 4;
}

my $top = facts($root);
report_failure('') unless $top;
my @ahead = $top && $top->{mode} >> 12 == 4 ? (['', $all_changed, has_new_ctime($top)]) : ();
while (my $next = pop @ahead) {
    my ($folder, $is_folder_changed, $has_folder_new_ctime) = @$next;
    opendir my $names, "$root/$folder" or do { report_failure($folder); next };
    for my $name (grep { $_ ne '.' && $_ ne '..' } readdir $names) {
        my $path = length $folder ? "$folder/$name" : $name;
        next if $marks{$path} eq '-';
        my $facts = facts("$root/$path") or do { report_failure($path); next };
        # The files in a folder that was moved keep their ctimes, but that folder and its parent both get a new one.
        my $has_new_ctime = has_new_ctime($facts);
        my $is_suspect = $has_new_ctime && ($facts->{mode} >> 12 != 4 || $has_folder_new_ctime);
        my $is_changed = $is_folder_changed || $marks{$path} eq '+' || $is_suspect;
        push @ahead, [$path, $is_changed, $has_new_ctime] if report($path, $facts, $is_changed);
    }
}
print frame('r', microseconds(unpack 'q q', $started));
close STDOUT or die "cannot print: $!\n";
