//! Runs the runtime to its end, and stops and restores it for each checkpoint.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::process::ExitStatus;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::link::Link;
use super::runtime::{Running, kill_all, report};
use sandkit_linux::{self as os, removal::Removal};
use sandkit_protocol::plan::{Answer, CHECKPOINT, Checkpoints, Ending, Plan, Transport, to_line};
use sandkit_protocol::wire::{Raw, Request};

/// How long a runtime may take to come back, with all its memory to read.
const RESTORE_LIMIT: Duration = Duration::from_secs(600);
/// How long one that failed to save itself gets to show that it still runs.
const SURVIVAL_LIMIT: Duration = Duration::from_secs(5);

/// What the rest of the keeper sees of the runtime.
pub(super) struct View {
    pub(super) link: RefCell<Rc<Link>>,
    /// Whether it is stopped for a checkpoint, so that its silence is no fault.
    pub(super) halted: Cell<bool>,
    pub(super) paused: Cell<bool>,
}

impl View {
    pub(super) fn new(link: Link) -> Rc<Self> {
        Rc::new(Self {
            link: RefCell::new(link.into()),
            halted: Cell::new(false),
            paused: Cell::new(false),
        })
    }
}

pub(super) struct Supervisor<'a> {
    plan: &'a Plan,
    pub(super) view: Rc<View>,
    runtime: Running,
    oom_counter: Option<File>,
}

impl<'a> Supervisor<'a> {
    pub(super) fn start(plan: &'a Plan, layer: Option<OwnedFd>) -> io::Result<Self> {
        let oom_counter = plan
            .oom_counter
            .as_ref()
            .map(|path| File::open(path.as_path()))
            .transpose()?;
        let (link, streams) = Link::new(plan, plan.transport)?;
        let runtime = Running::runtime(plan, &plan.argv, streams, layer)?;
        Ok(Self {
            plan,
            view: View::new(link),
            runtime,
            oom_counter,
        })
    }

    fn link(&self) -> Rc<Link> {
        self.view.link.borrow().clone()
    }

    /// Each of `checkpoints` is a client that asked for one.
    pub(super) async fn run(mut self, mut checkpoints: mpsc::UnboundedReceiver<UnixStream>) -> io::Result<Ending> {
        if let Err(end) = self.come_up().await {
            return Ok(self.ending(&end));
        }
        loop {
            let (plan, link) = (self.plan, self.link());
            let watch = async {
                match &plan.memory_watch {
                    Some(watch) => super::memory::enforce(watch, &link).await,
                    None => std::future::pending().await,
                }
            };
            let mut client = tokio::select! {
                end = self.runtime.ended() => return Ok(self.ending(&end)),
                () = watch => continue,
                Some(client) = checkpoints.recv() => client,
            };
            let Some(commands) = &plan.checkpoints else { continue };
            self.view.halted.set(true);

            let answer = self.checkpoint(commands, &mut client).await?;
            self.view.halted.set(false);
            self.remove(&Raw::os(CHECKPOINT))?;
            client.write_all(&to_line(&answer)?).await.ok();
        }
    }

    /// Greets a runtime that has just been started, unless it ends first.
    async fn come_up(&mut self) -> Result<(), (ExitStatus, String)> {
        let (plan, link) = (self.plan, self.link());

        tokio::select! {
            biased;
            () = link.greet(plan, self.oom_counter.as_ref()) => {}
            end = self.runtime.ended() => return Err(end),
        }
        if plan.checkpoints.is_some() {
            self.remove(&Raw::os(CHECKPOINT)).ok();
        }
        Ok(())
    }

    async fn checkpoint(&mut self, commands: &Checkpoints, client: &mut UnixStream) -> io::Result<Answer> {
        fs::create_dir(self.plan.folder.as_path().join(CHECKPOINT))?;
        self.link().tunnel()?.keep_still(true);
        let mut saving = Running::control(self.plan, &commands.save)?;
        let (saved, mut crash) = tokio::select! {
            saved = saving.ended() => (saved, None),
            end = self.runtime.ended() => (saving.ended().await, Some(end)),
        };
        self.link().tunnel()?.keep_still(false);
        if !saved.0.success() {
            if crash.is_none() {
                match self.answers(SURVIVAL_LIMIT).await {
                    Ok(()) => {
                        return Ok(Answer::Trouble {
                            report: report("saving", &saved),
                            restarted: false,
                        });
                    }
                    Err(end) => crash = end,
                }
            }
            let panic = crash
                .filter(|(_, said)| !said.is_empty())
                .map(|end| report("the runtime", &end));
            return self
                .restart(commands, panic.unwrap_or_else(|| report("saving", &saved)))
                .await;
        }
        self.clear_away(commands)?;
        client
            .write_all(&to_line(&Answer::Saved(self.link().tunnel()?.transport))?)
            .await
            .ok();
        client.read_u8().await.ok();

        self.runtime = Running::runtime(self.plan, &commands.restore, self.link().tunnel()?.streams()?, None)?;
        match self.answers(RESTORE_LIMIT).await {
            Ok(()) => Ok(Answer::Restored),
            Err(end) => {
                let why = end.map_or_else(
                    || "the restored runtime does not answer".into(),
                    |end| report("restoring", &end),
                );
                self.restart(commands, why).await
            }
        }
    }

    /// The error holds the runtime's end, if it has ended.
    async fn answers(&mut self, limit: Duration) -> Result<(), Option<(ExitStatus, String)>> {
        let link = self.link();
        tokio::select! {
            alive = link.ask(&Request::Check, limit) => if alive { Ok(()) } else { Err(None) },
            end = self.runtime.ended() => Err(Some(end)),
        }
    }

    /// The processes are lost, but the files need not be.
    async fn restart(&mut self, commands: &Checkpoints, why: String) -> io::Result<Answer> {
        self.clear_away(commands)?;
        self.remove(&Raw::os(CHECKPOINT))?;
        let (link, streams) = Link::new(self.plan, Transport::TunnelOnStdin)?;
        self.runtime = Running::runtime(self.plan, &commands.restart, streams, None)?;
        self.view.link.replace(link.into()).tunnel()?.hang_up();
        self.view.paused.set(false);
        self.come_up()
            .await
            .map_err(|end| io::Error::other(format!("{why}; then {}", report("a new runtime", &end))))?;
        Ok(Answer::Trouble {
            report: why,
            restarted: true,
        })
    }

    fn clear_away(&self, commands: &Checkpoints) -> io::Result<()> {
        kill_all();
        commands.stale.iter().try_for_each(|name| self.remove(name))
    }

    fn remove(&self, name: &Raw) -> io::Result<()> {
        match Removal::new(&self.plan.folder.as_path().join(name.as_path())) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            removal => removal?.force(),
        }
    }

    fn ending(&self, end: &(ExitStatus, String)) -> Ending {
        let killed = end.0.code().is_none_or(|code| code == 128 + libc::SIGKILL) || self.plan.memory_watch.is_some();
        if killed
            && self
                .oom_counter
                .as_ref()
                .and_then(os::oom_kills)
                .is_some_and(|kills| kills > 0)
        {
            return Ending::OutOfMemory;
        }
        match end.1.lines().last().map(serde_json::from_str) {
            Some(Ok(failure)) => Ending::Refused(failure),
            _ => Ending::Failed {
                report: report("the runtime", end),
            },
        }
    }
}
