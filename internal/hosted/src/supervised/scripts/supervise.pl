# The supervisor: runs one command, and reports its output and exit in frames, on stdout and to control.pl.
#
# It is one event loop over the state in supervisor_state.pl. It exits when every process of the command has ended and
# every reader has had its last frame.

# SIGCHLD interrupts a wait, but can slip in just before one. So no wait is long.
sub MAX_WAIT_SECONDS() { 1 }
sub KILL_POLL_SECONDS() { 0.02 }
# Once the shepherd has exited, the rest usually ends at once. So that wait starts short, and doubles up to a limit.
sub FIRST_POLL_SECONDS() { 0.001 }
sub SLOW_POLL_SECONDS() { 0.5 }

my $poll_seconds = FIRST_POLL_SECONDS;

sub set_up {
    my $stdin = read_payload();
    $input{ ref $stdin ? 'source' : 'unsent' } = $stdin;
    $SIG{$_} = 'IGNORE' for @IGNORED_SIGNALS;
    umask DEFAULT_UMASK;
    make_state_folders();
    listen_for_requests();

    $command{started_at} = now();
    $command{start_time} = seconds_on(CLOCK_REALTIME);
    $command{deadline} = $command{started_at} + parameter('timeout') if parameter('timeout');
    $command{is_subreaper} = sys(prctl => PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0;
    $clients{keepalive_sent_at} = $command{started_at};
    $window{bytes} = parameter('window');
    open_window(0);
    take_own_process_name();
}

sub can_time_out { return $command{deadline} && !has_exit() && !$command{kill_outcome} }

sub check_on_command {
    $command{kill_outcome} = 'timed out' if can_time_out() && now() >= $command{deadline};
    kill_tree() if $command{kill_outcome};
    conclude_command() if !is_anything_running();
}

# Output that is not read blocks the command, which is how a slow reader slows it down.
sub outputs_to_read {
    # With no subreaper, a killed tree is known to be gone by the end of its output.
    my $needs_end_of_output = $command{kill_outcome} && !$command{is_subreaper};
    return can_take_more_output() || $needs_end_of_output ? @{ $command{outputs} } : ();
}

sub handles_to_read {
    my @handles = ($command{reports}, map { $_->{handle} } @_);
    # An answer starts with the pid, so requests wait until the command has started or failed to.
    push @handles, $clients{listener} if $command{pid} || has_exit();
    push @handles, $input{source} if !length $input{unsent};
    return grep { $_ } @handles;
}

sub handles_to_write {
    my @handles = map { $_->{handle} } grep { length $_->{unsent} } @{ $clients{readers} };
    push @handles, $input{sink} if $input{sink} && length $input{unsent};
    return @handles;
}

sub seconds_to_wait {
    $poll_seconds *= 2 if !$command{reports} && $poll_seconds < SLOW_POLL_SECONDS;
    my @limits = $command{reports} ? MAX_WAIT_SECONDS : $poll_seconds;
    push @limits, KILL_POLL_SECONDS if $command{kill_outcome};
    push @limits, CTRL_D_INTERVAL_SECONDS if $command{terminal} && !$input{source};
    push @limits, abs($command{deadline} - now()) if can_time_out();
    return min(@limits);
}

# Waits until a handle is ready or a timer is due, and reads from those that are ready.
sub wait_and_read {
    my @outputs = outputs_to_read();
    my $readable = fd_set(handles_to_read(@outputs));
    my $writable = fd_set(handles_to_write());
    select($readable, $writable, undef, seconds_to_wait()) > 0 or return;
    read_output($_) for grep { is_in_set($readable, $_->{handle}) } @outputs;
    read_input() if is_in_set($readable, $input{source});
    accept_request() if is_in_set($readable, $clients{listener});
    read_report() if is_in_set($readable, $command{reports});
}

set_up();
if (my $reason = start_command()) {
    record_exit("unstarted $reason");
}
# With a handler, a child's end interrupts the wait.
$SIG{CHLD} = sub { };
while (1) {
    check_on_command() if !$command{is_over};
    write_input();
    serve_readers();
    last if $command{is_over} && !@{ $clients{readers} };
    trim_log();
    wait_and_read();
}
forget_old_commands();
