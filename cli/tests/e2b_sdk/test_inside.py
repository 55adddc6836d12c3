"""Commands, files and ports."""

import asyncio
import io
import socket
import time
import urllib.request

import pytest
from e2b import AsyncSandbox, CommandExitException, FileType, NotFoundException, PtySize, Sandbox, SandboxException, TimeoutException


def test_commands(sandbox, capabilities):
    run = sandbox.commands.run
    assert run("echo $USER $PWD $FROM $OWN", envs={"OWN": "call"}).stdout == "user /home/user sandbox call\n"
    if "several_users" in capabilities:
        assert run("id -u; pwd", user="root", cwd="/tmp").stdout == "0\n/tmp\n"
    if "privilege_escalation" in capabilities:
        assert run("sudo id -u").stdout == "0\n"
    with pytest.raises(CommandExitException) as failed:
        run("echo out; echo err >&2; exit 7")
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (7, "out\n", "err\n")
    with pytest.raises(TimeoutException):
        run("sleep 60", timeout=1)
    with pytest.raises(SandboxException, match="/missing"):
        run("true", cwd="/missing")

    cat = run("echo $$; exec cat", background=True, stdin=True)
    assert cat.pid in [listed.pid for listed in sandbox.commands.list()]
    cat.send_stdin("typed")
    cat.close_stdin()
    assert cat.wait().stdout == f"{cat.pid}\ntyped"

    sleeper = run("sleep 600", background=True)
    assert (sandbox.commands.kill(sleeper.pid), sandbox.commands.kill(sleeper.pid)) == (True, False)

    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=99))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"31 99" in b"".join(shown)


def test_files(gateway, sandbox, capabilities):
    files, content = sandbox.files, bytes(range(256)) * 4000
    assert files.write("new/a b.txt", "text").path == "/home/user/new/a b.txt"
    files.write("new/packed", io.BytesIO(content), gzip=True)
    assert (files.read("new/a b.txt"), files.read("~/new/packed", format="bytes")) == ("text", content)
    listed = [(one.name, one.type, one.size, one.owner) for one in files.list("new")]
    assert listed == [("a b.txt", FileType.FILE, 4, "user"), ("packed", FileType.FILE, len(content), "user")]
    assert (files.make_dir("x/y"), files.make_dir("x/y")) == (True, False)
    files.rename("new/packed", "other/moved")
    files.remove("new")
    assert (files.exists("new"), files.exists("other/moved")) == (False, True)
    with pytest.raises(NotFoundException):
        files.read("new/packed")
    if "several_users" in capabilities:
        files.write("/srv/app/main.py", "")
        assert sandbox.commands.run("stat -c %U /srv /srv/app /srv/app/main.py").stdout == "root\nuser\nuser\n"

    watch = files.watch_dir("x", recursive=True)
    sandbox.commands.run("mkdir x/y/z; rmdir x/y/z")
    assert [(event.name, event.type.value) for event in watch.get_new_events()] == [("y/z", "create"), ("y/z", "remove")]

    upload = urllib.request.Request(sandbox.upload_url("signed"), b"0123456789", {"Content-Type": "application/octet-stream"})
    urllib.request.urlopen(upload)
    signed = sandbox.download_url("signed", use_signature_expiration=600).removeprefix(gateway.url)
    assert (gateway.ask(signed), gateway.ask(signed, Range="bytes=2-4")) == ((200, b"0123456789"), (206, b"234"))
    expired = sandbox.download_url("signed", use_signature_expiration=-5).removeprefix(gateway.url)
    forged = [gateway.ask(signed.replace("path=signed", "path=other")), gateway.ask(signed, b"x"), gateway.ask(expired)]
    assert [status for status, _ in forged] == [401] * 3


SERVER = """
import socket
for client, _ in iter(socket.create_server(("127.0.0.1", 8000)).accept, None):
    request = client.recv(9999)
    if b"websocket" in request:
        client.sendall(b"HTTP/1.1 101 OK\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n")
        client.sendall(client.recv(99).upper())
    else:
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + request.split()[1])
    client.close()
"""


def test_ports_are_routed_by_host_name(gateway):
    sandbox = Sandbox.create(network={"allow_public_traffic": False})
    host, token = sandbox.get_host(8000), sandbox.traffic_access_token
    assert gateway.ask("/", Host=host)[0] == 403
    status, body = gateway.ask("/", Host=host, E2b_Traffic_Access_Token=token)
    assert status == 502 and b"port is not open" in body
    sandbox.files.write("server.py", SERVER)
    sandbox.commands.run("python3 server.py", background=True)
    for _ in range(600):
        reply = gateway.ask("/sandboxes?a=b", Host=host, E2b_Traffic_Access_Token=token)
        if reply[0] != 502:
            break
        time.sleep(0.1)
    assert reply == (200, b"/sandboxes?a=b")
    with socket.create_connection(("127.0.0.1", int(gateway.url.split(":")[2])), timeout=60) as client:
        head = f"Host: {host}\r\nE2b-Traffic-Access-Token: {token}\r\nConnection: Upgrade\r\nUpgrade: websocket"
        client.sendall(f"GET / HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert client.recv(9999).startswith(b"HTTP/1.1 101")
        client.sendall(b"ping")
        assert client.recv(99) == b"PING"


def test_the_async_client(gateway):
    async def use():
        sandbox, events = await AsyncSandbox.create(), asyncio.Queue()
        await sandbox.files.watch_dir(".", on_event=events.put_nowait)
        await sandbox.files.write("file", "async")
        return (await sandbox.commands.run("cat file")).stdout, (await asyncio.wait_for(events.get(), 60)).name

    assert asyncio.run(use()) == ("async", "file")
