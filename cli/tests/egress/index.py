"""Serves the current folder as a git remote, a Python index and an apt repository, and prints its port.

Under `/private`, the same needs the password in TOKEN. With a certificate and a key as arguments, it speaks TLS.
"""

import base64
import http.server
import os
import socketserver
import ssl
import sys


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        login = "Basic " + base64.b64encode(f"me:{os.environ['TOKEN']}".encode()).decode()
        if self.path.startswith("/private/") and self.headers["Authorization"] != login:
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            self.end_headers()
            return
        self.path = self.path.removeprefix("/private")
        super().do_GET()

    def log_message(self, *_):
        pass


server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
if sys.argv[1:]:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*sys.argv[1:])
    server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_address[1], flush=True)
server.serve_forever()
