//! How one tree differs from another.

use sandkit_core::{Difference, DifferenceKind, GuestPath};

use crate::tree::{Content, Node, Tree};

/// Sessions keep their state under this name, and that is no change of the workload's.
const OWN_FILES: &[u8] = b"/tmp/.sandkit-";

pub(crate) fn between(old: &Tree, new: &Tree) -> Vec<Difference> {
    let (mut found, mut ahead) = (Vec::new(), vec![(GuestPath::from("/"), Some(old.root()), new.root())]);
    while let Some((path, before, after)) = ahead.pop() {
        let (old_names, new_names) = (before.and_then(|node| node.names().ok()), after.names().ok());
        for (name, inode) in new_names.into_iter().flatten() {
            let before = old_names
                .and_then(|names| names.get(name))
                .map(|inode| old.node(*inode));
            ahead.push((path.join(name.as_slice()), before, new.node(*inode)));
        }
        if let Some((old_names, new_names)) = old_names.zip(new_names) {
            let deleted = old_names.keys().filter(|name| !new_names.contains_key(*name));
            found.extend(deleted.map(|name| Difference::new(DifferenceKind::Deleted, path.join(name.as_slice()))));
        }
        match before {
            None => found.push(Difference::new(DifferenceKind::Added, path)),
            Some(before) if !is_same(before, after) => found.push(Difference::new(DifferenceKind::Changed, path)),
            Some(_) => {}
        }
    }
    found.retain(|difference| !difference.path.as_bytes().starts_with(OWN_FILES));
    found
}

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
