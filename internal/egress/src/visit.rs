//! All the work for one connection from the sandbox, which ends as one.

use std::time::Duration;

use hyper::StatusCode;
use sandkit_core::record::Activity;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::link::Link;
use crate::{Proxy, Target, route};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(crate) struct Visit {
    pub(crate) proxy: Proxy,
    cut: CancellationToken,
    tasks: TaskTracker,
}

/// Why the sandbox does not get what it asked for.
#[derive(Debug, Clone)]
pub(crate) struct Refusal {
    pub(crate) status: StatusCode,
    pub(crate) message: String,
}

impl Visit {
    pub(crate) fn new(proxy: Proxy) -> Self {
        Self {
            proxy,
            cut: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    /// Does `work`, and waits for the tasks that it spawned. Dropping this ends them.
    pub(crate) async fn run(&self, work: impl Future<Output = ()>) {
        let _cut = self.cut.drop_guard_ref();
        self.cut.run_until_cancelled(work).await;
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub(crate) fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) {
        self.tasks.spawn(self.cut.clone().run_until_cancelled_owned(work));
    }

    /// Connects to `target` if the policy allows it. With `is_http`, the link may lead to the
    /// host's own proxy, and must then get requests in a proxy's form.
    pub(crate) async fn connect(&self, target: &Target, is_http: bool) -> Result<Link, Refusal> {
        // Before the policy is read, so that no change falls between the two.
        let pass = self.proxy.pass(target.clone(), self.cut.clone());
        let routed = tokio::time::timeout(CONNECT_TIMEOUT, route::open(self, target, is_http)).await;
        match routed.unwrap_or_else(|_| Err((StatusCode::GATEWAY_TIMEOUT, "it did not answer".into()))) {
            Ok(route) => Ok(Link::new(pass, target.clone(), route)),
            Err((status, reason)) => Err(self.refuse(target, status, reason)),
        }
    }

    pub(crate) fn refuse(&self, target: &Target, status: StatusCode, reason: String) -> Refusal {
        let verb = if status.is_server_error() {
            "cannot reach"
        } else {
            "refused"
        };
        let message = format!("sandkit {verb} {target}: {reason}");
        self.proxy
            .report(&Activity::refused(target.host.clone(), target.port, reason));
        Refusal { status, message }
    }
}
