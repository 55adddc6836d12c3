//! What `.gitignore` files leave out.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sandkit_core::GuestPath;

use crate::{git, paths};

pub(crate) const GITIGNORE: &str = ".gitignore";
/// How many bytes of a guest's patterns count in one tree, since compiling them is the host's work.
pub(crate) const MAX_GITIGNORE_BYTES: u64 = 128 * 1024;
/// What each `.gitignore` counts for against that limit, besides its patterns.
const BYTES_PER_FILE: usize = 128;

/// The rules for one tree. Paths are relative to its root.
#[derive(Default)]
pub(crate) struct Ignores {
    by_folder: HashMap<GuestPath, FolderRules>,
    /// The lengths of the keys of `by_folder`, so that a deep path does not cost a lookup for each of its folders.
    folder_lengths: BTreeSet<usize>,
    guest_bytes: u64,
}

#[derive(Default)]
struct FolderRules {
    gitignore: Option<Gitignore>,
    /// For the tree's root and for a nested repository: what applies in place of the tree's rules further up.
    outer_rules: Option<OuterRules>,
}

/// Rules from outside a folder, highest precedence first. Each comes with the path from the rules' own folder to that one.
type OuterRules = Vec<(PathBuf, Gitignore)>;

impl Ignores {
    /// The rules that git would apply to the host's `folder` from outside it. Blocks.
    pub(crate) fn of_enclosing_repository(folder: &Path) -> Self {
        let mut ignores = Self::default();
        ignores.add_repository("".into(), Some(folder));
        ignores
    }

    /// Makes `folder` a repository of its own, as a submodule is, in which no rule from further up applies. If the host
    /// has that repository, at `host_folder`, its exclude files apply. Blocks.
    pub(crate) fn add_repository(&mut self, folder: GuestPath, host_folder: Option<&Path>) {
        self.rules_of(folder).outer_rules = Some(host_folder.map(Self::outer_rules_of).unwrap_or_default());
    }

    fn rules_of(&mut self, folder: GuestPath) -> &mut FolderRules {
        self.folder_lengths.insert(folder.as_bytes().len());
        self.by_folder.entry(folder).or_default()
    }

    fn outer_rules_of(folder: &Path) -> OuterRules {
        let Some(repository) = repository_of(folder) else {
            return Vec::new();
        };
        let read = |file: PathBuf| compile(&std::fs::read(file).unwrap_or_default());
        let relative_root = |from: &Path| folder.strip_prefix(from).unwrap_or(folder).to_owned();
        let above = folder
            .ancestors()
            .skip(1)
            .take_while(|above| above.starts_with(repository));
        let mut outer_rules: Vec<_> = above
            .map(|above| (relative_root(above), read(above.join(GITIGNORE))))
            .collect();
        // Only git knows where the exclude files are in a linked work tree, or where the repository has settings of
        // its own.
        let ask_git = |args: [&str; 3]| {
            let path = git::command(repository)
                .args(args)
                .output()
                .and_then(git::stdout_if_success)
                .ok()?;
            Some(repository.join(paths::to_host(&path.trim_ascii_end().into()).ok()?))
        };
        let repository_excludes =
            ask_git(["rev-parse", "--git-path", "info/exclude"]).or(Some(repository.join(".git/info/exclude")));
        let global_excludes =
            ask_git(["config", "--path", "core.excludesFile"]).or_else(ignore::gitignore::gitconfig_excludes_path);
        outer_rules.extend(
            [repository_excludes, global_excludes]
                .into_iter()
                .flatten()
                .map(|file| (relative_root(repository), read(file))),
        );
        // A folder that the repository ignores is no part of it.
        let ignores_root = |(relative_root, rules): &(PathBuf, Gitignore)| {
            relative_root.file_name().is_some() && rules.matched_path_or_any_parents(relative_root, true).is_ignore()
        };
        if outer_rules.iter().any(ignores_root) {
            outer_rules.clear();
        }
        outer_rules
    }

    /// Adds a guest's `.gitignore` for `folder`, unless that would exceed `MAX_GITIGNORE_BYTES`. Blocks.
    pub(crate) fn add(&mut self, folder: GuestPath, content: &[u8]) {
        let patterns = content
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.starts_with(b"#"));
        let guest_bytes = self.guest_bytes + (BYTES_PER_FILE + patterns.map(<[u8]>::len).sum::<usize>()) as u64;
        if guest_bytes <= MAX_GITIGNORE_BYTES {
            self.guest_bytes = guest_bytes;
            self.add_unlimited(folder, content);
        }
    }

    /// Adds a `.gitignore` of any size. The user's own file has no limit, since it may be all that keeps a secret
    /// out. Blocks.
    pub(crate) fn add_unlimited(&mut self, folder: GuestPath, content: &[u8]) {
        self.rules_of(folder).gitignore = Some(compile(content));
    }

    /// Whether `path` itself is left out, as git's own folder is. The folders above it are not considered.
    pub(crate) fn excludes(&self, path: &GuestPath, is_folder: bool) -> bool {
        if paths::is_in_git(path) {
            return true;
        }
        let bytes = path.as_bytes();
        let is_folder_length = |length: &&usize| **length == 0 || bytes[**length] == b'/';
        for &length in self.folder_lengths.range(..bytes.len()).rev().filter(is_folder_length) {
            let (folder, below) = bytes.split_at(length);
            let Some(FolderRules { gitignore, outer_rules }) = self.by_folder.get(&folder.into()) else {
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

pub(crate) fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

pub(crate) fn repository_of(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|above| is_repository(above))
}

/// As in git, a malformed pattern matches nothing.
fn compile(content: &[u8]) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(content).trim_start_matches('\u{feff}').lines() {
        // The crate `ignore` reads `{a,b}` as alternatives and git does not, so each brace gets exactly one backslash.
        let unescaped = line.replace(r"\{", "{").replace(r"\}", "}");
        let literal = unescaped.replace('{', r"\{").replace('}', r"\}");
        builder.add_line(None, &literal).ok();
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
