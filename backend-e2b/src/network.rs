//! Converts between sandkit-core's `Network` and E2B's network rules.

use sandkit_core::{Error, ErrorKind, Network, Result};
use sandkit_e2b_protocol::control::{ALL_ADDRESSES, NetworkConfig, SandboxDetail};

pub(crate) fn encode(network: &Network) -> Result<NetworkConfig> {
    let mut config = NetworkConfig::default();
    match network {
        // E2B's open network reaches no private address, so it is no wider than `Public`.
        Network::Public | Network::Direct => config.allow_internet_access = Some(true),
        Network::None => {
            config.allow_internet_access = Some(false);
            config.deny_out = Some(vec![ALL_ADDRESSES.into()]);
        }
        Network::Allow(_) => {
            config.allow_out = Some(allowed_hosts(network)?);
            config.deny_out = Some(vec![ALL_ADDRESSES.into()]);
        }
        _ => {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("E2B has no network `{network}`"),
            ));
        }
    }
    Ok(config)
}

fn allowed_hosts(network: &Network) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for rule in network.destinations()? {
        if let Some(port) = rule.port {
            let message = format!("E2B cannot limit `{}` to the port {port}", rule.host);
            return Err(Error::new(ErrorKind::Unsupported, message)
                .with_fix("leave the port out: a name is then reached on 80 and 443, and an address on any"));
        }
        hosts.push(rule.host);
    }
    Ok(hosts)
}

/// The network in force, or `None` if E2B does not report it, as in a list.
///
/// `Public` and `Direct` are the same to E2B, so the network `at_spawn` decides between them.
pub(crate) fn decode(detail: &SandboxDetail, at_spawn: &Network) -> Option<Network> {
    if detail.network.is_none() && detail.allow_internet_access.is_none() {
        return None;
    }
    let config = detail.network.clone().unwrap_or_default();
    let denies_all = config.deny_out.unwrap_or_default().contains(&ALL_ADDRESSES.into());
    if !denies_all && detail.allow_internet_access != Some(false) {
        return Some(if *at_spawn == Network::Direct {
            Network::Direct
        } else {
            Network::Public
        });
    }
    let hosts = config.allow_out.unwrap_or_default();
    Some(if hosts.is_empty() {
        Network::None
    } else {
        Network::Allow(hosts)
    })
}
