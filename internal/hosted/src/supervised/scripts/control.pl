# Answers a request about a command: through its supervisor while that lives, and then from its record.

my ($job) = read_job();
my ($id, @request) = ($job->{id}[0], @{ $job->{request} });

sub call {
    my ($id, @request) = @_;
    socket my $supervisor, 1, 1, 0 or die "cannot make a socket: $!\n";
    binmode $supervisor;
    connect $supervisor, address_of($id) and is_root_at($supervisor) or return;
    return write_all($supervisor, frame('q', fields(@request))) && $supervisor;
}

sub open_record {
    my ($id, @endings) = @_;
    for my $ending (@endings) {
        open my $file, '<:raw', "$STATE/commands/$id.$ending" or next;
        return ($file, unpack '(N/a*)*', (read_frame($file))[1] // next);
    }
    return;
}

sub list {
    my (%listed, $ended);
    for my $id (map { /\A(\w+)\.(?:live|started)\z/ } names_in("$STATE/commands")) {
        my ($is_live, $end) = read_frame(call($id, 'describe') || \*STDIN);
        my (undef, $pid, $began, $title, $recorded) = open_record($id, 'started', $is_live ? 'live' : ()) or next;
        $listed{$id} = [$began, $pid, $title, $recorded || $end] if length $title;
    }
    my @newest_first = grep { !$listed{$_}[3] || ++$ended <= 64 } sort { $listed{$b}[0] <=> $listed{$a}[0] } keys %listed;
    say_frame('l', fields($_, @{ $listed{$_} }[1 .. 3])) for reverse @newest_first;
    say_frame('r');
}

$SIG{PIPE} = 'IGNORE';
if ($request[0] eq 'list') { list(); exit 0 }
if (my $supervisor = call($id, @request)) {
    my $was_answered;
    while (sysread $supervisor, my $data, 1 << 16) { $was_answered = write_all(\*STDOUT, $data) or exit 1 }
    exit 0 if $was_answered;
}
(my ($file, $pid), undef, undef, $exit, $exit_at, $log_end) = open_record($id, qw(started tied live))
    or refuse('missing', 'no such process: it never ran here, or ended and is forgotten');
# Its supervisor was killed. What can still be found of it dies too, so that the report is true.
if (!length $exit) {
    kill 'KILL', -$pid if $pid;
    unlink "$STATE/commands/$id.live";
    ($exit, $log_end) = ('signalled 9 0', $request[1] // 0);
}
if ($request[0] ne 'attach' && $request[0] ne 'wait') { say_frame('r'); exit 0 }
while (my ($type, $data) = read_frame($file)) { append($type, $data) }
my $reader = new_reader($pid, @request);
write_all(\*STDOUT, $reader->{out});
write_all(\*STDOUT, next_frame($reader)) or exit 1 until $reader->{done};
