//! What a sandbox's owner tells its other clients.

use std::collections::BTreeMap;
use std::time::SystemTime;

use sandkit_core::internal::random;
use sandkit_core::{
    Error, ErrorKind, GuestPath, Limits, Mount, Network, Result, SandboxId, SandboxInfo, Secret, Shell, Spec,
};
use sandkit_egress::Authority;
use sandkit_protocol::boot::Boot;
use sandkit_protocol::layer::Disk;
use sandkit_protocol::wire::{Key, Raw, Saves};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// A sandbox's description and key. A detached sandbox may be read by a later release.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    key: Key,
    #[serde(flatten)]
    facts: Facts,
    /// Where its files are, if this host can read them.
    pub disk: Option<Disk>,
    /// How its memory is saved, if it can be.
    pub memory: Option<MemoryTerms>,
    /// What it trusts, if it has secrets.
    #[serde(default)]
    pub(crate) authority: Option<Authority>,
}

/// What a runtime needs of a memory snapshot.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MemoryTerms {
    /// Names the runtime. No other can restore what it saves.
    pub runtime: String,
    /// The agent's program in the sandbox's folder, if that has to be saved too.
    pub agent: Option<String>,
    /// What it can save, unless that is everything.
    pub saves: Option<Saves>,
    /// What the saved processes trust.
    #[serde(default)]
    authority: Option<Authority>,
}

impl MemoryTerms {
    /// For a sandbox that is about to start.
    pub fn new(runtime: String, agent: Option<String>, saves: Option<Saves>) -> Self {
        Self {
            runtime,
            agent,
            saves,
            authority: None,
        }
    }

    pub(crate) fn authority(&self) -> Option<Authority> {
        self.authority.clone()
    }
}

/// A sandbox's info as it is stored.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Facts {
    id: SandboxId,
    image: String,
    image_id: String,
    env: BTreeMap<String, String>,
    user: String,
    workdir: GuestPath,
    shell: Shell,
    labels: BTreeMap<String, String>,
    mounts: Vec<StoredMount>,
    after_restore: Option<String>,
    limits: Limits,
    #[serde(default)]
    default_limits: Limits,
    #[serde(default)]
    network: Network,
    #[serde(default)]
    secrets: Vec<Secret>,
    privilege_escalation: bool,
    detached: bool,
    created_at: SystemTime,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct StoredMount {
    host: Raw,
    guest: GuestPath,
    writable: bool,
}

impl Facts {
    pub(crate) fn of(info: SandboxInfo) -> Self {
        let store = |mount: &Mount| StoredMount {
            host: Raw::os(mount.host()),
            guest: mount.guest().clone(),
            writable: mount.is_writable(),
        };
        Self {
            id: info.id,
            image: info.image,
            image_id: info.image_id,
            env: info.env,
            user: info.user,
            workdir: info.workdir,
            shell: info.shell,
            labels: info.labels,
            mounts: info.mounts.iter().map(store).collect(),
            after_restore: info.after_restore,
            limits: info.limits,
            default_limits: info.default_limits,
            network: info.network,
            secrets: info.secrets,
            privilege_escalation: info.privilege_escalation,
            detached: info.detached,
            created_at: info.created_at,
        }
    }

    pub(crate) fn info(&self, expires_at: SystemTime, paused: bool) -> SandboxInfo {
        let (mut info, mounts) = (SandboxInfo::new(self.id.clone(), &Spec::new()), &self.mounts);
        Self {
            id: _,
            image: info.image,
            image_id: info.image_id,
            env: info.env,
            user: info.user,
            workdir: info.workdir,
            shell: info.shell,
            labels: info.labels,
            mounts: _,
            after_restore: info.after_restore,
            limits: info.limits,
            default_limits: info.default_limits,
            network: info.network,
            secrets: info.secrets,
            privilege_escalation: info.privilege_escalation,
            detached: info.detached,
            created_at: info.created_at,
        } = self.clone();
        let load = |mount: &StoredMount| crate::mounts::mount(mount.host.as_path(), &mount.guest, mount.writable);
        (info.mounts, info.expires_at, info.paused) = (mounts.iter().map(load).collect(), expires_at, paused);
        info
    }
}

impl Record {
    /// Describes a new sandbox, and makes its key.
    pub fn new(info: SandboxInfo) -> Result<Self> {
        let authority = (!info.secrets.is_empty()).then(Authority::generate).transpose()?;
        Ok(Self {
            version: VERSION,
            key: Key(random()?),
            facts: Facts::of(info),
            disk: None,
            memory: None,
            authority,
        })
    }

    /// What to keep with its saved memory.
    pub(crate) fn memory_terms(&self) -> Option<MemoryTerms> {
        self.memory.clone().map(|terms| MemoryTerms {
            authority: self.authority.clone(),
            ..terms
        })
    }

    /// The key that the agent requires.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The settings for its agent, with these variables.
    pub fn boot(&self, env: BTreeMap<String, String>) -> Boot {
        let Facts { workdir, user, .. } = &self.facts;
        Boot {
            key: self.key,
            env,
            workdir: Raw(workdir.as_bytes().to_vec()),
            user: user.clone(),
            confinement: None,
        }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &SandboxId {
        &self.facts.id
    }

    /// Whether the sandbox outlives its owner.
    pub fn is_detached(&self) -> bool {
        self.facts.detached
    }

    /// The sandbox, with what can change about it. `network` is JSON, if it has changed.
    pub fn info(&self, expires_at: SystemTime, paused: bool, network: Option<&str>) -> SandboxInfo {
        let mut info = self.facts.info(expires_at, paused);
        // One that this release cannot read allows nothing.
        info.network = network.map_or(info.network, |json| serde_json::from_str(json).unwrap_or_default());
        info
    }

    /// As JSON.
    pub fn encode(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|cause| Error::io("cannot encode the sandbox's record", cause.into()))
    }

    /// From JSON.
    pub fn decode(text: &str) -> Result<Self> {
        serde_json::from_str::<Self>(text)
            .ok()
            .filter(|record| record.version <= VERSION)
            .ok_or_else(|| {
                Error::new(
                    ErrorKind::Protocol,
                    "the sandbox's record is damaged, or comes from a newer sandkit",
                )
                .with_fix("upgrade sandkit")
            })
    }
}
