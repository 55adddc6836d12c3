//! Finds the files and links that differ between two trees, less the new ones that git would ignore.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::{Path, PathBuf};

use sandkit_core::{Difference, DifferenceKind, GuestPath, Result};

use crate::ignores::{self, GITIGNORE, Ignores, MAX_GITIGNORE_BYTES, is_repository, outer_rules_of};
use crate::node::Node;
use crate::objects::{Digest, Objects};
use crate::paths;
use crate::tree::Tree;

/// What becomes of one file or link.
#[derive(Clone, PartialEq)]
pub(crate) struct Edit {
    pub(crate) path: GuestPath,
    pub(crate) old: Option<Node>,
    pub(crate) new: Option<Node>,
}

impl Edit {
    /// The edit from `old` to `new`, unless git would see no change.
    pub(crate) fn between(path: &GuestPath, old: Option<&Node>, new: Option<&Node>) -> Option<Self> {
        (!is_same_for_git(old, new)).then(|| Self {
            path: path.clone(),
            old: old.cloned(),
            new: new.cloned(),
        })
    }

    pub(crate) fn describe(&self) -> Difference {
        let kind = match (&self.old, &self.new) {
            (None, _) => DifferenceKind::Added,
            (_, None) => DifferenceKind::Deleted,
            _ => DifferenceKind::Changed,
        };
        Difference::new(kind, self.path.clone())
    }
}

/// Whether both sides have the same content and execute bit, or both are absent.
pub(crate) fn is_same_for_git(old: Option<&Node>, new: Option<&Node>) -> bool {
    match (old, new) {
        (Some(old), Some(new)) => old.has_same_content(new) && old.is_executable() == new.is_executable(),
        _ => old == new,
    }
}

/// Every difference between two trees' files and links, ignored or not, in the order of their paths.
pub(crate) fn all_edits(old: &Tree, new: &Tree) -> Vec<Edit> {
    let added = new.iter().filter(|(path, _)| old.get(path).is_none());
    let mut edits: Vec<_> = (old.iter().chain(added))
        .filter_map(|(path, _)| Edit::between(path, old.get_file_or_link(path), new.get_file_or_link(path)))
        .collect();
    edits.sort_unstable_by(|a, b| a.path.cmp(&b.path));
    edits
}

#[derive(Clone)]
pub(crate) struct Changes {
    pub(crate) edits: Vec<Edit>,
    pub(crate) left_out: BTreeSet<GuestPath>,
}

impl Changes {
    /// Compares two trees. The ignore rules of the repositories in and around the folder `host` apply too. Blocks.
    pub(crate) fn between(objects: &Objects, old: &Tree, new: &Tree, host: Option<&Path>) -> Result<Self> {
        Self::select(all_edits(old, new), objects, old, new, host)
    }

    /// Like [`between`](Self::between), for `candidates` in place of the trees' own differences.
    pub(crate) fn select(
        candidates: Vec<Edit>,
        objects: &Objects,
        old: &Tree,
        new: &Tree,
        host: Option<&Path>,
    ) -> Result<Self> {
        let mut rules = TreeIgnores::load(objects, old, new, host)?;
        let is_new = |edit: &Edit| edit.old.is_none() && old.get_file_or_link(&edit.path).is_none();
        let mut edits = Vec::new();
        let mut ignored = Vec::new();
        let mut left_out = BTreeSet::new();
        for edit in candidates {
            // Nothing in `.git` is ever an edit. As in git, ignore rules apply only to new files.
            if paths::is_in_git(&edit.path) {
                left_out.extend(rules.excluded_part(&edit.path));
            } else if is_new(&edit) && rules.excluded_part(&edit.path).is_some() {
                ignored.push(edit);
            } else {
                edits.push(edit);
            }
        }
        let mut moved = HashSet::new();
        if !ignored.is_empty() && edits.iter().any(|edit| edit.new.is_none()) {
            moved = find_moved(
                &edits,
                &ignored,
                &mut TreeIgnores::load(objects, old, old, host)?,
                &mut rules,
            );
        }
        for edit in ignored {
            if moved.contains(&edit.path) {
                edits.push(edit);
            } else {
                left_out.extend(rules.excluded_part(&edit.path));
            }
        }
        edits.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(Self { edits, left_out })
    }
}

/// Whether the trees differ at a path that git tracks or would not ignore. `tracked` is the tree that git has. Blocks.
pub(crate) fn has_change_that_git_sees(
    objects: &Objects,
    tracked: &Tree,
    old: &Tree,
    new: &Tree,
    host: Option<&Path>,
) -> Result<bool> {
    let mut rules = TreeIgnores::load(objects, tracked, new, host)?;
    let mut old_rules = TreeIgnores::load(objects, tracked, old, host)?;
    Ok(new.paths_changed_since(old).any(|path| {
        // A deleted folder takes its own `.gitignore` with it, so a deleted path is judged by the old rules.
        let (rules, tree) = if new.get(path).is_some() {
            (&mut rules, new)
        } else {
            (&mut old_rules, old)
        };
        // As in git, a folder is nothing by itself.
        let is_file = old.get_file_or_link(path).or(tree.get_file_or_link(path)).is_some();
        let is_tracked = tracked.get_file_or_link(path).is_some() && !paths::is_in_git(path);
        is_file && (is_tracked || rules.excluded_part(path).is_none())
    }))
}

