//! Lists the differences between two trees.

use sandkit_core::{Difference, DifferenceKind, GuestPath};

use crate::tree::{Content, Node, Tree};

/// The prefix of the paths at which sessions keep their state. Those files are no change by the workload.
const SANDKIT_FILE_PREFIX: &[u8] = b"/tmp/.sandkit-";

/// What was added, changed and deleted from `old` to `new`. A deleted folder is listed without its contents.
pub fn between(old: &Tree, new: &Tree) -> Vec<Difference> {
    let mut differences = Vec::new();
    let mut pending = vec![(GuestPath::from("/"), Some(old.root()), new.root())];
    while let Some((path, before, after)) = pending.pop() {
        let old_names = before.and_then(|node| node.names().ok());
        let new_names = after.names().ok();
        for (name, inode) in new_names.into_iter().flatten() {
            let before = old_names
                .and_then(|names| names.get(name))
                .map(|inode| old.node(*inode));
            pending.push((path.join(name.as_slice()), before, new.node(*inode)));
        }
        if let Some((old_names, new_names)) = old_names.zip(new_names) {
            let deleted = old_names.keys().filter(|name| !new_names.contains_key(*name));
            differences
                .extend(deleted.map(|name| Difference::new(DifferenceKind::Deleted, path.join(name.as_slice()))));
        }
        match before {
            None => differences.push(Difference::new(DifferenceKind::Added, path)),
            Some(before) if !is_same(before, after) => differences.push(Difference::new(DifferenceKind::Changed, path)),
            Some(_) => {}
        }
    }
    differences.retain(|difference| !difference.path.as_bytes().starts_with(SANDKIT_FILE_PREFIX));
    differences
}

/// Compares kind, content and mode, but not times. A folder's entries are compared separately.
fn is_same(before: &Node, after: &Node) -> bool {
    let has_same_content = match (&before.content, &after.content) {
        (Content::File(before), Content::File(after)) => before == after,
        (Content::Link(before), Content::Link(after)) => before == after,
        (Content::Device(before), Content::Device(after)) => before == after,
        (Content::Folder(_), Content::Folder(_)) => true,
        _ => false,
    };
    has_same_content && before.mode == after.mode
}
