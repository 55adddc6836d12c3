//! Helpers that the fault-injection tests share.

use std::time::Duration;

use sandkit::{Backend, Command, Result, Sandbox, Spec};

use super::proxy::Fault;

/// Spawns a detached sandbox, so that no lease renewal appears among the recorded requests.
pub async fn quiet_sandbox(backend: &Backend) -> Sandbox {
    backend
        .spawn(Spec::new().detached().lifetime(Duration::from_secs(300)))
        .await
        .unwrap()
}

/// Awaits `call` and returns its error. Panics if the call succeeds or hangs.
pub async fn failure<T: std::fmt::Debug>(call: impl Future<Output = Result<T>>) -> sandkit::Error {
    tokio::time::timeout(Duration::from_secs(120), call)
        .await
        .expect("it hung")
        .unwrap_err()
}

/// A fault that answers with `status` and `body`, without forwarding the request.
pub fn answer(status: u16, body: &str) -> Fault {
    Fault::Answer(status, &[], body.into())
}

/// Runs the shell command `line`, and returns its stdout.
pub async fn run(sandbox: &Sandbox, line: &str) -> String {
    sandbox
        .exec(Command::shell(line))
        .await
        .unwrap()
        .stdout_text()
        .into_owned()
}
