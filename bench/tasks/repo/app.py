"""Serves a chart on port 8000."""

from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import tally


class Chart(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        body = tally.bar_chart(tally.totals([("north", 2), ("north", 5)])).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingTCPServer.allow_reuse_address = True
ThreadingTCPServer(("0.0.0.0", 8000), Chart).serve_forever()
