//! How trees are kept in the object store. Every function blocks.
//!
//! A whole tree is a line of JSON for each path. A delta starts with a line that names a whole tree, its base, and has
//! a line for each path that differs. So a save of one file in a large tree writes little.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use sandkit_core::{Error, GuestPath, Result};
use serde::{Deserialize, Serialize};

use crate::errors::corrupt;
use crate::node::Node;
use crate::objects::{Digest, ObjectWriter, Objects, Staging};
use crate::tree::{ChangeCounts, Tree, TreeDelta};

/// A tree is stored whole once more than one path in this many differs from its base.
const PATHS_PER_DELTA_LINE: usize = 64;

/// A tree in the object store.
#[derive(Clone, Copy)]
pub(crate) struct StoredTree {
    pub(crate) digest: Digest,
    /// How much the store grew when the tree and its files were added.
    pub(crate) added_bytes: u64,
    /// How many paths the tree has.
    pub(crate) paths: usize,
}

/// A stored tree in memory, with what is needed to store its successor as a delta.
pub(crate) struct LoadedTree {
    pub(crate) digest: Digest,
    pub(crate) tree: Tree,
    /// `None` if the next tree must be stored whole.
    base: Option<Digest>,
    changed_since_base: BTreeSet<GuestPath>,
}

#[derive(Serialize, Deserialize)]
struct DeltaHeader {
    base: Digest,
}

/// What a stored tree turned out to be.
enum Form {
    Whole,
    Delta { base: Digest, delta: TreeDelta },
}

impl LoadedTree {
    /// Stands in for the damaged tree `digest`, so that a save reads every file and stores a whole tree.
    pub(crate) fn empty_in_place_of(digest: Digest) -> Self {
        Self {
            digest,
            tree: Tree::default(),
            base: None,
            changed_since_base: BTreeSet::new(),
        }
    }

    /// Makes the changes in `delta`, and moves the new tree and every staged object into the store.
    pub(crate) fn update(&mut self, delta: TreeDelta, staging: &Arc<Staging>) -> Result<(StoredTree, ChangeCounts)> {
        if self.changed_since_base.len() + delta.len() > self.tree.len() / PATHS_PER_DELTA_LINE && !delta.is_empty() {
            self.base = None;
            self.changed_since_base.clear();
        } else {
            self.changed_since_base.extend(delta.keys().cloned());
        }
        let is_unchanged = delta.is_empty();
        let counts = self.tree.apply(delta)?;
        let stored = match self.base {
            None => staging.commit_tree(&self.tree)?,
            Some(_) if is_unchanged => self.publish(self.digest, staging)?,
            Some(base) => {
                let mut writer = staging.tree_writer();
                write_line(&mut writer, &DeltaHeader { base })?;
                for path in &self.changed_since_base {
                    write_line(&mut writer, &(path, self.tree.get(path)))?;
                }
                self.publish(writer.finish()?.digest, staging)?
            }
        };
        self.digest = stored.digest;
        self.base.get_or_insert(stored.digest);
        Ok((stored, counts))
    }

    fn publish(&self, digest: Digest, staging: &Staging) -> Result<StoredTree> {
        Ok(StoredTree {
            digest,
            added_bytes: staging.publish()?,
            paths: self.tree.len(),
        })
    }
}

impl Staging {
    /// Moves the whole `tree` and every staged object into the store.
    pub(crate) fn commit_tree(self: &Arc<Self>, tree: &Tree) -> Result<StoredTree> {
        let mut writer = self.tree_writer();
        for entry in tree.iter() {
            write_line(&mut writer, &entry)?;
        }
        Ok(StoredTree {
            digest: writer.finish()?.digest,
            added_bytes: self.publish()?,
            paths: tree.len(),
        })
    }
}

fn write_line(writer: &mut ObjectWriter, value: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(value).map_err(|cause| Error::io("cannot encode a tree", cause.into()))?;
    line.push(b'\n');
    writer.write(&line)
}

impl Objects {
    pub(crate) fn tree(&self, digest: Digest) -> Result<Tree> {
        Ok(self.load_tree(digest)?.tree)
    }

    pub(crate) fn load_tree(&self, digest: Digest) -> Result<LoadedTree> {
        let malformed = |error: Error| corrupt(error.message());
        let mut loaded = LoadedTree::empty_in_place_of(digest);
        let mut insert = |path, node| loaded.tree.insert(path, node).map_err(malformed);
        let base = match self.read_tree(digest, &mut insert)? {
            Form::Whole => digest,
            Form::Delta { base, delta } => {
                self.read_whole_tree(base, &mut insert)?;
                loaded.changed_since_base = delta.keys().cloned().collect();
                loaded.tree.apply(delta).map_err(malformed)?;
                base
            }
        };
        loaded.base = Some(base);
        Ok(loaded)
    }

    /// The objects that `trees` need: the trees, their bases and their files. Each base is read once.
    pub(crate) fn needed_by(&self, trees: HashSet<Digest>) -> Result<HashSet<Digest>> {
        let mut needed = trees.clone();
        // For each base, the paths that all of its deltas replace.
        let mut replaced_paths = HashMap::<Digest, HashSet<GuestPath>>::new();
        for &tree in &trees {
            let form = self.read_tree(tree, |_, node| {
                needed.extend(node.content());
                Ok(())
            })?;
            if let Form::Delta { base, delta } = form {
                needed.extend(delta.values().flatten().filter_map(Node::content));
                let replaced = replaced_paths
                    .entry(base)
                    .or_insert_with(|| delta.keys().cloned().collect());
                replaced.retain(|path| delta.contains_key(path));
            }
        }
        for (base, replaced) in replaced_paths.into_iter().filter(|(base, _)| !trees.contains(base)) {
            needed.insert(base);
            self.read_whole_tree(base, |path, node| {
                needed.extend(node.content().filter(|_| !replaced.contains(&path)));
                Ok(())
            })?;
        }
        Ok(needed)
    }

    fn read_whole_tree(&self, digest: Digest, consume: impl FnMut(GuestPath, Node) -> Result<()>) -> Result<()> {
        match self.read_tree(digest, consume)? {
            Form::Whole => Ok(()),
            Form::Delta { .. } => Err(corrupt("the base of a delta is another delta")),
        }
    }

    /// Passes a whole tree's paths to `consume`, or returns a delta.
    fn read_tree(&self, digest: Digest, mut consume: impl FnMut(GuestPath, Node) -> Result<()>) -> Result<Form> {
        let mut form = Form::Whole;
        self.for_each_line(digest, |line| {
            match &mut form {
                Form::Whole if line.starts_with(b"{") => {
                    let DeltaHeader { base } = serde_json::from_slice(line).map_err(corrupt)?;
                    let delta = TreeDelta::new();
                    form = Form::Delta { base, delta };
                }
                Form::Whole => {
                    let (path, node) = serde_json::from_slice(line).map_err(corrupt)?;
                    consume(path, node)?;
                }
                Form::Delta { delta, .. } => {
                    let (path, node) = serde_json::from_slice(line).map_err(corrupt)?;
                    delta.insert(path, node);
                }
            }
            Ok(())
        })?;
        Ok(form)
    }

    /// The checksum comes first, so that damage is reported as such and not as a malformed line.
    fn for_each_line(&self, digest: Digest, mut consume: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut line = Vec::new();
        let mut consumed = Ok(());
        self.stream(digest, |chunk| {
            for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
                line.extend_from_slice(piece);
                if line.ends_with(b"\n") {
                    if consumed.is_ok() {
                        consumed = consume(&line);
                    }
                    line.clear();
                }
            }
            Ok(())
        })?;
        consumed
    }
}
