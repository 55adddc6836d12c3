//! The commands of a sandbox.
//!
//! Each runs under a *shepherd*: a subreaper forked from the agent, which adopts whatever the
//! command orphans. The command's tree is then exactly the shepherd's descendants, with no need
//! for process groups or cgroups. Where the kernel has no subreapers, see [`pens`].

mod command;
mod crowd;
mod flock;
mod launch;
mod log;
mod oom;
mod pens;
mod shepherd;
mod stdio;
mod supervise;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use command::{Command, Tie};
use flock::Flock;
pub(super) use oom::OomWatch;
pub(super) use pens::Pens;
use stdio::Plumber;

use super::Reply;
use super::setup::Environment;
use sandkit_protocol::wire::{Exec, Failure, FailureKind, Message, Sender};

/// How many ended commands stay listed, and how many of those keep their logs.
const ENDED_KEPT: usize = 64;
const ENDED_LOGS_KEPT: usize = 16;

pub(super) struct Processes {
    /// Oldest first.
    commands: RefCell<Vec<Rc<Command>>>,
    flock: Rc<Flock>,
    oom: Rc<OomWatch>,
    plumber: Plumber,
}

impl Processes {
    pub(super) fn start(oom: OomWatch, pens: Option<Pens>, limit: Option<u32>) -> io::Result<Rc<Self>> {
        let oom = oom.start();
        let flock = Flock::start(Rc::clone(&oom), pens)?;
        if let Some(limit) = limit {
            let flock = Rc::clone(&flock);
            crowd::limit_each_user(limit).map_err(sandkit_linux::context("cannot limit the processes"))?;
            tokio::task::spawn_local(crowd::limit_all_users(limit, move || flock.adopters()));
        }
        flock.prepare();
        Ok(Rc::new(Self {
            commands: RefCell::default(),
            flock,
            oom,
            plumber: Plumber::default(),
        }))
    }

    pub(super) async fn exec(self: &Rc<Self>, exec: Exec, environment: &Environment, sender: &Sender) -> Reply {
        let command = Command::new(&exec);
        self.commands.borrow_mut().push(Rc::clone(&command));
        let output = command.log.follow(0);
        let tied = exec.tied;
        let mut tie = Tie {
            command: &command,
            kill: tied,
        };
        supervise::begin(self, &command, exec, environment);
        if !tied {
            command.started().await;
            sender.message(&Message::Started(command.pid.get())).await?;
        }
        let exit = output.send_to(sender).await?;
        tie.kill = false;
        self.prune();
        Ok(exit)
    }

    pub(super) fn find(&self, id: u64) -> Result<Rc<Command>, Failure> {
        let found = self.commands.borrow().iter().find(|command| command.id == id).cloned();
        found.ok_or_else(|| {
            Failure::new(
                FailureKind::NotFound,
                "no such process: it never ran here, or ended and is forgotten",
            )
        })
    }

    pub(super) async fn list(&self, sender: &Sender) -> Reply {
        let commands = self.commands.borrow().clone();
        for command in commands
            .iter()
            .filter(|command| !command.tied || command.log.exit().is_none())
        {
            sender
                .message(&Message::Process {
                    id: command.id,
                    command: command.title.clone(),
                    pid: command.pid.get(),
                    exit: command.log.exit(),
                })
                .await?;
        }
        Ok(Message::Done)
    }

    pub(super) fn adopters(&self) -> Vec<rustix::process::Pid> {
        self.flock.adopters()
    }

    /// Waits until no command is between its request and its first process.
    pub(super) async fn all_started(&self) {
        let commands = self.commands.borrow().clone();
        for command in commands {
            command.started().await;
        }
    }

    /// Does what the kernel's killer would, for a runtime whose kernel has none.
    pub(super) fn kill_largest(&self, mut bytes_to_free: u64) {
        for (victim, size) in sandkit_linux::descendants::largest_first(&self.adopters()) {
            self.oom.note_kill();
            rustix::process::kill_process(victim, rustix::process::Signal::KILL).ok();
            let Some(rest @ 1..) = bytes_to_free.checked_sub(size) else {
                return;
            };
            bytes_to_free = rest;
        }
    }

    /// Forgets commands that have nothing left running, beyond the few that are kept.
    fn prune(&self) {
        let mut commands = self.commands.borrow_mut();
        let (mut started, mut streamed) = (0, 0);
        for index in (0..commands.len()).rev() {
            let command = &commands[index];
            if !command.is_over() {
                continue;
            }
            let newer = if command.tied { &mut streamed } else { &mut started };
            *newer += 1;
            if *newer > ENDED_KEPT {
                commands.remove(index);
            } else if command.tied || *newer > ENDED_LOGS_KEPT {
                command.log.release();
            }
        }
    }
}
