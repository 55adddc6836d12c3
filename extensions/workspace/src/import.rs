//! Reads a folder on the host into a tree. Every function blocks.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use sandkit_core::internal::Home;
use sandkit_core::{Error, FileKind, GuestPath, Metadata, Result};

use crate::changes::is_same_for_git;
use crate::ignores::{self, GITIGNORE, Ignores, is_repository, outer_rules_of, repository_of};
use crate::node::Node;
use crate::objects::{Digest, Staging, StoredObject, for_each_chunk};
use crate::paths;
use crate::tree::Tree;

/// What becomes of the files that are read.
pub(crate) enum Contents<'a> {
    Store(&'a Arc<Staging>),
    /// Nothing is stored. A file that this tree has too leaves this tree, and is not in the result, so that the two
    /// hold only the differences. With the same size and mtime, a file is not even read.
    SubtractFrom(&'a mut Tree),
}

impl Contents<'_> {
    /// The node for the file `host`, whose path in the tree is `path`, unless the result is to lack that file.
    fn read(&mut self, host: &Path, path: &GuestPath, metadata: &Metadata) -> Result<Option<Node>> {
        let open = || fs::File::open(host).map_err(read_error(host));
        match self {
            Self::Store(staging) => {
                let mut writer = staging.writer();
                for_each_chunk(open()?, read_error(host), |chunk| writer.write(chunk))?;
                Ok(Some(Node::file(metadata, writer.finish()?)))
            }
            Self::SubtractFrom(known) => {
                let size = metadata.size;
                let has_same_stamp =
                    |node: &&Node| node.size() == size && node.metadata().modified == metadata.modified;
                let digest = match known.get(path).filter(has_same_stamp).and_then(Node::content) {
                    Some(digest) => digest,
                    None => Digest::of(open()?).map_err(read_error(host))?,
                };
                let node = Node::file(metadata, StoredObject { digest, size });
                if !is_same_for_git(known.get(path), Some(&node)) {
                    return Ok(Some(node));
                }
                known.remove_all(path);
                Ok(None)
            }
        }
    }
}

/// Reads a user's folder for the workspace in `workspace_folder`, without the files that git ignores and without
/// sandkit's own state.
pub(crate) fn read_user_folder(folder: &Path, workspace_folder: &Path, contents: Contents<'_>) -> Result<Tree> {
    let home = Home::from_env();
    let sandkit_folders = (workspace_folder.parent().into_iter())
        .chain(home.iter().flat_map(Home::folders))
        .filter_map(|folder| folder.canonicalize().ok())
        .collect();
    let exclusions = Exclusions {
        ignores: ignores::of_enclosing_repository(folder),
        tracked: tracked_ignored_paths(folder).into_iter().collect(),
        sandkit_folders,
    };
    read_folder(folder, Some(exclusions), contents)
}

/// Reads all of a folder but any `.git`.
pub(crate) fn read_plain_folder(folder: &Path, contents: Contents<'_>) -> Result<Tree> {
    read_folder(folder, None, contents)
}

/// The files under `folder` that git tracks although an ignore rule matches them, and the folders of those files.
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

fn read_folder(root: &Path, mut exclusions: Option<Exclusions>, mut contents: Contents<'_>) -> Result<Tree> {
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
            ignores.add_repository(&folder, outer_rules_of(&host_folder));
            tracked.extend(tracked_ignored_paths(&host_folder).iter().map(|path| folder.join(path)));
            is_folder_ignored = false;
        }
        let rules = host_folder.join(GITIGNORE);
        if let Some(Exclusions { ignores, .. }) = &mut exclusions
            && rules.is_file()
        {
            ignores.add_unlimited(&folder, &fs::read(&rules).map_err(read_error(&rules))?);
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
            } else if metadata.kind == FileKind::File
                && let Some(node) = contents.read(&host, &path, &metadata)?
            {
                tree.insert(path, node)?;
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
    metadata.size = found.len();
    if found.is_symlink() {
        metadata.link_target = Some(paths::from_host(&path.read_link()?));
    }
    Ok(metadata)
}

pub(crate) fn read_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot read {} on the host", path.display()), cause)
}
