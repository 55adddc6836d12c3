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

use super::launch::Job;
use super::shepherd::{self, Report};
use super::{OomWatch, Pens};
use sandkit_linux::{self as os, descendants};
use sandkit_protocol::parcel;

pub(super) struct Flock {
    alive: RefCell<HashSet<Pid>>,
    /// A shepherd whose tree has ended takes the next command, which saves a fork.
    idle: RefCell<Option<Shepherd>>,
    reaped: Notify,
    oom: Rc<OomWatch>,
    pens: Option<Pens>,
}

pub(super) struct Shepherd {
    pub(super) pid: Pid,
    socket: UnixStream,
    unread: Vec<u8>,
}

impl Flock {
    pub(super) fn start(oom: Rc<OomWatch>, pens: Option<Pens>) -> io::Result<Rc<Self>> {
        let flock = Rc::new(Self {
            alive: RefCell::default(),
            idle: RefCell::default(),
            reaped: Notify::new(),
            oom,
            pens,
        });
        let (reaper, mut child_changed) = (Rc::clone(&flock), signal(SignalKind::child())?);
        tokio::task::spawn_local(async move {
            while child_changed.recv().await.is_some() {
                reaper.reap();
            }
        });
        Ok(flock)
    }

    /// Has the first shepherd get ready while the agent does. If that fails, the first command tries again.
    pub(super) fn prepare(&self) {
        self.idle.replace(self.fork().ok());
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
            None => shepherd::run(&theirs, self.pens.is_none()),
        });
        let pid = forked?;
        self.alive.borrow_mut().insert(pid);
        self.pens.as_ref().map_or(Ok(()), |pens| pens.add(pid))?;
        crate::machine::setup::throttle(pid)?;
        ours.set_nonblocking(true)?;
        Ok(Shepherd {
            pid,
            socket: UnixStream::from_std(ours)?,
            unread: Vec::new(),
        })
    }

    /// sandkit's own processes, under which the whole workload hangs.
    pub(super) fn adopters(&self) -> Vec<Pid> {
        self.alive.borrow().iter().copied().chain([getpid()]).collect()
    }

    /// The part of a shepherd's tree that may not be below it.
    fn penned(&self, shepherd: Pid) -> Vec<Pid> {
        self.pens.as_ref().map_or_else(Vec::new, |pens| pens.tree_of(shepherd))
    }

    /// Waits for the end of what a shepherd that has no more children could not adopt.
    pub(super) async fn pen_emptied(&self, shepherd: &Shepherd) {
        while self.pens.as_ref().is_some_and(|pens| pens.is_occupied(shepherd.pid)) {
            self.reaped.notified().await;
        }
    }

    pub(super) fn kill_tree(&self, shepherd: &Shepherd) {
        descendants::kill(shepherd.pid, |_| false);
        if self.pens.is_some() {
            self.kill_orphans(Some(shepherd.pid));
        }
    }

    /// Kills the agent's children that belong to no shepherd, or to `abandoned`.
    fn kill_orphans(&self, abandoned: Option<Pid>) {
        let shepherds = self.alive.borrow();
        let tended = || {
            shepherds
                .iter()
                .filter(|pid| Some(**pid) != abandoned)
                .flat_map(|pid| self.penned(*pid))
        };
        descendants::kill(getpid(), |child| {
            shepherds.contains(&child) || tended().any(|pid| pid == child)
        });
    }

    pub(super) fn rest(&self, shepherd: Shepherd) {
        self.idle.replace(Some(shepherd));
    }

    /// Waits until a shepherd that was killed is reaped, and its tree with it.
    pub(super) async fn bury(&self, shepherd: Pid) {
        while self.alive.borrow().contains(&shepherd) {
            self.reaped.notified().await;
        }
    }

    /// A shepherd's next report, or `None` if it died. Safe to cancel.
    pub(super) async fn report(&self, shepherd: &mut Shepherd) -> Option<Report> {
        let pid = shepherd.pid;
        tokio::select! {
            biased;
            report = shepherd.report() => return report,
            // An older gVisor's epoll does not tell of a hang-up that comes with the last data.
            () = self.bury(pid) => {}
        }
        let mut rest = [0; 256];
        while let Ok(length @ 1..) = rustix::io::read(&shepherd.socket, &mut rest) {
            shepherd.unread.extend_from_slice(&rest[..length]);
        }
        if shepherd.unread.contains(&b'\n') {
            shepherd.report().await
        } else {
            None
        }
    }

    fn reap(&self) {
        let mut orphans = false;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if !status.stopped() {
                let was_shepherd = self.alive.borrow_mut().remove(&pid);
                self.pens
                    .iter()
                    .filter(|_| was_shepherd)
                    .for_each(|pens| pens.remove(pid));
                orphans |= status.signaled();
            } else if self.alive.borrow().contains(&pid) {
                kill_process(pid, Signal::CONT).ok();
            }
        }
        // A command must not slip its timeout by killing its shepherd.
        if orphans {
            self.kill_orphans(None);
        }
        self.reaped.notify_waiters();
    }
}

impl Shepherd {
    async fn report(&mut self) -> Option<Report> {
        sandkit_protocol::plan::read_line(&mut self.socket, &mut self.unread)
            .await
            .ok()?
    }
}
