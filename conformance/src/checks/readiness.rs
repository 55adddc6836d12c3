//! Waiting for a server in a sandbox to be ready, and reaching the server through a preview.

use std::time::Duration;

use sandkit_core::{Capability, Command, ErrorKind, Preview, PreviewState, Ready};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};
use crate::workload::{python, run_shell, shell_succeeds};

checks! {
    output_is_waited_for [Ports, Processes, NativePrograms],
    each_sign_is_waited_for [Ports, Processes, Attach, NativePrograms],
    a_death_fails_the_wait_with_the_logs [Ports, Processes],
    a_server_on_any_address_has_a_preview [Ports, Processes, NativePrograms],
    a_preview_carries_a_websocket [Ports, Processes, NativePrograms],
    a_stopped_preview_is_seen_and_restarted [Ports, Processes, NativePrograms],
}

/// Serves the work folder over HTTP on port 8000 of `address`. Unlike `python3 -m http.server`, it makes no DNS
/// look-up of its own name.
fn http_server(address: &str) -> Command {
    let script = "import http.server as h, socket, socketserver, sys
class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True; address_family = socket.AF_INET6 if ':' in sys.argv[1] else socket.AF_INET
server = Server((sys.argv[1], 8000), h.SimpleHTTPRequestHandler)
print('now ', end='', flush=True); print('serving', flush=True); server.serve_forever()";
    python(script).arg(address)
}

/// Requests `/page` through the preview, and returns the body.
async fn fetch_page(preview: &Preview) -> Checked<String> {
    let mut connection = TcpStream::connect(preview.address()).await?;
    let mut response = String::new();
    connection.write_all(b"GET /page HTTP/1.0\r\n\r\n").await?;
    connection.read_to_string(&mut response).await?;
    Ok(response.rsplit("\r\n").next().unwrap_or_default().to_owned())
}

/// The server prints the text in two writes, so the wait has to join them.
async fn output_is_waited_for(cx: Context) -> Checked {
    let process = cx.spawn_default().await?.start(http_server("127.0.0.1")).await?;
    Ok(process
        .wait_ready(Ready::output("now serving").timeout(cx.scaled_seconds(60)))
        .await?)
}

/// Every wait reads the process's output from the start, so a second wait on one process needs `Attach`.
async fn each_sign_is_waited_for(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let process = sandbox.start(http_server("127.0.0.1")).await?;
    let long_timeout = cx.scaled_seconds(60);
    process
        .wait_ready(Ready::output("now serving").timeout(long_timeout))
        .await?;

    process.wait_ready(Ready::port(8000).timeout(long_timeout)).await?;
    process
        .wait_ready(Ready::http(8000, "/page", 404).timeout(long_timeout))
        .await?;
    for unmet_condition in [
        Ready::port(8001),
        Ready::output("never"),
        Ready::http(8000, "/page", 200),
    ] {
        expect_error(
            process
                .wait_ready(unmet_condition.timeout(Duration::from_millis(300)))
                .await,
            ErrorKind::NotReady,
        )?;
    }
    expect_error(
        process.wait_ready(Ready::http(8000, "no slash", 200)).await,
        ErrorKind::InvalidInput,
    )?;
    let (ready, page_created) = tokio::join!(
        process.wait_ready(Ready::http(8000, "/page", 200).timeout(long_timeout)),
        run_shell(&sandbox, "touch page")
    );
    ready?;
    page_created.map(drop)
}

async fn a_death_fails_the_wait_with_the_logs(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    for condition in [Ready::port(8000), Ready::http(8000, "/", 200), Ready::output("never")] {
        let process = sandbox
            .start(Command::shell(
                r"echo starting; printf 'no \033[2Jmodule\n' >&2; exit 3",
            ))
            .await?;
        let waited = cx
            .with_timeout(
                "the wait to fail",
                process.wait_ready(condition.timeout(Duration::from_secs(86400))),
            )
            .await?;
        let error = expect_error(waited, ErrorKind::NotReady)?;
        let has_details = ["code 3", "starting", r"no \u{1b}[2Jmodule"]
            .iter()
            .all(|part| error.message().contains(part));
        ensure(has_details, format!("it lacks the outcome or the logs: {error}"))?;
    }
    Ok(())
}

async fn a_server_on_any_address_has_a_preview(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let preview = sandbox.expose(8000).await?;
    let has_ipv6 = shell_succeeds(
        &sandbox,
        "python3 -c 'import socket as s; s.socket(s.AF_INET6).bind((\"::1\", 0))'",
    )
    .await?;
    let mut addresses = vec!["127.0.0.1", "0.0.0.0", "127.0.0.9"];
    if has_ipv6 {
        addresses.push("::1");
    }
    for address in addresses {
        sandbox.files().write("page", address).await?;
        let process = sandbox.start(http_server(address)).await?;
        process
            .wait_ready(Ready::http(8000, "/page", 200).timeout(cx.scaled_seconds(60)))
            .await?;
        ensure_eq(fetch_page(&preview).await?, address)?;
        process.kill().await?;
        process.wait().await?;
    }
    Ok(())
}

async fn a_preview_carries_a_websocket(cx: Context) -> Checked {
    let script = r"import socket
server = socket.create_server(('127.0.0.1', 8000)); print('up', flush=True)
stream = server.accept()[0].makefile('rwb', 0)
while stream.readline().strip(): pass
stream.write(b'HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\n\r\n\x81\x02hi')
frame = b''.join(stream.read(1) for _ in range(8))
stream.write(b'\x81\x02' + bytes(a ^ b for a, b in zip(frame[6:], frame[2:6])))";
    let sandbox = cx.spawn_default().await?;
    sandbox
        .start(python(script))
        .await?
        .wait_ready(Ready::output("up").timeout(cx.scaled_seconds(60)))
        .await?;
    let preview = sandbox.expose(8000).await?;
    let mut connection = TcpStream::connect(preview.address()).await?;
    let mut received = Vec::new();
    connection
        .write_all(b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        .await?;
    while !received.ends_with(b"\x81\x02hi") {
        received.push(cx.with_timeout("the server's frame", connection.read_u8()).await??);
    }
    // A text frame with `ok`, masked with the key 1, 2, 3, 4.
    connection
        .write_all(&[0x81, 0x82, 1, 2, 3, 4, b'o' ^ 1, b'k' ^ 2])
        .await?;
    ensure_eq(
        cx.with_timeout("the echo", connection.read_u32()).await??.to_be_bytes(),
        *b"\x81\x02ok",
    )
}

async fn a_stopped_preview_is_seen_and_restarted(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let preview = sandbox.expose(8000).await?;
    sandbox.files().write("page", "again").await?;
    for _ in 0..2 {
        ensure_eq(preview.state().await?, PreviewState::Stopped)?;
        let process = sandbox.start(http_server("127.0.0.1")).await?;
        process
            .wait_ready(Ready::port(8000).timeout(cx.scaled_seconds(60)))
            .await?;
        ensure_eq(
            (preview.state().await?, fetch_page(&preview).await?),
            (PreviewState::Serving, "again".into()),
        )?;
        process.kill().await?;
        process.wait().await?;
    }
    if cx.supports(Capability::Pause) {
        sandbox.pause().await?;
        ensure_eq(preview.state().await?, PreviewState::Paused)?;
    }
    sandbox.teardown().await?;
    ensure_eq(preview.state().await?, PreviewState::Gone)
}
