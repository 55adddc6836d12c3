# What runs after the supervisor forks: the shepherd, and its child up to the moment when that becomes the command.
#
# A step that fails returns the reason in a word, which the client gets in the outcome `unstarted REASON`.

sub PR_SET_NO_NEW_PRIVS() { 38 }
# The parts of a wait status.
sub SIGNAL_MASK() { 0x7f }
sub EXIT_CODE_SHIFT() { 8 }

# The supervisor and the shepherd ignore these, so that a command which signals all that it can does not end them.
my @IGNORED_SIGNALS = qw(HUP INT QUIT TERM USR1 USR2 ALRM PIPE TSTP TTIN TTOU);
# These describe how the service started the supervisor, and would be wrong for the command.
my @SERVICE_VARIABLES = qw(USER LOGNAME PWD OLDPWD SHLVL _ PERL_BADLANG SUDO_COMMAND SUDO_USER SUDO_UID SUDO_GID);

# One of sandkit's own scripts is no secret and is large, so it comes as an argument, and not in the payload.
sub command_argv {
    my @interpreter = has_parameter('runs_script') ? ('perl', '-e', $ARGV[0], '--') : ();
    return (@interpreter, parameter_list('argv'));
}

sub command_variables {
    my ($account) = @_;
    my %variables = (%ENV, HOME => $account->{home});
    delete @variables{@SERVICE_VARIABLES};
    $variables{TERM} = 'xterm-256color' if has_parameter('terminal');
    return (%variables, parameter_list('env'));
}

# Starts a session, so that a signal can go to the command's process group, and takes the three standard streams.
sub enter_session {
    my ($stdin, $stdout, $stderr) = @_;
    return 0 if sys('setsid') < 0;
    return 0 if has_parameter('terminal') && !ioctl($stdin, TIOCSCTTY, 0);
    return open(STDIN, '<&', $stdin) && open(STDOUT, '>&', $stdout) && open(STDERR, '>&', $stderr);
}

# The uid goes last, since only root can change the others.
sub switch_user {
    my ($account) = @_;
    my @groups = @{ $account->{groups} };
    return sys(setgroups => scalar @groups, pack 'L*', @groups) == 0
        && sys(setresgid => ($account->{gid}) x 3) == 0
        && sys(setresuid => ($account->{uid}) x 3) == 0;
}

# Where a program may be. An empty entry of PATH means the current folder.
sub program_paths {
    my ($program, $search_path) = @_;
    return () if !length $program;
    return $program if $program =~ m{/};
    return map { length $_ ? "$_/$program" : "./$program" } split /:/, $search_path, -1;
}

sub is_one_of {
    my ($errno, @errnos) = @_;
    return scalar grep { $_ == $errno } @errnos;
}

# Like execvp. Perl's own `exec` would hand a file that is no program to the shell.
sub exec_program {
    my ($argv, %variables) = @_;
    my @environment = map { "$_=$variables{$_}" } sort keys %variables;
    my @paths = program_paths($argv->[0], $variables{PATH});
    my $reason = 'program';
    for my $path (@paths) {
        # Each list is pointers to strings, and then a null pointer.
        sys(execve => "$path", pack('p* x8', @$argv), pack('p* x8', @environment));
        my $errno = 0 + $!;
        next if is_one_of($errno, ENOENT, ENOTDIR, ENAMETOOLONG, ELOOP);
        return 'resources' if is_one_of($errno, E2BIG, EAGAIN, ENOMEM, ENFILE, EMFILE);
        return 'executable' if $errno != EACCES;
        # EACCES also comes from a folder in PATH that the user cannot search, which says nothing about the program.
        $reason = 'executable' if @paths == 1 || -e $path;
    }
    return $reason;
}

# Replaces this process with the command, or returns why it cannot.
sub become_command {
    my ($account, @stdio) = @_;
    enter_session(@stdio) or return 'resources';
    if (!has_parameter('may_escalate')) {
        sys(prctl => PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 or return 'resources';
    }
    switch_user($account) or return 'user';
    chdir parameter('cwd') or return 'cwd';
    # An ignored signal stays ignored across an exec. Perl itself ignores SIGFPE.
    $SIG{$_} = 'DEFAULT' for @IGNORED_SIGNALS, 'FPE';
    return exec_program([command_argv()], command_variables($account));
}

sub outcome_of {
    my ($status) = @_;
    my $signal = $status & SIGNAL_MASK;
    return $signal ? "signalled $signal" : 'exited ' . ($status >> EXIT_CODE_SHIFT);
}

# The shepherd is the command's parent, so that a command which kills its parent does not kill the supervisor.
# It writes the pid to $reports, and returns the outcome.
sub run_shepherd {
    my ($reports, $account, @stdio) = @_;
    # An exec closes this pipe, so it carries either nothing or the reason for a failure.
    my ($reason_read_end, $reason_write_end) = make_pipe() or return 'unstarted resources';
    my $pid = fork // return 'unstarted resources';
    if ($pid == 0) {
        write_all($reason_write_end, become_command($account, @stdio));
        exit 0;
    }
    close $_ for $reason_write_end, @stdio, \*STDIN, \*STDOUT, \*STDERR;
    sysread $reason_read_end, my $reason, CHUNK_BYTES;
    write_all($reports, encode_frame(FRAME_PID, $pid)) if !$reason;
    waitpid $pid, 0;
    return $reason ? "unstarted $reason" : outcome_of($?);
}
