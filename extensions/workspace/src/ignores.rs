//! The ignore rules that git applies to a host folder from outside that folder. Every function blocks.

use std::path::{Path, PathBuf};

pub(crate) use sandkit_find::ignores::{GITIGNORE, Ignores, MAX_GITIGNORE_BYTES};
use sandkit_find::ignores::{OuterRules, Rules};

use crate::{git, paths};

/// The rules for a tree whose root is the host's `folder`, before any `.gitignore` of the tree itself.
pub(crate) fn of_enclosing_repository(folder: &Path) -> Ignores {
    let mut ignores = Ignores::default();
    ignores.add_repository("", outer_rules_of(folder));
    ignores
}

/// The `.gitignore` files above `folder` in its repository, and that repository's exclude files.
pub(crate) fn outer_rules_of(folder: &Path) -> OuterRules {
    let Some(repository) = repository_of(folder) else {
        return Vec::new();
    };
    let read = |file: PathBuf| Rules::compile(&std::fs::read(file).unwrap_or_default());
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
    if outer_rules
        .iter()
        .any(|(relative_root, rules)| rules.ignores_folder(relative_root))
    {
        outer_rules.clear();
    }
    outer_rules
}

pub(crate) fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

pub(crate) fn repository_of(folder: &Path) -> Option<&Path> {
    folder.ancestors().find(|above| is_repository(above))
}
