# Answers a request about a command: through its supervisor while that runs, and afterwards from its state file.

sub FRAME_LISTED_COMMAND() { 'l' }

# Returns the socket on which the answer comes, or nothing if the command has no supervisor.
sub send_to_supervisor {
    my ($id, @request) = @_;
    my $socket = new_unix_socket();
    connect $socket, supervisor_address($id) or return;
    is_peer_root($socket) or return;
    write_all($socket, encode_frame(FRAME_REQUEST, encode_fields(@request))) or return;
    return $socket;
}

# Returns whether there was an answer. A supervisor that is just exiting gives none.
sub relay_to_supervisor {
    my $socket = send_to_supervisor(@_) or return 0;
    my $was_answered = 0;
    while (sysread $socket, my $data, CHUNK_BYTES) {
        send_bytes($data);
        $was_answered = 1;
    }
    return $was_answered;
}

# Returns the summary in the first state file that has one of @suffixes. Its `file` is open at the log's chunks.
sub read_summary {
    my ($id, @suffixes) = @_;
    for my $suffix (@suffixes) {
        open my $file, '<:raw', state_file($id, $suffix) or next;
        my ($kind, $fields) = read_frame($file) or next;
        my %summary = (file => $file);
        @summary{@SUMMARY_FIELDS} = decode_fields($fields);
        return \%summary;
    }
    return;
}

# Returns what the list says of a command, or nothing if the command is not listed.
sub describe_command {
    my ($id) = @_;
    my $socket = send_to_supervisor($id, 'describe');
    my ($is_live, $live_exit) = $socket ? read_frame($socket) : ();
    my $summary = read_summary($id, ENDED_BACKGROUND, $is_live ? LIVE : ()) or return;
    return if !length $summary->{title};
    delete $summary->{file};
    return { %$summary, id => $id, exit => $summary->{exit} || $live_exit };
}

# Lists, oldest first, the commands that run and the latest background commands that have ended.
sub list_commands {
    my %is_candidate;
    for my $name (names_in(COMMANDS_FOLDER)) {
        my ($id, $suffix) = $name =~ /\A(\w+)\.(\w+)\z/ or next;
        $is_candidate{$id} = 1 if $suffix eq LIVE || $suffix eq ENDED_BACKGROUND;
    }
    my @commands = map { describe_command($_) } keys %is_candidate;
    my @newest_first = sort { $b->{start_time} <=> $a->{start_time} } @commands;
    my $ended_count = 0;
    my @listed = grep { !$_->{exit} || ++$ended_count <= KEPT_BACKGROUND_COMMANDS } @newest_first;
    send_frame(FRAME_LISTED_COMMAND, encode_fields(@$_{qw(id pid title exit)})) for reverse @listed;
    send_frame(FRAME_REPLY);
}

# For a command whose supervisor was killed. Its process group is killed too, so that the report is true.
sub declare_killed {
    my ($id, $summary, $reader_offset) = @_;
    kill 'KILL', -$summary->{pid} if $summary->{pid};
    unlink state_file($id, LIVE);
    # The duration is unknown.
    $summary->{exit} = KILLED . ' 0';
    # The log is lost, so it is taken to end where the reader is.
    $summary->{log_start} = $reader_offset // 0;
}

sub load_log {
    my ($summary) = @_;
    $log{exit} = $summary->{exit};
    $log{exit_offset} = $summary->{exit_offset};
    $log{end} = $summary->{log_start};
    while (my ($kind, $data) = read_frame($summary->{file})) {
        append_to_log($kind, $data);
    }
}

sub answer_from_state_file {
    my ($id, $verb, @arguments) = @_;
    my $summary = read_summary($id, ENDED_BACKGROUND, ENDED_TIED, LIVE)
        or refuse('missing', 'no such process: it never ran here, or ended and is forgotten');
    declare_killed($id, $summary, @arguments) if !length $summary->{exit};
    # Any other request has nothing left to act on.
    return send_frame(FRAME_REPLY) if !is_read_request($verb);
    load_log($summary);
    my $reader = new_reader($summary->{pid}, $verb, @arguments);
    send_bytes($reader->{unsent});
    send_bytes(next_frame_for($reader)) until $reader->{is_done};
}

read_payload();
$SIG{PIPE} = 'IGNORE';
if (parameter('request') eq 'list') {
    list_commands();
} else {
    my @request = (parameter('id'), parameter_list('request'));
    relay_to_supervisor(@request) or answer_from_state_file(@request);
}
