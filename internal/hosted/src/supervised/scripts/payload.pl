# Reads the payload that payload.rs sends to each script that the service starts: parameters, and then stdin.

# A small payload is the hex in the variables with this prefix and the numbers from 0 up.
sub INLINE_PAYLOAD_PREFIX() { 'SANDKIT_PARCEL_' }
# A large payload is in the file that this variable names.
sub PAYLOAD_FILE_VARIABLE() { 'SANDKIT_PARCEL_FILE' }

# The list of values for each key.
my %parameters;

sub has_parameter { return exists $parameters{ $_[0] } }

sub parameter_list { return @{ $parameters{ $_[0] } // [] } }

# The first value, or undef.
sub parameter {
    my ($value) = parameter_list(@_);
    return $value;
}

sub store_parameters {
    my @fields = decode_fields(@_);
    while (my ($key, $value) = splice @fields, 0, 2) {
        push @{ $parameters{$key} }, $value;
    }
}

# Returns the stdin, as a string.
sub read_inline_payload {
    my @parts;
    while (defined(my $part = delete $ENV{ INLINE_PAYLOAD_PREFIX . scalar @parts })) {
        push @parts, $part;
    }
    @parts or die "its variables did not arrive: sudo must keep them, as with `Defaults !env_reset`\n";
    my ($kind, $fields, $stdin) = unpack 'a N/a* a*', pack 'H*', join '', @parts;
    store_parameters($fields);
    return $stdin;
}

# Returns the stdin, as a handle.
sub read_payload_file {
    my ($path) = @_;
    my $file;
    if (!open $file, '<:raw', $path) {
        # A request that is delivered twice finds that its first run has taken the file.
        refuse('repeated', "$path is gone") if $! == ENOENT;
        die "cannot read $path: $!\n";
    }
    unlink $path;
    my ($kind, $fields) = read_frame($file) or die "$path is cut short\n";
    store_parameters($fields);
    return $file;
}

# Stores the parameters, and returns the stdin. The variables are deleted, so that no command inherits them.
sub read_payload {
    my $path = delete $ENV{ PAYLOAD_FILE_VARIABLE() };
    return $path ? read_payload_file($path) : read_inline_payload();
}
