//! Accepts and serves HTTP connections, so that silent ones cannot use up the gateway's file descriptors.
//!
//! A connection is *idle* while it has no request in progress. Anyone can open one, with no key.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::serve::Listener;
use http_body_util::BodyExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use sandkit_support::lock;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::ServiceExt;

/// How often a full gateway looks for room.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The kernel closes a connection whose client reads nothing for this long. It is long, since E2B's SDK reads a
/// background command's output only when the program waits for that command.
#[cfg(target_os = "linux")]
const UNREAD_TIMEOUT_MS: u32 = 60 * 60 * 1000;

/// The limits on idle connections.
#[derive(Clone, Copy)]
pub(crate) struct IdleLimits {
    /// How long a connection may take to send the whole head of its next request.
    pub(crate) timeout: Duration,
    /// At this many, a new connection takes the place of the one that has been idle longest.
    pub(crate) max_count: usize,
    /// How long a new connection is sure of its place, so that a burst of real clients has time to send its requests.
    pub(crate) grace: Duration,
}

impl IdleLimits {
    /// The count leaves half of the usual 1,024 file descriptors for requests and sandboxes.
    pub(crate) const DEFAULT: Self = Self {
        timeout: Duration::from_secs(30),
        max_count: 512,
        grace: Duration::from_secs(2),
    };
}

/// Serves `router` until `shutdown`, and then until the requests in progress have been answered.
pub(crate) async fn serve(mut listener: TcpListener, router: Router, limits: IdleLimits, shutdown: CancellationToken) {
    let idle = Arc::new(IdleConnections::default());
    let tasks = TaskTracker::new();
    let accept_forever = async {
        for number in 0.. {
            // axum's `accept` waits out an error, such as a lack of file descriptors.
            let (stream, _) = Listener::accept(&mut listener).await;
            idle.make_room(limits.max_count).await;
            let connection = Connection {
                number,
                evicted: CancellationToken::new(),
                idle: Arc::clone(&idle),
            };
            connection.mark_idle(limits.grace);
            tasks.spawn(connection.serve(stream, router.clone(), limits.timeout, shutdown.clone()));
        }
    };
    shutdown.run_until_cancelled(accept_forever).await;
    drop(listener);
    tasks.close();
    tasks.wait().await;
}

/// The idle connections by number, each with the time from which it may be evicted, and the token that closes it.
#[derive(Default)]
struct IdleConnections(Mutex<HashMap<u64, (Instant, CancellationToken)>>);

impl IdleConnections {
    async fn make_room(&self, max_count: usize) {
        while !self.try_to_make_room(max_count) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    fn try_to_make_room(&self, max_count: usize) -> bool {
        let mut idle = lock(&self.0);
        if idle.len() < max_count {
            return true;
        }
        let oldest = idle
            .iter()
            .min_by_key(|(_, (evictable_from, _))| *evictable_from)
            .filter(|(_, (evictable_from, _))| *evictable_from <= Instant::now())
            .map(|(number, _)| *number);
        let Some((_, evicted)) = oldest.and_then(|number| idle.remove(&number)) else {
            return false;
        };
        evicted.cancel();
        true
    }
}

#[derive(Clone)]
struct Connection {
    number: u64,
    evicted: CancellationToken,
    idle: Arc<IdleConnections>,
}

impl Connection {
    fn mark_idle(&self, grace: Duration) {
        lock(&self.idle.0).insert(self.number, (Instant::now() + grace, self.evicted.clone()));
    }

    fn unmark_idle(&self) {
        lock(&self.idle.0).remove(&self.number);
    }

    async fn serve(self, stream: TcpStream, router: Router, idle_timeout: Duration, shutdown: CancellationToken) {
        stream.set_nodelay(true).ok();
        #[cfg(target_os = "linux")]
        rustix::net::sockopt::set_tcp_user_timeout(&stream, UNREAD_TIMEOUT_MS).ok();
        let service = service_fn(|request| {
            let in_progress = RequestInProgress::on(self.clone());
            let answering = router.clone().oneshot(request);
            async move {
                let Ok(response) = answering.await;
                // The closure only holds `in_progress`, until the body has been sent.
                let hold_request = move |error| {
                    let _held = &in_progress;
                    error
                };
                Ok::<_, Infallible>(response.map(|body| body.map_err(hold_request)))
            }
        });
        let serve_requests = async {
            let http = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(idle_timeout)
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades();
            let mut http = pin!(http);
            // A client that leaves or times out is no failure of the gateway, so the results are dropped.
            if shutdown.run_until_cancelled(http.as_mut()).await.is_none() {
                http.as_mut().graceful_shutdown();
                http.await.ok();
            }
        };
        self.evicted.run_until_cancelled(serve_requests).await;
        self.unmark_idle();
    }
}

/// Keeps a connection from counting as idle.
struct RequestInProgress(Connection);

impl RequestInProgress {
    fn on(connection: Connection) -> Self {
        connection.unmark_idle();
        Self(connection)
    }
}

impl Drop for RequestInProgress {
    fn drop(&mut self) {
        // With a grace after each request, clients that poll could hold every place for ever.
        self.0.mark_idle(Duration::ZERO);
    }
}
