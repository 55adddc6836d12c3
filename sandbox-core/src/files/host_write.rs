//! Writes a download onto the host. Nothing that the guest sends is trusted.
//!
//! Every access goes through a `cap_std` folder handle, which no name or link can lead out of.

use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use cap_std::fs::{Dir, OpenOptions};
use futures_util::{StreamExt, TryStreamExt};
use sandkit_support::LogFailure;
use tokio::sync::mpsc;

use crate::driver::TreeItem;
use crate::internal::host_path;
use crate::{Entry, Error, ErrorKind, FileKind, GuestPath, Metadata, Result, Streamed, Transfer};

/// How many items the download may run ahead of the blocking thread that writes them.
const CHANNEL_CAPACITY: usize = 32;

/// Replaces the host file `path` with `content`.
pub(super) async fn write_file(path: PathBuf, metadata: Metadata, content: Streamed<Bytes>) -> Result<()> {
    let name = path
        .file_name()
        .ok_or_else(|| write_error(&path)(io::ErrorKind::IsADirectory.into()))?
        .into();
    let folder = path
        .parent()
        .filter(|folder| *folder != Path::new(""))
        .unwrap_or(Path::new("."))
        .to_owned();
    // A link may be one that a guest made, and a device such as /dev/null must not be replaced.
    if tokio::fs::symlink_metadata(&path)
        .await
        .is_ok_and(|existing| !existing.is_file() && !existing.is_dir())
    {
        return Err(
            Error::invalid(format!("{path:?} on the host is a link, a device or a pipe"))
                .with_fix("name a plain file, or read the content as a stream"),
        );
    }
    let items = content.map_ok(TreeItem::Data).boxed();
    write_items(folder, items, move |writer| writer.begin_file(name, &metadata))
        .await
        .map(drop)
}

/// Merges `items` into the host folder `root`.
pub(super) async fn write_tree(root: PathBuf, items: Streamed<TreeItem>) -> Result<Transfer> {
    write_items(root, items, |_| Ok(())).await
}

/// Feeds `items` to a [`TreeWriter`] on a blocking thread. `initialize` runs on that thread before the first item.
async fn write_items(
    root: PathBuf,
    mut items: Streamed<TreeItem>,
    initialize: impl FnOnce(&mut TreeWriter) -> Result<()> + Send + 'static,
) -> Result<Transfer> {
    // `None` marks a complete stream. Without it the file in progress is discarded.
    let (sender, mut receiver) = mpsc::channel::<Option<TreeItem>>(CHANNEL_CAPACITY);
    let writing = tokio::task::spawn_blocking(move || {
        let mut writer = TreeWriter::open(root)?;
        initialize(&mut writer)?;
        while let Some(item) = receiver.blocking_recv() {
            match item {
                Some(item) => writer.accept(item)?,
                None => return writer.finish(),
            }
        }
        Err(Error::new(ErrorKind::Other, "the download was cancelled"))
    });
    let received = async move {
        loop {
            let item = items.try_next().await?;
            let is_last = item.is_none();
            if sender.send(item).await.is_err() || is_last {
                return Ok::<_, Error>(());
            }
        }
    };
    let received = received.await;
    let written = writing
        .await
        .map_err(|cause| Error::io("the download was interrupted", cause.into()))?;
    received.and(written)
}

/// Writes a stream of tree items under one host folder.
struct TreeWriter {
    root: Dir,
    root_path: PathBuf,
    /// The name under which each file or link is made, beside its target, before it is renamed into place.
    temp_name: String,
    pending: Option<PendingFile>,
    /// The ancestors of the last entry. A folder's mode and time are set only after its last entry, because writing an
    /// entry changes the time and the mode may forbid it.
    open_folders: Vec<(PathBuf, Metadata)>,
    transfer: Transfer,
}

struct PendingFile {
    file: std::fs::File,
    path: PathBuf,
    mode: u32,
    modified: SystemTime,
}

impl TreeWriter {
    fn open(root_path: PathBuf) -> Result<Self> {
        let opened = std::fs::create_dir_all(&root_path)
            .and_then(|()| Dir::open_ambient_dir(&root_path, cap_std::ambient_authority()));
        Ok(Self {
            root: opened.map_err(write_error(&root_path))?,
            root_path,
            temp_name: format!(".sandkit-{}", crate::id::random_name()?),
            pending: None,
            open_folders: Vec::new(),
            transfer: Transfer::default(),
        })
    }

