# What every script starts with: Linux's error numbers and system calls.
#
# The scripts load no module but `strict`, since every command would pay for the loading. So they declare the constants
# that POSIX, Fcntl and Socket would give, under their names in C. Perl inlines a sub of the form `sub NAME() { 1 }`.
# Every constant has the same value on x86-64 and on arm64.
use strict;

sub ENOENT() { 2 }
sub EINTR() { 4 }
sub E2BIG() { 7 }
sub EAGAIN() { 11 }
sub ENOMEM() { 12 }
sub EACCES() { 13 }
sub EEXIST() { 17 }
sub ENOTDIR() { 20 }
sub EISDIR() { 21 }
sub EINVAL() { 22 }
sub ENFILE() { 23 }
sub EMFILE() { 24 }
sub ENOSPC() { 28 }
sub ENAMETOOLONG() { 36 }
sub ELOOP() { 40 }

sub O_WRONLY() { 01 }
sub O_RDWR() { 02 }
sub O_CREAT() { 0100 }
sub O_EXCL() { 0200 }
sub O_NOCTTY() { 0400 }
sub O_NONBLOCK() { 04000 }

sub CLOCK_REALTIME() { 0 }
sub CLOCK_MONOTONIC() { 1 }
sub SOCK_STREAM() { 1 }
sub DEFAULT_PROTOCOL() { 0 }
sub EM_X86_64() { 62 }
sub EM_AARCH64() { 183 }
sub ELF_HEADER_BYTES() { 64 }

# The system calls that Perl has no function for, each with its number on x86-64 and on arm64.
my %SYSCALL_NUMBERS = (
    clock_gettime => [228, 113],
    execve => [59, 221],
    fchownat => [260, 54],
    inotify_add_watch => [254, 27],
    inotify_init1 => [294, 26],
    inotify_rm_watch => [255, 28],
    lgetxattr => [192, 9],
    llistxattr => [195, 12],
    lsetxattr => [189, 6],
    mknodat => [259, 33],
    prctl => [157, 167],
    setgroups => [116, 159],
    setresgid => [119, 149],
    setresuid => [117, 147],
    setsid => [112, 157],
    statx => [332, 291],
    sync => [162, 81],
    utimensat => [280, 88],
);

# Which of a system call's two numbers applies here. The header of Perl's own executable names the CPU.
sub cpu_column {
    open my $perl, '<:raw', $^X or die "cannot read $^X: $!\n";
    sysread $perl, my $header, ELF_HEADER_BYTES;
    my ($ident, $type, $machine) = unpack 'a16 v v', $header;
    return 0 if $machine == EM_X86_64;
    return 1 if $machine == EM_AARCH64;
    die "the CPU is neither x86-64 nor arm64\n";
}
my $CPU_COLUMN = cpu_column();

# Makes a system call, which returns -1 and sets $! on failure.
#
# Perl passes a number by value and a string by address, so callers write `0 + $uid` and "$path" to say which they mean.
# The arguments stay in @_, uncopied, so that the kernel can fill the caller's buffer.
sub sys {
    my $name = shift;
    return syscall $SYSCALL_NUMBERS{$name}[$CPU_COLUMN], @_;
}

# Returns seconds and nanoseconds.
sub read_clock {
    my ($clock) = @_;
    my $timespec = pack 'q q', 0, 0;
    sys(clock_gettime => $clock, $timespec);
    return unpack 'q q', $timespec;
}
