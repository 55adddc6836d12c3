//! Lets the agent act with the permissions of one of the image's users.

use std::io;
use std::path::Path;

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use sandkit_linux::accounts;
use sandkit_protocol::accounts::Account;
use sandkit_protocol::wire::Failure;

#[derive(Debug, Clone)]
pub(crate) struct User {
    pub(crate) account: Account,
    /// Whether the agent has another uid or gid, and so must switch to act as this user.
    pub(crate) differs_from_agent: bool,
}

impl User {
    pub(crate) fn find(user_spec: &str) -> Result<Self, Failure> {
        let account = accounts::find(user_spec)?;
        let differs_from_agent = (account.uid, account.gid) != (geteuid().as_raw(), getegid().as_raw());
        Ok(Self {
            account,
            differs_from_agent,
        })
    }

    /// Runs `work` on `path` with this user's permissions. A failure names `path`.
    pub(crate) fn act_on<T>(&self, path: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Failure> {
        self.impersonate(|| work(path))
            .map_err(|cause| Failure::from(cause).with_path(path))
    }

    /// Switches to this user's ids, runs `work`, and switches back.
    pub(crate) fn impersonate<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if !self.differs_from_agent {
            return work();
        }
        let agent = Ids {
            uid: geteuid(),
            gid: getegid(),
            groups: getgroups()?,
        };
        let user = Ids::of(&self.account);
        set_thread_groups(&user.groups)?;
        // The saved uid and gid stay the agent's, which permits the switch back.
        let switched = set_thread_res_gid(user.gid, user.gid, agent.gid)
            .and_then(|()| set_thread_res_uid(user.uid, user.uid, agent.uid));
        let result = switched.map_err(io::Error::from).and_then(|()| work());
        set_thread_res_uid(agent.uid, agent.uid, agent.uid)?;
        set_thread_res_gid(agent.gid, agent.gid, agent.gid)?;
        set_thread_groups(&agent.groups)?;
        // A change of ids resets the dumpable flag.
        crate::confine::hide_from_workload()?;
        result
    }
}

/// An account's ids, in the types that system calls take.
pub(crate) struct Ids {
    pub(crate) uid: Uid,
    pub(crate) gid: Gid,
    pub(crate) groups: Vec<Gid>,
}

impl Ids {
    pub(crate) fn of(account: &Account) -> Self {
        let groups = account.groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
        Self {
            uid: Uid::from_raw(account.uid),
            gid: Gid::from_raw(account.gid),
            groups,
        }
    }
}
