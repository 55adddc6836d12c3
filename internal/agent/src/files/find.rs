//! Runs a model's listing or search on the sandbox's own files.

use std::ffi::OsStr;
use std::fs::{self, DirEntry};
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use sandkit_find::{Child, ChildKind, Detail, FileSource, Finder, SourceError};
use sandkit_linux::open_regular;
use sandkit_protocol::wire::{Failure, FailureKind, Message, Sender};
use tokio::task::coop::consume_budget;

use crate::users::User;

pub(super) async fn find(work_folder: &Path, user: &User, query: &str, sender: &Sender) -> Result<(), Failure> {
    // The client has checked the query, so a query that fails here is from another release.
    let unsupported = |cause: String| Failure::new(FailureKind::Unsupported, cause);
    let query = serde_json::from_str(query).map_err(|cause| unsupported(cause.to_string()))?;
    let finder = Finder::new(&query).map_err(|invalid| unsupported(invalid.message))?;
    let answer = finder.run(&LocalFiles { work_folder, user }).await?;
    sender.message(&Message::Ready).await?;
    Ok(sender.data(answer.into()).await?)
}

struct LocalFiles<'a> {
    work_folder: &'a Path,
    user: &'a User,
}

impl LocalFiles<'_> {
    fn act_on<T>(&self, path: &[u8], work: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, SourceError<Failure>> {
        let path: PathBuf = self.work_folder.join(OsStr::from_bytes(path)).components().collect();
        self.user.act_on(&path, work).map_err(|failure| match failure.kind {
            FailureKind::NotFound | FailureKind::NotAFolder | FailureKind::IsAFolder => SourceError::Absent(failure),
            FailureKind::PermissionDenied | FailureKind::InvalidInput => SourceError::Unreadable(failure),
            _ => SourceError::Fatal(failure),
        })
    }
}

impl FileSource for LocalFiles<'_> {
    type Error = Failure;

    const CONCURRENT_CALLS: usize = 1;

    async fn list(&self, folder: &[u8], detail: Detail, limit: usize) -> Result<Vec<Child>, SourceError<Failure>> {
        consume_budget().await;
        self.act_on(folder, |folder| {
            let children = fs::read_dir(folder)?.take(limit).map(|entry| child_of(&entry?, detail));
            let has_vanished = |cause: &io::Error| cause.kind() == io::ErrorKind::NotFound;
            children
                .filter(|child| !child.as_ref().is_err_and(has_vanished))
                .collect()
        })
    }

    async fn read(&self, file: &[u8], limit: u64) -> Result<Option<Vec<u8>>, SourceError<Failure>> {
        self.act_on(file, |file| {
            let file = open_regular(file)?;
            let size = file.metadata()?.len();
            if size > limit {
                return Ok(None);
            }
            // The spare byte lets a read find the end of file without growing the buffer.
            let mut content = Vec::with_capacity(usize::try_from(size + 1).unwrap_or_default());
            let length = file.take(limit + 1).read_to_end(&mut content)?;
            Ok((length as u64 <= limit).then_some(content))
        })
    }
}

fn child_of(entry: &DirEntry, detail: Detail) -> io::Result<Child> {
    let kind = match (entry.file_type()?, detail) {
        (kind, _) if kind.is_dir() => ChildKind::Folder,
        (kind, Detail::Full) if kind.is_file() => ChildKind::File(entry.metadata()?.len()),
        (kind, Detail::Kinds) if kind.is_file() => ChildKind::File(0),
        (kind, _) if kind.is_symlink() => ChildKind::Link(fs::read_link(entry.path())?.into_os_string().into_vec()),
        _ => ChildKind::Special,
    };
    Ok(Child {
        name: entry.file_name().into_vec(),
        kind,
    })
}
