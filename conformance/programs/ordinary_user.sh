# The image's user has its supplementary groups, and can write only where that user should.
id
touch ~/file /tmp/file /dev/shm/file
touch /etc/file 2>/dev/null || echo refused
