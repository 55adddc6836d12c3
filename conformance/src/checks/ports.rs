//! Reaching servers in a sandbox.

use sandkit_core::{Command, ErrorKind, Sandbox};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::context::{Checked, Context, ensure, equal, holds, noise, refused};

checks! {
    bytes_cross_both_ways_and_each_side_ends_alone [Ports, NativePrograms],
    a_closed_port_is_named [Ports],
    a_dropped_connection_is_closed [Ports, NativePrograms],
    a_teardown_ends_its_connections [Ports, NativePrograms],
    a_preview_forwards_until_it_is_dropped [Ports, NativePrograms],
}

/// Reads each connection to its end, and only then sends it all back. An empty one is written to until it breaks.
const SERVER: &str = "import socket, threading, time
def serve(client):
    with client:
        data = client.makefile('rb').read()
        try:
            client.sendall(data)
            while not data: time.sleep(0.05); client.sendall(b'.')
        except OSError: open('broke', 'w')
server = socket.create_server(('127.0.0.1', 8000)); open('up', 'w')
while True: threading.Thread(target=serve, args=(server.accept()[0],)).start()";

async fn serve(cx: &Context, sandbox: &Sandbox) -> Checked {
    sandbox.exec(Command::shell(r#"python3 -c "$1" &"#).arg(SERVER)).await?;
    cx.until("the server to start", || holds(sandbox, "test -e up")).await
}

async fn expect_echo(mut connection: impl AsyncRead + AsyncWrite + Unpin, length: usize) -> Checked {
    let (sent, mut back) = (noise(length), Vec::new());
    connection.write_all(&sent).await?;
    connection.shutdown().await?;
    connection.read_to_end(&mut back).await?;
    ensure(
        back == sent,
        format!("{length} bytes went, and {} others came back", back.len()),
    )
}

async fn bytes_cross_both_ways_and_each_side_ends_alone(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    serve(&cx, &sandbox).await?;
    let echoes = [1, 70_000, 5 << 20].map(async |length| expect_echo(sandbox.dial(8000).await?, length).await);
    cx.soon("the echoes", futures_util::future::try_join_all(echoes))
        .await?
        .map(drop)
}

async fn a_closed_port_is_named(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    refused(sandbox.dial(0).await, ErrorKind::InvalidInput)?;
    equal(
        refused(sandbox.dial(8123).await, ErrorKind::PortClosed)?
            .message()
            .contains("8123"),
        true,
    )
}

async fn a_dropped_connection_is_closed(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    serve(&cx, &sandbox).await?;
    drop(sandbox.dial(8000).await?);
    cx.until("the server to see it break", || holds(&sandbox, "test -e broke"))
        .await
}

/// The server dies with the sandbox, and the kernel then closes its socket, so either end will do.
async fn a_teardown_ends_its_connections(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    serve(&cx, &sandbox).await?;
    let mut connection = sandbox.dial(8000).await?;
    sandbox.teardown().await?;
    equal(
        cx.soon("the connection to end", connection.read(&mut [0]))
            .await?
            .unwrap_or(0),
        0,
    )
}

async fn a_preview_forwards_until_it_is_dropped(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let preview = sandbox.expose(8000).await?;
    let address = preview.address();
    equal(
        (preview.url(), address.ip().is_loopback()),
        (format!("http://{address}"), true),
    )?;
    serve(&cx, &sandbox).await?;
    cx.soon("the echo", expect_echo(TcpStream::connect(address).await?, 100_000))
        .await??;
    let mut open = TcpStream::connect(address).await?;
    drop(preview);
    equal(
        cx.soon("its connections to end", open.read(&mut [0]))
            .await?
            .unwrap_or(0),
        0,
    )
}
