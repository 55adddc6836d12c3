//! The OCI configuration that `runsc` reads.

use std::path::Path;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_host::{AGENT, Bind, ROOT_CAPABILITIES, Start, shared_memory};
use serde_json::{Value, json};

/// The agent sets the sandbox up with these, and keeps only the last. No command gets them.
const LENT_CAPABILITIES: [&str; 3] = ["SYS_ADMIN", "SETPCAP", "SYS_PTRACE"];
const MAX_OPEN_FILES: u64 = 1 << 20;

/// `agent` is the agent's program on the host.
pub(crate) fn config(start: &Start, agent: &Path) -> Result<String> {
    let capabilities: Vec<_> = ROOT_CAPABILITIES
        .iter()
        .chain(&LENT_CAPABILITIES)
        .map(|name| format!("CAP_{name}"))
        .collect();
    let mut mounts = vec![
        json!({ "destination": "/dev/shm", "type": "tmpfs", "options": ["mode=1777", format!("size={}", shared_memory(&start.spec))] }),
        bind(&Bind {
            host: Some(agent.to_owned()),
            guest: AGENT.into(),
            writable: false,
        })?,
    ];
    for mount in &start.layout.binds {
        mounts.push(bind(mount)?);
    }
    let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({ "type": kind }));
    let config = json!({
        "ociVersion": "1.0.2",
        "hostname": "sandbox",
        "root": { "path": text(start.root().target.as_path())? },
        "process": {
            "args": [AGENT, "tunnelled"],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "noNewPrivileges": !start.info.privilege_escalation,
            "capabilities": { "bounding": capabilities, "effective": capabilities, "permitted": capabilities },
            "rlimits": [{ "type": "RLIMIT_NOFILE", "soft": MAX_OPEN_FILES, "hard": MAX_OPEN_FILES }],
        },
        "mounts": mounts,
        "linux": { "namespaces": namespaces },
    });
    Ok(config.to_string())
}

fn bind(Bind { host, guest, writable }: &Bind) -> Result<Value> {
    Ok(match host {
        Some(host) => {
            let options = ["rbind", if *writable { "rw" } else { "ro" }];
            json!({ "destination": text(guest)?, "type": "bind", "source": text(host)?, "options": options })
        }
        None => json!({ "destination": text(guest)?, "type": "tmpfs", "options": ["ro", "mode=755"] }),
    })
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| {
        Error::new(
            ErrorKind::Unsupported,
            format!("gVisor cannot use the path {path:?}, which is not UTF-8"),
        )
    })
}
