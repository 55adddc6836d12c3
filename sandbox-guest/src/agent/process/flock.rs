//! The agent's shepherds: forking, reusing and reaping them.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use super::OomWatch;
use super::launch::Job;
use super::shepherd::{self, Report};
use crate::os::{self, descendants, parcel};

pub(super) struct Flock {
    alive: RefCell<HashSet<Pid>>,
    /// A shepherd whose tree has ended takes the next command, which saves a fork.
    idle: RefCell<Option<Shepherd>>,
    reaped: Notify,
    oom: Rc<OomWatch>,
}

pub(super) struct Shepherd {
    pid: Pid,
    socket: UnixStream,
    unread: Vec<u8>,
}

impl Flock {
    pub(super) fn start(oom: Rc<OomWatch>) -> io::Result<Rc<Self>> {
        let flock = Rc::new(Self { alive: RefCell::default(), idle: RefCell::default(), reaped: Notify::new(), oom });
        let (reaper, mut child_changed) = (Rc::clone(&flock), signal(SignalKind::child())?);
        tokio::task::spawn_local(async move {
            while child_changed.recv().await.is_some() {
                reaper.reap();
            }
        });
        Ok(flock)
    }

    /// Hands `job` to a shepherd.
    pub(super) async fn assign(&self, job: &Job, stdio: [OwnedFd; 3]) -> io::Result<Shepherd> {
        let (job, stdio) = (serde_json::to_vec(job)?, stdio.each_ref().map(AsFd::as_fd));
        // A workload may have killed the idle one, which then never got the job.
        if let Some(mut shepherd) = self.idle.take()
            && parcel::send(&mut shepherd.socket, &job, &stdio).await.is_ok()
        {
            return Ok(shepherd);
        }
        let mut shepherd = self.fork()?;
        parcel::send(&mut shepherd.socket, &job, &stdio).await?;
        Ok(shepherd)
    }

    fn fork(&self) -> io::Result<Shepherd> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let forked = self.oom.as_first_victim(|| match os::fork()? {
            Some(pid) => Ok::<_, io::Error>(pid),
            None => shepherd::run(&theirs),
        });
        let pid = forked?;
        self.alive.borrow_mut().insert(pid);
        ours.set_nonblocking(true)?;
        Ok(Shepherd { pid, socket: UnixStream::from_std(ours)?, unread: Vec::new() })
    }

    pub(super) fn shepherds(&self) -> Vec<Pid> {
        self.alive.borrow().iter().copied().collect()
    }

    pub(super) fn rest(&self, shepherd: Shepherd) {
        self.idle.replace(Some(shepherd));
    }

    /// Waits until a shepherd that was killed is reaped, and its tree with it.
    pub(super) async fn bury(&self, shepherd: Shepherd) {
        while self.alive.borrow().contains(&shepherd.pid) {
            self.reaped.notified().await;
        }
    }

    fn reap(&self) {
        let mut orphans = false;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if !status.stopped() {
                self.alive.borrow_mut().remove(&pid);
                orphans |= status.signaled();
            } else if self.alive.borrow().contains(&pid) {
                kill_process(pid, Signal::CONT).ok();
            }
        }
        // A command must not slip its timeout by killing its shepherd.
        if orphans {
            descendants::kill(getpid(), |child| self.alive.borrow().contains(&child));
        }
        self.reaped.notify_waiters();
    }
}

impl Shepherd {
    /// Its next report, or `None` if it died. Safe to cancel.
    pub(super) async fn report(&mut self) -> Option<Report> {
        crate::plan::read_line(&mut self.socket, &mut self.unread).await.ok()?
    }

    pub(super) fn kill_tree(&self) {
        descendants::kill(self.pid, |_| false);
    }
}
