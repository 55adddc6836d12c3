# Where the scripts keep their state. Sandboxes and snapshots outlive a release, so these paths never change.

sub STATE_FOLDER() { '/var/lib/sandkit' }
sub COMMANDS_FOLDER() { STATE_FOLDER . '/commands' }
sub DESCRIPTOR_FILE() { STATE_FOLDER . '/note' }
# An empty file. Its mtime is when the first sandbox in this line of snapshots and forks began.
sub ORIGIN_FILE() { STATE_FOLDER . '/origin' }

sub OWNER_ONLY_FOLDER_MODE() { 0700 }
# Docker's. The service's own may be another.
sub DEFAULT_UMASK() { 022 }

sub make_state_folders {
    return if -d COMMANDS_FOLDER;
    make_folder(STATE_FOLDER) or return;
    chmod OWNER_ONLY_FOLDER_MODE, STATE_FOLDER or return;
    make_folder(COMMANDS_FOLDER);
}
