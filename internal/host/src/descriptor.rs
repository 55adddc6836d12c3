//! A sandbox's descriptor: what its owner stores, so that other clients can describe the sandbox and connect.
//!
//! The descriptor is stored as JSON, and a later release may read a detached sandbox's.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use sandkit_core::internal::random;
use sandkit_core::{
    Caveat, Error, ErrorKind, GuestPath, Limits, Mount, Network, Result, SandboxId, SandboxInfo, Secret, Shell, Spec,
    Tmpfs,
};
use sandkit_egress::CertificateAuthority;
use sandkit_protocol::config::AgentConfig;
use sandkit_protocol::layer::LayerFolders;
use sandkit_protocol::wire::{ByteString, CheckpointSupport, Key};
use serde::{Deserialize, Serialize};

use crate::LayerRef;

/// Version 2 is for a sandbox that has mounted layers or a tmpfs, or is persistent, which release 0.1.0 would handle wrongly.
/// Any other descriptor is still written as version 1.
const VERSION: u32 = 2;

/// A sandbox's stored description, with the key to its agent.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxDescriptor {
    version: u32,
    key: Key,
    #[serde(flatten)]
    stored_info: StoredInfo,
    /// Where the sandbox's files are, if this host can read them.
    #[serde(rename = "disk")]
    pub layer_folders: Option<LayerFolders>,
    /// How the sandbox's memory is saved, if it can be.
    #[serde(rename = "memory")]
    pub memory_snapshots: Option<MemorySnapshotConfig>,
    /// The CA with which the proxy intercepts TLS. Only a sandbox with secrets has one.
    #[serde(default, rename = "authority")]
    pub(crate) ca: Option<CertificateAuthority>,
    /// Whether a router, and no client, carries the sandbox's connections while the sandbox has its keeper.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_router: bool,
    /// On Docker, the folder of the sandbox's keeper, if it may have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keeper_folder: Option<ByteString>,
    /// The layers that are mounted over the image, lowest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<LayerRef>,
    /// On Docker, the engine's id for the image under those layers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engine_image: Option<String>,
}

/// How a runtime saves memory, and what a restore of that memory needs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MemorySnapshotConfig {
    /// The runtime's name and version. No other runtime can restore the memory.
    #[serde(rename = "runtime")]
    pub runtime_version: String,
    /// The name of the agent's program in the sandbox's folder, if a snapshot must include the program.
    #[serde(rename = "agent")]
    pub agent_file: Option<String>,
    /// What the runtime can save. `None` means everything.
    #[serde(rename = "saves")]
    pub support: Option<CheckpointSupport>,
    /// Tells which of the backend's ways to start the runtime was used, since a restore must use the same. Release
    /// 0.1.0 had only the way 0.
    #[serde(default)]
    pub launch_revision: u32,
    /// Whether the saved agent can join a group. That of release 0.1.0 cannot.
    #[serde(default)]
    pub(crate) can_join_group: bool,
    /// The CA whose certificate the saved processes may have loaded. Only a snapshot's copy has one.
    #[serde(default, rename = "authority")]
    pub(crate) ca: Option<CertificateAuthority>,
}

impl MemorySnapshotConfig {
    /// The configuration for a sandbox that is about to start.
    pub fn new(runtime_version: String, agent_file: Option<String>, support: Option<CheckpointSupport>) -> Self {
        Self {
            runtime_version,
            agent_file,
            support,
            launch_revision: 0,
            can_join_group: true,
            ca: None,
        }
    }
}

/// The stored form of the fields of a [`SandboxInfo`] that never change.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StoredInfo {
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    group: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hostname: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    peers: Option<BTreeMap<String, String>>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    runs_entrypoint: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    image_as_is: bool,
    privilege_escalation: bool,
    detached: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    persistent: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    stop_when_idle: Option<Duration>,
    created_at: SystemTime,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    caveats: Vec<Caveat>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct StoredMount {
    host: ByteString,
    guest: GuestPath,
    writable: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    volume: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    tmpfs: Option<Tmpfs>,
}

impl StoredMount {
    fn new(mount: &Mount) -> Self {
        Self {
            host: ByteString::from_os_str(mount.host()),
            guest: mount.guest().clone(),
            writable: mount.is_writable(),
            volume: mount.get_volume().map(str::to_owned),
            tmpfs: mount.get_tmpfs().cloned(),
        }
    }

