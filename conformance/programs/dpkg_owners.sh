# dpkg installs, verifies and purges a package whose files have several owners.
mkdir -p package/{DEBIAN,opt/probe}
printf '%s\n' 'Package: probe' 'Version: 1' 'Architecture: all' 'Maintainer: none' 'Description: probe' >package/DEBIAN/control
install -o daemon -g mail -m 2750 /bin/true package/opt/probe/tool
dpkg-deb --build package probe.deb >&2
dpkg --install probe.deb >&2
stat -c '%U %G %a' /opt/probe/tool
dpkg --purge probe >&2
test ! -e /opt/probe
