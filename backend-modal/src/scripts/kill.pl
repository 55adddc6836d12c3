# Usage: NAME
# Sends SIGKILL to the processes whose argv[0] is NAME.
use strict;

my ($name) = @ARGV;
opendir my $proc, '/proc' or die "cannot list /proc: $!\n";
for my $pid (grep { /\A\d+\z/ } readdir $proc) {
    open my $cmdline, '<:raw', "/proc/$pid/cmdline" or next;
    sysread $cmdline, my $start, length($name) + 1 or next;
    kill 'KILL', $pid if $start eq "$name\0";
}
