//! Chooses the files that a save leaves out when the work folder is larger than a workspace may be.

use std::collections::HashSet;

use sandkit_core::GuestPath;

use crate::node::Node;
use crate::tree::{MAX_BYTES, Tree};

/// The fewest of the `changed` paths to leave out. Each comes with its new size, which is 0 for a deletion.
///
/// A file that is left out keeps its content in the `earlier` tree, so what matters is how much each file has grown.
pub(crate) fn files_to_leave_out<'a>(
    changed: impl Iterator<Item = (&'a GuestPath, u64)>,
    earlier: &Tree,
) -> HashSet<GuestPath> {
    let mut total = earlier.size().as_u64();
    let mut grown = Vec::new();
    for (path, size) in changed {
        let earlier_size = earlier.get(path).map_or(0, Node::size);
        if size > earlier_size {
            grown.push((size - earlier_size, path));
        } else {
            total = total.saturating_sub(earlier_size - size);
        }
    }
    grown.sort_unstable();
    let mut left_out = HashSet::new();
    for (growth, path) in grown {
        total = total.saturating_add(growth);
        if total > MAX_BYTES.as_u64() {
            left_out.insert(path.clone());
        }
    }
    left_out
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::Timestamp;
    use crate::objects::Digest;

    const GIB: u64 = 1 << 30;

    fn left_out(earlier: &[(&str, u64)], present: &[(&str, u64)]) -> Vec<String> {
        let mut tree = Tree::default();
        for &(path, size) in earlier {
            let node = Node::File {
                mode: 0o644,
                modified: Timestamp::default(),
                size,
                sha256: Digest::of(path.as_bytes()).unwrap(),
            };
            tree.insert(path.into(), node).unwrap();
        }
        let files: Vec<_> = present.iter().map(|&(path, size)| (path.into(), size)).collect();
        let paths = files_to_leave_out(files.iter().map(|(path, size)| (path, *size)), &tree);
        let mut names: Vec<_> = paths.iter().map(GuestPath::to_string).collect();
        names.sort();
        names
    }

    #[test]
    fn of_equal_files_only_the_excess_is_left_out() {
        let files = ["a", "b", "c", "d", "e"].map(|name| (name, GIB));
        assert_eq!(left_out(&[], &files), ["e"]);
        assert_eq!(left_out(&[], &files[..4]), [""; 0]);
    }

    #[test]
    fn earlier_content_that_stays_counts() {
        let earlier = [("model", 3 * GIB), ("code", 10)];
        let present = [("model", 3 * GIB), ("code", 20), ("data", 2 * GIB)];
        assert_eq!(left_out(&earlier, &present), ["data"]);
        assert_eq!(left_out(&earlier, &present[1..]), ["data"]);
        assert_eq!(left_out(&earlier, &[("model", 0), ("data", 2 * GIB)]), [""; 0]);
    }

    #[test]
    fn a_size_that_a_guest_makes_up_does_not_overflow() {
        let present = [("a", u64::MAX), ("b", u64::MAX), ("c", 1)];
        assert_eq!(left_out(&[], &present), ["a", "b"]);
    }
}
