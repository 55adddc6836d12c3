# Starts a command's main process, and kills its tree.

my @IGNORED = qw(HUP INT QUIT TERM USR1 USR2 ALRM PIPE TSTP TTIN TTOU);

sub make_pipe {
    pipe my $reader, my $writer or return;
    binmode $_ for $reader, $writer;
    return ($reader, $writer);
}

sub set_size { my $size = pack 'S4', $_[2], $_[1], 0, 0; return ioctl $_[0], 0x5414, $size }

# Returns its two ends. O_NOCTTY keeps it from becoming the supervisor's own.
sub make_terminal {
    my ($unlock, $number) = (pack('i', 0), pack('i', 0));
    sysopen my $master, '/dev/ptmx', 0x102 or return;
    ioctl $master, 0x40045431, $unlock and ioctl $master, 0x80045430, $number and set_size($master, @_) or return;
    sysopen my $slave, '/dev/pts/' . unpack('i', $number), 0x102 or return;
    binmode $_ for $master, $slave;
    return ($master, $slave);
}

# Replaces this process with the command, or returns why it cannot.
sub become {
    my ($job, $user, @stdio) = @_;
    sys('setsid') >= 0 && (!$job->{terminal} || ioctl $stdio[0], 0x540E, 0) or return 'resources';
    open STDIN, '<&', $stdio[0] and open STDOUT, '>&', $stdio[1] and open STDERR, '>&', $stdio[2] or return 'resources';
    $job->{may_escalate} || sys(prctl => 38, 1, 0, 0, 0) == 0 or return 'resources';
    my ($uid, $gid, $groups) = @$user{qw(uid gid groups)};
    sys(setgroups => scalar @$groups, pack 'L*', @$groups) == 0 && sys(setresgid => $gid, $gid, $gid) == 0
        && sys(setresuid => $uid, $uid, $uid) == 0 or return 'user';
    chdir $job->{cwd}[0] or return 'cwd';
    delete @ENV{qw(USER LOGNAME PWD OLDPWD SHLVL _ PERL_BADLANG SUDO_COMMAND SUDO_USER SUDO_UID SUDO_GID)};
    my %variables = (%ENV, HOME => $user->{home}, $job->{terminal} ? (TERM => 'xterm-256color') : (), @{ $job->{env} // [] });
    my @variables = map { "$_=$variables{$_}" } sort keys %variables;
    my ($program, $failure) = ($job->{argv}[0], 'program');
    return $failure unless length $program;
    my @paths = $program =~ m{/} ? $program : map { (length ? $_ : '.') . "/$program" } split /:/, $variables{PATH}, -1;
    $SIG{$_} = 'DEFAULT' for @IGNORED, 'FPE';
    for my $path (@paths) {
        # Perl's own `exec` would hand a file that is no program to the shell.
        sys(execve => "$path", pack('p* x8', @{ $job->{argv} }), pack('p* x8', @variables));
        my $cause = 0 + $!;
        next if grep { $cause == $_ } 2, 20, 36, 40 or $cause == 13 && @paths > 1 && !-e $path;
        return grep({ $cause == $_ } 7, 11, 12, 23, 24) ? 'resources' : 'executable' if $cause != 13;
        $failure = 'executable';
    }
    return $failure;
}

# The command's parent, which reports its pid and its end. It stands in between so that a command
# which kills its parent does not kill the supervisor.
sub shepherd {
    my ($report, $job, $user, @stdio) = @_;
    my $tell = sub { write_all($report, frame(@_)) };
    my ($failure, $failed) = make_pipe();
    my $main = $failure ? fork : undef;
    return $tell->('x', 'unstarted resources') unless defined $main;
    return write_all($failed, become($job, $user, @stdio)) unless $main;
    close $_ for $failed, @stdio, \*STDIN, \*STDOUT, \*STDERR;
    sysread $failure, my $reason, 64;
    $tell->('p', $main) unless $reason;
    waitpid $main, 0;
    $tell->('x', $reason ? "unstarted $reason" : $? & 127 ? 'signalled ' . ($? & 127) : 'exited ' . ($? >> 8));
}

# The descendants, and any other process that holds one of @marks open.
sub tree {
    my @marks = @_;
    my (%children, @found);
    for my $pid (grep { /\A\d+\z/ && $_ != $$ } names_in('/proc')) {
        open my $stat, '<', "/proc/$pid/stat" or next;
        my ($parent) = do { local $/; <$stat> } =~ /.*\) \S+ (\d+)/s or next;
        my %open = map { (readlink("/proc/$pid/fd/$_") // '') => 1 } @marks ? names_in("/proc/$pid/fd") : ();
        push @{ $children{ grep({ $open{$_} } @marks) ? $$ : $parent } }, $pid;
    }
    @found = @{ $children{$$} // [] };
    for (my $next = 0; $next < @found; $next++) { push @found, @{ delete $children{ $found[$next] } // [] } }
    return @found;
}

# All are stopped first, so that none forks into the room that a kill frees.
sub kill_tree {
    my %stopped;
    for (1 .. 16) { kill 'STOP', grep { !$stopped{$_}++ } tree(@_) or last }
    kill 'KILL', keys %stopped;
}
