# Root enters a small root of its own.
mkdir -p jail/bin
cp /bin/busybox jail/bin
chroot --userspec 1000:1000 jail /bin/busybox sh -c 'id -u; ls /'
