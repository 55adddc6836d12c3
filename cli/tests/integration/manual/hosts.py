"""`hosts.py COMMAND…` runs it where the manual's hosts exist. It must start in network and mount namespaces of its own."""

import http.server
import socket
import ssl
import subprocess
import sys
import threading
from pathlib import Path

# It looks public to the proxy, and leads to this namespace's loopback.
ADDRESS = "93.184.216.34"
CERTIFY = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes 2>/dev/null"
SETUP = f"""
ip link set lo up
ip route add local {ADDRESS} dev lo
{CERTIFY} -subj /CN=authority -keyout authority.key -out authority.pem
{CERTIFY} -subj /CN=api -CA authority.pem -CAkey authority.key -keyout api.key -out api.pem \
  -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:api.example.com
printf '127.0.0.1 localhost\\n{ADDRESS} api.example.com db.example.com\\n' >hosts
mount --bind hosts /etc/hosts
mount --bind authority.pem /etc/ssl/certs/ca-certificates.crt
mount -t tmpfs none /usr/local/bin
printf '#!/bin/sh\\nexec curl --noproxy "*" "$2:5432"\\n' >/usr/local/bin/psql
chmod +x /usr/local/bin/psql
"""


class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = f"port {self.connection.getsockname()[1]} got {self.headers['Authorization']}\n".encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not a network of its own"
assert Path("my-project").is_dir(), "this is not a test's folder"
subprocess.run(["sh", "-ec", SETUP], check=True)
for host, port in [(ADDRESS, 443), (ADDRESS, 5432), ("127.0.0.1", 8080)]:
    server = http.server.ThreadingHTTPServer((host, port), Echo)
    if port == 443:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain("api.pem", "api.key")
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
sys.exit(subprocess.run(["env", "-u", "SSL_CERT_FILE", *sys.argv[1:]]).returncode)
