# Reads another sandbox's survey, and prints the frames that make its files the same as these.

my %theirs = unpack '(N/a*)*', do { local $/; <STDIN> };
my $since = (stat "$STATE/origin")[9] // 0;
my (@stopped, %first_name);

# Parents first, so that no shell sees a job stop. What the workload stopped itself is left so.
sub stop_workload {
    my %seen;
    for (1 .. 16) {
        my (%children, %is_ours, %is_stopped);
        for my $pid (grep { /\A\d+\z/ } names_in('/proc')) {
            open my $stat, '<', "/proc/$pid/stat" or next;
            my ($name, $state, $parent) = do { local $/; <$stat> } =~ /\((.*)\) (\S+) (\d+)/s or next;
            push @{ $children{$parent} }, $pid;
            ($is_ours{$pid}, $is_stopped{$pid}) = ($name eq $OWN_NAME, lc($state) eq 't');
        }
        my @below = grep { $is_ours{$_} } keys %is_ours;
        for (my $next = 0; $next < @below; $next++) { push @below, @{ delete $children{ $below[$next] } // [] } }
        my @new = grep { !$is_ours{$_} && !$is_stopped{$_} && !$seen{$_}++ } @below or last;
        push @stopped, grep { kill 'STOP', $_ } @new;
    }
}

sub continue_workload { kill 'CONT', reverse splice @stopped }
END { continue_workload() }

sub attributes {
    my ($path, $names) = ($_[0], "\0" x 65536);
    my $length = sys(llistxattr => "$path", $names, 65536);
    return map {
        my $value = "\0" x 65536;
        my $size = sys(lgetxattr => "$path", "$_", $value, 65536);
        $size < 0 ? () : ($_, substr $value, 0, $size);
    } grep { /\A(?:user\.|system\.posix_acl|security\.capability)/ } split /\0/, substr $names, 0, $length < 0 ? 0 : $length;
}

# One at a time, since each lets the workload go on.
sys(prctl => 15, "$OWN_NAME", 0, 0, 0);
open my $turn, '>', "$STATE/turn" or die "cannot write in $STATE: $!\n";
flock $turn, 2;
# In a file first, so that the workload does not wait for the network.
open my $out, '+>:raw', "$STATE/changes" or die "cannot write in $STATE: $!\n";
unlink "$STATE/changes";
my $put = sub { write_all($out, frame(@_)) or die "$!\n" };
stop_workload();
walk(sub {
    my ($path, @facts) = @_;
    return if (delete($theirs{$path}) // '') eq summary(@facts) && $facts[10] < $since;
    my $type = $facts[2] >> 12;
    my $other = $type != 4 && $facts[3] > 1 ? ($first_name{"@facts[0, 1]"} //= $path) : $path;
    return $put->('h', fields($path, $other)) if $other ne $path;
    $put->('e', fields($path, @facts[2, 4, 5, 9], readlink($path) // '', attributes($path)));
    return if $type != 8;
    open my $file, '<:raw', $path or die "cannot read $path: $!\n";
    while (sysread($file, my $data, 1 << 20) // die "cannot read $path: $!\n") { $put->('d', $data) }
});
continue_workload();
close $turn;
$put->('x', $_) for keys %theirs;
$put->('l', $_) for grep { -d $_ && !m{\A/(?:\z|(?:dev|proc|run|sys)(?:/|\z))} } @MOUNTS;
$put->('z');
sysseek $out, 0, 0;
while (sysread $out, my $data, 1 << 16) { write_all(\*STDOUT, $data) or exit 1 }
