# Starts programs inside the sandbox for bubblewrap.rs, as a service's daemon would.
#
# Each program has four connections: control, stdin, stdout and stderr. On the first, the test sends a line of variables
# and a line of arguments, each word in hex. It gets back a line with the pid, and later one with the wait status.
use strict;
use IO::Socket::UNIX;

sub read_words {
    my ($control) = @_;
    return map { pack 'H*', $_ } split ' ', scalar <$control>;
}

sub run_program {
    my ($control, $stdin, $stdout, $stderr) = @_;
    my @variables = read_words($control);
    my @argv = read_words($control);
    my $pid = fork // die "cannot fork: $!\n";
    if ($pid == 0) {
        open STDIN, '<&', $stdin and open STDOUT, '>&', $stdout and open STDERR, '>&', $stderr or die "$!\n";
        exec 'env', @variables, @argv or die "cannot run env: $!\n";
    }
    close $_ for $stdin, $stdout, $stderr;
    print $control "$pid\n";
    waitpid $pid, 0;
    print $control "$?\n";
}

my $listener = IO::Socket::UNIX->new(Local => '/run/daemon/socket', Listen => 1024) or die "cannot listen: $!\n";
syswrite STDOUT, "ready\n";
$SIG{CHLD} = 'IGNORE';
while (1) {
    my @connections = map { scalar $listener->accept } 1 .. 4;
    next if fork // die "cannot fork: $!\n";
    $SIG{CHLD} = 'DEFAULT';
    run_program(@connections);
    exit 0;
}
