//! Makes the sandbox usable, and holds what every command starts with.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::users::User;
use sandkit_linux::rootfs::{make_tmp, require_writable_overlay};
use sandkit_protocol::boot::{Boot, HOSTS};
use sandkit_protocol::wire::{Failure, Raw};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) struct Environment {
    variables: BTreeMap<String, String>,
    user: User,
}

impl Environment {
    /// Makes `/tmp`, the home and the work folder where the image lacks them.
    pub(super) fn prepare(boot: Boot) -> Result<Self, Failure> {
        let mut user = User::find(&boot.user)?;
        let failed = |what: &'static str, path: &Path| {
            let path = Raw::os(path);
            move |cause: io::Error| {
                let failure = Failure::from(cause);
                Failure {
                    message: format!("cannot make {what}: {}", failure.message),
                    path: Some(path),
                    ..failure
                }
            }
        };
        let workdir = boot.workdir.as_path();
        // An engine's root may be read-only on purpose.
        if boot.confinement.is_some() {
            require_writable_overlay()?;
        }
        make_tmp().map_err(failed("the folder for temporary files", Path::new("/tmp")))?;
        make_for(&user, workdir).map_err(failed("the work folder", workdir))?;
        let usable = |user: &User| {
            let home = Path::new(&user.account.home);
            make_for(user, home).is_ok() && user.at(home, |home| Ok(access(home, Access::WRITE_OK)?)).is_ok()
        };
        if !usable(&user) {
            user.account.home = format!("/home/{}", user.account.uid);
            let home = Path::new(&user.account.home);
            make_for(&user, home).map_err(failed("the user's home", home))?;
        }
        // Images leave this file to the runtime, and `localhost` should resolve.
        if fs::metadata("/etc/hosts").map_or(true, |hosts| hosts.is_file() && hosts.len() == 0) {
            fs::create_dir_all("/etc")
                .and_then(|()| fs::write("/etc/hosts", HOSTS))
                .ok();
        }
        Ok(Self {
            variables: boot.env,
            user,
        })
    }

    pub(super) fn home(&self) -> Raw {
        Raw::os(&self.user.account.home)
    }

    pub(super) fn user(&self, wanted: Option<&str>) -> Result<User, Failure> {
        wanted.map_or_else(|| Ok(self.user.clone()), User::find)
    }

    /// The call's variables over the sandbox's, over the defaults.
    pub(super) fn variables(
        &self,
        user: &User,
        terminal: bool,
        call: BTreeMap<String, String>,
    ) -> BTreeMap<String, String> {
        let defaults = [("PATH", DEFAULT_PATH), ("HOME", &user.account.home)]
            .into_iter()
            .chain(terminal.then_some(("TERM", "xterm-256color")));
        defaults
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .chain(self.variables.clone())
            .chain(call)
            .collect()
    }
}

/// Makes `folder`, owned by `user`, unless the image has it.
fn make_for(user: &User, folder: &Path) -> io::Result<()> {
    let mut made = Vec::new();
    if !folder.is_dir() {
        fs::create_dir_all(folder)?;
        made.push(folder.to_owned());
    } else if user.is_other {
        made = made_for_mounts(folder).unwrap_or_default();
    }
    made.iter()
        .filter(|_| user.is_other)
        .try_for_each(|folder| chown(folder, Some(user.account.uid), Some(user.account.gid)))
}

/// `folder` and those in it, if all that they hold is mounts: the runtime then made them, as root.
fn made_for_mounts(folder: &Path) -> Option<Vec<PathBuf>> {
    let (points, folder) = (super::saving::mount_points().ok()?, folder.canonicalize().ok()?);
    let leads_to_mount = |path: &Path| points.iter().any(|point| point.as_path().starts_with(path));
    if !leads_to_mount(&folder) || points.iter().any(|point| folder.starts_with(point.as_path())) {
        return None;
    }
    let (mut made, mut ahead) = (Vec::new(), vec![folder]);
    while let Some(folder) = ahead.pop() {
        for entry in folder.read_dir().ok()? {
            let path = Some(entry.ok()?.path()).filter(|path| leads_to_mount(path))?;
            ahead.extend(points.iter().all(|point| point.as_path() != path).then_some(path));
        }
        made.extend((folder.metadata().ok()?.uid() == 0).then_some(folder));
    }
    Some(made)
}
