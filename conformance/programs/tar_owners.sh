# tar, cp and chown keep and change owners.
mkdir from to
echo data >from/file
ln from/file from/link
chown -R 1234:5678 from
tar -cf - from | tar -xf - -C to
cp -a to/from copy
stat -c '%n %u %g %h' to/from/file copy/link
