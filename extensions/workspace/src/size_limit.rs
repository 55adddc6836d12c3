//! Chooses the files that a save leaves out when the work folder is larger than a workspace may be.

use std::collections::HashSet;

use sandkit_core::GuestPath;

use crate::tree::{MAX_BYTES, Node, Tree};

/// The fewest of `files` to leave out. Each file is a path and its present size.
///
/// A file that is left out keeps its content in the `earlier` tree, and so do the `unreadable` paths. That content
/// counts against the limit too, so what matters is how much each file has grown.
pub(crate) fn files_to_leave_out<'a>(
    files: impl Iterator<Item = (&'a GuestPath, u64)>,
    unreadable: &[GuestPath],
    earlier: &Tree,
) -> HashSet<GuestPath> {
    let earlier_size = |path| earlier.get(path).map_or(0, Node::size);
    let earlier_size_under = |path| earlier.under(path).map(|(_, node)| node.size()).sum::<u64>();
    let mut total: u64 = unreadable
        .iter()
        .map(|path| earlier_size(path) + earlier_size_under(path))
        .sum();
    let mut grown = Vec::new();
    for (path, size) in files {
        let was = earlier.get(path).map_or(0, Node::size);
        total += size.min(was);
        if size > was {
            grown.push((size - was, path));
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
    use crate::objects::Digest;
    use crate::tree::Timestamp;

    const GIB: u64 = 1 << 30;

    fn left_out(earlier: &[(&str, u64)], present: &[(&str, u64)], unreadable: &[&str]) -> Vec<String> {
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
        let unreadable: Vec<_> = unreadable.iter().map(|&path| path.into()).collect();
        let paths = files_to_leave_out(files.iter().map(|(path, size)| (path, *size)), &unreadable, &tree);
        let mut names: Vec<_> = paths.iter().map(GuestPath::to_string).collect();
        names.sort();
        names
    }

    #[test]
    fn of_equal_files_only_the_excess_is_left_out() {
        let files = ["a", "b", "c", "d", "e"].map(|name| (name, GIB));
        assert_eq!(left_out(&[], &files, &[]), ["e"]);
        assert_eq!(left_out(&[], &files[..4], &[]), [""; 0]);
    }

    #[test]
    fn earlier_content_that_stays_counts() {
        let earlier = [("model", 3 * GIB), ("code", 10)];
        let present = [("model", 3 * GIB), ("code", 20), ("data", 2 * GIB)];
        assert_eq!(left_out(&earlier, &present, &[]), ["data"]);
        assert_eq!(left_out(&earlier, &present[1..], &["model"]), ["data"]);
        assert_eq!(left_out(&earlier, &present[1..], &[]), [""; 0]);
    }

    #[test]
    fn a_size_that_a_guest_makes_up_does_not_overflow() {
        let present = [("a", u64::MAX), ("b", u64::MAX), ("c", 1)];
        assert_eq!(left_out(&[], &present, &[]), ["a", "b"]);
    }
}
