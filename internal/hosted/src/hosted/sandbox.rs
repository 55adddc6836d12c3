//! A sandbox's driver: what the service does itself, over what the supervisor does.

use std::sync::Arc;
use std::time::SystemTime;

use sandkit_core::driver::{
    Done, ExecRequest, Execution, ExtendRequest, Extended, InfoRequest, NetworkRequest, Opened, SandboxDriver,
    SnapshotRequest, TeardownRequest, async_trait,
};
use sandkit_core::{Network, Result, SandboxInfo, SnapshotInfo};

use super::remote::Remote;
use super::{Base, Policy, long, spawn};
use crate::{Catalog, Lease, Preparation, Record, Supervised};

pub(super) struct Driver {
    remote: Arc<Remote>,
    supervised: Supervised,
    catalog: Arc<Catalog>,
    /// Only the owner has one.
    _lease: Option<Lease>,
}

impl Driver {
    pub(super) fn opened(
        remote: Arc<Remote>,
        catalog: Arc<Catalog>,
        lease: Option<Lease>,
        info: SandboxInfo,
    ) -> Opened {
        Opened::new(
            Arc::new(Self {
                supervised: remote.supervised(),
                remote,
                catalog,
                _lease: lease,
            }),
            info,
        )
    }
}

#[async_trait]
impl SandboxDriver for Driver {
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        Some(&self.supervised)
    }

    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        self.supervised.exec(request).await
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        self.supervised.teardown(request).await
    }

    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        self.supervised.info(request).await
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        self.remote.extend(request.remaining).await.map(Extended::new)
    }

    async fn set_network(&self, NetworkRequest { network, .. }: NetworkRequest) -> Result<Done> {
        let (policy, vendor) = (Policy::of(&network)?, &self.remote.host.vendor);
        let (mut machine, mut stamp) = self.remote.live().await?;
        self.remote
            .explained(vendor.set_policy(&machine, &policy).await)
            .await?;
        if policy == Policy::Open && stamp.is_direct != (network == Network::Direct) {
            stamp.is_direct = !stamp.is_direct;
            stamp.put_on(&mut machine.labels);
            vendor.set_labels(&machine).await?;
        }
        Ok(Done::new())
    }

    /// A service's own snapshot would stop the source's processes, or copy them. So it is taken of an
    /// idle machine that has been given the same files.
    async fn snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        let (host, (machine, stamp)) = (Arc::clone(&self.remote.host), self.remote.live().await?);
        let (exact, source) = (machine.image.clone(), self.remote.describe(machine, stamp).await?);
        // A name may mean a newer image by now.
        let base = if exact.is_some() {
            Base::Image(exact)
        } else {
            spawn::base_for(&host, &source.image)?
        };
        let mut entry = self.catalog.enter(source, &request)?;
        let name = Catalog::name_of(&entry.id);
        let (helper, mut lease) = spawn::helper(&host, name.clone(), base).await?;
        let note = self
            .remote
            .record
            .get()
            .map(Record::to_json)
            .transpose()?
            .unwrap_or_default();
        helper
            .supervised()
            .prepare(Preparation {
                note: note.into(),
                ..Preparation::default()
            })
            .await?;
        entry.left_out = self.supervised.mirror_to(&helper.supervised()).await?;
        let save = async move {
            lease.stop_renewing().await;
            let (machine, _) = helper.live().await?;
            host.vendor
                .set_end(&machine, SystemTime::now() + long(host.terms.deadline))
                .await?;
            host.vendor.save(&machine, &name).await.map(|()| lease.release())
        };
        self.catalog.keep(entry, save).await
    }
}
