//! What is in force in a sandbox.

use std::collections::BTreeMap;
use std::time::SystemTime;

use crate::{GuestPath, Limits, Mount, Network, SandboxId, Secret, Shell, Spec};

/// A sandbox as it really is, with every default resolved.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// Its id.
    pub id: SandboxId,
    /// The image that it runs. A path is absolute.
    pub image: String,
    /// Tells that image from any other, whatever its name, and is the same on every backend that
    /// has [`LayerArchives`](crate::Capability::LayerArchives). Otherwise it may be empty.
    pub image_id: String,
    /// The spec's variables, without the image's.
    pub env: BTreeMap<String, String>,
    /// Who runs commands and file calls, as the spec or the image names them.
    pub user: String,
    /// Where commands run and relative paths start.
    pub workdir: GuestPath,
    /// The shell for command lines.
    pub shell: Shell,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Its mounts.
    pub mounts: Vec<Mount>,
    /// What its clones run first.
    pub after_restore: Option<String>,
    /// The limits that its spec set, which its copies inherit.
    pub limits: Limits,
    /// The backend's own, which are in force where the spec set none.
    pub default_limits: Limits,
    /// What it may contact.
    pub network: Network,
    /// Its secrets, without their values.
    pub secrets: Vec<Secret>,
    /// Whether setuid programs can gain privileges.
    pub privilege_escalation: bool,
    /// Whether it outlives its owner.
    pub detached: bool,
    /// Whether it is paused.
    pub paused: bool,
    /// When it started.
    pub created_at: SystemTime,
    /// When its lifetime ends.
    pub expires_at: SystemTime,
    /// Facts for people that only its backend has, such as its pod.
    pub details: BTreeMap<String, String>,
}

impl SandboxInfo {
    /// A sandbox that starts now as `spec` asks. The backend then fills in what the image decides.
    pub fn new(id: SandboxId, spec: &Spec) -> Self {
        let now = SystemTime::now();
        Self {
            id,
            image: spec.get_image().unwrap_or_default().to_owned(),
            image_id: String::new(),
            env: spec.get_env().clone(),
            mounts: spec.get_mounts().to_vec(),
            after_restore: spec.get_after_restore().map(str::to_owned),
            paused: false,
            user: spec.get_user().unwrap_or("root").to_owned(),
            workdir: spec.get_workdir().cloned().unwrap_or_else(|| "/workspace".into()),
            shell: spec.get_shell().clone(),
            labels: spec.get_labels().clone(),
            limits: spec.get_limits(),
            default_limits: Limits::default(),
            network: spec.get_network(),
            secrets: spec.get_secrets().iter().map(Secret::without_value).collect(),
            privilege_escalation: spec.allows_privilege_escalation(),
            detached: spec.is_detached(),
            created_at: now,
            expires_at: now.checked_add(spec.get_lifetime()).unwrap_or(now),
            details: BTreeMap::new(),
        }
    }
}
