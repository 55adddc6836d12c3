# Lists every path with its summary.

walk(sub { my $path = shift; print fields($path, summary(@_)) });
close STDOUT or die "cannot print: $!\n";
