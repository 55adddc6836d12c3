//! `workspace.json`, whose replacement is the one step that changes a workspace.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use sandkit_core::{ByteSize, Error, ErrorKind, GuestPath, Result, SandboxId};
use sandkit_support::LogFailure;
use serde::{Deserialize, Serialize};

use crate::capture::ScanCursor;
use crate::errors::{corrupt, invalid};
use crate::markers::{self, Marker};
use crate::node::Timestamp;
use crate::objects::{Digest, sync_folder};
use crate::tree::ChangeCounts;
use crate::tree_store::StoredTree;
use crate::version::{Version, describe_call, validate_name};

const FORMAT: &str = "sandkit-workspace";
const FORMAT_VERSION: u64 = 2;
pub(crate) const STATE_FILE: &str = "workspace.json";

/// The name of version 0.
pub(crate) const START: &str = "start";
const MAX_SNAPSHOTS: usize = 64;
/// Unnamed versions are pruned to this many once there are one and a half times as many.
const KEPT_VERSIONS: usize = 40;
/// Unnamed versions are also pruned once they have added this much to the store, down to half of it.
const KEPT_BYTES: ByteSize = ByteSize::gib(4);
/// Deleting unused objects reads the whole store. It waits for this many dropped trees, and in a large workspace for
/// one dropped tree for each `PATHS_PER_DROPPED_TREE` paths, so that its cost for each save stays constant.
const MIN_DROPPED_TREES: usize = 20;
const PATHS_PER_DROPPED_TREE: usize = 64;
/// Unused objects are deleted sooner if the dropped trees had added this much.
const MAX_DROPPED_BYTES: ByteSize = ByteSize::mib(64);

/// Where a workspace's first files came from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Origin {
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
pub(crate) struct StoredVersion {
    pub(crate) number: u64,
    pub(crate) tree: Digest,
    names: Vec<String>,
    saved_at: u64,
    added_bytes: u64,
    counts: ChangeCounts,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) call: Option<String>,
    /// The first files, with what refreshes have brought into this version. `None` stands for version 0's tree.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) seed: Option<Digest>,
}

impl StoredVersion {
    pub(crate) fn describe(&self) -> Version {
        let saved_at = UNIX_EPOCH
            .checked_add(Duration::from_secs(self.saved_at))
            .unwrap_or(UNIX_EPOCH);
        let ChangeCounts {
            added,
            changed,
            deleted,
        } = self.counts;
        Version {
            number: self.number,
            names: self.names.clone(),
            saved_at,
            added,
            changed,
            deleted,
            call: self.call.clone(),
        }
    }

