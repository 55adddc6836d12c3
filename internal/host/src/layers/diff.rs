//! Compares two states of a sandbox's files, each of which is changes to the same image.

use std::collections::{BTreeMap, BTreeSet};

use sandkit_core::{Difference, DifferenceKind};
use sandkit_protocol::layer::Candidate;

use super::changes::{Changes, Entry, LayerPath, Node};

/// Starts the paths of a session's state files.
const AGENT_PREFIX: &[u8] = b"/tmp/.sandkit-";

/// What a sandbox has at each path that counts.
type View<'a> = BTreeMap<&'a LayerPath, &'a Entry>;

pub(crate) struct Comparison {
    pub(crate) old: Changes,
    pub(crate) new: Changes,
    /// The folders that sandkit made for the sandbox, such as mount points and the work folder.
    pub(crate) provided_folders: Vec<LayerPath>,
    /// What `new` leaves out. A pipe or a socket among these is a deletion there.
    pub(crate) left_out: Vec<LayerPath>,
}

impl Comparison {
    /// What must be known of the image for [`differences`](Self::differences).
    pub(crate) fn image_paths_for_diff(&self) -> Vec<Candidate> {
        // The contents of a deleted folder are not listed.
        self.image_paths(Entry::is_folder)
    }

    /// What must be known of the image for [`layer_back_to_old`](Self::layer_back_to_old).
    pub(crate) fn image_paths_for_rollback(&self) -> Vec<Candidate> {
        let mut candidates = self.image_paths(|_| true);
        // Where a state has no entry for a folder above, the folder's time and mode are the image's.
        let parents = self.old.0.keys().chain(self.new.0.keys()).filter_map(LayerPath::parent);
        let missing: BTreeSet<_> = parents.filter(|parent| self.old.get(parent).is_none()).collect();
        candidates.extend(missing.into_iter().map(|parent| Candidate::Written(parent.into())));
        candidates
    }

    /// The paths at which only one state shows the image, each with its subtree if that state `needs_subtree`.
    fn image_paths(&self, needs_subtree: impl Fn(&Entry) -> bool) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (state, other) in [(&self.old, &self.new), (&self.new, &self.old)] {
            for (path, entry) in &state.0 {
                let counterpart = other.get(path);
                if entry.hides_lower_children()
                    && needs_subtree(entry)
                    && !counterpart.is_some_and(Entry::hides_lower_children)
                {
                    candidates.push(Candidate::Subtree(path.clone().into()));
                } else if counterpart.is_none() {
                    candidates.push(Candidate::Written(path.clone().into()));
                }
            }
        }
        candidates
    }

    /// The differences from `old` to `new`. A folder that sandkit provided does not count as added.
    pub(crate) fn differences(&self, image: &Changes) -> Vec<Difference> {
        let [old, new] = [&self.old, &self.new].map(|state| view(state, image));
        let is_folder_in = |view: &View, path: &LayerPath| view.get(path).is_some_and(|entry| entry.is_folder());
        let difference_at = |path: &LayerPath| {
            let kind = match (old.get(path), new.get(path)) {
                (Some(before), Some(after)) if before.looks_like(after) => return None,
                (Some(_), Some(_)) => DifferenceKind::Changed,
                (None, Some(after)) if self.is_provided(path, after) => return None,
                (None, _) => DifferenceKind::Added,
                (Some(_), None)
                    if path
                        .parent()
                        .is_some_and(|parent| is_folder_in(&old, &parent) && !is_folder_in(&new, &parent)) =>
                {
                    return None;
                }
                (Some(before), None) if self.is_provided(path, before) && self.new.get(path).is_none() => return None,
                (Some(_), None) => DifferenceKind::Deleted,
            };
            let path = path.to_bytes();
            (!path.starts_with(AGENT_PREFIX)).then(|| Difference::new(kind, path.into()))
        };
        let paths: BTreeSet<_> = old.keys().chain(new.keys()).copied().collect();
        paths.into_iter().filter_map(difference_at).collect()
    }

    /// The layer that, applied to a sandbox in the state `new`, gives the state `old`.
    pub(crate) fn layer_back_to_old(&self, image: &Changes) -> Changes {
        let [wanted, present] = [&self.old, &self.new].map(|state| view(state, image));
        let is_wrong =
            |(path, entry): &(&&LayerPath, &&Entry)| !present.get(*path).is_some_and(|now| now.restores_like(entry));
        let wrong = wanted.iter().filter(is_wrong);
        let mut layer = Changes(wrong.map(|(path, entry)| ((*path).clone(), (*entry).clone())).collect());
        let stays_a_folder = |path: &LayerPath| match (wanted.get(path), present.get(path)) {
            (Some(entry), _) => entry.is_folder(),
            (None, entry) => entry.is_none_or(|entry| self.is_provided(path, entry)),
        };
        let pipes_and_sockets = self.left_out.iter().filter_map(|path| self.new.0.get_key_value(path));
        let existing = present.iter().map(|(path, entry)| (*path, *entry));
        for (path, entry) in existing.chain(pipes_and_sockets.filter(|(_, entry)| entry.is_deleted())) {
            // A folder's deletion takes its content along. On fuse-overlayfs, a look into that folder would revive it.
            let has_parent = path.parent().is_none_or(|parent| stays_a_folder(&parent));
            if has_parent && !wanted.contains_key(path) && !self.is_provided(path, entry) {
                layer.0.insert(path.clone(), Entry::default());
            }
        }
        layer.complete_from(wanted.iter().map(|(path, entry)| (*path, *entry)), |path| {
            wanted.get(path).copied()
        });
        for entry in layer.0.values_mut().filter(|entry| entry.is_folder()) {
            // Each child that must go has a deletion of its own.
            entry.node = Node::Folder { is_opaque: false };
        }
        layer
    }

    fn is_provided(&self, path: &LayerPath, entry: &Entry) -> bool {
        entry.is_folder() && self.provided_folders.iter().any(|folder| folder.starts_with(path))
    }
}

/// What shows when `state` lies over `image`.
fn view<'a>(state: &'a Changes, image: &'a Changes) -> View<'a> {
    let mut view = View::new();
    let mut hiding_folder: Option<&LayerPath> = None;
    let paths: BTreeSet<_> = state.0.keys().chain(image.0.keys()).collect();
    for path in paths {
        hiding_folder = hiding_folder.filter(|&folder| path.starts_with(folder));
        let own = state.get(path);
        let entry = own.or_else(|| image.get(path).filter(|_| hiding_folder.is_none()));
        if own.is_some_and(Entry::hides_lower_children) {
            hiding_folder.get_or_insert(path);
        }
        view.extend(entry.filter(|entry| !entry.is_deleted()).map(|entry| (path, entry)));
    }
    view
}
