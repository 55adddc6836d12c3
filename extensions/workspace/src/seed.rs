//! Imports a workspace's first files from a host folder or a git repository.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, ErrorKind, FileKind, GuestPath, Metadata, Result};

use crate::errors::invalid;
use crate::ignores::{GITIGNORE, Ignores, is_repository, repository_of};
use crate::objects::{Staging, for_each_chunk};
use crate::paths;
use crate::state::Origin;
use crate::tree::{Node, Tree};

/// Where a workspace's first files come from. `.git` is never among them.
#[derive(Clone)]
pub struct Seed(Source);

#[derive(Clone)]
enum Source {
    Empty,
    Folder(PathBuf),
    Git { url: String, revision: Option<String> },
}

impl Seed {
    /// Nothing but what its first sandbox's image has in the work folder.
    pub fn empty() -> Self {
        Self(Source::Empty)
    }

    /// A host folder as it is now, without what git would ignore there.
    pub fn folder(path: impl Into<PathBuf>) -> Self {
        Self(Source::Folder(path.into()))
    }

    /// A repository's default branch, without submodules. The host's `git` fetches it, with the user's logins.
    pub fn git(url: impl Into<String>) -> Self {
        Self(Source::Git {
            url: url.into(),
            revision: None,
        })
    }

    /// Like [`git`](Self::git), but at a branch, a tag or a commit.
    pub fn git_at(url: impl Into<String>, revision: impl Into<String>) -> Self {
        Self(Source::Git {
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

    /// Whether a workspace with `origin` started from this seed. Blocks.
    pub(crate) fn matches_origin(&self, origin: &Origin) -> bool {
        match (&self.0, origin) {
            (Source::Empty, Origin::Empty) => true,
            (Source::Folder(own), Origin::Folder { path }) => own.canonicalize().is_ok_and(|own| own == *path),
            (
                Source::Git {
                    url: own,
                    revision: wanted,
                },
                Origin::Git { url, revision, .. },
            ) => without_user_info(own) == *url && wanted == revision,
            _ => false,
        }
    }

    /// Reads the seed's files into `staging`, for the new workspace in `workspace_folder`.
    pub(crate) async fn import(self, staging: Arc<Staging>, workspace_folder: &Path) -> Result<(Origin, Tree)> {
        match self.0 {
            Source::Empty => Ok((Origin::Empty, Tree::default())),
            Source::Folder(given) => {
                let path = blocking(move || canonical_folder(&given)).await?;
                let tree = import_folder(path.clone(), staging, workspace_folder).await?;
                Ok((Origin::Folder { path }, tree))
            }
            Source::Git { url, revision } => {
                let clone = workspace_folder.join("clone");
                let commit = clone_repository(&url, revision.as_deref(), &clone).await?;
                let tree = blocking(move || {
                    let tree = read_folder(&clone, None, &staging)?;
                    fs::remove_dir_all(&clone).map_err(|cause| Error::io("cannot remove the clone", cause))?;
                    Ok(tree)
                })
                .await?;
                let url = without_user_info(&url);
                Ok((Origin::Git { url, revision, commit }, tree))
            }
        }
    }
}

/// Reads a user's folder, without the files that git ignores and without sandkit's own state.
async fn import_folder(folder: PathBuf, staging: Arc<Staging>, workspace_folder: &Path) -> Result<Tree> {
    let all_workspaces = workspace_folder.parent().map(Path::to_owned);
    blocking(move || {
        let home = Home::from_env();
        let sandkit_folders = all_workspaces
            .as_deref()
            .into_iter()
            .chain(home.iter().flat_map(Home::folders))
            .filter_map(|folder| folder.canonicalize().ok())
            .collect();
        let exclusions = Exclusions {
            ignores: Ignores::of_enclosing_repository(&folder),
            tracked: tracked_ignored_paths(&folder).into_iter().collect(),
            sandkit_folders,
        };
        read_folder(&folder, Some(exclusions), &staging)
    })
    .await
}

/// Hides the URL's user-info, which may be a credential.
impl fmt::Debug for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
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
    if path.to_str().is_none() || paths::is_in_git(&paths::from_host(&path)) {
        return Err(invalid(format!("{path:?} is inside `.git`, or its name is not UTF-8")));
    }
    Ok(path)
}

/// Clones `url` into the folder `clone`, and returns the hash of the commit that is checked out.
async fn clone_repository(url: &str, revision: Option<&str>, clone: &Path) -> Result<String> {
    if revision.is_some_and(|revision| revision.is_empty() || revision.starts_with('-')) {
        return Err(invalid("a revision is a branch, a tag or a commit"));
    }
    let fetched = async {
        let clone_option = if revision.is_some() {
            "--no-checkout"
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
        git(Path::new("."), flags.into_iter().chain([clone.as_os_str()])).await?;
        if let Some(revision) = revision {
            git(clone, ["checkout", "--quiet", revision, "--"]).await?;
        }
        let commit = git(clone, ["rev-parse", "HEAD"]).await?;
        Ok(String::from_utf8_lossy(&commit).trim().to_owned())
    };
    fetched.await.map_err(|cause: io::Error| {
        if cause.kind() == io::ErrorKind::NotFound {
            return Error::new(ErrorKind::Unavailable, "there is no `git` on the PATH")
                .with_fix("install it, or start from a folder");
        }
        let shown = without_user_info(url);
        Error::new(
            ErrorKind::Other,
            format!("cannot fetch {shown}: {}", cause.to_string().replace(url, &shown)),
        )
    })
}

/// The files under `folder` that git tracks although an ignore rule matches them, and the folders of those files. Blocks.
fn tracked_ignored_paths(folder: &Path) -> Vec<GuestPath> {
    if repository_of(folder).is_none() {
        return Vec::new();
    }
    let args = ["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"];
    let listed = crate::git::command(folder).args(args).output();
    let listed = listed.and_then(crate::git::stdout_if_success).unwrap_or_else(|cause| {
        tracing::warn!(?folder, error = ?cause.to_string(), "cannot ask git for the tracked files that it would ignore");
        Vec::new()
    });
    let files = listed.split(|byte| *byte == 0).map(GuestPath::from);
    files
        .flat_map(|file| paths::ancestors(&file).chain([file.clone()]).collect::<Vec<_>>())
        .collect()
}

async fn git(folder: &Path, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Vec<u8>> {
    let mut git = tokio::process::Command::from(crate::git::command(folder));
    crate::git::stdout_if_success(git.args(args).kill_on_drop(true).output().await?)
}

/// What the import of a user's folder leaves out.
struct Exclusions {
    ignores: Ignores,
    /// The paths that are imported although `ignores` excludes them.
    tracked: HashSet<GuestPath>,
    /// The folders of sandkit's own state, which are never imported.
    sandkit_folders: Vec<PathBuf>,
}

/// A folder that the import has yet to read.
struct PendingFolder {
    host_folder: PathBuf,
    /// The folder's path in the tree.
    folder: GuestPath,
    is_ignored: bool,
}

/// Reads the files under `root` into `staging`. Blocks.
fn read_folder(root: &Path, mut exclusions: Option<Exclusions>, staging: &Arc<Staging>) -> Result<Tree> {
    let mut tree = Tree::default();
    let mut pending = vec![PendingFolder {
        host_folder: root.to_owned(),
        folder: "".into(),
        is_ignored: false,
    }];
    while let Some(PendingFolder {
        host_folder,
        folder,
        is_ignored: mut is_folder_ignored,
    }) = pending.pop()
    {
        if let Some(Exclusions { ignores, tracked, .. }) = &mut exclusions
            && folder != ""
            && is_repository(&host_folder)
        {
            ignores.add_repository(folder.clone(), Some(&host_folder));
            tracked.extend(tracked_ignored_paths(&host_folder).iter().map(|path| folder.join(path)));
            is_folder_ignored = false;
        }
        let rules = host_folder.join(GITIGNORE);
        if let Some(Exclusions { ignores, .. }) = &mut exclusions
            && rules.is_file()
        {
            ignores.add_unlimited(folder.clone(), &fs::read(&rules).map_err(read_error(&rules))?);
        }
        for entry in host_folder.read_dir().map_err(read_error(&host_folder))? {
            let entry = entry.map_err(read_error(&host_folder))?;
            let host = entry.path();
            let path = folder.join(paths::from_host(entry.file_name().as_ref()));
            let metadata = read_metadata(&host).map_err(read_error(&host))?;
            let is_folder = metadata.kind == FileKind::Folder;
            let mut is_ignored = is_folder_ignored;
            if let Some(Exclusions {
                ignores,
                tracked,
                sandkit_folders,
            }) = &exclusions
            {
                is_ignored |= ignores.excludes(&path, is_folder);
                if (is_ignored && !tracked.contains(&path)) || sandkit_folders.contains(&host) {
                    continue;
                }
            }
            if paths::is_in_git(&path) {
                continue;
            } else if let Some(node) = Node::without_content(&metadata) {
                tree.insert(path.clone(), node)?;
                if is_folder {
                    pending.push(PendingFolder {
                        host_folder: host,
                        folder: path,
                        is_ignored,
                    });
                }
            } else if metadata.kind == FileKind::File {
                let file = fs::File::open(&host).map_err(read_error(&host))?;
                let mut writer = staging.writer();
                for_each_chunk(file, read_error(&host), |chunk| writer.write(chunk))?;
                tree.insert(path, Node::file(&metadata, writer.finish()?))?;
            }
        }
    }
    Ok(tree)
}

fn read_metadata(path: &Path) -> io::Result<Metadata> {
    let found = path.symlink_metadata()?;
    let kind = match found.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Folder,
        kind if kind.is_symlink() => FileKind::Symlink,
        _ => FileKind::Special,
    };
    #[cfg(unix)]
    let mode = std::os::unix::fs::MetadataExt::mode(&found) & 0o777;
    #[cfg(not(unix))]
    let mode = if found.is_dir() { 0o755 } else { 0o644 };
    let mut metadata = Metadata::new(kind, mode);
    metadata.modified = found.modified()?;
    if found.is_symlink() {
        metadata.link_target = Some(paths::from_host(&path.read_link()?));
    }
    Ok(metadata)
}

fn read_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot read {} on the host", path.display()), cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_is_a_repository_if_it_is_a_url_is_bare_or_has_a_revision() {
        let is_git = |location: &str, revision: Option<&str>| {
            matches!(
                Seed::from_location(location, revision.map(String::from)).0,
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
