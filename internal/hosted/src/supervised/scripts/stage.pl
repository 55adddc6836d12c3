# Copies its input to a file and prints its size, or removes the file.

my ($job) = read_job();
my ($path, $size) = ($job->{path}[0], 0);
if ($job->{remove}) { unlink $path; say_frame('r'); exit 0 }
make_state();
open my $file, '>:raw', $path or die "cannot write $path: $!\n";
# A client that gives up removes the file.
while (-e $path) {
    select(my $input = "\x01", undef, undef, 5) > 0 or next;
    sysread STDIN, my $data, 1 << 16 or last;
    write_all($file, $data) or refuse($! == 28 ? 'full' : 'invalid', "cannot keep the input: $!");
    $size += length $data;
}
say_frame('r', $size);
