# For the scripts that copy a whole sandbox: visits what a snapshot holds, each folder before its entries.

my @MOUNTS = do {
    open my $mounts, '<', '/proc/self/mountinfo' or die "cannot list the mounts: $!\n";
    map { (split / /)[4] =~ s/\\(\d{3})/chr oct $1/ger } <$mounts>;
};
my %LEFT_OUT = map { $_ => 1 } $STATE, @MOUNTS, qw(/run /etc/hosts /etc/hostname /etc/resolv.conf /etc/machine-id);

sub walk {
    my ($visit, @ahead) = ($_[0], '');
    while (defined(my $folder = pop @ahead)) {
        for my $path (grep { !$LEFT_OUT{$_} } map { "$folder/$_" } names_in("$folder/")) {
            my @facts = lstat $path or next;
            push @ahead, $path if -d _;
            $visit->($path, @facts) if -d _ || -f _ || -l _ || -p _;
        }
    }
}

# The mode, the owners, the time, and but for a folder the size.
sub summary { return join ' ', @_[2, 4, 5, 9], $_[2] >> 12 == 4 ? () : $_[7] }
