//! One connection from the sandbox (the *guest*), with all the tasks that serve it. They are cancelled together.

use std::time::Duration;

use hyper::StatusCode;
use sandkit_core::record::Activity;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::proxy::Proxy;
use crate::route::{self, RouteError, Traffic};
use crate::server_connection::ServerConnection;
use crate::target::Target;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct GuestConnection {
    pub(crate) proxy: Proxy,
    cancel: CancellationToken,
    tasks: TaskTracker,
}

/// The HTTP error that the sandbox gets in place of what it asked for.
#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl GuestConnection {
    pub(crate) fn new(proxy: Proxy) -> Self {
        Self {
            proxy,
            cancel: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    /// Runs `work`, then waits for the tasks that it spawned. Dropping the future cancels those tasks.
    pub(crate) async fn run(&self, work: impl Future<Output = ()>) {
        let _cancel_on_drop = self.cancel.drop_guard_ref();
        self.cancel.run_until_cancelled(work).await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Spawns a task that is cancelled with this connection.
    pub(crate) fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) {
        let work = self.cancel.clone().run_until_cancelled_owned(work);
        self.tasks.spawn(work.in_current_span());
    }

    /// Connects to `target`, if the policy allows it.
    pub(crate) async fn connect(&self, target: &Target, traffic: Traffic) -> Result<ServerConnection, Refusal> {
        // Registering comes before reading the policy, so that a change of policy cannot fall between the two.
        let registration = self
            .proxy
            .state
            .open_connections
            .register(target.clone(), self.cancel.clone());
        match tokio::time::timeout(CONNECT_TIMEOUT, route::open(&self.proxy, target, traffic)).await {
            Ok(Ok(route)) => Ok(ServerConnection::new(
                self.proxy.clone(),
                registration,
                target.clone(),
                route,
            )),
            Ok(Err(RouteError { status, reason })) => Err(self.refuse(target, status, reason)),
            Err(_) => Err(self.refuse(target, StatusCode::GATEWAY_TIMEOUT, "it did not answer")),
        }
    }

    /// Reports a refusal to the observers, and returns the answer for the sandbox.
    pub(crate) fn refuse(&self, target: &Target, status: StatusCode, reason: impl Into<String>) -> Refusal {
        let reason = reason.into();
        let verdict = if status.is_server_error() {
            "cannot reach"
        } else {
            "refused"
        };
        // The reason is not logged, because it may quote the request.
        tracing::debug!(host = ?target.host, port = target.port, %status, "the proxy {verdict} a target");
        let message = format!("sandkit {verdict} {target}: {reason}");
        self.proxy
            .state
            .observers
            .report(Activity::refused(target.host.clone(), target.port, reason));
        Refusal { status, message }
    }
}
