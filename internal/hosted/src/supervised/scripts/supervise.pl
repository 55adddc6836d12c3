# Sees one command through, and tells of it in frames on stdout and to control.pl.

my ($KEPT, $LEAD, $CHUNK) = (1 << 20, 1 << 18, 1 << 16);
my ($job, $input) = read_job();
my ($id, $timeout) = ($job->{id}[0], $job->{timeout}[0]);
my $record = "$STATE/commands/$id";
$SIG{$_} = 'IGNORE' for @IGNORED;
umask 022;
make_state();

sub now { my $time = "\0" x 16; sys(clock_gettime => $_[0] // 1, $time); my @parts = unpack 'q q', $time; return $parts[0] + $parts[1] / 1e9 }
sub nonblocking { fcntl $_[0], 4, 2048 | fcntl $_[0], 3, 0; return $_[0] }
sub would_block { return $! == $EAGAIN || $! == $EINTR }

# A request that comes twice must not run twice.
socket my $listener, 1, 1, 0 or die "cannot make a socket: $!\n";
bind $listener, address_of($id) and !grep { -e "$record.$_" } qw(tied started) or refuse('repeated', '');
listen $listener, 64;

my ($began, $began_on, $adopts) = (now(), now(0), sys(prctl => 36, 1, 0, 0, 0) == 0);
my ($pid, $verdict, $report, $shepherd, $terminal, $feed, $pressed_at, @marks, @outputs, @killers);
my ($unfed, $source) = ref $input ? ('', $input) : ($input, undef);
my @readers;
# Where the service takes all output at once, the command is held back by what its client has asked for.
my $window = $job->{window}[0];
my $asked = $window ? { from => 0 } : undef;
sys(prctl => 15, "$OWN_NAME", 0, 0, 0);

sub start {
    my $user = account($job->{user}[0]) or return 'user';
    my ($stdin, @theirs) = $job->{stdin}[0];
    if ($job->{terminal}) {
        ($terminal, my $slave) = make_terminal(@{ $job->{terminal} }) or return 'resources';
        @theirs = ($slave) x 3;
        @outputs = (['o', $feed = nonblocking($terminal)]);
        $source = \*STDIN if $stdin eq 'open';
    } else {
        if ($stdin eq 'data') { ($theirs[0], $feed) = make_pipe() or return 'resources'; nonblocking($feed) }
        else { open $theirs[0], '<&', \*STDIN and open STDIN, '<', '/dev/null' or return 'resources' }
        for my $type (qw(o e)) {
            my ($ours, $other) = make_pipe() or return 'resources';
            push @theirs, $other;
            push @outputs, [$type, nonblocking($ours)];
        }
    }
    # So that /dev/stdout and its like can be opened.
    chown $user->{uid}, $user->{gid}, grep { -p $_ || $terminal } @theirs;
    # Where nothing adopts orphans, they are known by the output that they inherit.
    @marks = map { readlink '/proc/self/fd/' . fileno $_ } @theirs[1, 2] unless $adopts;
    ($report, my $reporting) = make_pipe() or return 'resources';
    $shepherd = fork // return 'resources';
    return undef if $shepherd;
    close $_ for grep { $_ } $listener, $report, $feed, map { $_->[1] } @outputs;
    shepherd($reporting, $job, $user, @theirs);
    exit 0;
}

sub save {
    my ($ending, @frames) = @_;
    open my $file, '>:raw', "$record.new" or return;
    my $facts = fields($pid // '', $began_on, $job->{title}[0] // '', $exit // '', $exit_at // 0, log_start());
    write_all($file, join '', frame('i', $facts), @frames) and rename "$record.new", "$record.$ending" or unlink "$record.new";
}

sub forget_old_commands {
    my ($ending, $kept) = @_;
    my %age = map { $_ => 0 } grep { /\.$ending\z/ } names_in("$STATE/commands");
    return if keys %age < $kept + 32;
    $age{$_} = -M "$STATE/commands/$_" for keys %age;
    my @newest_first = sort { $age{$a} <=> $age{$b} || $b cmp $a } keys %age;
    unlink map { "$STATE/commands/$_" } @newest_first[$kept .. $#newest_first];
}

sub greet {
    return if @readers && $readers[0]{is_first};
    unshift @readers, { %{ new_reader($pid // '', 'attach', 0, 1, $window) }, is_first => 1, handle => nonblocking(\*STDOUT) };
}

# Returns whether it got any.
sub take_output {
    my ($output) = @_;
    my $read = sysread $output->[1], my $data, $CHUNK;
    append($output->[0], $data) if $read;
    @outputs = grep { $_ != $output } @outputs if defined $read ? !$read : !would_block();
    return $read;
}

sub finish {
    # What was written before now. A background writer cannot make that endless.
    for my $output (my @open = @outputs) {
        my $enough = $log_end + $KEPT;
        1 while $log_end < $enough && take_output($output);
    }
    ($exit, $exit_at) = (sprintf('%s %d', $_[0], (now() - $began) * 1e6), $log_end);
    greet() unless $pid;
}

sub take_report {
    my ($type, $said) = read_frame($report);
    if (!$type) {
        undef $report;
        waitpid $shepherd, 0;
        $verdict //= 'signalled 9' unless defined $exit;
    } elsif ($type eq 'p') {
        $pid = $said;
        save('live');
        greet();
    } elsif (!$verdict) {
        finish($said);
        $job->{tied} ? unlink("$record.live") : save('live');
    }
}

sub take_request {
    accept my $client, $listener or return;
    binmode $client;
    my $bits = '';
    vec($bits, fileno $client, 1) = 1;
    is_root_at($client) && select($bits, undef, undef, 2) > 0 or return;
    my ($verb, @arguments) = unpack '(N/a*)*', (read_frame($client))[1] // return;
    my $reply = frame('r');
    if ($verb eq 'attach' || $verb eq 'wait') {
        # The stream that this one replaces may never be read again.
        if ($arguments[1]) { $_->{holds} = 0 for @readers; $asked = { from => $arguments[0] } if $window }
        return push @readers, { %{ new_reader($pid // '', $verb, @arguments) }, handle => nonblocking($client) };
    } elsif ($verb eq 'kill') {
        $verdict //= 'signalled 9';
        return push @killers, $client;
    } elsif ($verb eq 'signal') {
        kill 0 + $arguments[0], -$pid if $pid && !defined $exit;
    } elsif ($verb eq 'resize') {
        $terminal ? set_size($terminal, @arguments) : ($reply = frame('f', fields('invalid', 'the command has no terminal')));
    } elsif ($verb eq 'release') {
        undef $asked;
    } elsif ($verb eq 'describe') {
        $reply = frame('r', $exit);
    }
    write_all($client, $reply);
}

sub send_more {
    my ($reader) = @_;
    while (length($reader->{out}) || !$reader->{done} && length($reader->{out} = next_frame($reader))) {
        my $sent = syswrite $reader->{handle}, $reader->{out};
        return if !defined $sent && would_block();
        @$reader{qw(done out)} = (1, '') unless $sent;
        substr $reader->{out}, 0, $sent, '';
    }
}

sub feed_more {
    if (length $unfed) {
        my $sent = syswrite $feed, $unfed;
        ($feed, $unfed, $source) = (undef, '', undef) unless defined $sent || would_block();
        substr $unfed, 0, $sent, '' if $sent;
    }
    return if length $unfed || $source || !$feed;
    # A terminal has no lasting end of input, so Ctrl-D is pressed for as long as it lives.
    if (!$terminal) { undef $feed }
    elsif (now() - ($pressed_at // 0) >= 0.2) { syswrite $feed, "\x04"; $pressed_at = now() }
}

# It stops waiting for a client that has been sent the exit, and for one that may have left a started command for good.
sub awaits_client {
    $asked && $log_end >= $asked->{from} + $window + $LEAD or return 0;
    my $has_exit = defined $exit && $exit_at <= $asked->{from} + $window;
    undef $asked if $has_exit || !$job->{tied} && now() > ($asked->{since} //= now()) + 60;
    return !!$asked;
}

# Returns whether anything of the command still runs.
sub reap {
    while ((my $child = waitpid -1, 3) != -1) {
        return 1 if !$child;
        kill 'CONT', $child if $child == $shepherd;
    }
    return !!$report || @marks && @outputs;
}

if (my $reason = start()) { undef $report; finish("unstarted $reason") }
$SIG{CHLD} = sub { };
my ($is_over, $pause, $beat_at) = (0, 0.001, $began);
while (1) {
    $verdict //= 'timed out' if $timeout && !defined $exit && now() >= $began + $timeout;
    kill_tree(@marks) if $verdict && !$is_over;
    if (!$is_over && (!reap() || $verdict && !$report && !tree(@marks))) {
        $is_over = 1;
        finish($verdict // 'signalled 9') unless defined $exit;
        for my $output (my @open = @outputs) { 1 while take_output($output) }
        ($feed, $source, @outputs) = ();
        # Before anyone hears of the end, so that whoever asks next is told the same.
        save($job->{tied} ? 'tied' : 'started', map { frame($_->[1], $_->[2]) } @chunks);
        # The rest will be read from the record, which so is the last to be forgotten.
        utime((time() + 3600) x 2, "$record.tied", "$record.started") if $asked && $log_end > $asked->{from} + $window;
        unlink "$record.live";
        close $listener;
        write_all($_, frame('r')) for splice @killers;
    }
    feed_more() if $feed;
    # Such a service says nothing while a command is silent, and so a live stream would look stalled.
    if ($window && now() > $beat_at + 20) { $beat_at = now(); $_->{out} .= frame('k') for grep { !$_->{done} } @readers }
    send_more($_) for @readers;
    @readers = grep { !$_->{done} || length $_->{out} } @readers;
    last if $is_over && !@readers;
    my ($behind) = sort { $a <=> $b } $log_end, map { $_->{holds} ? $_->{at} : () } @readers;
    my $needed = $asked && $asked->{from} < $behind ? $asked->{from} : $behind;
    shift @chunks while @chunks > 1 && $chunks[1][0] <= $needed && ($chunks[1][0] + $KEPT <= $log_end || @chunks > 16384);

    my @sources = grep { $_ } $report, !$is_over && ($pid || defined $exit) && $listener, !length $unfed && $source;
    my @flowing = $log_end - $behind < $LEAD && $pid && !awaits_client() || $verdict && @marks ? @outputs : ();
    my ($readable, $writable) = ('', '');
    vec($readable, fileno $_, 1) = 1 for @sources, map { $_->[1] } @flowing;
    vec($writable, fileno $_, 1) = 1 for length $unfed && $feed ? $feed : (), map { length $_->{out} ? $_->{handle} : () } @readers;
    # A child's end can slip in just before the wait, so that is never long.
    $pause *= 2 if !$report && $pause < 0.5;
    my ($wait) = sort { $a <=> $b } $report ? 1 : $pause, $verdict ? 0.02 : (), $terminal && !$source ? 0.2 : (),
        $timeout && !defined $exit && !$verdict ? abs($began + $timeout - now()) : ();
    select($readable, $writable, undef, $wait) > 0 or next;
    my $is_ready = sub { $_[0] && defined fileno $_[0] && vec $readable, fileno $_[0], 1 };
    $is_ready->($_->[1]) and take_output($_) for @flowing;
    sysread $source, $unfed, $CHUNK or undef $source if $is_ready->($source);
    take_request() if $is_ready->($listener);
    take_report() if $is_ready->($report);
}
forget_old_commands($job->{tied} ? ('tied', 32) : ('started', 64));
