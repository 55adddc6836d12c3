# Makes a new sandbox usable. With no parameters, it prints the descriptor that the sandbox already has.

sub DEFAULT_WORKDIR() { '/workspace' }
sub MAX_DESCRIPTOR_BYTES() { 4 * 1024 * 1024 }

sub print_descriptor {
    my $file;
    # Opening a FIFO would block.
    my $is_open = -f DESCRIPTOR_FILE && open($file, '<:raw', DESCRIPTOR_FILE);
    refuse('missing', 'it was not saved by sandkit') if !$is_open;
    sysread $file, my $descriptor, MAX_DESCRIPTOR_BYTES;
    send_frame(FRAME_REPLY, $descriptor);
}

sub write_descriptor {
    my $path = DESCRIPTOR_FILE;
    open my $file, '>:raw', $path or die "cannot write $path: $!\n";
    write_all($file, parameter('descriptor')) or die "cannot write $path: $!\n";
}

sub give_to {
    my ($account, $path) = @_;
    return set_owner($path, $account->{uid}, $account->{gid});
}

sub give_keeping_mode {
    my ($account, $path, $mode) = @_;
    give_to($account, $path) or return;
    # A change of owner clears the setuid and setgid bits.
    chmod permissions_of($mode), $path if type_of($mode) != S_IFLNK;
}

# Gives the user all that has changed since the origin, except other file systems and shared folders such as /tmp.
sub flatten_owners {
    my ($account) = @_;
    my $root_device = (stat '/')[ST_DEV];
    my $origin_time = (stat ORIGIN_FILE)[ST_MTIME];
    my @folders = ('');
    while (defined(my $folder = pop @folders)) {
        for my $path (grep { $_ ne STATE_FOLDER } map { "$folder/$_" } names_in("$folder/")) {
            my @stat = lstat $path or next;
            if (type_of($stat[ST_MODE]) == S_IFDIR) {
                next if $stat[ST_DEV] != $root_device;
                push @folders, $path;
                next if $stat[ST_MODE] & S_ISVTX;
            }
            give_keeping_mode($account, $path, $stat[ST_MODE]) if $stat[ST_CTIME] >= $origin_time;
        }
    }
}

sub make_folder_for {
    my ($account, $path, $role) = @_;
    return if -d $path;
    return if make_folder($path) && give_to($account, $path);
    refuse('invalid', "cannot make $role, $path: $!");
}

sub make_workdir {
    my ($account) = @_;
    my $workdir = parameter('workdir');
    # In a sandbox that is not restored, the usual work folder is the user's even if the image has an empty one.
    my $is_restored = -e DESCRIPTOR_FILE;
    give_to($account, $workdir) if $workdir eq DEFAULT_WORKDIR && !$is_restored && !names_in($workdir);
    make_folder_for($account, $workdir, 'the work folder');
}

sub forget_commands { unlink map { COMMANDS_FOLDER . "/$_" } names_in(COMMANDS_FOLDER) }

sub mark_origin {
    return if -e ORIGIN_FILE;
    open my $file, '>', ORIGIN_FILE;
}

sub prepare_sandbox {
    umask DEFAULT_UMASK;
    make_state_folders();
    my $user = parameter('user');
    my $account = find_account($user) or refuse('invalid', "the image has no user `$user`");
    flatten_owners($account) if has_parameter('flatten');
    make_workdir($account);
    make_folder_for($account, $account->{home}, "the user's home");
    forget_commands() if !has_parameter('has_processes');
    mark_origin();
    write_descriptor();
    send_frame(FRAME_REPLY);
}

read_payload();
if (has_parameter('user')) {
    prepare_sandbox();
} else {
    print_descriptor();
}
