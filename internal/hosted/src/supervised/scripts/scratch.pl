# Scratch files. A new file is written under a scratch name and then renamed, so that nobody sees a part of it.

# The name says what the rename will do, so that watch.pl can tell a replaced file from a new one.
sub CREATING_PREFIX() { '.sandkit-creating-' }
sub REPLACING_PREFIX() { '.sandkit-replacing-' }

# The latest scratch path, which a script that fails must not leave behind.
my $latest_scratch;
END { unlink $latest_scratch if defined $latest_scratch }

# The path up to and with its last slash.
sub parent_of { return $_[0] =~ s{[^/]*\z}{}r }

sub scratch_path_in {
    my ($folder, $will_replace) = @_;
    my $prefix = $will_replace ? REPLACING_PREFIX : CREATING_PREFIX;
    $latest_scratch = sprintf '%s%s%d-%x', $folder, $prefix, $$, rand 2**32;
    return $latest_scratch;
}

sub is_replacing_name { return index($_[0], REPLACING_PREFIX) == 0 }

sub is_scratch_name { return index($_[0], CREATING_PREFIX) == 0 || is_replacing_name($_[0]) }
