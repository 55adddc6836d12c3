//! The *descriptor*: the spec that sandkit stores with a service's sandbox, so that any client can connect to the
//! sandbox.
//!
//! A copy is written inside every sandbox, and so is in every snapshot. E2B also keeps one in the sandbox's metadata.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use sandkit_core::{ByteSize, Error, ErrorKind, GuestPath, Network, Result, SandboxId, SandboxInfo, Shell, Spec};
use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u32 = 1;

/// A sandbox's spec, with its defaults resolved. The field names are a stored format.
#[derive(Clone, Serialize, Deserialize)]
pub struct SandboxDescriptor {
    version: u32,
    /// The image, as the spec named it.
    pub image: String,
    env: BTreeMap<String, String>,
    user: String,
    workdir: GuestPath,
    shell: Shell,
    after_restore: Option<String>,
    /// Whether setuid programs can gain privileges.
    pub privilege_escalation: bool,
    /// The network policy at the spawn. A later change is not stored here.
    pub network: Network,
    /// The length of the owner's lease. `None` for a detached sandbox.
    pub lease: Option<Duration>,
    /// When the sandbox started.
    pub created_at: SystemTime,
    /// The expiry at the spawn. A later extension is not stored here.
    pub expires_at: SystemTime,
    /// The memory that the spec asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory: Option<ByteSize>,
    /// The CPUs that the spec asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpus: Option<f64>,
    /// Whether the VM exists only to take or read a snapshot.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_scratch: bool,
}

impl SandboxDescriptor {
    /// Describes a sandbox that starts now.
    pub fn new(spec: &Spec, image: String, lease: Duration) -> Self {
        let created_at = SystemTime::now();
        Self {
            version: FORMAT_VERSION,
            image,
            env: spec.get_env().clone(),
            user: spec.get_user().unwrap_or("root").to_owned(),
            workdir: spec.get_workdir().cloned().unwrap_or_else(|| "/workspace".into()),
            shell: spec.get_shell().clone(),
            after_restore: spec.get_after_restore().map(str::to_owned),
            privilege_escalation: spec.allows_privilege_escalation(),
            network: spec.get_network(),
            lease: if spec.is_detached() { None } else { Some(lease) },
            created_at,
            expires_at: created_at + spec.get_lifetime(),
            memory: spec.get_limits().memory,
            cpus: spec.get_limits().cpus,
            is_scratch: false,
        }
    }

    /// Parses the stored form.
    ///
    /// # Errors
    ///
    /// `Unsupported` for a newer format, and `Protocol` for anything else that cannot be parsed.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct VersionOnly {
            version: u32,
        }
        if serde_json::from_slice(json).is_ok_and(|stored: VersionOnly| stored.version > FORMAT_VERSION) {
            let error = Error::new(ErrorKind::Unsupported, "it is from a newer version of sandkit");
            return Err(error.with_fix("upgrade sandkit"));
        }
        // serde's message is left out, since it could quote a variable's value.
        serde_json::from_slice(json).map_err(|_| Error::new(ErrorKind::Protocol, "sandkit's record of it is corrupt"))
    }

    /// The stored form.
    pub fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|cause| Error::io("cannot describe the sandbox", cause.into()))
    }

    /// The state of the sandbox `id` at its spawn.
    pub fn initial_info(&self, id: SandboxId) -> SandboxInfo {
        let mut info = SandboxInfo::new(id, &Spec::new());
        info.image = self.image.clone();
        info.env = self.env.clone();
        info.user = self.user.clone();
        info.workdir = self.workdir.clone();
        info.shell = self.shell.clone();
        info.after_restore = self.after_restore.clone();
        info.network = self.network.clone();
        info.privilege_escalation = self.privilege_escalation;
        info.detached = self.lease.is_none();
        info.limits.memory = self.memory;
        info.limits.cpus = self.cpus;
        info.created_at = self.created_at;
        info.expires_at = self.expires_at;
        info
    }
}

/// Hides the variables and the `after_restore` hook.
impl std::fmt::Debug for SandboxDescriptor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SandboxDescriptor")
            .field("image", &self.image)
            .finish_non_exhaustive()
    }
}
