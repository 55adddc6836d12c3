//! Plans a sandbox on gVisor: its files, and the commands that run, save and restore it.

use std::path::{Path, PathBuf};

use sandkit_core::{Error, ErrorKind, Limits, Result};
use sandkit_host::{CpuLimitOnRestore, GuestKernel, MemorySnapshotConfig, RuntimePlan, SavedMemory, SpawnContext};
use sandkit_protocol::config::{CgroupContent, CgroupMount, SystemSetup};
use sandkit_protocol::layer::RestoreOptions;
use sandkit_protocol::plan::{CHECKPOINT_FOLDER, CheckpointCommands, PlannedEntry, RootSetup, Transport};
use sandkit_protocol::wire::ByteString;

use crate::runsc::{Runsc, STATE_FOLDER};
use crate::{bundle, caveats};

/// The agent's program, in the sandbox's folder. Saved memory can be restored only with the very program that ran.
const AGENT_FILE: &str = "agent";
/// Added to a memory limit for gVisor's own kernel, so that the workload gets the whole limit.
const KERNEL_MEMORY_BYTES: u64 = 96 << 20;
/// Room for the workload to overshoot its memory limit until the memory watch kills a process. Beyond this margin, the
/// host's OOM killer ends the sandbox.
const MEMORY_MARGIN_BYTES: u64 = 256 << 20;

const CPU_PERIOD_MICROS: f64 = 100_000.0;

/// The flags and the OCI configuration with which runsc starts. runsc restores memory only under those that saved it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Revision {
    /// Those of release 0.1.0.
    First = 0,
    Current = 1,
}

pub(crate) fn plan(runsc: &Runsc, context: &SpawnContext) -> Result<RuntimePlan> {
    let single_user = context.single_user;
    let mut memory_config = MemorySnapshotConfig::new(
        runsc.version().to_owned(),
        Some(AGENT_FILE.into()),
        Some(runsc.checkpoint_support()),
    );
    let saved_memory = context.saved_memory(&memory_config, CpuLimitOnRestore::MayChange)?;
    let revision = match saved_memory {
        Some(memory) if memory.config.launch_revision == Revision::First as u32 => Revision::First,
        _ => Revision::Current,
    };
    memory_config.launch_revision = revision as u32;

    let commands = Commands {
        runsc,
        context,
        revision,
    };
    let restore_options = context.restore_options();
    let argv = match saved_memory {
        Some(_) => commands.restore(restore_options)?,
        None => commands.run(restore_options)?,
    };
    // A clone's tunnel is on the other stream than its source's, which is how its agent knows that it is a clone.
    let transport = match saved_memory.map(|memory| memory.transport) {
        Some(Transport::TunnelOnStdin) => Transport::TunnelOnStdout,
        _ => Transport::TunnelOnStdin,
    };
    // runsc restores memory only as root.
    let (checkpoint_commands, memory_snapshots) = if runsc.is_root {
        (Some(commands.for_checkpoints()?), Some(memory_config))
    } else {
        (None, None)
    };
    let info = &context.info;
    let mut confinement = context.confinement(GuestKernel::Gvisor {
        has_working_lgetxattr: runsc.has_working_lgetxattr(),
    })?;
    let mut caveats = Vec::new();
    match revision {
        Revision::First => {
            confinement.capabilities &= bundle::FIRST_CAPABILITY_MASK;
            caveats.push(caveats::stale_hard_links());
        }
        Revision::Current => {
            confinement.system_setup = Some(SystemSetup {
                sets_up_dev_and_sys: false,
                cgroups: cgroup_mounts(&info.limits),
                has_single_user: single_user.is_some(),
            });
        }
    }
    Ok(RuntimePlan {
        contents: contents(context, saved_memory, revision)?,
        cgroups: context.cgroups.plan_with_memory_watch(
            &info.id,
            &info.limits,
            KERNEL_MEMORY_BYTES,
            MEMORY_MARGIN_BYTES,
        ),
        argv,
        transport,
        checkpoint_commands,
        vm: None,
        confinement,
        layer_folders: Some(context.layer_folders()),
        memory_snapshots,
        default_limits: Limits::default(),
        caveats,
    })
}

/// The hierarchies in gVisor's own kernel that show `limits` to programs. The host's cgroups enforce those limits.
fn cgroup_mounts(limits: &Limits) -> Vec<CgroupMount> {
    if limits.memory.is_none() && limits.cpus.is_none() {
        return Vec::new();
    }
    let bytes = limits.memory.map(|limit| limit.as_u64().to_string());
    let quota = limits.cpus.map(|cores| format!("{:.0}", cores * CPU_PERIOD_MICROS));
    let mount = |controller: &str, value: Option<(&str, String)>| CgroupMount {
        controllers: controller.to_owned(),
        content: CgroupContent::Values(Vec::from_iter(value.map(|(file, value)| (file.to_owned(), value)))),
    };
    vec![
        mount("memory", bytes.map(|bytes| ("memory.limit_in_bytes", bytes))),
        mount("cpu", quota.map(|quota| ("cpu.cfs_quota_us", quota))),
        // A JVM ignores every limit unless these two are mounted as well.
        mount("cpuacct", None),
        mount("cpuset", None),
    ]
}

