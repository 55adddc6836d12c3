//! The state of one command, and the calls that a client can make on it.

use std::cell::Cell;
use std::rc::Rc;

use rustix::process::{Pid, Signal, kill_process_group};
use sandkit_protocol::wire::{Exec, Failure, FailureKind, Message, ProcessCall, Receiver, Sender};
use tokio::sync::{Notify, watch};

use super::output_log::OutputLog;
use super::restart::Restarts;
use super::stdio::Stdin;
use crate::Reply;

const MAX_COMMAND_LINE_LENGTH: usize = 1024;

pub(crate) struct Command {
    pub(super) id: u64,
    /// The start of the command line, for listings.
    pub(super) command_line: String,
    /// The main process's pid, once it has started.
    pub(super) pid: Cell<Option<u32>>,
    /// Whether the command is killed if its caller leaves. See [`Exec::kill_on_close`].
    pub(super) is_foreground: bool,
    pub(super) log: Rc<OutputLog>,
    pub(super) stdin: Stdin,
    pub(super) stage: watch::Sender<Stage>,
    /// Asks the command's supervisor to kill the process tree.
    pub(super) kill_requested: Notify,
    pub(super) restarts: Restarts,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Starting,
    /// The main process runs with this pid, which is also its process group's id.
    Running(i32),
    /// The main process has ended or never started. Descendants may still be running.
    Lingering,
    /// No process of the command is left.
    Over,
}

impl Command {
    pub(super) fn new(exec: &Exec) -> Rc<Self> {
        let spaced_words = exec.argv.iter().flat_map(|word| [b' '].iter().chain(&word.0));
        let command_line: Vec<u8> = spaced_words.skip(1).take(MAX_COMMAND_LINE_LENGTH).copied().collect();
        Rc::new(Self {
            id: exec.id,
            command_line: String::from_utf8_lossy(&command_line).into_owned(),
            pid: Cell::new(None),
            is_foreground: exec.kill_on_close,
            log: Rc::default(),
            stdin: Stdin::default(),
            stage: watch::Sender::new(Stage::Starting),
            kill_requested: Notify::new(),
            restarts: Restarts::new(exec.restart),
        })
    }

    pub(super) fn is_over(&self) -> bool {
        *self.stage.borrow() == Stage::Over
    }

    /// Waits until the command has started or has failed to, and returns its stage then.
    pub(super) async fn started(&self) -> Stage {
        self.wait_for_stage(|stage| stage != Stage::Starting).await
    }

    pub(super) async fn wait_for_stage(&self, is_awaited: impl Fn(Stage) -> bool) -> Stage {
        self.stage
            .subscribe()
            .wait_for(|stage| is_awaited(*stage))
            .await
            .map_or(Stage::Over, |stage| *stage)
    }

    pub(crate) async fn perform(&self, call: ProcessCall, sender: &Sender, receiver: &mut Receiver) -> Reply {
        match call {
            ProcessCall::Attach { offset } => {
                if offset > self.log.end() {
                    let message = format!("offset {offset} is past the {} bytes of output so far", self.log.end());
                    return Err(Failure::new(FailureKind::InvalidInput, message));
                }
                let output = self.log.follow(offset);
                sender.message(&Message::Ready).await?;
                return output.send_to(sender).await;
            }
            ProcessCall::Wait => return Ok(Message::Exit(self.log.exited().await)),
            ProcessCall::Write { close } => self.stdin.write_from(receiver, close).await?,
            ProcessCall::StreamStdin => {
                // If the stream breaks, the command must neither take half of its input for all of it,
                // nor wait for the rest.
                let mut kill_guard = KillGuard {
                    command: self,
                    is_armed: true,
                };
                let written = self.stdin.write_from(receiver, true).await;
                kill_guard.is_armed = written.is_err_and(|failure| failure.kind != FailureKind::StdinClosed);
            }
            ProcessCall::Resize(size) => self.stdin.resize(size)?,
            ProcessCall::Signal(number) => self.signal(number).await?,
            ProcessCall::Kill => {
                self.kill_requested.notify_one();
                self.wait_for_stage(|stage| stage == Stage::Over).await;
            }
        }
        Ok(Message::Done)
    }

    /// Signals the main process's group. Does nothing once the main process has ended.
    async fn signal(&self, number: i32) -> Result<(), Failure> {
        let signal = Signal::from_named_raw(number).ok_or_else(|| {
            Failure::new(
                FailureKind::InvalidInput,
                format!("{number} is not a signal from 1 to 31"),
            )
        })?;
        self.restarts.cancel();
        let Stage::Running(leader) = self.started().await else {
            return Ok(());
        };
        let Some(leader) = Pid::from_raw(leader) else {
            return Ok(());
        };
        match kill_process_group(leader, signal) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => Ok(()),
            Err(cause) => Err(std::io::Error::from(cause).into()),
        }
    }
}

/// Kills a command's process tree when dropped while armed, as when the caller leaves in the middle of a call.
pub(super) struct KillGuard<'a> {
    pub(super) command: &'a Command,
    pub(super) is_armed: bool,
}

impl Drop for KillGuard<'_> {
    fn drop(&mut self) {
        if self.is_armed {
            self.command.kill_requested.notify_one();
        }
    }
}
