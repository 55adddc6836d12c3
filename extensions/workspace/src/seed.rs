//! Says where a workspace's first files come from, and fetches them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use sandkit_core::internal::blocking;
use sandkit_core::{Error, Result};

use crate::errors::invalid;
use crate::history::History;
use crate::import::{self, Contents, read_error};
use crate::objects::Staging;
use crate::state::Origin;
use crate::tree::Tree;
use crate::{git, history, paths};

/// Where a workspace's first files come from. `.git` is among them only [on request](Self::with_history).
#[derive(Clone)]
pub struct Seed {
    source: Source,
    pub(crate) history: Option<History>,
}

#[derive(Clone)]
enum Source {
    Empty,
    Folder(PathBuf),
    Git { url: String, revision: Option<String> },
}

impl Seed {
    fn of(source: Source) -> Self {
        Self { source, history: None }
    }

    /// Nothing but what its first sandbox's image has in the work folder.
    pub fn empty() -> Self {
        Self::of(Source::Empty)
    }

    /// A host folder as it is now, without what git would ignore there.
    pub fn folder(path: impl Into<PathBuf>) -> Self {
        Self::of(Source::Folder(path.into()))
    }

    /// A repository's default branch, without submodules. The host's `git` fetches it, with the user's logins.
    pub fn git(url: impl Into<String>) -> Self {
        Self::of(Source::Git {
            url: url.into(),
            revision: None,
        })
    }

    /// Like [`git`](Self::git), but at a branch, a tag or a commit.
    pub fn git_at(url: impl Into<String>, revision: impl Into<String>) -> Self {
        Self::of(Source::Git {
            url: url.into(),
            revision: Some(revision.into()),
        })
    }

    /// A folder or a repository, from a `location` that a user typed.
    ///
    /// The location is a repository if there is a `revision`, if it is a bare repository on the host, or if it has
    /// a colon, as URLs do, and is no existing path. Anything else is a folder.
    pub fn from_location(location: impl Into<String>, revision: Option<String>) -> Self {
        let location = location.into();
        if let Some(revision) = revision {
            return Self::git_at(location, revision);
        }
        let path = Path::new(&location);
        let is_bare_repository =
            path.join("HEAD").is_file() && path.join("objects").is_dir() && path.join("refs").is_dir();
        let is_url = location.contains(':') && !path.exists();
        if is_bare_repository || is_url {
            Self::git(location)
        } else {
            Self::folder(location)
        }
    }

    /// Also gives the workspace a `.git` with the repository's branches, tags and HEAD, so that `git log` and `git diff`
    /// work in the sandbox. That `.git` has none of the host's settings, hooks or remotes, and is never applied.
    ///
    /// A folder must be the root of its repository. The history may hold secrets that the present files do not.
    #[must_use]
    pub fn with_history(mut self) -> Self {
        self.history = Some(History::default());
        self
    }

    /// The seed that gives the present files of `origin`.
    pub(crate) fn of_origin(origin: &Origin, history: Option<History>) -> Result<Self> {
        let source = match origin.clone() {
            Origin::Empty => return Err(invalid("the workspace did not start from a folder or a repository")),
            Origin::Folder { path } => Source::Folder(path),
            Origin::Git { url, .. } if !url.contains(':') && Path::new(&url).is_relative() => {
                let message = format!("the workspace does not know from which folder its repository {url:?} was named");
                return Err(invalid(message).with_fix("create it again"));
            }
            Origin::Git { url, revision, .. } => Source::Git { url, revision },
        };
        Ok(Self { source, history })
    }

    /// Whether a workspace with `origin` started from this seed. Blocks.
    pub(crate) fn matches_origin(&self, origin: &Origin) -> bool {
        match (&self.source, origin) {
            (Source::Empty, Origin::Empty) => true,
            (Source::Folder(own), Origin::Folder { path }) => own.canonicalize().is_ok_and(|own| own == *path),
            (
                Source::Git {
                    url: own,
                    revision: wanted,
                },
                Origin::Git { url, revision, .. },
            ) => (without_user_info(own) == *url || stored_url(own) == *url) && wanted == revision,
            _ => false,
        }
    }

