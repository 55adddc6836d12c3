//! Connecting from the host to a server in a sandbox.

use sandkit_core::{ErrorKind, Sandbox};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};
use crate::workload::{background_python, pseudo_random_bytes, shell_succeeds};

checks! {
    bytes_cross_both_ways_and_each_side_ends_alone [Ports, NativePrograms],
    a_closed_port_is_named [Ports],
    a_dropped_connection_is_closed [Ports, NativePrograms],
    a_teardown_ends_its_connections [Ports, NativePrograms],
    a_preview_forwards_until_it_is_dropped [Ports, NativePrograms],
    a_preview_can_be_given_its_address [Ports, NativePrograms],
}

/// Reads each connection until EOF, and only then echoes all of it. If the client sent nothing, the server writes
/// until the connection breaks, and then creates the file `broke`.
const ECHO_SERVER_SCRIPT: &str = "import socket, threading, time
def serve(client):
    with client:
        data = client.makefile('rb').read()
        try:
            client.sendall(data)
            while not data: time.sleep(0.05); client.sendall(b'.')
        except OSError: open('broke', 'w')
server = socket.create_server(('127.0.0.1', 8000)); open('up', 'w')
while True: threading.Thread(target=serve, args=(server.accept()[0],)).start()";

async fn start_echo_server(cx: &Context, sandbox: &Sandbox) -> Checked {
    sandbox.exec(background_python(ECHO_SERVER_SCRIPT)).await?;
    cx.wait_until("the server to start", || shell_succeeds(sandbox, "test -e up"))
        .await
}

/// Sends `length` bytes, closes the write side, and requires the same bytes back.
async fn expect_echo(mut connection: impl AsyncRead + AsyncWrite + Unpin, length: usize) -> Checked {
    let sent = pseudo_random_bytes(length);
    let mut received = Vec::new();
    connection.write_all(&sent).await?;
    connection.shutdown().await?;
    connection.read_to_end(&mut received).await?;
    ensure(
        received == sent,
        format!("{length} bytes went, and {} others came back", received.len()),
    )
}

async fn bytes_cross_both_ways_and_each_side_ends_alone(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    start_echo_server(&cx, &sandbox).await?;
    let echoes = [1, 70_000, 5 << 20].map(async |length| expect_echo(sandbox.dial(8000).await?, length).await);
    cx.with_timeout("the echoes", futures_util::future::try_join_all(echoes))
        .await?
        .map(drop)
}

async fn a_closed_port_is_named(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    expect_error(sandbox.dial(0).await, ErrorKind::InvalidInput)?;
    ensure_eq(
        expect_error(sandbox.dial(8123).await, ErrorKind::PortClosed)?
            .message()
            .contains("8123"),
        true,
    )
}

async fn a_dropped_connection_is_closed(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    start_echo_server(&cx, &sandbox).await?;
    drop(sandbox.dial(8000).await?);
    cx.wait_until("the server to see it break", || {
        shell_succeeds(&sandbox, "test -e broke")
    })
    .await
}

/// The server dies with the sandbox, and the kernel then closes its socket, so both EOF and an error are accepted.
async fn a_teardown_ends_its_connections(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    start_echo_server(&cx, &sandbox).await?;
    let mut connection = sandbox.dial(8000).await?;
    sandbox.teardown().await?;
    ensure_eq(
        cx.with_timeout("the connection to end", connection.read(&mut [0]))
            .await?
            .unwrap_or(0),
        0,
    )
}

async fn a_preview_forwards_until_it_is_dropped(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let preview = sandbox.expose(8000).await?;
    let address = preview.address();
    ensure_eq(
        (preview.url(), address.ip().is_loopback()),
        (format!("http://{address}"), true),
    )?;
    start_echo_server(&cx, &sandbox).await?;
    cx.with_timeout("the echo", expect_echo(TcpStream::connect(address).await?, 100_000))
        .await??;
    let mut open_connection = TcpStream::connect(address).await?;
    drop(preview);
    ensure_eq(
        cx.with_timeout("its connections to end", open_connection.read(&mut [0]))
            .await?
            .unwrap_or(0),
        0,
    )
}

async fn a_preview_can_be_given_its_address(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    start_echo_server(&cx, &sandbox).await?;
    let first = sandbox.expose(8000).await?;
    let address = first.address();
    expect_error(sandbox.expose_at(8000, address).await, ErrorKind::AlreadyExists)?;
    cx.with_timeout("the echo", expect_echo(TcpStream::connect(address).await?, 10))
        .await??;
    drop(first);
    // The port closes in the background.
    let expose_again = async {
        loop {
            match sandbox.expose_at(8000, address).await {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => tokio::task::yield_now().await,
                exposed => return exposed,
            }
        }
    };
    let second = cx.with_timeout("the address to be free", expose_again).await??;
    ensure_eq(second.address(), address)?;
    cx.with_timeout("the echo", expect_echo(TcpStream::connect(address).await?, 10))
        .await?
}
