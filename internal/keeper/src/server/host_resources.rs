//! Creates and removes what a sandbox has on the host: one folder, and its cgroups.
//!
//! The keeper holds a `flock` on the folder for as long as the keeper lives. So a folder that can be
//! locked has no keeper, and that is all that a sweep needs to know. Of a persistent sandbox's folder, a sweep
//! removes only what the runtime left.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sandkit_linux::removal::Removal;
use sandkit_linux::{UserNamespace, context};
use sandkit_protocol::id_map::IdMap;
use sandkit_protocol::persistent::{KEPT_MEMORY_FOLDER, STATUS_FILE, outlives_stop, read_status};
use sandkit_protocol::plan::{EndReason, ID_MAP_FILE, KEEPER_SOCKET, LaunchPlan, MEMBER_LINK};
use sandkit_protocol::tombstone::Tombstone;
use sandkit_protocol::wire::ByteString;
use tokio::net::UnixListener;

use super::vmm_pid_file;

/// Lists the sandbox's cgroups, and is written before they are created. The name carries the format's version.
const CGROUP_LIST: &str = "cgroups.v1.json";
/// Removing a cgroup gives EBUSY while its processes are still dying.
const MAX_BUSY_RETRIES: u32 = 1000;
const BUSY_RETRY_DELAY: Duration = Duration::from_millis(10);

pub(super) struct HostResources {
    folder: PathBuf,
    /// The folder, open and locked.
    lock: File,
    /// The sandbox's user namespace, if it has subordinate ids and this process made it.
    namespace: OnceCell<UserNamespace>,
}

/// What a sweep does with a folder whose keeper is alive.
#[derive(Clone, Copy)]
enum LiveKeeper {
    Skip,
    WaitForExit,
}

impl HostResources {
    /// Creates the sandbox's folder, and locks it.
    pub(super) fn create_folder(folder: &Path) -> io::Result<Self> {
        let create = || -> io::Result<Self> {
            // The lock on the parent keeps a sweep away until the new folder has its own lock.
            let parent = open_parent(folder)?;
            parent.lock_shared()?;
            fs::DirBuilder::new().mode(0o700).create(folder)?;
            let lock = File::open(folder)?;
            lock.lock()?;
            let folder = folder.to_owned();
            Ok(Self {
                folder,
                lock,
                namespace: OnceCell::new(),
            })
        };
        create().map_err(context(format!("cannot create {}", folder.display())))
    }

    /// Takes over the folder of a stopped sandbox, once any keeper that is on its way out has left.
    pub(super) fn reopen(folder: &Path) -> io::Result<Self> {
        let resources = Self::take_over(folder, LiveKeeper::WaitForExit)?.filter(Self::is_persistent);
        resources.ok_or_else(|| io::Error::other("the sandbox was torn down before it could start"))
    }

    /// Whether the folder must outlive the sandbox's processes.
    pub(super) fn is_persistent(&self) -> bool {
        self.folder.join(STATUS_FILE).exists()
    }

    /// Notes why the sandbox has ended for good. From here on, a sweep removes whatever is left of it.
    pub(super) fn mark_as_ended(&self, reason: &EndReason) {
        Tombstone::of(&self.folder).write_if_absent(reason);
        // Only a persistent sandbox has this file.
        fs::remove_file(self.folder.join(STATUS_FILE)).ok();
    }

