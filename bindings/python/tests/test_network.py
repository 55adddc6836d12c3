import socket
from urllib.request import urlopen

import pytest
import sandkit
from support import IMAGE, fetch_from_host, raises


def test_the_network_is_closed_until_it_is_allowed(sandbox, host_port):
    assert not sandbox.exec(fetch_from_host(host_port)).success
    sandbox.set_network(allow=[f"127.0.0.1:{host_port}"])
    assert sandbox.exec(fetch_from_host(host_port)).stdout == b"from the host\n"
    with sandbox.forward(5000, f"127.0.0.1:{host_port}"):
        assert (
            b"200"
            in sandbox.exec(
                ["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/5000; echo -e 'GET / HTTP/1.0\\n' >&3; cat <&3"]
            ).stdout
        )
    sandbox.set_network("none")
    assert not sandbox.exec(fetch_from_host(host_port)).success


def test_a_server_is_reached_by_a_preview_and_by_a_socket(sandbox):
    with pytest.raises(ConnectionRefusedError):
        sandbox.dial(3000)
    sandbox.files.write("page", "hello")
    server = sandbox.start("python3 -m http.server 3000")
    server.release_output()
    server.wait_ready(port=3000, path="/page")
    with sandbox.expose(3000) as preview:
        assert (urlopen(f"{preview.url}/page").read(), preview.state()) == (b"hello", "serving")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(preview.address)
    with sandbox.dial(3000) as connection:
        connection.sendall(b"GET /page HTTP/1.0\r\n\r\n")
        assert connection.makefile("rb").read().endswith(b"\r\n\r\nhello")


def test_a_secret_stays_outside(backend, monkeypatch):
    secret = sandkit.Secret("TOKEN", "api.example.com", "the-value")
    assert "the-value" not in repr(secret)
    with backend.spawn(image=IMAGE, allow=["api.example.com"], secrets=[secret]) as sandbox:
        placeholder = sandbox.exec("printenv TOKEN")
        assert placeholder.success and "the-value" not in placeholder.stdout_text
        from_variable = sandkit.Secret("TOKEN", "api.example.com")
        with raises("invalid_input", "TOKEN"):
            sandbox.supply_secret(from_variable)
        monkeypatch.setenv("TOKEN", "another")
        sandbox.supply_secret(from_variable)


def test_members_of_a_group_reach_each_other(backend):
    web = backend.spawn(image=IMAGE, group="shop", hostname="web")
    client = backend.spawn(image=IMAGE, group="shop")
    web.start("python3 -m http.server 80").wait_ready(port=80)
    assert client.exec(["bash", "-c", "exec 3<>/dev/tcp/web/80"]).success
    assert {info.id for info in backend.list(group="shop")} == {web.id, client.id}
    backend.down("shop")
    with raises("gone"):
        web.exec("true")
