//! The state that is stored in a container's name.
//!
//! A container's labels cannot change, but its name can. So the name holds the parts of a sandbox's `SandboxInfo` that
//! change. Every release must read what earlier releases wrote: the format is frozen.
//!
//! ```text
//! sandkit-ID-EXPIRY[-paused][.NETWORK]
//! ```
//!
//! | Part | Meaning |
//! |---|---|
//! | `ID` | The sandbox's id, without the backend's name |
//! | `EXPIRY` | The end of the lifetime, in decimal milliseconds since the Unix epoch |
//! | `-paused` | Present while the sandbox is paused |
//! | `.NETWORK` | Present once the network policy has been changed: its JSON, as URL-safe Base64 without padding |

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use sandkit_core::{SandboxId, SandboxInfo};
use sandkit_host::SandboxDescriptor;

const PAUSED_SUFFIX: &str = "-paused";

/// The decoded state in a container's name.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NameState {
    pub(crate) expires_at: SystemTime,
    pub(crate) is_paused: bool,
    /// The network policy, if it has been changed since the spawn.
    pub(crate) network_json: Option<String>,
}

impl NameState {
    /// The state of a new container.
    pub(crate) fn new(expires_at: SystemTime) -> Self {
        Self {
            expires_at,
            is_paused: false,
            network_json: None,
        }
    }

    /// The name for the container of the sandbox `id`.
    pub(crate) fn encode(&self, id: &SandboxId) -> String {
        let expiry = self.expires_at.duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut name = format!("{}{}", prefix(id), expiry.as_millis());
        if self.is_paused {
            name.push_str(PAUSED_SUFFIX);
        }
        if let Some(json) = &self.network_json {
            name.push('.');
            name.push_str(&BASE64_URL_SAFE_NO_PAD.encode(json));
        }
        name
    }

    /// Returns `None` unless sandkit gave `name` to the container of the sandbox `id`.
    pub(crate) fn decode(id: &SandboxId, name: &str) -> Option<Self> {
        // The engine reports names with a leading slash.
        let fields = name.trim_start_matches('/').strip_prefix(&prefix(id))?;
        let (fields, network_json) = match fields.split_once('.') {
            Some((fields, base64)) => {
                let json = BASE64_URL_SAFE_NO_PAD.decode(base64).ok()?;
                (fields, Some(String::from_utf8(json).ok()?))
            }
            None => (fields, None),
        };
        let expiry = fields.strip_suffix(PAUSED_SUFFIX).unwrap_or(fields);
        Some(Self {
            expires_at: UNIX_EPOCH.checked_add(Duration::from_millis(expiry.parse().ok()?))?,
            is_paused: fields.ends_with(PAUSED_SUFFIX),
            network_json,
        })
    }

    /// Combines this state with the descriptor, which never changes.
    pub(crate) fn sandbox_info(&self, descriptor: &SandboxDescriptor, is_stopped: bool) -> SandboxInfo {
        let mut info = descriptor.info(
            self.expires_at,
            self.is_paused && !is_stopped,
            self.network_json.as_deref(),
        );
        info.stopped = is_stopped;
        info
    }
}

fn prefix(id: &SandboxId) -> String {
    format!("sandkit-{}-", id.local())
}

/// Rounds `time` down to the precision that a name stores.
pub(crate) fn truncate_to_millis(time: SystemTime) -> SystemTime {
    let since_epoch = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    UNIX_EPOCH + Duration::from_secs(since_epoch.as_secs()) + Duration::from_millis(since_epoch.subsec_millis().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id() -> SandboxId {
        SandboxId::new("docker", "abc123").unwrap()
    }

    #[test]
    fn the_format_is_frozen() {
        for (name, is_paused, network_json) in [
            ("sandkit-abc123-1700000000123", false, None),
            ("sandkit-abc123-1700000000123-paused", true, None),
            ("sandkit-abc123-1700000000123.Im5vbmUi", false, Some(r#""none""#)),
            ("sandkit-abc123-1700000000123-paused.Pz8_Pg", true, Some("???>")),
        ] {
            let state = NameState {
                expires_at: UNIX_EPOCH + Duration::from_millis(1_700_000_000_123),
                is_paused,
                network_json: network_json.map(String::from),
            };
            assert_eq!(state.encode(&id()), name);
            assert_eq!(NameState::decode(&id(), &format!("/{name}")), Some(state));
        }
    }

    #[test]
    fn a_name_that_sandkit_did_not_give_is_refused() {
        for name in [
            "web",
            "sandkit-other-1",
            "sandkit-abc123-",
            "sandkit-abc123-1-old",
            "sandkit-abc123-1.!",
        ] {
            assert_eq!(NameState::decode(&id(), name), None, "{name}");
        }
    }

    #[test]
    fn a_truncated_time_survives_the_name() {
        let state = NameState::new(truncate_to_millis(UNIX_EPOCH + Duration::new(5, 123_456_789)));
        assert_eq!(NameState::decode(&id(), &state.encode(&id())), Some(state));
    }
}
