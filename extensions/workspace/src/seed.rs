//! What a workspace starts with.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, ErrorKind, FileKind, GuestPath, Metadata, Result};

use super::objects::{Intake, for_each_chunk};
use super::state::Origin;
use super::tree::{Node, Tree};
use crate::ignores::{GITIGNORE, Ignores, repository_of};
use crate::{invalid, paths};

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

    /// The same, at a branch, a tag or a commit.
    pub fn git_at(url: impl Into<String>, revision: impl Into<String>) -> Self {
        Self(Source::Git {
            url: url.into(),
            revision: Some(revision.into()),
        })
    }

    /// Whether a workspace with that `origin` started from this. Blocks.
    pub(super) fn led_to(&self, origin: &Origin) -> bool {
        match (&self.0, origin) {
            (Source::Empty, Origin::Empty) => true,
            (Source::Folder(own), Origin::Folder { path }) => own.canonicalize().is_ok_and(|own| own == *path),
            (
                Source::Git {
                    url: own,
                    revision: wanted,
                },
                Origin::Git { url, revision, .. },
            ) => without_login(own) == *url && wanted == revision,
            _ => false,
        }
    }

    /// Reads its files into `intake`. `scratch` lies in the folder of all workspaces.
    pub(super) async fn import(self, intake: Arc<Intake>, scratch: &Path) -> Result<(Origin, Tree)> {
        match self.0 {
            Source::Empty => Ok((Origin::Empty, Tree::default())),
            Source::Folder(given) => {
                let path = blocking(move || real_folder(&given)).await?;
                let (tracked, folder) = (tracked_though_ignored(&path).await, path.clone());
                let mut private: Vec<_> = scratch.parent().map(Path::to_owned).into_iter().collect();
                let tree = blocking(move || {
                    private.extend(Home::from_env().iter().flat_map(Home::folders).map(Path::to_owned));
                    let private = private.iter().filter_map(|folder| folder.canonicalize().ok()).collect();
                    read_folder(
                        &folder,
                        Some(Exclusions {
                            ignores: Ignores::around(&folder),
                            tracked,
                            private,
                        }),
                        &intake,
                    )
                });
                Ok((Origin::Folder { path }, tree.await?))
            }
            Source::Git { url, revision } => {
                let clone = scratch.join("clone");
                let commit = fetch(&url, revision.as_deref(), &clone).await?;
                let tree = blocking(move || {
                    let tree = read_folder(&clone, None, &intake)?;
                    fs::remove_dir_all(&clone).map_err(|cause| Error::io("cannot remove the clone", cause))?;
                    Ok(tree)
                });
                Ok((
                    Origin::Git {
                        url: without_login(&url),
                        revision,
                        commit,
                    },
                    tree.await?,
                ))
            }
        }
    }
}

/// Shows no login.
impl fmt::Debug for Seed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Source::Empty => f.write_str("Seed::empty()"),
            Source::Folder(path) => write!(f, "Seed::folder({path:?})"),
            Source::Git { url, .. } => write!(f, "Seed::git({:?})", without_login(url)),
        }
    }
}

fn without_login(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else {
        return url.to_owned();
    };
    let login = rest.split('/').next().and_then(|authority| authority.rfind('@'));
    format!("{scheme}://{}", &rest[login.map_or(0, |at| at + 1)..])
}

/// Absolute, without links, and fit to be stored. Blocks.
pub(super) fn real_folder(given: &Path) -> Result<PathBuf> {
    let path = given
        .canonicalize()
        .and_then(|path| path.read_dir().map(|_| path))
        .map_err(unreadable(given))?;
    if path.to_str().is_none() || paths::is_in_git(&paths::from_host(&path)) {
        return Err(invalid(format!("{path:?} is inside `.git`, or its name is not UTF-8")));
    }
    Ok(path)
}

