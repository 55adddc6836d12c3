//! Prepares the folders that commands expect, and holds the default user and environment variables.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use sandkit_linux::rootfs::{make_tmp, remove_tmp_placeholder, require_writable_root};
use sandkit_protocol::config::{APT_SETTINGS, APT_SETTINGS_FILE, AgentConfig, DEFAULT_HOSTNAME};
use sandkit_protocol::wire::{ByteString, Failure, WindowSize};

use crate::hosts_file;
use crate::mounts::{is_in_a_mount, mount_points};
use crate::users::User;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// What every command starts with.
pub(crate) struct Environment {
    variables: BTreeMap<String, String>,
    default_user: User,
    hostname: String,
    has_single_user: bool,
}

impl Environment {
    /// Creates `/tmp`, the working directory, the home and `/etc/hosts` where the image lacks them.
    pub(crate) fn prepare(config: AgentConfig) -> Result<Self, Failure> {
        let mut user = User::find(&config.user)?;
        let workdir = config.workdir.as_path();
        // Only a container has no `confinement`. The check is skipped there, as its root may be read-only on purpose.
        if config.confinement.is_some() {
            require_writable_root()?;
        }
        let has_unwanted_tmp = remove_tmp_placeholder() && config.image_as_is;
        if has_unwanted_tmp {
            fs::remove_dir("/tmp").ok();
        }
        if !config.image_as_is {
            make_tmp().map_err(cannot_make("the folder for temporary files", Path::new("/tmp")))?;
        }
        create_folder_for(&user, workdir).map_err(cannot_make("the work folder", workdir))?;
        if !config.image_as_is {
            ensure_writable_home(&mut user)?;
        }
        let environment = Self {
            has_single_user: config.has_single_user(),
            variables: config.env,
            default_user: user,
            hostname: config.hostname.unwrap_or_else(|| DEFAULT_HOSTNAME.to_owned()),
        };
        environment.write_etc_files();
        Ok(environment)
    }

    /// Adds the agent's own lines and files to `/etc`. An image whose `/etc` cannot be written still runs.
    pub(crate) fn write_etc_files(&self) {
        hosts_file::ensure_own_names().ok();
        hosts_file::ensure_hostname_file().ok();
        let apt_folder = Path::new(APT_SETTINGS_FILE).parent().unwrap_or(Path::new("/"));
        if self.has_single_user && is_in_a_mount(apt_folder).is_ok_and(|is_mounted| !is_mounted) {
            fs::write(APT_SETTINGS_FILE, APT_SETTINGS).ok();
        }
    }

    /// The default user's home folder.
    pub(crate) fn home(&self) -> ByteString {
        ByteString::from_os_str(&self.default_user.account.home)
    }

    /// The value that the image or the spec gives to a variable.
    pub(crate) fn variable(&self, name: &str) -> Option<&String> {
        self.variables.get(name)
    }

    /// The user that a request names, or else the default user.
    pub(crate) fn user(&self, user_spec: Option<&str>) -> Result<User, Failure> {
        match user_spec {
            Some(user_spec) => User::find(user_spec),
            None => Ok(self.default_user.clone()),
        }
    }

    /// A command's environment: the defaults, overridden by the sandbox's variables, and then by `overrides`.
    pub(crate) fn variables(
        &self,
        user: &User,
        terminal: Option<WindowSize>,
        overrides: BTreeMap<String, String>,
    ) -> BTreeMap<String, String> {
        let mut variables = BTreeMap::from([
            ("PATH".to_owned(), DEFAULT_PATH.to_owned()),
            ("HOSTNAME".to_owned(), self.hostname.clone()),
            ("HOME".to_owned(), user.account.home.clone()),
        ]);
        if terminal.is_some() {
            variables.insert("TERM".to_owned(), "xterm-256color".to_owned());
        }
        variables.extend(self.variables.clone());
        variables.extend(overrides);
        variables
    }
}

fn cannot_make(what: &str, path: &Path) -> impl FnOnce(io::Error) -> Failure {
    move |cause| {
        let failure = Failure::from(cause);
        Failure::new(failure.kind, format!("cannot make {what}: {}", failure.message)).with_path(path)
    }
}

/// Falls back to `/home/UID` if the user cannot write to the home that the image names.
fn ensure_writable_home(user: &mut User) -> Result<(), Failure> {
    let home = Path::new(&user.account.home);
    if create_folder_for(user, home).is_ok() && user.act_on(home, |home| Ok(access(home, Access::WRITE_OK)?)).is_ok() {
        return Ok(());
    }
    user.account.home = format!("/home/{}", user.account.uid);
    let home = Path::new(&user.account.home);
    create_folder_for(user, home).map_err(cannot_make("the user's home", home))
}

/// Creates `folder` and gives it to `user`, unless the image has that folder.
fn create_folder_for(user: &User, folder: &Path) -> io::Result<()> {
    let existed = folder.is_dir();
    if !existed {
        fs::create_dir_all(folder)?;
    }
    if !user.differs_from_agent {
        return Ok(());
    }
    let new_folders = if existed {
        folders_created_for_mounts(folder).unwrap_or_default()
    } else {
        vec![folder.to_owned()]
    };
    for folder in new_folders {
        chown(folder, Some(user.account.uid), Some(user.account.gid))?;
    }
    Ok(())
}

/// If `folder` holds nothing but paths to mount points, the runtime created it, as root. Returns those of its
/// folders that root owns, or `None` if it holds anything else or is itself in a mount.
fn folders_created_for_mounts(folder: &Path) -> Option<Vec<PathBuf>> {
    let points = mount_points().ok()?;
    let folder = folder.canonicalize().ok()?;
    let leads_to_mount = |path: &Path| points.iter().any(|point| point.as_path().starts_with(path));
    if !leads_to_mount(&folder) || points.iter().any(|point| folder.starts_with(point.as_path())) {
        return None;
    }
    let mut created = Vec::new();
    let mut unvisited = vec![folder];
    while let Some(folder) = unvisited.pop() {
        for entry in folder.read_dir().ok()? {
            let path = entry.ok()?.path();
            if !leads_to_mount(&path) {
                return None;
            }
            let is_mount_point = points.iter().any(|point| point.as_path() == path);
            if !is_mount_point {
                unvisited.push(path);
            }
        }
        if folder.metadata().ok()?.uid() == 0 {
            created.push(folder);
        }
    }
    Some(created)
}