    /// Takes over the folder of a dead keeper. Returns `None` if the folder is gone, or is skipped.
    fn take_over(folder: &Path, live_keeper: LiveKeeper) -> io::Result<Option<Self>> {
        let lock = match File::open(folder) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        // Once the parent has been locked, no keeper is between creating this folder and locking it.
        open_parent(folder)?.lock()?;
        match live_keeper {
            LiveKeeper::WaitForExit => lock.lock()?,
            LiveKeeper::Skip => match lock.try_lock() {
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(cause)) => return Err(cause),
            },
        }
        if !folder.exists() {
            return Ok(None);
        }
        let folder = folder.to_owned();
        Ok(Some(Self {
            folder,
            lock,
            namespace: OnceCell::new(),
        }))
    }

    /// Creates the plan's files. In a `namespace` with subordinate ids, they must belong to that namespace's root.
    pub(super) fn create_contents(&self, plan: &LaunchPlan, namespace: Option<&UserNamespace>) -> io::Result<()> {
        let create_all = || {
            for content in &plan.contents {
                sandkit_linux::planned_entry::create_in(content, &self.folder)?;
            }
            Ok(())
        };
        match (&plan.id_map, namespace) {
            (Some(id_map), Some(namespace)) if id_map.has_subordinate_ids() => {
                if !self.is_persistent() {
                    fs::write(self.folder.join(ID_MAP_FILE), serde_json::to_vec(id_map)?)?;
                }
                let namespace = namespace.try_clone()?;
                self.namespace.get_or_init(|| namespace).run(create_all)
            }
            _ => create_all(),
        }
    }

    pub(super) fn create_cgroups(&self, plan: &LaunchPlan) -> io::Result<()> {
        if !plan.cgroups.is_empty() {
            // The list is in the order of removal: a child before its parent.
            let paths: Vec<_> = plan.cgroups.iter().rev().map(|cgroup| &cgroup.path).collect();
            fs::write(self.folder.join(CGROUP_LIST), serde_json::to_vec(&paths)?)?;
        }
        for cgroup in &plan.cgroups {
            let path = cgroup.path.as_path();
            fs::create_dir(path).map_err(context(format!("cannot create the cgroup {}", path.display())))?;
            let supported = cgroup
                .optional_settings
                .iter()
                .filter(|(file, _)| path.join(file).exists());
            for (file, value) in cgroup.settings.iter().chain(supported) {
                fs::write(path.join(file), value).map_err(context(format!("cannot set {file} to {value}")))?;
            }
        }
        Ok(())
    }

    /// Memory suits only the files as they were at the stop, so it must go before a runtime can change those files.
    pub(super) fn discard_kept_memory(&self) -> io::Result<()> {
        self.remove_entries(|name| name != KEPT_MEMORY_FOLDER)
    }

    /// Creates the socket on which clients reach the keeper.
    pub(super) fn listen(&self) -> io::Result<UnixListener> {
        // The folder is named by file descriptor, because a socket's path may have only 107 bytes.
        UnixListener::bind(format!("/proc/self/fd/{}/{KEEPER_SOCKET}", self.lock.as_raw_fd()))
    }

    /// Removes all but what a persistent sandbox keeps. The folder goes last, so that a later sweep can finish an
    /// interrupted removal.
    pub(super) fn remove(&self) -> io::Result<()> {
        vmm_pid_file::kill_vmm(&self.folder);
        self.leave_group().map_err(context("cannot leave the group"))?;
        // If the list is missing or truncated, the keeper stopped before it created any cgroup.
        let cgroup_list = fs::read(self.folder.join(CGROUP_LIST)).unwrap_or_default();
        for cgroup in serde_json::from_slice::<Vec<ByteString>>(&cgroup_list).unwrap_or_default() {
            remove_cgroup(cgroup.as_path())?;
        }
        // This removal fails if the user has lost the subordinate ids. That matters only if the plain removal fails too,
        // as it does when a file belongs to one of those ids.
        let is_persistent = self.is_persistent();
        let is_kept = |name: &OsStr| is_persistent && outlives_stop(name);
        let removal_in_namespace = self.remove_files_of_subordinate_ids(is_kept);
        let removal = if is_persistent {
            self.remove_entries(is_kept)
        } else {
            Removal::new(&self.folder).and_then(Removal::force_in_parallel)
        };
        removal
            .or_else(|cause| removal_in_namespace.and(Err(cause)))
            .map_err(context(format!("cannot remove {}", self.folder.display())))
    }

    /// Removes the sandbox's entry from the registry of groups, unless a newer member has taken the name.
    fn leave_group(&self) -> io::Result<()> {
        let Ok(entry) = self.folder.join(MEMBER_LINK).read_link() else {
            return Ok(());
        };
        let Ok(registry) = open_parent(&entry) else {
            return Ok(());
        };
        registry.lock()?;
        // Clients may spell the home's path differently, so only the sandbox's id is compared.
        if entry
            .read_link()
            .is_ok_and(|member| member.file_name() == self.folder.file_name())
        {
            fs::remove_file(entry)?;
        }
        Ok(())
    }

    /// Leaves [`ID_MAP_FILE`], which a sweep needs if this removal is interrupted.
    fn remove_files_of_subordinate_ids(&self, is_kept: impl Fn(&OsStr) -> bool) -> io::Result<()> {
        // If the file is missing or truncated, nothing was created in such a namespace.
        let json = fs::read(self.folder.join(ID_MAP_FILE)).unwrap_or_default();
        let Ok(id_map) = serde_json::from_slice::<IdMap>(&json) else {
            return Ok(());
        };
        let namespace = match self.namespace.get() {
            Some(namespace) => namespace.try_clone()?,
            None => UserNamespace::create(&id_map)?,
        };
        namespace.run(|| self.remove_entries(|name| name == ID_MAP_FILE || is_kept(name)))
    }

    fn remove_entries(&self, is_kept: impl Fn(&OsStr) -> bool) -> io::Result<()> {
        for entry in self.folder.read_dir()? {
            let entry = entry?;
            if !is_kept(&entry.file_name()) {
                Removal::new(&entry.path())?.force_in_parallel()?;
            }
        }
        Ok(())
    }
}

