//! What a backend implements.
//!
//! A backend needs [`BackendDriver::describe`] and [`BackendDriver::spawn`], and [`SandboxDriver::exec`],
//! [`SandboxDriver::info`] and [`SandboxDriver::teardown`] to start with. File calls have a default built on `exec`, and
//! everything else defaults to [`Unsupported`](crate::ErrorKind::Unsupported).
//!
//! The handles check each request before a driver sees it: paths are absolute, and no option
//! arrives whose [`Capability`](crate::Capability) the backend did not declare.
//!
//! A wrapper returns what it wraps from `inner`. Every method that it does not override, those
//! of later releases included, then forwards there.

/// A request or reply that can gain fields. `new` takes those in parentheses and defaults the rest.
macro_rules! extensible {
    ($(
        $(#[$meta:meta])*
        $name:ident($($(#[$needed_meta:meta])* $needed:ident: $needed_type:ty),* $(,)?)
        $({ $($(#[$other_meta:meta])* $other:ident: $other_type:ty),* $(,)? })?;
    )+) => {$(
        $(#[$meta])*
        #[non_exhaustive]
        pub struct $name {
            $($(#[$needed_meta])* pub $needed: $needed_type,)*
            $($($(#[$other_meta])* pub $other: $other_type,)*)?
        }

        impl $name {
            /// Sets these fields, and leaves any others at their defaults.
            #[allow(clippy::new_without_default, reason = "`Default` would be one more promise")]
            pub fn new($($needed: $needed_type),*) -> Self {
                Self { $($needed,)* $($($other: Default::default(),)*)? }
            }
        }

        /// Shows no field: they hold streams, variables and file content.
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}

mod backend;
mod commands;
mod egress;
mod files;
mod sandbox;
mod snapshots;

pub use async_trait::async_trait;
pub use backend::{
    BackendDriver, BackendFactory, ConnectRequest, Description, GcRequest, ImagesRequest, ListRequest, Opened,
    ProbeRequest, PruneRequest, PullRequest, Settings, SpawnRequest,
};
pub use commands::{
    AttachRequest, Control, ControlRequest, ExecMode, ExecRequest, Execution, ProcessesRequest, Stdin, WaitRequest,
};
pub use egress::{ForwardRequest, Forwarding, NetworkRequest, ObserveRequest, SecretRequest};
pub use files::{
    Attributes, AttributesRequest, DownloadRequest, Location, MkdirRequest, ReadDirRequest, ReadRequest, RemoveRequest,
    RenameRequest, SetAttributeRequest, StatRequest, TreeItem, UploadRequest, WatchRequest, WriteRequest,
};
pub use sandbox::{
    DialRequest, Dialled, ExtendRequest, Extended, InfoRequest, SandboxDriver, TeardownRequest, UsageRequest,
};
pub use snapshots::{
    DeleteSnapshotRequest, DiffRequest, FindSnapshotRequest, Layer, LayerItem, LayerRequest, Origin, PauseRequest,
    ResumeRequest, Section, SnapshotRequest, SnapshotsRequest,
};

pub use crate::images::Reporter;
use crate::{Error, ErrorKind, Streamed};

extensible! {
    /// The reply to a call that has nothing to report yet.
    Done();
}

/// The reply to a call that yields many values.
#[non_exhaustive]
pub struct Listing<T> {
    /// The values.
    pub items: Streamed<T>,
}

impl<T: Send + 'static> Listing<T> {
    /// Values that arrive over time.
    pub fn new(items: impl futures_util::Stream<Item = crate::Result<T>> + Send + 'static) -> Self {
        Self { items: Box::pin(items) }
    }

    /// Values already at hand.
    pub fn of(items: Vec<T>) -> Self {
        Self::new(futures_util::stream::iter(items.into_iter().map(Ok)))
    }
}

impl<T> std::fmt::Debug for Listing<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Listing").finish_non_exhaustive()
    }
}

fn unsupported(what: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("this backend does not implement `{what}`"),
    )
}
