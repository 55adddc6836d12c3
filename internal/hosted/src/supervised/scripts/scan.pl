# Lists a tree for a workspace's save, with the content of the files that have changed since a cursor.
#
# Arguments: FOLDER CURSOR ALL_CHANGED WITH_CONTENT MARKED_PATH... A cursor is a time in microseconds, or empty.

sub FRAME_SCANNED_ENTRY() { 'e' }
sub FRAME_UNREADABLE() { 'u' }

# The first character of a MARKED_PATH.
sub MARK_SKIPPED() { '-' }
sub MARK_CHANGED() { '+' }

sub STATX_BASIC_STATS() { 0x7ff }
sub STATX_BYTES() { 256 }
# Picks the mode, the size, the ctime and the mtime out of `struct statx`, by their offsets.
sub STATX_LAYOUT() { '@28 S @40 Q @96 q L @112 q L' }

# The client reads the files past these limits itself, once it knows that the workspace has room.
sub MAX_FILE_BYTES() { 16 * 1024 * 1024 }
sub MAX_TOTAL_BYTES() { 1024 * 1024 * 1024 }
sub DATA_BYTES_PER_FRAME() { 256 * 1024 }

# The kernel stamps files from a clock that lags by up to a tick.
sub CLOCK_LAG_MICROSECONDS() { 20_000 }
# A file system that keeps whole seconds rounds down.
sub ROUNDING_MICROSECONDS() { 2_000_000 }

my ($root, $cursor, $is_all_changed, $with_content, @marked_paths) = @ARGV;
my %mark_by_path = map { (substr($_, 1), substr($_, 0, 1)) } @marked_paths;
my $content_room = MAX_TOTAL_BYTES;

sub microseconds {
    my ($seconds, $nanoseconds) = @_;
    return $seconds * 1_000_000 + int($nanoseconds / 1000);
}

# Perl's own `lstat` has only whole seconds. Returns nothing on failure, with the cause in $!.
sub read_metadata {
    my ($path) = @_;
    my $statx = "\0" x STATX_BYTES;
    sys(statx => AT_FDCWD, "$path", AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, $statx) == 0 or return;
    my %metadata;
    @metadata{qw(mode size ctime ctime_nanoseconds mtime mtime_nanoseconds)} = unpack STATX_LAYOUT, $statx;
    return \%metadata;
}

sub is_folder { return type_of($_[0]{mode}) == S_IFDIR }

sub has_new_ctime {
    my ($metadata) = @_;
    return 0 if !length $cursor;
    my $margin = $metadata->{ctime_nanoseconds} ? CLOCK_LAG_MICROSECONDS : ROUNDING_MICROSECONDS;
    return microseconds($metadata->{ctime}, $metadata->{ctime_nanoseconds}) + $margin >= $cursor;
}

# Deals with the error in $!. A path that has just gone is simply not listed.
sub report_failure {
    my ($path) = @_;
    return if $! == ENOENT || $! == ENOTDIR;
    my $is_only_this_path = length $path && ($! == EACCES || $! == ENAMETOOLONG);
    die "$!\n" if !$is_only_this_path;
    print encode_frame(FRAME_UNREADABLE, $path);
}

sub print_entry {
    my ($path, $metadata, $content_state) = @_;
    my $link_target = '';
    if (type_of($metadata->{mode}) == S_IFLNK) {
        $link_target = readlink("$root/$path") // return;
    }
    my $numbers = pack 'L> Q> q> L>', @$metadata{qw(mode size mtime mtime_nanoseconds)};
    print encode_frame(FRAME_SCANNED_ENTRY, $numbers . encode_fields($content_state, $path, $link_target));
}

sub print_changed_file {
    my ($path, $metadata) = @_;
    my $fits = $metadata->{size} <= MAX_FILE_BYTES && $metadata->{size} <= $content_room;
    return print_entry($path, $metadata, 'changed') if !$with_content || !$fits;
    # O_NONBLOCK, in case a FIFO has just taken the file's place.
    sysopen my $file, "$root/$path", O_NONBLOCK or return report_failure($path);
    $content_room -= $metadata->{size};
    print_entry($path, $metadata, 'follows');
    while (sysread($file, my $data, DATA_BYTES_PER_FRAME) // die "$!\n") {
        print encode_frame(FRAME_DATA, $data);
    }
}

# Prints a path. If it is a folder, returns what `scan_folder` needs to know of it.
sub scan_path {
    my ($path, $parent) = @_;
    my $mark = $mark_by_path{$path} // '';
    return if $mark eq MARK_SKIPPED;
    my $metadata = read_metadata("$root/$path");
    if (!$metadata) {
        report_failure($path);
        return;
    }
    my $has_new_ctime = has_new_ctime($metadata);
    my $is_changed = $parent->{is_changed} || $mark eq MARK_CHANGED;
    if (type_of($metadata->{mode}) == S_IFREG && ($is_changed || $has_new_ctime)) {
        print_changed_file($path, $metadata);
        return;
    }
    print_entry($path, $metadata, 'unchanged');
    return if !is_folder($metadata);
    # The files in a folder that was moved keep their ctimes, but that folder and its parent both get a new one.
    my $may_have_moved = $has_new_ctime && $parent->{has_new_ctime};
    return { path => $path, is_changed => $is_changed || $may_have_moved, has_new_ctime => $has_new_ctime };
}

# Prints a folder's entries, and returns its subfolders.
sub scan_folder {
    my ($folder) = @_;
    my $listing;
    if (!opendir $listing, "$root/$folder->{path}") {
        report_failure($folder->{path});
        return;
    }
    my $prefix = length $folder->{path} ? "$folder->{path}/" : '';
    my @names = grep { $_ ne '.' && $_ ne '..' } readdir $listing;
    return map { scan_path("$prefix$_", $folder) } @names;
}

sub scan_tree {
    my $metadata = read_metadata($root) or return report_failure('');
    return if !is_folder($metadata);
    my @folders = ({ path => '', is_changed => $is_all_changed, has_new_ctime => has_new_ctime($metadata) });
    while (my $folder = pop @folders) {
        push @folders, scan_folder($folder);
    }
}

# The time before the scan, so that the next scan sees whatever changes during this one.
my $next_cursor = microseconds(read_clock(CLOCK_REALTIME));
scan_tree();
print encode_frame(FRAME_REPLY, $next_cursor);
close STDOUT or die "cannot print: $!\n";
