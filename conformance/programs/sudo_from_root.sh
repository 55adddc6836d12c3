# Root runs a command as another user through sudo, which complains about nothing.
sudo -u user id -un 2>&1
