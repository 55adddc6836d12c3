//! Carries a connection's bytes, or opens its TLS when its host has a secret.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::StatusCode;
use rustls::pki_types::ServerName;
use sandkit_core::internal::blocking;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader, ReadBuf};
use tokio_rustls::{LazyConfigAcceptor, TlsConnector};

use crate::link::Link;
use crate::visit::{Refusal, Visit};
use crate::{Io, Target, http, secrets};

const BUFFER: usize = 128 * 1024;
/// The first byte of a TLS client.
const HANDSHAKE: u8 = 0x16;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) async fn forward(visit: &Visit, guest: impl Io, target: Target) {
    if let Ok(link) = visit.connect(&target, false).await {
        copy(guest, link).await;
    }
}

pub(crate) async fn copy(mut guest: impl Io, mut server: impl Io) {
    tokio::io::copy_bidirectional_with_sizes(&mut guest, &mut server, BUFFER, BUFFER)
        .await
        .ok();
}

/// What follows a `CONNECT`.
pub(crate) async fn carry(visit: &Visit, guest: impl Io, link: Link, target: Target) {
    if visit.proxy.0.secrets.meant_for(&target).is_empty() {
        return copy(guest, link).await;
    }
    let (mut guest, mut link) = (BufReader::new(guest), BufReader::new(link));
    // Such a host may also speak SSH, or a protocol in which the server starts.
    let is_tls = tokio::select! {
        first = guest.fill_buf() => first.is_ok_and(|bytes| bytes.first() == Some(&HANDSHAKE)),
        _ = link.fill_buf() => false,
    };
    if !is_tls {
        return copy(guest, link).await;
    }
    if let Ok(Some(guest)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, open_tls(visit, guest, &target)).await {
        http::serve_secretly(visit, guest, target, link.into_inner()).await;
    }
}

async fn open_tls(visit: &Visit, guest: impl Io, target: &Target) -> Option<impl Io> {
    let start = LazyConfigAcceptor::new(rustls::server::Acceptor::default(), guest)
        .await
        .ok()?;
    let name = start
        .client_hello()
        .server_name()
        .and_then(|name| Target::new(name, target.port));
    // TLS has no way to name an address.
    if name
        .as_ref()
        .map_or(target.host.parse::<std::net::IpAddr>().is_err(), |name| name != target)
    {
        let name = name.map_or("no host".into(), |name| name.host);
        visit.refuse(
            target,
            StatusCode::MISDIRECTED_REQUEST,
            format!("it has a secret, and the TLS handshake names {name}"),
        );
        return None;
    }
    let config = visit.proxy.authority()?.server_for(&target.host);
    let config = config
        .map_err(|error| visit.refuse(target, StatusCode::BAD_GATEWAY, error.message().into()))
        .ok()?;
    let stream = start.into_stream(config).await;
    let distrust =
        |cause| format!("the client refused TLS with the sandbox's authority, which its secret needs: {cause}");
    stream
        .map_err(|cause| visit.refuse(target, StatusCode::BAD_GATEWAY, distrust(cause)))
        .ok()
}

/// TLS to a server that has proved to be `target`.
pub(crate) async fn verified(visit: &Visit, link: Link, target: &Target) -> Result<impl Io + use<>, Refusal> {
    let failed = |reason: String| visit.refuse(target, StatusCode::BAD_GATEWAY, reason);
    let secrets = visit.proxy.0.secrets.meant_for(target);
    let trust = blocking(move || secrets::trust(&secrets))
        .await
        .map_err(|error| failed(error.message().into()))?;
    let name = ServerName::try_from(target.host.clone()).map_err(|cause| failed(cause.to_string()))?;
    let shaken = tokio::time::timeout(HANDSHAKE_TIMEOUT, TlsConnector::from(trust).connect(name, link)).await;
    let shaken = shaken.unwrap_or_else(|elapsed| Err(elapsed.into()));
    let (reader, writer) = tokio::io::split(shaken.map_err(|cause| failed(format!("TLS with it failed: {cause}")))?);
    Ok(tokio::io::join(Abrupt(reader), writer))
}

/// Many servers close without saying so in TLS, and clients allow it. HTTP's own lengths still show a cut.
struct Abrupt<R>(R);

impl<R: AsyncRead + Unpin> AsyncRead for Abrupt<R> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.0).poll_read(cx, buffer) {
            Poll::Ready(Err(cause)) if cause.kind() == io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(())),
            read => read,
        }
    }
}
