//! Takes the place of `router.rs` on systems other than Linux, where no sandbox has a keeper or a router.

use sandkit_core::driver::ObserveRequest;
use sandkit_core::{Network, Result, SandboxInfo, Secret};

use super::KeeperLocation;
use crate::SandboxDescriptor;

pub(super) enum Router {}

impl Router {
    pub(super) fn new(_: KeeperLocation, _: &SandboxDescriptor, _: &SandboxInfo) -> Option<Self> {
        None
    }

    pub(super) async fn ensure_running(&self, _: &[Secret]) -> Result<()> {
        match *self {}
    }

    pub(super) async fn inform(&self, _: &[Secret]) -> Result<bool> {
        match *self {}
    }

    pub(super) async fn supply(&self, _: &Secret) -> Result<()> {
        match *self {}
    }

    pub(super) async fn enforce(&self, _: &Network) -> Result<()> {
        match *self {}
    }

    pub(super) async fn observe(&self, _: ObserveRequest, _: &[Secret]) -> Result<()> {
        match *self {}
    }

    pub(super) async fn stop(&self) {
        match *self {}
    }
}
