//! The preparation that every local runtime shares, and the parts from which a runtime builds its plan.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use rustix::thread::CapabilitySet;
use sandkit_core::driver::Section;
use sandkit_core::{Caveat, Error, ErrorKind, Mount, Result, SandboxId, SandboxInfo, Spec};
use sandkit_protocol::Role;
use sandkit_protocol::accounts;
use sandkit_protocol::config::{AgentConfig, Confinement};
use sandkit_protocol::id_map::IdMap;
use sandkit_protocol::layer::{LayerFolders, RestoreOptions};
use sandkit_protocol::persistent::{ROOT_FOLDER, SKELETON_FOLDER, UPPER_FOLDER, outlives_stop};
use sandkit_protocol::plan::{LaunchPlan, Overlay, Persistence, PlannedEntry, RootSetup};
use sandkit_protocol::wire::ByteString;

use super::seccomp::{self, GuestKernel};
use super::stopped::StoppedSandbox;
use super::unpacked::UnpackedStack;
use super::users::Users;
use super::{BackendResources, Cgroups, Layout, RuntimePlan, host_image};
use crate::caveats::{SINGLE_USER, SOCKETS_IN_32_BIT_PROGRAMS};
use crate::layers::ACCOUNT_FILES;
use crate::{
    MemorySnapshotConfig, RestoreSource, SandboxDescriptor, SavedMemory, has_router_program, resolve_mounts,
    root_linux_capabilities, tmpfs_options,
};

/// The overlay's `workdir`, in the sandbox's folder.
const OVERLAY_WORK: &str = "work";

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
    /// See [`LocalRuntime::single_user`](super::LocalRuntime::single_user).
    pub single_user: Option<(u32, u32)>,
    restore_source: Option<RestoreSource>,
    /// The snapshot's layers, if they are mounted and not copied.
    unpacked: Option<UnpackedStack>,
    /// The sandbox's last descriptor, if the sandbox is stopped and is to start again.
    previous: Option<SandboxDescriptor>,
    /// What keeps the image from being pruned.
    image_lock: Option<PathBuf>,
    /// The image's variables, with the spec's over them.
    env: BTreeMap<String, String>,
}

