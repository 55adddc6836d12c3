//! Starts a command's main process, and tells exactly why when it cannot.
//!
//! `posix_spawn` cannot change user or take a terminal, and `fork` would copy the page tables for
//! every command. So the child shares the reaper's memory until it execs, as after `vfork`.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::process::{Pid, chdir, ioctl_tiocsctty, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use sandkit_protocol::accounts::Account;
use sandkit_protocol::wire::{ByteString, Outcome};
use serde::{Deserialize, Serialize};

use crate::users::Ids;

/// The size of the child's stack, in 16-byte words.
const STACK_WORDS: usize = 4096;
/// The child's exit code when it could not execute the program.
const EXIT_NOT_EXECUTED: c_int = 127;

/// The process to start, as the agent describes it to a reaper.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ProcessSpec {
    pub(super) argv: Vec<ByteString>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) cwd: ByteString,
    /// The user to become, if that is not the agent's own.
    pub(super) switch_to: Option<Account>,
    /// Whether stdin is a terminal, which becomes the controlling terminal.
    pub(super) has_terminal: bool,
}

/// All that the child needs, made beforehand because the child may not allocate.
struct Child {
    /// The paths at which to try the program, in order.
    program_paths: Vec<CString>,
    argv: CStringArray,
    env: CStringArray,
    cwd: CString,
    ids: Option<Ids>,
    has_terminal: bool,
    stdio: [OwnedFd; 3],
    /// Set by the child, in the shared memory, if it could not execute the program.
    failure: Option<Outcome>,
}

/// Starts the process, and returns once it has executed the program. An error is the outcome to report.
pub(super) fn start(spec: &ProcessSpec, stdio: Vec<OwnedFd>) -> Result<Pid, Outcome> {
    let variables = spec
        .env
        .iter()
        .map(|(name, value)| format!("{name}={value}").into_bytes());
    let mut child = Child {
        program_paths: CStringArray::new(program_paths(spec)?)?.owned,
        argv: CStringArray::new(spec.argv.iter().map(|arg| arg.0.clone()))?,
        env: CStringArray::new(variables)?,
        cwd: CString::new(spec.cwd.0.clone()).map_err(|_| Outcome::NoSuchCwd)?,
        ids: spec.switch_to.as_ref().map(Ids::of),
        has_terminal: spec.has_terminal,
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
            child_main,
            stack.as_mut_ptr_range().end.cast(),
            flags,
            (&raw mut child).cast(),
        )
    };
    // A change of user in the child resets the dumpable flag, which belongs to the memory that both shared.
    if child.ids.is_some() {
        crate::confine::hide_from_workload().ok();
    }
    match child.failure {
        Some(outcome) => Err(outcome),
        // `clone` returns -1 when it fails.
        None => Pid::from_raw(pid.max(0)).ok_or(Outcome::NoResources),
    }
}

/// The program's own path if it has a slash, and otherwise its path in each folder on `PATH`.
fn program_paths(spec: &ProcessSpec) -> Result<Vec<Vec<u8>>, Outcome> {
    let program = match spec.argv.first() {
        Some(ByteString(program)) if !program.is_empty() => program.as_slice(),
        _ => return Err(Outcome::NoSuchProgram),
    };
    if program.contains(&b'/') {
        return Ok(vec![program.to_vec()]);
    }
    let search_path = spec.env.get("PATH").map_or("", String::as_str);
    let folders = search_path
        .split(':')
        .map(|folder| if folder.is_empty() { "." } else { folder });
    Ok(folders
        .map(|folder| [folder.as_bytes(), b"/", program].concat())
        .collect())
}

extern "C" fn child_main(child: *mut c_void) -> c_int {
    // SAFETY: `start` passed its `Child`, and is suspended.
    let child = unsafe { &mut *child.cast::<Child>() };
    child.failure = child.exec().err();
    EXIT_NOT_EXECUTED
}

impl Child {
    /// Runs in the child. Returns only if the program could not be executed.
    fn exec(&self) -> Result<Infallible, Outcome> {
        self.set_up_session().map_err(|_| Outcome::NoResources)?;
        if let Some(Ids { uid, gid, groups }) = &self.ids {
            set_thread_groups(groups)
                .and_then(|()| set_thread_res_gid(*gid, *gid, *gid))
                .and_then(|()| set_thread_res_uid(*uid, *uid, *uid))
                .map_err(|_| Outcome::NoSuchUser)?;
        }
        chdir(self.cwd.as_c_str()).map_err(|_| Outcome::NoSuchCwd)?;
        // Unblocks the signals that the reaper blocks.
        let mut empty_set = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initialises the set, and no handler is installed that could run.
        unsafe {
            libc::sigemptyset(empty_set.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, empty_set.as_ptr(), std::ptr::null_mut());
        }
        let mut failure = Outcome::NoSuchProgram;
        for path in &self.program_paths {
            // SAFETY: each is a C string, or a null-terminated array of them, that `self` keeps alive.
            unsafe { libc::execve(path.as_ptr(), self.argv.pointers.as_ptr(), self.env.pointers.as_ptr()) };
            match std::io::Error::last_os_error().raw_os_error() {
                Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENAMETOOLONG) => {}
                // A folder on the PATH that cannot be searched holds no program.
                Some(libc::EACCES) if self.program_paths.len() > 1 && rustix::fs::stat(path.as_c_str()).is_err() => {}
                Some(libc::EACCES) => failure = Outcome::NotExecutable,
                Some(libc::ENOMEM | libc::EAGAIN | libc::EMFILE | libc::ENFILE | libc::E2BIG) => {
                    return Err(Outcome::NoResources);
                }
                _ => return Err(Outcome::NotExecutable),
            }
        }
        Err(failure)
    }

    /// Starts a new session, and installs the command's stdin, stdout and stderr.
    fn set_up_session(&self) -> rustix::io::Result<()> {
        setsid()?;
        if self.has_terminal {
            ioctl_tiocsctty(&self.stdio[0])?;
        }
        dup2_stdin(&self.stdio[0])?;
        dup2_stdout(&self.stdio[1])?;
        dup2_stderr(&self.stdio[2])
    }
}

/// A null-terminated array of C strings.
struct CStringArray {
    owned: Vec<CString>,
    pointers: Vec<*const c_char>,
}

impl CStringArray {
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
