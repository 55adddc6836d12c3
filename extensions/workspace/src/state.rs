//! `workspace.json`, whose replacement is the one step that changes a workspace, and the locks beside it.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandkit_core::{ByteSize, Error, ErrorKind, Result, SandboxId};
use serde::{Deserialize, Serialize};

use super::objects::{Digest, Objects, flush_folder};
use super::tree::Time;
use super::{Version, corrupt};
use crate::invalid;

const FORMAT: &str = "sandkit-workspace";
const VERSION: u64 = 1;
pub(super) const FILE: &str = "workspace.json";

/// The name of version 0.
pub(super) const START: &str = "start";
const MAX_NAMES: usize = 64;
/// Versions without a name are cut back to this many when there are half as many again.
const KEPT_VERSIONS: usize = 40;
/// Or sooner, when they have added this much.
const KEPT_BYTES: ByteSize = ByteSize::gib(4);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(super) enum Origin {
    Empty,
    Folder {
        path: PathBuf,
    },
    Git {
        url: String,
        revision: Option<String>,
        commit: String,
    },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct StoredVersion {
    pub(super) number: u64,
    pub(super) tree: Digest,
    names: Vec<String>,
    saved_at: u64,
    added_bytes: u64,
    /// Paths added, changed and deleted since the version before.
    counts: [u64; 3],
}

impl StoredVersion {
    pub(super) fn describe(&self) -> Version {
        let saved_at = UNIX_EPOCH
            .checked_add(Duration::from_secs(self.saved_at))
            .unwrap_or(UNIX_EPOCH);
        let [added, changed, deleted] = self.counts;
        Version {
            number: self.number,
            names: self.names.clone(),
            saved_at,
            added,
            changed,
            deleted,
        }
    }

    fn new(number: u64, (tree, added_bytes): (Digest, u64), counts: [u64; 3]) -> Self {
        let saved_at = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        Self {
            number,
            tree,
            names: Vec::new(),
            saved_at,
            added_bytes,
            counts,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct State {
    format: String,
    version: u64,
    pub(super) origin: Origin,
    /// Oldest first, and never empty.
    pub(super) versions: Vec<StoredVersion>,
    /// The tree that each host folder was last given.
    pub(super) applied: BTreeMap<PathBuf, Digest>,
    /// The detached sandbox that has it.
    pub(super) holder: Option<SandboxId>,
    /// The latest version's files from before this time were read after their last write.
    pub(super) settled_before: Time,
    /// How many trees were replaced since unused objects were last deleted.
    unswept: usize,
}

impl State {
    pub(super) fn new(origin: Origin, start: (Digest, u64)) -> Self {
        let start = StoredVersion {
            names: vec![START.into()],
            ..StoredVersion::new(0, start, [0; 3])
        };
        Self {
            format: FORMAT.into(),
            version: VERSION,
            origin,
            versions: vec![start],
            applied: BTreeMap::new(),
            holder: None,
            settled_before: Time::default(),
            unswept: 0,
        }
    }

    /// Blocks.
    pub(super) fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Label {
            format: String,
            version: u64,
        }
        let path = folder.join(FILE);
        let json = fs::read(&path).map_err(unopened(folder))?;
        let malformed = |cause| corrupt(format_args!("{} is malformed: {cause}", path.display()));
        let Label { format, version } = serde_json::from_slice(&json).map_err(malformed)?;
        if format == FORMAT && version > VERSION {
            let message = format!(
                "{} is of a newer version, {version}, and this sandkit reads up to {VERSION}",
                path.display()
            );
            return Err(Error::new(ErrorKind::InvalidData, message).with_fix("upgrade sandkit"));
        }
        let state: Self = serde_json::from_slice(&json).map_err(malformed)?;
        if format != FORMAT || state.versions.is_empty() {
            return Err(corrupt(format_args!("{} describes no workspace", path.display())));
        }
        Ok(state)
    }

    /// Blocks.
    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let (path, scratch) = (folder.join(FILE), folder.join("workspace.json.new"));
        let replace = || {
            let mut file = File::create(&scratch)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.sync_all()?;
            fs::rename(&scratch, &path)?;
            flush_folder(folder)
        };
        replace().map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))
    }

    pub(super) fn latest(&self) -> &StoredVersion {
        &self.versions[self.versions.len() - 1]
    }

    /// By its name or its number.
    pub(super) fn find(&self, wanted: &str) -> Result<&StoredVersion> {
        let is_wanted = |version: &&StoredVersion| {
            wanted.parse() == Ok(version.number) || version.names.iter().any(|name| name == wanted)
        };
        self.versions.iter().find(is_wanted).ok_or_else(|| {
            let known: Vec<_> = self
                .versions
                .iter()
                .map(|version| version.describe().to_string())
                .collect();
            Error::new(ErrorKind::NotFound, format!("there is no version {wanted:?}"))
                .with_fix(format!("use one of {}", known.join(", ")))
        })
    }

    pub(super) fn origin_folder(&self) -> Option<&Path> {
        if let Origin::Folder { path } = &self.origin {
            Some(path)
        } else {
            None
        }
    }

    /// What a host folder is taken to hold.
    pub(super) fn base_for(&self, folder: Option<&Path>) -> Digest {
        folder
            .and_then(|folder| self.applied.get(folder))
            .copied()
            .unwrap_or(self.versions[0].tree)
    }

    /// Makes a tree the latest, and says whether that is a new version.
    pub(super) fn record(&mut self, stored: (Digest, u64), counts: [u64; 3]) -> bool {
        if counts != [0; 3] {
            self.versions
                .push(StoredVersion::new(self.latest().number + 1, stored, counts));
        } else if stored.0 != self.latest().tree {
            self.retime(stored.0);
        }
        counts != [0; 3]
    }

    /// For files that differ from the latest version's only in their times.
    pub(super) fn retime(&mut self, tree: Digest) {
        self.versions
            .last_mut()
            .into_iter()
            .for_each(|latest| latest.tree = tree);
        self.unswept += 1;
    }

    /// A name that is in use moves.
    pub(super) fn name_latest(&mut self, name: &str) -> Result<()> {
        super::validate_name("a snapshot", name)?;
        if name == START || name.parse::<u64>().is_ok() {
            return Err(invalid(format!(
                "a snapshot cannot be named `{START}` or by a number alone"
            )));
        }
        self.versions
            .iter_mut()
            .for_each(|version| version.names.retain(|other| other != name));
        if self.versions.iter().map(|version| version.names.len()).sum::<usize>() > MAX_NAMES {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                format!("a workspace keeps at most {MAX_NAMES} snapshots"),
            )
            .with_fix("use one of their names again, which moves it"));
        }
        self.versions
            .last_mut()
            .into_iter()
            .for_each(|latest| latest.names.push(name.to_owned()));
        Ok(())
    }

    /// Drops old versions that have no name, but never the last two. Says whether it did.
    fn prune(&mut self) -> bool {
        let unnamed = || {
            self.versions
                .iter()
                .rev()
                .skip(2)
                .filter(|version| version.names.is_empty())
        };
        let bytes = unnamed().fold(0, |sum: u64, version| sum.saturating_add(version.added_bytes));
        if unnamed().count() < KEPT_VERSIONS * 3 / 2 && bytes <= KEPT_BYTES.as_u64() {
            return false;
        }
        let mut room = KEPT_BYTES.as_u64() / 2;
        let fits = |version: &&StoredVersion| room.checked_sub(version.added_bytes).map(|left| room = left).is_some();
        let kept = unnamed().take(KEPT_VERSIONS).take_while(fits).count();
        let dropped: HashSet<_> = unnamed().skip(kept).map(|version| version.number).collect();
        self.versions.retain(|version| !dropped.contains(&version.number));
        true
    }

    fn trees(&self) -> HashSet<Digest> {
        self.versions
            .iter()
            .map(|version| version.tree)
            .chain(self.applied.values().copied())
            .collect()
    }
}

