# Reads and writes frames, as frames.rs does. docs/internals/supervisor.md lists every kind.
#
# A frame is a letter for its kind, a big-endian 32-bit length, and that many bytes of data. Some frames hold fields:
# a sequence of values, each with such a length in front.

sub FRAME_REPLY() { 'r' }
sub FRAME_FAILURE() { 'f' }
sub FRAME_DATA() { 'd' }
sub FRAME_END_OF_INPUT() { 'z' }
sub FRAME_HEADER_BYTES() { 5 }
# How much is read at a time: what a pipe holds.
sub CHUNK_BYTES() { 64 * 1024 }

binmode $_ for \*STDIN, \*STDOUT;

sub encode_frame {
    my ($kind, $data) = @_;
    return pack 'a N/a*', $kind, $data // '';
}

sub encode_fields { return pack '(N/a*)*', @_ }

sub decode_fields { return unpack '(N/a*)*', $_[0] }

# Takes a word for the kind of error, and a message.
sub failure_frame { return encode_frame(FRAME_FAILURE, encode_fields(@_)) }

# Returns whether all of the data was written.
sub write_all {
    my ($handle, $data) = @_;
    my $offset = 0;
    while ($offset < length $data) {
        my $written = syswrite $handle, $data, length($data) - $offset, $offset;
        return 0 if !defined $written && $! != EINTR;
        $offset += $written // 0;
    }
    return 1;
}

# Returns undef if the input ends or fails first.
sub read_exactly {
    my ($handle, $length) = @_;
    my $data = '';
    while (length($data) < $length) {
        my $read = sysread $handle, $data, $length - length($data), length $data;
        next if !defined $read && $! == EINTR;
        return undef if !$read;
    }
    return $data;
}

# Returns the kind and the data, or nothing if no whole frame is left.
sub read_frame {
    my ($handle) = @_;
    my $header = read_exactly($handle, FRAME_HEADER_BYTES) // return;
    my ($kind, $length) = unpack 'a N', $header;
    my $data = read_exactly($handle, $length) // return;
    return ($kind, $data);
}

# Prints at once, with no buffer. A script whose client has gone has no more to do.
sub send_bytes { write_all(\*STDOUT, $_[0]) or exit 1 }

sub send_frame { send_bytes(encode_frame(@_)) }

# Ends the script with an error for the client. The exit code is 0, since any other means that the script itself broke.
sub refuse {
    send_bytes(failure_frame(@_));
    exit 0;
}
