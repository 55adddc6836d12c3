//! A download through the proxy and through a preview on bubblewrap, beside the same over the host's loopback.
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
server, block = socket.create_server(('127.0.0.1', int(sys.argv[1]))), bytes(1 << 20)
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as client:
        if client.recv(65536):
            client.sendall(b'HTTP/1.1 200 OK\r\nContent-Length: %d\r\nConnection: close\r\n\r\n' % (256 << 20))
            for _ in range(256): client.sendall(block)";

/// Prints the seconds from its connection to the last byte.
const CLIENT: &str = r"import os, socket, sys, time
way, port, buffer, size = sys.argv[1], int(sys.argv[2]), bytearray(1 << 20), 0
host, target = '127.0.0.1', f'host.sandkit.internal:{port}'
if way != 'direct': host, port = os.environ['http_proxy'][7:].split(':')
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
    let args = ["-c", CLIENT, "direct", &port.to_string()];
    let output = std::process::Command::new(PYTHON).args(args).output().unwrap();
    parse_seconds(&output.stdout)
}

fn main() {
    let mut server = std::process::Command::new(PYTHON)
        .args(["-c", SERVER, "0"])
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
    let (sandbox, preview) = runtime.block_on(async {
        let backend = sandkit::open("bubblewrap").await.unwrap();
        let sandbox = backend
            .spawn(Spec::new().allow(format!("127.0.0.1:{port}")))
            .await
            .unwrap();
        let inside = sandbox
            .start(Command::new(PYTHON).args(["-c", SERVER, "8000"]))
            .await
            .unwrap();
        inside.wait_ready(Ready::port(8000)).await.unwrap();
        (sandbox.clone(), sandbox.expose(8000).await.unwrap())
    });

    let mut comparisons = Comparisons::from_args();
    for route in ["tunnel", "http"] {
        let client = || Command::new(PYTHON).args(["-c", CLIENT, route, &port.to_string()]);
        let inside = || parse_seconds(&runtime.block_on(sandbox.exec(client())).unwrap().stdout);
        comparisons.compare(&format!("egress_{route}"), inside, || download_on_host(port));
    }
    comparisons.compare(
        "preview",
        || download_on_host(preview.address().port()),
        || download_on_host(port),
    );
    runtime.block_on(sandbox.teardown()).unwrap();
    server.kill().and_then(|()| server.wait()).unwrap();
    comparisons.finish();
}
