//! Gives each service a host name in the group, and works out which names each service can reach.

use std::collections::BTreeMap;

use sandkit_core::internal::{HOST_ALIAS, validate_hostname, validate_peer_name};
use sandkit_core::{Backend, Result};

use crate::model::{ExtraHost, Model, Service};
use crate::yaml::invalid;

/// Each service's host name, by the service's name.
pub(super) type Hostnames<'a> = BTreeMap<&'a str, String>;

/// A service gets its `hostname`, or else its own name if a host can have that. Its peers use its own name either way.
pub(super) fn choose_hostnames<'a>(model: &'a Model, backend: &Backend) -> Result<Hostnames<'a>> {
    let mut hostnames = Hostnames::new();
    for service in &model.services {
        if let Some((place, name)) = &service.hostname {
            if hostnames.values().any(|taken| taken == name) {
                return Err(place.blame(invalid(format!("two services have the `hostname` {name}"))));
            }
            hostnames.insert(&service.name, name.clone());
        }
    }
    let forbidden: &[char] = if backend.name() == "kubernetes" {
        &['.', '_']
    } else {
        &['.']
    };
    for service in model.services.iter().filter(|service| service.hostname.is_none()) {
        let own_name = service.name.to_lowercase().replace(forbidden, "-");
        let mut candidates = std::iter::once(own_name).chain((1..).map(|number| format!("service-{number}")));
        let is_free = |name: &String| validate_hostname(name).is_ok() && !hostnames.values().any(|taken| taken == name);
        let chosen = candidates.find(is_free).unwrap_or_default();
        hostnames.insert(&service.name, chosen);
    }
    Ok(hostnames)
}

/// The names that `service` can look up, each with the host name to which it leads.
///
/// Where two services claim one name, a service's own name wins over an alias.
pub(super) fn peers(model: &Model, hostnames: &Hostnames, service: &Service) -> BTreeMap<String, String> {
    let mut peers = BTreeMap::new();
    let shared_networks = |other: &'_ Service| {
        Vec::from_iter(
            other
                .networks
                .keys()
                .filter(|name| service.networks.contains_key(*name))
                .cloned(),
        )
    };
    let neighbours = Vec::from_iter(model.services.iter().filter(|other| !shared_networks(other).is_empty()));
    let mut add = |name: &str, other: &Service| {
        // Docker's own resolver cannot answer for such a name either.
        if validate_peer_name(&name.to_lowercase()).is_ok() {
            peers.insert(name.to_lowercase(), hostnames[other.name.as_str()].clone());
        }
    };
    for other in &neighbours {
        let aliases = shared_networks(other)
            .into_iter()
            .flat_map(|network| &other.networks[&network].aliases);
        for name in aliases
            .chain(&other.container_name)
            .chain([&hostnames[other.name.as_str()]])
        {
            add(name, other);
        }
    }
    for other in &neighbours {
        add(&other.name, other);
    }
    for (alias, linked) in &service.links {
        neighbours
            .iter()
            .filter(|other| other.name == *linked)
            .for_each(|other| add(alias, other));
    }
    let gateways = service
        .extra_hosts
        .iter()
        .filter(|(_, host)| matches!(host, ExtraHost::Gateway));
    peers.extend(gateways.map(|(name, _)| (name.clone(), HOST_ALIAS.to_owned())));
    peers
}

/// Every name by which any service on `network` can look `service` up.
pub(crate) fn reachable_names(model: &Model, service: &Service, network: &str) -> Vec<String> {
    let links = model.services.iter().flat_map(|other| &other.links);
    let link_aliases = links
        .filter(|(_, linked)| **linked == service.name)
        .map(|(alias, _)| alias);
    let own_names = [&service.name].into_iter().chain(&service.container_name);
    let aliases = &service.networks[network].aliases;
    own_names.chain(aliases).chain(link_aliases).cloned().collect()
}

/// Whether the service is on a network that is not `internal`.
pub(super) fn has_way_out(model: &Model, service: &Service) -> bool {
    service
        .networks
        .keys()
        .any(|name| model.networks.get(name).is_none_or(|network| !network.is_internal))
}