    fn accept(&mut self, item: TreeItem) -> Result<()> {
        match item {
            TreeItem::Entry(entry) => self.begin(entry),
            TreeItem::Data(data) => {
                let pending = self
                    .pending
                    .as_mut()
                    .ok_or_else(|| Error::new(ErrorKind::Protocol, "the guest sent content for no file"))?;
                self.transfer.bytes += data.len() as u64;
                pending
                    .file
                    .write_all(&data)
                    .map_err(|cause| write_error(&self.root_path.join(&pending.path))(cause))
            }
        }
    }

    fn begin(&mut self, entry: Entry) -> Result<()> {
        self.commit_file()?;
        let path = relative_path(&entry.path)?;
        self.leave_folders(&path)?;
        if !self.transfer.count_if_copyable(&entry) {
            return Ok(());
        }
        match (entry.metadata.kind, &entry.metadata.link_target) {
            (FileKind::Folder, _) => {
                self.make_folder(&path).map_err(self.write_error_at(&path))?;
                self.open_folders.push((path, entry.metadata));
                Ok(())
            }
            (FileKind::Symlink, Some(target)) => self.make_link(&path, target).map_err(self.write_error_at(&path)),
            _ => self.begin_file(path, &entry.metadata),
        }
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        match self.root.create_dir(path) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                // An earlier download may have left it read-only.
                let folder = self.open_folder(path)?;
                set_mode(&folder, super::host_read::permission_bits(&folder.metadata()?) | 0o700)
            }
            made => made,
        }
    }

    fn open_folder(&self, path: &Path) -> io::Result<std::fs::File> {
        Ok(self.root.open(path.join("."))?.into_std())
    }

    fn make_link(&self, path: &Path, target: &GuestPath) -> io::Result<()> {
        let temp_path = path.with_file_name(&self.temp_name);
        #[cfg(unix)]
        self.root.symlink_contents(host_path(target)?, &temp_path)?;
        #[cfg(not(unix))]
        self.root.symlink_file(host_path(target)?, &temp_path)?;
        self.move_into_place(&temp_path, path)
    }

    fn begin_file(&mut self, path: PathBuf, metadata: &Metadata) -> Result<()> {
        let temp_path = path.with_file_name(&self.temp_name);
        let file = self
            .root
            .open_with(temp_path, OpenOptions::new().write(true).create_new(true));
        let file = file.map_err(self.write_error_at(&path))?.into_std();
        self.pending = Some(PendingFile {
            file,
            path,
            mode: metadata.mode,
            modified: metadata.modified,
        });
        Ok(())
    }

    /// Moves the finished file into place. A rename replaces a symbolic or hard link at the target, instead of writing
    /// through the link.
    fn commit_file(&mut self) -> Result<()> {
        let Some(PendingFile {
            file,
            path,
            mode,
            modified,
        }) = &self.pending
        else {
            return Ok(());
        };
        let commit = || {
            set_mode(file, *mode)?;
            file.set_modified(*modified)?;
            self.move_into_place(&path.with_file_name(&self.temp_name), path)
        };
        commit().map_err(self.write_error_at(path))?;
        self.pending = None;
        Ok(())
    }

    fn move_into_place(&self, temp_path: &Path, path: &Path) -> io::Result<()> {
        self.root
            .rename(temp_path, &self.root, path)
            .inspect_err(|_| self.remove_temp_file(temp_path))
    }

    fn remove_temp_file(&self, temp_path: &Path) {
        match self.root.remove_file(temp_path) {
            // A failed `move_into_place` has removed the file already.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {}
            removed => removed.log_failure("remove a partly downloaded file"),
        }
    }

    /// Sets the mode and time of each open folder that is no ancestor of `next`.
    fn leave_folders(&mut self, next: &Path) -> Result<()> {
        let holds_next = |folder: &Path| next != folder && next.starts_with(folder);
        while let Some((path, metadata)) = self.open_folders.pop_if(|(folder, _)| !holds_next(folder)) {
            if cfg!(unix) {
                let set_time_and_mode = |folder: std::fs::File| {
                    folder
                        .set_modified(metadata.modified)
                        .and_then(|()| set_mode(&folder, metadata.mode))
                };
                self.open_folder(&path)
                    .and_then(set_time_and_mode)
                    .map_err(self.write_error_at(&path))?;
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Transfer> {
        self.commit_file()?;
        self.leave_folders(Path::new(""))?;
        Ok(std::mem::take(&mut self.transfer))
    }

    fn write_error_at<'a>(&'a self, path: &'a Path) -> impl Fn(io::Error) -> Error + 'a {
        move |cause| write_error(&self.root_path.join(path))(cause)
    }
}

impl Drop for TreeWriter {
    fn drop(&mut self) {
        if let Some(pending) = self.pending.take() {
            self.remove_temp_file(&pending.path.with_file_name(&self.temp_name));
        }
    }
}

fn relative_path(path: &GuestPath) -> Result<PathBuf> {
    let is_plain_relative = |host: &PathBuf| {
        host.components().all(|part| matches!(part, Component::Normal(_))) && host.file_name().is_some()
    };
    host_path(path).ok().filter(is_plain_relative).ok_or_else(|| {
        Error::new(
            ErrorKind::Protocol,
            format!("the guest sent the name {path:?}, which is not inside the folder"),
        )
    })
}

/// Sets `mode` without setuid and setgid, because a guest must not leave a setuid program on the host.
#[cfg(unix)]
fn set_mode(file: &std::fs::File, mode: u32) -> io::Result<()> {
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode & 0o1777))
}

