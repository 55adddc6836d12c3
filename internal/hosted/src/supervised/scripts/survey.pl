# Prints every path and its fingerprint as fields, for another sandbox's pack.pl.

sub print_path {
    my ($path, $stat) = @_;
    print encode_fields($path, fingerprint($stat));
}

walk_sandbox(\&print_path);
close STDOUT or die "cannot print: $!\n";
