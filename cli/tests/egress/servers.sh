#!/bin/sh
# Starts PostgreSQL, and sshd with a git repository, in a sandbox of the programs image. Prints the key that logs in.
set -eu
exec 3>&1 >&2
settings=$(echo /etc/postgresql/*/main)
echo "listen_addresses = '*'" >>"$settings/postgresql.conf"
echo 'host all all all trust' >"$settings/pg_hba.conf"
service postgresql start

git init -q /source
echo git >/source/file
git -C /source add file
git -C /source -c user.name=test -c user.email=test@test.invalid commit -qm first
ssh-keygen -q -t ed25519 -N '' -f /host-key
ssh-keygen -q -t ed25519 -N '' -f /key
install -m 644 /key.pub /etc/ssh/allowed-keys
mkdir -p /run/sshd
/usr/sbin/sshd -h /host-key -o AuthorizedKeysFile=/etc/ssh/allowed-keys
until pg_isready -h localhost; do sleep 0.2; done
cat /key >&3
