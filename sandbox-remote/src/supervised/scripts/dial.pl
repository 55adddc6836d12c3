# Joins stdin, and frames on stdout, to a server on the loopback: PORT.

my ($port) = @ARGV;
my $server;
for ([2, pack 'S n C4 x8', 2, $port, 127, 0, 0, 1], [10, pack 'S n x19 C x4', 10, $port, 1]) {
    last if socket $server, $_->[0], 1, 0 and connect $server, $_->[1];
    undef $server;
}
if (!$server) { say_frame('f', fields('closed', "port $port is not open: nothing listens on it")); exit 0 }
binmode $server;
setsockopt $server, 6, 1, 1;
say_frame('r');

if (!(fork // die "cannot fork: $!\n")) {
    while (sysread STDIN, my $data, 1 << 16) { write_all($server, $data) or last }
    shutdown $server, 1;
    exit 0;
}
close STDIN;
while (sysread $server, my $data, 1 << 16) { say_frame('d', $data) }
say_frame('d');
wait;
