//! What sandkit keeps with a service's sandbox, so that any client can take it up.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use sandkit_core::{Error, ErrorKind, GuestPath, Network, Result, SandboxId, SandboxInfo, Shell, Spec};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// A sandbox's spec, with its defaults resolved.
#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// As its spec named it.
    pub image: String,
    env: BTreeMap<String, String>,
    user: String,
    workdir: GuestPath,
    shell: Shell,
    after_restore: Option<String>,
    /// Whether setuid programs can gain privileges.
    pub privilege_escalation: bool,
    /// As it was at the start.
    pub network: Network,
    /// `None` if it is detached.
    pub lease: Option<Duration>,
    /// When it started.
    pub created_at: SystemTime,
    /// As it was at the start.
    pub expires_at: SystemTime,
}

impl Record {
    /// For a sandbox that starts now.
    pub fn new(spec: &Spec, image: String, lease: Duration) -> Self {
        let created_at = SystemTime::now();
        Self {
            version: VERSION,
            image,
            env: spec.get_env().clone(),
            user: spec.get_user().unwrap_or("root").to_owned(),
            workdir: spec.get_workdir().cloned().unwrap_or_else(|| "/workspace".into()),
            shell: spec.get_shell().clone(),
            after_restore: spec.get_after_restore().map(str::to_owned),
            privilege_escalation: spec.allows_privilege_escalation(),
            network: spec.get_network(),
            lease: (!spec.is_detached()).then_some(lease),
            created_at,
            expires_at: created_at + spec.get_lifetime(),
        }
    }

    /// From JSON.
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if serde_json::from_slice(json).is_ok_and(|found: Versioned| found.version > VERSION) {
            return Err(
                Error::new(ErrorKind::Unsupported, "it is from a newer version of sandkit").with_fix("upgrade sandkit"),
            );
        }
        // The cause is left out, since it could quote a variable.
        serde_json::from_slice(json).map_err(|_| Error::new(ErrorKind::Protocol, "sandkit's record of it is corrupt"))
    }

    /// As JSON.
    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|cause| Error::io("cannot describe the sandbox", cause.into()))
    }

    /// The sandbox as it started.
    pub fn info(&self, id: SandboxId) -> SandboxInfo {
        let (mut info, own) = (SandboxInfo::new(id, &Spec::new()), self.clone());
        (info.image, info.env, info.user, info.workdir) = (own.image, own.env, own.user, own.workdir);
        (info.shell, info.after_restore, info.network) = (own.shell, own.after_restore, own.network);
        (info.privilege_escalation, info.detached) = (own.privilege_escalation, own.lease.is_none());
        (info.created_at, info.expires_at) = (own.created_at, own.expires_at);
        info
    }
}

/// Shows no variable.
impl std::fmt::Debug for Record {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Record")
            .field("image", &self.image)
            .finish_non_exhaustive()
    }
}
