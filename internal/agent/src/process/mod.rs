//! Runs a sandbox's commands.
//!
//! Each command runs under a *reaper*: a subreaper forked from the agent, which adopts whatever the command
//! orphans. The command's process tree is then exactly the reaper's descendants, with no need for process groups
//! or cgroups. For a kernel without subreapers, see [`CgroupTracker`].
//!
//! [`Processes::exec`] registers a [`Command`] and hands it to [`supervise`], which gets pipes from [`stdio`] and starts
//! a task. The task takes a reaper from [`reaper_pool`]. In its own process, the [`reaper`] starts the program with
//! [`launch`]. Output goes into an [`output_log`], from which any number of clients read it.

mod command;
mod launch;
mod oom;
mod output_log;
mod process_limit;
mod reaper;
mod reaper_pool;
mod restart;
mod stdio;
mod supervise;
pub(crate) mod vm_cpu_cgroup;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use command::{Command, KillGuard, Stage};
pub(crate) use oom::OomWatch;
use reaper_pool::ReaperPool;
use rustix::process::{Pid, Signal, kill_process};
use sandkit_linux::{context, descendants};
use sandkit_protocol::wire::{Exec, Failure, FailureKind, Message, Sender};
use stdio::StdioFactory;

use crate::Reply;
use crate::compat::CgroupTracker;
use crate::environment::Environment;
use crate::held_time::HeldTime;

/// How many ended commands stay known. Foreground and background commands are counted separately.
const MAX_ENDED_COMMANDS: usize = 64;
/// How many ended background commands keep their output.
const MAX_ENDED_LOGS: usize = 16;

/// All the commands of a sandbox.
///
/// A *foreground* command is one with [`Exec::kill_on_close`]. Any other is a *background* command.
pub(crate) struct Processes {
    /// Oldest first.
    commands: RefCell<Vec<Rc<Command>>>,
    reapers: Rc<ReaperPool>,
    oom: Rc<OomWatch>,
    stdio: StdioFactory,
    pub(crate) held_time: HeldTime,
}

impl Processes {
    pub(crate) fn start(oom: OomWatch, tracker: Option<CgroupTracker>, limit: Option<u32>) -> io::Result<Rc<Self>> {
        let oom = oom.start();
        let reapers = ReaperPool::start(Rc::clone(&oom), tracker)?;
        if let Some(limit) = limit {
            let reapers = Rc::clone(&reapers);
            process_limit::limit_each_user(limit).map_err(context("cannot limit the processes"))?;
            tokio::task::spawn_local(process_limit::limit_all_users(limit, move || reapers.workload_roots()));
        }
        reapers.prefork();
        Ok(Rc::new(Self {
            commands: RefCell::default(),
            reapers,
            oom,
            stdio: StdioFactory::default(),
            held_time: HeldTime::default(),
        }))
    }

    /// Starts a command, sends its output, and returns its exit.
    pub(crate) async fn exec(self: &Rc<Self>, exec: Exec, environment: &Environment, sender: &Sender) -> Reply {
        if exec.id == Exec::ENTRYPOINT_ID {
            self.forget_ended_entrypoint()?;
        }
        let command = Command::new(&exec);
        self.commands.borrow_mut().push(Rc::clone(&command));
        let output = command.log.follow(0);
        let mut kill_guard = KillGuard {
            command: &command,
            is_armed: command.is_foreground,
        };
        supervise::start(self, &command, exec, environment);
        if !command.is_foreground {
            command.started().await;
            sender.message(&Message::Started(command.pid.get())).await?;
        }
        let exit = output.send_to(sender).await?;
        kill_guard.is_armed = false;
        self.prune();
        Ok(exit)
    }

    fn forget_ended_entrypoint(&self) -> Result<(), Failure> {
        if self.find(Exec::ENTRYPOINT_ID).is_ok_and(|earlier| !earlier.is_over()) {
            let message = "the sandbox's entry point still has a running process";
            return Err(Failure::new(FailureKind::AlreadyExists, message));
        }
        self.commands
            .borrow_mut()
            .retain(|command| command.id != Exec::ENTRYPOINT_ID);
        Ok(())
    }

    pub(crate) fn find(&self, id: u64) -> Result<Rc<Command>, Failure> {
        let found = self.commands.borrow().iter().find(|command| command.id == id).cloned();
        found.ok_or_else(|| {
            Failure::new(
                FailureKind::NotFound,
                "no such process: it never ran here, or ended and is forgotten",
            )
        })
    }

    /// Sends a message for each background command, and for each foreground command that still runs.
    pub(crate) async fn list(&self, sender: &Sender) -> Reply {
        let commands = self.commands.borrow().clone();
        for command in &commands {
            let exit = command.log.exit();
            if command.is_foreground && exit.is_some() {
                continue;
            }
            let message = Message::Process {
                id: command.id,
                command: command.command_line.clone(),
                pid: command.pid.get(),
                exit,
            };
            sender.message(&message).await?;
        }
        Ok(Message::Done)
    }

    /// The agent and its reapers. Every process of the workload descends from one of them.
    pub(crate) fn workload_roots(&self) -> Vec<Pid> {
        self.reapers.workload_roots()
    }

    /// Waits until no command is between its request and its first process.
    pub(crate) async fn all_started(&self) {
        let commands = self.commands.borrow().clone();
        for command in commands {
            command.started().await;
        }
    }

    /// Whether any command's main process still runs.
    pub(crate) fn has_running_command(&self) -> bool {
        self.commands
            .borrow()
            .iter()
            .any(|command| command.log.exit().is_none())
    }

    /// Kills every command's process tree. Each is gone once [`all_ended`](Self::all_ended) returns.
    pub(crate) fn kill_all(&self) {
        for command in self.commands.borrow().iter() {
            command.restarts.cancel();
            command.kill_requested.notify_one();
        }
        for pid in descendants::list_below(&self.workload_roots()) {
            kill_process(pid, Signal::KILL).ok();
        }
    }

    pub(crate) async fn all_ended(&self) {
        let commands = self.commands.borrow().clone();
        for command in commands {
            command.wait_for_stage(|stage| stage == Stage::Over).await;
        }
    }

    /// Kills the largest processes until enough memory is freed, for a runtime whose kernel has no OOM killer.
    pub(crate) fn kill_largest(&self, mut bytes_to_free: u64) {
        for (victim, size) in descendants::largest_first(&self.workload_roots()) {
            self.oom.note_kill();
            kill_process(victim, Signal::KILL).ok();
            if size >= bytes_to_free {
                return;
            }
            bytes_to_free -= size;
        }
    }

    /// Forgets the oldest commands that have nothing left running, and frees output that nobody can ask for.
    fn prune(&self) {
        let mut commands = self.commands.borrow_mut();
        let mut ended_foreground = 0;
        let mut ended_background = 0;
        for index in (0..commands.len()).rev() {
            let command = &commands[index];
            if !command.is_over() || command.id == Exec::ENTRYPOINT_ID {
                continue;
            }
            let ended_count = if command.is_foreground {
                &mut ended_foreground
            } else {
                &mut ended_background
            };
            *ended_count += 1;
            if *ended_count > MAX_ENDED_COMMANDS {
                commands.remove(index);
            } else if command.is_foreground || *ended_count > MAX_ENDED_LOGS {
                command.log.release();
            }
        }
    }
}
