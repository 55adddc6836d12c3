//! What a sandbox's owner tells its other clients.

use std::collections::BTreeMap;
use std::time::SystemTime;

use sandkit_core::{Error, ErrorKind, GuestPath, Limits, Result, SandboxId, SandboxInfo, Shell, Spec};
use sandkit_guest::boot::Boot;
use sandkit_guest::wire::{Key, Raw};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// A sandbox's description and key. A detached sandbox may be read by a later release.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    key: Key,
    id: SandboxId,
    image: String,
    user: String,
    workdir: GuestPath,
    shell: Shell,
    labels: BTreeMap<String, String>,
    limits: Limits,
    privilege_escalation: bool,
    detached: bool,
    created_at: SystemTime,
}

impl Record {
    /// Describes a new sandbox, and makes its key.
    pub fn new(info: SandboxInfo) -> Result<Self> {
        let SandboxInfo {
            id,
            image,
            user,
            workdir,
            shell,
            labels,
            limits,
            privilege_escalation,
            detached,
            created_at,
            ..
        } = info;
        let key = Key(random()?);
        Ok(Self {
            version: VERSION,
            key,
            id,
            image,
            user,
            workdir,
            shell,
            labels,
            limits,
            privilege_escalation,
            detached,
            created_at,
        })
    }

    /// The key that the agent requires.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The settings for its agent, with these variables.
    pub fn boot(&self, env: BTreeMap<String, String>) -> Boot {
        Boot {
            key: self.key,
            env,
            workdir: Raw(self.workdir.as_bytes().to_vec()),
            user: self.user.clone(),
            confinement: None,
        }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &SandboxId {
        &self.id
    }

    /// Whether the sandbox outlives its owner.
    pub fn is_detached(&self) -> bool {
        self.detached
    }

    /// The sandbox, as one that ends at `expires_at`.
    pub fn info(&self, expires_at: SystemTime) -> SandboxInfo {
        let mut info = SandboxInfo::new(self.id.clone(), &Spec::new());
        Self {
            image: info.image,
            user: info.user,
            workdir: info.workdir,
            shell: info.shell,
            labels: info.labels,
            limits: info.limits,
            privilege_escalation: info.privilege_escalation,
            detached: info.detached,
            created_at: info.created_at,
            ..
        } = self.clone();
        info.expires_at = expires_at;
        info
    }

    /// As JSON.
    pub fn encode(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|cause| Error::io("cannot encode the sandbox's record", cause.into()))
    }

    /// From JSON.
    pub fn decode(text: &str) -> Result<Self> {
        serde_json::from_str::<Self>(text).ok().filter(|record| record.version <= VERSION).ok_or_else(|| {
            Error::new(ErrorKind::Protocol, "the sandbox's record is damaged, or comes from a newer sandkit")
                .with_fix("upgrade sandkit")
        })
    }
}

pub(crate) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(ErrorKind::Other, format!("the system gave no random bytes: {cause}")))?;
    Ok(bytes)
}
