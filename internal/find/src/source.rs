//! How a query reaches files.

/// Reads a sandbox's files, as the sandbox's user. A relative path starts at the work folder.
#[allow(async_fn_in_trait, reason = "no caller needs the futures to be `Send`")]
pub trait FileSource {
    /// The source's own error.
    type Error;

    /// How many calls are in flight, which hides a service's latency.
    const CONCURRENT_CALLS: usize;

    /// What is in `folder`, in any order. The source may stop after `limit` entries.
    async fn list(&self, folder: &[u8], detail: Detail, limit: usize) -> Result<Vec<Child>, SourceError<Self::Error>>;

    /// A file's content, or `None` if it has more than `limit` bytes.
    async fn read(&self, file: &[u8], limit: u64) -> Result<Option<Vec<u8>>, SourceError<Self::Error>>;
}

/// How much a listing must tell about each entry.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Detail {
    /// Sizes and link targets may be left empty, which spares a `stat` for each entry.
    Kinds,
    /// Everything.
    Full,
}

/// An entry of a folder.
#[derive(Debug)]
pub struct Child {
    /// The entry's name.
    pub name: Vec<u8>,
    /// What the entry is.
    pub kind: ChildKind,
}

/// The type of a [`Child`].
#[derive(Debug, PartialEq)]
pub enum ChildKind {
    /// A regular file of this size.
    File(u64),
    /// A folder.
    Folder,
    /// A symbolic link to this target.
    Link(Vec<u8>),
    /// A pipe, a socket or a device.
    Special,
}

/// A [`FileSource`]'s error, by what the error means for a walk.
#[derive(Debug)]
pub enum SourceError<E> {
    /// The path does not exist, or is another kind of file.
    Absent(E),
    /// The path is forbidden, too long or a pipe.
    Unreadable(E),
    /// The query cannot go on.
    Fatal(E),
}

impl<E> SourceError<E> {
    pub(crate) fn into_inner(self) -> E {
        let (Self::Absent(error) | Self::Unreadable(error) | Self::Fatal(error)) = self;
        error
    }
}
