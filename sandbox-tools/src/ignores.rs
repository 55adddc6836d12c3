//! What `.gitignore` files leave out.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sandkit_core::GuestPath;

use crate::paths;

pub(crate) const GITIGNORE: &str = ".gitignore";
/// A guest may write one, and compiling its patterns is the host's work.
pub(crate) const MAX_GITIGNORE: u64 = 256 * 1024;

/// The rules for one tree. Paths are relative to its root.
#[derive(Default)]
pub(crate) struct Ignores {
    by_folder: HashMap<GuestPath, Gitignore>,
    /// Those of the repository around the tree, strongest first, each with the way from there to the root.
    around: Vec<(PathBuf, Gitignore)>,
}

impl Ignores {
    /// The rules that git would apply to the host's `folder` from outside it. Blocks.
    pub(crate) fn around(folder: &Path) -> Self {
        let Some(repository) = repository_of(folder) else { return Self::default() };
        let read = |file: PathBuf| compile(&std::fs::read(file).unwrap_or_default());
        let way = |from: &Path| folder.strip_prefix(from).unwrap_or(folder).to_owned();
        let above = folder.ancestors().skip(1).take_while(|above| above.starts_with(repository));
        let mut around: Vec<_> = above.map(|above| (way(above), read(above.join(GITIGNORE)))).collect();
        around.push((way(repository), read(repository.join(".git/info/exclude"))));
        around
            .push((way(repository), ignore::gitignore::gitconfig_excludes_path().map_or_else(Gitignore::empty, read)));
        // A folder that the repository ignores is no part of it.
        let disowns = |(way, rules): &(PathBuf, Gitignore)| {
            way.file_name().is_some() && rules.matched_path_or_any_parents(way, true).is_ignore()
        };
        if around.iter().any(disowns) { Self::default() } else { Self { around, ..Self::default() } }
    }

    /// Takes the `.gitignore` of `folder`.
    pub(crate) fn add(&mut self, folder: GuestPath, content: &[u8]) {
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
        paths::is_in_git(path) || verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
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
        builder.add_line(None, line).ok();
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
