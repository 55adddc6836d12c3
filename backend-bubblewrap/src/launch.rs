//! Plans a sandbox on bubblewrap, which is mostly bwrap's command line.

use std::io;
use std::path::Path;

use rustix::thread::CapabilitySet;
use sandkit_core::{Error, ErrorKind, Limits, Result};
use sandkit_host::{AGENT_PATH, Bind, GuestKernel, RuntimePlan, SpawnContext, shared_memory_size};
use sandkit_protocol::Role;
use sandkit_protocol::config::{Confinement, DEFAULT_HOSTNAME, HOST_SYSFS, SystemSetup};
use sandkit_protocol::plan::{RootSetup, Transport};
use sandkit_protocol::wire::ByteString;

use crate::apparmor;
use crate::bwrap::Bwrap;

const ISOLATION_FLAGS: [&str; 10] = [
    "--unshare-pid",
    "--unshare-net",
    "--unshare-ipc",
    "--unshare-uts",
    "--unshare-cgroup-try",
    "--new-session",
    "--die-with-parent",
    "--as-pid-1",
    "--cap-drop",
    "ALL",
];

/// The part of `/sys` that describes processors and memory.
const SYSFS_PROCESSORS: &str = "/sys/devices/system";
/// The agent sets the sandbox up with these. No command gets them.
const SETUP_CAPABILITIES: CapabilitySet = CapabilitySet::SYS_ADMIN
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::SETPCAP);

pub(crate) fn plan(bwrap: &Bwrap, context: &SpawnContext) -> Result<RuntimePlan> {
    let is_host_root = rustix::process::getuid().is_root();
    let single_user = context.single_user;
    let info = &context.info;
    let mut confinement = Confinement {
        protect_proc_and_devices: is_host_root,
        system_setup: Some(SystemSetup {
            sets_up_dev_and_sys: single_user.is_none(),
            cgroups: match single_user {
                None => context.cgroups.mounts(&info.limits),
                Some(_) => Vec::new(),
            },
            has_single_user: single_user.is_some(),
        }),
        ..context.confinement(GuestKernel::Linux)?
    };
    if bwrap.is_confined || single_user.is_some_and(|(uid, _)| uid != 0) {
        // A single user other than root has no capability. Under a confined bwrap, nobody could use one.
        confinement.capabilities = 0;
    }

    let root = RootMount::plan(bwrap, context, single_user)?;
    let mut argv = root.prefix;
    argv.push(ByteString::from_os_str(&bwrap.path));
    // bwrap makes the user namespace for a single user. For several users, the keeper has made it.
    if let Some((uid, gid)) = single_user {
        argv.extend(
            ["--unshare-user", "--uid", &uid.to_string(), "--gid", &gid.to_string()].map(ByteString::from_os_str),
        );
    }
    argv.extend(ISOLATION_FLAGS.map(ByteString::from_os_str));
    argv.extend(["--hostname", info.hostname.as_deref().unwrap_or(DEFAULT_HOSTNAME)].map(ByteString::from_os_str));
    let mut startup_capabilities = CapabilitySet::from_bits_retain(confinement.capabilities);
    if !startup_capabilities.is_empty() {
        // The agent keeps this capability for its link, since the network can be turned on later.
        startup_capabilities |= CapabilitySet::NET_ADMIN;
    }
    if single_user.is_none() || is_host_root {
        startup_capabilities |= SETUP_CAPABILITIES;
    }
    for (name, _) in startup_capabilities.iter_names() {
        argv.extend(["--cap-add", &format!("CAP_{name}")].map(ByteString::from_os_str));
    }
    argv.extend(root.flags);
    argv.extend(mount_flags(bwrap, context));
    argv.extend(sysfs_flags(context, single_user.is_some()));
    argv.extend(["--chdir", "/", "--", AGENT_PATH, Role::HandoverAgent.argument()].map(ByteString::from_os_str));

    Ok(RuntimePlan {
        contents: context.root_folder_entries(),
        cgroups: context.cgroups.plan(&info.id, &info.limits),
        argv,
        transport: Transport::Handover,
        checkpoint_commands: None,
        vm: None,
        confinement,
        layer_folders: Some(context.layer_folders()),
        memory_snapshots: None,
        default_limits: Limits::default(),
        caveats: Vec::new(),
    })
}

