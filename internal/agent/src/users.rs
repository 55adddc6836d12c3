//! Lets the agent act with the permissions of one of the image's users.

use std::io;
use std::path::Path;
use std::sync::OnceLock;

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use sandkit_linux::accounts;
use sandkit_protocol::accounts::Account;
use sandkit_protocol::wire::Failure;

/// The agent's groups. Not set in a sandbox with a single user, where no process can change its groups.
static AGENT_GROUPS: OnceLock<Vec<u32>> = OnceLock::new();

#[derive(Debug, Clone)]
pub(crate) struct User {
    pub(crate) account: Account,
    /// Whether the agent has another uid, gid or groups, and so must switch to act as this user.
    pub(crate) differs_from_agent: bool,
}

impl User {
    /// Gives the agent the groups that the image lists for its uid, which commands then inherit without a switch.
    pub(crate) fn join_own_groups() {
        if AGENT_GROUPS.get().is_some() {
            return;
        }
        let Ok(account) = accounts::find(&geteuid().as_raw().to_string()) else {
            return;
        };
        let mut groups = Ids::of(&account).groups;
        // A pod's template may have given the agent more groups.
        let given = getgroups().unwrap_or_default();
        groups.extend(given.into_iter().filter(|gid| !account.groups.contains(&gid.as_raw())));
        if set_thread_groups(&groups).is_ok() {
            AGENT_GROUPS.get_or_init(|| account.groups);
        }
    }

    pub(crate) fn find(user_spec: &str) -> Result<Self, Failure> {
        let account = accounts::find(user_spec)?;
        let has_other_groups = AGENT_GROUPS.get().is_some_and(|groups| *groups != account.groups);
        let differs_from_agent =
            (account.uid, account.gid) != (geteuid().as_raw(), getegid().as_raw()) || has_other_groups;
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
