# What every script starts with. It loads no module but `strict`, so that it starts fast on any Perl.
use strict;

my $STATE = '/var/lib/sandkit';
# What the supervisors call themselves.
my $OWN_NAME = 'sandkit-command';
my ($EINTR, $EAGAIN) = (4, 11);

# The numbers on x86-64, and on arm64.
my %CALLS = (
    clock_gettime => [228, 113], execve => [59, 221], fchownat => [260, 54], inotify_add_watch => [254, 27],
    inotify_init1 => [294, 26], inotify_rm_watch => [255, 28], prctl => [157, 167], setgroups => [116, 159],
    setresgid => [119, 149], setresuid => [117, 147], setsid => [112, 157], utimensat => [280, 88],
    lgetxattr => [192, 9], llistxattr => [195, 12], lsetxattr => [189, 6], mknodat => [259, 33], sync => [162, 81],
    statx => [332, 291],
);
my $COLUMN = do {
    open my $program, '<:raw', $^X or die "cannot read $^X: $!\n";
    sysread $program, my $header, 20;
    { 62 => 0, 183 => 1 }->{ unpack 'x18 v', $header } // die "the CPU is neither x86-64 nor arm64\n";
};

# The arguments are not copied, so that the kernel can fill one.
sub sys {
    my $name = shift;
    return syscall $CALLS{$name}[$COLUMN], @_;
}

sub frame { return pack 'a N/a*', $_[0], $_[1] // '' }

sub fields { return pack '(N/a*)*', @_ }

sub write_all {
    my ($handle, $data) = @_;
    for (my $done = 0; $done < length $data;) {
        $done += syswrite($handle, $data, length $data, $done) // ($! == $EINTR ? 0 : return 0);
    }
    return 1;
}

sub read_exactly {
    my ($handle, $length) = @_;
    my $data = '';
    while (length $data < $length) {
        my $read = sysread $handle, $data, $length - length $data, length $data;
        return undef if defined $read ? !$read : $! != $EINTR;
    }
    return $data;
}

sub read_frame {
    my ($handle) = @_;
    my ($type, $length) = unpack 'a N', read_exactly($handle, 5) // return;
    return ($type, read_exactly($handle, $length) // return);
}

sub say_frame { write_all(\*STDOUT, frame(@_)) or exit 1 }

# A link itself, not its target.
sub give {
    my ($path, $uid, $gid) = @_;
    return sys(fchownat => -100, "$path", 0 + $uid, 0 + $gid, 0x100) == 0;
}

sub names_in {
    opendir my $folder, $_[0] or return;
    return grep { $_ ne '.' && $_ ne '..' } readdir $folder;
}

# Like `mkdir -p`. It leaves the cause in $!.
sub make_folder {
    my ($path) = @_;
    return 1 if -d $path;
    if (-e $path) { $! = 20; return 0 }
    my $parent = $path =~ s{/*[^/]+/*\z}{}r;
    return (!length $parent || make_folder($parent)) && (mkdir $path or $! == 17 && -d $path);
}

binmode $_ for \*STDIN, \*STDOUT;
