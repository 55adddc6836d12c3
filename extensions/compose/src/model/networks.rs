//! The keys about networks and names, and the top-level `networks`.

use std::net::IpAddr;

use sandkit_core::Result;
use sandkit_core::internal::{RESERVED_HOSTNAMES, escaped, validate_hostname, validate_peer_name};

use super::dependencies::Dependency;
use super::{Model, Service};
use crate::yaml::{Field, Place, invalid};

const DEFAULT_NETWORK: &str = "default";

/// A top-level network.
#[derive(Default)]
pub(crate) struct NetworkSettings {
    /// Whether the network gives no way out.
    pub(crate) is_internal: bool,
}

/// A service's place on one network.
pub(crate) struct Membership {
    place: Place,
    /// More names for the service, in lower case.
    pub(crate) aliases: Vec<String>,
}

/// Where a name in `extra_hosts` leads.
#[derive(Debug)]
pub enum ExtraHost {
    /// A fixed address.
    Address(IpAddr),
    /// `host-gateway`: the host on which sandkit runs.
    Gateway,
}

impl NetworkSettings {
    pub(crate) fn read(fields: &[Field]) -> Result<Self> {
        let mut settings = Self::default();
        for (key, field) in fields.iter().map(Field::options).collect::<Result<Vec<_>>>()?.concat() {
            match key.as_str() {
                "internal" => settings.is_internal = field.boolean()?,
                "driver" if field.keyword()? == "bridge" => {}
                "external" if !field.boolean()? => {}
                "driver" | "external" => {
                    return Err(field.unsupported("remove the key: a network joins only this file's services"));
                }
                // These only describe the network to Docker's other commands.
                "name" | "labels" | "attachable" => {}
                _ => return Err(field.unknown()),
            }
        }
        Ok(settings)
    }
}

fn read_name(field: &Field, name: &str) -> Result<String> {
    let name = name.trim().to_lowercase();
    validate_peer_name(&name).map_err(|error| field.blame(error))?;
    Ok(name)
}

impl Service {
    pub(super) fn read_hostname(&mut self, field: &Field) -> Result<()> {
        self.hostname = field
            .text_if_any()?
            .map(|name| (field.place.clone(), name.to_lowercase()));
        let mut names = self.hostname.iter();
        names
            .try_for_each(|(_, name)| validate_hostname(name))
            .map_err(|error| field.blame(error))
    }

    pub(super) fn read_networks(&mut self, networks: &Field) -> Result<()> {
        if !networks.is_map() {
            for item in networks.items() {
                self.join(item.text()?, &item.place);
            }
            return Ok(());
        }
        for entry in networks.entries()? {
            let membership = self.join(entry.key.to_string(), &entry.place);
            for (key, field) in entry.options()? {
                match key.as_str() {
                    "aliases" => {
                        for alias in field.texts()? {
                            membership.aliases.push(read_name(&field, &alias)?);
                        }
                    }
                    "ipv4_address" | "ipv6_address" => return Err(field.unsupported("reach the service by its name")),
                    _ => return Err(field.unknown()),
                }
            }
        }
        Ok(())
    }

    fn join(&mut self, network: String, place: &Place) -> &mut Membership {
        self.networks.entry(network).or_insert_with(|| Membership {
            place: place.clone(),
            aliases: Vec::new(),
        })
    }

    /// The name of the network that stands for `network_mode: bridge`.
    fn own_network(&self) -> String {
        format!("bridge of {}", self.name)
    }

    pub(super) fn read_network_mode(&mut self, field: &Field) -> Result<()> {
        match field.keyword()?.as_str() {
            "none" => self.has_no_network = true,
            // Docker's default bridge leads out, and resolves no service's name. So the service has a network of its own.
            "bridge" => {
                self.join(self.own_network(), &field.place);
            }
            other => return Err(field.unsupported_value(other, "use none, or `networks`")),
        }
        Ok(())
    }

    /// `SERVICE[:ALIAS]`.
    pub(super) fn read_link(&mut self, item: &Field) -> Result<()> {
        let text = item.text()?;
        let (service, alias) = text.split_once(':').unwrap_or((&text, &text));
        self.links.insert(read_name(item, alias)?, service.to_owned());
        self.dependencies
            .entry(service.to_owned())
            .or_insert_with(|| Dependency::on_start(item.place.clone()));
        Ok(())
    }

    /// A map, or a list of `NAME=ADDRESS` or `NAME:ADDRESS`.
    pub(super) fn read_extra_hosts(&mut self, field: &Field) -> Result<()> {
        for (name, address) in field.pairs()? {
            let (name, address) = match &address {
                Some(address) => (name.as_str(), address.as_str()),
                None => name.split_once(':').unwrap_or((&name, "")),
            };
            let host = match address.trim().trim_matches(['[', ']']) {
                "host-gateway" => ExtraHost::Gateway,
                address => ExtraHost::Address(
                    address
                        .parse()
                        .map_err(|_| field.invalid("must give each name an IP address, or host-gateway"))?,
                ),
            };
            self.extra_hosts.push((read_name(field, name)?, host));
        }
        Ok(())
    }

    /// Puts a service that names no network on the default one.
    pub(super) fn settle_networks(&mut self) -> Result<()> {
        match (self.has_no_network, self.networks.values().next()) {
            (true, Some(membership)) => Err(membership
                .place
                .blame(invalid("`networks` cannot go with `network_mode: none`"))),
            (false, None) => {
                self.join(DEFAULT_NETWORK.into(), &self.place.clone());
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn check(model: &Model) -> Result<()> {
    for service in &model.services {
        let is_declared = |name: &String| {
            name == DEFAULT_NETWORK || *name == service.own_network() || model.networks.contains_key(name)
        };
        if let Some((name, membership)) = service.networks.iter().find(|(name, _)| !is_declared(name)) {
            let error = invalid(format!(
                "the network `{}` is not among the top-level `networks`",
                escaped(name)
            ));
            return Err(membership.place.blame(error));
        }
        // Every sandbox has these names for itself, so no other service could reach this one.
        if model.services.len() > 1 && RESERVED_HOSTNAMES.contains(&service.name.to_lowercase().as_str()) {
            let error = invalid(format!("among several services, none can be called `{}`", service.name));
            return Err(service.place.blame(error.with_fix("rename it")));
        }
    }
    Ok(())
}
