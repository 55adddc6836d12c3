//! The agent's side of its reapers: forking them, reusing them, and cleaning up after one that dies.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;

use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process, wait};
use sandkit_linux::descendants;
use sandkit_protocol::fd_message;
use sandkit_protocol::plan::read_line;
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;

use super::launch::ProcessSpec;
use super::oom::OomWatch;
use super::reaper::{self, Adopter, ReaperEvent};
use super::vm_cpu_cgroup;
use crate::compat::CgroupTracker;

/// Tracks every reaper, and keeps at most one idle for the next command.
pub(super) struct ReaperPool {
    /// The pid of every reaper that the agent has not yet waited for.
    alive: RefCell<HashSet<Pid>>,
    /// A reaper whose process tree has ended takes the next command, which saves a fork.
    idle: RefCell<Option<Reaper>>,
    /// Notified after the agent has waited for any of its children.
    child_reaped: Notify,
    oom: Rc<OomWatch>,
    /// Only for a kernel without subreapers.
    tracker: Option<CgroupTracker>,
}

/// The agent's handle on one reaper. Dropping the handle closes the socket, and the reaper then exits.
pub(super) struct Reaper {
    pub(super) pid: Pid,
    socket: UnixStream,
    unread: Vec<u8>,
}

impl ReaperPool {
    /// Creates the pool, and a task that handles SIGCHLD.
    pub(super) fn start(oom: Rc<OomWatch>, tracker: Option<CgroupTracker>) -> io::Result<Rc<Self>> {
        let pool = Rc::new(Self {
            alive: RefCell::default(),
            idle: RefCell::default(),
            child_reaped: Notify::new(),
            oom,
            tracker,
        });
        let mut sigchld = signal(SignalKind::child())?;
        let task_pool = Rc::clone(&pool);
        tokio::task::spawn_local(async move {
            while sigchld.recv().await.is_some() {
                task_pool.reap_children();
            }
        });
        Ok(pool)
    }

    /// Forks the first reaper early, so that its start-up overlaps the agent's. If that fails, the first command tries again.
    pub(super) fn prefork(&self) {
        self.idle.replace(self.fork().ok());
    }

    /// Hands a command and its stdin, stdout and stderr to the idle reaper, or else to a new one.
    pub(super) async fn assign(&self, spec: &ProcessSpec, stdio: [OwnedFd; 3]) -> io::Result<Reaper> {
        let body = serde_json::to_vec(spec)?;
        let fds = stdio.each_ref().map(AsFd::as_fd);
        // The send fails if the workload has killed the idle reaper, which then never got the command.
        if let Some(mut reaper) = self.idle.take()
            && fd_message::send(&mut reaper.socket, &body, &fds).await.is_ok()
        {
            return Ok(reaper);
        }
        let mut reaper = self.fork()?;
        fd_message::send(&mut reaper.socket, &body, &fds).await?;
        Ok(reaper)
    }

    fn fork(&self) -> io::Result<Reaper> {
        let (agent_end, reaper_end) = std::os::unix::net::UnixStream::pair()?;
        let adopter = if self.tracker.is_some() {
            Adopter::Agent
        } else {
            Adopter::Reaper
        };
        // The child never leaves this closure, and so keeps the highest OOM score.
        let pid = self.oom.with_highest_score(|| match sandkit_linux::fork()? {
            Some(pid) => Ok::<_, io::Error>(pid),
            None => reaper::run(&reaper_end, adopter),
        })?;
        self.alive.borrow_mut().insert(pid);
        if let Some(tracker) = &self.tracker {
            tracker.add(pid)?;
        }
        vm_cpu_cgroup::join_if_present(pid)?;
        agent_end.set_nonblocking(true)?;
        Ok(Reaper {
            pid,
            socket: UnixStream::from_std(agent_end)?,
            unread: Vec::new(),
        })
    }

    /// The agent and its reapers. Every process of the workload descends from one of them.
    pub(super) fn workload_roots(&self) -> Vec<Pid> {
        self.alive.borrow().iter().copied().chain([getpid()]).collect()
    }

    /// In a kernel without subreapers, waits for the end of the command's orphans, which the agent adopted.
    pub(super) async fn wait_for_tracked_orphans(&self, reaper: &Reaper) {
        let Some(tracker) = &self.tracker else { return };
        while tracker.has_descendants(reaper.pid) {
            self.child_reaped.notified().await;
        }
    }

    /// Kills every process of the reaper's command, and not the reaper itself.
    pub(super) fn kill_tree(&self, reaper: &Reaper) {
        descendants::kill(reaper.pid, |_| false);
        if self.tracker.is_some() {
            self.kill_orphans(Some(reaper.pid));
        }
    }

    /// Kills the orphans that the agent has adopted, except those that the tracker assigns to a living reaper.
    /// The orphans of the reaper `being_killed` are not spared.
    fn kill_orphans(&self, being_killed: Option<Pid>) {
        let reapers = self.alive.borrow();
        let belongs_to_other_command = |child: Pid| {
            let Some(tracker) = &self.tracker else { return false };
            reapers
                .iter()
                .filter(|reaper| Some(**reaper) != being_killed)
                .any(|reaper| tracker.descendants(*reaper).contains(&child))
        };
        descendants::kill(getpid(), |child| {
            reapers.contains(&child) || belongs_to_other_command(child)
        });
    }

    /// Keeps `reaper` for the next command. The previous idle reaper, if any, exits.
    pub(super) fn keep_for_reuse(&self, reaper: Reaper) {
        self.idle.replace(Some(reaper));
    }

    /// Waits until the agent has reaped a reaper that died, and has killed that reaper's process tree.
    pub(super) async fn wait_until_reaped(&self, reaper: Pid) {
        while self.alive.borrow().contains(&reaper) {
            self.child_reaped.notified().await;
        }
    }

    /// The reaper's next event, or `None` if the reaper died. Safe to cancel.
    pub(super) async fn next_event(&self, reaper: &mut Reaper) -> Option<ReaperEvent> {
        let pid = reaper.pid;
        tokio::select! {
            biased;
            event = reaper.read_event() => return event,
            // An old gVisor's epoll misses a hang-up that arrives with the last data, so SIGCHLD is watched too.
            () = self.wait_until_reaped(pid) => {}
        }
        let mut buffer = [0; 256];
        while let Ok(length @ 1..) = rustix::io::read(&reaper.socket, &mut buffer) {
            reaper.unread.extend_from_slice(&buffer[..length]);
        }
        if reaper.unread.contains(&b'\n') {
            reaper.read_event().await
        } else {
            None
        }
    }

    /// Waits for every child that has ended, and continues any reaper that the workload has stopped.
    fn reap_children(&self) {
        let mut any_was_killed = false;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if status.stopped() {
                if self.alive.borrow().contains(&pid) {
                    kill_process(pid, Signal::CONT).ok();
                }
                continue;
            }
            let was_reaper = self.alive.borrow_mut().remove(&pid);
            if was_reaper && let Some(tracker) = &self.tracker {
                tracker.remove(pid);
            }
            any_was_killed |= status.signaled();
        }
        // A command must not escape its timeout by killing its reaper.
        if any_was_killed {
            self.kill_orphans(None);
        }
        self.child_reaped.notify_waiters();
    }
}

impl Reaper {
    async fn read_event(&mut self) -> Option<ReaperEvent> {
        read_line(&mut self.socket, &mut self.unread).await.ok()?
    }
}
