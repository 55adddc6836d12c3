# Comes first on a service that carries only text. The script goes on in a child, and this prints its output as lines of base64.

pipe my $printed, my $printing or die "cannot make a pipe: $!\n";
if (my $script = fork // die "cannot fork: $!\n") {
    $SIG{$_} = 'IGNORE' for qw(HUP INT QUIT TERM USR1 USR2 ALRM PIPE);
    close $_ for $printing, \*STDIN;
    binmode $printed;
    $| = 1;
    while (my $length = sysread $printed, my $data, 1 << 16) {
        # Uuencoding differs only in its alphabet and its lines, and needs no module.
        my $line = pack 'u', $data;
        $line =~ s/^.|\n//mg;
        $line =~ tr{!-_`}{B-Za-z0-9+/A};
        print substr($line, 0, int(($length * 4 + 2) / 3)), "\n";
    }
    waitpid $script, 0;
    exit($? & 127 ? 128 + ($? & 127) : $? >> 8);
}
open STDOUT, '>&', $printing or die "cannot use the pipe: $!\n";
close $_ for $printed, $printing;
