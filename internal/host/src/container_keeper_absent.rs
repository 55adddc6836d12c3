//! Takes the place of `container_keeper.rs` on systems other than Linux, where no container has a keeper.

#![allow(missing_docs, reason = "`container_keeper.rs` has the documentation")]

use std::time::{Duration, SystemTime};

use sandkit_core::driver::LayerItem;
use sandkit_core::internal::Home;
use sandkit_core::{Error, ErrorKind, Result, SandboxId, Streamed};
use sandkit_protocol::config::AgentConfig;
use sandkit_protocol::layer::LayerJob;
use sandkit_protocol::wire::Key;

use crate::{Channel, KeeperLocation, SandboxDescriptor};

#[derive(Debug)]
pub enum ContainerKeeper {}

impl ContainerKeeper {
    pub async fn start<S>(
        _: &Home,
        _: &SandboxDescriptor,
        _: AgentConfig,
        _: SystemTime,
        _socket: S,
        _: String,
    ) -> Result<Self> {
        Err(Error::new(ErrorKind::Unsupported, "a keeper needs Linux"))
    }

    pub async fn publish(&self, _: &SandboxDescriptor) -> Result<()> {
        match *self {}
    }

    pub async fn connect(_: &Home, _: &SandboxDescriptor) -> Result<Option<Self>> {
        Ok(None)
    }

    pub async fn engine_facts<T>(_: &Home, _: &str, _: impl Fn(&[u8]) -> Option<T>) -> Option<T> {
        None
    }

    pub async fn sweep(_: &Home, _: &str) -> Result<Vec<SandboxId>> {
        Ok(Vec::new())
    }

    pub fn location(&self) -> KeeperLocation {
        match *self {}
    }

    pub async fn channel(&self) -> Result<Option<Channel>> {
        match *self {}
    }

    pub async fn find_member(&self, _: &str, _: &str) -> Result<Option<(Channel, Key)>> {
        match *self {}
    }

    pub async fn store_network_policy(_: &SandboxDescriptor, _: String) -> Result<()> {
        Ok(())
    }

    pub async fn note_extension(&self, _: Duration) -> Result<()> {
        match *self {}
    }

    pub async fn remove(_: &Home, _: &SandboxId) -> Result<()> {
        Ok(())
    }

    pub async fn read_layer(_: &Home, _: &str, _: &LayerJob) -> Result<Streamed<LayerItem>> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "reading an engine's folders needs Linux",
        ))
    }
}
