//! What `.gitignore` files leave out.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sandkit_core::GuestPath;

use crate::{git, paths};

pub(crate) const GITIGNORE: &str = ".gitignore";
/// How many bytes of a guest's patterns count in one tree, since compiling them is the host's work.
pub(crate) const MAX_GITIGNORE: u64 = 128 * 1024;
/// What each file counts for besides its patterns.
const OVERHEAD: usize = 128;

/// The rules for one tree. Paths are relative to its root.
#[derive(Default)]
pub(crate) struct Ignores {
    by_folder: HashMap<GuestPath, Gitignore>,
    /// Those of the repository around the tree, strongest first, each with the way from there to the root.
    around: Vec<(PathBuf, Gitignore)>,
    spent: u64,
}

impl Ignores {
    /// The rules that git would apply to the host's `folder` from outside it. Blocks.
    pub(crate) fn around(folder: &Path) -> Self {
        let Some(repository) = repository_of(folder) else {
            return Self::default();
        };
        let read = |file: PathBuf| compile(&std::fs::read(file).unwrap_or_default());
        let way = |from: &Path| folder.strip_prefix(from).unwrap_or(folder).to_owned();
        let above = folder
            .ancestors()
            .skip(1)
            .take_while(|above| above.starts_with(repository));
        let mut around: Vec<_> = above.map(|above| (way(above), read(above.join(GITIGNORE)))).collect();
        // Only git knows these in a linked work tree, or where the repository has settings of its own.
        let ask = |args: [&str; 3]| {
            let path = git::command(repository)
                .args(args)
                .output()
                .and_then(git::answer)
                .ok()?;
            Some(repository.join(paths::to_host(&path.trim_ascii_end().into()).ok()?))
        };
        let own = ask(["rev-parse", "--git-path", "info/exclude"]).or(Some(repository.join(".git/info/exclude")));
        let users = ask(["config", "--path", "core.excludesFile"]).or_else(ignore::gitignore::gitconfig_excludes_path);
        around.extend(
            [own, users]
                .into_iter()
                .flatten()
                .map(|file| (way(repository), read(file))),
        );
        // A folder that the repository ignores is no part of it.
        let disowns = |(way, rules): &(PathBuf, Gitignore)| {
            way.file_name().is_some() && rules.matched_path_or_any_parents(way, true).is_ignore()
        };
        if around.iter().any(disowns) {
            Self::default()
        } else {
            Self {
                around,
                ..Self::default()
            }
        }
    }

    /// Takes the `.gitignore` that a guest has in `folder`, if there is room for it. Blocks.
    pub(crate) fn add(&mut self, folder: GuestPath, content: &[u8]) {
        let patterns = content
            .split(|byte| *byte == b'\n')
            .filter(|line| !line.starts_with(b"#"));
        let spent = self.spent + (OVERHEAD + patterns.map(<[u8]>::len).sum::<usize>()) as u64;
        if spent <= MAX_GITIGNORE {
            self.spent = spent;
            self.add_users_own(folder, content);
        }
    }

    /// Takes one of any size, since it may be all that keeps a secret out. Blocks.
    pub(crate) fn add_users_own(&mut self, folder: GuestPath, content: &[u8]) {
        self.by_folder.insert(folder, compile(content));
    }

    /// Whether `path` itself is left out, as git's own folder is. The folders above it are not considered.
    pub(crate) fn excludes(&self, path: &GuestPath, is_folder: bool) -> bool {
        let lossy = |path: &GuestPath| PathBuf::from(&*String::from_utf8_lossy(path.as_bytes()));
        let inside = paths::ancestors(path).rev().chain(["".into()]).filter_map(|folder| {
            let rules = self.by_folder.get(&folder)?;
            Some((lossy(&paths::relative(path, &folder)?), rules))
        });
        let around = self.around.iter().map(|(way, rules)| (way.join(lossy(path)), rules));
        let mut verdicts = inside.chain(around).map(|(path, rules)| rules.matched(path, is_folder));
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
        // Git has no alternatives in braces.
        let literal = ['{', '}'].iter().fold(line.to_owned(), |line, brace| {
            line.replace(&format!("\\{brace}"), &brace.to_string())
                .replace(*brace, &format!("\\{brace}"))
        });
        builder.add_line(None, &literal).ok();
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