/// Returns the commit.
async fn fetch(url: &str, revision: Option<&str>, clone: &Path) -> Result<String> {
    if revision.is_some_and(|revision| revision.is_empty() || revision.starts_with('-')) {
        return Err(invalid("a revision is a branch, a tag or a commit"));
    }
    let fetched = async {
        let extent = if revision.is_some() {
            "--no-checkout"
        } else {
            "--depth=1"
        };
        let flags = ["clone", "--quiet", "--config=core.autocrlf=false", extent, "--", url].map(OsStr::new);
        git(Path::new("."), flags.into_iter().chain([clone.as_os_str()])).await?;
        if let Some(revision) = revision {
            git(clone, ["checkout", "--quiet", revision, "--"]).await?;
        }
        Ok(String::from_utf8_lossy(&git(clone, ["rev-parse", "HEAD"]).await?)
            .trim()
            .to_owned())
    };
    fetched.await.map_err(|cause: io::Error| {
        if cause.kind() == io::ErrorKind::NotFound {
            return Error::new(ErrorKind::Unavailable, "there is no `git` on the PATH")
                .with_fix("install it, or start from a folder");
        }
        let shown = without_login(url);
        Error::new(
            ErrorKind::Other,
            format!("cannot fetch {shown}: {}", cause.to_string().replace(url, &shown)),
        )
    })
}

/// Files that were added to a repository against its own rules, and their folders.
async fn tracked_though_ignored(folder: &Path) -> HashSet<GuestPath> {
    let owned = folder.to_owned();
    if !blocking(move || Ok(repository_of(&owned).is_some()))
        .await
        .unwrap_or(false)
    {
        return HashSet::new();
    }
    let listed = git(
        folder,
        ["ls-files", "-z", "--cached", "--ignored", "--exclude-standard"],
    )
    .await
    .unwrap_or_default();
    let files = listed.split(|byte| *byte == 0).map(GuestPath::from);
    files
        .flat_map(|file| paths::ancestors(&file).chain([file.clone()]).collect::<Vec<_>>())
        .collect()
}

async fn git(folder: &Path, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Vec<u8>> {
    let mut git = tokio::process::Command::from(crate::git::command(folder));
    crate::git::answer(git.args(args).kill_on_drop(true).output().await?)
}

struct Exclusions {
    ignores: Ignores,
    tracked: HashSet<GuestPath>,
    /// sandkit's own folders.
    private: Vec<PathBuf>,
}

fn read_folder(root: &Path, mut exclusions: Option<Exclusions>, intake: &Arc<Intake>) -> Result<Tree> {
    let mut tree = Tree::default();
    let mut folders = vec![(root.to_owned(), GuestPath::from(""), false)];
    while let Some((host_folder, folder, is_folder_ignored)) = folders.pop() {
        let rules = host_folder.join(GITIGNORE);
        if let Some(Exclusions { ignores, .. }) = exclusions.as_mut().filter(|_| rules.is_file()) {
            ignores.add_users_own(folder.clone(), &fs::read(&rules).map_err(unreadable(&rules))?);
        }
        for entry in host_folder.read_dir().map_err(unreadable(&host_folder))? {
            let entry = entry.map_err(unreadable(&host_folder))?;
            let (host, path) = (entry.path(), folder.join(paths::from_host(entry.file_name().as_ref())));
            let metadata = describe(&host).map_err(unreadable(&host))?;
            let is_folder = metadata.kind == FileKind::Folder;
            let mut is_ignored = is_folder_ignored;
            if let Some(Exclusions {
                ignores,
                tracked,
                private,
            }) = &exclusions
            {
                is_ignored |= ignores.excludes(&path, is_folder);
                if (is_ignored && !tracked.contains(&path)) || private.contains(&host) {
                    continue;
                }
            }
            if paths::is_in_git(&path) {
                continue;
            } else if let Some(node) = Node::without_content(&metadata) {
                tree.insert(path.clone(), node)?;
                folders.extend(is_folder.then_some((host, path, is_ignored)));
            } else if metadata.kind == FileKind::File {
                let (file, mut incoming) = (fs::File::open(&host).map_err(unreadable(&host))?, intake.begin());
                for_each_chunk(file, unreadable(&host), |chunk| incoming.write(chunk))?;
                tree.insert(path, Node::file(&metadata, incoming.finish()?))?;
            }
        }
    }
    Ok(tree)
}

fn describe(path: &Path) -> io::Result<Metadata> {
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
    metadata.link_target = found
        .is_symlink()
        .then(|| path.read_link())
        .transpose()?
        .as_deref()
        .map(paths::from_host);
    Ok(metadata)
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot read {} on the host", path.display()), cause)
}
