"""Fixtures of every test. `python.rs` runs these files, with the package installed and the variables set."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import sandkit
from support import IMAGE


@pytest.fixture(scope="session")
def backend():
    return sandkit.open(os.environ["SANDKIT_BACKEND"])


@pytest.fixture(scope="session")
def base_image(backend):
    """The test image stands in for Python's, which the tasks name, so that no registry is asked."""
    backend.tag_image(IMAGE, "python:3.12-slim")
    return "python:3.12-slim"


@pytest.fixture
def sandbox(backend):
    with backend.spawn(image=IMAGE) as sandbox:
        yield sandbox


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Greeter(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"from the host")

    def log_message(self, *_):
        pass


@pytest.fixture
def host_port():
    """The port of a web server on this machine's loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Greeter) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server.server_port
        server.shutdown()
