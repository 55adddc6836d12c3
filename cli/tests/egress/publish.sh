#!/bin/sh
# Fills the current folder with one thing for each tool to fetch, and a certificate to serve them with.
set -eu
echo page >page

git init -q source
echo cloned >source/file
git -C source add file
git -C source -c user.name=test -c user.email=test@test.invalid commit -qm first
git clone -q --bare source repo.git
git -C repo.git update-server-info

mkdir -p simple/tiny wheel/tiny-1.dist-info
echo 'print("installed")' >wheel/tiny.py
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' >wheel/tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >wheel/tiny-1.dist-info/WHEEL
touch wheel/tiny-1.dist-info/RECORD
(cd wheel && python3 -m zipfile -c ../simple/tiny/tiny-1-py3-none-any.whl ./*)

mkdir -p apt deb/DEBIAN deb/opt
echo unpacked >deb/opt/tiny
printf 'Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: tiny\n' >deb/DEBIAN/control
dpkg-deb --root-owner-group -b deb apt/tiny.deb >/dev/null
printf 'Filename: ./tiny.deb\nSize: %s\nSHA256: %s\n' "$(stat -c %s apt/tiny.deb)" "$(sha256sum <apt/tiny.deb | cut -c-64)" |
  cat deb/DEBIAN/control - >apt/Packages

certify() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "$@" 2>/dev/null; }
certify -subj /CN=authority -keyout authority.key -out authority.pem
certify -subj /CN=index -CA authority.pem -CAkey authority.key -keyout index.key -out index.pem \
  -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:host.sandkit.internal
