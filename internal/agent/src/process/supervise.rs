//! Supervises one command, from its start to the end of its last descendant.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use sandkit_protocol::wire::{Exec, Exit, Outcome};

use super::Processes;
use super::command::{Command, Stage};
use super::launch::ProcessSpec;
use super::reaper::ReaperEvent;
use super::reaper_pool::Reaper;
use super::stdio::Output;
use crate::environment::Environment;
use crate::users::User;

const KILLED: Outcome = Outcome::Signalled(libc::SIGKILL);
/// How a shell reports that its child was killed.
const CHILD_KILLED: Outcome = Outcome::Exited(128 + libc::SIGKILL);
/// A kill is repeated this often until the whole process tree is gone.
const KILL_RETRY_INTERVAL: Duration = Duration::from_millis(20);
// Positions in `CommandSupervisor::outputs`.
const STDOUT_INDEX: usize = 0;
const STDERR_INDEX: usize = 1;

/// Starts `command` in a task of its own, which outlives the request.
pub(super) fn start(processes: &Rc<Processes>, command: &Rc<Command>, mut exec: Exec, environment: &Environment) {
    // Earlier OOM kills are noted first, so that none is blamed on this command.
    processes.oom.note_new_kills();
    let mut supervisor = CommandSupervisor {
        processes: Rc::clone(processes),
        command: Rc::clone(command),
        started_at: Instant::now(),
        outputs: Vec::new(),
        restart_delay: Cell::new(None),
    };
    let Ok(user) = environment.user(exec.user.as_deref()) else {
        return supervisor.finish(Outcome::NoSuchUser);
    };
    let Some(mut child_ends) = supervisor.create_stdio(&exec, &user) else {
        return;
    };
    let mut spec = ProcessSpec {
        argv: std::mem::take(&mut exec.argv),
        env: environment.variables(&user, exec.terminal, std::mem::take(&mut exec.env)),
        cwd: exec.cwd.clone(),
        switch_to: user.differs_from_agent.then(|| user.account.clone()),
        has_terminal: exec.terminal.is_some(),
    };
    tokio::task::spawn_local(async move {
        loop {
            // The arguments and variables may be large, so only a command that may restart keeps them.
            let spec_for_restart = exec.restart.map(|_| spec.clone());
            tokio::select! {
                biased;
                () = supervisor.run(spec, child_ends, exec.timeout) => {}
                () = supervisor.pump_output(STDOUT_INDEX) => {}
                () = supervisor.pump_output(STDERR_INDEX) => {}
            }
            let Some(kept_spec) = spec_for_restart else { return };
            let Some(new_ends) = supervisor.prepare_restart(&exec, &user).await else {
                return;
            };
            spec = kept_spec;
            child_ends = new_ends;
        }
    });
}

/// Dropping the supervisor marks its command as over.
struct CommandSupervisor {
    processes: Rc<Processes>,
    command: Rc<Command>,
    started_at: Instant,
    /// Stdout and stderr, or only the terminal.
    outputs: Vec<Output>,
    /// Set from the end of the main process until the restart.
    restart_delay: Cell<Option<Duration>>,
}

impl CommandSupervisor {
    /// Returns the child's ends of new pipes. If there can be none, the command ends.
    fn create_stdio(&mut self, exec: &Exec, user: &User) -> Option<[OwnedFd; 3]> {
        let Ok(stdio) = self.processes.stdio.create(exec, &self.command.stdin, user) else {
            self.finish(Outcome::NoResources);
            return None;
        };
        self.outputs = stdio.outputs;
        Some(stdio.child_ends)
    }

    /// Waits until a restart is due, and returns its pipes. `None` if the command has ended.
    async fn prepare_restart(&mut self, exec: &Exec, user: &User) -> Option<[OwnedFd; 3]> {
        let delay = self.restart_delay.take()?;
        let kill = tokio::time::timeout(delay, self.command.kill_requested.notified());
        if kill.await.is_ok() {
            self.finish(KILLED);
            return None;
        }
        self.command.stdin.disconnect();
        self.started_at = Instant::now();
        self.create_stdio(exec, user)
    }

