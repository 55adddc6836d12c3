//! The file calls that a record tells apart.

/// The `call` of an [`Activity::File`](super::Activity::File).
#[derive(Clone, Copy)]
pub(super) enum FileCall {
    Read,
    Stat,
    List,
    Find,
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
    pub(super) fn only_reads(self) -> bool {
        matches!(self, Self::Read | Self::Stat | Self::List | Self::Find | Self::Download)
    }

    /// The name in a stored record.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Stat => "stat",
            Self::List => "list",
            Self::Find => "find",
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
