//! Walks the folders under a query's root, breadth first, and leaves out what `.gitignore` files exclude.

use futures_util::{StreamExt, stream};

use crate::ignores::{GITIGNORE, Ignores, MAX_GITIGNORE_BYTES};
use crate::{ChildKind, Detail, FileSource, SourceError, join};

const MAX_VISITED: usize = 100_000;
/// Reading some of the kernel's files never ends.
const KERNEL_FOLDERS: [&[u8]; 3] = [b"proc", b"sys", b"dev"];

/// What a walk found.
#[derive(Default)]
pub(crate) struct Listing {
    /// Each folder is directly followed by what it holds.
    pub(crate) entries: Vec<Entry>,
    /// How many folders the user may not list.
    pub(crate) unreadable_folders: usize,
    /// Whether there were too many entries. The deepest are missing.
    pub(crate) is_truncated: bool,
}

pub(crate) struct Entry {
    /// Relative to the walk's root.
    pub(crate) path: Vec<u8>,
    pub(crate) kind: ChildKind,
    /// The walk does not enter an ignored folder.
    pub(crate) is_ignored: bool,
}

/// Lists `depth` levels under `root`. Only a failure at `root` itself is `Absent` or `Unreadable`.
pub(crate) async fn walk<S: FileSource>(
    source: &S,
    root: &[u8],
    depth: usize,
    detail: Detail,
) -> Result<Listing, SourceError<S::Error>> {
    let is_file_system_root = root.starts_with(b"/") && names(root).next().is_none();
    let (mut ignores, root_prefix) = rules_above(source, root).await?;
    let mut listing = Listing::default();
    let mut level = vec![Vec::new()];
    'levels: for _ in 0..depth {
        let list = async |folder: Vec<u8>| (source.list(&join(root, &folder), detail, MAX_VISITED + 1).await, folder);
        let mut listings = stream::iter(std::mem::take(&mut level))
            .map(list)
            .buffered(S::CONCURRENT_CALLS);
        while let Some((children, folder)) = listings.next().await {
            let mut children = match children {
                Err(SourceError::Absent(_)) if !folder.is_empty() => continue,
                Err(SourceError::Unreadable(_)) if !folder.is_empty() => {
                    listing.unreadable_folders += 1;
                    continue;
                }
                children => children?,
            };
            // Sorted, so that a truncated walk does not depend on the file system's order.
            children.sort_unstable_by(|a, b| a.name.cmp(&b.name));
            if children.iter().any(|child| child.name == GITIGNORE.as_bytes()) {
                let rules = read_gitignore(source, &join(root, &folder)).await?;
                ignores.add(join(&root_prefix, &folder), &rules);
            }
            for child in children {
                let path = join(&folder, &child.name);
                if listing.entries.len() == MAX_VISITED {
                    listing.is_truncated = true;
                    break 'levels;
                }
                if is_file_system_root && KERNEL_FOLDERS.contains(&path.as_slice()) {
                    continue;
                }
                let is_folder = child.kind == ChildKind::Folder;
                let is_ignored = ignores.excludes(join(&root_prefix, &path), is_folder);
                if is_folder && !is_ignored {
                    level.push(path.clone());
                }
                listing.entries.push(Entry {
                    path,
                    kind: child.kind,
                    is_ignored,
                });
            }
        }
    }
    listing.entries.sort_by(|a, b| names(&a.path).cmp(names(&b.path)));
    Ok(listing)
}

/// The rules of the `.gitignore` files from the work folder down to a relative `root`, and the path by which those
/// rules know `root`. If the rules exclude `root` itself, the caller asked for it by name, so none applies.
async fn rules_above<S: FileSource>(source: &S, root: &[u8]) -> Result<(Ignores, Vec<u8>), SourceError<S::Error>> {
    if root.starts_with(b"/") || names(root).any(|name| name == b"..") {
        return Ok(Default::default());
    }
    let mut ignores = Ignores::default();
    let mut folder = Vec::new();
    for name in names(root) {
        ignores.add(&folder, &read_gitignore(source, &folder).await?);
        folder = join(&folder, name);
        if ignores.excludes(&folder, true) {
            return Ok(Default::default());
        }
    }
    Ok((ignores, folder))
}

/// The content of the `.gitignore` in `folder`. A file that cannot be read has no rules.
async fn read_gitignore<S: FileSource>(source: &S, folder: &[u8]) -> Result<Vec<u8>, SourceError<S::Error>> {
    match source
        .read(&join(folder, GITIGNORE.as_bytes()), MAX_GITIGNORE_BYTES)
        .await
    {
        Err(SourceError::Absent(_) | SourceError::Unreadable(_)) => Ok(Vec::new()),
        read => Ok(read?.unwrap_or_default()),
    }
}

fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/')
        .filter(|name| !matches!(*name, b"" | b"."))
}
