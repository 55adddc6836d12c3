//! What the tests of faults do again and again.

use std::time::Duration;

use sandkit::{Backend, Command, Result, Sandbox, Spec};

use super::proxy::Fault;

/// Detached, so that no renewal of a lease shows among the requests.
pub async fn quiet_sandbox(backend: &Backend) -> Sandbox {
    backend
        .spawn(Spec::new().detached().lifetime(Duration::from_secs(300)))
        .await
        .unwrap()
}

pub async fn failure<T: std::fmt::Debug>(call: impl Future<Output = Result<T>>) -> sandkit::Error {
    tokio::time::timeout(Duration::from_secs(120), call)
        .await
        .expect("it hung")
        .unwrap_err()
}

pub fn answer(status: u16, body: &str) -> Fault {
    Fault::Answer(status, &[], body.into())
}

pub async fn run(sandbox: &Sandbox, line: &str) -> String {
    sandbox
        .exec(Command::shell(line))
        .await
        .unwrap()
        .stdout_text()
        .into_owned()
}
