//! Decides when an agent without a keeper exits. The agent is the sandbox's first process, so the sandbox ends too.

use std::cell::Cell;
use std::process::exit;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use sandkit_linux::Deadline;
use sandkit_protocol::config::{EXIT_EXPIRED, EXIT_OWNER_GONE};

/// What ends a sandbox that has no keeper: its lifetime, and its owner leaving or failing to renew.
pub(crate) struct ExitConditions {
    /// The end of the sandbox's lifetime.
    pub(crate) lifetime: Deadline,
    /// In a pod, the time by which the owner must renew the lease or count as gone.
    pub(crate) lease: Deadline,
    pub(crate) is_detached: Cell<bool>,
}

impl ExitConditions {
    pub(crate) fn new(lifetime: Duration) -> Rc<Self> {
        let now = SystemTime::now();
        Rc::new(Self {
            lifetime: Deadline::new(now + lifetime),
            lease: Deadline::new(now),
            is_detached: false.into(),
        })
    }

    /// Exits when the lifetime ends, or when `owner_gone` completes and the sandbox is not detached.
    pub(crate) async fn exit_when_met(&self, owner_gone: impl Future<Output = ()>) -> ! {
        let abandoned = async {
            owner_gone.await;
            if self.is_detached.get() {
                std::future::pending().await
            }
        };
        let exit_code = tokio::select! {
            () = abandoned => EXIT_OWNER_GONE,
            () = self.lifetime.expired() => EXIT_EXPIRED,
        };
        exit(exit_code)
    }

    /// Exits as if the owner had left.
    pub(crate) fn exit_now(&self) -> ! {
        exit(EXIT_OWNER_GONE)
    }
}