fn unopened(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::NotFound => {
            let name = folder.file_name().unwrap_or_default().display();
            Error::new(ErrorKind::NotFound, format!("there is no workspace `{name}`"))
                .with_fix("`sandkit workspaces` lists them")
        }
        _ => Error::io(format_args!("cannot open the workspace in {}", folder.display()), cause),
    }
}

/// A lock that the system lifts when its process dies.
#[derive(Debug)]
pub(super) struct FileLock(File);

impl FileLock {
    fn open(folder: &Path, name: &str) -> Result<File> {
        File::options()
            .append(true)
            .read(true)
            .create(true)
            .open(folder.join(name))
            .map_err(unopened(folder))
    }

    /// The right to have the workspace in a sandbox, or `None` if another has that. Blocks.
    pub(super) fn writer(folder: &Path) -> Result<Option<Self>> {
        let file = Self::open(folder, "writer.lock")?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(cause)) => Err(unopened(folder)(cause)),
        }
    }
}

/// Closing is not enough while a forked child has yet to exec.
impl Drop for FileLock {
    fn drop(&mut self) {
        self.0.unlock().ok();
    }
}

/// The state, which nobody else can change meanwhile. Every call blocks.
pub(super) struct Locked {
    pub(super) state: State,
    pub(super) objects: Objects,
    folder: PathBuf,
    pinned: Option<Digest>,
    _lock: FileLock,
}

impl Locked {
    /// Waits for its turn.
    pub(super) fn acquire(folder: &Path) -> Result<Self> {
        let file = FileLock::open(folder, "state.lock")?;
        file.lock().map_err(unopened(folder))?;
        let (lock, state) = (FileLock(file), State::read(folder)?);
        Ok(Self {
            state,
            objects: Objects::of(folder),
            folder: folder.to_owned(),
            pinned: None,
            _lock: lock,
        })
    }

    /// Keeps a tree's files while this lock is held, even if its version is pruned.
    pub(super) fn pin(&mut self, tree: Digest) {
        self.pinned = Some(tree);
    }

    /// Makes the changes to `state` last, and only then frees what they left unused.
    pub(super) fn commit(&mut self) -> Result<()> {
        let is_time_to_sweep = self.state.prune() || self.state.unswept >= KEPT_VERSIONS;
        if is_time_to_sweep {
            self.state.unswept = 0;
        }
        self.state.write(&self.folder)?;
        if is_time_to_sweep {
            // The save stands even if this fails, and the next sweep tries again.
            self.objects
                .keep_only(self.state.trees().into_iter().chain(self.pinned).collect())
                .ok();
        }
        Ok(())
    }
}
