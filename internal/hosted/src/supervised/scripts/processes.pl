# Reads the process tree from /proc.

sub PR_SET_NAME() { 15 }
# The name of sandkit's own processes, by which pack.pl tells them from the workload.
sub OWN_PROCESS_NAME() { 'sandkit-command' }
# How often a tree is searched for processes that were forked while their parents were being stopped.
sub MAX_STOP_ROUNDS() { 16 }

sub take_own_process_name {
    my $name = OWN_PROCESS_NAME;
    sys(prctl => PR_SET_NAME, $name, 0, 0, 0);
}

sub list_processes {
    my @processes;
    for my $pid (grep { /\A\d+\z/ } names_in('/proc')) {
        open my $file, '<', "/proc/$pid/stat" or next;
        # A name can hold newlines and parentheses.
        my $stat = join '', <$file>;
        my ($name, $state, $parent) = $stat =~ /\((.*)\) (\S+) (\d+)/s or next;
        push @processes, { pid => $pid, name => $name, state => $state, parent => $parent };
    }
    return @processes;
}

# The processes @found and all below them, each parent before its children.
sub with_descendants {
    my ($processes, @found) = @_;
    my %children_of;
    push @{ $children_of{ $_->{parent} } }, $_ for @$processes;
    for (my $next = 0; $next < @found; $next++) {
        my $children = delete $children_of{ $found[$next]{pid} } or next;
        push @found, @$children;
    }
    return @found;
}
