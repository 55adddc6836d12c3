//! Runs bwrap or runsc until it exits. For each checkpoint, has runsc save itself and then restores it.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use sandkit_linux::UserNamespace;
use sandkit_linux::removal::Removal;
use sandkit_protocol::config::EXIT_IDLE;
use sandkit_protocol::plan::{
    CHECKPOINT_FOLDER, CheckpointCommands, EndReason, KeeperResponse, LaunchPlan, Transport, to_line,
};
use sandkit_protocol::wire::{MAX_CHECKPOINT_HOLD, Request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::agent_link::AgentLink;
use super::log::{log, log_failure};
use super::memory_watch;
use super::process::{ChildProcess, ProcessExit, kill_descendants};
use super::runtime_state::{CheckpointRequests, RuntimeState};

/// How long a restored runtime may take to answer. The runtime first reads all of its saved memory.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long the agent gets, after a failed save, to show that the runtime still runs.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(5);
/// bwrap and runsc exit with this code when SIGKILL ends the sandbox's first process.
const KILLED_EXIT_CODE: i32 = 128 + libc::SIGKILL;

pub(super) struct Supervisor<'a> {
    plan: &'a LaunchPlan,
    pub(super) state: Rc<RuntimeState>,
    runtime: ChildProcess,
    /// The cgroup file that counts the OOM killer's kills.
    oom_counter: Option<File>,
}

/// The result of asking the agent whether it runs.
enum Liveness {
    Answered,
    Silent,
    RuntimeExited(ProcessExit),
}

impl<'a> Supervisor<'a> {
    pub(super) fn start(
        plan: &'a LaunchPlan,
        namespace: Option<UserNamespace>,
        layer: Option<OwnedFd>,
    ) -> io::Result<Self> {
        let oom_counter = match &plan.oom_counter {
            Some(path) => Some(File::open(path.as_path())?),
            None => None,
        };
        let (link, stdio) = AgentLink::over_stdio(plan, plan.transport)?;
        let runtime = ChildProcess::start_runtime(plan, &plan.argv, stdio, namespace, layer)?;
        Ok(Self {
            plan,
            state: RuntimeState::new(link),
            runtime,
            oom_counter,
        })
    }

    /// Sends the agent its configuration, and waits for the runtime to exit.
    /// On gVisor, also enforces the memory limit and takes checkpoints.
    pub(super) async fn run(mut self, mut checkpoint_requests: CheckpointRequests) -> io::Result<EndReason> {
        if let Err(exit) = self.configure_agent().await {
            return Ok(self.end_reason(&exit));
        }
        let plan = self.plan;
        loop {
            let link = self.state.link();
            let mut client = tokio::select! {
                exit = self.runtime.wait() => return Ok(self.end_reason(&exit)),
                never = memory_watch::enforce(plan.memory_watch.as_ref(), &link) => never,
                Some(client) = checkpoint_requests.recv() => client,
            };
            let Some(commands) = &plan.checkpoint_commands else {
                continue;
            };

            self.state.is_silence_expected.set(true);
            let answer = self.checkpoint(commands, &mut client).await?;
            self.state.is_silence_expected.set(false);
            self.remove(CHECKPOINT_FOLDER)?;
            // The client may have cancelled its snapshot.
            client.write_all(&to_line(&answer)?).await.ok();
        }
    }

    /// Sends the agent of a new runtime its configuration. Fails if the runtime exits first.
    async fn configure_agent(&mut self) -> Result<(), ProcessExit> {
        let link = self.state.link();
        tokio::select! {
            biased;
            () = link.send_agent_config(self.plan, self.oom_counter.as_ref()) => {}
            exit = self.runtime.wait() => return Err(exit),
        }
        if self.plan.checkpoint_commands.is_some() {
            // A runtime that was started from saved memory has read all of that memory by now.
            log_failure("remove the restored memory", self.remove(CHECKPOINT_FOLDER));
        }
        Ok(())
    }

    /// Saves the runtime, lets `client` read the files, and restores the runtime. Returns the client's last answer.
    async fn checkpoint(
        &mut self,
        commands: &CheckpointCommands,
        client: &mut UnixStream,
    ) -> io::Result<KeeperResponse> {
        log!("taking a checkpoint");
        fs::create_dir(self.plan.folder.as_path().join(CHECKPOINT_FOLDER))?;
        let link = self.state.link();
        let tunnel = link.tunnel()?;

        tunnel.suspend_traffic();
        let mut save_command = ChildProcess::start_tool("the save command", self.plan, &commands.save)?;
        let (save_exit, runtime_exit) = tokio::select! {
            save_exit = save_command.wait() => (save_exit, None),
            runtime_exit = self.runtime.wait() => (save_command.wait().await, Some(runtime_exit)),
        };
        tunnel.resume_traffic();
        if !save_exit.status.success() {
            return self.recover_from_failed_save(commands, &save_exit, runtime_exit).await;
        }
        self.clean_up_runtime(commands)?;

        // The client sends a byte once it has read the files. A client that hangs up gets the same restore.
        client
            .write_all(&to_line(&KeeperResponse::CheckpointSaved(tunnel.transport))?)
            .await
            .ok();
        let has_stalled = tokio::time::timeout(MAX_CHECKPOINT_HOLD, client.read_u8())
            .await
            .is_err();

        log!("restoring the checkpoint");
        self.runtime = ChildProcess::start_runtime(self.plan, &commands.restore, tunnel.next_stdio()?, None, None)?;
        let failure = match self.check_liveness(RESTORE_TIMEOUT).await {
            Liveness::Answered if has_stalled => {
                let report = "the client did not read the checkpoint in time".into();
                return Ok(KeeperResponse::CheckpointFailed {
                    report,
                    restarted: false,
                });
            }
            Liveness::Answered => {
                log!("restored the checkpoint");
                return Ok(KeeperResponse::Restored);
            }
            Liveness::Silent => "the restored runtime does not answer".into(),
            Liveness::RuntimeExited(exit) => exit.report("restoring"),
        };
        self.restart(commands, failure).await
    }

