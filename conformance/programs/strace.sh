# strace follows a child process.
strace -f -e trace=chdir -o trace sh -c '(cd /tmp); true'
grep -o 'chdir("/tmp")' trace
