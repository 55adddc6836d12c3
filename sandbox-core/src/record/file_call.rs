//! The file calls that a record tells apart.

/// The `call` of an [`Activity::File`](super::Activity::File).
#[derive(Clone, Copy)]
pub(super) enum FileCall {
    Read,
    Stat,
    List,
    Write,
    Mkdir,
    Rename,
    Remove,
    Upload,
    Download,
    Watch,
    Attributes,
    SetAttribute,
}

impl FileCall {
    /// The name in a stored record.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Stat => "stat",
            Self::List => "list",
            Self::Write => "write",
            Self::Mkdir => "mkdir",
            Self::Rename => "rename",
            Self::Remove => "remove",
            Self::Upload => "upload",
            Self::Download => "download",
            Self::Watch => "watch",
            Self::Attributes => "attributes",
            Self::SetAttribute => "set_attribute",
        }
    }
}
