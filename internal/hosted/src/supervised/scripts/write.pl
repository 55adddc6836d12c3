# Replaces one file's content, all or nothing. Arguments: PATH [MODE].

# The kernel's own limit.
sub MAX_SYMLINKS() { 40 }
sub DEFAULT_FILE_MODE() { 0644 }

# Returns the `stat` of the file that is there now, or nothing. Fails if that file cannot be written.
sub stat_writable {
    my ($path) = @_;
    my @stat = stat $path;
    fail() if !@stat && $! != ENOENT;
    fail(EISDIR) if -d _ || $path =~ m{/\z};
    fail(EINVAL) if @stat && !-f _;
    fail(EACCES) if @stat && !-w _;
    return @stat;
}

# A rename would replace a symlink, where a write goes to its target.
sub follow_symlinks {
    my ($path) = @_;
    for (1 .. MAX_SYMLINKS) {
        my $target = readlink($path) // last;
        $path = $target =~ m{\A/} ? $target : parent_of($path) . $target;
    }
    return $path;
}

sub write_new_file {
    my ($path, $mode) = @_;
    my $scratch = scratch_path_in(parent_of($path), 0);
    my $file = create_file($scratch) or fail();
    receive_content($file);
    chmod $mode // DEFAULT_FILE_MODE, $file or fail();
    rename $scratch, $path or fail();
}

sub copy_in_place {
    my ($source, $path, $mode) = @_;
    sysopen my $file, $path, O_WRONLY or fail();
    binmode $file;
    fail() if defined $mode && !chmod($mode, $file);
    sysseek $source, 0, 0;
    while (sysread $source, my $data, CHUNK_BYTES) {
        write_all($file, $data) or fail();
    }
    truncate $file, -s $source or fail();
}

# A file that has other names, is in a folder that the user cannot write to, or has an owner that the user cannot
# give a new file, is written in place. Even then all of the content has arrived before the file is touched.
sub replace_file {
    my ($path, $mode, @old) = @_;
    my $scratch = scratch_path_in(parent_of($path), 1);
    my $file = create_file($scratch);
    my $can_rename = $file && $old[ST_NLINK] == 1 && chown($old[ST_UID], $old[ST_GID], $file);
    $file ||= create_file(scratch_path_in('/tmp/', 1)) || fail();
    receive_content($file);
    return if $can_rename && chmod($mode // permissions_of($old[ST_MODE]), $file) && rename($scratch, $path);
    copy_in_place($file, $path, $mode);
}

my ($given_path, $mode) = @ARGV;
my @old = stat_writable($given_path);
my $path = follow_symlinks($given_path);
make_folder(parent_of($path)) or fail();
if (@old) {
    replace_file($path, $mode, @old);
} else {
    write_new_file($path, $mode);
}
