# Makes a new sandbox usable. With no user, it prints the note of the one that it was saved from instead.

my ($job) = read_job();
my $note = "$STATE/note";
if (!$job->{user}) {
    -f $note and open my $file, '<:raw', $note or refuse('missing', 'it was not saved by sandkit');
    sysread $file, my $content, 1 << 22;
    say_frame('r', $content);
    exit 0;
}

umask 022;
make_state();
my $user = account($job->{user}[0]) or refuse('invalid', "the image has no user `$job->{user}[0]`");

# Gives the user all that has changed since the first sandbox of this line began.
sub flatten {
    my ($device, $since, @ahead) = ((stat '/')[0], (stat "$STATE/origin")[9], '');
    while (defined(my $folder = pop @ahead)) {
        for my $path (grep { $_ ne $STATE } map { "$folder/$_" } names_in("$folder/")) {
            my ($on, undef, $mode, undef, @rest) = lstat $path or next;
            my ($is_folder, $is_link, $changed) = (-d _, -l _, $rest[6]);
            next if $is_folder && $on != $device;
            push @ahead, $path if $is_folder;
            next if $changed < $since || $is_folder && $mode & 01000;
            give($path, @$user{qw(uid gid)}) and $is_link || chmod $mode & 07777, $path;
        }
    }
}
flatten() if $job->{flatten};

# The usual work folder is the user's, even if the template has an empty one.
my $workdir = $job->{workdir}[0];
give($workdir, @$user{qw(uid gid)}) if $workdir eq '/workspace' && !-e $note && !names_in($workdir);
for ([$workdir, 'the work folder'], [$user->{home}, "the user's home"]) {
    my ($folder, $role) = @$_;
    -d $folder or make_folder($folder) && give($folder, @$user{qw(uid gid)})
        or refuse('invalid', "cannot make $role, $folder: $!");
}
unlink map { "$STATE/commands/$_" } names_in("$STATE/commands") unless $job->{has_processes};
-e "$STATE/origin" or open my $origin, '>', "$STATE/origin";
open my $file, '>:raw', $note or die "cannot write $note: $!\n";
write_all($file, $job->{note}[0]) or die "cannot write $note: $!\n";
say_frame('r');
