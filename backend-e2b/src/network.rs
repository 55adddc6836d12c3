//! Converts between a firewall policy and E2B's network rules.

use sandkit_e2b_protocol::control::{ALL_ADDRESSES, NetworkConfig, SandboxDetail};
use sandkit_remote::vendor::FirewallPolicy;

pub(crate) fn encode(policy: &FirewallPolicy) -> NetworkConfig {
    let mut config = NetworkConfig::default();
    let FirewallPolicy::AllowOnly { domains, cidr_blocks } = policy else {
        // E2B's open network reaches no private address, so it is no wider than `Public`.
        config.allow_internet_access = Some(true);
        return config;
    };
    config.deny_out = Some(vec![ALL_ADDRESSES.into()]);
    if domains.is_empty() && cidr_blocks.is_empty() {
        config.allow_internet_access = Some(false);
    } else {
        let addresses = cidr_blocks.iter().map(|block| without_full_prefix(block).to_owned());
        config.allow_out = Some(domains.iter().cloned().chain(addresses).collect());
    }
    config
}

/// Writes a block of one address as that address, as sandkit's gateway finds it in its operator's list.
fn without_full_prefix(cidr_block: &str) -> &str {
    let full_prefix = if cidr_block.contains(':') { "/128" } else { "/32" };
    cidr_block.strip_suffix(full_prefix).unwrap_or(cidr_block)
}

/// The policy in force, or `None` if E2B does not report it, as in a list.
pub(crate) fn decode(detail: &SandboxDetail) -> Option<FirewallPolicy> {
    if detail.network.is_none() && detail.allow_internet_access.is_none() {
        return None;
    }
    let config = detail.network.clone().unwrap_or_default();
    let denies_all = config.deny_out.unwrap_or_default().contains(&ALL_ADDRESSES.into());
    if !denies_all && detail.allow_internet_access != Some(false) {
        return Some(FirewallPolicy::AllowAll);
    }
    Some(FirewallPolicy::allow_only(config.allow_out.unwrap_or_default()))
}
