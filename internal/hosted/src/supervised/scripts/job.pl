# For the scripts that the service starts as root: reading the job, and finding users.

sub refuse {
    say_frame('f', fields(@_));
    exit 0;
}

# Returns the job, which has a list of values for each key, and what follows it: a string or a handle.
sub read_job {
    my ($header, $rest);
    if (my $path = delete $ENV{SANDKIT_PARCEL_FILE}) {
        open $rest, '<:raw', $path or die "cannot read $path: $!\n";
        unlink $path;
        (undef, $header) = read_frame($rest) or die "$path is cut short\n";
    } else {
        my @parts = sort grep { /\ASANDKIT_PARCEL_\d/ } keys %ENV;
        @parts or die "its variables did not arrive: sudo must keep them, as with `Defaults !env_reset`\n";
        ($header, $rest) = unpack 'x N/a* a*', pack 'H*', join '', delete @ENV{@parts};
    }
    my ($job, @pairs) = ({}, unpack '(N/a*)*', $header);
    while (my ($key, $value) = splice @pairs, 0, 2) { push @{ $job->{$key} }, $value }
    return ($job, $rest);
}

sub rows {
    -f $_[0] and open my $table, '<:raw', $_[0] or return;
    return map { chomp; [split /:/, $_, -1] } <$table>;
}

# Resolves USER or USER:GROUP, each a name or a number, as Docker does. A number needs no entry.
sub account {
    my ($user, $group) = split /:/, $_[0], 2;
    my $id = sub { $_[0] eq 'root' ? 0 : $_[0] =~ /\A\d{1,10}\z/ && $_[0] < 0xffffffff ? 0 + $_[0] : undef };
    my ($entry) = grep { $_->[0] eq $user || $_->[2] eq $user } rows('/etc/passwd');
    my $uid = $id->($entry ? $entry->[2] : $user) // return;
    my @groups = rows('/etc/group');
    my ($named) = grep { defined $group && $_->[0] eq $group } @groups;
    my $gid = $id->($named ? $named->[2] : $group // ($entry ? $entry->[3] : 0)) // return;
    my @joined = grep { $entry && !defined $group && index(",$_->[3],", ",$entry->[0],") >= 0 } @groups;
    my $home = $entry && $entry->[5] =~ m{\A/} ? $entry->[5] : $uid ? "/home/$uid" : '/root';
    return { uid => $uid, gid => $gid, groups => [$gid, grep { $_ != $gid } map { $_->[2] } @joined], home => $home };
}

sub make_state {
    make_folder($STATE) && chmod(0700, $STATE) && make_folder("$STATE/commands") unless -d "$STATE/commands";
}

# In the abstract namespace, so that none outlives its process.
sub address_of { return pack 'S a*', 1, "\0sandkit-$_[0]" }

sub is_root_at { return (unpack 'x4 L', getsockopt($_[0], 1, 17) // return 0) == 0 }
