//! Walks a sandbox's folders with the file calls that every backend has.

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::internal::blocking;
use sandkit_core::{Entry, Error, ErrorKind, FileKind, Files, GuestPath, Result};

use crate::ignores::{GITIGNORE, Ignores, MAX_GITIGNORE};
use crate::paths;

/// How many file calls are in flight, which hides a service's latency.
pub const AT_ONCE: usize = 16;

pub struct Walk {
    /// Levels to list: 1 is the root alone.
    pub depth: usize,
    pub max_entries: usize,
    /// Passes over what `.gitignore` files exclude.
    pub honours_gitignore: bool,
    /// Relative paths to pass over.
    pub avoid: Vec<GuestPath>,
}

/// Paths are relative to the root.
#[derive(Default)]
pub struct Walked {
    /// Each folder is directly followed by what it holds.
    pub entries: Vec<Entry>,
    pub ignored: Vec<Entry>,
    /// Folders that the user may not list.
    pub unreadable: Vec<GuestPath>,
    /// Whether there was more than `max_entries`. The deepest are missing.
    pub is_cut: bool,
}

impl Walk {
    pub async fn run(&self, files: &Files, root: &GuestPath) -> Result<Walked> {
        let (mut walked, mut ignores) = (Walked::default(), Ignores::default());
        // The work folder's rules reach into a walk that starts below it.
        let way = self.way_from_workdir(files, root, &mut ignores).await?;
        let mut level = vec![GuestPath::from("")];
        'levels: for _ in 0..self.depth {
            let list = |folder: GuestPath| async move { (files.list(root.join(&folder)).await, folder) };
            let mut listings = stream::iter(std::mem::take(&mut level)).map(list).buffered(AT_ONCE);
            while let Some((listed, folder)) = listings.next().await {
                let listed = match listed {
                    Err(error) if folder == "" => return Err(error),
                    Err(error) if has_vanished(&error) => continue,
                    Err(error) if is_unreadable(&error) => {
                        walked.unreadable.push(folder);
                        continue;
                    }
                    listed => listed?,
                };
                if self.honours_gitignore && listed.iter().any(|entry| entry.path == GITIGNORE) {
                    learn(&mut ignores, way.join(&folder), files, &root.join(&folder)).await?;
                }
                for mut entry in listed {
                    if !paths::is_plain(&entry.path) || entry.path.as_bytes().contains(&b'/') {
                        return Err(Error::new(
                            ErrorKind::Protocol,
                            format!("the guest listed {:?}", entry.path),
                        ));
                    }
                    entry.path = folder.join(&entry.path);
                    let is_folder = entry.metadata.kind == FileKind::Folder;
                    if walked.entries.len() + walked.ignored.len() == self.max_entries {
                        walked.is_cut = true;
                        break 'levels;
                    } else if self.honours_gitignore && ignores.excludes(&way.join(&entry.path), is_folder) {
                        walked.ignored.push(entry);
                    } else if !self.avoid.contains(&entry.path) {
                        level.extend(is_folder.then(|| entry.path.clone()));
                        walked.entries.push(entry);
                    }
                }
            }
            if level.is_empty() {
                break;
            }
        }
        walked
            .entries
            .sort_unstable_by(|a, b| a.path.components().cmp(b.path.components()));
        Ok(walked)
    }

    /// Loads the rules on the way to a relative `root`. One that is itself left out was asked for by name, and gets none.
    async fn way_from_workdir(&self, files: &Files, root: &GuestPath, ignores: &mut Ignores) -> Result<GuestPath> {
        if !self.honours_gitignore || !paths::is_plain(root) {
            return Ok("".into());
        }
        for folder in ["".into()].into_iter().chain(paths::ancestors(root)) {
            learn(ignores, folder.clone(), files, &folder).await?;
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
async fn learn(ignores: &mut Ignores, name: GuestPath, files: &Files, folder: &GuestPath) -> Result<()> {
    let content = match read_within(files, &folder.join(GITIGNORE), MAX_GITIGNORE).await {
        Err(error) if has_vanished(&error) || is_unreadable(&error) => return Ok(()),
        read => read?.unwrap_or_default(),
    };
    let mut learning = std::mem::take(ignores);
    let learnt = blocking(move || {
        learning.add(name, &content);
        Ok(learning)
    });
    *ignores = learnt.await?;
    Ok(())
}

/// A file's content, or `None` if there is more than `limit`.
pub async fn read_within(files: &Files, path: &GuestPath, limit: u64) -> Result<Option<Vec<u8>>> {
    let (mut chunks, mut content) = (files.read_stream(path).await?, Vec::new());
    while let Some(chunk) = chunks.try_next().await? {
        if (content.len() + chunk.len()) as u64 > limit {
            return Ok(None);
        }
        content.extend_from_slice(&chunk);
    }
    Ok(Some(content))
}

/// Whether a path went, or became another kind of thing, after it was listed.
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
