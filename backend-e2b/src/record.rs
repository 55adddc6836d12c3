//! A sandbox's record in its metadata, beside what the service says of it.

use std::time::{Duration, SystemTime};

use sandkit_core::{ByteSize, Error, ErrorKind, Network, Result, SandboxId, SandboxInfo, Spec};
use sandkit_e2b_protocol::control::{Detail, MIN_RETENTION, State};
pub(crate) use sandkit_remote::Record;

use crate::{NAME, network};

pub(crate) const RECORD_KEY: &str = "sandkit";
/// Finds a sandbox whose creation was not answered.
pub(crate) const NONCE_KEY: &str = "sandkit_nonce";

pub(crate) trait OnE2b: Sized {
    fn of(detail: &Detail) -> Result<Self>;
    fn describe(&self, detail: &Detail) -> Result<SandboxInfo>;
    fn end(&self, detail: &Detail) -> Option<SystemTime>;
    fn has_ended(&self, detail: &Detail) -> bool;
}

impl OnE2b for Record {
    /// A sandbox that sandkit did not start has the habits of E2B's SDK.
    fn of(detail: &Detail) -> Result<Self> {
        if let Some(json) = detail.metadata.as_ref().and_then(|metadata| metadata.get(RECORD_KEY)) {
            return Self::parse(json.as_bytes());
        }
        let spec = Spec::new()
            .user("user")
            .workdir("/home/user")
            .allow_privilege_escalation()
            .network(Network::Public);
        let mut usual = Self::new(&spec.detached(), detail.access.template_id.clone(), Duration::ZERO);
        (usual.created_at, usual.expires_at) = (detail.started_at.into(), SystemTime::UNIX_EPOCH);
        Ok(usual)
    }

    /// With what only the service knows.
    fn describe(&self, detail: &Detail) -> Result<SandboxInfo> {
        let mut info = self.info(sandbox_id(&detail.access.sandbox_id)?);
        info.labels = detail.metadata.clone().unwrap_or_default();
        info.labels.retain(|key, _| key != RECORD_KEY && key != NONCE_KEY);
        info.paused = detail.state == State::Paused;
        info.network = network::in_force(detail, &self.network).unwrap_or(info.network);
        let size = |mebibytes: u64| (mebibytes > 0).then(|| ByteSize::bytes(mebibytes.saturating_mul(1 << 20)));
        let own = &mut info.default_limits;
        (own.memory, own.disk, own.cpus) = (
            size(detail.memory_mb),
            size(detail.disk_size_mb),
            Some(detail.cpu_count.into()),
        );
        let is_foreign = self.expires_at == SystemTime::UNIX_EPOCH;
        let untold = if is_foreign {
            SystemTime::now() + Duration::from_secs(MIN_RETENTION)
        } else {
            self.expires_at
        };
        let end = self.end(detail).unwrap_or(untold);
        // A lease's end is rounded, and so may be a little past the lifetime's.
        if self.lease.is_none() || end > self.expires_at + Duration::from_secs(2) {
            info.expires_at = end;
        }
        Ok(info)
    }

    /// When its lease or its lifetime runs out. E2B keeps a paused sandbox for at least an hour, so
    /// sandkit asks for an hour more than it means, and counts that hour as past the end.
    fn end(&self, detail: &Detail) -> Option<SystemTime> {
        if detail.state == State::Running {
            return Some(detail.end_at.into());
        }
        let is_ours = detail
            .metadata
            .as_ref()
            .is_some_and(|metadata| metadata.contains_key(RECORD_KEY));
        let deleted_at = SystemTime::from(detail.expires_at?);
        deleted_at.checked_sub(Duration::from_secs(if is_ours { MIN_RETENTION } else { 0 }))
    }

    fn has_ended(&self, detail: &Detail) -> bool {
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
        let info = Record::parse(stored.as_bytes())
            .unwrap()
            .info(sandbox_id("abc").unwrap());
        assert_eq!((&*info.image, &*info.env["A"], info.detached), ("base", "1", false));
        assert_eq!(info.network, Network::allow(["example.com"]));
        let newer = Record::parse(stored.replace(r#""version":1"#, r#""version":2"#).as_bytes());
        assert_eq!(newer.err().map(|error| error.kind()), Some(ErrorKind::Unsupported));
    }
}
