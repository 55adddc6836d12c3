//! Copies a tunnel's bytes, or intercepts its TLS when its host has a secret.

use std::io;
use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::StatusCode;
use rustls::pki_types::ServerName;
use sandkit_core::internal::blocking;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader, ReadBuf};
use tokio::time::timeout;
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use crate::guest_connection::{GuestConnection, Refusal};
use crate::route::Traffic;
use crate::server_connection::ServerConnection;
use crate::target::Target;
use crate::{Io, http, secrets};

pub(crate) const COPY_BUFFER_BYTES: usize = 128 * 1024;
/// The type of a TLS handshake record, and so the first byte that a TLS client sends.
const TLS_HANDSHAKE_BYTE: u8 = 0x16;
const TLS_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves a connection from a port that is forwarded to `target`.
pub(crate) async fn forward(connection: &GuestConnection, guest: impl Io, target: Target) {
    if let Ok(server) = connection.connect(&target, Traffic::Tunnel).await {
        copy(guest, server).await;
    }
}

pub(crate) async fn copy(mut guest: impl Io, mut server: impl Io) {
    // An error is a reset by one side, which the other side sees as a close.
    tokio::io::copy_bidirectional_with_sizes(&mut guest, &mut server, COPY_BUFFER_BYTES, COPY_BUFFER_BYTES)
        .await
        .ok();
}

/// Serves a connection from the link, or the tunnel that follows a `CONNECT`.
pub(crate) async fn copy_or_intercept(
    connection: &GuestConnection,
    guest: impl Io,
    server: ServerConnection,
    target: Target,
) {
    if connection.proxy.state.secrets.for_target(&target).is_empty() {
        return copy(guest, server).await;
    }
    let mut guest = BufReader::new(guest);
    let mut server = BufReader::new(server);
    // A host with a secret may also speak SSH, or a protocol in which the server speaks first.
    let is_tls = tokio::select! {
        first_bytes = guest.fill_buf() => first_bytes.is_ok_and(|bytes| bytes.first() == Some(&TLS_HANDSHAKE_BYTE)),
        _ = server.fill_buf() => false,
    };
    if !is_tls {
        return copy(guest, server).await;
    }
    if let Ok(Some(guest)) = timeout(TLS_HANDSHAKE_TIMEOUT, accept_tls(connection, guest, &target)).await {
        tracing::debug!(host = ?target.host, port = target.port, "the proxy intercepted TLS to insert a secret");
        http::serve_intercepted(connection, guest, target, server.into_inner()).await;
    }
}

/// Answers the workload's TLS handshake as `target`, with a certificate from the sandbox's CA.
async fn accept_tls(connection: &GuestConnection, guest: impl Io, target: &Target) -> Option<impl Io> {
    let handshake = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), guest)
        .await
        .ok()?;
    let sni_target = handshake
        .client_hello()
        .server_name()
        .and_then(|name| Target::new(name, target.port));
    let is_sni_correct = match &sni_target {
        Some(sni_target) => sni_target == target,
        // SNI cannot hold an IP address.
        None => target.host.parse::<IpAddr>().is_ok(),
    };
    if !is_sni_correct {
        let name = sni_target.map_or("no host".into(), |sni_target| sni_target.host);
        let reason = format!("it has a secret, and the TLS handshake names {name}");
        connection.refuse(target, StatusCode::MISDIRECTED_REQUEST, reason);
        return None;
    }
    let reason = match connection.proxy.authority()?.server_config(&target.host) {
        Ok(config) => match handshake.into_stream(config).await {
            Ok(stream) => return Some(stream),
            Err(cause) => {
                format!("the client refused TLS with the sandbox's authority, which its secret needs: {cause}")
            }
        },
        Err(error) => error.message().into(),
    };
    connection.refuse(target, StatusCode::BAD_GATEWAY, reason);
    None
}

/// Starts TLS with the server, and verifies that its certificate is for `target`.
pub(crate) async fn connect_tls(
    connection: &GuestConnection,
    server: ServerConnection,
    target: &Target,
) -> Result<impl Io + use<>, Refusal> {
    let bad_gateway = |reason: String| connection.refuse(target, StatusCode::BAD_GATEWAY, reason);
    let secrets = connection.proxy.state.secrets.for_target(target);
    let config = blocking(move || secrets::tls_client_config(&secrets))
        .await
        .map_err(|error| bad_gateway(error.message().into()))?;
    let name = ServerName::try_from(target.host.clone()).map_err(|cause| bad_gateway(cause.to_string()))?;
    let stream = timeout(TLS_HANDSHAKE_TIMEOUT, TlsConnector::from(config).connect(name, server))
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()))
        .map_err(|cause| bad_gateway(format!("TLS with it failed: {cause}")))?;
    let (reader, writer) = tokio::io::split(stream);
    Ok(tokio::io::join(AllowMissingCloseNotify(reader), writer))
}

/// Treats a close without TLS's `close_notify` as a normal end, as most clients do, because many servers omit it.
///
/// HTTP's own lengths still reveal a truncated response.
struct AllowMissingCloseNotify<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for AllowMissingCloseNotify<R> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(cx, buffer) {
            Poll::Ready(Err(cause)) if cause.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            poll => poll,
        }
    }
}
