//! One command, as clients see it.

use std::cell::Cell;
use std::rc::Rc;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::sync::{Notify, watch};

use super::log::Log;
use super::stdio::Stdin;
use crate::Reply;
use sandkit_protocol::wire::{Exec, Failure, FailureKind, Message, ProcessCall, Receiver, Sender};

pub(crate) struct Command {
    pub(super) id: u64,
    pub(super) title: String,
    pub(super) pid: Cell<Option<u32>>,
    pub(super) tied: bool,
    pub(super) log: Rc<Log>,
    pub(super) stdin: Stdin,
    pub(super) stage: watch::Sender<Stage>,
    pub(super) kill_requested: Notify,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Starting,
    Running(i32),
    /// The main process has ended, and some descendant has not.
    Lingering,
    Over,
}

impl Command {
    pub(super) fn new(exec: &Exec) -> Rc<Self> {
        let words = exec.argv.iter().flat_map(|word| [b' '].iter().chain(&word.0));
        Rc::new(Self {
            id: exec.id,
            title: String::from_utf8_lossy(&words.skip(1).take(1024).copied().collect::<Vec<_>>()).into_owned(),
            pid: Cell::new(None),
            tied: exec.tied,
            log: Rc::default(),
            stdin: Stdin::default(),
            stage: watch::Sender::new(Stage::Starting),
            kill_requested: Notify::new(),
        })
    }

    pub(super) fn is_over(&self) -> bool {
        *self.stage.borrow() == Stage::Over
    }

    pub(super) async fn started(&self) -> Stage {
        self.reached(|stage| stage != Stage::Starting).await
    }

    async fn reached(&self, wanted: impl Fn(Stage) -> bool) -> Stage {
        self.stage
            .subscribe()
            .wait_for(|stage| wanted(*stage))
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
            ProcessCall::Supply => {
                // Half of the input must not pass for all of it, nor be waited for.
                let mut tie = Tie {
                    command: self,
                    kill: true,
                };
                let supplied = self.stdin.write_from(receiver, true).await;
                tie.kill = supplied.is_err_and(|failure| failure.kind != FailureKind::StdinClosed);
            }
            ProcessCall::Resize(size) => self.stdin.resize(size)?,
            ProcessCall::Signal(number) => self.signal(number).await?,
            ProcessCall::Kill => {
                self.kill_requested.notify_one();
                self.reached(|stage| stage == Stage::Over).await;
            }
        }
        Ok(Message::Done)
    }

    async fn signal(&self, number: i32) -> Result<(), Failure> {
        let signal = Signal::from_named_raw(number).ok_or_else(|| {
            Failure::new(
                FailureKind::InvalidInput,
                format!("{number} is not a signal from 1 to 31"),
            )
        })?;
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

/// Kills a command's tree if its caller leaves before the call is through.
pub(super) struct Tie<'a> {
    pub(super) command: &'a Command,
    pub(super) kill: bool,
}

impl Drop for Tie<'_> {
    fn drop(&mut self) {
        if self.kill {
            self.command.kill_requested.notify_one();
        }
    }
}
