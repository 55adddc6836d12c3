# Usage: SECONDS
# The sandbox's main process. It exits after SECONDS, and Modal then ends the sandbox.
#
# set_deadline.pl connects to its socket and sends one line, `1 SECONDS`, where 1 is the protocol's version. The
# watchdog starts the countdown again from that number, and answers `ok`.
use strict;

my ($AF_UNIX, $SOCK_STREAM, $SOL_SOCKET, $SO_PEERCRED) = (1, 1, 1, 17);

my ($first_seconds) = @ARGV;
# With this name, a workload's `pkill perl` does not end the sandbox.
$0 = 'sandkit-lease';
# Modal sends SIGINT to end a sandbox. A first process would ignore these two signals without a handler.
$SIG{$_} = sub { exit 0 } for qw(ALRM INT);
$SIG{$_} = 'IGNORE' for qw(HUP QUIT TERM USR1 USR2 PIPE TSTP);
# If this is the first process, orphans are its children, and this has the kernel reap them.
$SIG{CHLD} = 'IGNORE';
alarm $first_seconds;

# An abstract address is not a file, so a full disk or a removed folder cannot block a renewal.
socket my $listener, $AF_UNIX, $SOCK_STREAM, 0 or die "cannot make a socket: $!\n";
bind $listener, pack('S a*', $AF_UNIX, "\0sandkit-lease") or die "cannot bind the socket: $!\n";
listen $listener, 64 or die "cannot listen on the socket: $!\n";

while (1) {
    accept my $client, $listener or next;
    my $credentials = getsockopt $client, $SOL_SOCKET, $SO_PEERCRED or next;
    my (undef, $uid) = unpack 'l L', $credentials;
    next if $uid != 0;
    sysread $client, my $request, 32 or next;
    my ($seconds) = $request =~ /\A1 ([1-9]\d{0,8})\n\z/ or next;
    alarm $seconds;
    syswrite $client, "ok\n";
}
