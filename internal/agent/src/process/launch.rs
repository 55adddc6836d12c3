//! Starts a command's main process, and tells exactly why when it cannot.
//!
//! `posix_spawn` cannot change user or take a terminal, and `fork` would copy the page tables for
//! every command. So the child shares the shepherd's memory until it execs, as after `vfork`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, chdir, ioctl_tiocsctty, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use serde::{Deserialize, Serialize};

use crate::users::Ids;
use sandkit_protocol::accounts::Account;
use sandkit_protocol::wire::{Outcome, Raw};

const STACK_WORDS: usize = 4096;

#[derive(Serialize, Deserialize)]
pub(super) struct Job {
    pub(super) argv: Vec<Raw>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) cwd: Raw,
    pub(super) switch_to: Option<Account>,
    pub(super) terminal: bool,
}

/// All that the child needs, made beforehand because the child may not allocate.
struct Child {
    candidates: Vec<CString>,
    argv: Strings,
    env: Strings,
    cwd: CString,
    ids: Option<Ids>,
    terminal: bool,
    stdio: [OwnedFd; 3],
    failure: Option<Outcome>,
}

pub(super) fn start(job: &Job, stdio: Vec<OwnedFd>) -> Result<Pid, Outcome> {
    let program = job
        .argv
        .first()
        .map(|program| &program.0[..])
        .filter(|name| !name.is_empty())
        .ok_or(Outcome::NoSuchProgram)?;
    let candidates = if program.contains(&b'/') {
        vec![program.to_vec()]
    } else {
        let folders = job.env.get("PATH").map_or("", String::as_str).split(':');
        folders
            .map(|folder| [if folder.is_empty() { "." } else { folder }.as_bytes(), b"/", program].concat())
            .collect()
    };
    let mut child = Child {
        candidates: Strings::new(candidates)?.owned,
        argv: Strings::new(job.argv.iter().map(|arg| arg.0.clone()))?,
        env: Strings::new(
            job.env
                .iter()
                .map(|(name, value)| format!("{name}={value}").into_bytes()),
        )?,
        cwd: CString::new(job.cwd.0.clone()).map_err(|_| Outcome::NoSuchCwd)?,
        ids: job.switch_to.as_ref().map(Ids::of),
        terminal: job.terminal,
        stdio: stdio.try_into().map_err(|_| Outcome::NoResources)?,
        failure: None,
    };
    let mut stack = [MaybeUninit::<u128>::uninit(); STACK_WORDS];
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
    // SAFETY: `CLONE_VFORK` suspends this process until the child execs or exits, so the stack and `child` outlive
    // their use and are never used by both at once. The child shares the heap, and its stack has no guard page:
    // `Child::exec` only makes system calls on what was prepared above, and never allocates, locks or recurses.
    let pid = unsafe {
        libc::clone(
            enter,
            stack.as_mut_ptr_range().end.cast(),
            flags,
            (&raw mut child).cast(),
        )
    };
    // A change of user in the child also resets the flag on the memory that it shared.
    if child.ids.is_some() {
        crate::confine::hide_from_workload().ok();
    }
    child
        .failure
        .map_or(Pid::from_raw(pid.max(0)).ok_or(Outcome::NoResources), Err)
}

extern "C" fn enter(child: *mut c_void) -> c_int {
    // SAFETY: `start` passed its `Child`, and is suspended.
    let child = unsafe { &mut *child.cast::<Child>() };
    child.failure = child.exec().err();
    127
}

impl Child {
    fn exec(&self) -> Result<Infallible, Outcome> {
        self.attach().map_err(|_| Outcome::NoResources)?;
        if let Some(Ids { uid, gid, groups }) = &self.ids {
            set_thread_groups(groups)
                .and_then(|()| set_thread_res_gid(*gid, *gid, *gid))
                .and_then(|()| set_thread_res_uid(*uid, *uid, *uid))
                .map_err(|_| Outcome::NoSuchUser)?;
        }
        chdir(self.cwd.as_c_str()).map_err(|_| Outcome::NoSuchCwd)?;
        let mut none = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set, and no handler is installed that could run.
        unsafe {
            libc::sigemptyset(none.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), std::ptr::null_mut());
        }
        let mut failure = Outcome::NoSuchProgram;
        for candidate in &self.candidates {
            // SAFETY: each is a C string, or a null-terminated array of them, that `self` keeps alive.
            unsafe {
                libc::execve(
                    candidate.as_ptr(),
                    self.argv.pointers.as_ptr(),
                    self.env.pointers.as_ptr(),
                )
            };
            match std::io::Error::last_os_error().raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG) => {}
                // A folder on the PATH that cannot be searched holds no program.
                Some(libc::EACCES) if self.candidates.len() > 1 && rustix::fs::stat(candidate.as_c_str()).is_err() => {}
                Some(libc::EACCES) => failure = Outcome::NotExecutable,
                Some(libc::ENOMEM | libc::EAGAIN | libc::EMFILE | libc::ENFILE | libc::E2BIG) => {
                    return Err(Outcome::NoResources);
                }
                _ => return Err(Outcome::NotExecutable),
            }
        }
        Err(failure)
    }

    fn attach(&self) -> rustix::io::Result<()> {
        setsid()?;
        if self.terminal {
            ioctl_tiocsctty(&self.stdio[0])?;
        }
        dup2_stdin(&self.stdio[0])?;
        dup2_stdout(&self.stdio[1])?;
        dup2_stderr(&self.stdio[2])
    }
}

/// A null-terminated array of C strings.
struct Strings {
    owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl Strings {
    fn new(strings: impl IntoIterator<Item = Vec<u8>>) -> Result<Self, Outcome> {
        let owned: Vec<_> = strings
            .into_iter()
            .map(CString::new)
            .collect::<Result<_, _>>()
            .map_err(|_| Outcome::NotExecutable)?;
        let pointers = owned
            .iter()
            .map(|string| string.as_ptr())
            .chain([std::ptr::null()])
            .collect();
        Ok(Self { owned, pointers })
    }
}
