//! The processes in one sandbox.
//!
//! The router cannot list or kill a process. So a process's id is computed from its tag, and a kill is one more
//! process, which finds its target by name.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use sandkit_core::driver::async_trait;
use sandkit_core::internal::none_if_not_found;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_modal_protocol::router::{
    SecretSource, StringMap, TaskExecPollRequest, TaskExecStartRequest, TaskExecStderrConfig,
    TaskExecStdinStatusRequest, TaskExecStdinWriteRequest, TaskExecStdoutConfig,
};
use sandkit_remote::http::as_unreachable;
use sandkit_remote::random_name;
use sandkit_remote::supervised::{ProgramEvent, ProgramRequest};
use sandkit_remote::vendor::{ProcessApi, StartedProcess};
use sandkit_remote::weak_map::WeakMap;
use sha2::{Digest, Sha256};

use crate::grpc::{CallOptions, uuid_digits};
use crate::output::program_events;
use crate::router::Router;

const LAUNCH_SCRIPT: &str = include_str!("scripts/launch.pl");
const KILL_SCRIPT: &str = include_str!("scripts/kill.pl");

pub(crate) struct Processes {
    pub(crate) router: Arc<Router>,
    /// A lock for each process that is being written to. Two writes at the same offset would count as one.
    stdin_locks: WeakMap<tokio::sync::Mutex<()>>,
}

impl Processes {
    pub(crate) fn new(router: Router) -> Self {
        Self {
            router: Arc::new(router),
            stdin_locks: WeakMap::default(),
        }
    }

    /// Runs one of this crate's Perl scripts to its end. `purpose` reads like "move the deadline".
    pub(crate) async fn run_script(&self, purpose: &str, script: &str, argument: &str) -> Result<()> {
        let id = exec_id(&random_name()?);
        let env = BTreeMap::from([("PERL_BADLANG".into(), "0".into())]);
        let started = self.start_exec(&id, perl_command(script, [argument]), env).await;
        started.map_err(as_unreachable)?;

        let mut events = program_events(Arc::clone(&self.router), id);
        let mut cause = String::from("the script was killed");
        while let Some(event) = events.try_next().await? {
            match event {
                ProgramEvent::Exit(Some(0)) => return Ok(()),
                ProgramEvent::Stderr(text) => cause = self.router.control.sanitize(&String::from_utf8_lossy(&text)),
                _ => {}
            }
        }
        Err(Error::new(ErrorKind::Other, format!("cannot {purpose}: {cause}")))
    }

    async fn start_exec(&self, id: &str, command_args: Vec<String>, env: BTreeMap<String, String>) -> Result<()> {
        let request = TaskExecStartRequest {
            task_id: self.router.task_id().await?,
            exec_id: id.into(),
            command_args,
            stdout_config: TaskExecStdoutConfig::Pipe.into(),
            stderr_config: TaskExecStderrConfig::Pipe.into(),
            // The image's own work folder may have been removed.
            workdir: Some("/".into()),
            secret_sources: vec![SecretSource {
                env: Some(StringMap { contents: env }),
            }],
        };
        let options = CallOptions::action(self.router.control.timeout);
        self.router.call_with(request, options).await?;
        Ok(())
    }

    /// Fails as `NotFound` if the process never ran, or ended so long ago that the router has forgotten it.
    async fn is_running(&self, id: &str) -> Result<bool> {
        let request = TaskExecPollRequest {
            task_id: self.router.task_id().await?,
            exec_id: id.into(),
        };
        let exit = self.router.call(request).await?;
        Ok(exit.code.is_none() && exit.signal.is_none())
    }

    async fn write_at_end(&self, id: &str, data: Bytes) -> Result<()> {
        let task_id = self.router.task_id().await?;
        // The offset is never cached, since another client may have written since. The router may also accept a
        // write to a process that has exited, so that is checked first.
        let status_request = TaskExecStdinStatusRequest {
            task_id: task_id.clone(),
            exec_id: id.into(),
        };
        let (stdin, is_running) = tokio::try_join!(self.router.call(status_request), self.is_running(id))?;
        if stdin.closed || !is_running {
            return Err(Error::new(ErrorKind::StdinClosed, "the program's input is closed"));
        }
        let request = TaskExecStdinWriteRequest {
            task_id,
            exec_id: id.into(),
            offset: stdin.num_bytes_written,
            eof: data.is_empty(),
            data,
        };
        let options = CallOptions::action(self.router.control.long_timeout());
        self.router.call_with(request, options).await?;
        Ok(())
    }
}

#[async_trait]
impl ProcessApi for Processes {
    async fn start(&self, request: ProgramRequest) -> Result<StartedProcess> {
        let id = exec_id(&request.tag);
        let stdin = if request.has_stdin { "open" } else { "empty" };
        let mut command = perl_command(LAUNCH_SCRIPT, [&process_name(&id), stdin, request.program]);
        command.extend(request.args);
        self.start_exec(&id, command, request.env).await?;
        let events = program_events(Arc::clone(&self.router), id.clone());
        Ok(StartedProcess { id, events })
    }

    async fn find_by_tag(&self, tag: &str) -> Result<Option<String>> {
        let id = exec_id(tag);
        let is_running = none_if_not_found(self.is_running(&id).await)?;
        Ok((is_running == Some(true)).then_some(id))
    }

    async fn write_stdin(&self, id: &str, data: Bytes) -> Result<()> {
        let stdin_lock = self.stdin_locks.get_or_create(id, Default::default);
        let _guard = stdin_lock.lock().await;
        match self.write_at_end(id, data).await {
            Err(error) if error.kind() == ErrorKind::Conflict => {
                Err(Error::new(ErrorKind::StdinClosed, error.message()))
            }
            written => written,
        }
    }

    async fn kill(&self, id: &str, _tag: &str) -> Result<()> {
        self.run_script("kill a program", KILL_SCRIPT, &process_name(id)).await
    }
}

/// The arguments that run a Perl script.
pub(crate) fn perl_command<const N: usize>(script: &str, arguments: [&str; N]) -> Vec<String> {
    let words = ["perl", "-e", script, "--"].into_iter().chain(arguments);
    words.map(String::from).collect()
}

/// The id of the process with `tag`. Every client must compute the same one, so this is frozen.
fn exec_id(tag: &str) -> String {
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&Sha256::digest(tag)[..16]);
    uuid_digits(bytes)
}

/// The `argv[0]` of the process `id`.
fn process_name(id: &str) -> String {
    format!("sandkit-{id}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_id_for_a_tag_never_changes() {
        assert_eq!(exec_id("abc"), "ba7816bf8f014fea814140de5dae2223");
    }
}
