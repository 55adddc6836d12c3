# Joins stdin, and frames on stdout, to a server at any of the sandbox's addresses: PORT.

my ($port) = @ARGV;
my $server;
my @addresses = ([2, pack 'S n C4 x8', 2, $port, 127, 0, 0, 1], [10, pack 'S n x19 C x4', 10, $port, 1]);
for my $path ('/proc/net/tcp', '/proc/net/tcp6') {
    open my $table, '<', $path or next;
    while (my $row = <$table>) {
        my ($words, $bound) = $row =~ /^\s*\d+: (\w+):(\w+) \S+ 0A / or next;
        next if hex($bound) != $port;
        my $address = pack 'L*', map { hex } $words =~ /.{8}/g;
        push @addresses, length($address) == 4
            ? [2, pack 'S n a4 x8', 2, $port, $address]
            : [10, pack 'S n x4 a16 x4', 10, $port, $address];
    }
}
for (@addresses) {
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
