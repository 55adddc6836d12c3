# Connects to a server at any of the sandbox's addresses. Argument: PORT.
#
# Stdin goes to the server as it is. The server's bytes come back in data frames, of which an empty one is the end.

sub AF_INET() { 2 }
sub AF_INET6() { 10 }
sub IPPROTO_TCP() { 6 }
sub TCP_NODELAY() { 1 }
sub SHUT_WR() { 1 }
# A socket's state in /proc/net/tcp.
sub TCP_LISTEN() { 0x0a }
sub IPV4_LOOPBACK() { pack 'C4', 127, 0, 0, 1 }
sub IPV6_LOOPBACK() { pack 'n8', 0, 0, 0, 0, 0, 0, 0, 1 }

# The addresses at which something listens on the port, as bytes.
sub listening_addresses {
    my ($port) = @_;
    my @addresses;
    for my $path ('/proc/net/tcp', '/proc/net/tcp6') {
        open my $table, '<', $path or next;
        while (my $row = <$table>) {
            my ($address, $local_port, $state) = $row =~ /^\s*\d+: (\w+):(\w+) \S+ (\w+) / or next;
            next if hex($state) != TCP_LISTEN || hex($local_port) != $port;
            # The kernel prints an address as 32-bit words in the CPU's byte order.
            push @addresses, pack 'L*', map { hex } $address =~ /.{8}/g;
        }
    }
    return @addresses;
}

# Returns the socket, or nothing.
sub connect_to {
    my ($address, $port) = @_;
    my $family = length($address) == length(IPV4_LOOPBACK) ? AF_INET : AF_INET6;
    # `struct sockaddr_in` and `struct sockaddr_in6`.
    my $layout = $family == AF_INET ? 'S n a4 x8' : 'S n x4 a16 x4';
    socket my $socket, $family, SOCK_STREAM, DEFAULT_PROTOCOL or return;
    connect $socket, pack($layout, $family, $port, $address) or return;
    binmode $socket;
    setsockopt $socket, IPPROTO_TCP, TCP_NODELAY, 1;
    return $socket;
}

sub connect_to_port {
    my ($port) = @_;
    for my $address (IPV4_LOOPBACK, IPV6_LOOPBACK, listening_addresses($port)) {
        my $socket = connect_to($address, $port) or next;
        return $socket;
    }
    refuse('closed', "port $port is not open: nothing listens on it");
}

sub copy_to_server {
    my ($server) = @_;
    while (sysread STDIN, my $data, CHUNK_BYTES) {
        write_all($server, $data) or last;
    }
    shutdown $server, SHUT_WR;
}

sub copy_from_server {
    my ($server) = @_;
    while (sysread $server, my $data, CHUNK_BYTES) {
        send_frame(FRAME_DATA, $data);
    }
    send_frame(FRAME_DATA, '');
}

my $server = connect_to_port(@ARGV);
send_frame(FRAME_REPLY);
# Each direction has a process, so that neither can block the other.
my $writer_pid = fork // die "cannot fork: $!\n";
if ($writer_pid == 0) {
    copy_to_server($server);
} else {
    close STDIN;
    copy_from_server($server);
    waitpid $writer_pid, 0;
}
