//! The backend's driver: what the service can do, and finding its sandboxes.

use std::sync::Arc;

use futures_util::{TryStreamExt, future};
use sandkit_core::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest,
    ListRequest, Listing, Opened, ProbeRequest, SnapshotsRequest, SpawnRequest, async_trait,
};
use sandkit_core::{
    Capabilities, Capability, Error, ErrorKind, GcReport, Isolation, Result, SandboxInfo, SnapshotInfo,
};
use sandkit_e2b_protocol::header;
use sandkit_remote::Catalog;
use sandkit_remote::http::Repeat;

use crate::api::Api;
use crate::record::{OnE2b, Record, sandbox_id};
use crate::remote::Remote;
use crate::settings::Config;
use crate::snapshots::Templates;
use crate::{NAME, sandbox, spawn};

/// What the supervisor, and any server of the protocol, gives.
const ALWAYS: [Capability; 10] = {
    use Capability::*;
    [
        NativePrograms,
        Stdin,
        Processes,
        Attach,
        Terminal,
        Watch,
        Ports,
        Labels,
        Lifetime,
        Detach,
    ]
};
/// What E2B has, each with what a gateway's backend needs for it.
const SERVED: [(Capability, Capability); 9] = {
    use Capability::*;
    [
        (User, SeveralUsers),
        (SeveralUsers, SeveralUsers),
        (PrivilegeEscalation, PrivilegeEscalation),
        (FilesSnapshot, FilesSnapshot),
        (MemorySnapshot, MemorySnapshot),
        (Pause, Pause),
        (AllowList, AllowList),
        (PublicNetwork, PublicNetwork),
        (DirectNetwork, PublicNetwork),
    ]
};

pub(crate) fn best_case() -> Description {
    let all: Capabilities = ALWAYS
        .into_iter()
        .chain(SERVED.map(|(capability, _)| capability))
        .collect();
    let limits = [Capability::MemoryLimit, Capability::CpuLimit, Capability::DiskLimit];
    let all = limits
        .into_iter()
        .fold(all, |all, limit| all.without(limit, "the template sets the size"));
    Description::new(NAME, Isolation::VirtualMachine, all)
}

pub(crate) struct Driver {
    api: Arc<Api>,
    snapshots: Arc<Catalog>,
    description: Description,
}

impl Driver {
    pub(crate) async fn open(config: Config) -> Result<Self> {
        let api = Api::new(config)?;
        let gateway = if api.config.is_hosted_by_e2b() {
            None
        } else {
            ask_gateway(&api).await?
        };
        let (isolation, served) = gateway.map_or((Isolation::VirtualMachine, None), |(level, served)| {
            (level, Some(served))
        });
        let is_served = |needed: Capability| {
            served
                .as_ref()
                .is_none_or(|names| names.split(',').any(|name| name == needed.name()))
        };
        if !is_served(Capability::SeveralUsers) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "this gateway's backend lacks `several_users`, so nothing can run as root",
            )
            .with_fix("serve Docker, or gVisor as root"));
        }
        let (mut description, absent) = (
            best_case(),
            SERVED.into_iter().filter(|(_, needed)| !is_served(*needed)),
        );
        description.isolation = isolation;
        description.capabilities = absent.fold(description.capabilities, |all, (capability, needed)| {
            all.without(capability, format!("the gateway's backend lacks `{needed}`"))
        });
        description.lease = Some(api.config.lease);
        let host = sandkit_remote::settings::origin(&api.config.api_url);
        description.details = [
            ("service".into(), host),
            ("template".into(), api.config.templates.usual.clone()),
        ]
        .into();
        Ok(Self {
            snapshots: Catalog::new(NAME, Templates(Arc::clone(&api))),
            api,
            description,
        })
    }
}

/// sandkit's gateway may isolate less than E2B and do less, and says so.
async fn ask_gateway(api: &Api) -> Result<Option<(Isolation, String)>> {
    let request = api.http.client.get(format!("{}/health", api.config.api_url));
    let unavailable =
        |error: Error| Error::new(ErrorKind::Unavailable, error.message()).with_fix("check E2B_API_URL and E2B_DOMAIN");
    let reply = api
        .http
        .send(request, api.config.deadline, Repeat::Always)
        .await
        .map_err(unavailable)?;
    if reply.status().is_server_error() || reply.status() == reqwest::StatusCode::TOO_MANY_REQUESTS {
        return Err(unavailable(
            api.http
                .refusal(reply, api.config.deadline)
                .await
                .into_error(Repeat::Always),
        ));
    }
    let fact = |name| reply.headers().get(name).and_then(|value| value.to_str().ok());
    let Some((isolation, served)) = fact(header::ISOLATION).zip(fact(header::CAPABILITIES)) else {
        return Ok(None);
    };
    Ok(Some((isolation.parse()?, served.to_owned())))
}

#[async_trait]
impl BackendDriver for Driver {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    async fn probe(&self, _: ProbeRequest) -> Result<Done> {
        self.api
            .sandboxes(std::iter::empty())
            .try_next()
            .await
            .map(|_| Done::new())
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        spawn::spawn(&self.api, &self.snapshots, request.spec).await
    }

    /// Not E2B's own `connect`, which would wake the sandbox and lengthen its life.
    async fn connect(&self, ConnectRequest { id, .. }: ConnectRequest) -> Result<Opened> {
        let gone = || Error::new(ErrorKind::Gone, format!("{id} has ended, or never existed"));
        let detail = match self.api.detail(id.local()).await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => return Err(gone()),
            found => found?,
        };
        let record = Record::of(&detail)?;
        if record.has_ended(&detail) {
            self.api.kill(id.local()).await?;
            return Err(gone());
        }
        let info = record.describe(&detail)?;
        let remote = Remote::new(Arc::clone(&self.api), detail.access, record)?;
        remote.expires_at.send_replace(info.expires_at);
        Ok(sandbox::Driver::new(remote, Arc::clone(&self.snapshots)).opened(info))
    }

    /// One whose record cannot be read is left out, so that it hides no other.
    async fn list(&self, request: ListRequest) -> Result<Listing<SandboxInfo>> {
        Ok(Listing::new(
            self.api.sandboxes(request.filter.labels()).try_filter_map(|detail| {
                let record = Record::of(&detail).ok().filter(|record| !record.has_ended(&detail));
                future::ready(record.map(|record| record.describe(&detail)).transpose())
            }),
        ))
    }

    /// A running sandbox ends by itself, and a paused one would stay for another hour.
    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        let mut removed = Vec::new();
        for detail in self.api.sandboxes(std::iter::empty()).try_collect::<Vec<_>>().await? {
            if Record::of(&detail).is_ok_and(|record| record.has_ended(&detail)) {
                let id = sandbox_id(&detail.access.sandbox_id)?;
                self.api.kill(id.local()).await?;
                removed.push(id);
            }
        }
        self.snapshots.sweep().await.map(|()| GcReport::new(removed))
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        self.snapshots.list().await.map(Listing::of)
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        self.snapshots.find(&request.id).await.map(|(_, info)| info)
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        self.snapshots.delete(&request.id).await.map(|()| Done::new())
    }
}
