//! When an agent with no keeper ends. The sandbox ends with it, its first process.

use std::cell::Cell;
use std::process::exit;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use sandkit_linux::Deadline;
use sandkit_protocol::boot::{EXPIRED, OWNER_GONE};

pub(super) struct Lease {
    pub(super) deadline: Deadline,
    /// In a pod, when an owner that has not renewed counts as gone.
    pub(super) owner_due: Deadline,
    pub(super) detached: Cell<bool>,
}

impl Lease {
    pub(super) fn new(lifetime: Duration) -> Rc<Self> {
        let now = SystemTime::now();
        Rc::new(Self {
            deadline: Deadline::new(now + lifetime),
            owner_due: Deadline::new(now),
            detached: false.into(),
        })
    }

    pub(super) async fn exit_when_over(&self, owner_gone: impl Future<Output = ()>) -> ! {
        let abandoned = async {
            owner_gone.await;
            if self.detached.get() {
                std::future::pending().await
            }
        };
        exit(tokio::select! {
            () = abandoned => OWNER_GONE,
            () = self.deadline.passed() => EXPIRED,
        })
    }

    pub(super) fn end(&self) -> ! {
        exit(OWNER_GONE)
    }
}
