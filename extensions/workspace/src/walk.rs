//! Walks a sandbox's folders with the file calls that every backend has.

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::internal::blocking;
use sandkit_core::{Entry, Error, ErrorKind, FileKind, Files, GuestPath, Result};

use crate::ignores::{GITIGNORE, Ignores, MAX_GITIGNORE_BYTES};
use crate::paths;

/// How many file calls are in flight, which hides a service's latency.
pub const MAX_CONCURRENT_CALLS: usize = 16;

/// The options of a breadth-first walk.
#[derive(Debug)]
pub struct Walk {
    /// Levels to list: 1 is the root alone.
    pub depth: usize,
    /// The walk stops after this many entries.
    pub max_entries: usize,
    /// Whether to skip what `.gitignore` files exclude.
    pub honours_gitignore: bool,
    /// Relative paths to skip.
    pub skipped_paths: Vec<GuestPath>,
}

/// What a walk found. Paths are relative to the walk's root.
#[derive(Debug, Default)]
pub struct Listing {
    /// Each folder is directly followed by what it holds.
    pub entries: Vec<Entry>,
    /// The entries that a `.gitignore` excludes. The walk does not enter such folders.
    pub ignored: Vec<Entry>,
    /// Folders that the user may not list.
    pub unreadable: Vec<GuestPath>,
    /// Whether there was more than `max_entries`. The deepest are missing.
    pub is_truncated: bool,
}

impl Walk {
    /// Lists the entries under `root`.
    pub async fn run(&self, files: &Files, root: &GuestPath) -> Result<Listing> {
        let mut listing = Listing::default();
        let mut ignores = Ignores::default();
        // The work folder's ignore rules also apply to a walk that starts below it.
        let root_prefix = self.load_ancestor_ignores(files, root, &mut ignores).await?;
        let mut level = vec![GuestPath::from("")];
        'levels: for _ in 0..self.depth {
            let list = |folder: GuestPath| async move { (files.list(root.join(&folder)).await, folder) };
            let mut listings = stream::iter(std::mem::take(&mut level))
                .map(list)
                .buffered(MAX_CONCURRENT_CALLS);
            while let Some((listed, folder)) = listings.next().await {
                let listed = match listed {
                    Err(error) if folder == "" => return Err(error),
                    Err(error) if has_vanished(&error) => continue,
                    Err(error) if is_unreadable(&error) => {
                        listing.unreadable.push(folder);
                        continue;
                    }
                    listed => listed?,
                };
                if self.honours_gitignore && listed.iter().any(|entry| entry.path == GITIGNORE) {
                    load_gitignore(&mut ignores, root_prefix.join(&folder), files, &root.join(&folder)).await?;
                }
                for mut entry in listed {
                    if !paths::is_normalized(&entry.path) || entry.path.as_bytes().contains(&b'/') {
                        return Err(Error::new(
                            ErrorKind::Protocol,
                            format!("the guest listed {:?}", entry.path),
                        ));
                    }
                    entry.path = folder.join(&entry.path);
                    let is_folder = entry.metadata.kind == FileKind::Folder;
                    if listing.entries.len() + listing.ignored.len() == self.max_entries {
                        listing.is_truncated = true;
                        break 'levels;
                    } else if self.honours_gitignore && ignores.excludes(&root_prefix.join(&entry.path), is_folder) {
                        listing.ignored.push(entry);
                    } else if !self.skipped_paths.contains(&entry.path) {
                        if is_folder {
                            level.push(entry.path.clone());
                        }
                        listing.entries.push(entry);
                    }
                }
            }
            if level.is_empty() {
                break;
            }
        }
        listing
            .entries
            .sort_unstable_by(|a, b| a.path.components().cmp(b.path.components()));
        Ok(listing)
    }

    /// Loads the `.gitignore` files from the work folder down to a relative `root`, and returns the path by which
    /// `ignores` knows `root`. If those files exclude `root` itself, the caller asked for it by name, so none applies.
    async fn load_ancestor_ignores(&self, files: &Files, root: &GuestPath, ignores: &mut Ignores) -> Result<GuestPath> {
        if !self.honours_gitignore || !paths::is_normalized(root) {
            return Ok("".into());
        }
        for folder in ["".into()].into_iter().chain(paths::ancestors(root)) {
            load_gitignore(ignores, folder.clone(), files, &folder).await?;
        }
        if paths::ancestors(root)
            .chain([root.clone()])
            .any(|folder| ignores.excludes(&folder, true))
        {
            *ignores = Ignores::default();
            return Ok("".into());
        }
        Ok(root.clone())
    }
}

/// Adds the `.gitignore` in `folder`, which `ignores` knows as `name`.
async fn load_gitignore(ignores: &mut Ignores, name: GuestPath, files: &Files, folder: &GuestPath) -> Result<()> {
    let content = match read_within(files, &folder.join(GITIGNORE), MAX_GITIGNORE_BYTES).await {
        Err(error) if has_vanished(&error) || is_unreadable(&error) => return Ok(()),
        read => read?.unwrap_or_default(),
    };
    let mut owned = std::mem::take(ignores);
    *ignores = blocking(move || {
        owned.add(name, &content);
        Ok(owned)
    })
    .await?;
    Ok(())
}

/// A file's content, or `None` if there is more than `limit`.
pub async fn read_within(files: &Files, path: &GuestPath, limit: u64) -> Result<Option<Vec<u8>>> {
    let mut chunks = files.read_stream(path).await?;
    let mut content = Vec::new();
    while let Some(chunk) = chunks.try_next().await? {
        if (content.len() + chunk.len()) as u64 > limit {
            return Ok(None);
        }
        content.extend_from_slice(&chunk);
    }
    Ok(Some(content))
}

/// Whether a path was deleted, or became another kind of file, after it was listed.
pub fn has_vanished(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::NotAFolder | ErrorKind::IsAFolder
    )
}

/// Whether the path is forbidden, too long or a pipe.
pub fn is_unreadable(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput)
}