    fn to_mount(&self) -> Mount {
        let mount = match (&self.volume, &self.tmpfs) {
            (Some(name), _) => Mount::volume(name, &self.guest).with_host(self.host.as_path()),
            (None, Some(options)) => Mount::tmpfs(&self.guest, options.clone()),
            (None, None) => Mount::writable(self.host.as_path(), &self.guest),
        };
        if self.writable { mount } else { mount.into_read_only() }
    }
}

impl StoredInfo {
    pub(crate) fn new(info: SandboxInfo) -> Self {
        Self {
            id: info.id,
            image: info.image,
            image_id: info.image_id,
            env: info.env,
            user: info.user,
            workdir: info.workdir,
            shell: info.shell,
            labels: info.labels,
            mounts: info.mounts.iter().map(StoredMount::new).collect(),
            after_restore: info.after_restore,
            limits: info.limits,
            default_limits: info.default_limits,
            network: info.network,
            secrets: info.secrets,
            group: info.group,
            hostname: info.hostname,
            peers: info.peers,
            runs_entrypoint: info.runs_entrypoint,
            image_as_is: info.image_as_is,
            privilege_escalation: info.privilege_escalation,
            detached: info.detached,
            persistent: info.persistent,
            stop_when_idle: info.stop_when_idle,
            created_at: info.created_at,
            caveats: info.caveats,
        }
    }

    pub(crate) fn id(&self) -> &SandboxId {
        &self.id
    }

    /// The info of a sandbox that is not paused, and whose lifetime ends at `expires_at`.
    pub(crate) fn to_info(&self, expires_at: SystemTime) -> SandboxInfo {
        let stored = self.clone();
        // `SandboxInfo` is non-exhaustive, so this crate cannot write it as a struct literal.
        let mut info = SandboxInfo::new(stored.id, &Spec::new());
        info.image = stored.image;
        info.image_id = stored.image_id;
        info.env = stored.env;
        info.user = stored.user;
        info.workdir = stored.workdir;
        info.shell = stored.shell;
        info.labels = stored.labels;
        info.mounts = stored.mounts.iter().map(StoredMount::to_mount).collect();
        info.after_restore = stored.after_restore;
        info.limits = stored.limits;
        info.default_limits = stored.default_limits;
        info.network = stored.network;
        info.secrets = stored.secrets;
        info.group = stored.group;
        info.hostname = stored.hostname;
        info.peers = stored.peers;
        info.runs_entrypoint = stored.runs_entrypoint;
        info.image_as_is = stored.image_as_is;
        info.privilege_escalation = stored.privilege_escalation;
        info.detached = stored.detached;
        info.persistent = stored.persistent;
        info.stop_when_idle = stored.stop_when_idle;
        info.created_at = stored.created_at;
        info.caveats = stored.caveats;
        info.expires_at = expires_at;
        info
    }
}

/// Leaves out the values of variables, and the `after_restore` shell line.
impl fmt::Debug for StoredInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredInfo")
            .field("id", &self.id)
            .field("image", &self.image)
            .field("env", &self.env.keys())
            .finish_non_exhaustive()
    }
}

impl SandboxDescriptor {
    /// Describes a new sandbox. Generates its key, and a CA if the sandbox has secrets.
    pub fn new(info: SandboxInfo) -> Result<Self> {
        let ca = if info.secrets.is_empty() {
            None
        } else {
            Some(CertificateAuthority::generate()?)
        };
        Ok(Self {
            version: VERSION,
            key: Key(random()?),
            stored_info: StoredInfo::new(info),
            layer_folders: None,
            memory_snapshots: None,
            ca,
            has_router: false,
            keeper_folder: None,
            layers: Vec::new(),
            engine_image: None,
        })
    }

    /// Takes the key and the CA of the sandbox's last start, so that its handles and its trusted certificate stay valid.
    pub(crate) fn continue_from(&mut self, previous: &Self) {
        self.key = previous.key;
        self.ca = previous.ca.clone();
    }

    /// What to store with a snapshot of the sandbox's memory.
    pub(crate) fn memory_snapshot_config(&self) -> Option<MemorySnapshotConfig> {
        Some(MemorySnapshotConfig {
            ca: self.ca.clone(),
            ..self.memory_snapshots.clone()?
        })
    }

    /// Adds a caveat that showed only once the sandbox ran.
    pub fn add_caveat(&mut self, caveat: Caveat) {
        self.stored_info.caveats.push(caveat);
    }

