//! The traits that a backend implements, with their requests and replies.
//!
//! A backend needs [`BackendDriver::describe`] and [`BackendDriver::spawn`], and [`SandboxDriver::exec`],
//! [`SandboxDriver::info`] and [`SandboxDriver::teardown`] to start with. File calls have a default built on `exec`,
//! and everything else defaults to [`Unsupported`](crate::ErrorKind::Unsupported).
//!
//! The handles check each request before a driver sees it: paths are absolute, and no option
//! arrives whose [`Capability`](crate::Capability) the backend did not declare.
//!
//! A wrapper returns the driver that it wraps from `inner`. Every method that the wrapper does not override then
//! forwards to that driver, including the methods that later releases add. To wrap each sandbox's
//! driver, use [`Backend::wrap_sandboxes`](crate::Backend::wrap_sandboxes).

/// Declares requests and replies that can gain fields. `new` takes the fields in parentheses, and gives the fields in
/// braces their defaults. The fields in brackets get their defaults too, and are private to this crate.
macro_rules! extensible {
    ($(
        $(#[$meta:meta])*
        $name:ident($($(#[$required_meta:meta])* $required:ident: $required_type:ty),* $(,)?)
        $({ $($(#[$optional_meta:meta])* $optional:ident: $optional_type:ty),* $(,)? })?
        $([ $($(#[$private_meta:meta])* $private:ident: $private_type:ty),* $(,)? ])?;
    )+) => {$(
        $(#[$meta])*
        #[non_exhaustive]
        pub struct $name {
            $($(#[$required_meta])* pub $required: $required_type,)*
            $($($(#[$optional_meta])* pub $optional: $optional_type,)*)?
            $($($(#[$private_meta])* pub(crate) $private: $private_type,)*)?
        }

        impl $name {
            /// Sets the required fields, and leaves any others at their defaults.
            #[allow(clippy::new_without_default, reason = "`Default` would be one more promise")]
            pub fn new($($required: $required_type),*) -> Self {
                Self {
                    $($required,)*
                    $($($optional: Default::default(),)*)?
                    $($($private: Default::default(),)*)?
                }
            }
        }

        /// Shows no field, because the fields hold streams, variables and file content.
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
pub(crate) mod internal_calls;
mod sandbox;
pub(crate) mod scan;
mod snapshots;
pub(crate) mod watchdog;
mod wrap_sandboxes;

pub use async_trait::async_trait;
pub use backend::{
    BackendDriver, BackendFactory, CheckRequest, ConnectRequest, Description, GcRequest, ImagesRequest,
    InspectImageRequest, ListRequest, Opened, ProbeRequest, PruneRequest, PullRequest, RemoveImageRequest,
    SaveImageRequest, Settings, SpawnRequest, StartRequest, TagImageRequest,
};
pub use commands::{
    AttachRequest, Control, ControlRequest, EntrypointOptions, ExecMode, ExecRequest, Execution, ProcessesRequest,
    Stdin, WaitRequest,
};
pub use egress::{ForwardRequest, Forwarding, NetworkRequest, ObserveRequest, SecretRequest};
pub use files::{
    Attributes, AttributesRequest, DownloadRequest, Location, MkdirRequest, ReadDirRequest, ReadRequest, RemoveRequest,
    RenameRequest, SetAttributeRequest, StatRequest, TreeItem, UploadRequest, WatchRequest, WriteRequest,
};
pub use sandbox::{
    DialRequest, Dialled, ExtendRequest, Extended, ImageConfigRequest, InfoRequest, SandboxDriver, StopRequest,
    TeardownRequest, UsageRequest,
};
pub use snapshots::{
    CommitRequest, DeleteSnapshotRequest, DiffRequest, FindSnapshotRequest, Layer, LayerItem, LayerRequest, Origin,
    PauseRequest, RestoreRequest, ResumeRequest, Section, SnapshotRequest, SnapshotsRequest,
};

pub use crate::images::Reporter;
pub use crate::session::call::SessionCall;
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
    /// A listing whose values arrive over time.
    pub fn new(items: impl futures_util::Stream<Item = crate::Result<T>> + Send + 'static) -> Self {
        Self { items: Box::pin(items) }
    }

    /// A listing whose values are all known already.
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
