# Copies stdin to a payload's file and replies with its size, or removes that file.

# How often a wait for input is broken off, to see whether the client has given up.
sub ABANDON_CHECK_SECONDS() { 5 }

# Returns how many bytes it has copied. With $expected_bytes, the client need not spend a request on closing stdin.
sub copy_stdin_to {
    my ($path, $expected_bytes) = @_;
    make_state_folders();
    open my $file, '>:raw', $path or die "cannot write $path: $!\n";
    my $copied_bytes = 0;
    # A client that gives up removes the file.
    while (-e $path) {
        last if defined $expected_bytes && $copied_bytes >= $expected_bytes;
        wait_until_readable(\*STDIN, ABANDON_CHECK_SECONDS) or next;
        sysread STDIN, my $data, CHUNK_BYTES or last;
        write_all($file, $data) or refuse($! == ENOSPC ? 'full' : 'invalid', "cannot keep the input: $!");
        $copied_bytes += length $data;
    }
    return $copied_bytes;
}

read_payload();
if (has_parameter('remove')) {
    unlink parameter('path');
    send_frame(FRAME_REPLY);
} else {
    send_frame(FRAME_REPLY, copy_stdin_to(parameter('path'), parameter('size')));
}
