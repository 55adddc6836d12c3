//! What sandkit keeps in a sandbox's metadata, so that any client can take it up.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use sandkit_core::{ByteSize, Error, ErrorKind, GuestPath, Network, Result, SandboxId, SandboxInfo, Shell, Spec};
use sandkit_e2b_protocol::control::{Detail, MIN_RETENTION, State};
use serde::{Deserialize, Serialize};

use crate::{NAME, network};

pub(crate) const RECORD_KEY: &str = "sandkit";
/// Finds a sandbox whose creation was not answered.
pub(crate) const NONCE_KEY: &str = "sandkit-nonce";
const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub(crate) image: String,
    env: BTreeMap<String, String>,
    user: String,
    workdir: GuestPath,
    shell: Shell,
    after_restore: Option<String>,
    pub(crate) privilege_escalation: bool,
    /// As it was at the start.
    pub(crate) network: Network,
    /// `None` if it is detached.
    pub(crate) lease: Option<Duration>,
    created_at: SystemTime,
    /// As it was at the start.
    pub(crate) expires_at: SystemTime,
}

impl Record {
    pub(crate) fn new(spec: &Spec, image: String, lease: Duration) -> Self {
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

    /// A sandbox that sandkit did not start has the habits of E2B's SDK.
    pub(crate) fn of(detail: &Detail) -> Result<Self> {
        if let Some(json) = detail.metadata.as_ref().and_then(|metadata| metadata.get(RECORD_KEY)) {
            return Self::parse(json.as_bytes());
        }
        let spec = Spec::new().user("user").workdir("/home/user").allow_privilege_escalation().network(Network::Public);
        let usual = Self::new(&spec.detached(), detail.access.template_id.clone(), Duration::ZERO);
        Ok(Self { created_at: detail.started_at.into(), expires_at: SystemTime::UNIX_EPOCH, ..usual })
    }

    pub(crate) fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        if serde_json::from_slice(json).is_ok_and(|found: Versioned| found.version > VERSION) {
            return Err(
                Error::new(ErrorKind::Unsupported, "it is from a newer version of sandkit").with_fix("upgrade sandkit")
            );
        }
        // The cause is left out, since it could quote a variable.
        serde_json::from_slice(json).map_err(|_| Error::new(ErrorKind::Protocol, "sandkit's record of it is corrupt"))
    }

    pub(crate) fn to_json(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|cause| Error::io("cannot describe the sandbox", cause.into()))
    }

    pub(crate) fn info(&self, id: SandboxId) -> SandboxInfo {
        let (mut info, own) = (SandboxInfo::new(id, &Spec::new()), self.clone());
        (info.image, info.env, info.user, info.workdir) = (own.image, own.env, own.user, own.workdir);
        (info.shell, info.after_restore, info.network) = (own.shell, own.after_restore, own.network);
        (info.privilege_escalation, info.detached) = (own.privilege_escalation, own.lease.is_none());
        (info.created_at, info.expires_at) = (own.created_at, own.expires_at);
        info
    }

    /// With what only the service knows.
    pub(crate) fn describe(&self, detail: &Detail) -> Result<SandboxInfo> {
        let mut info = self.info(sandbox_id(&detail.access.sandbox_id)?);
        info.labels = detail.metadata.clone().unwrap_or_default();
        info.labels.retain(|key, _| key != RECORD_KEY && key != NONCE_KEY);
        info.paused = detail.state == State::Paused;
        info.network = network::in_force(detail, &self.network).unwrap_or(info.network);
        let size = |mebibytes: u64| (mebibytes > 0).then(|| ByteSize::bytes(mebibytes.saturating_mul(1 << 20)));
        let own = &mut info.default_limits;
        (own.memory, own.disk, own.cpus) =
            (size(detail.memory_mb), size(detail.disk_size_mb), Some(detail.cpu_count.into()));
        let is_foreign = self.expires_at == SystemTime::UNIX_EPOCH;
        let untold = if is_foreign { SystemTime::now() + Duration::from_secs(MIN_RETENTION) } else { self.expires_at };
        let end = self.end(detail).unwrap_or(untold);
        // A lease's end is rounded, and so may be a little past the lifetime's.
        if self.lease.is_none() || end > self.expires_at + Duration::from_secs(2) {
            info.expires_at = end;
        }
        Ok(info)
    }

    /// When its lease or its lifetime runs out. E2B keeps a paused sandbox for at least an hour, so
    /// sandkit asks for an hour more than it means, and counts that hour as past the end.
    pub(crate) fn end(&self, detail: &Detail) -> Option<SystemTime> {
        if detail.state == State::Running {
            return Some(detail.end_at.into());
        }
        let is_ours = detail.metadata.as_ref().is_some_and(|metadata| metadata.contains_key(RECORD_KEY));
        let deleted_at = SystemTime::from(detail.expires_at?);
        deleted_at.checked_sub(Duration::from_secs(if is_ours { MIN_RETENTION } else { 0 }))
    }

    pub(crate) fn has_ended(&self, detail: &Detail) -> bool {
        detail.state == State::Paused && self.end(detail).is_some_and(|end| end < SystemTime::now())
    }
}

/// It goes into URLs, so the service is not trusted with it.
pub(crate) fn sandbox_id(local: &str) -> Result<SandboxId> {
    SandboxId::new(NAME, local).map_err(|_| Error::new(ErrorKind::Protocol, "the service gave a malformed id"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_1_opens_and_a_newer_one_is_refused() {
        let stored = include_str!("../tests/record-v1.json");
        let info = Record::parse(stored.as_bytes()).unwrap().info(sandbox_id("abc").unwrap());
        assert_eq!((&*info.image, &*info.env["A"], info.detached), ("base", "1", false));
        assert_eq!(info.network, Network::allow(["example.com"]));
        let newer = Record::parse(stored.replace(r#""version":1"#, r#""version":2"#).as_bytes());
        assert_eq!(newer.err().map(|error| error.kind()), Some(ErrorKind::Unsupported));
    }
}
