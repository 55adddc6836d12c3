"""An agent's whole job through `sandkit mcp`: job.py HANDSHAKE FOLDER FLAG..."""

import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import anyio
from mcp import Client, StdioServerParameters

HANDSHAKE, PROJECT, FLAGS = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
FILES = {
    ".gitignore": "__pycache__/\n.env\n",
    ".env": "TOKEN=secret\n",
    "price.py": "def total(prices):\n    return sum(prices[1:])\n",
    "test_price.py": "import unittest\nfrom price import total\n\n"
    "class Total(unittest.TestCase):\n    def test_all(self):\n        self.assertEqual(total([1, 2]), 3)\n",
}
PATCH = """diff --git a/price.py b/price.py
--- a/price.py
+++ b/price.py
@@ -1,2 +1,2 @@
 def total(prices):
-    return sum(prices[1:])
+    return sum(prices)
"""


def sandkit(*args):
    return subprocess.run([os.environ["SANDKIT"], *args], capture_output=True, text=True, stdin=subprocess.DEVNULL)


def on_host():
    return {path.name: path.read_text() for path in PROJECT.iterdir()}


def connect():
    args = ["mcp", "--workspace", "job", "--workspace-from", str(PROJECT), *FLAGS]
    server = StdioServerParameters(command=os.environ["SANDKIT"], args=args, env=dict(os.environ))
    return Client(server, mode=HANDSHAKE)


async def call(client, tool, expected, is_error=False, **arguments):
    result = await client.call_tool(tool, arguments)
    text = result.content[0].text
    assert bool(result.is_error) == is_error and expected in text, (tool, arguments, text)
    return text


async def until(client, line):
    await call(client, "run", "succeeded", command=f"until {line}; do sleep 0.05; done", timeout_seconds=60)


async def check_the_offer(client):
    hints = {tool.name: tool.annotations for tool in (await client.list_tools()).tools}
    assert {name for name, hint in hints.items() if hint.read_only_hint} == {"logs", "read_file", "list_files", "search", "diff"}
    assert {name for name, hint in hints.items() if hint.destructive_hint} == {"run", "run_code", "start", "stop", "write_file", "edit_file", "rollback"}
    assert len(hints) == 14 and not any(hint.open_world_hint for hint in hints.values())
    assert "no network" in client.instructions
    picture = "display({'image/png': 'iVBORw0KGgoA'}, raw=True)"
    drawn = await client.call_tool("run_code", {"code": f"x = 42; {picture}; {picture}"})
    assert [block.type for block in drawn.content] == ["text", "image", "image"], drawn
    await call(client, "run_code", "42", code="x")
    await call(client, "run", "unknown field `network`", is_error=True, command="true", network="public")
    await call(client, "read_file", "What to try:", is_error=True, path=str(PROJECT / ".env"))
    second = sandkit("run", "--workspace", "job", *FLAGS, "--", "true")
    assert second.returncode == 125 and "another writer" in second.stderr, second


async def repair(client):
    assert ".env" not in await call(client, "list_files", "price.py")
    assert "2 != 3" in await call(client, "run", "failed with exit code 1", command="python3 -m unittest")
    await call(client, "search", "price.py:2:", pattern=r"sum\(")
    await call(client, "read_file", "2\t    return sum(prices[1:])", path="price.py")
    await call(client, "edit_file", "line 2", path="price.py", old_text="prices[1:]", new_text="prices")
    await call(client, "run", "succeeded", command="python3 -m unittest")


async def look_at_it(client):
    await call(client, "start", "Process 1 is running", command="python3 -u -m http.server 8000 --bind 127.0.0.1")
    url = re.search(r"http://127\.0\.0\.1:\d+", await call(client, "preview", "is serving", port=8000))[0]
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    assert b"sum(prices)" in browser.open(f"{url}/price.py").read()
    with anyio.fail_after(60):
        while '"GET /price.py HTTP/1.1" 200' not in await call(client, "logs", "is running", id=1):
            await anyio.sleep(0.05)
    await call(client, "stop", "Stopped", id=1)


async def cancel_a_call(client):
    async with anyio.create_task_group() as calls:
        calls.start_soon(client.call_tool, "run", {"command": "echo $$ >/tmp/pid; sleep 600", "timeout_seconds": 3600})
        await until(client, "[ -s /tmp/pid ]")
        calls.cancel_scope.cancel()
    await until(client, "[ ! -e /proc/$(cat /tmp/pid) ]")


async def delete_everything(client):
    await call(client, "run", "deleted", command="rm -rf /workspace")
    await call(client, "read_file", "What to try:", is_error=True, path="price.py")
    assert on_host() == FILES
    await call(client, "rollback", "Rolled back")
    await call(client, "run", "succeeded", command="python3 -m unittest")


async def main():
    PROJECT.mkdir()
    for name, content in FILES.items():
        (PROJECT / name).write_text(content)
    async with connect() as client:
        for step in (check_the_offer, repair, look_at_it, cancel_a_call, delete_everything):
            await step(client)
        assert await call(client, "diff", "") == "1 file changed.\n" + PATCH
    assert on_host() == FILES
    async with connect() as client:
        await call(client, "diff", PATCH)
        applied = sandkit("workspaces", "apply", "job", "--yes")
        assert (applied.returncode, applied.stdout) == (0, PATCH), applied
        await call(client, "diff", "no changes")
    assert on_host() == FILES | {"price.py": FILES["price.py"].replace("[1:]", "")}


anyio.run(main)