/// A rootless runsc maps only the sandbox's root, so any other user is refused.
pub(crate) fn single_user(runsc: &Runsc, context: &SpawnContext) -> Result<Option<(u32, u32)>> {
    if runsc.is_root {
        return Ok(None);
    }
    if context.user_ids()? != (0, 0) {
        let message = format!(
            "the image's user `{}` needs the capability `user`, which is absent here",
            context.info.user
        );
        return Err(Error::new(ErrorKind::Unsupported, message).with_fix("run sandkit as root"));
    }
    Ok(Some((0, 0)))
}

/// The OCI bundle, the agent's program, and any saved memory.
fn contents(
    context: &SpawnContext,
    saved_memory: Option<&SavedMemory>,
    revision: Revision,
) -> Result<Vec<PlannedEntry>> {
    let mut contents = context.root_folder_entries();
    let config = bundle::config(context, &context.folder.join(AGENT_FILE), revision)?;
    contents.push(PlannedEntry::File(ByteString::from_os_str("config.json"), config));
    let Some(memory) = saved_memory else {
        contents.push(PlannedEntry::LinkOrCopy(
            ByteString::from_os_str(AGENT_FILE),
            ByteString::from_os_str(context.program),
        ));
        return Ok(contents);
    };
    contents.push(PlannedEntry::Folder(ByteString::from_os_str(CHECKPOINT_FOLDER)));
    for (name, source) in &memory.files {
        let target = if Some(name) == memory.config.agent_file.as_ref() {
            PathBuf::from(AGENT_FILE)
        } else {
            Path::new(CHECKPOINT_FOLDER).join(name)
        };
        contents.push(PlannedEntry::LinkOrCopy(
            ByteString::from_os_str(target),
            ByteString::from_os_str(source),
        ));
    }
    Ok(contents)
}

/// Builds the command lines for one sandbox.
struct Commands<'a> {
    runsc: &'a Runsc,
    context: &'a SpawnContext<'a>,
    revision: Revision,
}

impl Commands<'_> {
    /// Mounts the root, applies any layer, and starts a fresh agent.
    fn run(&self, restore_options: Option<RestoreOptions>) -> Result<Vec<ByteString>> {
        let setup = RootSetup {
            make_tmp_placeholder: true,
            ..self.root_setup(restore_options)
        };
        let mut argv = self.context.argv_prefix_to_prepare_root(&setup)?;
        argv.extend(self.runsc_command(&["run"]));
        Ok(argv)
    }

    /// Mounts the root, applies any layer, and restores the memory in the checkpoint folder.
    fn restore(&self, restore_options: Option<RestoreOptions>) -> Result<Vec<ByteString>> {
        let mut argv = self
            .context
            .argv_prefix_to_prepare_root(&self.root_setup(restore_options))?;
        argv.extend(self.runsc_command(&["restore", &image_path_flag()]));
        Ok(argv)
    }

    /// After a checkpoint the sandbox's files are in place already, so these commands apply no layer.
    fn for_checkpoints(&self) -> Result<CheckpointCommands> {
        Ok(CheckpointCommands {
            save: self.runsc_command(&["checkpoint", &image_path_flag()]),
            restore: self.restore(None)?,
            restart: self.run(None)?,
            stale_paths: vec![
                ByteString::from_os_str(STATE_FOLDER),
                SpawnContext::stale_overlay_path(),
            ],
        })
    }

    fn root_setup(&self, restore_options: Option<RestoreOptions>) -> RootSetup {
        RootSetup {
            target: ByteString::from_os_str(self.context.root_folder()),
            create_namespaces: true,
            overlay: self.context.overlay(),
            restore: restore_options,
            mount_points: self.context.layout.mount_points(),
            make_tmp_placeholder: false,
        }
    }

    /// `runsc FLAG… SUBCOMMAND… ID`.
    fn runsc_command(&self, subcommand: &[&str]) -> Vec<ByteString> {
        let mut argv = self.runsc.base_command();
        if self.revision == Revision::Current {
            // Without `shared`, gVisor caches a size for each name of a hard-linked file, and appends overwrite data.
            argv.extend(["--file-access=shared", "--net-raw"].map(ByteString::from_os_str));
            // `--host-uds=all` would make every socket on the root a host's socket, which passes no credentials.
            if self.context.info.mounts.iter().any(|mount| mount.get_tmpfs().is_none()) {
                argv.extend(["--host-uds=open", "--host-fifo=open"].map(ByteString::from_os_str));
            }
        }
        if self.context.info.privilege_escalation {
            argv.push(ByteString::from_os_str("--allow-suid"));
        }
        argv.extend(subcommand.iter().map(ByteString::from_os_str));
        argv.push(ByteString::from_os_str(self.context.info.id.as_str()));
        argv
    }
}

/// runsc calls saved memory an image.
fn image_path_flag() -> String {
    format!("--image-path={CHECKPOINT_FOLDER}")
}
