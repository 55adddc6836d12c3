# apt installs a service from a repository, and the service's package adds its own user.
echo 'deb [trusted=yes] file:/opt/packages ./' >/etc/apt/sources.list
rm -f /etc/apt/sources.list.d/*
apt-get -qq update >&2
apt-get -qqy install memcached >&2
id -un memcache
memcached -d -u memcache -l 127.0.0.1
wait_for bash -c ': </dev/tcp/127.0.0.1/11211'
ps -o user:12= -C memcached