#[cfg(not(unix))]
fn set_mode(_: &std::fs::File, _: u32) -> io::Result<()> {
    Ok(())
}

fn write_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |cause| Error::io(format_args!("cannot write {path:?} on the host"), cause)
}

#[cfg(all(test, unix))]
mod tests {
    use futures_util::stream;

    use super::*;

    fn entry(path: &str, kind: FileKind, target: Option<&str>) -> TreeItem {
        let mut metadata = Metadata::new(kind, 0o4777);
        metadata.link_target = target.map(Into::into);
        TreeItem::Entry(Entry::new(path.into(), metadata))
    }

    #[tokio::test]
    async fn a_lying_guest_cannot_write_outside_the_target() {
        let base = tempfile::tempdir().unwrap();
        let outside = base.path().join("outside");
        std::fs::create_dir(&outside).unwrap();
        let absolute = outside.to_str().unwrap();
        let file = |path: &str| entry(path, FileKind::File, None);
        let link = |target| entry("link", FileKind::Symlink, Some(target));
        let before = std::fs::metadata(&outside).unwrap().permissions();
        for items in [
            vec![file("../outside/x")],
            vec![file(&format!("{absolute}/x"))],
            vec![link(absolute), file("link/x")],
            vec![link("../outside"), file("link/x")],
            vec![link("../outside"), entry("link", FileKind::Folder, None)],
            vec![TreeItem::Data("x".into())],
        ] {
            let shown = format!("{items:?}");
            let written = write_tree(base.path().join("target"), stream::iter(items).map(Ok).boxed()).await;
            assert!(written.is_err(), "{shown}");
            assert_eq!(std::fs::read_dir(&outside).unwrap().count(), 0, "{shown}");
            assert_eq!(std::fs::metadata(&outside).unwrap().permissions(), before, "{shown}");
        }
    }

    #[tokio::test]
    async fn a_cut_download_keeps_the_old_file_and_leaves_no_scratch() {
        let target = tempfile::tempdir().unwrap();
        std::fs::write(target.path().join("a"), "old").unwrap();
        let items = [
            Ok(entry("a", FileKind::File, None)),
            Ok(TreeItem::Data("new".into())),
            Err(Error::new(ErrorKind::Gone, "cut")),
        ];
        let error = write_tree(target.path().to_owned(), stream::iter(items).boxed())
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Gone);
        assert_eq!(std::fs::read(target.path().join("a")).unwrap(), b"old");
        assert_eq!(std::fs::read_dir(target.path()).unwrap().count(), 1);
    }
}
