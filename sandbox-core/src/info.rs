//! A sandbox's settings and state.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::redact::{Redacted, VariableNames};
use crate::{Caveat, GuestPath, Limits, Mount, Network, SandboxId, Secret, Shell, Spec};

/// A sandbox's actual settings and state, with every default resolved. `Debug` hides the variables' values, and serde
/// writes them.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SandboxInfo {
    /// The sandbox's id.
    pub id: SandboxId,
    /// The image's reference, or its absolute path on the host.
    pub image: String,
    /// Identifies the image's content, whatever its name. The id is the same on every backend that has
    /// [`LayerArchives`](crate::Capability::LayerArchives), and may be empty on the others.
    pub image_id: String,
    /// The spec's variables, without the image's.
    pub env: BTreeMap<String, String>,
    /// Who runs commands and file calls, as the spec or the image names them.
    pub user: String,
    /// Where commands run and relative paths start.
    pub workdir: GuestPath,
    /// The shell for command lines.
    pub shell: Shell,
    /// The sandbox's labels.
    pub labels: BTreeMap<String, String>,
    /// The mounts.
    #[serde(with = "crate::spec::resolved_mounts")]
    pub mounts: Vec<Mount>,
    /// The shell line that each restored copy runs first: see [`Spec::after_restore`].
    pub after_restore: Option<String>,
    /// The limits that the spec set, which forks and restores inherit.
    pub limits: Limits,
    /// The backend's own limits, which apply where the spec set none.
    pub default_limits: Limits,
    /// What the sandbox may contact.
    pub network: Network,
    /// The sandbox's secrets, without their values.
    pub secrets: Vec<Secret>,
    /// The group of which the sandbox is a member.
    pub group: Option<String>,
    /// The name by which the group's other members reach the sandbox.
    pub hostname: Option<String>,
    /// The names by which the sandbox reaches members: see [`Spec::peers`].
    pub peers: Option<BTreeMap<String, String>>,
    /// Whether sandkit starts the image's entry point: see [`Spec::run_entrypoint`].
    pub runs_entrypoint: bool,
    /// Whether the sandbox got no folder that its image lacks: see [`Spec::image_as_is`].
    pub image_as_is: bool,
    /// Whether setuid programs can gain privileges.
    pub privilege_escalation: bool,
    /// Whether the sandbox outlives its owner.
    pub detached: bool,
    /// Whether the sandbox is paused.
    pub paused: bool,
    /// Whether the sandbox's files outlive its processes.
    pub persistent: bool,
    /// Whether the sandbox is persistent, and has no processes until it is [started](crate::Backend::start).
    pub stopped: bool,
    /// How long the sandbox may be idle before it stops: see [`Spec::stop_when_idle`].
    #[serde(
        default,
        rename = "stop_when_idle_ms",
        with = "crate::serialized::milliseconds::optional"
    )]
    pub stop_when_idle: Option<Duration>,
    /// When the sandbox started.
    #[serde(with = "crate::serialized::timestamp")]
    pub created_at: SystemTime,
    /// When the sandbox's lifetime ends.
    #[serde(with = "crate::serialized::timestamp")]
    pub expires_at: SystemTime,
    /// How programs in this sandbox may behave otherwise than under plain `docker run`.
    pub caveats: Vec<Caveat>,
    /// Backend-specific facts for people to read, such as the name of the pod.
    pub details: BTreeMap<String, String>,
}

impl SandboxInfo {
    /// Describes a sandbox that starts now as `spec` asks. The backend then fills in the fields that the image decides.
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
            workdir: spec
                .get_workdir()
                .cloned()
                .unwrap_or_else(|| spec.default_workdir().into()),
            shell: spec.get_shell().clone(),
            labels: spec.get_labels().clone(),
            limits: spec.get_limits(),
            default_limits: Limits::default(),
            network: spec.get_network(),
            secrets: spec.get_secrets().iter().map(Secret::without_value).collect(),
            group: spec.get_group().map(str::to_owned),
            hostname: spec.get_hostname().map(str::to_owned),
            peers: spec.get_peers().cloned(),
            runs_entrypoint: spec.runs_entrypoint(),
            image_as_is: spec.keeps_image_as_is(),
            privilege_escalation: spec.allows_privilege_escalation(),
            detached: spec.is_detached(),
            persistent: spec.is_persistent(),
            stopped: false,
            stop_when_idle: spec.get_stop_when_idle(),
            created_at: now,
            expires_at: now.checked_add(spec.get_lifetime()).unwrap_or(now),
            caveats: Vec::new(),
            details: BTreeMap::new(),
        }
    }
}

impl fmt::Debug for SandboxInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SandboxInfo")
            .field("id", &self.id)
            .field("image", &self.image)
            .field("image_id", &self.image_id)
            .field("env", &VariableNames(&self.env))
            .field("user", &self.user)
            .field("workdir", &self.workdir)
            .field("shell", &self.shell)
            .field("labels", &self.labels)
            .field("mounts", &self.mounts)
            .field("after_restore", &self.after_restore.as_ref().map(Redacted::new))
            .field("limits", &self.limits)
            .field("default_limits", &self.default_limits)
            .field("network", &self.network)
            .field("secrets", &self.secrets)
            .field("group", &self.group)
            .field("hostname", &self.hostname)
            .field("peers", &self.peers)
            .field("runs_entrypoint", &self.runs_entrypoint)
            .field("image_as_is", &self.image_as_is)
            .field("privilege_escalation", &self.privilege_escalation)
            .field("detached", &self.detached)
            .field("paused", &self.paused)
            .field("persistent", &self.persistent)
            .field("stopped", &self.stopped)
            .field("stop_when_idle", &self.stop_when_idle)
            .field("created_at", &self.created_at)
            .field("expires_at", &self.expires_at)
            .field("caveats", &self.caveats)
            .field("details", &self.details)
            .finish()
    }
}
