//! The OCI configuration that `runsc` reads.

use std::path::Path;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_host::{AGENT_PATH, Bind, SpawnContext, root_linux_capabilities, shared_memory_size, tmpfs_options};
use sandkit_protocol::Role;
use serde_json::{Value, json};

use crate::launch::Revision;

/// The agent sets the sandbox up with these. No command gets them.
const SETUP_CAPABILITIES: [&str; 3] = ["SYS_ADMIN", "SYS_PTRACE", "NET_ADMIN"];
/// The capabilities that a sandbox lacked under [`Revision::First`].
const ADDED_CAPABILITIES: [&str; 5] = ["SYS_CHROOT", "SETFCAP", "NET_RAW", "AUDIT_WRITE", "NET_ADMIN"];
/// The capabilities that commands had under [`Revision::First`], as the kernel's bits.
pub(crate) const FIRST_CAPABILITY_MASK: u64 = 0x4fb;
const MAX_OPEN_FILES: u64 = 1 << 20;

/// The text of `config.json`. `agent` is the path of the agent's program on the host.
pub(crate) fn config(context: &SpawnContext, agent: &Path, revision: Revision) -> Result<String> {
    let shares_network = false;
    let capabilities: Vec<_> = root_linux_capabilities(context.info.privilege_escalation, shares_network)
        .iter()
        .chain(&SETUP_CAPABILITIES)
        .filter(|name| revision != Revision::First || !ADDED_CAPABILITIES.contains(name))
        .map(|name| format!("CAP_{name}"))
        .collect();
    let shm_size = format!("size={}", shared_memory_size(&context.spec));
    let mut mounts = vec![
        json!({ "destination": "/dev/shm", "type": "tmpfs", "options": ["mode=1777", shm_size] }),
        oci_mount(&Bind {
            host: Some(agent.to_owned()),
            tmpfs: None,
            guest: AGENT_PATH.into(),
            writable: false,
        })?,
    ];
    for mount in &context.layout.binds {
        mounts.push(oci_mount(mount)?);
    }
    let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({ "type": kind }));
    let config = json!({
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": { "path": utf8_path(&context.root_folder())? },
        "process": {
            "args": [AGENT_PATH, Role::TunnelAgent.argument()],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "noNewPrivileges": !context.info.privilege_escalation,
            "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
            "rlimits": [{ "type": "RLIMIT_NOFILE", "soft": MAX_OPEN_FILES, "hard": MAX_OPEN_FILES }],
        },
        "mounts": mounts,
        "linux": { "namespaces": namespaces },
    });
    Ok(config.to_string())
}

fn oci_mount(
    Bind {
        host,
        tmpfs,
        guest,
        writable,
    }: &Bind,
) -> Result<Value> {
    if let Some(tmpfs) = tmpfs {
        return Ok(json!({ "destination": utf8_path(guest)?, "type": "tmpfs", "options": tmpfs_options(tmpfs) }));
    }
    Ok(match host {
        Some(host) => {
            let options = ["rbind", if *writable { "rw" } else { "ro" }];
            json!({ "destination": utf8_path(guest)?, "type": "bind", "source": utf8_path(host)?, "options": options })
        }
        None => json!({ "destination": utf8_path(guest)?, "type": "tmpfs", "options": ["ro", "mode=755"] }),
    })
}

fn utf8_path(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            format!("gVisor cannot use the path {path:?}, which is not UTF-8"),
        )
    })
}