/// The uid and gid of a sandbox that has a single user, who on the host is the user that runs sandkit.
pub(crate) fn single_user(context: &SpawnContext) -> Result<Option<(u32, u32)>> {
    if context.id_map().is_some() {
        return Ok(None);
    }
    let (uid, gid) = context.user_ids()?;
    let mounts_host_files = context.info.mounts.iter().any(|mount| mount.get_tmpfs().is_none());
    if rustix::process::getuid().is_root() && uid != 0 && mounts_host_files {
        let message = format!(
            "the user `{}` would have root's access to the mounts, since sandkit runs as root with a single user",
            context.info.user
        );
        return Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix("run sandkit as an ordinary user, set the user to root, or use another backend"));
    }
    Ok(Some((uid, gid)))
}

/// The start of a command line in which an outer bwrap runs the rest as root of a new user namespace.
///
/// sandkit's program could make the namespace itself, but some hosts allow user namespaces to bwrap alone.
pub(crate) fn user_namespace_prefix(bwrap: &Bwrap, extra_flags: &[&str]) -> Vec<ByteString> {
    let mut argv = vec![ByteString::from_os_str(&bwrap.path)];
    argv.extend(["--unshare-user", "--uid", "0", "--gid", "0"].map(ByteString::from_os_str));
    argv.extend(["--cap-add", "ALL", "--dev-bind", "/", "/"].map(ByteString::from_os_str));
    argv.extend(extra_flags.iter().map(ByteString::from_os_str));
    argv.push(ByteString::from_os_str("--"));
    argv
}

/// How the sandbox's root gets mounted.
struct RootMount {
    /// What runs ahead of bwrap, if bwrap cannot prepare the root itself.
    prefix: Vec<ByteString>,
    /// bwrap's flags for `/`.
    flags: Vec<ByteString>,
}

impl RootMount {
    fn plan(bwrap: &Bwrap, context: &SpawnContext, single_user: Option<(u32, u32)>) -> Result<Self> {
        let root_folder = ByteString::from_os_str(context.root_folder());
        let bind_root_folder = vec![
            ByteString::from_os_str("--bind"),
            root_folder.clone(),
            ByteString::from_os_str("/"),
        ];
        // What a sandbox has written may redirect a mount. `Role::PrepareRoot` checks that, wherever it can run.
        let are_mounts_checked = if bwrap.is_confined {
            refuse_redirected_mounts(context).map(|()| true)?
        } else {
            !context.is_restart()
        };
        match (context.overlay(), context.restore_options()) {
            (None, None) if are_mounts_checked => Ok(Self {
                prefix: Vec::new(),
                flags: bind_root_folder,
            }),
            // bwrap's own overlay is not volatile, so the sandbox's end waits until the host's whole disk is synced.
            // It is used only where the alternative is a second bwrap, which AppArmor may not allow.
            (Some(overlay), None) if are_mounts_checked && single_user.is_some() && bwrap.has_overlay_flags() => {
                let lowest_first = overlay.lowers.into_iter().rev();
                let mut flags =
                    Vec::from_iter(lowest_first.flat_map(|lower| [ByteString::from_os_str("--overlay-src"), lower]));
                flags.extend([
                    ByteString::from_os_str("--overlay"),
                    overlay.upper,
                    overlay.work,
                    ByteString::from_os_str("/"),
                ]);
                Ok(Self {
                    prefix: Vec::new(),
                    flags,
                })
            }
            _ if bwrap.is_confined => {
                let action = if bwrap.has_overlay_flags() {
                    "copy saved files into a sandbox, which an archive, `flatten_owners` or a mount over a snapshot's \
                     files needs"
                } else {
                    "mount an image or saved files, and before 0.11 bubblewrap mounts no overlay itself"
                };
                Err(apparmor::refusal(&bwrap.path, action))
            }
            (overlay, restore) => {
                let setup = RootSetup {
                    target: root_folder,
                    // A sandbox with several users has its user namespace already, but needs a mount namespace.
                    // A single-user sandbox gets both from the outer bwrap.
                    create_namespaces: single_user.is_none(),
                    overlay,
                    restore,
                    mount_points: context.layout.mount_points(),
                    make_tmp_placeholder: false,
                };
                let mut prefix = match single_user {
                    Some(_) => user_namespace_prefix(bwrap, &["--die-with-parent"]),
                    None => Vec::new(),
                };
                prefix.extend(context.argv_prefix_to_prepare_root(&setup)?);
                Ok(Self {
                    prefix,
                    flags: bind_root_folder,
                })
            }
        }
    }
}

