//! Sees one command through, from its start to the end of its last descendant.

use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::Processes;
use super::command::{Command, Stage};
use super::launch::Job;
use super::shepherd::Report;
use super::stdio::Output;
use crate::setup::Environment;
use sandkit_protocol::wire::{Exec, Exit, Outcome};

const KILLED: Outcome = Outcome::Signalled(libc::SIGKILL);
const KILL_AGAIN_AFTER: Duration = Duration::from_millis(20);

/// Starts `command` in a task of its own, which outlives the request.
pub(super) fn begin(processes: &Rc<Processes>, command: &Rc<Command>, exec: Exec, environment: &Environment) {
    let mut run = Run {
        processes: Rc::clone(processes),
        command: Rc::clone(command),
        began: processes.oom.sample(),
        outputs: Vec::new(),
    };
    let Ok(user) = environment.user(exec.user.as_deref()) else {
        return run.finish(Outcome::NoSuchUser);
    };
    let Ok((stdio, outputs)) = processes
        .plumber
        .connect(&command.stdin, exec.open_stdin, exec.terminal, &user)
    else {
        return run.finish(Outcome::NoResources);
    };
    run.outputs = outputs;
    let job = Job {
        argv: exec.argv,
        env: environment.variables(&user, exec.terminal.is_some(), exec.env),
        cwd: exec.cwd,
        switch_to: user.is_other.then_some(user.account),
        terminal: exec.terminal.is_some(),
    };
    tokio::task::spawn_local(async move {
        let pump = async |index: usize| match run.outputs.get(index) {
            Some(output) => output.pump(&run.command.log).await,
            None => std::future::pending().await,
        };
        tokio::select! {
            biased;
            () = run.supervise(job, stdio, exec.timeout) => {}
            () = pump(0) => {}
            () = pump(1) => {}
        }
    });
}

struct Run {
    processes: Rc<Processes>,
    command: Rc<Command>,
    began: Instant,
    outputs: Vec<Output>,
}

impl Run {
    async fn supervise(&self, job: Job, stdio: [OwnedFd; 3], timeout: Option<Duration>) {
        let Ok(mut shepherd) = self.processes.flock.assign(&job, stdio).await else {
            return self.finish(Outcome::NoResources);
        };
        drop(job);
        let deadline = tokio::time::sleep(timeout.unwrap_or(Duration::MAX));
        tokio::pin!(deadline);
        // Once set, the tree is being killed and this is why.
        let mut verdict = None;
        let (flock, mut childless) = (&self.processes.flock, false);
        loop {
            let report = async {
                while !childless {
                    match flock.report(&mut shepherd).await {
                        Some(Report::Idle) => childless = true,
                        other => return other,
                    }
                }
                flock.pen_emptied(&shepherd).await;
                Some(Report::Idle)
            };
            let running = self.command.log.exit().is_none();
            tokio::select! {
                biased;
                report = report => match report {
                    Some(Report::Started(leader)) => {
                        self.command.pid.set(leader.try_into().ok());
                        self.command.stage.send_replace(Stage::Running(leader));
                        self.processes.plumber.prepare();
                    }
                    // A kill is reported once the whole tree is dead.
                    Some(Report::Ended(_)) if verdict.is_some() => {}
                    Some(Report::Ended(outcome)) => {
                        self.finish(self.judge(outcome));
                        // The caller hears first: under gVisor, tidying up takes a millisecond.
                        tokio::task::yield_now().await;
                    }
                    Some(Report::Idle) => break flock.rest(shepherd),
                    None => break flock.bury(shepherd.pid).await,
                },
                () = &mut deadline, if running && verdict.is_none() => verdict = Some(Outcome::TimedOut),
                () = self.command.kill_requested.notified(), if verdict.is_none() => verdict = Some(KILLED),
                () = tokio::time::sleep(KILL_AGAIN_AFTER), if verdict.is_some() => {}
            }
            if verdict.is_some() {
                flock.kill_tree(&shepherd);
            }
        }
        if self.command.log.exit().is_none() {
            self.finish(verdict.unwrap_or_else(|| self.judge(KILLED)));
        }
        self.drain();
    }

    /// A shell reports its child's kill as 137, so that counts too. Neither does without evidence.
    fn judge(&self, outcome: Outcome) -> Outcome {
        let killed = outcome == KILLED || outcome == Outcome::Exited(128 + libc::SIGKILL);
        if !killed {
            self.processes.oom.doubt_kills(self.began);
        }
        if killed && self.processes.oom.claim_kill(self.began) {
            Outcome::OutOfMemory
        } else {
            outcome
        }
    }

    fn finish(&self, outcome: Outcome) {
        self.drain();
        self.command.log.finish(Exit {
            outcome,
            duration: self.began.elapsed(),
        });
        self.command.stage.send_replace(Stage::Lingering);
    }

    fn drain(&self) {
        self.outputs.iter().for_each(|output| output.drain(&self.command.log));
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.command.stdin.disconnect();
        self.command.stage.send_replace(Stage::Over);
        self.processes.prune();
    }
}