fn open_parent(path: &Path) -> io::Result<File> {
    File::open(path.parent().ok_or(io::ErrorKind::InvalidInput)?)
}

fn remove_cgroup(path: &Path) -> io::Result<()> {
    let mut retries = 0;
    loop {
        match fs::remove_dir(path) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(()),
            Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy && retries < MAX_BUSY_RETRIES => {
                retries += 1;
                std::thread::sleep(BUSY_RETRY_DELAY);
            }
            removed => return removed.map_err(context(format!("cannot remove the cgroup {}", path.display()))),
        }
    }
}

/// What a sweep is for.
#[derive(Clone, Copy, PartialEq)]
enum Sweep {
    /// Removes what dead keepers left, and spares the persistent sandboxes that have not expired.
    Gc,
    /// Waits for live keepers to exit, and spares nothing.
    Teardown,
}

/// Takes the arguments `[--wait | --other] FOLDER…`, removes each folder whose keeper is dead, and prints its name.
///
/// A failure is returned only after every folder has been tried.
pub fn sweep(args: &[OsString]) -> io::Result<()> {
    let (sweep, folders) = match args {
        [flag, folders @ ..] if flag == "--wait" => (Sweep::Teardown, folders),
        [flag, folders @ ..] if flag == "--other" => return folders.iter().try_for_each(remove_other_folder),
        folders => (Sweep::Gc, folders),
    };
    let mut outcome = Ok(());
    for folder in folders {
        if let Err(cause) = sweep_folder(Path::new(folder), sweep) {
            outcome = Err(cause);
        }
    }
    outcome
}

/// Removes a folder that is no sandbox's, but whose files may belong to subordinate ids. The caller holds the locks.
fn remove_other_folder(folder: &OsString) -> io::Result<()> {
    let resources = HostResources {
        folder: folder.into(),
        lock: File::open(folder)?,
        namespace: OnceCell::new(),
    };
    resources.remove()
}

fn sweep_folder(folder: &Path, sweep: Sweep) -> io::Result<()> {
    let live_keeper = match sweep {
        Sweep::Gc => LiveKeeper::Skip,
        Sweep::Teardown => LiveKeeper::WaitForExit,
    };
    let Some(resources) = HostResources::take_over(folder, live_keeper)? else {
        return Ok(());
    };
    match (sweep, read_status(folder)) {
        (_, Ok(None)) => resources.mark_as_ended(&EndReason::keeper_killed()),
        (_, Ok(Some(status))) if status.expires_at <= SystemTime::now() => resources.mark_as_ended(&EndReason::Expired),
        (Sweep::Teardown, _) => resources.mark_as_ended(&EndReason::TornDown),
        // A status that cannot be read is no reason to delete the user's files.
        (Sweep::Gc, _) => return resources.remove(),
    }
    resources.remove()?;
    println!("{}", folder.file_name().unwrap_or_default().display());
    Ok(())
}
