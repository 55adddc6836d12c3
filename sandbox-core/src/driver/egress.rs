//! Requests and replies about what a sandbox contacts.

use std::sync::Arc;

use crate::record::Activity;
use crate::{Network, Secret};

extensible! {
    /// Asks for another network policy.
    NetworkRequest(
        /// The whole policy.
        network: Network,
    );

    /// Asks for a port inside to lead to an address outside.
    ForwardRequest(
        /// The port on the sandbox's loopback.
        port: u16,
        /// The name or address that it leads to.
        host: String,
        /// The port there.
        host_port: u16,
    );

    /// A port that is being forwarded.
    Forwarding(
        /// Dropped to stop it.
        guard: Box<dyn Send + Sync>,
    );

    /// Gives the value of one of the sandbox's secrets.
    SecretRequest(
        /// The secret, with its value.
        secret: Secret,
    );

    /// Asks to be told of the connections that this client carries.
    ObserveRequest(
        /// Called as each is opened, closed or refused.
        observer: Arc<dyn Fn(Activity) + Send + Sync>,
    );
}
