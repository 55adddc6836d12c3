//! Runs shell lines and Python scripts in a sandbox, reads their output, and makes test data.

use sandkit_core::{Command, Event, Events, Outcome, Process, Sandbox};

use crate::assertions::{ensure, expect_success};
use crate::context::{Checked, fail};

/// Runs a shell line that must exit with 0, and returns its stdout.
pub(crate) async fn run_shell(sandbox: &Sandbox, line: &str) -> Checked<String> {
    let output = sandbox.exec(Command::shell(line)).await?;
    ensure(output.success(), format!("`{line}` failed: {output:?}"))?;
    Ok(output.stdout_text().into_owned())
}

/// Runs a shell line, and returns whether it exited with 0.
///
/// A missing program also gives `false`, so a check that expects `false` needs a positive control.
pub(crate) async fn shell_succeeds(sandbox: &Sandbox, line: &str) -> Checked<bool> {
    Ok(sandbox.exec(Command::shell(line)).await?.success())
}

/// The command that runs a Python script.
pub(crate) fn python(script: &str) -> Command {
    Command::new("python3").args(["-c", script])
}

/// The command that starts a Python script as a background job, and returns at once.
pub(crate) fn background_python(script: &str) -> Command {
    Command::shell(r#"python3 -c "$1" &"#).arg(script)
}

/// Requests the URL in its first argument, through the proxy even for a loopback address. Prints the body or the error.
const FETCH_SCRIPT: &str = "import os, sys, urllib.request as u
os.environ.pop('no_proxy', 0); os.environ.pop('NO_PROXY', 0)
headers = dict(os.path.expandvars(header).split(': ') for header in sys.argv[2:])
try: print(u.urlopen(u.Request(sys.argv[1], headers=headers)).read().decode(), end='')
except Exception as error: print('error:', error, end='')";

/// The command behind [`fetch`]. Each further argument is a header, in which `$VARIABLE` is expanded.
pub(crate) fn fetch_command(url: &str) -> Command {
    python(FETCH_SCRIPT).arg(url)
}

/// Requests `url` from inside the sandbox, and returns the response's body or `error: REASON`.
pub(crate) async fn fetch(sandbox: &Sandbox, url: &str) -> Checked<String> {
    expect_success(sandbox.exec(fetch_command(url)).await?)
}

/// Connects a plain socket to each `HOST:PORT` in its arguments, and prints the body of an HTTP response or the failure.
const RAW_FETCH_SCRIPT: &str = r"import socket, sys
for address in sys.argv[1:]:
    host, port = address.split(':')
    try:
        with socket.create_connection((host, int(port))) as server:
            server.sendall(b'GET / HTTP/1.1\r\nConnection: close\r\n\r\n')
            print(server.makefile('rb').read().partition(b'\r\n\r\n')[2].decode())
    except socket.gaierror: print('no such name')
    except ConnectionRefusedError: print('refused')";

/// What a program that knows no proxy gets from each address: the page, `no such name` or `refused`.
pub(crate) async fn fetch_without_proxy(sandbox: &Sandbox, addresses: &[&str]) -> Checked<Vec<String>> {
    let printed = expect_success(sandbox.exec(python(RAW_FETCH_SCRIPT).args(addresses)).await?)?;
    Ok(printed.lines().map(String::from).collect())
}

/// Serves its first argument as a page on each `ADDRESS:PORT` that follows, and then prints `ready`.
const PAGE_SERVER_SCRIPT: &str = r"import socket, sys, threading
def serve(server):
    while True:
        with server.accept()[0] as client, client.makefile('rb') as request:
            while request.readline().strip(): pass
            client.sendall(b'HTTP/1.0 200 OK\r\n\r\n' + sys.argv[1].encode())
for address in sys.argv[2:]:
    host, port = address.split(':')
    threading.Thread(target=serve, args=(socket.create_server((host, int(port))),)).start()
print('ready', flush=True)";

/// Starts a server in the sandbox that answers with `page` at each of `addresses`, and waits until it listens.
pub(crate) async fn serve_page(sandbox: &Sandbox, page: &str, addresses: &[&str]) -> Checked {
    let server = sandbox
        .start(python(PAGE_SERVER_SCRIPT).arg(page).args(addresses))
        .await?;
    read_until(&mut server.output(), "ready\n").await.map(drop)
}

/// Opens a plain connection to the `HOST:PORT` in its argument, and exits with 1 when that connection is cut.
const HOLD_SCRIPT: &str = r"import socket, sys
host, port = sys.argv[1].split(':'); server = socket.create_connection((host, int(port)))
server.sendall(b'GET /hold HTTP/1.1\r\n\r\n'); server.recv(1); print('open', flush=True)
while server.recv(1): pass
sys.exit(1)";

/// Starts a download from a [`TestServer`](crate::test_server::TestServer) that never ends, and uses no proxy.
pub(crate) async fn hold_connection(sandbox: &Sandbox, address: &str) -> Checked<Process> {
    let process = sandbox.start(python(HOLD_SCRIPT).arg(address)).await?;
    read_until(&mut process.output(), "open\n").await?;
    Ok(process)
}

/// Reads stdout until it ends with `text`, and returns all that was read.
pub(crate) async fn read_until(events: &mut Events, text: &str) -> Checked<String> {
    let mut stdout = String::new();
    while !stdout.ends_with(text) {
        match events.next().await.transpose()? {
            Some(Event::Stdout(data)) => stdout += &String::from_utf8_lossy(&data),
            other => return Err(fail(format!("waiting for {text:?} after {stdout:?}, got {other:?}"))),
        }
    }
    Ok(stdout)
}

/// Reads until the command exits, and returns the remaining stdout and the outcome. Fails on any stderr.
pub(crate) async fn read_to_exit(mut events: Events) -> Checked<(Vec<u8>, Outcome)> {
    let mut stdout = Vec::new();
    loop {
        match events.next().await.transpose()? {
            Some(Event::Stdout(data)) => stdout.extend_from_slice(&data),
            Some(Event::Exit(exit)) => return Ok((stdout, exit.outcome)),
            other => return Err(fail(format!("expected stdout or the exit, and got {other:?}"))),
        }
    }
}

/// Deterministic test data that never repeats, so that a lost or duplicated chunk always shows.
pub(crate) fn pseudo_random_bytes(length: usize) -> Vec<u8> {
    /// Odd, so that no two indices give the same word.
    const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    let words = (0..length.div_ceil(8) as u64).map(|index| index.wrapping_mul(MULTIPLIER).to_le_bytes());
    let mut bytes = words.collect::<Vec<_>>().into_flattened();
    bytes.truncate(length);
    bytes
}
