//! Gives the router's proxy the policy that the keeper holds, and the members of the sandbox's group.

use std::collections::BTreeMap;

use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Network, Result};
use sandkit_egress::{MemberChannel, ProxyEnvironment};
use sandkit_keeper::client::{GroupRegistry, KeeperFolder};
use sandkit_protocol::plan::KeeperRequest;

pub(crate) struct KeeperEnvironment {
    pub(crate) keeper: KeeperFolder,
    pub(crate) initial_network: Network,
    pub(crate) group: Option<String>,
    pub(crate) peers: Option<BTreeMap<String, String>>,
}

#[async_trait]
impl ProxyEnvironment for KeeperEnvironment {
    async fn network(&self) -> Result<Network> {
        let status = self.keeper.request(&KeeperRequest::Status).await?;
        let status = status.ok_or_else(|| Error::new(ErrorKind::Gone, "the sandbox has ended"))?;
        Ok(match status.network_policy {
            // A policy from a newer sandkit allows nothing.
            Some(json) => serde_json::from_str(&json).unwrap_or(Network::None),
            None => self.initial_network.clone(),
        })
    }

    fn group(&self) -> Option<&str> {
        self.group.as_deref()
    }

    fn peers(&self) -> Option<&BTreeMap<String, String>> {
        self.peers.as_ref()
    }

    async fn find_member(&self, hostname: &str) -> Result<Option<MemberChannel>> {
        let Some(group) = &self.group else { return Ok(None) };
        let member = GroupRegistry::beside(&self.keeper).connect(group, hostname).await?;
        Ok(member.map(|(stream, key)| MemberChannel::new(stream, key)))
    }
}
