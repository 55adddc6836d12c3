//! A connection to a server, counted and reported.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Instant;

use sandkit_core::record::Activity;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Target;
use crate::proxy::Pass;
use crate::route::{Relay, Route};

pub(crate) struct Link {
    route: Route,
    target: Target,
    opened_at: Instant,
    sent: u64,
    received: u64,
    pass: Pass,
}

impl Link {
    pub(crate) fn new(pass: Pass, target: Target, route: Route) -> Self {
        pass.leads_to(route.address);
        pass.proxy
            .report(&Activity::allowed(target.host.clone(), target.port, route.address));
        Self {
            route,
            target,
            opened_at: Instant::now(),
            sent: 0,
            received: 0,
            pass,
        }
    }

    pub(crate) fn relay(&self) -> Option<Relay> {
        self.route.relay.clone()
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let Target { host, port } = self.target.clone();
        self.pass.proxy.report(&Activity::closed(
            host,
            port,
            self.sent,
            self.received,
            self.opened_at.elapsed(),
        ));
    }
}

impl AsyncRead for Link {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.route.server).poll_read(cx, buffer))?;
        self.received += (buffer.filled().len() - before) as u64;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Link {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let length = ready!(Pin::new(&mut self.route.server).poll_write(cx, data))?;
        self.sent += length as u64;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.route.server).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.route.server).poll_shutdown(cx)
    }
}
