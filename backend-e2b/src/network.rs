//! The contract's network policy as E2B's, and back.

use sandkit_core::{Error, ErrorKind, Network, Result};
use sandkit_e2b_protocol::control::{Detail, EVERYWHERE, NetworkConfig};

pub(crate) fn config(network: &Network) -> Result<NetworkConfig> {
    let shut = NetworkConfig {
        deny_out: Some(vec![EVERYWHERE.into()]),
        ..NetworkConfig::default()
    };
    match network {
        Network::None => Ok(NetworkConfig {
            allow_internet_access: Some(false),
            ..shut
        }),
        // The service's own network reaches no private address.
        Network::Public | Network::Direct => Ok(NetworkConfig {
            allow_internet_access: Some(true),
            ..NetworkConfig::default()
        }),
        Network::Allow(_) => {
            let hosts = network.destinations()?.into_iter().map(|rule| match rule.port {
                None => Ok(rule.host),
                Some(port) => Err(Error::new(
                    ErrorKind::Unsupported,
                    format!("E2B cannot limit `{}` to the port {port}", rule.host),
                )
                .with_fix("leave the port out: a name is then reached on 80 and 443, and an address on any")),
            });
            Ok(NetworkConfig {
                allow_out: Some(hosts.collect::<Result<_>>()?),
                ..shut
            })
        }
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            format!("E2B has no network `{network}`"),
        )),
    }
}

/// `None` if the service does not say, as in a list.
pub(crate) fn in_force(detail: &Detail, asked_for: &Network) -> Option<Network> {
    let config = detail
        .network
        .clone()
        .or_else(|| detail.allow_internet_access.map(|_| NetworkConfig::default()))?;
    let is_shut =
        detail.allow_internet_access == Some(false) || config.deny_out.unwrap_or_default().contains(&EVERYWHERE.into());
    Some(match config.allow_out.filter(|hosts| !hosts.is_empty()) {
        Some(hosts) if is_shut => Network::Allow(hosts),
        None if is_shut => Network::None,
        _ if *asked_for == Network::Direct => Network::Direct,
        _ => Network::Public,
    })
}
