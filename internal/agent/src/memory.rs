//! Keeps an idle agent's memory small.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;

const TRIM_DELAY: Duration = Duration::from_secs(1);

/// Starts a task that returns freed memory to the kernel, [`TRIM_DELAY`] after the returned value is notified.
pub(crate) fn start_trimmer() -> Rc<Notify> {
    let trigger = Rc::new(Notify::new());
    let triggered = Rc::clone(&trigger);
    tokio::task::spawn_local(async move {
        loop {
            triggered.notified().await;
            tokio::time::sleep(TRIM_DELAY).await;
            // SAFETY: `malloc_trim` takes no pointer, and touches only memory that is free.
            #[cfg(target_env = "gnu")]
            unsafe {
                libc::malloc_trim(0)
            };
        }
    });
    trigger
}
