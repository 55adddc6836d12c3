# Pipes and terminals, and waiting for them.

sub F_GETFL() { 3 }
sub F_SETFL() { 4 }
sub TIOCSCTTY() { 0x540e }
sub TIOCSWINSZ() { 0x5414 }
sub TIOCGPTN() { 0x80045430 }
sub TIOCSPTLCK() { 0x40045431 }

# Returns the end to read and the end to write, or nothing.
sub make_pipe {
    pipe my $read_end, my $write_end or return;
    binmode $_ for $read_end, $write_end;
    return ($read_end, $write_end);
}

sub resize_terminal {
    my ($terminal, $columns, $rows) = @_;
    my $winsize = pack 'S S x4', $rows, $columns;
    return ioctl $terminal, TIOCSWINSZ, $winsize;
}

# Returns the master and the slave, or nothing. O_NOCTTY keeps the terminal from becoming the supervisor's own.
sub make_terminal {
    my ($columns, $rows) = @_;
    my $unlocked = pack 'i', 0;
    my $number = pack 'i', 0;
    sysopen my $master, '/dev/ptmx', O_RDWR | O_NOCTTY or return;
    ioctl $master, TIOCSPTLCK, $unlocked or return;
    ioctl $master, TIOCGPTN, $number or return;
    resize_terminal($master, $columns, $rows) or return;
    sysopen my $slave, '/dev/pts/' . unpack('i', $number), O_RDWR | O_NOCTTY or return;
    binmode $_ for $master, $slave;
    return ($master, $slave);
}

# Returns the handle.
sub set_nonblocking {
    my ($handle) = @_;
    fcntl $handle, F_SETFL, O_NONBLOCK | fcntl($handle, F_GETFL, 0);
    return $handle;
}

# Whether the read or write that has just failed is worth another try.
sub would_block { return $! == EAGAIN || $! == EINTR }

# The handles as a set for `select`.
sub fd_set {
    my $set = '';
    vec($set, fileno $_, 1) = 1 for @_;
    return $set;
}

sub is_in_set {
    my ($set, $handle) = @_;
    return $handle && vec $set, fileno $handle, 1;
}

# Returns whether the handle became readable in time.
sub wait_until_readable {
    my ($handle, $seconds) = @_;
    my $readable = fd_set($handle);
    return select($readable, undef, undef, $seconds) > 0;
}
