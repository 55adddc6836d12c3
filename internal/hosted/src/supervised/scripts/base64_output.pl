# Goes in front of a script on a service that carries only text.
#
# The script runs in a child, and this process prints the child's stdout as lines of base64. It comes before linux.pl,
# and so uses nothing from the other files.
use strict;

# The bytes that one line holds at most.
sub BASE64_LINE_BYTES() { 64 * 1024 }
# The parts of a wait status, and what a shell adds to a fatal signal's number to make an exit code.
sub STATUS_SIGNAL_MASK() { 0x7f }
sub STATUS_CODE_SHIFT() { 8 }
sub SIGNAL_EXIT_BASE() { 128 }

# Base64 without padding. Uuencoding needs no module, and differs only in its lines and its alphabet.
sub encode_base64 {
    my ($data) = @_;
    my $text = pack 'u', $data;
    # Each line starts with its length.
    $text =~ s/^.|\n//mg;
    $text =~ tr{!-_`}{B-Za-z0-9+/A};
    return substr $text, 0, int((length($data) * 4 + 2) / 3);
}

sub print_as_base64 {
    my ($script_pid, $script_stdout) = @_;
    # A command that signals all that it can must not cut its own output off.
    $SIG{$_} = 'IGNORE' for qw(HUP INT QUIT TERM USR1 USR2 ALRM PIPE);
    binmode $script_stdout;
    # No buffering.
    $| = 1;
    while (sysread $script_stdout, my $data, BASE64_LINE_BYTES) {
        print encode_base64($data), "\n";
    }
    waitpid $script_pid, 0;
    my $signal = $? & STATUS_SIGNAL_MASK;
    exit($signal ? SIGNAL_EXIT_BASE + $signal : $? >> STATUS_CODE_SHIFT);
}

# Returns only in the child.
sub fork_base64_printer {
    pipe my $read_end, my $write_end or die "cannot make a pipe: $!\n";
    my $script_pid = fork // die "cannot fork: $!\n";
    if ($script_pid) {
        close $_ for $write_end, \*STDIN;
        print_as_base64($script_pid, $read_end);
    }
    open STDOUT, '>&', $write_end or die "cannot use the pipe: $!\n";
}

fork_base64_printer();
