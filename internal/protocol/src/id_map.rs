//! Which ids of the host a sandbox's users and groups have, and the jobs that need those ids.

use serde::{Deserialize, Serialize};

use crate::wire::ByteString;

/// The uid and gid that Linux shows in place of an id that is not mapped.
pub const OVERFLOW_ID: u32 = 65534;

/// The ids of a user namespace that has several users.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdMap {
    /// The lines of the namespace's `uid_map`. With subordinate ids, the first line has the host user's own uid.
    pub uids: Vec<IdRange>,
    /// The lines of the namespace's `gid_map`, in the same order.
    pub gids: Vec<IdRange>,
    /// The programs through which an ordinary user gets the namespace. Root needs none.
    pub helpers: Option<MapHelpers>,
}

/// Consecutive ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdRange {
    /// The first id in the namespace.
    pub inside: u32,
    /// The first id on the host.
    pub outside: u32,
    /// How many ids the range has.
    pub count: u32,
}

/// The programs that make a user namespace with an ordinary user's subordinate ids.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct MapHelpers {
    /// Makes the namespace. Some hosts allow user namespaces to bwrap alone.
    pub bwrap: ByteString,
    /// Maps the uids.
    pub newuidmap: ByteString,
    /// Maps the gids.
    pub newgidmap: ByteString,
}

impl IdRange {
    /// Parses the text of a `uid_map` or a `gid_map`.
    pub fn parse_all(text: &str) -> Vec<Self> {
        let parse = |line: &str| {
            let mut numbers = line.split_whitespace().map(str::parse);
            Some(Self {
                inside: numbers.next()?.ok()?,
                outside: numbers.next()?.ok()?,
                count: numbers.next()?.ok()?,
            })
        };
        text.lines().filter_map(parse).collect()
    }

    fn contains(&self, id: u32) -> bool {
        id.checked_sub(self.inside).is_some_and(|offset| offset < self.count)
    }
}

/// The range as a line of a `uid_map`, without the newline.
impl std::fmt::Display for IdRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} {}", self.inside, self.outside, self.count)
    }
}

impl IdMap {
    /// Whether the namespace has this uid.
    pub fn has_uid(&self, uid: u32) -> bool {
        self.uids.iter().any(|range| range.contains(uid))
    }

    /// Whether the namespace has this gid.
    pub fn has_gid(&self, gid: u32) -> bool {
        self.gids.iter().any(|range| range.contains(gid))
    }

    /// Whether the sandbox's files may belong to subordinate ids, which only a process in the namespace can handle.
    pub fn has_subordinate_ids(&self) -> bool {
        self.helpers.is_some()
    }
}

/// What [`Role::InNamespace`](crate::Role::InNamespace) reads from stdin.
#[derive(Debug, Serialize, Deserialize)]
pub struct NamespaceJob {
    /// The namespace in which the task runs, as root.
    pub id_map: IdMap,
    /// What to do.
    pub task: NamespaceTask,
}

/// Work on files that belong, or will belong, to subordinate ids.
#[derive(Debug, Serialize, Deserialize)]
pub enum NamespaceTask {
    /// Only shows that the namespace can be made.
    Probe,
    /// Gives every file under `root` to root, except for `files`, which get their own owners and capabilities.
    SetOwners {
        /// An unpacked image.
        root: ByteString,
        /// The files that differ.
        files: Vec<FilePrivileges>,
    },
    /// Removes a folder with its content.
    Remove(ByteString),
}

/// The attributes of a file that an ordinary user cannot set.
#[derive(Debug, Serialize, Deserialize)]
pub struct FilePrivileges {
    /// The file's path on the host.
    pub path: ByteString,
    /// The uid and gid, in the namespace.
    pub owner: (u32, u32),
    /// The value of [`CAPABILITY_XATTR`](crate::layer::format::CAPABILITY_XATTR).
    pub capabilities: Option<Vec<u8>>,
}
