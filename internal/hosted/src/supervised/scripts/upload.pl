# Merges the tree on stdin into a folder. Arguments: FOLDER KEEP_OWNERS, of which the second is 0 or 1.

sub FRAME_TREE_ENTRY() { 'e' }
# The fields of an entry, in the order of files.rs.
my @ENTRY_FIELDS = qw(name kind mode uid gid seconds nanoseconds link_target);

my ($root, $keeps_owners) = @ARGV;
# Folders get their modes and times last, since a read-only one could not be filled, and filling changes the time.
my @unfinished_folders;

sub keep_owner {
    my ($path, $entry) = @_;
    return if !$keeps_owners;
    set_owner($path, $entry->{uid}, $entry->{gid}) or fail();
}

sub keep_mtime {
    my ($path, $entry) = @_;
    set_mtime($path, $entry->{seconds}, $entry->{nanoseconds}) or fail();
}

# A symlink to a folder may be in the folder's place, and "$path/." goes through it.
sub begin_folder {
    my ($entry) = @_;
    my $path = $entry->{path};
    make_folder($path) or fail();
    keep_owner("$path/.", $entry);
    my $mode = (stat $path)[ST_MODE];
    chmod permissions_of($mode) | S_IRWXU, $path;
    # Another user's folder stays as it is.
    push @unfinished_folders, $entry if $keeps_owners || -o $path;
}

sub finish_folder {
    my ($entry) = @_;
    keep_mtime("$entry->{path}/.", $entry);
    chmod $entry->{mode}, $entry->{path} or fail();
}

sub place_file_or_link {
    my ($entry) = @_;
    my $path = $entry->{path};
    my $scratch = scratch_path_in(parent_of($path), scalar lstat $path);
    if ($entry->{kind} eq 'link') {
        symlink $entry->{link_target}, $scratch or fail();
        keep_owner($scratch, $entry);
    } else {
        my $file = create_file($scratch) or fail();
        receive_content($file);
        keep_owner($scratch, $entry);
        # After the owner, since a change of owner clears the setuid and setgid bits.
        chmod $entry->{mode}, $file or fail();
    }
    keep_mtime($scratch, $entry);
    rename $scratch, $path or fail();
}

make_folder($root) or fail();
while (my ($kind, $fields) = next_input_frame()) {
    die "content came with no file for it\n" if $kind ne FRAME_TREE_ENTRY;
    my %entry;
    @entry{@ENTRY_FIELDS} = decode_fields($fields);
    $entry{path} = "$root/$entry{name}";
    if ($entry{kind} eq 'folder') {
        begin_folder(\%entry);
    } else {
        place_file_or_link(\%entry);
    }
}
finish_folder($_) for reverse @unfinished_folders;
