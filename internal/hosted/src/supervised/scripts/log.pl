# A command's recent output and its exit, and the readers that follow them.
#
# An offset counts the bytes of stdout and stderr together, from the command's start.

sub FRAME_PID() { 'p' }
sub FRAME_STDOUT() { 'o' }
sub FRAME_STDERR() { 'e' }
sub FRAME_SKIPPED() { 's' }
sub FRAME_KEEPALIVE() { 'k' }
sub FRAME_WINDOW_END() { 'w' }
sub FRAME_EXIT() { 'x' }

# The outcome of a command that got SIGKILL.
sub KILLED() { 'signalled 9' }
# A chunk under this size takes in the next output of its stream, so that many small writes cost little memory.
sub SMALL_CHUNK_BYTES() { 4096 }

my %log = (
    # Oldest first. Each has an offset, a frame's kind, and data.
    chunks => [],
    # The offset after the last byte.
    end => 0,
    # Once the main process has ended: the data of the exit frame, and the log's end at that moment.
    exit => undef,
    exit_offset => 0,
);

sub log_start { return @{ $log{chunks} } ? $log{chunks}[0]{offset} : $log{end} }

sub has_exit { return defined $log{exit} }

sub append_to_log {
    my ($kind, $data) = @_;
    my $last = $log{chunks}[-1];
    if ($last && $last->{kind} eq $kind && length($last->{data}) < SMALL_CHUNK_BYTES) {
        $last->{data} .= $data;
    } else {
        push @{ $log{chunks} }, { offset => $log{end}, kind => $kind, data => $data };
    }
    $log{end} += length $data;
}

# Finds the chunk that holds an offset, by binary search.
sub chunk_at {
    my ($offset) = @_;
    my $low = 0;
    my $high = $#{ $log{chunks} };
    while ($low < $high) {
        my $middle = int(($low + $high + 1) / 2);
        if ($log{chunks}[$middle]{offset} <= $offset) {
            $low = $middle;
        } else {
            $high = $middle - 1;
        }
    }
    return $log{chunks}[$low];
}

sub is_read_request { return $_[0] eq 'attach' || $_[0] eq 'wait' }

# A reader for the request `attach` or `wait`. Its first frame is in `unsent`, and `is_done` is set with its last.
sub new_reader {
    my ($pid, $verb, $offset, $is_lossless, $window) = @_;
    if ($offset > $log{end}) {
        my $message = "offset $offset is past the $log{end} bytes of output so far";
        return { unsent => failure_frame('invalid', $message), is_done => 1 };
    }
    return {
        unsent => encode_frame(FRAME_PID, $pid),
        offset => $offset,
        is_lossless => $is_lossless,
        is_exit_only => $verb eq 'wait',
        # A reader that comes late also gets what background processes have printed since the exit.
        min_exit_offset => $is_lossless ? 0 : $log{end},
        window_end => $window ? $offset + $window : 0,
    };
}

sub is_due_exit {
    my ($reader) = @_;
    return 0 if !has_exit();
    return 1 if $reader->{is_exit_only};
    return 0 if $reader->{offset} < $reader->{min_exit_offset};
    return $reader->{offset} >= $log{exit_offset} || $reader->{offset} >= $log{end};
}

# Returns a reader's next frame and moves the reader past it, or returns '' if the reader must wait.
sub next_frame_for {
    my ($reader) = @_;
    my $offset = $reader->{offset};
    if (is_due_exit($reader)) {
        $reader->{is_done} = 1;
        return encode_frame(FRAME_EXIT, $log{exit});
    }
    if ($reader->{window_end} && $offset >= $reader->{window_end}) {
        $reader->{is_done} = 1;
        return encode_frame(FRAME_WINDOW_END);
    }
    return '' if $reader->{is_exit_only} || $offset >= $log{end};
    if ($offset < log_start()) {
        $reader->{offset} = log_start();
        return encode_frame(FRAME_SKIPPED, log_start() - $offset);
    }
    my $chunk = chunk_at($offset);
    $reader->{offset} = $chunk->{offset} + length $chunk->{data};
    return encode_frame($chunk->{kind}, substr $chunk->{data}, $offset - $chunk->{offset});
}
