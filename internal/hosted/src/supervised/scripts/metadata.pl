# Reads and sets the metadata of files.

sub AT_FDCWD() { -100 }
sub AT_SYMLINK_NOFOLLOW() { 0x100 }

# The parts of a mode.
sub S_IFMT() { 0170000 }
sub S_IFIFO() { 0010000 }
sub S_IFDIR() { 0040000 }
sub S_IFREG() { 0100000 }
sub S_IFLNK() { 0120000 }
sub S_ISVTX() { 01000 }
sub S_IRWXU() { 0700 }
sub PERMISSION_BITS() { 07777 }

# Indices into the list that `stat` returns.
sub ST_DEV() { 0 }
sub ST_INO() { 1 }
sub ST_MODE() { 2 }
sub ST_NLINK() { 3 }
sub ST_UID() { 4 }
sub ST_GID() { 5 }
sub ST_SIZE() { 7 }
sub ST_MTIME() { 9 }
sub ST_CTIME() { 10 }

sub type_of { return $_[0] & S_IFMT }

sub permissions_of { return $_[0] & PERMISSION_BITS }

# False for a symlink to a folder.
sub is_real_folder { return lstat($_[0]) && -d _ }

# This and `set_mtime` change a symlink itself, where Perl's `chown` and `utime` would change its target.
sub set_owner {
    my ($path, $uid, $gid) = @_;
    return sys(fchownat => AT_FDCWD, "$path", 0 + $uid, 0 + $gid, AT_SYMLINK_NOFOLLOW) == 0;
}

# Sets the access time too.
sub set_mtime {
    my ($path, $seconds, $nanoseconds) = @_;
    my $timespec = pack 'q q', $seconds, $nanoseconds;
    return sys(utimensat => AT_FDCWD, "$path", $timespec . $timespec, AT_SYMLINK_NOFOLLOW) == 0;
}