/// Refuses a stopped sandbox that has put a symbolic link on the way to a mount point, which bwrap could follow to the
/// host's files. The layers below what the sandbox wrote were checked at its first start. Blocks.
fn refuse_redirected_mounts(context: &SpawnContext) -> Result<()> {
    if !context.is_restart() {
        return Ok(());
    }
    let written = context.layer_folders().written;
    for mount_point in context.layout.mount_points() {
        let mut path = written.as_path().to_owned();
        for name in mount_point.as_path().iter().skip(1) {
            path.push(name);
            match path.symlink_metadata() {
                Ok(metadata) if metadata.is_dir() => {}
                Ok(metadata) if metadata.is_symlink() => {
                    let message = "a mount needs a folder on the way here, and the sandbox has made it a symbolic link";
                    return Err(Error::new(ErrorKind::InvalidInput, message).with_path(mount_point.0.clone()));
                }
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    return Err(Error::io("cannot check the way to a mount", cause).with_path(mount_point.0.clone()));
                }
                _ => break,
            }
        }
    }
    Ok(())
}

/// With several users, the agent mounts a new sysfs. Linux lets a user namespace do that only while another sysfs is mounted
/// with nothing over its files. So bwrap binds the host's, and the agent unmounts that one afterwards.
///
/// In a single-user sandbox the agent may lack `CAP_SYS_ADMIN`, as under some AppArmor profiles. There bwrap binds just the
/// folders of the processors and the cgroups.
fn sysfs_flags(context: &SpawnContext, has_single_user: bool) -> Vec<ByteString> {
    let mut flags = Vec::from(["--dir", "/sys"].map(ByteString::from_os_str));
    let mut bind = |host: &Path, guest: &Path| {
        flags.extend([Path::new("--ro-bind-try"), host, guest].map(ByteString::from_os_str));
    };
    if has_single_user {
        bind(SYSFS_PROCESSORS.as_ref(), SYSFS_PROCESSORS.as_ref());
        for (host, guest) in context.cgroups.bind_mounts(&context.info.id, &context.info.limits) {
            bind(&host, &guest);
        }
    } else {
        bind("/sys".as_ref(), HOST_SYSFS.as_ref());
    }
    flags
}

/// Everything else that is mounted on the root.
fn mount_flags(bwrap: &Bwrap, context: &SpawnContext) -> Vec<ByteString> {
    let mut flags = Vec::from(["--proc", "/proc", "--dev", "/dev"].map(ByteString::from_os_str));
    flags.extend([
        ByteString::from_os_str("--ro-bind"),
        ByteString::from_os_str(context.program),
        ByteString::from_os_str(AGENT_PATH),
    ]);
    if bwrap.can_size_tmpfs() {
        let size = shared_memory_size(&context.spec).to_string();
        flags.extend(["--size", &size].map(ByteString::from_os_str));
    }
    flags.extend(["--tmpfs", "/dev/shm"].map(ByteString::from_os_str));
    for Bind {
        host,
        tmpfs,
        guest,
        writable,
    } in &context.layout.binds
    {
        let target = ByteString::from_os_str(guest);
        if let Some(tmpfs) = tmpfs {
            if let Some(size) = tmpfs.get_size() {
                flags.extend(["--size", &size.as_u64().to_string()].map(ByteString::from_os_str));
            }
            flags.extend(["--perms", &format!("{:o}", tmpfs.get_mode()), "--tmpfs"].map(ByteString::from_os_str));
            flags.push(target);
            continue;
        }
        match host {
            Some(source) if *writable => flags.extend([
                ByteString::from_os_str("--bind"),
                ByteString::from_os_str(source),
                target,
            ]),
            Some(source) => flags.extend([
                ByteString::from_os_str("--ro-bind"),
                ByteString::from_os_str(source),
                target,
            ]),
            None => flags.extend([
                ByteString::from_os_str("--tmpfs"),
                target.clone(),
                ByteString::from_os_str("--remount-ro"),
                target,
            ]),
        }
    }
    flags
}
