//! [`Upload`], which says what an upload of a folder leaves out.

use std::io;
use std::path::{Path, PathBuf};

use sandkit_find::ignores::{GITIGNORE, Ignores, OuterRules, Rules, is_in_git};

use crate::internal::{escaped, read_capped, read_lines};
use crate::{ByteSize, Error, GuestPath, Result};

const MAX_RULES_FILE_SIZE: ByteSize = ByteSize::mib(1);

/// The options of [`Files::upload_dir_with`](crate::Files::upload_dir_with). By default nothing is left out.
///
/// An ignored folder is not read at all. So, as in git, no rule brings back a file inside an ignored folder.
#[derive(Debug, Clone, Default)]
pub struct Upload {
    patterns: Vec<PatternSource>,
    honours_gitignore: bool,
}

#[derive(Debug, Clone)]
enum PatternSource {
    Given(String),
    File(PathBuf),
}

impl Upload {
    /// Options that leave nothing out.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves out what `pattern` matches. The pattern is a line of a `.gitignore` at the top of the uploaded folder,
    /// such as `target/`, `*.log`, `/secrets` or `!keep.log`.
    ///
    /// The last pattern that matches a path decides, and takes precedence over every `.gitignore`.
    #[must_use]
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.patterns.push(PatternSource::Given(pattern.into()));
        self
    }

    /// Like [`exclude`](Self::exclude), for each line of a host file of at most 1 MiB.
    #[must_use]
    pub fn exclude_from(mut self, file: impl Into<PathBuf>) -> Self {
        self.patterns.push(PatternSource::File(file.into()));
        self
    }

    /// Leaves out what the `.gitignore` files in the folder match, whether or not the folder is in a repository. In a
    /// repository, the `.gitignore` files above the folder and `.git/info/exclude` apply too.
    ///
    /// git is not run, so a tracked file that matches a rule is left out, and the user's global excludes do not apply.
    /// `.git` itself is copied, unless it is [excluded](Self::exclude).
    #[must_use]
    pub fn gitignore(mut self) -> Self {
        self.honours_gitignore = true;
        self
    }
}

/// An [`Upload`]'s rules for one folder, which grow as the walk finds `.gitignore` files. Every function blocks.
pub(super) struct UploadRules {
    patterns: Rules,
    gitignores: Option<Ignores>,
}

impl UploadRules {
    pub(super) fn new(options: &Upload, root: &Path) -> Result<Self> {
        let mut patterns = String::new();
        for source in &options.patterns {
            patterns += &source.read()?;
            patterns.push('\n');
        }
        let mut rules = Self {
            patterns: Rules::compile(patterns.as_bytes()),
            gitignores: None,
        };
        if options.honours_gitignore {
            let mut gitignores = Ignores::default();
            gitignores.add_repository("", rules_above(root)?);
            rules.gitignores = Some(gitignores);
            rules.enter_folder(root, &"".into())?;
        }
        Ok(rules)
    }

    /// Reads the rules of the host's `folder`, which is at `relative` in the upload.
    pub(super) fn enter_folder(&mut self, folder: &Path, relative: &GuestPath) -> Result<()> {
        let Some(gitignores) = &mut self.gitignores else {
            return Ok(());
        };
        if is_repository(folder) {
            gitignores.add_repository(relative, vec![(PathBuf::new(), repository_excludes(folder)?)]);
        }
        let rules = read_rules_if_present(&folder.join(GITIGNORE))?;
        if !rules.is_empty() {
            gitignores.add_unlimited(relative, rules.as_bytes());
        }
        Ok(())
    }

    pub(super) fn excludes(&self, relative: &GuestPath, is_folder: bool) -> bool {
        let verdict = self
            .patterns
            .matched(&*String::from_utf8_lossy(relative.as_bytes()), is_folder);
        match &self.gitignores {
            // A rule such as `logs/` must not damage a repository by matching `.git/logs`.
            Some(gitignores) if verdict.is_none() && !is_in_git(relative) => gitignores.excludes(relative, is_folder),
            _ => verdict.is_ignore(),
        }
    }
}

impl PatternSource {
    /// Refuses a malformed pattern. git would skip it, and what the caller meant to leave out would be copied.
    fn read(&self) -> Result<String> {
        match self {
            Self::Given(pattern) => {
                if pattern.contains('\n') || is_malformed(pattern) || !is_pattern(pattern) {
                    return Err(malformed_pattern_error(pattern));
                }
                Ok(pattern.clone())
            }
            Self::File(file) => {
                let text = read_lines(file, MAX_RULES_FILE_SIZE)?;
                if let Some((line, number)) = text.lines().zip(1..).find(|(line, _)| is_malformed(line)) {
                    let place = format!("{}: line {number}", file.display());
                    return Err(malformed_pattern_error(line).with_context(place));
                }
                Ok(text)
            }
        }
    }
}

fn is_pattern(line: &str) -> bool {
    !line.trim_end().is_empty() && !line.starts_with('#')
}

/// A path never starts with `./` or `../`, so a pattern that does would match nothing.
fn is_malformed(line: &str) -> bool {
    let has_dot_prefix = ["./", "../"]
        .iter()
        .any(|dots| line.trim_start_matches('!').starts_with(dots));
    is_pattern(line) && (has_dot_prefix || Rules::compile(line.as_bytes()).is_empty())
}

fn malformed_pattern_error(pattern: &str) -> Error {
    Error::invalid(format!("`{}` is not a pattern to exclude", escaped(pattern))).with_fix(
        r"write one line of a .gitignore, such as *.log or /target, with \[ for a bracket and \# for a leading #",
    )
}

fn is_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

fn repository_excludes(repository: &Path) -> Result<Rules> {
    read_rules_if_present(&repository.join(".git/info/exclude")).map(|rules| Rules::compile(rules.as_bytes()))
}

/// The rules that reach `root` from the folders above it in its repository.
fn rules_above(root: &Path) -> Result<OuterRules> {
    let root = root
        .canonicalize()
        .map_err(|cause| Error::io(format_args!("cannot resolve {} on the host", root.display()), cause))?;
    let mut rules = OuterRules::new();
    let depth = root.ancestors().position(is_repository).unwrap_or(0);
    for (level, folder) in root.ancestors().enumerate().skip(1).take(depth) {
        let path_to_root = root.strip_prefix(folder).unwrap_or(&root);
        let gitignore = read_rules_if_present(&folder.join(GITIGNORE))?;
        rules.push((path_to_root.into(), Rules::compile(gitignore.as_bytes())));
        if level == depth {
            rules.push((path_to_root.into(), repository_excludes(folder)?));
        }
    }
    // A folder that its repository ignores is no part of that repository, and the caller has asked for the folder.
    let is_root_ignored = rules
        .iter()
        .any(|(path_to_root, rules)| rules.ignores_folder(path_to_root));
    Ok(if is_root_ignored { OuterRules::new() } else { rules })
}

/// A file of rules that cannot be read is an error, because it may be all that keeps a secret out of the sandbox.
fn read_rules_if_present(file: &Path) -> Result<String> {
    match file.metadata() {
        Ok(metadata) if metadata.is_file() => {
            // git takes any bytes, so a comment in a legacy encoding is no fault.
            let bytes = read_capped(file, MAX_RULES_FILE_SIZE)?;
            Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
        }
        Err(cause) if !matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Err(Error::io(format_args!("cannot read {}", file.display()), cause))
        }
        _ => Ok(String::new()),
    }
}
