//! Makes and enters user namespaces.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use rustix::process::{Gid, Pid, Uid, WaitOptions, getegid, geteuid, waitpid};
use rustix::thread::{self, LinkNameSpaceType, UnshareFlags};
use sandkit_protocol::Role;
use sandkit_protocol::id_map::{IdMap, IdRange, MapHelpers};
use sandkit_protocol::wire::ByteString;

use crate::{context, fork};

/// A user namespace with several users, which exists for as long as this value or any process in it does.
#[derive(Debug)]
pub struct UserNamespace {
    handle: File,
    _creator: Option<ExitingChild>,
}

/// A child that has been told to exit. Reaping it on drop keeps the wait for that exit out of a sandbox's start.
#[derive(Debug)]
struct ExitingChild(Pid);

impl Drop for ExitingChild {
    fn drop(&mut self) {
        waitpid(Some(self.0), WaitOptions::empty()).ok();
    }
}

impl UserNamespace {
    /// Makes a namespace with the ids of `id_map`. This process stays outside.
    ///
    /// Only a process outside a namespace can map several ids, so a short-lived child makes the namespace.
    pub fn create(id_map: &IdMap) -> io::Result<Self> {
        let created = match &id_map.helpers {
            Some(helpers) => create_with_helpers(id_map, helpers).map(Self::of_handle),
            None => create_as_root(id_map),
        };
        created.map_err(context("cannot make a user namespace"))
    }

    fn of_handle(handle: File) -> Self {
        Self { handle, _creator: None }
    }

    /// Moves this process into the namespace, as root with no supplementary group.
    pub fn enter(&self) -> io::Result<()> {
        thread::move_into_link_name_space(self.handle.as_fd(), Some(LinkNameSpaceType::User))?;
        thread::set_thread_groups(&[])?;
        thread::set_thread_res_gid(Gid::ROOT, Gid::ROOT, Gid::ROOT)?;
        thread::set_thread_res_uid(Uid::ROOT, Uid::ROOT, Uid::ROOT)?;
        // A change of ids makes a process non-dumpable, which would shut it out of its own `/proc/self`.
        Ok(rustix::process::set_dumpable_behavior(
            rustix::process::DumpableBehavior::Dumpable,
        )?)
    }

    /// Another handle on the same namespace.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.handle.try_clone().map(Self::of_handle)
    }

    /// Runs `work` in a child process that has entered the namespace, and waits for that process.
    pub fn run(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let (mut report_reader, mut report_writer) = io::pipe()?;
        let Some(child) = fork()? else {
            let outcome = self.enter().and_then(|()| work());
            if let Err(cause) = &outcome {
                write!(report_writer, "{cause}").ok();
            }
            exit_child(outcome.is_ok())
        };
        drop(report_writer);
        let report = io::read_to_string(&mut report_reader)?;
        match waitpid(Some(child), WaitOptions::empty())? {
            Some((_, status)) if status.exit_status() == Some(0) => Ok(()),
            _ => Err(io::Error::other(format!("in the user namespace: {report}"))),
        }
    }
}

/// Ends a forked child, without the destructors and exit handlers that belong to its parent.
fn exit_child(is_success: bool) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(i32::from(!is_success)) }
}

fn unshare_user() -> rustix::io::Result<()> {
    // SAFETY: only `CLONE_FILES` can make `unshare` unsound.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWUSER) }
}

