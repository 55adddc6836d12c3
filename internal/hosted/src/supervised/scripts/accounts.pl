# Finds users and groups in the image's own tables, as Docker does.

# The kernel reserves this id to mean "no change".
sub INVALID_ID() { 0xffffffff }

# The rows of a table such as /etc/passwd, each as a hash with the keys @columns.
sub read_table {
    my ($path, @columns) = @_;
    # Opening a FIFO would block.
    -f $path or return;
    open my $table, '<:raw', $path or return;
    my @rows;
    while (my $line = <$table>) {
        chomp $line;
        my %row;
        @row{@columns} = split /:/, $line, -1;
        push @rows, \%row;
    }
    return @rows;
}

# A uid or gid as a number, or undef. `root` needs no entry.
sub parse_id {
    my ($text) = @_;
    return 0 if $text eq 'root';
    return $text =~ /\A\d{1,10}\z/ && $text < INVALID_ID ? 0 + $text : undef;
}

sub home_of {
    my ($entry, $uid) = @_;
    return $entry->{home} if $entry && $entry->{home} =~ m{\A/};
    return $uid ? "/home/$uid" : '/root';
}

# Resolves USER or USER:GROUP, each a name or a number. A number needs no entry. Returns nothing for an unknown name.
sub find_account {
    my ($user, $group) = split /:/, $_[0], 2;
    my @users = read_table('/etc/passwd', qw(name password uid gid comment home));
    my @groups = read_table('/etc/group', qw(name password gid members));
    my ($entry) = grep { $_->{name} eq $user || $_->{uid} eq $user } @users;
    my $uid = parse_id($entry ? $entry->{uid} : $user) // return;

    my $gid = 0;
    my @memberships;
    if (defined $group) {
        my ($named) = grep { $_->{name} eq $group } @groups;
        $gid = parse_id($named ? $named->{gid} : $group) // return;
    } elsif ($entry) {
        $gid = parse_id($entry->{gid}) // return;
        @memberships = grep { index(",$_->{members},", ",$entry->{name},") >= 0 } @groups;
    }
    my @other_gids = grep { $_ != $gid } map { $_->{gid} } @memberships;
    return { uid => $uid, gid => $gid, groups => [$gid, @other_gids], home => home_of($entry, $uid) };
}
