//! Acting as a user of the image.

use std::io;
use std::path::Path;

use rustix::process::{Gid, Uid, getegid, geteuid, getgroups};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use sandkit_linux::accounts;
use sandkit_protocol::accounts::Account;
use sandkit_protocol::wire::Failure;

#[derive(Debug, Clone)]
pub(super) struct User {
    pub(super) account: Account,
    /// Whether the agent is somebody else, and so must switch.
    pub(super) is_other: bool,
}

impl User {
    pub(super) fn find(wanted: &str) -> Result<Self, Failure> {
        let account = accounts::find(wanted)?;
        let is_other = (account.uid, account.gid) != (geteuid().as_raw(), getegid().as_raw());
        Ok(Self { account, is_other })
    }

    /// Does `work` with this user's permissions. A failure names `path`.
    pub(super) fn at<T>(&self, path: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Failure> {
        self.switched(|| work(path)).map_err(|cause| Failure {
            path: Some(sandkit_protocol::wire::Raw::os(path)),
            ..cause.into()
        })
    }

    pub(super) fn switched<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        if !self.is_other {
            return work();
        }
        let (uid, gid, groups) = (geteuid(), getegid(), getgroups()?);
        let ids = Ids::of(&self.account);
        // The saved ids stay the agent's, which is the way back.
        set_thread_groups(&ids.groups)?;
        let switched =
            set_thread_res_gid(ids.gid, ids.gid, gid).and_then(|()| set_thread_res_uid(ids.uid, ids.uid, uid));
        let done = switched.map_err(io::Error::from).and_then(|()| work());
        set_thread_res_uid(uid, uid, uid)?;
        set_thread_res_gid(gid, gid, gid)?;
        set_thread_groups(&groups)?;
        super::confine::hide_from_workload()?;
        done
    }
}

/// An account as system calls take it.
pub(super) struct Ids {
    pub(super) uid: Uid,
    pub(super) gid: Gid,
    pub(super) groups: Vec<Gid>,
}

impl Ids {
    pub(super) fn of(account: &Account) -> Self {
        let groups = account.groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
        Self {
            uid: Uid::from_raw(account.uid),
            gid: Gid::from_raw(account.gid),
            groups,
        }
    }
}
