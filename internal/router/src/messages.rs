//! What a client and a router say to each other, as lines of JSON.
//!
//! The client that starts the router sends a [`RouterSetup`] on the router's stdin. Any client can then make one
//! [`RouterRequest`] on each connection to [`ROUTER_SOCKET`]. Both get an [`Answer`].

use std::fmt;

use sandkit_core::internal::RecordTarget;
use sandkit_core::{Network, Secret};
use sandkit_egress::CertificateAuthority;
use sandkit_protocol::wire::{ByteString, Key};
use serde::{Deserialize, Serialize};

/// The router's socket, in the keeper's folder.
pub(crate) const ROUTER_SOCKET: &str = "router.sock";

/// Success, or what went wrong.
pub(crate) type Answer = Result<(), String>;

/// All that a router needs to start.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RouterSetup {
    /// The folder of the sandbox's keeper.
    pub keeper_folder: ByteString,
    /// The key that the sandbox's agent requires.
    pub key: Key,
    /// The policy at the spawn, which holds until the keeper has another.
    pub network: Network,
    /// The sandbox's group.
    pub group: Option<String>,
    /// The names by which the sandbox reaches members, if it does not reach them all.
    pub peers: Option<std::collections::BTreeMap<String, String>>,
    /// The sandbox's secrets, without their values.
    pub secrets: Vec<Secret>,
    /// The CA with which the proxy intercepts TLS.
    pub authority: Option<CertificateAuthority>,
}

/// A client's request to a router.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum RouterRequest {
    /// After the answer, the router holds the connection open, so that the client sees the router's exit.
    Watch,
    /// Gives the router a secret's value.
    Supply(SecretValue),
    /// Has the router write each connection to this record.
    Record(RecordTarget),
    /// After the answer, the router sends each connection's activity as a line.
    Observe,
    /// Closes the connections that this policy forbids.
    Enforce(Network),
    /// Closes every connection, finishes the records, and exits.
    Stop,
}

/// A secret in full. A [`Secret`] itself serialises without its value.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretValue {
    name: String,
    host: String,
    value: String,
    authorities: Option<String>,
    headers: Vec<String>,
}

impl SecretValue {
    /// Returns `None` if `secret` has no value.
    pub fn of(secret: &Secret) -> Option<Self> {
        Some(Self {
            name: secret.name().to_owned(),
            host: secret.host().to_owned(),
            value: secret.reveal()?.to_owned(),
            authorities: secret.authorities().map(str::to_owned),
            headers: secret.headers().to_vec(),
        })
    }

    /// The secret that this was made from.
    pub fn into_secret(self) -> Secret {
        let mut secret = Secret::new(self.name, self.host, self.value);
        if let Some(authorities) = self.authorities {
            secret = secret.trusting(authorities);
        }
        self.headers.into_iter().fold(secret, Secret::only_in)
    }
}

/// Hides the value.
impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SecretValue({}@{})", self.name, self.host)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn requests_keep_their_names_and_debug_hides_a_value() {
        let secret = json!({"name": "A", "host": "a.test", "value": "hunter2", "authorities": "pem", "headers": ["b"]});
        let record = json!({"folder": {"Unix": [47]}, "max_size": 1, "id": "docker-1"});
        for released in [
            json!("Watch"),
            json!({"Supply": secret}),
            json!({"Record": record}),
            json!("Observe"),
            json!({"Enforce": "public"}),
            json!("Stop"),
        ] {
            let request: RouterRequest = serde_json::from_value(released.clone()).unwrap();
            assert_eq!(serde_json::to_value(&request).unwrap(), released);
            assert!(!format!("{request:?}").contains("hunter2"));
        }
        let parsed: SecretValue = serde_json::from_value(secret.clone()).unwrap();
        assert_eq!(json!(SecretValue::of(&parsed.into_secret())), secret);
    }
}
