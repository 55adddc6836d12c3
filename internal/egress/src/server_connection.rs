//! A connection to a server, which counts its bytes and reports its opening and closing.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use sandkit_core::record::Activity;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::open_connections::Registration;
use crate::proxy::Proxy;
use crate::route::{Route, UpstreamTarget};
use crate::target::Target;

pub(crate) struct ServerConnection {
    route: Route,
    target: Target,
    opened_at: Instant,
    sent_bytes: u64,
    received_bytes: u64,
    proxy: Proxy,
    /// Dropped after `route`, so that the connection counts as closed only once its socket is.
    _registration: Registration,
}

impl ServerConnection {
    pub(crate) fn new(proxy: Proxy, registration: Registration, target: Target, route: Route) -> Self {
        registration.set_address(route.address);
        tracing::debug!(host = ?target.host, port = target.port, "the proxy allowed a target");
        proxy
            .state
            .observers
            .report(Activity::allowed(target.host.clone(), target.port, route.address));
        Self {
            route,
            target,
            opened_at: Instant::now(),
            sent_bytes: 0,
            received_bytes: 0,
            proxy,
            _registration: registration,
        }
    }

    /// See [`Route::upstream`].
    pub(crate) fn upstream(&self) -> Option<UpstreamTarget> {
        self.route.upstream.clone()
    }
}

impl Drop for ServerConnection {
    fn drop(&mut self) {
        let Target { host, port } = self.target.clone();
        let closed = Activity::closed(
            host,
            port,
            self.sent_bytes,
            self.received_bytes,
            self.opened_at.elapsed(),
        );
        self.proxy.state.observers.report(closed);
    }
}

impl AsyncRead for ServerConnection {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let filled_before = buffer.filled().len();
        ready!(Pin::new(&mut self.route.stream).poll_read(cx, buffer))?;
        self.received_bytes += (buffer.filled().len() - filled_before) as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ServerConnection {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let length = ready!(Pin::new(&mut self.route.stream).poll_write(cx, data))?;
        self.sent_bytes += length as u64;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.route.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.route.stream).poll_shutdown(cx)
    }
}