/// All that the owner needs to start a sandbox.
pub(super) struct Launch {
    pub(super) plan: LaunchPlan,
    pub(super) descriptor: SandboxDescriptor,
    /// The layer that the plan applies.
    pub(super) layer: Option<Section>,
    /// The layers that the plan mounts.
    pub(super) unpacked: Option<UnpackedStack>,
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
        stopped: Option<&StoppedSandbox>,
    ) -> Result<Self> {
        let mut info = match stopped {
            Some(stopped) => stopped.info(),
            None => SandboxInfo::new(SandboxId::random(backend)?, &spec),
        };
        // A restart makes the others anew. This one depends on how the sandbox came by its users.
        info.caveats.retain(|caveat| caveat.name() == SINGLE_USER);
        info.image = image.map_or(host_image::NAME, |image| &image.name).to_owned();
        info.image_id = image.map_or(host_image::NAME, |image| &image.id).to_owned();
        if stopped.is_none() || users.id_map().is_some() {
            info.caveats.extend(users.caveat(image));
        }
        let image_config = image.map(|image| image.config.clone()).unwrap_or_default();
        let env = image_config.apply(&spec, &mut info);

        let mut layout = match image {
            Some(image) => Layout::overlay(image.layers.clone()),
            None => host_image::layout(&resources.home)?,
        };
        let previous = stopped.map(|stopped| stopped.descriptor.clone());
        if let Some(skeleton) = previous
            .as_ref()
            .and_then(|previous| previous.layer_folders.as_ref()?.skeleton.clone())
        {
            layout.skeleton = skeleton;
        }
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
            single_user: None,
            restore_source,
            unpacked: None,
            previous,
            image_lock: image.map(|image| image.path.clone()),
            env,
        })
    }

    /// Gets the saved files ready: as layers to mount where that gives the same files, and otherwise to be copied. Blocks.
    pub(super) fn prepare_saved_files(&mut self, resources: &BackendResources, has_host_overlay: bool) -> Result<()> {
        let layer_folders = self.layer_folders();
        let Some(source) = &mut self.restore_source else {
            return Ok(());
        };
        let unpack = || UnpackedStack::prepare(resources, source.stack.clone(), &layer_folders);
        if source.stack.layers().is_empty() {
            // There is nothing to mount.
        } else if self.previous.is_some() {
            // The check comes before the keeper's start, which would discard any kept memory.
            self.unpacked = Some(unpack().and_then(|stack| stack.check().map(|()| stack))?);
        } else if has_host_overlay && !self.spec.flattens_owners() {
            // The copy meets any real fault again, and reports it.
            let unpacked =
                unpack().inspect_err(|error| tracing::debug!(cause = ?error.message(), "cannot mount the layers"));
            let is_unobstructed =
                |stack: &UnpackedStack| !self.layout.binds.iter().any(|bind| stack.obstructs(&bind.guest));
            self.unpacked = unpacked.ok().filter(is_unobstructed);
            if self.spec.is_persistent() {
                source.stack.sync().map_err(crate::layer_error)?;
            }
        } else if source.memory.is_some() {
            // A VM's saved memory comes with its whole disk.
            return Ok(());
        }
        source.pack_unmounted(self.unpacked.is_some(), &resources.snapshots.folder()?)
    }

    /// The image's disk or topmost layer in the cache. `None` for the image `host`.
    pub fn image(&self) -> Option<&Path> {
        self.layout.image_layers.first().map(PathBuf::as_path)
    }

    /// Whether the sandbox has run before, and so may have changed any of its files.
    pub fn is_restart(&self) -> bool {
        self.previous.is_some()
    }

    /// The user namespace in which the runtime starts. `None` if the runtime has none, or this sandbox cannot use one.
    pub fn id_map(&self) -> Option<&IdMap> {
        self.users.id_map()
    }

    /// Looks the uid and gid of the sandbox's user up from the host, for a runtime that maps that user as the sandbox
    /// starts. Blocks.
    pub fn user_ids(&self) -> Result<(u32, u32)> {
        if let Some(ids) = self
            .previous
            .as_ref()
            .and_then(|previous| previous.layer_folders.as_ref()?.single_user)
        {
            return Ok(ids);
        }
        let read = |path, built_in: &str| match self.image() {
            Some(_) => (path, self.layout.read_small_file(path)),
            None => (path, built_in.to_owned()),
        };
        let [passwd_path, group_path] = ACCOUNT_FILES;
        let mut files = [
            read(passwd_path, host_image::PASSWD),
            read(group_path, host_image::GROUP),
        ];
        if let Some(source) = &self.restore_source {
            source.override_account_files(&mut files);
        }
        let [(_, passwd), (_, group)] = &files;
        let account = accounts::resolve(&self.info.user, passwd, group);
        account.map(|account| (account.uid, account.gid)).ok_or_else(|| {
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
            ("shared_memory", old.limits.shared_memory != new.limits.shared_memory),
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

    /// How to apply the saved files that are copied into the sandbox, if there are any.
    pub fn restore_options(&self) -> Option<RestoreOptions> {
        self.restore_source
            .as_ref()?
            .plan(&self.spec, &self.info.user, self.single_user)
    }

    /// The folder on the host that becomes the sandbox's root, for a runtime that takes a folder.
    pub fn root_folder(&self) -> PathBuf {
        self.folder.join(ROOT_FOLDER)
    }

    /// What the keeper must create for [`root_folder`](Self::root_folder), its overlay and that overlay's layers.
    pub fn root_folder_entries(&self) -> Vec<PlannedEntry> {
        let folder = |name| PlannedEntry::Folder(ByteString::from_os_str(name));
        let mut contents = vec![folder(ROOT_FOLDER)];
        if self.overlay().is_some() {
            contents.extend([UPPER_FOLDER, OVERLAY_WORK].map(folder));
        } else {
            contents.extend(
                self.layout
                    .skeleton
                    .iter()
                    .map(|entry| entry.clone().under(ROOT_FOLDER)),
            );
        }
        if let Some(UnpackedStack { stack, .. }) = &self.unpacked {
            contents.extend(stack.layers().iter().map(|layer| {
                PlannedEntry::LinkOrCopy(
                    ByteString::from_os_str(layer.file_name()),
                    ByteString::from_os_str(stack.path_of(layer)),
                )
            }));
        }
        contents
    }

    /// The overlay to mount on the root folder. The image `host` has one only under a snapshot's layers.
    pub fn overlay(&self) -> Option<Overlay> {
        let layer_folders = self.layer_folders();
        layer_folders.is_overlay().then(|| Overlay {
            lowers: layer_folders.lowers(),
            upper: layer_folders.written,
            work: ByteString::from_os_str(self.folder.join(OVERLAY_WORK)),
            is_durable: self.info.persistent,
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
    pub fn layer_folders(&self) -> LayerFolders {
        let mut image_layers = self.layout.image_layers.iter().map(ByteString::from_os_str);
        let is_host_image = self.image().is_none();
        let has_overlay = !is_host_image || self.unpacked.is_some();
        let folders = LayerFolders {
            written: ByteString::from_os_str(self.folder.join(if has_overlay { UPPER_FOLDER } else { ROOT_FOLDER })),
            snapshot_layers: Vec::new(),
            image: image_layers
                .next()
                .unwrap_or_else(|| ByteString::from_os_str(self.folder.join(SKELETON_FOLDER))),
            lower_image_layers: image_layers.collect(),
            skeleton: is_host_image.then(|| self.layout.skeleton.clone()),
            mount_points: self.layout.mount_points(),
            single_user: self.single_user,
            id_map: self.id_map().cloned(),
        };
        match &self.unpacked {
            Some(unpacked) => unpacked.beneath(folders),
            None => folders,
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
        backend_caveats.retain(|caveat| !info.caveats.iter().any(|kept| kept.name() == caveat.name()));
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
        descriptor.layers = self
            .unpacked
            .as_ref()
            .map(|unpacked| unpacked.stack.layers.clone())
            .unwrap_or_default();
        let mut contents = runtime_plan.contents;
        let mut persistence = descriptor.is_persistent().then_some(Persistence::FirstStart);
        if let Some(previous) = &self.previous {
            descriptor.continue_from(previous);
            contents.retain(|entry| !entry.path().as_path().iter().next().is_some_and(outlives_stop));
            persistence = Some(Persistence::Restart);
        }

        let layer = self.restore_source.and_then(|source| source.tar);
        let bytes_to_restore = copied_bytes(&contents) + layer.as_ref().map_or(0, |layer| layer.length);
        let plan = LaunchPlan {
            folder: ByteString::from_os_str(self.folder),
            image: self.image_lock.map(ByteString::from_os_str),
            layer_locks: self.unpacked.as_ref().map(UnpackedStack::entries).unwrap_or_default(),
            persistence,
            contents,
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
            unpacked: self.unpacked,
            bytes_to_restore,
        })
    }
}

/// The size of the files that are linked or copied into the sandbox's folder, such as saved memory. Blocks.
fn copied_bytes(contents: &[PlannedEntry]) -> u64 {
    let size = |entry: &PlannedEntry| match entry {
        // A layer is mounted, and not read.
        PlannedEntry::LinkOrCopy(name, source) if !outlives_stop(name.as_path().as_os_str()) => {
            source.as_path().metadata().map_or(0, |metadata| metadata.len())
        }
        _ => 0,
    };
    contents.iter().map(size).sum()
}

/// The mounts as a saved kernel knows them: by target and access, and not by source.
fn describe_mounts(mounts: &[Mount]) -> String {
    let describe = |mount: &Mount| match mount.get_tmpfs() {
        Some(tmpfs) => format!("{}:tmpfs,{}", mount.guest(), tmpfs_options(tmpfs).join(",")),
        None => format!("{}{}", mount.guest(), if mount.is_writable() { ":rw" } else { "" }),
    };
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
