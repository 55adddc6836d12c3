//! Makes files and folders with given owners in a stage's sandbox.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandkit_core::driver::TreeItem;
use sandkit_core::internal::write_tree_keeping_owners_if_able;
use sandkit_core::{Entry, ErrorKind, FileKind, Files, GuestPath, Metadata, Result, Sandbox, Streamed};
use sandkit_protocol::accounts;

use crate::dockerfile::{excerpt, invalid};

/// The default is root.
#[derive(Clone, Copy, Default)]
pub(crate) struct Owner {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
}

impl Owner {
    /// Resolves `USER[:GROUP]` against the stage's own accounts. As in BuildKit, a lone number is the group's id too.
    pub(crate) async fn look_up(sandbox: &Sandbox, name: &str) -> Result<Self> {
        if let Ok(uid) = name.parse() {
            return Ok(Self { uid, gid: uid });
        }
        let read = async |path| match sandbox.files().read(path).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
            content => content.map(|content| String::from_utf8_lossy(&content).into_owned()),
        };
        // `:GROUP` leaves the user as root.
        let user_and_group = if name.starts_with(':') {
            format!("0{name}")
        } else {
            name.to_owned()
        };
        match accounts::resolve(&user_and_group, &read("/etc/passwd").await?, &read("/etc/group").await?) {
            Some(account) => Ok(Self {
                uid: account.uid,
                gid: account.gid,
            }),
            None => Err(invalid(format!("the image has no user or group `{}`", excerpt(name)))),
        }
    }

    pub(crate) fn metadata(self, kind: FileKind, mode: u32) -> Metadata {
        let mut metadata = Metadata::new(kind, mode);
        (metadata.uid, metadata.gid) = (self.uid, self.gid);
        metadata
    }
}

pub(crate) fn one_file(name: GuestPath, mut metadata: Metadata, content: Bytes) -> Streamed<TreeItem> {
    metadata.size = content.len() as u64;
    let data = (!content.is_empty()).then_some(TreeItem::Data(content));
    stream::iter(
        std::iter::once(TreeItem::Entry(Entry::new(name, metadata)))
            .chain(data)
            .map(Ok),
    )
    .boxed()
}

/// Writes a file, or makes or changes a folder, at the absolute `path`.
pub(crate) async fn write_entry(sandbox: &Sandbox, path: &GuestPath, metadata: Metadata, content: Bytes) -> Result<()> {
    let name = path.file_name().ok_or_else(|| invalid("the root cannot be replaced"))?;
    write_tree_keeping_owners_if_able(&sandbox.files(), parent_of(path), one_file(name, metadata, content)).await
}

/// Makes the folder `path`, which has no link in it. `owner` gets each folder that was missing.
pub(crate) async fn make_folder(sandbox: &Sandbox, path: &GuestPath, owner: Owner) -> Result<()> {
    for folder in missing_paths(&sandbox.files(), path).await?.iter().rev() {
        write_entry(sandbox, folder, owner.metadata(FileKind::Folder, 0o755), Bytes::new()).await?;
    }
    Ok(())
}

/// Those of `path` and its ancestors that do not exist, deepest first.
pub(crate) async fn missing_paths(files: &Files, path: &GuestPath) -> Result<Vec<GuestPath>> {
    let mut missing = Vec::new();
    let mut path = path.clone();
    while path.file_name().is_some() && !files.exists(&path).await? {
        let parent = parent_of(&path);
        missing.push(std::mem::replace(&mut path, parent));
    }
    Ok(missing)
}

/// Removes those of `folders` that are empty, in order.
pub(crate) async fn remove_if_empty(files: &Files, folders: &[GuestPath]) -> Result<()> {
    for folder in folders {
        match files.remove(folder).await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::FolderNotEmpty) => {}
            removed => removed?,
        }
    }
    Ok(())
}

/// `None` if nothing is at `path`.
pub(crate) async fn kind_of(files: &Files, path: &GuestPath) -> Result<Option<FileKind>> {
    match files.stat(path).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotAFolder) => Ok(None),
        metadata => Ok(Some(metadata?.kind)),
    }
}

pub(crate) fn parent_of(path: &GuestPath) -> GuestPath {
    let mut names: Vec<_> = path.components().collect();
    names.pop();
    names
        .into_iter()
        .fold(GuestPath::from("/"), |parent, name| parent.join(name))
}
