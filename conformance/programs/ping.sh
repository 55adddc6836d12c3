# Root pings the sandbox by its own name.
ping -4 -c 1 "$(hostname)" | grep -o '1 received'
