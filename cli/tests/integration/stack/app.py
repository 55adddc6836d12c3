"""Counts each visit in PostgreSQL and in Redis, and answers with both counts."""

import os
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer

ADD_VISIT = "CREATE TABLE IF NOT EXISTS visits (); INSERT INTO visits DEFAULT VALUES; SELECT count(*) FROM visits"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = b"" if self.path == "/health" else count_visit()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


def count_visit():
    in_database = subprocess.check_output(["psql", "-qAt", os.environ["DATABASE_URL"], "-c", ADD_VISIT])
    in_cache = subprocess.check_output(["redis-cli", "-h", "cache", "incr", "visits"])
    return in_database.strip() + b" " + in_cache


HTTPServer(("", 8000), Handler).serve_forever()
