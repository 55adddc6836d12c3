# For the scripts that copy a whole sandbox: visits every path that a snapshot holds.

sub mount_points {
    open my $mountinfo, '<', '/proc/self/mountinfo' or die "cannot list the mounts: $!\n";
    my @mount_points;
    while (my $line = <$mountinfo>) {
        my ($id, $parent_id, $device, $source_root, $mount_point) = split / /, $line;
        # The kernel writes white space and backslashes in octal.
        push @mount_points, $mount_point =~ s/\\(\d{3})/chr oct $1/ger;
    }
    return @mount_points;
}

my @MOUNT_POINTS = mount_points();
# These belong to one machine, and would be wrong on another.
my @MACHINE_PATHS = qw(/run /etc/hosts /etc/hostname /etc/resolv.conf /etc/machine-id);
my %IS_LEFT_OUT = map { ($_, 1) } STATE_FOLDER, @MOUNT_POINTS, @MACHINE_PATHS;

# Calls $visit with each path and its `lstat`, a folder before its entries. Sockets and devices are left out.
sub walk_sandbox {
    my ($visit) = @_;
    my @folders = ('');
    while (defined(my $folder = pop @folders)) {
        for my $path (grep { !$IS_LEFT_OUT{$_} } map { "$folder/$_" } names_in("$folder/")) {
            my @stat = lstat $path or next;
            push @folders, $path if -d _;
            $visit->($path, \@stat) if -d _ || -f _ || -l _ || -p _;
        }
    }
}

# What two sandboxes compare to tell whether a path is the same in both. A folder's size depends on its history.
sub fingerprint {
    my ($stat) = @_;
    my @values = @$stat[ST_MODE, ST_UID, ST_GID, ST_MTIME];
    push @values, $stat->[ST_SIZE] if type_of($stat->[ST_MODE]) != S_IFDIR;
    return join ' ', @values;
}
