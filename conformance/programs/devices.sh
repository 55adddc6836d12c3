# The usual devices and links in /dev work.
head -c 3 /dev/zero | od -An -tx1
head -c 8 /dev/urandom | wc -c
(echo lost >/dev/full) 2>/dev/null || echo full
diff <(echo same) <(echo same | cat /dev/stdin)
stat -c %a /dev/shm /dev/null
