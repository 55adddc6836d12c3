# Answers the requests that control.pl relays, sends readers their frames, and slows the command to the readers' pace.

sub LISTEN_BACKLOG() { 64 }
sub REQUEST_TIMEOUT_SECONDS() { 2 }
sub KEEPALIVE_SECONDS() { 20 }
# How far the command may get ahead of a lossless reader.
sub MAX_LEAD_BYTES() { 256 * 1024 }
# Bounds the memory of a log in which stdout and stderr alternate in small writes.
sub MAX_LOG_CHUNKS() { 16384 }
# How long a background command waits for its client to ask for the next window. That client may have left for good.
sub WINDOW_PATIENCE_SECONDS() { 60 }

# The address and the state file also act as a lock, since a request that is delivered twice must not run twice.
sub listen_for_requests {
    my $listener = new_unix_socket();
    bind $listener, supervisor_address(parameter('id')) or refuse('repeated', '');
    refuse('repeated', '') if -e own_state_file(ENDED_TIED) || -e own_state_file(ENDED_BACKGROUND);
    listen $listener, LISTEN_BACKLOG;
    $clients{listener} = $listener;
}

sub open_window {
    return if !$window{bytes};
    $window{start} = $_[0];
    undef $window{full_since};
}

sub add_reader {
    my ($handle, $verb, $offset, $is_lossless, $window_bytes) = @_;
    my $reader = new_reader($command{pid}, $verb, $offset, $is_lossless, $window_bytes);
    $reader->{handle} = set_nonblocking($handle);
    push @{ $clients{readers} }, $reader;
}

# The supervisor's own stdout is a lossless reader from offset 0.
sub add_first_reader { add_reader(\*STDOUT, 'attach', 0, 1, $window{bytes}) }

sub accept_reader {
    my ($socket, $verb, $offset, $is_lossless, $window_bytes) = @_;
    if ($is_lossless) {
        # The stream that this one replaces may never be read again, and must not hold the command back.
        $_->{is_lossless} = 0 for @{ $clients{readers} };
        open_window($offset);
    }
    add_reader($socket, $verb, $offset, $is_lossless, $window_bytes);
}

# Carries out a request that is answered at once, and returns the answer.
sub carry_out {
    my ($verb, @arguments) = @_;
    if ($verb eq 'describe') {
        return encode_frame(FRAME_REPLY, $log{exit});
    } elsif ($verb eq 'signal') {
        my ($signal) = @arguments;
        # A negative pid is the process group.
        kill 0 + $signal, -$command{pid} if $command{pid} && !has_exit();
    } elsif ($verb eq 'resize') {
        return failure_frame('invalid', 'the command has no terminal') if !$command{terminal};
        resize_terminal($command{terminal}, @arguments);
    } elsif ($verb eq 'release') {
        undef $window{start};
    }
    return encode_frame(FRAME_REPLY);
}

sub accept_request {
    accept my $socket, $clients{listener} or return;
    binmode $socket;
    return if !is_peer_root($socket) || !wait_until_readable($socket, REQUEST_TIMEOUT_SECONDS);
    my ($kind, $fields) = read_frame($socket) or return;
    my ($verb, @arguments) = decode_fields($fields);
    if (is_read_request($verb)) {
        accept_reader($socket, $verb, @arguments);
    } elsif ($verb eq 'kill') {
        $command{kill_outcome} //= KILLED;
        push @{ $clients{killers} }, $socket;
    } else {
        write_all($socket, carry_out($verb, @arguments));
    }
}

# Sends as much as the reader takes without blocking. Returns whether there may be more for it later.
sub send_to_reader {
    my ($reader) = @_;
    while (1) {
        if (!length $reader->{unsent}) {
            return 0 if $reader->{is_done};
            $reader->{unsent} = next_frame_for($reader);
            return 1 if !length $reader->{unsent};
        }
        my $written = syswrite $reader->{handle}, $reader->{unsent};
        return would_block() if !defined $written;
        return 0 if !$written;
        substr $reader->{unsent}, 0, $written, '';
    }
}

# A service with a window says nothing while a command is silent, and so a healthy stream would look stalled.
sub queue_keepalives {
    return if !$window{bytes} || now() <= $clients{keepalive_sent_at} + KEEPALIVE_SECONDS;
    $clients{keepalive_sent_at} = now();
    $_->{unsent} .= encode_frame(FRAME_KEEPALIVE) for grep { !$_->{is_done} } @{ $clients{readers} };
}

sub serve_readers {
    queue_keepalives();
    $clients{readers} = [grep { send_to_reader($_) } @{ $clients{readers} }];
}

sub slowest_lossless_offset {
    return min($log{end}, map { $_->{offset} } grep { $_->{is_lossless} } @{ $clients{readers} });
}

# Drops the oldest chunks, but none that a lossless reader may still ask for.
sub trim_log {
    my $needed_from = min(slowest_lossless_offset(), $window{start} // $log{end});
    my $chunks = $log{chunks};
    while (@$chunks > 1) {
        my $new_start = $chunks->[1]{offset};
        last if $new_start > $needed_from;
        last if $log{end} - $new_start < KEPT_LOG_BYTES && @$chunks <= MAX_LOG_CHUNKS;
        shift @$chunks;
    }
}

# Whether the command must wait for its client to ask for the next window. This gives up on a client that will not.
sub waits_for_next_window {
    return 0 if !defined $window{start};
    my $window_end = $window{start} + $window{bytes};
    return 0 if $log{end} < $window_end + MAX_LEAD_BYTES;
    $window{full_since} //= now();
    my $was_sent_exit = has_exit() && $log{exit_offset} <= $window_end;
    my $has_left = !has_parameter('tied') && now() > $window{full_since} + WINDOW_PATIENCE_SECONDS;
    undef $window{start} if $was_sent_exit || $has_left;
    return defined $window{start};
}

sub can_take_more_output {
    return 0 if $log{end} - slowest_lossless_offset() >= MAX_LEAD_BYTES;
    return $command{pid} && !waits_for_next_window();
}