fn create_as_root(id_map: &IdMap) -> io::Result<UserNamespace> {
    let (mut parent_end, mut child_end) = UnixStream::pair()?;
    let Some(child) = fork()? else {
        drop(parent_end);
        let errno = unshare_user().err().map_or(0, |errno| errno.raw_os_error());
        // The read ends when the parent closes its end.
        let waited = child_end
            .write_all(&errno.to_ne_bytes())
            .and_then(|()| child_end.read(&mut [0]));
        exit_child(waited.is_ok())
    };
    drop(child_end);
    let mut map_ids = || {
        let mut errno = [0; 4];
        parent_end.read_exact(&mut errno)?;
        if let errno @ 1.. = i32::from_ne_bytes(errno) {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let lines = |ranges: &[IdRange]| ranges.iter().map(|range| format!("{range}\n")).collect::<String>();
        fs::write(format!("/proc/{child}/uid_map"), lines(&id_map.uids))?;
        fs::write(format!("/proc/{child}/gid_map"), lines(&id_map.gids))?;
        File::open(format!("/proc/{child}/ns/user"))
    };
    let handle = map_ids();
    drop(parent_end);
    let creator = ExitingChild(child);
    Ok(UserNamespace {
        handle: handle?,
        _creator: Some(creator),
    })
}

/// bwrap makes the namespace and prints its child's pid. bwrap then waits on stdin while the ids are mapped.
///
/// AppArmor may allow the namespace but deny capabilities in it. Entering it from outside bwrap would evade that policy,
/// so bwrap's child runs [`check_capabilities`], and this call fails if the capability is denied.
fn create_with_helpers(id_map: &IdMap, helpers: &MapHelpers) -> io::Result<File> {
    // bwrap closes `--info-fd` after writing to it, so bwrap gets a duplicate of stdout under this number.
    const INFO_FD: i32 = 3;
    const BLOCK_FD: i32 = 4;

    let mut command = Command::new(helpers.bwrap.as_path());
    command.args([
        "--unshare-user",
        "--cap-add",
        "CAP_SYS_CHROOT",
        "--info-fd",
        &INFO_FD.to_string(),
    ]);
    command.args(["--userns-block-fd", &BLOCK_FD.to_string(), "--ro-bind"]);
    command.arg(std::env::current_exe()?);
    command.args(["/program", "--", "/program", Role::CheckCapabilities.argument()]);
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    // SAFETY: the closure makes only system calls. The child uses neither of the file descriptors that it replaces.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut command, || {
            if libc::dup2(libc::STDOUT_FILENO, INFO_FD) < 0 || libc::dup2(libc::STDIN_FILENO, BLOCK_FD) < 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(())
        })
    };
    let mut bwrap = command.spawn()?;

    let mut map_ids = || {
        let stdout = bwrap.stdout.as_mut().ok_or(io::ErrorKind::BrokenPipe)?;
        let mut objects = serde_json::Deserializer::from_reader(stdout).into_iter::<serde_json::Value>();
        let info = objects.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        let pid = info["child-pid"].to_string();
        run_map_helper(&helpers.newuidmap, &pid, &id_map.uids)?;
        run_map_helper(&helpers.newgidmap, &pid, &id_map.gids)?;
        File::open(format!("/proc/{pid}/ns/user"))
    };
    let namespace = map_ids();
    let output = bwrap.wait_with_output()?;
    let has_printed_nothing = namespace
        .as_ref()
        .is_err_and(|cause| cause.kind() == io::ErrorKind::UnexpectedEof);
    if has_printed_nothing || (namespace.is_ok() && !output.status.success()) {
        return Err(io::Error::other(String::from_utf8_lossy(output.stderr.trim_ascii())));
    }
    namespace
}

fn run_map_helper(helper: &ByteString, pid: &str, ranges: &[IdRange]) -> io::Result<()> {
    let numbers = ranges
        .iter()
        .flat_map(|range| [range.inside, range.outside, range.count]);
    let output = Command::new(helper.as_path())
        .arg(pid)
        .args(numbers.map(|number| number.to_string()))
        .output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(output.stderr.trim_ascii())));
    }
    Ok(())
}

/// [`Role::CheckCapabilities`]: fails unless this process can use a capability.
pub fn check_capabilities() -> io::Result<()> {
    rustix::process::chroot("/").map_err(context("this host lets bwrap's children use no capability"))
}

/// Enters a new user namespace in which this user is root. Does nothing if the user is root already.
pub fn become_namespace_root() -> io::Result<()> {
    let uid = geteuid().as_raw();
    let gid = getegid().as_raw();
    if uid == 0 {
        return Ok(());
    }
    let enter = || {
        unshare_user()?;
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
        fs::write("/proc/self/gid_map", format!("0 {gid} 1"))
    };
    enter().map_err(context("cannot make a user namespace"))
}
