//! The background process of an `up` whose services need a client: for published ports, or for their network.
//!
//! The holder is this program again, with `--hold`. It does the whole start, so that no connection has to change hands.
//! It closes its output once it has printed the result, and exits when the services have ended.

use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::{Pid, Signal, kill_process};
use sandkit::compose::{Project, PublishedPort};
use sandkit::internal::blocking;
use sandkit::{Error, ErrorKind, Result, Sandbox};
use sandkit_support::invocation;

use crate::{OWN_FAILURE, print, signals};

const LIVENESS_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Starts the holder, passes its output on, and returns its exit code, or 0 once it has printed a result.
pub(crate) async fn start_and_relay() -> Result<u8> {
    let cannot_start = |cause| Error::io("cannot start the process that serves the group", cause);
    let interrupt = signals::listen_for_interrupt()?;
    let mut command = invocation::rerun_command().map_err(cannot_start)?;
    command.arg("--hold").stdin(Stdio::null()).stdout(Stdio::piped());
    // SAFETY: `setsid` is async-signal-safe. In its own session, the holder outlives this terminal.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    let mut holder = command.spawn().map_err(cannot_start)?;
    let pid = Pid::from_child(&holder);
    let mut relay = std::pin::pin!(blocking(move || {
        let result = holder
            .stdout
            .take()
            .map(io::read_to_string)
            .transpose()
            .map_err(cannot_start)?;
        if let Some(result) = result.filter(|result| !result.is_empty()) {
            return print::line(result.trim_end());
        }
        let code = holder.wait().map_err(cannot_start)?.code();
        Ok(code.and_then(|code| code.try_into().ok()).unwrap_or(OWN_FAILURE))
    }));
    tokio::select! {
        code = &mut relay => code,
        code = interrupt => {
            // The holder tears down what it has started.
            kill_process(pid, Signal::TERM).ok();
            relay.await.map(|_| code)
        }
    }
}

/// Lets the caller go on, and stays until every service has ended.
pub(crate) async fn hold(mut project: Project) -> Result<u8> {
    let release_output = || {
        let null = File::options().write(true).open("/dev/null")?;
        rustix::stdio::dup2_stderr(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        // The caller's folder may be on a disk that is to be unmounted.
        std::env::set_current_dir("/")
    };
    release_output().map_err(|cause| Error::io("cannot go to the background", cause))?;
    let mut ports = project.take_ports();
    let services = project
        .services()
        .iter()
        .map(|(name, sandbox)| serve_until_gone(sandbox, ports.extract_if(.., |port| port.service == *name).collect()));
    join_all(services).await;
    Ok(0)
}

/// As in Docker, a port closes as soon as its service exits. So an `up` straight after a `down` finds the port free.
async fn serve_until_gone(sandbox: &Sandbox, ports: Vec<PublishedPort>) {
    let mut open_ports = Some(ports);
    loop {
        match sandbox.entrypoint().wait().await {
            Err(error) if error.kind() == ErrorKind::Gone => return,
            Ok(_) => drop(open_ports.take()),
            // The service has no command, or the backend is out of reach for now.
            Err(_) => {}
        }
        tokio::time::sleep(LIVENESS_POLL_INTERVAL).await;
    }
}