    /// Reads the seed's files into `staging`, for the workspace in `workspace_folder`.
    pub(crate) async fn import(self, staging: Arc<Staging>, workspace_folder: &Path) -> Result<(Origin, Tree)> {
        let Self { source, history } = self;
        let has_history = history.is_some();
        let store = Arc::clone(&staging);
        match source {
            Source::Empty if has_history => Err(invalid("an empty workspace has no git history")),
            Source::Empty => Ok((Origin::Empty, Tree::default())),
            Source::Folder(given) => {
                let workspace_folder = workspace_folder.to_owned();
                let (path, mut tree) = blocking(move || {
                    let path = canonical_folder(&given)?;
                    if has_history {
                        history::require_repository(&path)?;
                    }
                    import::read_user_folder(&path, &workspace_folder, Contents::Store(&store)).map(|tree| (path, tree))
                })
                .await?;
                if let Some(history) = &history {
                    tree = history::add_to(tree, &path, history, staging).await?;
                }
                Ok((Origin::Folder { path }, tree))
            }
            Source::Git { url, revision } => {
                let clone = staging.scratch_folder("clone");
                let commit = clone_repository(&url, revision.as_deref(), has_history, &clone).await?;
                let files = clone.clone();
                let mut tree = blocking(move || import::read_plain_folder(&files, Contents::Store(&store))).await?;
                if let Some(history) = &history {
                    tree = history::add_to(tree, &clone, history, staging).await?;
                }
                blocking(move || {
                    fs::remove_dir_all(&clone).map_err(|cause| Error::io("cannot remove the clone", cause))?;
                    let url = stored_url(&url);
                    Ok((Origin::Git { url, revision, commit }, tree))
                })
                .await
            }
        }
    }
}

/// A repository's URL with no credential in it, or its path in a form that holds from any folder. Blocks.
fn stored_url(url: &str) -> String {
    // A login name for SSH is no credential, and a refresh needs it.
    let ssh_login = url
        .strip_prefix("ssh://")
        .and_then(|rest| rest.split('/').next()?.rsplit_once('@'));
    if ssh_login.is_some_and(|(login, _host)| !login.contains(':')) {
        return url.to_owned();
    }
    let path = Path::new(url).canonicalize().ok();
    path.and_then(|path| path.into_os_string().into_string().ok())
        .unwrap_or_else(|| without_user_info(url))
}

/// Hides the URL's user-info, which may be a credential.
impl fmt::Debug for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.source {
            Source::Empty => f.write_str("Seed::empty()"),
            Source::Folder(path) => write!(f, "Seed::folder({path:?})"),
            Source::Git { url, .. } => write!(f, "Seed::git({:?})", without_user_info(url)),
        }
    }
}

fn without_user_info(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else {
        return url.to_owned();
    };
    let user_info_end = rest.split('/').next().and_then(|authority| authority.rfind('@'));
    format!("{scheme}://{}", &rest[user_info_end.map_or(0, |at| at + 1)..])
}

/// The canonical path of a readable folder. The path must be UTF-8, since the state stores it as JSON. Blocks.
pub(crate) fn canonical_folder(given: &Path) -> Result<PathBuf> {
    let path = given
        .canonicalize()
        .and_then(|path| path.read_dir().map(|_| path))
        .map_err(read_error(given))?;
    if path.to_str().is_none() || paths::is_in_git(paths::from_host(&path)) {
        return Err(invalid(format!("{path:?} is inside `.git`, or its name is not UTF-8")));
    }
    Ok(path)
}

/// Clones `url` into the folder `clone`, and returns the hash of the commit that is checked out.
async fn clone_repository(url: &str, revision: Option<&str>, has_history: bool, clone: &Path) -> Result<String> {
    if revision.is_some_and(|revision| revision.is_empty() || revision.starts_with('-')) {
        return Err(invalid("a revision is a branch, a tag or a commit"));
    }
    let fetched = async {
        let clone_option = if revision.is_some() {
            "--no-checkout"
        } else if has_history {
            "--checkout"
        } else {
            "--depth=1"
        };
        let flags = [
            "clone",
            "--quiet",
            "--config=core.autocrlf=false",
            clone_option,
            "--",
            url,
        ]
        .map(OsStr::new);
        git::run(Path::new("."), flags.into_iter().chain([clone.as_os_str()])).await?;
        if let Some(revision) = revision {
            git::run(clone, ["checkout", "--quiet", revision, "--"]).await?;
        }
        let commit = git::run(clone, ["rev-parse", "HEAD"]).await?;
        Ok(String::from_utf8_lossy(&commit).trim().to_owned())
    };
    fetched.await.map_err(|cause: io::Error| {
        let shown = without_user_info(url);
        let cause = io::Error::new(cause.kind(), cause.to_string().replace(url, &shown));
        git::explain(format_args!("cannot fetch {shown}"), &cause)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_a_repository_if_it_is_a_url_is_bare_or_has_a_revision() {
        let is_git = |location: &str, revision: Option<&str>| {
            matches!(
                Seed::from_location(location, revision.map(String::from)).source,
                Source::Git { .. }
            )
        };
        let temp_folder = tempfile::tempdir().unwrap();
        let folder = temp_folder.path().to_str().unwrap();
        assert!(is_git("git@example.com:app.git", None));
        assert!(is_git(folder, Some("main")));
        assert!(!is_git(folder, None));

        fs::write(temp_folder.path().join("HEAD"), "").unwrap();
        fs::create_dir(temp_folder.path().join("objects")).unwrap();
        fs::create_dir(temp_folder.path().join("refs")).unwrap();
        assert!(is_git(folder, None));
    }
}