    /// Goes on with the runtime if it survived the failed save, and restarts it otherwise.
    async fn recover_from_failed_save(
        &mut self,
        commands: &CheckpointCommands,
        save_exit: &ProcessExit,
        runtime_exit: Option<ProcessExit>,
    ) -> io::Result<KeeperResponse> {
        let liveness = match runtime_exit {
            Some(exit) => Liveness::RuntimeExited(exit),
            None => self.check_liveness(LIVENESS_TIMEOUT).await,
        };
        let failure = match liveness {
            Liveness::Answered => {
                log!("the checkpoint failed, and the runtime goes on");
                return Ok(KeeperResponse::CheckpointFailed {
                    report: save_exit.report("saving"),
                    restarted: false,
                });
            }
            // The runtime's panic message says more than the save command can.
            Liveness::RuntimeExited(exit) if !exit.stderr.is_empty() => exit.report("the runtime"),
            Liveness::RuntimeExited(_) | Liveness::Silent => save_exit.report("saving"),
        };
        self.restart(commands, failure).await
    }

    async fn check_liveness(&mut self, timeout: Duration) -> Liveness {
        let link = self.state.link();
        tokio::select! {
            answered = link.request(&Request::Check, timeout) => {
                if answered { Liveness::Answered } else { Liveness::Silent }
            }
            exit = self.runtime.wait() => Liveness::RuntimeExited(exit),
        }
    }

    /// Starts a fresh runtime on the sandbox's files, after `failure` has lost the sandbox's processes.
    async fn restart(&mut self, commands: &CheckpointCommands, failure: String) -> io::Result<KeeperResponse> {
        log!("restarting the runtime without its processes: {failure}");
        self.clean_up_runtime(commands)?;
        self.remove(CHECKPOINT_FOLDER)?;
        let (link, stdio) = AgentLink::over_stdio(self.plan, Transport::TunnelOnStdin)?;
        self.runtime = ChildProcess::start_runtime(self.plan, &commands.restart, stdio, None, None)?;
        self.state.replace_link(link).tunnel()?.disconnect_clients();
        self.state.is_paused.set(false);
        if let Err(exit) = self.configure_agent().await {
            let second_failure = exit.report("a new runtime");
            return Err(io::Error::other(format!("{failure}; then {second_failure}")));
        }
        Ok(KeeperResponse::CheckpointFailed {
            report: failure,
            restarted: true,
        })
    }

    /// Kills what is left of the runtime, and removes the files that would obstruct the next runtime.
    fn clean_up_runtime(&self, commands: &CheckpointCommands) -> io::Result<()> {
        kill_descendants();
        for name in &commands.stale_paths {
            self.remove(name.as_path())?;
        }
        Ok(())
    }

    /// Removes `name` from the sandbox's folder, if it is there.
    fn remove(&self, name: impl AsRef<Path>) -> io::Result<()> {
        match Removal::new(&self.plan.folder.as_path().join(name)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            removal => removal?.force(),
        }
    }

    fn end_reason(&self, exit: &ProcessExit) -> EndReason {
        if self.plan.config.idle_timeout.is_some() && exit.status.code() == Some(EXIT_IDLE) {
            return EndReason::Stopped;
        }
        let oom_kills = self
            .oom_counter
            .as_ref()
            .and_then(sandkit_linux::oom_kills)
            .unwrap_or(0);
        if oom_kills > 0 {
            log!("the OOM killer has killed {oom_kills} processes in the sandbox's cgroup");
            let was_killed = exit.status.code().is_none_or(|code| code == KILLED_EXIT_CODE);
            // Under a memory watch the host sees only the runtime's own processes, so any kill was fatal.
            if was_killed || self.plan.memory_watch.is_some() {
                return EndReason::OutOfMemory;
            }
        }
        // `prepare_root_and_exec` reports a layer that it cannot apply as JSON, on the last line of stderr.
        match exit.stderr.lines().last().map(serde_json::from_str) {
            Some(Ok(failure)) => EndReason::LayerRejected(failure),
            _ => EndReason::Failed {
                report: exit.report("the runtime"),
            },
        }
    }
}
