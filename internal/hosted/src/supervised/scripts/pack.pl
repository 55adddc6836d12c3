# Reads another sandbox's survey on stdin, and prints the changes that make its files the same as this sandbox's.

sub LOCK_EX() { 2 }
# The kernel's limit, for a value and for a list of names.
sub XATTR_SIZE_MAX() { 65536 }
sub DATA_BYTES_PER_FRAME() { 1024 * 1024 }
sub LOCK_FILE() { STATE_FOLDER . '/turn' }
sub SPOOL_FILE() { STATE_FOLDER . '/changes' }

# The other sandbox's fingerprint for each path. The walk deletes those that it meets, which leaves the paths to remove.
my %their_fingerprints = decode_fields(do { local $/; scalar <STDIN> });
my $origin_time = (stat ORIGIN_FILE)[ST_MTIME] // 0;
# For each file with several names, by its device and inode: the name under which its content was sent.
my %first_path_by_inode;
my @frozen_pids;
# The changes go to a file first, so that the frozen workload does not wait for the network.
my $spool;

# All that runs below a supervisor and is not stopped, parents first.
sub running_workload {
    my @processes = list_processes();
    my @supervisors = grep { $_->{name} eq OWN_PROCESS_NAME } @processes;
    my @workload = grep { $_->{name} ne OWN_PROCESS_NAME } with_descendants(\@processes, @supervisors);
    # `T` is stopped by a signal, and `t` by a debugger.
    return map { $_->{pid} } grep { lc($_->{state}) ne 't' } @workload;
}

# Parents stop first and continue last, so that no shell sees its child stop. What was already stopped stays so.
sub freeze_workload {
    my %is_seen;
    for (1 .. MAX_STOP_ROUNDS) {
        my @new_pids = grep { !$is_seen{$_}++ } running_workload() or last;
        push @frozen_pids, grep { kill 'STOP', $_ } @new_pids;
    }
}

sub thaw_workload { kill 'CONT', reverse splice @frozen_pids }
END { thaw_workload() }

# The names and values of the extended attributes that mean the same on another machine.
sub portable_attributes {
    my ($path) = @_;
    my $names = "\0" x XATTR_SIZE_MAX;
    my $names_bytes = sys(llistxattr => "$path", $names, XATTR_SIZE_MAX);
    return if $names_bytes < 0;
    my @attributes;
    for my $name (split /\0/, substr $names, 0, $names_bytes) {
        next if $name !~ /\A(?:user\.|system\.posix_acl|security\.capability)/;
        my $value = "\0" x XATTR_SIZE_MAX;
        my $value_bytes = sys(lgetxattr => "$path", "$name", $value, XATTR_SIZE_MAX);
        push @attributes, $name, substr($value, 0, $value_bytes) if $value_bytes >= 0;
    }
    return @attributes;
}

sub open_state_file {
    my ($mode, $path) = @_;
    open my $file, $mode, $path or die 'cannot write in ' . STATE_FOLDER . ": $!\n";
    return $file;
}

sub spool_frame { write_all($spool, encode_frame(@_)) or die "$!\n" }

sub spool_content {
    my ($path) = @_;
    open my $file, '<:raw', $path or die "cannot read $path: $!\n";
    while (sysread($file, my $data, DATA_BYTES_PER_FRAME) // die "cannot read $path: $!\n") {
        spool_frame(FRAME_DATA, $data);
    }
}

sub spool_if_changed {
    my ($path, $stat) = @_;
    my $their_fingerprint = delete($their_fingerprints{$path}) // '';
    # A change can keep the fingerprint, but not the ctime. So only what dates from the image is taken to be the same.
    return if $their_fingerprint eq fingerprint($stat) && $stat->[ST_CTIME] < $origin_time;
    my $type = type_of($stat->[ST_MODE]);
    if ($type != S_IFDIR && $stat->[ST_NLINK] > 1) {
        my $first_path = $first_path_by_inode{"$stat->[ST_DEV] $stat->[ST_INO]"} //= $path;
        return spool_frame(FRAME_HARD_LINK, encode_fields($path, $first_path)) if $first_path ne $path;
    }
    my @metadata = @$stat[ST_MODE, ST_UID, ST_GID, ST_MTIME];
    my $link_target = readlink($path) // '';
    spool_frame(FRAME_CHANGED_PATH, encode_fields($path, @metadata, $link_target, portable_attributes($path)));
    spool_content($path) if $type == S_IFREG;
}

sub spool_changed_paths {
    # One pack at a time, since the first to finish would thaw the workload under the others.
    my $lock = open_state_file('>', LOCK_FILE);
    flock $lock, LOCK_EX;
    $spool = open_state_file('+>:raw', SPOOL_FILE);
    unlink SPOOL_FILE;
    freeze_workload();
    walk_sandbox(\&spool_if_changed);
    thaw_workload();
    close $lock;
}

# Whether a mount may hold the user's files, which the client must then say were left out.
sub is_data_mount {
    my ($path) = @_;
    return -d $path && $path ne '/' && $path !~ m{\A/(?:dev|proc|run|sys)(?:/|\z)};
}

sub print_spool {
    sysseek $spool, 0, 0;
    while (sysread $spool, my $data, CHUNK_BYTES) {
        send_bytes($data);
    }
}

# This script runs below a supervisor too, and must not freeze itself.
take_own_process_name();
spool_changed_paths();
spool_frame(FRAME_REMOVED_PATH, $_) for keys %their_fingerprints;
spool_frame(FRAME_LEFT_OUT_MOUNT, $_) for grep { is_data_mount($_) } @MOUNT_POINTS;
spool_frame(FRAME_END_OF_INPUT);
print_spool();
