//! The names that sandkit gives to a pod's containers, labels and annotations, and Kubernetes's rules for names.
//!
//! A pod outlives the release that made it, so none of these names may change.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The container that is the sandbox.
pub(crate) const SANDBOX_CONTAINER: &str = "sandbox";
/// The init container that receives the static program, and may take the network interfaces down.
pub(crate) const INSTALL_CONTAINER: &str = "sandkit-install";
/// The init container that reports the image's user and working directory.
pub(crate) const DESCRIBE_CONTAINER: &str = "sandkit-describe";

/// Where the agent's volume is mounted. `/dev` is a tmpfs, so the mount point does not change the image's files.
pub(crate) const PROGRAM_FOLDER: &str = "/dev/.sandkit";
pub(crate) const PROGRAM_PATH: &str = "/dev/.sandkit/sandkit";

pub(crate) const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
pub(crate) const MANAGED_BY_VALUE: &str = "sandkit";
/// Holds the name of the pod's [`NetworkMode`](crate::settings::NetworkMode).
pub(crate) const NETWORK_MODE_LABEL: &str = "sandkit/network";
/// Holds the name of the sandbox's group.
pub(crate) const GROUP_LABEL: &str = "sandkit/group";

/// The keys of a pod's annotations. Times are written by [`encode_time`].
pub(crate) mod annotation {
    /// The sandbox's descriptor, whose stored name is "record". It is written once the sandbox is ready.
    pub(crate) const DESCRIPTOR: &str = "sandkit/record";
    /// When the spawn gives up. `gc` goes by this time until [`EXPIRES_AT`] is written.
    pub(crate) const START_DEADLINE: &str = "sandkit/start-by";
    /// The end of the sandbox's lifetime.
    pub(crate) const EXPIRES_AT: &str = "sandkit/expires-at";
    /// The latest time to which the lifetime may be extended.
    pub(crate) const MAX_EXPIRES_AT: &str = "sandkit/ceiling";
    /// Present while the sandbox is paused.
    pub(crate) const PAUSED: &str = "sandkit/paused";
    /// The sandbox's network policy as JSON, if it has been changed since the spawn.
    pub(crate) const NETWORK: &str = "sandkit/allowed";
}

/// The limit on a namespace's name, a label's name and value, and each part of a domain.
const MAX_NAME_LENGTH: usize = 63;
const MAX_DOMAIN_LENGTH: usize = 253;

/// Writes a time as decimal milliseconds since the Unix epoch.
pub(crate) fn encode_time(time: SystemTime) -> String {
    time.duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_millis()
        .to_string()
}

pub(crate) fn decode_time(millis: &str) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_millis(millis.parse().ok()?))
}

pub(crate) fn is_valid_namespace(name: &str) -> bool {
    (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.chars().all(is_dns_character)
}

/// Whether Kubernetes accepts this label. A key is `[DOMAIN/]NAME`.
pub(crate) fn is_valid_label(key: &str, value: &str) -> bool {
    let is_valid_key = match key.split_once('/') {
        Some((domain, name)) => is_domain(domain) && is_label_name(name),
        None => is_label_name(key),
    };
    is_valid_key && (value.is_empty() || is_label_name(value))
}

fn is_label_name(name: &str) -> bool {
    is_name(name, |character| {
        character.is_ascii_alphanumeric() || "-_.".contains(character)
    })
}

fn is_domain(domain: &str) -> bool {
    domain.len() <= MAX_DOMAIN_LENGTH && domain.split('.').all(|part| is_name(part, is_dns_character))
}

fn is_dns_character(character: char) -> bool {
    matches!(character, 'a'..='z' | '0'..='9' | '-')
}

/// Whether `name` is short enough, starts and ends with a letter or digit, and has only allowed characters.
fn is_name(name: &str, is_allowed: fn(char) -> bool) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    name.len() <= MAX_NAME_LENGTH
        && name.starts_with(is_alphanumeric)
        && name.ends_with(is_alphanumeric)
        && name.chars().all(is_allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_follow_the_rules_of_kubernetes() {
        for (key, value) in [("a", ""), ("A_b.c", "1-2"), (MANAGED_BY_LABEL, MANAGED_BY_VALUE)] {
            assert!(is_valid_label(key, value), "{key}={value}");
        }
        for (key, value) in [
            ("", "a"),
            ("-a", "b"),
            ("A.com/a", "b"),
            ("a/b/c", "d"),
            ("a", "b c"),
            ("a", &"b".repeat(64)),
        ] {
            assert!(!is_valid_label(key, value), "{key}={value}");
        }
    }
}
