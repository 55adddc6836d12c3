//! The preparation that every local runtime shares, and the parts from which a runtime builds its plan.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use rustix::thread::CapabilitySet;
use sandkit_core::driver::Section;
use sandkit_core::{Caveat, Error, ErrorKind, Mount, Result, SandboxId, SandboxInfo, Spec};
use sandkit_protocol::Role;
use sandkit_protocol::accounts::{self, Account};
use sandkit_protocol::config::{AgentConfig, Confinement};
use sandkit_protocol::id_map::IdMap;
use sandkit_protocol::layer::{LayerFolders, RestoreOptions};
use sandkit_protocol::plan::{LaunchPlan, Overlay, PlannedEntry, RootSetup};
use sandkit_protocol::wire::ByteString;

use super::seccomp::{self, GuestKernel};
use super::users::Users;
use super::{BackendResources, Cgroups, Layout, RuntimePlan, host_image};
use crate::caveats::SOCKETS_IN_32_BIT_PROGRAMS;
use crate::{
    MemorySnapshotConfig, RestoreSource, SandboxDescriptor, SavedMemory, has_router_program, resolve_mounts,
    root_linux_capabilities,
};

// Folders in the sandbox's folder.
const ROOT: &str = "root";
const OVERLAY_UPPER: &str = "changes";
const OVERLAY_WORK: &str = "work";
/// For the image `host`: a copy of the initial files of the root, which a diff uses as its baseline.
const SKELETON: &str = "skeleton";

const LOADER_OF_32_BIT_GLIBC: &str = "/lib/ld-linux.so.2";

/// Whether a sandbox that is restored from saved memory can have another CPU limit than its source.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CpuLimitOnRestore {
    /// A cgroup of the host enforces the limit.
    MayChange,
    /// The limit is part of the saved state.
    Fixed,
}

/// All that is known about a sandbox before its runtime plans the launch.
pub struct SpawnContext<'a> {
    /// What the user asked for.
    pub spec: Spec,
    /// The spec with every default resolved, and the sandbox's id.
    pub info: SandboxInfo,
    /// The sandbox's file system.
    pub layout: Layout,
    /// The folder that the sandbox's keeper will create.
    pub folder: PathBuf,
    /// The static program on this host.
    pub program: &'a Path,
    /// Where cgroups can be created.
    pub cgroups: &'a Cgroups,
    pub(super) users: Users,
    restore_source: Option<RestoreSource>,
    /// The image's variables, with the spec's over them.
    env: BTreeMap<String, String>,
}

/// All that the owner needs to start a sandbox.
pub(super) struct Launch {
    pub(super) plan: LaunchPlan,
    pub(super) descriptor: SandboxDescriptor,
    /// The layer that the plan applies.
    pub(super) layer: Option<Section>,
    /// How much the runtime may have to read before the agent can answer.
    pub(super) bytes_to_restore: u64,
}

impl<'a> SpawnContext<'a> {
    /// Chooses the sandbox's id, and resolves its settings and mounts. `image` is `None` for the image `host`. Blocks.
    pub(super) fn new(
        backend: &str,
        resources: &'a BackendResources,
        spec: Spec,
        users: Users,
        image: Option<&sandkit_image::UnpackedImage>,
        restore_source: Option<RestoreSource>,
    ) -> Result<Self> {
        let mut info = SandboxInfo::new(SandboxId::random(backend)?, &spec);
        info.image = image.map_or(host_image::NAME, |image| &image.name).to_owned();
        info.image_id = image.map_or(host_image::NAME, |image| &image.id).to_owned();
        info.caveats.extend(users.caveat(image));
        let image_config = image.map(|image| image.config.clone()).unwrap_or_default();
        let env = image_config.apply(&spec, &mut info);

        let mut layout = match image {
            Some(image) => Layout::overlay(image.path.clone()),
            None => host_image::layout(&resources.home)?,
        };
        layout.check_image()?;
        layout.add_mounts(resolve_mounts(&mut info, &resources.home)?)?;
        Ok(Self {
            folder: resources.keepers.folder_of(&info.id),
            program: resources.keepers.program(),
            cgroups: &resources.cgroups,
            spec,
            info,
            layout,
            users,
            restore_source,
            env,
        })
    }

