//! Turns a spec into bubblewrap's command line.

use rustix::thread::CapabilitySet;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_host::{AGENT, Bind, Launch, Start, shared_memory};
use sandkit_protocol::accounts::Account;
use sandkit_protocol::boot::Confinement;
use sandkit_protocol::plan::{Overlay, Root};
use sandkit_protocol::wire::Raw;

use crate::bwrap::Bwrap;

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

/// An outer bubblewrap lends its namespaces, so that a host which allows them to bubblewrap alone needs no more.
pub(crate) fn lender(bwrap: &Bwrap, flags: &[&str]) -> Vec<Raw> {
    let lending = [
        "--unshare-user",
        "--uid",
        "0",
        "--gid",
        "0",
        "--cap-add",
        "ALL",
        "--dev-bind",
        "/",
        "/",
    ];
    [Raw::os(&bwrap.path)]
        .into_iter()
        .chain(lending.iter().chain(flags).chain(&["--"]).map(Raw::os))
        .collect()
}

pub(crate) fn plan(bwrap: &Bwrap, mut start: Start) -> Result<Launch> {
    let (account, is_host_root) = (start.account()?, rustix::process::getuid().is_root());
    if is_host_root && account.uid != 0 && !start.info.mounts.is_empty() {
        let message = format!(
            "the user `{}` would have root's access to the mounts, since sandkit runs as root",
            start.info.user
        );
        return Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix("run sandkit as an ordinary user, set the user to root, or use another backend"));
    }
    start.sole_owner = Some((account.uid, account.gid));
    let mut confinement = Confinement {
        shield_host_root: is_host_root,
        ..start.confinement(false)?
    };
    if account.uid != 0 {
        confinement.capabilities = 0;
    }
    let argv = command_line(bwrap, &start, &account, &confinement)?;
    start.launch(argv, confinement)
}

fn command_line(bwrap: &Bwrap, start: &Start, account: &Account, confinement: &Confinement) -> Result<Vec<Raw>> {
    let mut argv = Vec::new();
    let root_arguments = match start.root() {
        Root {
            overlay: Some(Overlay { lower, upper, work }),
            restore: None,
            ..
        } if bwrap.has_overlay_flags() => {
            vec![
                Raw::os("--overlay-src"),
                lower,
                Raw::os("--overlay"),
                upper,
                work,
                Raw::os("/"),
            ]
        }
        root => {
            if root.overlay.is_some() || root.restore.is_some() {
                argv.extend(
                    lender(bwrap, &["--die-with-parent"])
                        .into_iter()
                        .chain(start.preparing(&root)?),
                );
            }
            vec![Raw::os("--bind"), root.target, Raw::os("/")]
        }
    };
    argv.push(Raw::os(&bwrap.path));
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
    argv.extend(["--proc", "/proc", "--dev", "/dev", "--ro-bind"].map(Raw::os));
    argv.extend([Raw::os(start.program), Raw::os(AGENT)]);
    if bwrap.can_size_tmpfs() {
        argv.extend(["--size", &shared_memory(&start.spec).to_string(), "--tmpfs", "/dev/shm"].map(Raw::os));
    }
    for Bind { host, guest, writable } in &start.layout.binds {
        match host {
            Some(host) => argv.extend([Raw::os(if *writable { "--bind" } else { "--ro-bind" }), Raw::os(host)]),
            None => argv.extend([Raw::os("--tmpfs"), Raw::os(guest), Raw::os("--remount-ro")]),
        }
        argv.push(Raw::os(guest));
    }
    argv.extend(["--chdir", "/", "--", AGENT, "kept"].map(Raw::os));
    Ok(argv)
}