/// The `ignored` new files to which a file that `edits` deletes has moved. Leaving such a file out would delete its
/// content from the host.
///
/// A move is known by the content. A file that was also edited is known by its name, if that name is that of a
/// force-added file or of only one ignored file.
fn find_moved(
    edits: &[Edit],
    ignored: &[Edit],
    old_rules: &mut TreeIgnores<'_>,
    new_rules: &mut TreeIgnores<'_>,
) -> HashSet<GuestPath> {
    let deletions = || edits.iter().filter(|edit| edit.new.is_none());
    let force_added: HashSet<_> = deletions()
        .filter_map(|edit| {
            old_rules
                .ignored_suffix(&edit.path)
                .or_else(|| new_rules.ignored_suffix(&edit.path))
        })
        .collect();
    let (mut moved, mut others): (Vec<_>, Vec<_>) = ignored.iter().partition(|edit| {
        new_rules
            .ignored_suffix(&edit.path)
            .is_some_and(|suffix| force_added.contains(&suffix))
    });

    let mut unwritten: HashSet<_> = deletions().filter_map(|edit| content_of(edit.old.as_ref())).collect();
    for digest in edits
        .iter()
        .chain(moved.iter().copied())
        .filter_map(|edit| content_of(edit.new.as_ref()))
    {
        unwritten.remove(&digest);
    }
    // One copy of each content is enough, and the likeliest is one that has a deleted file's name.
    let deleted_names: HashSet<_> = deletions().map(|edit| edit.path.file_name()).collect();
    others.sort_by_cached_key(|edit| !deleted_names.contains(&edit.path.file_name()));
    moved.extend(others.extract_if(.., |edit| {
        content_of(edit.new.as_ref()).is_some_and(|digest| unwritten.remove(&digest))
    }));

    let mut by_name = HashMap::<_, Vec<_>>::new();
    for edit in others {
        by_name.entry(edit.path.file_name()).or_default().push(edit);
    }
    for deletion in deletions() {
        if content_of(deletion.old.as_ref()).is_some_and(|digest| unwritten.contains(&digest))
            && let Some(&[only]) = by_name.get(&deletion.path.file_name()).map(Vec::as_slice)
        {
            moved.push(only);
        }
    }
    moved.into_iter().map(|edit| edit.path.clone()).collect()
}

/// The digest of a file that is not empty, or of a link's target.
fn content_of(node: Option<&Node>) -> Option<Digest> {
    match node? {
        Node::File { size: 1.., sha256, .. } => Some(*sha256),
        Node::Link { target } => Digest::of(target.as_bytes()).ok(),
        _ => None,
    }
}

/// The ignore rules in the tree `new`. The tree `old` tells which of the host's nested repositories the workspace has.
struct TreeIgnores<'a> {
    ignores: Ignores,
    old: &'a Tree,
    new: &'a Tree,
    host: Option<&'a Path>,
    /// For each folder seen so far, the outermost excluded folder at or above it.
    excluded_folders: HashMap<GuestPath, Option<GuestPath>>,
}

impl<'a> TreeIgnores<'a> {
    fn load(objects: &Objects, old: &'a Tree, new: &'a Tree, host: Option<&'a Path>) -> Result<Self> {
        let mut ignores = host.map(ignores::of_enclosing_repository).unwrap_or_default();
        for (path, node) in new.iter() {
            if let Node::File { size, sha256, .. } = node
                && *size <= MAX_GITIGNORE_BYTES
                && path.file_name().is_some_and(|name| name == GITIGNORE)
            {
                ignores.add(paths::parent(path), &objects.read(*sha256)?);
            }
        }
        Ok(Self {
            ignores,
            old,
            new,
            host,
            excluded_folders: HashMap::from([("".into(), None)]),
        })
    }

    /// The outermost of the file `path` and its folders that is left out.
    fn excluded_part(&mut self, path: &GuestPath) -> Option<GuestPath> {
        let unseen: Vec<_> = paths::ancestors(path)
            .rev()
            .take_while(|folder| !self.excluded_folders.contains_key(folder))
            .collect();
        for folder in unseen.into_iter().rev() {
            let excluded = self.enter(&folder);
            self.excluded_folders.insert(folder, excluded);
        }
        let excluded_folder = self.excluded_folders[&paths::parent(path)].clone();
        excluded_folder.or_else(|| self.ignores.excludes(path, false).then(|| path.clone()))
    }

    /// The end of an ignored file's path, from the name that is left out: `build/out` for `app/build/out`.
    fn ignored_suffix(&mut self, path: &GuestPath) -> Option<GuestPath> {
        paths::relative(path, &paths::parent(&self.excluded_part(path)?))
    }

    /// Notes whether `folder` is a repository, and returns the outermost excluded folder at or above it.
    fn enter(&mut self, folder: &GuestPath) -> Option<GuestPath> {
        if let Some(host_folder) = self.host_repository_at(folder) {
            // The workspace has this submodule or nested repository, whatever the rules further up say.
            self.ignores.add_repository(folder, outer_rules_of(&host_folder));
            return None;
        }
        let above = self.excluded_folders[&paths::parent(folder)].clone();
        let excluded = above.or_else(|| self.ignores.excludes(folder, true).then(|| folder.clone()));
        if excluded.is_none() && self.new.get(&folder.join(".git")).is_some() {
            self.ignores.add_repository(folder, Vec::new());
        }
        excluded
    }

    /// The host's repository at `folder`, if the workspace started with files from there.
    fn host_repository_at(&self, folder: &GuestPath) -> Option<PathBuf> {
        if self.old.get(folder).is_none() || paths::is_in_git(folder) {
            return None;
        }
        let host_folder = self.host?.join(paths::to_host(folder).ok()?);
        let has_files = || self.old.under(folder).any(|(_, node)| !node.is_folder());
        (is_repository(&host_folder) && has_files()).then_some(host_folder)
    }
}
