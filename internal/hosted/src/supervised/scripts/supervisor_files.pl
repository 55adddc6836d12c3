# Writes the state files from which control.pl answers once the supervisor has exited, and removes old ones.

# How much of a command line the list of commands shows.
sub MAX_TITLE_BYTES() { 1024 }
sub KEPT_TIED_COMMANDS() { 32 }
# Old files go in batches of this many, so that most commands need not look at their ages.
sub FORGET_BATCH() { 32 }
# How far ahead the mtime of a file is set while its client has yet to read it, which makes it the last to go.
sub UNREAD_FILE_SECONDS() { 3600 }

sub own_state_file { return state_file(parameter('id'), @_) }

sub ended_suffix { return has_parameter('tied') ? ENDED_TIED : ENDED_BACKGROUND }

# A command with no title is not listed.
sub title {
    return '' if has_parameter('runs_script');
    return substr join(' ', parameter_list('argv')), 0, MAX_TITLE_BYTES;
}

# Replaces the file in one step. A failure is ignored, since a full disk must not stop commands.
sub write_state_file {
    my ($suffix, @chunks) = @_;
    my %summary = (
        pid => $command{pid} // '',
        start_time => $command{start_time},
        title => title(),
        exit => $log{exit} // '',
        exit_offset => $log{exit_offset},
        log_start => log_start(),
    );
    my $content = encode_frame(FRAME_SUMMARY, encode_fields(@summary{@SUMMARY_FIELDS}));
    $content .= encode_frame($_->{kind}, $_->{data}) for @chunks;
    my $draft = own_state_file('new');
    open my $file, '>:raw', $draft or return;
    return if write_all($file, $content) && rename($draft, own_state_file($suffix));
    unlink $draft;
}

sub write_final_state_file {
    write_state_file(ended_suffix(), @{ $log{chunks} });
    if (defined $window{start} && $log{end} > $window{start} + $window{bytes}) {
        my $future = time() + UNREAD_FILE_SECONDS;
        utime $future, $future, own_state_file(ended_suffix());
    }
    unlink own_state_file(LIVE);
}

sub forget_old_commands {
    my $suffix = ended_suffix();
    my $kept = has_parameter('tied') ? KEPT_TIED_COMMANDS : KEPT_BACKGROUND_COMMANDS;
    my @paths = map { COMMANDS_FOLDER . "/$_" } grep { /\.$suffix\z/ } names_in(COMMANDS_FOLDER);
    return if @paths < $kept + FORGET_BATCH;
    my %age = map { ($_, scalar -M $_) } @paths;
    # An mtime has whole seconds. An id starts with the time, and so breaks a tie.
    my @newest_first = sort { $age{$a} <=> $age{$b} || $b cmp $a } @paths;
    unlink splice @newest_first, $kept;
}
