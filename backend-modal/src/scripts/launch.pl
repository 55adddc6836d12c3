# Usage: NAME STDIN PROGRAM [ARG...]
# Becomes PROGRAM with NAME as its argv[0], by which kill.pl finds it. STDIN is `open` or `empty`.
use strict;

my ($name, $stdin, $program, @args) = @ARGV;
# Modal always gives a command an open pipe.
if ($stdin eq 'empty') {
    open STDIN, '<', '/dev/null' or die "cannot open /dev/null: $!\n";
}
exec {$program} $name, @args;
die "cannot run $program: $!\n";
