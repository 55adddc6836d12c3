# Copies its input to a file and prints its size, or removes the file.

my ($job) = read_job();
my ($path, $size) = ($job->{path}[0], 0);
if ($job->{remove}) { unlink $path; say_frame('r'); exit 0 }
make_state();
open my $file, '>:raw', $path or die "cannot write $path: $!\n";
# Its client may have left.
$SIG{ALRM} = sub { unlink $path; exit 1 };
alarm 3600;
while (sysread STDIN, my $data, 1 << 16) {
    write_all($file, $data) or refuse($! == 28 ? 'full' : 'invalid', "cannot keep the input: $!");
    $size += length $data;
}
say_frame('r', $size);
