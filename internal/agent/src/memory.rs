//! Keeps an idle agent small.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;

/// Gives freed buffers back to the kernel, at most once a second and only after a notification.
pub(super) fn return_after_use() -> Rc<Notify> {
    let used = Rc::new(Notify::new());
    let notices = Rc::clone(&used);
    tokio::task::spawn_local(async move {
        loop {
            notices.notified().await;
            tokio::time::sleep(Duration::from_secs(1)).await;
            // SAFETY: it takes no pointer, and touches only memory that is free.
            #[cfg(target_env = "gnu")]
            unsafe {
                libc::malloc_trim(0)
            };
        }
    });
    used
}
