# sshd logs a user and root in, with and without a terminal.
ssh-keygen -q -t ed25519 -N '' -f host-key
ssh-keygen -q -t ed25519 -N '' -f key
install -m 644 key.pub /etc/ssh/allowed-keys
mkdir -p /run/sshd
/usr/sbin/sshd -h "$PWD/host-key" -o AuthorizedKeysFile=/etc/ssh/allowed-keys -o ListenAddress=127.0.0.1
login() { ssh -n -q -i key -o StrictHostKeyChecking=no "$@"; }
wait_for login user@127.0.0.1 true
login user@127.0.0.1 id -un
login -tt root@127.0.0.1 'test -t 0 && id -un'
