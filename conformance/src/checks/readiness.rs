//! Waiting for a server, and looking at it through a preview.

use std::time::Duration;

use sandkit_core::{Capability, Command, ErrorKind, Preview, PreviewState, Ready};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::context::{Checked, Context, ensure, equal, holds, refused, run};
use crate::fixture::python;

checks! {
    each_sign_is_waited_for [Ports, Processes, NativePrograms],
    a_death_fails_the_wait_with_the_logs [Ports, Processes],
    a_server_on_any_address_has_a_preview [Ports, Processes, NativePrograms],
    a_preview_carries_a_websocket [Ports, Processes, NativePrograms],
    a_stopped_preview_is_seen_and_restarted [Ports, Processes, NativePrograms],
}

/// Serves the work folder. It leaves out the look-up of its own name that `http.server` would make.
fn server(address: &str) -> Command {
    let script = "import http.server as h, socket, socketserver, sys
class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True; address_family = socket.AF_INET6 if ':' in sys.argv[1] else socket.AF_INET
server = Server((sys.argv[1], 8000), h.SimpleHTTPRequestHandler)
print('now ', end='', flush=True); print('serving', flush=True); server.serve_forever()";
    python(script).arg(address)
}

async fn page(preview: &Preview) -> Checked<String> {
    let (mut connection, mut answer) = (TcpStream::connect(preview.address()).await?, String::new());
    connection.write_all(b"GET /page HTTP/1.0\r\n\r\n").await?;
    connection.read_to_string(&mut answer).await?;
    Ok(answer.rsplit("\r\n").next().unwrap_or_default().to_owned())
}

async fn each_sign_is_waited_for(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let (process, long) = (sandbox.start(server("127.0.0.1")).await?, cx.seconds(60));
    process.wait_ready(Ready::output("now serving").timeout(long)).await?;
    if !cx.supports(Capability::Attach) {
        return Ok(());
    }
    process.wait_ready(Ready::port(8000).timeout(long)).await?;
    process
        .wait_ready(Ready::http(8000, "/page", 404).timeout(long))
        .await?;
    for never in [
        Ready::port(8001),
        Ready::output("never"),
        Ready::http(8000, "/page", 200),
    ] {
        refused(
            process.wait_ready(never.timeout(Duration::from_millis(300))).await,
            ErrorKind::NotReady,
        )?;
    }
    refused(
        process.wait_ready(Ready::http(8000, "no slash", 200)).await,
        ErrorKind::InvalidInput,
    )?;
    let (ready, made) = tokio::join!(
        process.wait_ready(Ready::http(8000, "/page", 200).timeout(long)),
        run(&sandbox, "touch page")
    );
    made.and(Ok(ready?))
}

async fn a_death_fails_the_wait_with_the_logs(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    for sign in [Ready::port(8000), Ready::http(8000, "/", 200), Ready::output("never")] {
        let process = sandbox
            .start(Command::shell(
                r"echo starting; printf 'no \033[2Jmodule\n' >&2; exit 3",
            ))
            .await?;
        let waited = cx
            .soon(
                "the wait to fail",
                process.wait_ready(sign.timeout(Duration::from_secs(86400))),
            )
            .await?;
        let error = refused(waited, ErrorKind::NotReady)?;
        let says = ["code 3", "starting", r"no \u{1b}[2Jmodule"]
            .iter()
            .all(|part| error.message().contains(part));
        ensure(says, format!("it lacks the outcome or the logs: {error}"))?;
    }
    Ok(())
}

async fn a_server_on_any_address_has_a_preview(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let preview = sandbox.expose(8000).await?;
    let has_ipv6 = holds(
        &sandbox,
        "python3 -c 'import socket as s; s.socket(s.AF_INET6).bind((\"::1\", 0))'",
    )
    .await?;
    for address in ["127.0.0.1", "0.0.0.0", "127.0.0.9"]
        .into_iter()
        .chain(has_ipv6.then_some("::1"))
    {
        sandbox.files().write("page", address).await?;
        let process = sandbox.start(server(address)).await?;
        process
            .wait_ready(Ready::http(8000, "/page", 200).timeout(cx.seconds(60)))
            .await?;
        equal(page(&preview).await?, address)?;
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
    let sandbox = cx.sandbox().await?;
    sandbox
        .start(python(script))
        .await?
        .wait_ready(Ready::output("up").timeout(cx.seconds(60)))
        .await?;
    let preview = sandbox.expose(8000).await?;
    let (mut connection, mut heard) = (TcpStream::connect(preview.address()).await?, Vec::new());
    connection
        .write_all(b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
        .await?;
    while !heard.ends_with(b"\x81\x02hi") {
        heard.push(cx.soon("the server's frame", connection.read_u8()).await??);
    }
    connection
        .write_all(&[0x81, 0x82, 1, 2, 3, 4, b'o' ^ 1, b'k' ^ 2])
        .await?;
    equal(
        cx.soon("the echo", connection.read_u32()).await??.to_be_bytes(),
        *b"\x81\x02ok",
    )
}

async fn a_stopped_preview_is_seen_and_restarted(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let preview = sandbox.expose(8000).await?;
    sandbox.files().write("page", "again").await?;
    for _ in 0..2 {
        equal(preview.state().await?, PreviewState::Stopped)?;
        let process = sandbox.start(server("127.0.0.1")).await?;
        process.wait_ready(Ready::port(8000).timeout(cx.seconds(60))).await?;
        equal(
            (preview.state().await?, page(&preview).await?),
            (PreviewState::Serving, "again".into()),
        )?;
        process.kill().await?;
        process.wait().await?;
    }
    if cx.supports(Capability::Pause) {
        sandbox.pause().await?;
        equal(preview.state().await?, PreviewState::Paused)?;
    }
    sandbox.teardown().await?;
    equal(preview.state().await?, PreviewState::Gone)
}