    /// Has a reaper start the command, and follows the reaper's events until the process tree is empty.
    async fn run(&self, spec: ProcessSpec, child_ends: [OwnedFd; 3], timeout: Option<Duration>) {
        let reapers = &self.processes.reapers;
        let Ok(mut reaper) = reapers.assign(&spec, child_ends).await else {
            return self.finish(Outcome::NoResources);
        };
        drop(spec);
        let deadline = self.processes.held_time.sleep(timeout.unwrap_or(Duration::MAX));
        tokio::pin!(deadline);
        // Once this is set, the tree is being killed and this is the outcome to report.
        let mut kill_reason = None;
        let mut reaper_is_childless = false;
        loop {
            let is_running = self.command.log.exit().is_none();
            tokio::select! {
                biased;
                event = self.next_event(&mut reaper, &mut reaper_is_childless) => match event {
                    Some(ReaperEvent::Started(pid)) => {
                        self.command.pid.set(pid.try_into().ok());
                        self.command.stage.send_replace(Stage::Running(pid));
                        self.processes.stdio.prepare_next();
                    }
                    // A kill is reported only once the whole tree is dead.
                    Some(ReaperEvent::Ended(_)) if kill_reason.is_some() => {}
                    Some(ReaperEvent::Ended(outcome)) => {
                        let outcome = self.detect_oom(outcome);
                        if let Some(delay) = self.command.restarts.delay_after(outcome) {
                            self.restart_delay.set(Some(delay));
                            self.command.pid.set(None);
                            self.command.stage.send_replace(Stage::Starting);
                            // As in a container, what the main process leaves behind ends with it.
                            kill_reason = Some(outcome);
                        } else {
                            self.finish(outcome);
                        }
                        // Lets the exit reach the client first. Under gVisor, the clean-up takes a millisecond.
                        tokio::task::yield_now().await;
                    }
                    Some(ReaperEvent::Idle) => break reapers.keep_for_reuse(reaper),
                    None => break reapers.wait_until_reaped(reaper.pid).await,
                },
                () = &mut deadline, if is_running && kill_reason.is_none() => kill_reason = Some(Outcome::TimedOut),
                () = self.command.kill_requested.notified(), if kill_reason.is_none() => kill_reason = Some(KILLED),
                () = tokio::time::sleep(KILL_RETRY_INTERVAL), if kill_reason.is_some() => {}
            }
            if kill_reason.is_some() {
                reapers.kill_tree(&reaper);
            }
        }
        if self.command.log.exit().is_none() && self.restart_delay.get().is_none() {
            self.finish(kill_reason.unwrap_or_else(|| self.detect_oom(KILLED)));
        }
        self.drain_outputs();
    }

    /// The reaper's next event, or `None` if the reaper died. On old gVisor, which has no subreapers, `Idle` is held back
    /// until the command's orphans have ended too. Safe to cancel, since `is_childless` remembers that `Idle` has arrived.
    async fn next_event(&self, reaper: &mut Reaper, is_childless: &mut bool) -> Option<ReaperEvent> {
        let reapers = &self.processes.reapers;
        if !*is_childless {
            match reapers.next_event(reaper).await {
                Some(ReaperEvent::Idle) => *is_childless = true,
                other => return other,
            }
        }
        reapers.wait_for_tracked_orphans(reaper).await;
        Some(ReaperEvent::Idle)
    }

    /// Copies one of the outputs to the log. Never returns.
    async fn pump_output(&self, index: usize) {
        match self.outputs.get(index) {
            Some(output) => output.pump(&self.command.log).await,
            None => std::future::pending().await,
        }
    }

    /// Turns a death by SIGKILL into [`Outcome::OutOfMemory`], if a recent OOM kill explains it.
    fn detect_oom(&self, outcome: Outcome) -> Outcome {
        let oom = &self.processes.oom;
        if outcome != KILLED && outcome != CHILD_KILLED {
            oom.expire_unclaimed_kills_soon(self.started_at);
            return outcome;
        }
        if oom.claim_kill(self.started_at) {
            Outcome::OutOfMemory
        } else {
            outcome
        }
    }

    /// Records the end of the main process, after the output that it wrote.
    fn finish(&self, outcome: Outcome) {
        self.drain_outputs();
        self.command.log.finish(Exit {
            outcome,
            duration: self.started_at.elapsed(),
        });
        self.command.stage.send_replace(Stage::Lingering);
    }

    fn drain_outputs(&self) {
        for output in &self.outputs {
            output.drain(&self.command.log);
        }
    }
}

impl Drop for CommandSupervisor {
    fn drop(&mut self) {
        self.command.stdin.disconnect();
        self.command.stage.send_replace(Stage::Over);
        self.processes.prune();
    }
}
