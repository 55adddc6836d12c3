//! Plans a sandbox on bubblewrap, which is mostly bwrap's command line.

use rustix::thread::CapabilitySet;
use sandkit_core::{Error, ErrorKind, Limits, Result};
use sandkit_host::{AGENT_PATH, Bind, GuestKernel, RuntimePlan, SoleOwner, SpawnContext, shared_memory_size};
use sandkit_protocol::Role;
use sandkit_protocol::accounts::Account;
use sandkit_protocol::boot::Confinement;
use sandkit_protocol::plan::{Root, Transport};
use sandkit_protocol::wire::Raw;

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
    let sole_owner = Some((account.uid, account.gid));
    let is_host_root = rustix::process::getuid().is_root();
    if is_host_root && account.uid != 0 && !context.info.mounts.is_empty() {
        let message = format!(
            "the user `{}` would have root's access to the mounts, since sandkit runs as root",
            context.info.user
        );
        return Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix("run sandkit as an ordinary user, set the user to root, or use another backend"));
    }
    let for_root = context.confinement(GuestKernel::Linux)?;
    let confinement = Confinement {
        shield_host_root: is_host_root,
        capabilities: if account.uid == 0 { for_root.capabilities } else { 0 },
        ..for_root
    };

    let root = RootMount::plan(bwrap, context, sole_owner)?;
    let mut argv = root.prefix;
    argv.push(Raw::os(&bwrap.path));
    argv.extend(ISOLATION_FLAGS.map(Raw::os));
    argv.extend(user_flags(&account, &confinement));
    argv.extend(root.flags);
    argv.extend(mount_flags(bwrap, context));
    argv.extend(["--chdir", "/", "--", AGENT_PATH, Role::HandoverAgent.argument()].map(Raw::os));

    Ok(RuntimePlan {
        contents: context.root_contents(),
        cgroups: context.cgroups.plan(&context.info.id, &context.info.limits),
        argv,
        transport: Transport::Handover,
        checkpoint_commands: None,
        vm: None,
        confinement,
        disk: Some(context.disk(sole_owner)),
        memory_snapshots: None,
        default_limits: Limits::default(),
    })
}

/// The start of a command line in which an outer bwrap runs the rest as root of a new user namespace.
///
/// sandkit's program could make the namespace itself, but some hosts allow user namespaces to bwrap alone.
pub(crate) fn user_namespace_prefix(bwrap: &Bwrap, extra_flags: &[&str]) -> Vec<Raw> {
    let mut argv = vec![Raw::os(&bwrap.path)];
    argv.extend(["--unshare-user", "--uid", "0", "--gid", "0"].map(Raw::os));
    argv.extend(["--cap-add", "ALL", "--dev-bind", "/", "/"].map(Raw::os));
    argv.extend(extra_flags.iter().map(Raw::os));
    argv.push(Raw::os("--"));
    argv
}

/// How the sandbox's root gets mounted.
struct RootMount {
    /// What runs ahead of bwrap, if bwrap cannot prepare the root itself.
    prefix: Vec<Raw>,
    /// bwrap's flags for `/`.
    flags: Vec<Raw>,
}

impl RootMount {
    fn plan(bwrap: &Bwrap, context: &SpawnContext, sole_owner: SoleOwner) -> Result<Self> {
        let root_folder = Raw::os(context.root_folder());
        let bind_root_folder = vec![Raw::os("--bind"), root_folder.clone(), Raw::os("/")];
        match (context.overlay(), context.restore_options(sole_owner)) {
            (None, None) => Ok(Self {
                prefix: Vec::new(),
                flags: bind_root_folder,
            }),
            (Some(overlay), None) if bwrap.has_overlay_flags() => {
                let mut flags = vec![Raw::os("--overlay-src"), overlay.lower];
                flags.extend([Raw::os("--overlay"), overlay.upper, overlay.work, Raw::os("/")]);
                Ok(Self {
                    prefix: Vec::new(),
                    flags,
                })
            }
            // An old bwrap cannot mount an overlay, and no bwrap can apply a layer.
            (overlay, restore) => {
                let setup = Root {
                    target: root_folder,
                    own_namespaces: false,
                    overlay,
                    restore,
                    mounted: context.layout.mount_points(),
                    hold_tmp: false,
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
fn user_flags(account: &Account, confinement: &Confinement) -> Vec<Raw> {
    let mut flags = Vec::from(["--uid", &account.uid.to_string(), "--gid", &account.gid.to_string()].map(Raw::os));
    let mut capabilities = CapabilitySet::from_bits_retain(confinement.capabilities);
    if confinement.shield_host_root {
        // The agent needs these to make `/proc` and the devices read-only, and drops them before it runs a command.
        capabilities |= CapabilitySet::SYS_ADMIN | CapabilitySet::SETPCAP;
    }
    for (name, _) in capabilities.iter_names() {
        flags.extend([Raw::os("--cap-add"), Raw::os(format!("CAP_{name}"))]);
    }
    flags
}

/// Everything that is mounted on the root.
fn mount_flags(bwrap: &Bwrap, context: &SpawnContext) -> Vec<Raw> {
    let mut flags = Vec::from(["--proc", "/proc", "--dev", "/dev"].map(Raw::os));
    flags.extend([Raw::os("--ro-bind"), Raw::os(context.program), Raw::os(AGENT_PATH)]);
    if bwrap.can_size_tmpfs() {
        let size = shared_memory_size(&context.spec).to_string();
        flags.extend(["--size", &size, "--tmpfs", "/dev/shm"].map(Raw::os));
    }
    for Bind { host, guest, writable } in &context.layout.binds {
        let target = Raw::os(guest);
        match host {
            Some(source) if *writable => flags.extend([Raw::os("--bind"), Raw::os(source), target]),
            Some(source) => flags.extend([Raw::os("--ro-bind"), Raw::os(source), target]),
            None => flags.extend([Raw::os("--tmpfs"), target.clone(), Raw::os("--remount-ro"), target]),
        }
    }
    flags
}
