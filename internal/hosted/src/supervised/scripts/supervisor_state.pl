# All that a supervisor knows besides its parameters and %log, and its clock.

# How much of the latest output the log keeps for readers that come late.
sub KEPT_LOG_BYTES() { 1024 * 1024 }

# The command and its processes.
my %command = (
    # The main process, once it has started.
    pid => undef,
    shepherd_pid => undef,
    # The pipe on which the shepherd reports the pid and the outcome. Undefined once the shepherd has exited.
    reports => undef,
    # The start on the monotonic clock, and as a date.
    started_at => undef,
    start_time => undef,
    # When the timeout passes, if there is one.
    deadline => undef,
    # The master side, if the command has a terminal.
    terminal => undef,
    # The streams that are still open. Each has a handle, and the kind of its frames.
    outputs => [],
    # Whether orphans become children of the supervisor. Some kernels, such as an old gVisor, cannot do that.
    is_subreaper => 0,
    # On such a kernel: what /proc calls the command's stdout and stderr. An orphan is known by holding one open.
    output_names => [],
    # Set once the whole tree is to be killed: the outcome to report, unless the main process has already ended.
    kill_outcome => undef,
    # Whether every process has ended, which can be long after the main one has.
    is_over => 0,
);

# The stdin that passes through the supervisor: the payload's, or a terminal's. Any other is the command's to read.
my %input = (
    # The handle from which more comes.
    source => undef,
    # What has been read and not yet written.
    unsent => '',
    # The command's pipe or terminal.
    sink => undef,
    # When a terminal was last sent Ctrl-D.
    eof_sent_at => 0,
);

# The program that started the supervisor, and each control.pl that has connected.
my %clients = (
    listener => undef,
    # Those that follow the log. Each is from `new_reader`, with a handle added.
    readers => [],
    # The sockets of those that asked for a kill, and are answered once the command is over.
    killers => [],
    keepalive_sent_at => undef,
);

# Backpressure for a service that takes all output at once: the command is held back by what its client has asked for.
my %window = (
    # 0 on any other service.
    bytes => 0,
    # The offset from which the client last asked. Undefined while no client holds the command back.
    start => undef,
    # Since when the command has waited for the client to ask for more.
    full_since => undef,
);

sub seconds_on {
    my ($seconds, $nanoseconds) = read_clock(@_);
    return $seconds + $nanoseconds / 1e9;
}

sub now { return seconds_on(CLOCK_MONOTONIC) }

sub min {
    my ($least) = sort { $a <=> $b } @_;
    return $least;
}
