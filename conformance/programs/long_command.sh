# A command has 1.5 MB of arguments.
mapfile -t words < <(seq -f %099g 15000)
/bin/echo "${words[@]}" | wc -c
