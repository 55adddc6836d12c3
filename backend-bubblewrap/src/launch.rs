//! Turns a spec into bubblewrap's command line and the keeper's plan.

use std::path::Path;

use rustix::thread::CapabilitySet;
use sandkit_core::{Error, ErrorKind, Result, SandboxId, SandboxInfo, Spec};
use sandkit_guest::accounts::{self, Account};
use sandkit_guest::boot::{Boot, Confinement};
use sandkit_guest::plan::Plan;
use sandkit_guest::wire::Raw;
use sandkit_host::{Launch, Record, host_mounts, shared_memory};
use sandkit_image::Root;

use crate::layout::{AGENT, CHANGES, Layout, OVERLAY_WORK, ROOT};
use crate::{Host, NAME, host_image, seccomp};

/// What makes root act like root on its own files and processes. They mean nothing outside the
/// sandbox's user namespace.
const ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::NET_BIND_SERVICE);

const ISOLATION: [&str; 13] = [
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

/// `root` is the image, unless that is `host`. Blocks.
pub(crate) fn prepare(host: &Host, spec: &Spec, root: Option<&Root>) -> Result<Launch> {
    let mut info = SandboxInfo::new(SandboxId::random(NAME)?, spec);
    info.image = spec.get_image().unwrap_or(host_image::NAME).to_owned();
    let env = root.map(|root| root.config.clone()).unwrap_or_default().apply(spec, &mut info);
    let mut layout = root.map_or_else(host_image::layout, |root| Layout::overlay(root.path.clone()));
    layout.check_image()?;
    layout.mount(host_mounts(spec, &host.home)?)?;
    let account = find_account(&info.user, &layout)?;

    let is_host_root = rustix::process::getuid().is_root();
    if is_host_root && account.uid != 0 && !spec.get_mounts().is_empty() {
        let message =
            format!("the user `{}` would have root's access to the mounts, since sandkit runs as root", info.user);
        return Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix("run sandkit as an ordinary user, set the user to root, or use Docker"));
    }

    let confinement = Confinement {
        shield_host_root: is_host_root,
        capabilities: if account.uid == 0 { ROOT_CAPABILITIES.bits() } else { 0 },
        seccomp: seccomp::program().map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("no seccomp filter for this machine: {cause}"))
        })?,
    };
    let folder = host.keepers.folder_of(&info.id);
    let argv = command_line(host, spec, &folder, &layout, &account, &confinement);
    let (cgroups, oom_counter) = host.cgroups.plan(&info.id, &info.limits);
    let record = Record::new(info)?;
    let boot = Boot { confinement: Some(confinement), ..record.boot(env) };
    let plan = Plan {
        folder: Raw::os(folder),
        image: layout.lower.map(Raw::os),
        contents: layout.contents,
        cgroups,
        oom_counter,
        argv,
        boot,
        lifetime: spec.get_lifetime(),
    };
    Ok(Launch { plan, record })
}

/// The one user is mapped when the sandbox starts, so it is looked up from outside.
fn find_account(user: &str, layout: &Layout) -> Result<Account> {
    let found = match layout.lower {
        Some(_) => accounts::resolve(user, &layout.read("/etc/passwd"), &layout.read("/etc/group")),
        None => accounts::resolve(user, host_image::PASSWD, host_image::GROUP),
    };
    found.ok_or_else(|| {
        Error::new(ErrorKind::InvalidInput, format!("the image has no user `{user}`"))
            .with_fix("name a user from the image's /etc/passwd, or give a uid")
    })
}

fn command_line(
    host: &Host,
    spec: &Spec,
    folder: &Path,
    layout: &Layout,
    account: &Account,
    confinement: &Confinement,
) -> Vec<Raw> {
    let (bwrap, guest) = (Raw::os(&host.bwrap.path), host.keepers.program());
    let [root, changes, work] = [ROOT, CHANGES, OVERLAY_WORK].map(|name| Raw::os(folder.join(name)));
    let mut argv = Vec::new();
    let root_arguments = match &layout.lower {
        Some(lower) if host.bwrap.has_overlay_flags() => {
            vec![Raw::os("--overlay-src"), Raw::os(lower), Raw::os("--overlay"), changes, work, Raw::os("/")]
        }
        lower => {
            // An outer bubblewrap lends the namespaces for the mount, so that a host which allows
            // them to bubblewrap alone needs no more.
            if let Some(lower) = lower {
                argv.push(bwrap.clone());
                argv.extend(
                    [
                        "--unshare-user",
                        "--uid",
                        "0",
                        "--gid",
                        "0",
                        "--cap-add",
                        "ALL",
                        "--die-with-parent",
                        "--dev-bind",
                        "/",
                        "/",
                        "--",
                    ]
                    .map(Raw::os),
                );
                argv.extend([Raw::os(guest), Raw::os("overlay"), Raw::os(lower), changes, work, root.clone()]);
            }
            vec![Raw::os("--bind"), root, Raw::os("/")]
        }
    };
    argv.push(bwrap);
    argv.extend(ISOLATION.map(Raw::os));
    argv.extend(["--uid", &account.uid.to_string(), "--gid", &account.gid.to_string()].map(Raw::os));
    // The agent uses the two extra ones, and drops them before it runs anything.
    let lent = if confinement.shield_host_root {
        CapabilitySet::SYS_ADMIN | CapabilitySet::SETPCAP
    } else {
        CapabilitySet::empty()
    };
    for (name, _) in (CapabilitySet::from_bits_retain(confinement.capabilities) | lent).iter_names() {
        argv.extend([Raw::os("--cap-add"), Raw::os(format!("CAP_{name}"))]);
    }
    argv.extend(root_arguments);
    argv.extend(layout.arguments(guest, host.bwrap.can_size_tmpfs().then(|| shared_memory(spec))));
    argv.extend(["--chdir", "/", "--", AGENT, "kept"].map(Raw::os));
    argv
}
