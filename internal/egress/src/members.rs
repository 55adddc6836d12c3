//! Connects to the other members of a sandbox's group. The proxy is a client of each member's agent.

use std::collections::HashMap;
use std::fmt;
use std::sync::Mutex;

use sandkit_core::Result;
use sandkit_core::internal::is_valid_hostname;
use sandkit_protocol::wire::{Connection, Key};
use sandkit_support::lock;

use crate::Io;
use crate::proxy::ProxyEnvironment;

/// A new byte stream to the agent of a member.
pub struct MemberChannel {
    stream: Box<dyn Io>,
    key: Key,
}

impl MemberChannel {
    /// A channel to an agent that requires `key`.
    pub fn new(stream: impl Io, key: Key) -> Self {
        let stream = Box::new(stream);
        Self { stream, key }
    }
}

impl fmt::Debug for MemberChannel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemberChannel").finish_non_exhaustive()
    }
}

/// The connections to the members that the sandbox has asked for, by host name.
#[derive(Default)]
pub(crate) struct Members(Mutex<HashMap<String, Connection>>);

impl Members {
    /// The connection to the agent of the member that the sandbox calls `name`, or `None` if it reaches no such member.
    pub(crate) async fn find(&self, environment: &dyn ProxyEnvironment, name: &str) -> Result<Option<Connection>> {
        let hostname = match environment.peers() {
            Some(peers) => peers.get(name).map(String::as_str),
            None => Some(name),
        };
        let Some(hostname) = hostname.filter(|hostname| is_valid_hostname(hostname)) else {
            return Ok(None);
        };
        {
            let mut connections = lock(&self.0);
            connections.retain(|_, connection| connection.transport_error().is_none());
            if let Some(connection) = connections.get(hostname) {
                return Ok(Some(connection.clone()));
            }
        }
        let Some(MemberChannel { stream, key }) = environment.find_member(hostname).await? else {
            return Ok(None);
        };
        let (reader, writer) = tokio::io::split(stream);
        // A member may be silent during a snapshot, and its peers then wait as they would on any network.
        let is_silence_expected = || async { true };
        let Ok((connection, io_task)) = Connection::connect(reader, writer, key, is_silence_expected).await else {
            // The member has just ended.
            return Ok(None);
        };
        tokio::spawn(io_task);
        lock(&self.0).insert(hostname.to_owned(), connection.clone());
        Ok(Some(connection))
    }
}
