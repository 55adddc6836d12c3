//! The backend's driver: what a service can do, and finding its sandboxes.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures_util::{TryStreamExt, future};
use sandkit_core::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest,
    ListRequest, Listing, Opened, ProbeRequest, SnapshotsRequest, SpawnRequest, async_trait,
};
use sandkit_core::{
    Capabilities, Capability, Error, ErrorKind, GcReport, Isolation, Result, SandboxId, SandboxInfo, SnapshotInfo,
    Streamed,
};

use super::remote::Remote;
use super::stamp::Stamp;
use super::{Base, Listed, Terms, Vendor, sandbox, spawn};
use crate::{Catalog, Saved, Shelf, random_name};

const DESCRIBED_AT_ONCE: usize = 8;

pub(super) struct Host {
    pub(super) terms: Terms,
    pub(super) vendor: Box<dyn Vendor>,
}

impl Host {
    /// It goes into URLs, so the service is not trusted with it.
    pub(super) fn id(&self, local: &str) -> Result<SandboxId> {
        SandboxId::new(self.terms.name, local)
            .map_err(|_| Error::new(ErrorKind::Protocol, "the service gave a malformed id"))
    }

    /// `None` unless it is a running sandbox of sandkit's.
    async fn take_up(self: Arc<Self>, id: String) -> Result<Option<(Arc<Remote>, SandboxInfo)>> {
        let Some(machine) = self.vendor.get(self.id(&id)?.local()).await? else {
            return Ok(None);
        };
        let Some(stamp) = Stamp::on(&machine.labels).filter(|stamp| !stamp.is_helper) else {
            return Ok(None);
        };
        let described = async {
            let remote = Remote::found(&self, &machine, stamp).await?;
            remote
                .describe(machine.clone(), stamp)
                .await
                .map(|info| Some((remote, info)))
        };
        described.await.or_else(|error| {
            if error.kind() == ErrorKind::Gone {
                Ok(None)
            } else {
                Err(error)
            }
        })
    }
}

#[async_trait]
impl Shelf for Arc<Host> {
    fn saved(&self, name: Option<String>) -> Streamed<Saved> {
        self.vendor.saved(name)
    }

    async fn discard(&self, saved: &Saved) -> Result<bool> {
        self.vendor.discard(saved).await
    }

    async fn note_in(&self, handle: &str) -> Result<Bytes> {
        let (helper, lease) =
            spawn::helper(self, format!("sk{}", random_name()?), Base::Snapshot(handle.into())).await?;
        let note = helper.supervised().note().await;
        lease.end().await;
        note
    }
}

/// What the backend `name` can do, on any such service.
pub fn describe(name: &str) -> Description {
    use Capability::*;
    let supervised = [
        NativePrograms,
        Stdin,
        Processes,
        Attach,
        Terminal,
        Watch,
        Ports,
        User,
        SeveralUsers,
    ];
    let served = [
        Labels,
        Lifetime,
        Detach,
        PrivilegeEscalation,
        FilesSnapshot,
        AllowList,
        PublicNetwork,
        DirectNetwork,
    ];
    let all: Capabilities = supervised.into_iter().chain(served).collect();
    let all = [MemoryLimit, CpuLimit, DiskLimit]
        .into_iter()
        .fold(all, |all, limit| all.without(limit, "the service sets the size"));
    Description::new(name, Isolation::VirtualMachine, all)
}

/// The backend for `vendor`.
pub fn open(terms: Terms, vendor: impl Vendor) -> Arc<dyn BackendDriver> {
    let host = Arc::new(Host {
        terms,
        vendor: Box::new(vendor),
    });
    Arc::new(Driver {
        catalog: Catalog::new(host.terms.name, Arc::clone(&host)),
        host,
    })
}

struct Driver {
    host: Arc<Host>,
    catalog: Arc<Catalog>,
}

#[async_trait]
impl BackendDriver for Driver {
    fn describe(&self) -> Description {
        let Terms {
            name, details, lease, ..
        } = &self.host.terms;
        let mut description = describe(name);
        (description.details, description.lease) = (details.clone(), Some(*lease));
        description
    }

    async fn probe(&self, _: ProbeRequest) -> Result<Done> {
        self.host.vendor.list().try_next().await.map(|_| Done::new())
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        spawn::spawn(&self.host, &self.catalog, request.spec).await
    }

    async fn connect(&self, ConnectRequest { id, .. }: ConnectRequest) -> Result<Opened> {
        let gone = || Error::new(ErrorKind::Gone, format!("{id} has ended, or sandkit never started it"));
        let (remote, info) = Arc::clone(&self.host)
            .take_up(id.local().into())
            .await?
            .ok_or_else(gone)?;
        Ok(sandbox::Driver::opened(remote, Arc::clone(&self.catalog), None, info))
    }

    async fn list(&self, ListRequest { filter, .. }: ListRequest) -> Result<Listing<SandboxInfo>> {
        let is_wanted = move |listed: &Listed| {
            let has = |(key, value)| listed.labels.get(key).is_some_and(|found| found == value);
            future::ready(!listed.is_left_over && Stamp::on(&listed.labels).is_some() && filter.labels().all(has))
        };
        let host = Arc::clone(&self.host);
        let found = self
            .host
            .vendor
            .list()
            .try_filter(is_wanted)
            .map_ok(move |listed| Arc::clone(&host).take_up(listed.id));
        Ok(Listing::new(
            found
                .try_buffered(DESCRIBED_AT_ONCE)
                .try_filter_map(|found| future::ok(found.map(|(_, info)| info))),
        ))
    }

    /// A running machine ends by itself, and a service may keep what is left of it.
    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        let mut removed = Vec::new();
        for listed in self.host.vendor.list().try_collect::<Vec<_>>().await? {
            // A helper that has stopped may be about to become a snapshot.
            let is_done = |stamp: Stamp| !stamp.is_helper || stamp.expires_at < SystemTime::now();
            if listed.is_left_over && Stamp::on(&listed.labels).is_some_and(is_done) {
                let id = self.host.id(&listed.id)?;
                self.host.vendor.delete(id.local()).await?;
                removed.push(id);
            }
        }
        self.catalog.sweep().await.map(|()| GcReport::new(removed))
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        self.catalog.list().await.map(Listing::of)
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        self.catalog.find(&request.id).await.map(|(_, info)| info)
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        self.catalog.delete(&request.id).await.map(|()| Done::new())
    }
}
