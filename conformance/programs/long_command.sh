# A command has 1.5 MB of arguments.
# From a pipe, bash would make one system call for each byte, which takes minutes on gVisor.
seq -f %099g 15000 >words
mapfile -t words <words
/bin/echo "${words[@]}" | wc -c
