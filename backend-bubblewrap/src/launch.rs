//! Plans a sandbox on bubblewrap, which is mostly bwrap's command line.

use rustix::thread::CapabilitySet;
use sandkit_core::{Error, ErrorKind, Limits, Result};
use sandkit_host::{AGENT_PATH, Bind, GuestKernel, RuntimePlan, SpawnContext, shared_memory_size};
use sandkit_protocol::Role;
use sandkit_protocol::accounts::Account;
use sandkit_protocol::config::Confinement;
use sandkit_protocol::plan::{RootSetup, Transport};
use sandkit_protocol::wire::ByteString;

use crate::bwrap::Bwrap;

const ISOLATION_FLAGS: [&str; 13] = [
    "--unshare-user",
    "--unshare-pid",
    "--unshare-net",
    "--unshare-ipc",
    "--unshare-uts",
    "--unshare-cgroup-try",
    "--hostname",
    "sandbox",
    "--new-session",
    "--die-with-parent",
    "--as-pid-1",
    "--cap-drop",
    "ALL",
];

pub(crate) fn plan(bwrap: &Bwrap, context: &SpawnContext) -> Result<RuntimePlan> {
    // bwrap maps one user of the sandbox to the host user that runs sandkit.
    let account = context.account()?;
    let single_user = Some((account.uid, account.gid));
    let is_host_root = rustix::process::getuid().is_root();
    if is_host_root && account.uid != 0 && !context.info.mounts.is_empty() {
        let message = format!(
            "the user `{}` would have root's access to the mounts, since sandkit runs as root",
            context.info.user
        );
        return Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix("run sandkit as an ordinary user, set the user to root, or use another backend"));
    }
    let root_user_confinement = context.confinement(GuestKernel::Linux)?;
    let confinement = Confinement {
        protect_host_files: is_host_root,
        capabilities: if account.uid == 0 {
            root_user_confinement.capabilities
        } else {
            0
        },
        ..root_user_confinement
    };

    let root = RootMount::plan(bwrap, context, single_user)?;
    let mut argv = root.prefix;
    argv.push(ByteString::from_os_str(&bwrap.path));
    argv.extend(ISOLATION_FLAGS.map(ByteString::from_os_str));
    argv.extend(user_flags(&account, &confinement));
    argv.extend(root.flags);
    argv.extend(mount_flags(bwrap, context));
    argv.extend(["--chdir", "/", "--", AGENT_PATH, Role::HandoverAgent.argument()].map(ByteString::from_os_str));

    Ok(RuntimePlan {
        contents: context.root_folder_entries(),
        cgroups: context.cgroups.plan(&context.info.id, &context.info.limits),
        argv,
        transport: Transport::Handover,
        checkpoint_commands: None,
        vm: None,
        confinement,
        layer_folders: Some(context.layer_folders(single_user)),
        memory_snapshots: None,
        default_limits: Limits::default(),
    })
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
        match (context.overlay(), context.restore_options(single_user)) {
            (None, None) => Ok(Self {
                prefix: Vec::new(),
                flags: bind_root_folder,
            }),
            (Some(overlay), None) if bwrap.has_overlay_flags() => {
                let mut flags = vec![ByteString::from_os_str("--overlay-src"), overlay.lower];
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
            // An old bwrap cannot mount an overlay, and no bwrap can apply a layer.
            (overlay, restore) => {
                let setup = RootSetup {
                    target: root_folder,
                    create_namespaces: false,
                    overlay,
                    restore,
                    mount_points: context.layout.mount_points(),
                    make_tmp_placeholder: false,
                };
                let mut prefix = user_namespace_prefix(bwrap, &["--die-with-parent"]);
                prefix.extend(context.prepare_root_prefix(&setup)?);
                Ok(Self {
                    prefix,
                    flags: bind_root_folder,
                })
            }
        }
    }
}

/// The agent's uid, gid and capabilities.
fn user_flags(account: &Account, confinement: &Confinement) -> Vec<ByteString> {
    let mut flags =
        Vec::from(["--uid", &account.uid.to_string(), "--gid", &account.gid.to_string()].map(ByteString::from_os_str));
    let mut capabilities = CapabilitySet::from_bits_retain(confinement.capabilities);
    if confinement.protect_host_files {
        // The agent needs these to make `/proc` and the devices read-only, and drops them before it runs a command.
        capabilities |= CapabilitySet::SYS_ADMIN | CapabilitySet::SETPCAP;
    }
    for (name, _) in capabilities.iter_names() {
        flags.extend([
            ByteString::from_os_str("--cap-add"),
            ByteString::from_os_str(format!("CAP_{name}")),
        ]);
    }
    flags
}

/// Everything that is mounted on the root.
fn mount_flags(bwrap: &Bwrap, context: &SpawnContext) -> Vec<ByteString> {
    let mut flags = Vec::from(["--proc", "/proc", "--dev", "/dev"].map(ByteString::from_os_str));
    flags.extend([
        ByteString::from_os_str("--ro-bind"),
        ByteString::from_os_str(context.program),
        ByteString::from_os_str(AGENT_PATH),
    ]);
    if bwrap.can_size_tmpfs() {
        let size = shared_memory_size(&context.spec).to_string();
        flags.extend(["--size", &size, "--tmpfs", "/dev/shm"].map(ByteString::from_os_str));
    }
    for Bind { host, guest, writable } in &context.layout.binds {
        let target = ByteString::from_os_str(guest);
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
