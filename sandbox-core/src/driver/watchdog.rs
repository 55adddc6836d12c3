//! Fails an `exec` whose sandbox does not end the command at its timeout.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::{ExecMode, ExecRequest};
use crate::{Error, ErrorKind, Result};

/// How long after a command's timeout the sandbox may take to report that the command timed out.
const TIMEOUT_GRACE: Duration = Duration::from_secs(30);

/// The timer on one request.
#[derive(Clone, Default)]
pub(crate) struct Watchdog {
    is_disarmed: Arc<AtomicBool>,
}

impl Watchdog {
    /// Gives `request` a new watchdog, and runs `work` under it.
    pub(crate) async fn guard<T, F>(mut request: ExecRequest, work: impl FnOnce(ExecRequest) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let watchdog = Self::default();
        request.watchdog = watchdog.clone();
        let time_limit = match request.timeout {
            Some(limit) if request.mode == ExecMode::Collect => limit.saturating_add(TIMEOUT_GRACE),
            _ => Duration::MAX,
        };
        let mut work = std::pin::pin!(work(request));
        match tokio::time::timeout(time_limit, &mut work).await {
            Ok(result) => result,
            Err(_) if watchdog.is_disarmed.load(Ordering::Relaxed) => work.await,
            Err(_) => {
                let message = "the sandbox did not end the command at its timeout";
                Err(Error::new(ErrorKind::OutcomeUnknown, message).with_fix("tear the sandbox down"))
            }
        }
    }

    /// For a wrapper that may hold the request back, or change its timeout. The wrapper then guards the request itself.
    pub(crate) fn disarm(&self) {
        self.is_disarmed.store(true, Ordering::Relaxed);
    }
}