    fn new(number: u64, tree: StoredTree, counts: ChangeCounts) -> Self {
        let saved_at = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        Self {
            number,
            tree: tree.digest,
            names: Vec::new(),
            saved_at,
            added_bytes: tree.added_bytes,
            counts,
            call: None,
            seed: None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct State {
    format: String,
    version: u64,
    pub(crate) origin: Origin,
    /// Oldest first, and never empty.
    pub(crate) versions: Vec<StoredVersion>,
    /// The tree that each host folder was last given.
    pub(crate) applied: BTreeMap<PathBuf, Digest>,
    /// What the last apply gave the origin's folder, if a refresh has changed that folder's entry since.
    #[serde(default)]
    pub(crate) applied_before_refreshes: Option<Digest>,
    /// For each host folder, the paths at which the user chose to keep the host's version. A folder that only
    /// release 0.1.0 has applied to has no entry.
    #[serde(default)]
    pub(crate) kept: BTreeMap<PathBuf, BTreeSet<GuestPath>>,
    /// The detached sandbox that holds the workspace.
    pub(crate) holder: Option<SandboxId>,
    /// In the latest version, a file with an earlier mtime is known to have been read after its last write.
    pub(crate) settled_before: Timestamp,
    /// Where the last scan of a sandbox left off.
    #[serde(default)]
    pub(crate) scan: Option<ScanCursor>,
    /// Whether the first files came with their git history.
    #[serde(default)]
    pub(crate) has_history: bool,
    /// How many trees were replaced or pruned since unused objects were last deleted.
    #[serde(rename = "unswept")]
    dropped_trees: usize,
    /// How much those trees had added to the store.
    #[serde(default)]
    dropped_bytes: u64,
    /// How many paths the latest version has.
    #[serde(default)]
    paths: usize,
}

impl State {
    pub(crate) fn new(origin: Origin, start: StoredTree) -> Self {
        let start = StoredVersion {
            names: vec![START.into()],
            ..StoredVersion::new(0, start, ChangeCounts::default())
        };
        Self {
            format: FORMAT.into(),
            version: FORMAT_VERSION,
            origin,
            versions: vec![start],
            applied: BTreeMap::new(),
            applied_before_refreshes: None,
            kept: BTreeMap::new(),
            holder: None,
            settled_before: Timestamp::default(),
            scan: None,
            has_history: false,
            dropped_trees: 0,
            dropped_bytes: 0,
            paths: 0,
        }
    }

    /// Reads the state of the workspace in `folder`. Blocks.
    pub(crate) fn read(folder: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: String,
            version: u64,
        }
        let path = folder.join(STATE_FILE);
        let json = fs::read(&path).map_err(open_error(folder))?;
        // A rollback, which mends other damage, needs this file.
        let fix = "restore the file from a backup, or delete the workspace with `sandkit workspaces rm`";
        let malformed = |cause| corrupt(format_args!("{} is malformed: {cause}", path.display())).with_fix(fix);
        let Header { format, version } = serde_json::from_slice(&json).map_err(malformed)?;
        if format == FORMAT && version > FORMAT_VERSION {
            let message = format!(
                "{} is of a newer version, {version}, and this sandkit reads up to {FORMAT_VERSION}",
                path.display()
            );
            return Err(Error::new(ErrorKind::InvalidData, message).with_fix("upgrade sandkit"));
        }
        let mut state: Self = serde_json::from_slice(&json).map_err(malformed)?;
        if format != FORMAT || state.versions.is_empty() {
            return Err(corrupt(format_args!("{} describes no workspace", path.display())).with_fix(fix));
        }
        state.holder.take_if(|id| Marker::Released.exists(folder, id));
        // Version 2 only adds fields, which have defaults, and a form of tree.
        state.version = FORMAT_VERSION;
        Ok(state)
    }

    /// Replaces the state file atomically and durably. Blocks.
    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(STATE_FILE);
        let temp_path = folder.join("workspace.json.new");
        let replace = || {
            let mut file = File::create(&temp_path)?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.sync_all()?;
            if let Some(holder) = &self.holder {
                Marker::Held.create(folder, holder)?;
            }
            fs::rename(&temp_path, &path)?;
            sync_folder(folder)
        };
        replace().map_err(|cause| Error::io(format_args!("cannot write {}", path.display()), cause))?;
        markers::remove_outdated(folder, self.holder.as_ref()).log_failure("remove a workspace's outdated markers");
        Ok(())
    }

    pub(crate) fn latest(&self) -> &StoredVersion {
        &self.versions[self.versions.len() - 1]
    }

    /// Finds a version by its name or its number.
    pub(crate) fn find(&self, wanted: &str) -> Result<&StoredVersion> {
        let is_wanted = |version: &&StoredVersion| {
            wanted.parse() == Ok(version.number) || version.names.iter().any(|name| name == wanted)
        };
        self.versions.iter().find(is_wanted).ok_or_else(|| {
            let available: Vec<_> = self
                .versions
                .iter()
                .map(|version| version.describe().to_string())
                .collect();
            Error::new(ErrorKind::NotFound, format!("there is no version {wanted:?}"))
                .with_fix(format!("use one of {}", available.join(", ")))
        })
    }

    pub(crate) fn origin_folder(&self) -> Option<&Path> {
        if let Origin::Folder { path } = &self.origin {
            Some(path)
        } else {
            None
        }
    }

    pub(crate) fn applied_to_origin_mut(&mut self) -> Option<&mut Digest> {
        let folder = self.origin_folder()?.to_owned();
        self.applied.get_mut(&folder)
    }

    /// The tree that a host folder is assumed to hold: the one last applied there, or else the seed.
    pub(crate) fn base_for(&self, folder: Option<&Path>) -> Digest {
        let applied = folder.and_then(|folder| self.applied.get(folder));
        applied.copied().unwrap_or(self.seed_of(self.latest()))
    }

    /// The first files, with what refreshes have brought into `version`.
    pub(crate) fn seed_of(&self, version: &StoredVersion) -> Digest {
        version.seed.unwrap_or(self.versions[0].tree)
    }

    pub(crate) fn set_seed(&mut self, seed: Option<Digest>) {
        self.latest_mut().seed = seed;
    }

    /// Makes a tree the latest, and says whether that is a new version. `call` is what made the changes.
    ///
    /// With no `counts`, as when only mtimes differ, the tree replaces that of the latest version.
    pub(crate) fn set_latest(&mut self, tree: StoredTree, counts: ChangeCounts, call: Option<&str>) -> bool {
        self.paths = tree.paths;
        let is_new = counts != ChangeCounts::default();
        if is_new {
            self.versions.push(StoredVersion {
                call: call.map(describe_call),
                seed: self.latest().seed,
                ..StoredVersion::new(self.latest().number + 1, tree, counts)
            });
        } else if tree.digest != self.latest().tree {
            self.latest_mut().tree = tree.digest;
            self.note_dropped_tree(tree.added_bytes);
        }
        is_new
    }

    pub(crate) fn note_dropped_tree(&mut self, bytes: u64) {
        self.dropped_trees += 1;
        self.dropped_bytes = self.dropped_bytes.saturating_add(bytes);
    }

    fn latest_mut(&mut self) -> &mut StoredVersion {
        let last = self.versions.len() - 1;
        &mut self.versions[last]
    }

    /// Gives the latest version a snapshot's name, taking the name from any version that had it.
    pub(crate) fn name_latest(&mut self, name: &str) -> Result<()> {
        validate_name("a snapshot", name)?;
        if name == START || name.parse::<u64>().is_ok() {
            return Err(invalid(format!(
                "a snapshot cannot be named `{START}` or by a number alone"
            )));
        }
        for version in &mut self.versions {
            version.names.retain(|other| other != name);
        }
        if self.versions.iter().map(|version| version.names.len()).sum::<usize>() > MAX_SNAPSHOTS {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                format!("a workspace keeps at most {MAX_SNAPSHOTS} snapshots"),
            )
            .with_fix("use one of their names again, which moves it"));
        }
        self.latest_mut().names.push(name.to_owned());
        Ok(())
    }

    /// Prunes old versions, and returns whether unused objects should be deleted once this state is written.
    pub(crate) fn prepare_to_commit(&mut self) -> bool {
        self.prune();
        let should_collect_garbage = self.dropped_trees >= MIN_DROPPED_TREES.max(self.paths / PATHS_PER_DROPPED_TREE)
            || self.dropped_bytes >= MAX_DROPPED_BYTES.as_u64();
        if should_collect_garbage {
            self.dropped_trees = 0;
            self.dropped_bytes = 0;
        }
        should_collect_garbage
    }

    /// Drops old unnamed versions if they exceed a limit, but never the last two.
    fn prune(&mut self) {
        let unnamed = || {
            self.versions
                .iter()
                .rev()
                .skip(2)
                .filter(|version| version.names.is_empty())
        };
        let bytes = unnamed().fold(0, |sum: u64, version| sum.saturating_add(version.added_bytes));
        if unnamed().count() < KEPT_VERSIONS * 3 / 2 && bytes <= KEPT_BYTES.as_u64() {
            return;
        }
        let mut remaining_bytes = KEPT_BYTES.as_u64() / 2;
        let mut kept = 0;
        for version in unnamed().take(KEPT_VERSIONS) {
            if version.added_bytes > remaining_bytes {
                break;
            }
            remaining_bytes -= version.added_bytes;
            kept += 1;
        }
        let dropped: HashSet<_> = unnamed().skip(kept).map(|version| version.number).collect();
        let is_dropped = |version: &mut StoredVersion| dropped.contains(&version.number);
        for version in Vec::from_iter(self.versions.extract_if(.., is_dropped)) {
            self.note_dropped_tree(version.added_bytes);
        }
    }

    /// Every tree that the state refers to.
    pub(crate) fn trees(&self) -> HashSet<Digest> {
        self.versions
            .iter()
            .flat_map(|version| [version.tree, self.seed_of(version)])
            .chain(self.applied.values().copied())
            .chain(self.applied_before_refreshes)
            .collect()
    }
}

pub(crate) fn open_error(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.kind() {
        io::ErrorKind::NotFound => {
            let name = folder.file_name().unwrap_or_default().display();
            Error::new(ErrorKind::NotFound, format!("there is no workspace `{name}`"))
                .with_fix("`sandkit workspaces` lists them")
        }
        _ => Error::io(format_args!("cannot open the workspace in {}", folder.display()), cause),
    }
}
