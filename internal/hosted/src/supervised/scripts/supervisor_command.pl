# Starts the command, learns of its end, and kills its process tree.

sub PR_SET_CHILD_SUBREAPER() { 36 }
sub WNOHANG() { 1 }
sub WUNTRACED() { 2 }
sub ANY_CHILD() { -1 }

sub fork_shepherd {
    my ($account, @stdio) = @_;
    my ($read_end, $write_end) = make_pipe() or return 0;
    my $pid = fork // return 0;
    if ($pid == 0) {
        # A copy of the supervisor's handles would keep the command's stdin, or the address, open.
        close $_ for grep { $_ } $read_end, $clients{listener}, $input{sink};
        close $_->{handle} for @{ $command{outputs} };
        my $outcome = run_shepherd($write_end, $account, @stdio);
        write_all($write_end, encode_frame(FRAME_EXIT, $outcome));
        exit 0;
    }
    $command{shepherd_pid} = $pid;
    $command{reports} = $read_end;
    return 1;
}

# Returns the reason if the command cannot start.
sub start_command {
    my $account = find_account(parameter('user')) or return 'user';
    my @stdio = has_parameter('terminal') ? open_terminal() : open_pipes();
    @stdio or return 'resources';
    # Opening /dev/stdout and its like needs permission on the pipe or terminal itself.
    chown $account->{uid}, $account->{gid}, grep { -p $_ || $command{terminal} } @stdio;
    if (!$command{is_subreaper}) {
        my ($stdin, @outputs) = @stdio;
        $command{output_names} = [map { readlink '/proc/self/fd/' . fileno $_ } @outputs];
    }
    return fork_shepherd($account, @stdio) ? undef : 'resources';
}

# Notes the end of the main process.
sub record_exit {
    my ($outcome) = @_;
    drain_outputs(KEPT_LOG_BYTES);
    my $microseconds = (now() - $command{started_at}) * 1e6;
    $log{exit} = sprintf '%s %d', $outcome, $microseconds;
    $log{exit_offset} = $log{end};
    add_first_reader() if !$command{pid};
}

sub read_report {
    my ($kind, $data) = read_frame($command{reports});
    if (!$kind) {
        undef $command{reports};
        waitpid $command{shepherd_pid}, 0;
        # The shepherd was killed, so nobody can tell how the command ends.
        $command{kill_outcome} //= KILLED if !has_exit();
    } elsif ($kind eq FRAME_PID) {
        $command{pid} = $data;
        write_state_file(LIVE);
        add_first_reader();
    } elsif (!$command{kill_outcome}) {
        record_exit($data);
        if (has_parameter('tied')) {
            unlink own_state_file(LIVE);
        } else {
            write_state_file(LIVE);
        }
    }
}

sub holds_output_open {
    my ($pid) = @_;
    return 0 if $command{is_subreaper};
    my %is_open = map { (readlink("/proc/$pid/fd/$_") // '', 1) } names_in("/proc/$pid/fd");
    return scalar grep { $is_open{$_} } @{ $command{output_names} };
}

# The pids of the shepherd and of all that the command has started.
sub command_tree {
    my @processes = grep { $_->{pid} != $$ } list_processes();
    my @roots = grep { $_->{parent} == $$ || holds_output_open($_->{pid}) } @processes;
    return map { $_->{pid} } with_descendants(\@processes, @roots);
}

# All are stopped first, so that none forks into the room that a kill frees.
sub kill_tree {
    my %is_stopped;
    for (1 .. MAX_STOP_ROUNDS) {
        my @new_pids = grep { !$is_stopped{$_}++ } command_tree();
        kill 'STOP', @new_pids or last;
    }
    kill 'KILL', keys %is_stopped;
}

# Returns whether any child is left.
sub reap_children {
    while (1) {
        my $pid = waitpid ANY_CHILD, WNOHANG | WUNTRACED;
        return 0 if $pid < 0;
        return 1 if $pid == 0;
        # A command can stop its parent, which then would never report.
        kill 'CONT', $pid if $pid == $command{shepherd_pid};
    }
}

sub is_anything_running {
    my $has_children = reap_children();
    return 1 if $command{reports};
    my $may_have_orphans = !$command{is_subreaper} && @{ $command{outputs} };
    return 0 if !$has_children && !$may_have_orphans;
    return 1 if !$command{kill_outcome};
    my @survivors = command_tree();
    return @survivors > 0;
}

# Runs once every process has ended.
sub conclude_command {
    $command{is_over} = 1;
    record_exit($command{kill_outcome} // KILLED) if !has_exit();
    drain_outputs();
    $command{outputs} = [];
    drop_input();
    # The file comes before anyone hears of the end, so that whoever asks next is told the same.
    write_final_state_file();
    undef $clients{listener};
    write_all($_, encode_frame(FRAME_REPLY)) for splice @{ $clients{killers} };
}
