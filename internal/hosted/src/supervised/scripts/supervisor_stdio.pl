# Makes the command's standard streams, writes its stdin, and reads its output into the log.

sub CTRL_D() { "\x04" }
sub CTRL_D_INTERVAL_SECONDS() { 0.2 }

sub add_output {
    my ($kind, $handle) = @_;
    push @{ $command{outputs} }, { kind => $kind, handle => set_nonblocking($handle) };
}

# This and `open_pipes` return the command's stdin, stdout and stderr, or nothing.
sub open_terminal {
    my ($master, $slave) = make_terminal(parameter_list('terminal')) or return;
    $command{terminal} = $master;
    $input{sink} = $master;
    $input{source} = \*STDIN if parameter('stdin') eq 'open';
    add_output(FRAME_STDOUT, $master);
    return ($slave, $slave, $slave);
}

sub open_stdin_pipe {
    if (parameter('stdin') eq 'data') {
        my ($read_end, $write_end) = make_pipe() or return;
        $input{sink} = set_nonblocking($write_end);
        return $read_end;
    }
    # The supervisor gives its own stdin away, so that the service's writes fail once the command has closed it.
    open my $stdin, '<&', \*STDIN or return;
    open STDIN, '<', '/dev/null' or return;
    return $stdin;
}

sub open_pipes {
    my @stdio = open_stdin_pipe() or return;
    for my $kind (FRAME_STDOUT, FRAME_STDERR) {
        my ($read_end, $write_end) = make_pipe() or return;
        add_output($kind, $read_end);
        push @stdio, $write_end;
    }
    return @stdio;
}

sub read_input {
    sysread $input{source}, $input{unsent}, CHUNK_BYTES or undef $input{source};
}

sub drop_input {
    undef $input{source};
    undef $input{sink};
    $input{unsent} = '';
}

sub end_input {
    if (!$command{terminal}) {
        undef $input{sink};
    } elsif (now() - $input{eof_sent_at} >= CTRL_D_INTERVAL_SECONDS) {
        # A terminal has no lasting end of input, so Ctrl-D is pressed for as long as the command lives.
        syswrite $input{sink}, CTRL_D;
        $input{eof_sent_at} = now();
    }
}

sub write_input {
    return if !$input{sink};
    if (length $input{unsent}) {
        my $written = syswrite $input{sink}, $input{unsent};
        return drop_input() if !defined $written && !would_block();
        substr $input{unsent}, 0, $written, '' if $written;
    }
    end_input() if !length $input{unsent} && !$input{source};
}

# Returns whether there was any to read.
sub read_output {
    my ($output) = @_;
    my $read = sysread $output->{handle}, my $data, CHUNK_BYTES;
    if ($read) {
        append_to_log($output->{kind}, $data);
    } elsif (defined $read || !would_block()) {
        $command{outputs} = [grep { $_ != $output } @{ $command{outputs} }];
    }
    return $read;
}

# Reads what has been written so far. With $max_bytes for each stream, a background writer cannot make that endless.
sub drain_outputs {
    my ($max_bytes) = @_;
    my @outputs = @{ $command{outputs} };
    for my $output (@outputs) {
        my $start = $log{end};
        while (read_output($output)) {
            last if $max_bytes && $log{end} - $start >= $max_bytes;
        }
    }
}
