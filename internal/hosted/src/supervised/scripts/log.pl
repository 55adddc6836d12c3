# A command's recent output. Offsets count the bytes of both streams.

my (@chunks, $exit, $exit_at);
my $log_end = 0;

sub log_start { return @chunks ? $chunks[0][0] : $log_end }

sub append {
    my ($type, $data) = @_;
    my $last = $chunks[-1];
    if ($last && $last->[1] eq $type && length $last->[2] < 4096) { $last->[2] .= $data }
    else { push @chunks, [$log_end, $type, $data] }
    $log_end += length $data;
}

# What to send a reader next, or '' if it must wait.
sub next_frame {
    my ($reader) = @_;
    my $at = $reader->{at};
    if (defined $exit && ($reader->{quiet} || ($at >= $exit_at || $at >= $log_end) && $at >= $reader->{until})) {
        $reader->{done} = 1;
        return frame('x', $exit);
    }
    if ($reader->{stop} && $at >= $reader->{stop}) { $reader->{done} = 1; return frame('w') }
    return '' if $reader->{quiet} || $at >= $log_end;
    if ($at < log_start()) {
        $reader->{at} = log_start();
        return frame('s', $reader->{at} - $at);
    }
    my ($low, $high) = (0, $#chunks);
    while ($low < $high) {
        my $middle = ($low + $high + 1) >> 1;
        if ($chunks[$middle][0] <= $at) { $low = $middle } else { $high = $middle - 1 }
    }
    my ($start, $type, $data) = @{ $chunks[$low] };
    $reader->{at} = $start + length $data;
    return frame($type, substr $data, $at - $start);
}

# A reader for the request `attach OFFSET HOLDS WINDOW` or `wait`, with its first frame in `out`.
# After a window that is not 0, it ends with the frame `w`.
sub new_reader {
    my ($pid, $verb, $offset, $holds, $window) = @_;
    return { done => 1, out => frame('f', fields('invalid', "offset $offset is past the $log_end bytes of output so far")) }
        if $offset > $log_end;
    return { at => $offset, until => $holds ? 0 : $log_end, holds => $holds, quiet => $verb eq 'wait',
        stop => $window && $offset + $window, out => frame('p', $pid) };
}
