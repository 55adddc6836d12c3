//! Turns a spec into bubblewrap's command line and the keeper's plan.

use std::path::Path;

use rustix::thread::CapabilitySet;
use sandkit_core::{Error, ErrorKind, Result, SandboxId, SandboxInfo, Spec};
use sandkit_guest::accounts::{self, Account};
use sandkit_guest::boot::{Boot, Confinement};
use sandkit_guest::plan::Plan;
use sandkit_guest::wire::Raw;
use sandkit_host::{Launch, Record};
use sandkit_image::{Image, Store};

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

/// Blocks, for long the first time that an image is unpacked.
pub(crate) fn prepare(host: &Host, spec: &Spec) -> Result<Launch> {
    let mut info = SandboxInfo::new(SandboxId::random(NAME)?, spec);
    info.image = spec.get_image().unwrap_or(host_image::NAME).to_owned();
    let mut layout = match info.image.as_str() {
        host_image::NAME => host_image::layout(),
        name => Layout::overlay(Store::new(host.home.clone()).unpacked(&Image::find(name)?)?),
    };
    layout.check_image()?;
    layout.mount(spec.get_mounts(), host.home.folders())?;
    let account = find_account(&info.user, &layout)?;

    let confinement = Confinement {
        shield_host_root: rustix::process::getuid().is_root(),
        capabilities: if account.uid == 0 { ROOT_CAPABILITIES.bits() } else { 0 },
        seccomp: seccomp::program().map_err(|cause| {
            Error::new(ErrorKind::Unavailable, format!("no seccomp filter for this machine: {cause}"))
        })?,
    };
    let folder = host.keepers.folder_of(&info.id);
    let argv = command_line(host, &folder, &layout, &account, &confinement);
    let (cgroups, oom_counter) = host.cgroups.plan(&info.id, &info.limits);
    let (workdir, user) = (Raw(info.workdir.as_bytes().to_vec()), info.user.clone());
    let record = Record::new(info)?;
    let boot = Boot { key: record.key(), env: spec.get_env().clone(), workdir, user, confinement: Some(confinement) };
    let plan = Plan {
        folder: Raw::os(folder),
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
            .with_fix("name one from its /etc/passwd, or give a uid")
    })
}

fn command_line(host: &Host, folder: &Path, layout: &Layout, account: &Account, confinement: &Confinement) -> Vec<Raw> {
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
    argv.extend(layout.arguments(guest));
    argv.extend(["--chdir", "/", "--", AGENT, "agent"].map(Raw::os));
    argv
}
