# For the scripts that change files: reads the frames on their stdin, and writes content to new files.

# A new file is private until it is complete and gets its real mode.
sub OWNER_ONLY_FILE_MODE() { 0600 }

# The frame that `receive_content` has read past the end of a file's content.
my @frame_ahead;

# Dies with the text of $errno, or of $!. The client takes the kind of error from that text.
sub fail {
    my ($errno) = @_;
    $! = $errno if defined $errno;
    die "$!\n";
}

# Returns the kind and the data, or nothing for the frame that ends the input.
sub next_input_frame {
    my ($kind, $data) = @frame_ahead ? splice(@frame_ahead) : read_frame(\*STDIN);
    die "the content was cut short\n" if !defined $kind;
    return $kind eq FRAME_END_OF_INPUT ? () : ($kind, $data);
}

# Returns the open file, or nothing with the cause in $!.
sub create_file {
    my ($path) = @_;
    sysopen my $file, $path, O_RDWR | O_CREAT | O_EXCL, OWNER_ONLY_FILE_MODE or return;
    binmode $file;
    return $file;
}

# Writes the data frames that come next.
sub receive_content {
    my ($file) = @_;
    while (1) {
        my ($kind, $data) = read_frame(\*STDIN) or die "the content was cut short\n";
        if ($kind ne FRAME_DATA) {
            @frame_ahead = ($kind, $data);
            return;
        }
        write_all($file, $data) or fail();
    }
}
