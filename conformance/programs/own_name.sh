# The sandbox's own name and localhost resolve.
python3 -c 'import socket; print(socket.gethostbyname(socket.gethostname()), socket.gethostbyname("localhost"))'
cat /etc/hostname
printenv HOSTNAME