    /// The image in the cache. `None` for the image `host`.
    pub fn image(&self) -> Option<&Path> {
        self.layout.image.as_deref()
    }

    /// The user namespace in which the runtime starts. `None` if the runtime has none, or this sandbox cannot use one.
    pub fn id_map(&self) -> Option<&IdMap> {
        self.users.id_map()
    }

    /// Looks the sandbox's user up from the host, for a runtime that maps that user as the sandbox starts. Blocks.
    pub fn account(&self) -> Result<Account> {
        let read = |path, built_in: &str| match self.image() {
            Some(_) => (path, self.layout.read_small_file(path)),
            None => (path, built_in.to_owned()),
        };
        let mut files = [
            read("/etc/passwd", host_image::PASSWD),
            read("/etc/group", host_image::GROUP),
        ];
        if let Some(source) = &self.restore_source {
            source.override_from_layer(&mut files);
        }
        let [(_, passwd), (_, group)] = &files;
        accounts::resolve(&self.info.user, passwd, group).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("the image has no user `{}`", self.info.user),
            )
            .with_fix("name a user from the image's /etc/passwd, or give a uid")
        })
    }

    /// The saved memory to restore, if any.
    ///
    /// Fails with `Unsupported` if another runtime saved the memory, or if the spec changes a setting
    /// that is part of the saved kernel's state.
    pub fn saved_memory(
        &self,
        config: &MemorySnapshotConfig,
        cpu_limit: CpuLimitOnRestore,
    ) -> Result<Option<&SavedMemory>> {
        let Some(memory) = self.unchecked_memory() else {
            return Ok(None);
        };
        let refuse = |message: String, fix: &str| {
            Err(Error::new(ErrorKind::Unsupported, message).with_fix(format!("{fix}, or set `files_only`")))
        };
        let saved_by = &memory.config.runtime_version;
        if *saved_by != config.runtime_version {
            let message = format!(
                "the memory was saved by {saved_by}, and this is {}",
                config.runtime_version
            );
            return refuse(message, "use that one");
        }
        if self.info.group.is_some() && !memory.config.can_join_group {
            return refuse(
                "an earlier sandkit saved this memory, so it cannot join a `group`".into(),
                "leave that out",
            );
        }
        let old = &memory.source;
        let new = &self.info;
        let old_mounts = describe_mounts(&old.mounts);
        let new_mounts = describe_mounts(&new.mounts);
        if old_mounts != new_mounts {
            let message = format!(
                "saved processes need the mounts that they had, [{old_mounts}], and the spec has [{new_mounts}]"
            );
            return refuse(message, "give those mounts");
        }
        let options = [
            ("memory", old.limits.memory != new.limits.memory),
            ("pids", old.limits.pids != new.limits.pids),
            (
                "cpus",
                old.limits.cpus != new.limits.cpus && cpu_limit == CpuLimitOnRestore::Fixed,
            ),
            ("disk", old.limits.disk != new.limits.disk),
            (
                "allow_privilege_escalation",
                old.privilege_escalation != new.privilege_escalation,
            ),
            ("flatten_owners", self.spec.flattens_owners()),
        ];
        match options.into_iter().find(|(_, has_changed)| *has_changed) {
            Some((option, _)) => refuse(
                format!("`{option}` cannot change under saved processes"),
                "leave it out",
            ),
            None => Ok(Some(memory)),
        }
    }

    /// Any saved memory, without the checks of [`saved_memory`](Self::saved_memory).
    fn unchecked_memory(&self) -> Option<&SavedMemory> {
        self.restore_source.as_ref()?.memory.as_ref()
    }

    /// The restrictions for an agent that runs as root on `kernel`, and keeps the [`root_linux_capabilities`].
    pub fn confinement(&self, kernel: GuestKernel) -> Result<Confinement> {
        let seccomp = seccomp::program(kernel).map_err(|cause| {
            Error::new(
                ErrorKind::Unavailable,
                format!("no seccomp filter for this machine: {cause}"),
            )
        })?;
        let shares_network = false;
        let capabilities: CapabilitySet = root_linux_capabilities(self.info.privilege_escalation, shares_network)
            .into_iter()
            .filter_map(CapabilitySet::from_name)
            .collect();
        let is_gvisor = kernel != GuestKernel::Linux;
        Ok(Confinement {
            protect_proc_and_devices: false,
            capabilities: capabilities.bits(),
            allow_escalation: self.info.privilege_escalation,
            // On Linux a pids cgroup enforces the limit.
            process_limit: if is_gvisor { self.info.limits.pids } else { None },
            freezes_with_ptrace: is_gvisor,
            seccomp,
            system_setup: None,
        })
    }

    /// How to apply the layer that the sandbox is restored from, if there is one.
    pub fn restore_options(&self, single_user: Option<(u32, u32)>) -> Option<RestoreOptions> {
        let source = self.restore_source.as_ref()?;
        Some(source.plan(&self.spec, &self.info.user, single_user))
    }

    /// The folder on the host that becomes the sandbox's root, for a runtime that takes a folder.
    pub fn root_folder(&self) -> PathBuf {
        self.folder.join(ROOT)
    }

    /// What the keeper must create for [`root_folder`](Self::root_folder) and its overlay.
    pub fn root_folder_entries(&self) -> Vec<PlannedEntry> {
        let mut contents = vec![PlannedEntry::Folder(ByteString::from_os_str(ROOT))];
        if self.image().is_some() {
            contents
                .extend([OVERLAY_UPPER, OVERLAY_WORK].map(|name| PlannedEntry::Folder(ByteString::from_os_str(name))));
        }
        contents.extend(self.layout.skeleton.iter().map(|entry| entry.clone().under(ROOT)));
        contents
    }

    /// The overlay to mount on the root folder. The image `host` has none.
    pub fn overlay(&self) -> Option<Overlay> {
        Some(Overlay {
            lower: ByteString::from_os_str(self.image()?),
            upper: ByteString::from_os_str(self.folder.join(OVERLAY_UPPER)),
            work: ByteString::from_os_str(self.folder.join(OVERLAY_WORK)),
        })
    }

    /// What a `volatile` overlay leaves in the sandbox's folder. It must be removed before the next mount.
    pub fn stale_overlay_path() -> ByteString {
        ByteString::from_os_str(Path::new(OVERLAY_WORK).join("work"))
    }

    /// The start of a command line that prepares the root as `setup` says, and then runs the rest.
    pub fn argv_prefix_to_prepare_root(&self, setup: &RootSetup) -> Result<Vec<ByteString>> {
        let json =
            serde_json::to_vec(setup).map_err(|cause| Error::io("cannot encode the sandbox's root", cause.into()))?;
        Ok(vec![
            ByteString::from_os_str(self.program),
            ByteString::from_os_str(Role::PrepareRoot.argument()),
            ByteString(json),
        ])
    }

    /// Where the host finds the files of a sandbox that runs in [`root_folder`](Self::root_folder).
    pub fn layer_folders(&self, single_user: Option<(u32, u32)>) -> LayerFolders {
        let mount_points = self.layout.mount_points();
        let id_map = self.id_map().filter(|id_map| id_map.has_subordinate_ids()).cloned();
        match self.overlay() {
            Some(overlay) => LayerFolders {
                written: overlay.upper,
                image: overlay.lower,
                skeleton: None,
                mount_points,
                single_user,
                id_map,
            },
            None => LayerFolders {
                written: ByteString::from_os_str(self.root_folder()),
                image: ByteString::from_os_str(self.folder.join(SKELETON)),
                skeleton: Some(self.layout.skeleton.clone()),
                mount_points,
                single_user,
                id_map,
            },
        }
    }

    /// Joins the runtime's plan with what is the same for every runtime. Blocks.
    pub(super) fn into_launch(self, runtime_plan: RuntimePlan, mut backend_caveats: Vec<Caveat>) -> Result<Launch> {
        let saved_ca = self.unchecked_memory().and_then(|memory| memory.config.ca.clone());
        let can_join_group = self
            .unchecked_memory()
            .is_none_or(|memory| memory.config.can_join_group);
        let may_run_32_bit_glibc = self.layout.may_have(LOADER_OF_32_BIT_GLIBC);
        backend_caveats.retain(|caveat| {
            caveat.can_affect(&self.spec) && (may_run_32_bit_glibc || caveat.name() != SOCKETS_IN_32_BIT_PROGRAMS)
        });
        let mut info = self.info;
        info.caveats.extend(backend_caveats);
        info.caveats.extend(runtime_plan.caveats);
        info.default_limits = runtime_plan.default_limits;
        let mut descriptor = SandboxDescriptor::new(info)?;
        descriptor.layer_folders = runtime_plan.layer_folders;
        // A clone keeps the agent that its source had.
        let config_of_clone = |config| MemorySnapshotConfig {
            can_join_group,
            ..config
        };
        descriptor.memory_snapshots = runtime_plan.memory_snapshots.map(config_of_clone);
        descriptor.has_router = descriptor.is_detached() && has_router_program();
        // Restored processes may have loaded their source's CA certificate, and would trust no other.
        descriptor.ca = saved_ca.or(descriptor.ca);

        let layer = self.restore_source.map(|source| source.layer.tar);
        let bytes_to_restore = copied_bytes(&runtime_plan.contents) + layer.as_ref().map_or(0, |layer| layer.length);
        let plan = LaunchPlan {
            folder: ByteString::from_os_str(self.folder),
            image: self.layout.image.map(ByteString::from_os_str),
            contents: runtime_plan.contents,
            cgroups: runtime_plan.cgroups.cgroups,
            oom_counter: runtime_plan.cgroups.oom_counter,
            memory_watch: runtime_plan.cgroups.memory_watch,
            argv: runtime_plan.argv,
            id_map: self.users.id_map().cloned(),
            transport: runtime_plan.transport,
            checkpoint_commands: runtime_plan.checkpoint_commands,
            vm: runtime_plan.vm,
            config: AgentConfig {
                confinement: Some(runtime_plan.confinement),
                ..descriptor.agent_config(self.env)
            },
            lifetime: self.spec.get_lifetime(),
        };
        Ok(Launch {
            plan,
            descriptor,
            layer,
            bytes_to_restore,
        })
    }
}

/// The size of the files that are linked or copied into the sandbox's folder, such as saved memory. Blocks.
fn copied_bytes(contents: &[PlannedEntry]) -> u64 {
    let size = |entry: &PlannedEntry| match entry {
        PlannedEntry::LinkOrCopy(_, source) => source.as_path().metadata().map_or(0, |metadata| metadata.len()),
        _ => 0,
    };
    contents.iter().map(size).sum()
}

/// The mounts as a saved kernel knows them: by target and access, and not by source.
fn describe_mounts(mounts: &[Mount]) -> String {
    let describe = |mount: &Mount| format!("{}{}", mount.guest(), if mount.is_writable() { ":rw" } else { "" });
    mounts.iter().map(describe).collect::<Vec<_>>().join(", ")
}

/// Leaves out the values of variables.
impl fmt::Debug for SpawnContext<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpawnContext")
            .field("id", &self.info.id)
            .field("layout", &self.layout)
            .finish_non_exhaustive()
    }
}
