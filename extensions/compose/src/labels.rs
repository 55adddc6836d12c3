//! The labels through which any later process knows a project's sandboxes and volumes.

/// The label that holds the name of a sandbox's service.
pub const SERVICE_LABEL: &str = "sandkit.compose.service";
/// How long the chain of services is on which this one depends. Higher levels stop first.
pub(crate) const LEVEL: &str = "sandkit.compose.level";
pub(crate) const STOP_SIGNAL: &str = "sandkit.compose.stop-signal";
pub(crate) const STOP_GRACE_PERIOD: &str = "sandkit.compose.stop-grace-period";

/// The group for which a volume was made.
pub(crate) const VOLUME_GROUP: &str = "sandkit.compose.group";
/// The folder of the compose file that made a volume.
pub(crate) const VOLUME_FOLDER: &str = "sandkit.compose.folder";
/// Marks a volume that has no name in the file, and ends with its service.
pub(crate) const VOLUME_IS_ANONYMOUS: &str = "sandkit.compose.anonymous";
