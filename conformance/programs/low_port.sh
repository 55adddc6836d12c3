# An ordinary user listens on port 80.
python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 80)).getsockname())'
