//! Routes each of the backend's calls to the module that does the work.

use sandkit_core::driver::{
    BackendDriver, ConnectRequest, Description, Done, GcRequest, ListRequest, Listing, Opened, ProbeRequest,
    SpawnRequest, async_trait,
};
use sandkit_core::{GcReport, Result, SandboxInfo};

use crate::cluster::Cluster;
use crate::{inventory, probe, spawn};

#[async_trait]
impl BackendDriver for Cluster {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    async fn probe(&self, _: ProbeRequest) -> Result<Done> {
        probe::probe(self).await?;
        Ok(Done::new())
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        spawn::spawn(self, request.spec).await
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        inventory::connect(&self.api, &request.id).await
    }

    async fn list(&self, request: ListRequest) -> Result<Listing<SandboxInfo>> {
        Ok(Listing::new(inventory::list(&self.api, &request.filter)))
    }

    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        inventory::gc(&self.api).await.map(GcReport::new)
    }
}
