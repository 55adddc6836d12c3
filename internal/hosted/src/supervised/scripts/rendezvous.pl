# How control.pl finds a command: by its supervisor's socket, or else by its state file.
#
# The supervisor may be from an older release than control.pl, so nothing here may change.

sub AF_UNIX() { 1 }
sub SOL_SOCKET() { 1 }
sub SO_PEERCRED() { 17 }

sub FRAME_REQUEST() { 'q' }
# The first frame of a state file. The log's chunks follow.
sub FRAME_SUMMARY() { 'i' }
my @SUMMARY_FIELDS = qw(pid start_time title exit exit_offset log_start);

# The suffixes of state files. This one has no output, and is there while the supervisor runs.
sub LIVE() { 'live' }
# A command that has ended, and whose client was to read it to the end.
sub ENDED_TIED() { 'tied' }
# A command that has ended, and was started in the background.
sub ENDED_BACKGROUND() { 'started' }
# How many of those are kept and listed.
sub KEPT_BACKGROUND_COMMANDS() { 64 }

sub state_file {
    my ($id, $suffix) = @_;
    return COMMANDS_FOLDER . "/$id.$suffix";
}

sub new_unix_socket {
    socket my $socket, AF_UNIX, SOCK_STREAM, DEFAULT_PROTOCOL or die "cannot make a socket: $!\n";
    binmode $socket;
    return $socket;
}

# The NUL puts the address in the abstract namespace, so that it ends with its process.
sub supervisor_address { return pack 'S a*', AF_UNIX, "\0sandkit-$_[0]" }

# Any user can bind or connect to an abstract address, so each end checks the other.
sub is_peer_root {
    my ($socket) = @_;
    my $credentials = getsockopt($socket, SOL_SOCKET, SO_PEERCRED) // return 0;
    my ($pid, $uid) = unpack 'l L', $credentials;
    return $uid == 0;
}
