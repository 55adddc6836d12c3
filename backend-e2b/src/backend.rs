//! The backend's driver: what the server can do, and finding its sandboxes and snapshots.

use std::sync::Arc;

use futures_util::{TryStreamExt, future};
use reqwest::{Method, StatusCode};
use sandkit_core::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest,
    ListRequest, Listing, Opened, ProbeRequest, SnapshotsRequest, SpawnRequest, async_trait,
};
use sandkit_core::{
    Capabilities, Capability, Error, ErrorKind, GcReport, Isolation, Result, SandboxInfo, SnapshotInfo,
};
use sandkit_e2b_protocol::control::SandboxDetail;
use sandkit_e2b_protocol::header;
use sandkit_remote::http::RetryPolicy;
use sandkit_remote::settings::origin;
use sandkit_remote::snapshots::SnapshotCatalog;

use crate::NAME;
use crate::api::Api;
use crate::handle::SandboxHandle;
use crate::metadata::{descriptor_of, is_overdue, sandbox_id, sandbox_info};
use crate::sandbox::E2bSandbox;
use crate::settings::Config;
use crate::snapshots::TemplateStore;
use crate::spawn::spawn;

/// The capabilities that the supervisor script provides on any server of E2B's protocol.
const ON_ANY_SERVER: [Capability; 10] = {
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
/// The further capabilities of E2B's own service. On sandkit's gateway, the first of each pair is available only if the
/// gateway's backend has the second.
const DEPENDING_ON_SERVER: [(Capability, Capability); 9] = {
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

/// What the backend can do on E2B itself.
pub(crate) fn best_case() -> Description {
    let depending_on_server = DEPENDING_ON_SERVER.map(|(capability, _)| capability);
    let mut capabilities: Capabilities = ON_ANY_SERVER.into_iter().chain(depending_on_server).collect();
    for limit in [Capability::MemoryLimit, Capability::CpuLimit, Capability::DiskLimit] {
        capabilities = capabilities.without(limit, "the template sets the size");
    }
    Description::new(NAME, Isolation::VirtualMachine, capabilities)
}

pub(crate) struct E2bBackend {
    api: Arc<Api>,
    catalog: Arc<SnapshotCatalog>,
    description: Description,
}

impl E2bBackend {
    pub(crate) async fn open(config: Config) -> Result<Self> {
        let api = Api::new(config)?;
        let config = &api.config;
        let mut description = best_case();
        if !config.is_hosted_by_e2b()
            && let Some(gateway) = Gateway::detect(&api).await?
        {
            description = gateway.restrict(description)?;
        }
        description.lease = Some(config.lease);
        description.details = [
            ("service".into(), origin(&config.api_url)),
            ("template".into(), config.templates.default_image.clone()),
        ]
        .into();
        Ok(Self {
            catalog: SnapshotCatalog::new(NAME, TemplateStore::new(Arc::clone(&api))),
            api,
            description,
        })
    }
}

/// What sandkit's own gateway (`sandkit serve`) reports about the backend behind it, which may do less than E2B.
struct Gateway {
    isolation: Isolation,
    /// The names of the backend's capabilities, joined by commas.
    capabilities: String,
}

impl Gateway {
    /// Asks the server's `/health`. `None` if the server is not sandkit's gateway.
    async fn detect(api: &Api) -> Result<Option<Self>> {
        let unavailable = |error: Error| {
            Error::new(ErrorKind::Unavailable, error.message()).with_fix("check E2B_API_URL and E2B_DOMAIN")
        };
        let timeout = api.config.timeout;
        let retry = RetryPolicy::Idempotent;
        let request = api.http.request(Method::GET, "/health");
        let response = api.http.send(request, timeout, retry).await.map_err(unavailable)?;
        if response.status().is_server_error() || response.status() == StatusCode::TOO_MANY_REQUESTS {
            let error = api.http.read_error(response, timeout).await.into_error(retry);
            return Err(unavailable(error));
        }
        let header_text = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        match (header_text(header::ISOLATION), header_text(header::CAPABILITIES)) {
            (Some(isolation), Some(capabilities)) => Ok(Some(Self {
                isolation: isolation.parse()?,
                capabilities: capabilities.into(),
            })),
            _ => Ok(None),
        }
    }

    fn has(&self, capability: Capability) -> bool {
        self.capabilities.split(',').any(|name| name == capability.name())
    }

    /// Removes from `description` what the gateway's backend cannot do.
    fn restrict(&self, mut description: Description) -> Result<Description> {
        if !self.has(Capability::SeveralUsers) {
            let message = "this gateway's backend lacks `several_users`, so nothing can run as root";
            return Err(Error::new(ErrorKind::Unavailable, message).with_fix("serve Docker, or gVisor as root"));
        }
        description.isolation = self.isolation;
        for (capability, needed) in DEPENDING_ON_SERVER {
            if !self.has(needed) {
                let reason = format!("the gateway's backend lacks `{needed}`");
                description.capabilities = description.capabilities.without(capability, reason);
            }
        }
        Ok(description)
    }
}

#[async_trait]
impl BackendDriver for E2bBackend {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    async fn probe(&self, _: ProbeRequest) -> Result<Done> {
        self.api.list_sandboxes(std::iter::empty()).try_next().await?;
        Ok(Done::new())
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        spawn(&self.api, &self.catalog, request.spec).await
    }

    /// This avoids E2B's own `connect` request, which would resume the sandbox and postpone its deadline.
    async fn connect(&self, ConnectRequest { id, .. }: ConnectRequest) -> Result<Opened> {
        let gone = || Error::new(ErrorKind::Gone, format!("{id} has ended, or never existed"));
        let detail = match self.api.get_sandbox(&id).await {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => return Err(gone()),
            detail => detail?,
        };
        let descriptor = descriptor_of(&detail)?;
        if is_overdue(&detail) {
            self.api.delete_sandbox(&id).await?;
            return Err(gone());
        }
        let info = sandbox_info(&descriptor, &detail)?;
        let handle = SandboxHandle::new(Arc::clone(&self.api), detail.access, descriptor)?;
        handle.expires_at.send_replace(info.expires_at);
        let sandbox = E2bSandbox::new(handle, Arc::clone(&self.catalog));
        Ok(Opened::new(Arc::new(sandbox), info))
    }

    async fn list(&self, request: ListRequest) -> Result<Listing<SandboxInfo>> {
        let details = self.api.list_sandboxes(request.filter.labels());
        Ok(Listing::new(details.try_filter_map(|detail| {
            future::ready(sandbox_info_for_list(&detail))
        })))
    }

    /// A running sandbox ends at its deadline by itself, but a paused one would stay for another hour.
    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        let details: Vec<_> = self.api.list_sandboxes(std::iter::empty()).try_collect().await?;
        let mut removed = Vec::new();
        for detail in details {
            if descriptor_of(&detail).is_ok() && is_overdue(&detail) {
                let id = sandbox_id(&detail.access.sandbox_id)?;
                self.api.delete_sandbox(&id).await?;
                removed.push(id);
            }
        }
        self.catalog.delete_stale_temporaries().await?;
        Ok(GcReport::new(removed))
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        self.catalog.list().await.map(Listing::of)
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        Ok(self.catalog.find(&request.id).await?.info)
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        self.catalog.delete(&request.id).await?;
        Ok(Done::new())
    }
}

/// `None` for a sandbox that has ended, and for one with an unreadable descriptor, which must not fail the whole list.
fn sandbox_info_for_list(detail: &SandboxDetail) -> Result<Option<SandboxInfo>> {
    match descriptor_of(detail) {
        Ok(descriptor) if !is_overdue(detail) => sandbox_info(&descriptor, detail).map(Some),
        _ => Ok(None),
    }
}
