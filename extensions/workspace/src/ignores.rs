//! What `.gitignore` files leave out.

use std::collections::HashMap;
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
    by_folder: HashMap<GuestPath, Gitignore>,
    /// The rules of the repository that contains the tree, highest precedence first. Each comes with the path from
    /// the rules' own folder to the tree's root.
    outer_rules: Vec<(PathBuf, Gitignore)>,
    guest_bytes: u64,
}

impl Ignores {
    /// The rules that git would apply to the host's `folder` from outside it. Blocks.
    pub(crate) fn of_enclosing_repository(folder: &Path) -> Self {
        let Some(repository) = repository_of(folder) else {
            return Self::default();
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
            Self::default()
        } else {
            Self {
                outer_rules,
                ..Self::default()
            }
        }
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
        self.by_folder.insert(folder, compile(content));
    }

    /// Whether `path` itself is left out, as git's own folder is. The folders above it are not considered.
    pub(crate) fn excludes(&self, path: &GuestPath, is_folder: bool) -> bool {
        let lossy = |path: &GuestPath| PathBuf::from(&*String::from_utf8_lossy(path.as_bytes()));
        let inside = paths::ancestors(path).rev().chain(["".into()]).filter_map(|folder| {
            let rules = self.by_folder.get(&folder)?;
            Some((lossy(&paths::relative(path, &folder)?), rules))
        });
        let outer_rules = self
            .outer_rules
            .iter()
            .map(|(relative_root, rules)| (relative_root.join(lossy(path)), rules));
        let mut verdicts = inside
            .chain(outer_rules)
            .map(|(path, rules)| rules.matched(path, is_folder));
        paths::is_in_git(path)
            || verdicts
                .find(|verdict| !verdict.is_none())
                .is_some_and(|verdict| verdict.is_ignore())
    }

    /// The outermost of the file `path` and its folders that is left out.
    pub(crate) fn excluded_part(&self, path: &GuestPath) -> Option<GuestPath> {
        let folder = paths::ancestors(path).find(|folder| self.excludes(folder, true));
        folder.or_else(|| self.excludes(path, false).then(|| path.clone()))
    }
}

pub(crate) fn repository_of(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|above| above.join(".git").exists())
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
