#!/bin/sh
whoami >status.txt
nohup python3 -m http.server 8000 --bind 127.0.0.1 &
for _ in $(seq 100); do
  python3 -c 'import socket; socket.create_connection(("127.0.0.1", 8000))' 2>/dev/null && exit
  sleep 0.05
done
exit 1
