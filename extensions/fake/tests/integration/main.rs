//! The fake, as a user's tests call it.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

mod commands;
mod contract;
mod faults;
mod files;
mod lifecycle;
mod processes;

use std::time::Duration;

use sandkit_core::{ErrorKind, Result, Sandbox, Spec};
use sandkit_fake::Fake;

async fn spawn() -> (Fake, Sandbox) {
    let fake = Fake::new();
    let sandbox = fake.backend().spawn(Spec::new()).await.unwrap();
    (fake, sandbox)
}

fn kind<T>(result: Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}
