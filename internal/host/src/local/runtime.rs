//! What a runtime on this host contributes to its backend: the trait, and its part of a launch plan.

use std::path::PathBuf;

use sandkit_core::driver::Description;
use sandkit_core::{Caveat, Error, Limits, Result};
use sandkit_image::ImageFormat;
use sandkit_protocol::config::Confinement;
use sandkit_protocol::id_map::IdMap;
use sandkit_protocol::layer::LayerFolders;
use sandkit_protocol::plan::{CheckpointCommands, PlannedEntry, Transport};
use sandkit_protocol::vm::VmPlan;
use sandkit_protocol::wire::ByteString;

use super::cgroups::{CgroupPlan, Cgroups};
use super::context::SpawnContext;
use crate::MemorySnapshotConfig;

/// What differs between bubblewrap, gVisor and Firecracker.
pub trait LocalRuntime: Send + Sync + 'static {
    /// The backend's name.
    const NAME: &'static str;

    /// What the backend can do on this host.
    fn describe(&self, cgroups: &Cgroups) -> Description;

    /// The format in which the runtime takes an image. Only a runtime that takes folders can run the image `host`.
    fn image_format(&self) -> ImageFormat;

    /// The user namespace in which the keeper starts the runtime, for a runtime that cannot map several users itself.
    ///
    /// A sandbox may get these ids in another order, or none: see [`SpawnContext::id_map`].
    fn id_map(&self) -> Option<&IdMap> {
        None
    }

    /// The start of a command line that runs the rest as root of a new user namespace.
    /// Used only to run `Role::ReadLayer`, which reads a sandbox's changes and unpacks a snapshot's layers.
    ///
    /// Some hosts let only the runtime create user namespaces. If empty, sandkit's program makes the namespace itself.
    fn layer_reader_prefix(&self) -> Vec<ByteString> {
        Vec::new()
    }

    /// The `bwrap` that must mount the overlays of `Role::ReadLayer`, on a host where that role can mount nothing itself.
    fn overlay_mounter(&self) -> Option<PathBuf> {
        None
    }

    /// Fails if something is missing that a new sandbox needs, though running sandboxes do not. Blocks.
    fn check_can_spawn(&self) -> Result<()> {
        Ok(())
    }

    /// The uid and gid of the sandbox's only user, if it can have just one. Blocks.
    fn single_user(&self, _context: &SpawnContext) -> Result<Option<(u32, u32)>> {
        Ok(None)
    }

    /// Plans how to run one sandbox. Blocks.
    fn plan(&self, context: &SpawnContext) -> Result<RuntimePlan>;

    /// Removes what the runtime has cached besides images. Blocks.
    fn prune(&self) -> Result<()> {
        Ok(())
    }

    /// Turns the error of a sandbox that ended while starting into its cause and a fix. Blocks.
    ///
    /// If the result is `Unavailable` and safe to retry, the spawn is tried again, a few times.
    fn diagnose(&self, error: Error) -> Error;
}

/// Everything about a sandbox's launch that its runtime decides. No later step changes any of it.
#[derive(Debug)]
pub struct RuntimePlan {
    /// What the keeper creates in the sandbox's folder, in order.
    pub contents: Vec<PlannedEntry>,
    /// The host's cgroups, in which the runtime runs.
    pub cgroups: CgroupPlan,
    /// The runtime's command line. It is logged, and `ps` shows it, so it must hold no key and no variable's value.
    pub argv: Vec<ByteString>,
    /// How the keeper connects clients to the agent.
    pub transport: Transport,
    /// The commands that save and restore the runtime's memory, unless it has none or is a VMM.
    pub checkpoint_commands: Option<CheckpointCommands>,
    /// How to drive the runtime, if it is a VMM.
    pub vm: Option<VmPlan>,
    /// The restrictions that the agent puts on itself and on every command.
    pub confinement: Confinement,
    /// Where the host can read the sandbox's files. If `None`, only the agent can read them.
    pub layer_folders: Option<LayerFolders>,
    /// How the sandbox's memory is saved, if it can be.
    pub memory_snapshots: Option<MemorySnapshotConfig>,
    /// The limits that the runtime imposes where the spec sets none.
    pub default_limits: Limits,
    /// The sandbox's caveats, besides those of the backend.
    pub caveats: Vec<Caveat>,
}

/// The program at the path `chosen`, or else the program `name` on `PATH`.
pub fn find_program(chosen: Option<&str>, name: &str) -> Option<PathBuf> {
    if let Some(path) = chosen.and_then(|path| std::path::absolute(path).ok()) {
        return Some(path);
    }
    let search_path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&search_path)
        // A relative folder could hold a program that a sandbox wrote.
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

/// Whether bwrap failed because one of the host's mounts vanished, so that another attempt will work.
///
/// bwrap lists the host's mounts and then sets flags on each. A container's mount may be removed in between.
pub fn is_vanished_mount(error: &Error) -> bool {
    crate::without_keeper_log(error).contains("Unable to apply mount flags")
}
