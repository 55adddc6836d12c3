# The frames that pack.pl prints and apply.pl reads, besides FRAME_DATA for content and FRAME_END_OF_INPUT.

# The fields are the path, mode, uid, gid, mtime and link target, and then each extended attribute's name and value.
sub FRAME_CHANGED_PATH() { 'e' }
# The fields are the path, and an earlier path of the same file.
sub FRAME_HARD_LINK() { 'h' }
# The data of each of these two is a path.
sub FRAME_REMOVED_PATH() { 'x' }
sub FRAME_LEFT_OUT_MOUNT() { 'l' }
