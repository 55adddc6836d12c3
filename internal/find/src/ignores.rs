//! What `.gitignore` files leave out.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

pub use crate::ignore_rules::Rules;

/// The name of a file of ignore rules.
pub const GITIGNORE: &str = ".gitignore";
/// How many bytes of a guest's patterns count in one tree, since compiling them takes time and memory.
pub const MAX_GITIGNORE_BYTES: u64 = 128 * 1024;
/// What each `.gitignore` counts for against that limit, besides its patterns.
const BYTES_PER_FILE: usize = 128;

/// The rules for one tree. Paths are relative to its root.
#[derive(Debug, Default)]
pub struct Ignores {
    by_folder: HashMap<Vec<u8>, FolderRules>,
    /// The lengths of the keys of `by_folder`, so that a deep path does not cost a lookup for each of its folders.
    folder_lengths: BTreeSet<usize>,
    guest_bytes: u64,
}

#[derive(Debug, Default)]
struct FolderRules {
    gitignore: Option<Rules>,
    /// For the tree's root and for a nested repository: what applies in place of the tree's rules further up.
    outer_rules: Option<OuterRules>,
}

/// Rules from outside a folder, highest precedence first. Each comes with the path from the rules' own folder to that
/// folder.
pub type OuterRules = Vec<(PathBuf, Rules)>;

impl Ignores {
    /// Makes `folder` a repository of its own, as a submodule is, in which `outer_rules` replace the rules further up.
    pub fn add_repository(&mut self, folder: impl AsRef<[u8]>, outer_rules: OuterRules) {
        self.rules_of(folder.as_ref()).outer_rules = Some(outer_rules);
    }

    fn rules_of(&mut self, folder: &[u8]) -> &mut FolderRules {
        self.folder_lengths.insert(folder.len());
        self.by_folder.entry(folder.to_vec()).or_default()
    }

    /// Adds a guest's `.gitignore` for `folder`, unless that would exceed `MAX_GITIGNORE_BYTES`.
    pub fn add(&mut self, folder: impl AsRef<[u8]>, content: &[u8]) {
        let patterns = content
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.starts_with(b"#"));
        let guest_bytes = self.guest_bytes + (BYTES_PER_FILE + patterns.map(<[u8]>::len).sum::<usize>()) as u64;
        if guest_bytes <= MAX_GITIGNORE_BYTES {
            self.guest_bytes = guest_bytes;
            self.add_unlimited(folder, content);
        }
    }

    /// Adds a `.gitignore` of any size. The user's own file has no limit, since it may be all that keeps a secret out.
    pub fn add_unlimited(&mut self, folder: impl AsRef<[u8]>, content: &[u8]) {
        self.rules_of(folder.as_ref()).gitignore = Some(Rules::compile(content));
    }

    /// Whether `path` itself is left out, as git's own folder is. The folders above it are not considered.
    pub fn excludes(&self, path: impl AsRef<[u8]>, is_folder: bool) -> bool {
        let path = path.as_ref();
        if is_in_git(path) {
            return true;
        }
        let is_folder_length = |length: &&usize| **length == 0 || path[**length] == b'/';
        for &length in self.folder_lengths.range(..path.len()).rev().filter(is_folder_length) {
            let (folder, below) = path.split_at(length);
            let Some(FolderRules { gitignore, outer_rules }) = self.by_folder.get(folder) else {
                continue;
            };
            let below = String::from_utf8_lossy(below.strip_prefix(b"/").unwrap_or(below));
            let own_verdict = gitignore.iter().map(|rules| rules.matched(&*below, is_folder));
            let outer_verdicts = (outer_rules.iter().flatten())
                .map(|(relative_root, rules)| rules.matched(relative_root.join(&*below), is_folder));
            match own_verdict.chain(outer_verdicts).find(|verdict| !verdict.is_none()) {
                Some(verdict) => return verdict.is_ignore(),
                None if outer_rules.is_some() => break,
                None => {}
            }
        }
        false
    }
}

/// Whether some file system would take one of the names in `path` for `.git`.
pub fn is_in_git(path: impl AsRef<[u8]>) -> bool {
    // HFS+ ignores these characters. NTFS ignores an alternate data stream's name and trailing dots and spaces,
    // and has 8.3 short names such as `GIT~1`.
    let is_invisible =
        |c| matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let names = path.as_ref().split(|byte| matches!(byte, b'/' | b'\\'));
    // The first byte rules most names out, which spares decoding them.
    let mut candidates = names.filter(|name| matches!(name, [b'.' | b'g' | b'G' | 0x80.., ..]));
    candidates.any(|name| {
        let name = String::from_utf8_lossy(name).replace(is_invisible, "");
        let name = name.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']);
        name.eq_ignore_ascii_case(".git") || name.eq_ignore_ascii_case("git~1")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_git_is_known() {
        for path in [
            ".git",
            "a/.GIT/hooks",
            ".git. /x",
            "GIT~1/x",
            ".g\u{200c}it/x",
            ".git::$INDEX_ALLOCATION/x",
            r"a\.git",
            "\u{feff}.git",
        ] {
            assert!(is_in_git(path), "{path}");
        }
        for path in [".gitignore", ".github/x", "git/x", "a.git"] {
            assert!(!is_in_git(path), "{path}");
        }
    }
}
