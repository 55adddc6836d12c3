# Lists and makes folders.

# The names in a folder, or nothing if it cannot be read.
sub names_in {
    my ($path) = @_;
    opendir my $folder, $path or return;
    return grep { $_ ne '.' && $_ ne '..' } readdir $folder;
}

# Like `mkdir -p`. On failure it returns false, with the cause in $!.
sub make_folder {
    my ($path) = @_;
    return 1 if -d $path;
    if (-e $path) {
        $! = ENOTDIR;
        return 0;
    }
    my $parent = $path =~ s{/*[^/]+/*\z}{}r;
    return 0 if length $parent && !make_folder($parent);
    return 1 if mkdir $path;
    # Another process may have just made it.
    return $! == EEXIST && -d $path;
}
