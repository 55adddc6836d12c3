//! What a sandbox has on the host: one folder, and its cgroups.
//!
//! The keeper holds a lock on the folder for as long as it lives. So a folder that can be locked
//! belongs to nobody, and that is all that a sweep needs to know.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::net::UnixListener;

use sandkit_linux::context;
use sandkit_linux::removal::Removal;
use sandkit_protocol::plan::{Plan, SOCKET};
use sandkit_protocol::wire::Raw;

/// Lists the sandbox's cgroups, and is written before they are made. The name holds its version.
const CGROUP_LIST: &str = "cgroups.v1.json";

pub(super) struct Footprint {
    path: PathBuf,
    lock: File,
}

impl Footprint {
    pub(super) fn claim(path: &Path) -> io::Result<Self> {
        let claim = || {
            let parent = open_parent(path)?;
            parent.lock_shared()?;
            fs::DirBuilder::new().mode(0o700).create(path)?;
            let lock = File::open(path)?;
            lock.lock()?;
            Ok::<_, io::Error>(Self {
                path: path.to_owned(),
                lock,
            })
        };
        claim().map_err(context(format!("cannot create {}", path.display())))
    }

    /// Takes over a folder whose keeper is dead, waiting for that if `wait` is set.
    fn reclaim(path: &Path, wait: bool) -> io::Result<Option<Self>> {
        let lock = match File::open(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        // Once this is held, no keeper is between making its folder and locking it.
        open_parent(path)?.lock()?;
        match if wait {
            lock.lock().map_err(TryLockError::Error)
        } else {
            lock.try_lock()
        } {
            Ok(()) => Ok(path.exists().then(|| Self {
                path: path.to_owned(),
                lock,
            })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(cause),
        }
    }

    pub(super) fn build(&self, plan: &Plan) -> io::Result<()> {
        plan.contents
            .iter()
            .try_for_each(|content| sandkit_linux::content::make_in(content, &self.path))?;
        if !plan.cgroups.is_empty() {
            let paths: Vec<_> = plan.cgroups.iter().map(|cgroup| &cgroup.path).collect();
            fs::write(self.path.join(CGROUP_LIST), serde_json::to_vec(&paths)?)?;
        }
        for cgroup in &plan.cgroups {
            let path = cgroup.path.as_path();
            fs::create_dir(path).map_err(context(format!("cannot create the cgroup {}", path.display())))?;
            let present = cgroup
                .optional_settings
                .iter()
                .filter(|(file, _)| path.join(file).exists());
            for (file, value) in cgroup.settings.iter().chain(present) {
                fs::write(path.join(file), value).map_err(context(format!("cannot set {file} to {value}")))?;
            }
        }
        Ok(())
    }

    pub(super) fn listen(&self) -> io::Result<UnixListener> {
        // Through the descriptor, because a socket's path may have only 107 bytes.
        UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET}", self.lock.as_raw_fd()))
    }

    /// The folder goes last, so that a later sweep can finish an interrupted removal.
    pub(super) fn remove(self) -> io::Result<()> {
        super::straggler::kill(&self.path);
        // A list that is missing or cut short was never followed by a cgroup.
        let listed = fs::read(self.path.join(CGROUP_LIST)).unwrap_or_default();
        for cgroup in serde_json::from_slice::<Vec<Raw>>(&listed).unwrap_or_default() {
            remove_cgroup(cgroup.as_path())?;
        }
        Removal::new(&self.path)
            .and_then(Removal::force)
            .map_err(context(format!("cannot remove {}", self.path.display())))
    }
}

fn open_parent(path: &Path) -> io::Result<File> {
    File::open(path.parent().ok_or(io::ErrorKind::InvalidInput)?)
}

fn remove_cgroup(path: &Path) -> io::Result<()> {
    let mut attempts = 0..1000;
    loop {
        match fs::remove_dir(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
            // Its processes are still dying.
            Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy && attempts.next().is_some() => {
                std::thread::sleep(Duration::from_millis(10));
            }
            removed => return removed.map_err(context(format!("cannot remove the cgroup {}", path.display()))),
        }
    }
}

/// `sweep [--wait] FOLDER…`: removes each one whose keeper is dead, and prints its name.
pub fn sweep(args: &[OsString]) -> io::Result<()> {
    let wait = args.first().is_some_and(|first| first == "--wait");
    let mut swept = Ok(());
    for path in args[usize::from(wait)..].iter().map(Path::new) {
        match Footprint::reclaim(path, wait).and_then(|dead| dead.map(Footprint::remove).transpose()) {
            Ok(Some(())) => println!("{}", path.file_name().unwrap_or_default().display()),
            Ok(None) => {}
            Err(cause) => swept = Err(cause),
        }
    }
    swept
}