    /// The key that the agent requires in every frame.
    pub fn key(&self) -> Key {
        self.key
    }

    /// The configuration for the sandbox's agent, whose commands get the variables `env`.
    pub fn agent_config(&self, env: BTreeMap<String, String>) -> AgentConfig {
        AgentConfig {
            key: self.key,
            env,
            workdir: ByteString(self.stored_info.workdir.as_bytes().to_vec()),
            user: self.stored_info.user.clone(),
            confinement: None,
            hostname: self.stored_info.hostname.clone(),
            idle_timeout: self.stored_info.stop_when_idle,
            image_as_is: self.stored_info.image_as_is,
        }
    }

    /// The sandbox's id.
    pub fn id(&self) -> &SandboxId {
        &self.stored_info.id
    }

    /// Whether the sandbox outlives its owner.
    pub fn is_detached(&self) -> bool {
        self.stored_info.detached
    }

    /// Whether the sandbox's files outlive its processes.
    pub fn is_persistent(&self) -> bool {
        self.stored_info.persistent
    }

    /// The identity of the sandbox's image.
    pub fn image_id(&self) -> &str {
        &self.stored_info.image_id
    }

    /// The sandbox's group and its name there, if other members can reach the sandbox.
    pub fn member_name(&self) -> Option<(&str, &str)> {
        self.stored_info
            .group
            .as_deref()
            .zip(self.stored_info.hostname.as_deref())
    }

    /// The targets of the sandbox's mounts.
    pub(crate) fn mount_targets(&self) -> impl Iterator<Item = &GuestPath> {
        self.stored_info.mounts.iter().map(|mount| &mount.guest)
    }

    /// The sandbox's info, given what can change. `network_policy` is JSON, if the policy has changed since the spawn.
    pub fn info(&self, expires_at: SystemTime, paused: bool, network_policy: Option<&str>) -> SandboxInfo {
        let mut info = self.stored_info.to_info(expires_at);
        info.paused = paused;
        if let Some(json) = network_policy {
            info.network = serde_json::from_str(json).unwrap_or_else(|_| {
                // serde's error may quote the policy, so the log leaves the error out.
                tracing::warn!(
                    sandbox = %self.id(),
                    "the network policy is damaged or comes from a newer sandkit, so this client allows no connection"
                );
                Network::None
            });
        }
        info
    }

    /// The descriptor as JSON.
    pub fn encode(&self) -> Result<String> {
        let has_image_layers = self
            .layer_folders
            .as_ref()
            .is_some_and(|folders| !folders.lower_image_layers.is_empty());
        let has_tmpfs = self.stored_info.mounts.iter().any(|mount| mount.tmpfs.is_some());
        let needs_this_version = has_image_layers || has_tmpfs || !self.layers.is_empty() || self.is_persistent();
        let version = if needs_this_version { VERSION } else { 1 };
        serde_json::to_string(&Self {
            version,
            ..self.clone()
        })
        .map_err(|cause| Error::io("cannot encode the sandbox's descriptor", cause.into()))
    }

    /// Parses a descriptor of this release or of an earlier one.
    pub fn decode(json: &str) -> Result<Self> {
        match serde_json::from_str::<Self>(json) {
            Ok(descriptor) if descriptor.version <= VERSION => Ok(descriptor),
            _ => {
                let message = "the sandbox's descriptor is damaged, or comes from a newer sandkit";
                Err(Error::new(ErrorKind::Protocol, message).with_fix("upgrade sandkit"))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn descriptor(spec: &Spec) -> SandboxDescriptor {
        SandboxDescriptor::new(SandboxInfo::new("b-1".parse().unwrap(), spec)).unwrap()
    }

    #[test]
    fn a_network_policy_that_cannot_be_read_allows_nothing() {
        let descriptor = descriptor(&Spec::new().network(Network::Public));
        let network = |policy| descriptor.info(SystemTime::now(), false, policy).network;
        assert_eq!(network(None), Network::Public);
        assert_eq!(network(Some(r#""from-the-future""#)), Network::None);
    }

    #[test]
    fn debug_shows_the_names_of_variables_and_not_their_values() {
        let text = format!("{:?}", descriptor(&Spec::new().env("TOKEN", "hunter2")));
        assert!(text.contains("TOKEN") && !text.contains("hunter2"), "{text}");
    }
}
