# script gives a program a terminal of a known size.
script --quiet --return --command 'stty rows 30 cols 100; stty size; tty | tr -d 0-9' /dev/null </dev/null
