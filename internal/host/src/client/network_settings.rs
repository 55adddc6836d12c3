//! What a client tells the agent when a sandbox's network is on: the commands' variables, and to open the link.

use std::collections::BTreeMap;

use sandkit_core::{GuestPath, SandboxInfo, Secret};
use sandkit_egress::{Proxy, has_upstream_proxy};
use sandkit_protocol::config::RESOLVER_FILE;
use sandkit_protocol::wire::{ProxySettings, Request};

const PROXY_VARIABLES: [&str; 4] = ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"];
/// Not every program knows CIDR blocks. The proxy sends those that do not back into the sandbox.
const NO_PROXY_HOSTS: &str = "localhost,127.0.0.1,::1,0.0.0.0,127.0.0.0/8,198.18.0.1";

pub(super) struct NetworkSettings {
    variables: BTreeMap<String, String>,
    may_write_resolver_file: bool,
}

impl NetworkSettings {
    pub(super) fn new(info: &SandboxInfo) -> Self {
        let resolver_file = GuestPath::from(RESOLVER_FILE);
        Self {
            variables: variables(info),
            may_write_resolver_file: !info.mounts.iter().any(|mount| resolver_file.starts_with(mount.guest())),
        }
    }

    /// The request that has the agent point this client's commands at `proxy`.
    pub(super) fn proxy_request(&self, proxy: &Proxy) -> Request {
        Request::Proxy(ProxySettings {
            variables: self.variables.clone(),
            ca_certificate: proxy.authority().map(|ca| ca.certificate().to_owned()),
            // The agent prefers the client that knows the values of the most secrets.
            priority: proxy.secrets().iter().filter_map(Secret::reveal).count(),
        })
    }

    pub(super) fn link_request(&self) -> Request {
        Request::OpenLink {
            may_write_resolver_file: self.may_write_resolver_file,
        }
    }
}

/// The variables that point programs at the proxy, unless the spec sets them, and a placeholder for each secret.
fn variables(info: &SandboxInfo) -> BTreeMap<String, String> {
    let no_proxy = format!("{NO_PROXY_HOSTS},{}", info.hostname.as_deref().unwrap_or("sandbox"));
    let mut defaults = Vec::new();
    // Through a proxy, a member that is not ready yet would answer 502, and a script that waits for it would go on.
    // But an upstream proxy may take plain HTTP only from a program that knows that it talks to a proxy.
    if info.group.is_none() || has_upstream_proxy() {
        defaults.extend([
            ("no_proxy", &*no_proxy),
            ("NO_PROXY", &no_proxy),
            ("NODE_USE_ENV_PROXY", "1"),
        ]);
        defaults.extend(PROXY_VARIABLES.map(|name| (name, ProxySettings::URL_PLACEHOLDER)));
    }
    if !info.secrets.is_empty() {
        defaults.extend(ProxySettings::CA_BUNDLE_VARIABLES.map(|name| (name, ProxySettings::CA_BUNDLE_PATH)));
    }
    let mut variables = BTreeMap::new();
    for (name, value) in defaults {
        if !info.env.contains_key(name) {
            variables.insert(name.to_owned(), value.to_owned());
        }
    }
    for secret in &info.secrets {
        variables.insert(secret.name().to_owned(), secret.placeholder());
    }
    variables
}
