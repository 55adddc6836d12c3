# For the scripts that change files, as the caller's user. Their input is frames, of which the last is `z`.

my $scratch;
END { unlink $scratch if defined $scratch }

sub fail { $! = $_[0] if @_; die "$!\n" }

sub parent_of { return $_[0] =~ s{[^/]*\z}{}r }

# A watch knows these names, and so tells a replaced file from a new one.
sub scratch_beside {
    my ($path, $replaces) = @_;
    return $scratch = parent_of($path) . sprintf '.sandkit-%s-%d-%x', $replaces ? 'replacing' : 'creating', $$, rand 2**32;
}

sub create { sysopen my $file, $_[0], 0xc2, 0600 or return; binmode $file; return $file }

# Writes the data that comes next, and returns the frame after it.
sub receive_into {
    my ($file) = @_;
    while (1) {
        my ($type, $data) = read_frame(\*STDIN) or die "the content was cut short\n";
        return ($type, $data) if $type ne 'd';
        write_all($file, $data) or fail();
    }
}
