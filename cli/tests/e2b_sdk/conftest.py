"""Starts the real `sandkit serve` on loopback, and points the SDK at it."""

import json
import os
import subprocess
import urllib.error
import urllib.request

import pytest
from e2b import Sandbox

KEYS = ["e2b_" + digit * 40 for digit in "01"]


class Gateway:
    def __init__(self, state, *flags):
        self.words = ["--state", str(state), "--template", "base=" + os.environ["SANDKIT_TEST_IMAGE"], *flags]
        self.start("127.0.0.1:0")

    def start(self, address):
        command = [os.environ["SANDKIT"], "serve", "--json", "--listen", address, *self.words]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        self.variables = json.loads(self.process.stdout.readline())
        self.url = self.variables["E2B_API_URL"]
        os.environ.update(self.variables)

    def restart(self, signal):
        self.process.send_signal(signal)
        code = self.process.wait(60)
        self.start(self.url.removeprefix("http://"))
        return code

    def ask(self, path, body=None, method=None, **headers):
        """The status and the body. Underscores in a header's name stand for dashes."""
        headers = {"X_API_Key": self.variables["E2B_API_KEY"], "Content_Type": "application/json", **headers}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            reply = urllib.request.urlopen(urllib.request.Request(self.url + path, data, named, method=method), timeout=60)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        return reply.status, reply.read()

    def close(self):
        try:
            for key in {*KEYS, self.variables["E2B_API_KEY"]}:
                status, listed = self.ask("/v2/sandboxes", X_API_Key=key)
                for one in json.loads(listed) if status == 200 else []:
                    self.ask("/sandboxes/" + one["sandboxID"], method="DELETE", X_API_Key=key)
        finally:
            self.process.terminate()
            self.process.wait(60)


@pytest.fixture
def serve(tmp_path):
    started = []

    def start(*flags):
        started.append(Gateway(tmp_path / "state", *flags))
        return started[-1]

    yield start
    for one in started:
        one.close()


@pytest.fixture
def keys():
    return KEYS


@pytest.fixture
def gateway(serve):
    return serve("--api-key", KEYS[0], "--api-key", KEYS[1])


@pytest.fixture
def sandbox(gateway):
    return Sandbox.create(envs={"FROM": "sandbox"})


@pytest.fixture(scope="session")
def capabilities():
    report = subprocess.run([os.environ["SANDKIT"], "doctor", "--json"], capture_output=True, check=True)
    return json.loads(report.stdout)[0]["capabilities"]
