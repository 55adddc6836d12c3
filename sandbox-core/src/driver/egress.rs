//! Requests and replies about what a sandbox contacts.

use std::sync::Arc;

use crate::internal::RecordTarget;
use crate::record::Activity;
use crate::{Network, Secret};

extensible! {
    /// Asks for another network policy.
    NetworkRequest(
        /// The whole policy.
        network: Network,
    );

    /// Asks for a port inside the sandbox to be forwarded to an address outside.
    ForwardRequest(
        /// The port on the sandbox's loopback.
        port: u16,
        /// The target's name or address.
        host: String,
        /// The target's port.
        host_port: u16,
    );

    /// A port that is being forwarded.
    Forwarding(
        /// Stops the forwarding when dropped.
        guard: Box<dyn Send + Sync>,
    );

    /// Gives the value of one of the sandbox's secrets.
    SecretRequest(
        /// The secret, with its value.
        secret: Secret,
    );

    /// Asks to be told of the connections that this client's proxy, or a detached sandbox's router, carries.
    ObserveRequest(
        /// Called when a connection is opened, closed or refused. The record's observer does not block.
        observer: Arc<dyn Fn(Activity) + Send + Sync>,
    ) {
        /// The record that `observer` writes to. A router writes there itself, and does not call `observer`.
        #[doc(hidden)]
        record: Option<RecordTarget>,
    };
}
