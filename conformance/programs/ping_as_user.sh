# An ordinary user pings loopback.
ping -c 1 127.0.0.1 | grep -o '1 received'
