# Makes the changes that pack.pl printed, and prints the mounts that it left out, each ending in a NUL.

# The mtime that each folder is to have in the end, since a change of its entries moves it. Each path ends in a slash.
my %mtime_by_folder;

sub remove_tree {
    my ($path) = @_;
    lstat $path or return;
    if (-d _) {
        remove_tree("$path/$_") for names_in($path);
        rmdir $path or fail();
    } else {
        unlink $path or fail();
    }
}

# Whether no symlink leads to the path. One may have taken the place of a folder whose entries are to be removed.
sub has_real_parents {
    my ($path) = @_;
    my $parent = parent_of($path) =~ s{/\z}{}r;
    return 1 if !length $parent;
    return is_real_folder($parent) && has_real_parents($parent);
}

sub before_changing {
    my ($path) = @_;
    has_real_parents($path) or fail(ENOTDIR);
    my $parent = parent_of($path);
    $mtime_by_folder{$parent} //= (stat $parent)[ST_MTIME];
}

sub create_path {
    my ($path, $type, $link_target) = @_;
    # A folder keeps its entries, since only those that differ are sent.
    return if $type == S_IFDIR && is_real_folder($path);
    remove_tree($path);
    if ($type == S_IFDIR) {
        mkdir $path or fail();
    } elsif ($type == S_IFREG) {
        my $file = create_file($path) or fail();
        receive_content($file);
    } elsif ($type == S_IFLNK) {
        symlink $link_target, $path or fail();
    } else {
        sys(mknodat => AT_FDCWD, "$path", S_IFIFO | OWNER_ONLY_FILE_MODE, 0) == 0 or fail();
    }
}

sub set_attributes {
    my ($path, %attributes) = @_;
    while (my ($name, $value) = each %attributes) {
        sys(lsetxattr => "$path", "$name", "$value", length $value, 0) == 0 or fail();
    }
}

sub apply_changed_path {
    my ($path, $mode, $uid, $gid, $mtime, $link_target, @attributes) = @_;
    my $type = type_of($mode);
    before_changing($path);
    create_path($path, $type, $link_target);
    # The owner comes first, since a change of owner clears the setuid bit and any capabilities.
    set_owner($path, $uid, $gid) or fail();
    fail() if $type != S_IFLNK && !chmod(permissions_of($mode), $path);
    set_attributes($path, @attributes);
    if ($type == S_IFDIR) {
        $mtime_by_folder{"$path/"} = $mtime;
    } else {
        set_mtime($path, $mtime, 0);
    }
}

sub apply_hard_link {
    my ($path, $first_path) = @_;
    before_changing($path);
    remove_tree($path);
    link $first_path, $path or fail();
}

sub apply_removal {
    my ($path) = @_;
    # It has gone with its folder.
    return if !has_real_parents($path);
    before_changing($path);
    remove_tree($path);
}

while (my ($kind, $data) = next_input_frame()) {
    if ($kind eq FRAME_CHANGED_PATH) {
        apply_changed_path(decode_fields($data));
    } elsif ($kind eq FRAME_HARD_LINK) {
        apply_hard_link(decode_fields($data));
    } elsif ($kind eq FRAME_REMOVED_PATH) {
        apply_removal($data);
    } elsif ($kind eq FRAME_LEFT_OUT_MOUNT) {
        send_bytes("$data\0");
    } else {
        die "the changes hold a frame of an unknown kind\n";
    }
}
while (my ($folder, $mtime) = each %mtime_by_folder) {
    utime $mtime, $mtime, $folder;
}
# A service may save the disk as it is, without what is still in the page cache.
sys('sync');
