"""Helpers of several test files."""

import os
import subprocess
import time
from pathlib import Path

import pytest
import sandkit

IMAGE = os.environ["SANDKIT_TEST_IMAGE"]
REPOSITORY = Path(__file__).parents[3]


def wait_until(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def raises(kind, match=None):
    return pytest.raises(sandkit.Error, match=match, check=lambda error: error.kind == kind)


def is_sleeping(sandbox):
    return any(process.command.startswith("sleep") for process in sandbox.usage().processes)


def fetch_from_host(port):
    """A shell line that prints the page of the fixture `host_port`."""
    url = f"http://host.sandkit.internal:{port}"
    return f"python3 -c \"import urllib.request as r; print(r.urlopen('{url}', timeout=20).read().decode())\""


def run(*argv, **options):
    """Runs a program of this machine, which must succeed, and returns its stdout."""
    done = subprocess.run(argv, capture_output=True, text=True, timeout=600, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
