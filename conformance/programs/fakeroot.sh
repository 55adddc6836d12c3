# fakeroot keeps owners in a daemon, which it reaches through System V IPC.
fakeroot sh -c 'touch file; chown 12:34 file; stat -c "%u %g" file'
