//! A download by each path into and out of a sandbox on bubblewrap, beside the same over the host's loopback.
//!
//! One Python program is the server and another the client on both sides, so only the path differs.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

mod common;

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use common::Comparisons;
use sandkit::{Command, Ready, Spec};

const PYTHON: &str = "/usr/bin/python3";

/// Answers each request with 256 MiB.
const SERVER: &str = r"import socket, sys
server, block = socket.create_server((sys.argv[1], int(sys.argv[2]))), bytes(1 << 20)
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as client:
        if client.recv(65536):
            client.sendall(b'HTTP/1.1 200 OK\r\nContent-Length: %d\r\nConnection: close\r\n\r\n' % (256 << 20))
            for _ in range(256): client.sendall(block)";

/// Prints the seconds from its connection to the last byte. Its first argument is a host, or a way through the proxy.
const CLIENT: &str = r"import os, socket, sys, time
way, port, buffer, size = sys.argv[1], int(sys.argv[2]), bytearray(1 << 20), 0
host, target = way, f'host.sandkit.internal:{port}'
if way in ('tunnel', 'http'): host, port = os.environ['http_proxy'][7:].split(':')
start, server = time.monotonic(), socket.create_connection((host, int(port)))
if way == 'tunnel': server.sendall(f'CONNECT {target} HTTP/1.1\r\n\r\n'.encode()); server.recv(65536)
server.sendall(f'GET http://{target}/ HTTP/1.1\r\n\r\n'.encode())
while length := server.recv_into(buffer): size += length
assert size > 256 << 20
print(time.monotonic() - start)";

fn parse_seconds(printed: &[u8]) -> Duration {
    Duration::from_secs_f64(str::from_utf8(printed).unwrap().trim().parse().unwrap())
}

fn download_on_host(port: u16) -> Duration {
    let args = ["-c", CLIENT, "127.0.0.1", &port.to_string()];
    let output = std::process::Command::new(PYTHON).args(args).output().unwrap();
    parse_seconds(&output.stdout)
}

fn main() {
    let mut server = std::process::Command::new(PYTHON)
        .args(["-c", SERVER, "127.0.0.1", "0"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let port: u16 = BufReader::new(server.stdout.take().unwrap())
        .lines()
        .next()
        .unwrap()
        .unwrap()
        .parse()
        .unwrap();
    // A worker thread serves the preview while the main thread waits for the client.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let backend = runtime.block_on(sandkit::open("bubblewrap")).unwrap();
    let spawn = |spec: Spec| runtime.block_on(backend.spawn(spec)).unwrap();
    let with_egress = Spec::new().allow(format!("127.0.0.1:{port}"));
    let member = Spec::new().group(format!("bench-{}", std::process::id()));
    let owned = spawn(with_egress.clone());
    let detached = spawn(with_egress.detached());
    let owned_member = spawn(member.clone());
    let detached_member = spawn(member.clone().detached());
    let web = spawn(member.hostname("web"));
    let preview = runtime.block_on(async {
        let serve = Command::new(PYTHON).args(["-c", SERVER, "0.0.0.0", "8000"]);
        web.start(serve)
            .await
            .unwrap()
            .wait_ready(Ready::port(8000))
            .await
            .unwrap();
        web.expose(8000).await.unwrap()
    });

    let mut comparisons = Comparisons::from_args();
    for (name, sandbox, way, server_port) in [
        ("egress_tunnel", &owned, "tunnel", port),
        ("egress_http", &owned, "http", port),
        ("transparent", &owned, "host.sandkit.internal", port),
        ("transparent_detached", &detached, "host.sandkit.internal", port),
        ("group", &owned_member, "web", 8000),
        ("group_detached", &detached_member, "web", 8000),
    ] {
        let client = || Command::new(PYTHON).args(["-c", CLIENT, way, &server_port.to_string()]);
        let inside = || parse_seconds(&runtime.block_on(sandbox.exec(client())).unwrap().stdout);
        comparisons.compare(name, inside, || download_on_host(port));
    }
    comparisons.compare(
        "preview",
        || download_on_host(preview.address().port()),
        || download_on_host(port),
    );
    for sandbox in [owned, detached, owned_member, detached_member, web] {
        runtime.block_on(sandbox.teardown()).unwrap();
    }
    server.kill().and_then(|()| server.wait()).unwrap();
    comparisons.finish();
}
