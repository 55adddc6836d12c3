# Usage: SECONDS
# Has watchdog.pl end the sandbox SECONDS from now. That file describes the protocol.
use strict;

my ($AF_UNIX, $SOCK_STREAM) = (1, 1);
my ($MAX_ATTEMPTS, $RETRY_SECONDS) = (100, 0.05);

# In a new sandbox, the watchdog may not listen yet.
sub connect_to_watchdog {
    for (1 .. $MAX_ATTEMPTS) {
        socket my $socket, $AF_UNIX, $SOCK_STREAM, 0 or die "cannot make a socket: $!\n";
        return $socket if connect $socket, pack('S a*', $AF_UNIX, "\0sandkit-lease");
        select undef, undef, undef, $RETRY_SECONDS;
    }
    die "the watchdog does not listen\n";
}

my ($seconds) = @ARGV;
# A watchdog that was stopped never answers, and each renewal would leave a process behind.
$SIG{ALRM} = sub { die "the watchdog does not answer\n" };
alarm 10;
my $watchdog = connect_to_watchdog();
syswrite $watchdog, "1 $seconds\n";
sysread $watchdog, my $answer, 8;
$answer eq "ok\n" or die "the watchdog refused the deadline\n";
