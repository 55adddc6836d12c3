# Replaces one file's content, all or nothing: PATH [MODE].

my ($path, $mode) = @ARGV;
my @old = stat $path;
@old || $! == 2 or fail();
fail(21) if -d _ || $path =~ m{/\z};
fail(22) if @old && !-f _;
fail(13) if @old && !-w _;
for (1 .. 40) {
    my $target = readlink($path) // last;
    $path = $target =~ m{\A/} ? $target : parent_of($path) . $target;
}
make_folder(parent_of($path)) or fail();

my $file = create(scratch_beside($path, scalar @old));
$file || @old or fail();
# A file with other names, in a folder that is shut, or of another owner, is written in place.
my $can_rename = $file && (!@old || $old[3] == 1 && chown @old[4, 5], $file);
$file ||= create(scratch_beside('/tmp/', 1)) || fail();
receive_into($file);
exit 0 if $can_rename && chmod($mode // (@old ? $old[2] & 07777 : 0644), $file) && rename $scratch, $path;
@old or fail();

sysopen my $existing, $path, 1 or fail();
binmode $existing;
!defined $mode || chmod $mode, $existing or fail();
sysseek $file, 0, 0;
while (sysread $file, my $data, 1 << 16) { write_all($existing, $data) or fail() }
truncate $existing, -s $file or fail();
