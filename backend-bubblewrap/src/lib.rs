//! The bubblewrap backend: Linux namespaces and a seccomp filter, with no daemon and no root.
//!
//! Most programs reach it as `sandkit::open("bubblewrap")`.

#![cfg(target_os = "linux")]

mod bwrap;
mod host_image;
mod launch;
mod layout;
mod seccomp;

use std::sync::Arc;

use bwrap::Bwrap;
use sandkit_core::driver::{
    BackendDriver, BackendFactory, ConnectRequest, Description, Done, GcRequest, Home, ImagesRequest, ListRequest,
    Listing, Opened, ProbeRequest, PruneRequest, PullRequest, Settings, SpawnRequest, TeardownRequest, async_trait,
    blocking,
};
use sandkit_core::{ByteSize, Capability, GcReport, ImageInfo, Isolation, PruneReport, Result, SandboxInfo, Spec};
use sandkit_host::{Cgroups, Keepers, agent_capabilities};
use sandkit_image::{Freshness, Store};

const NAME: &str = "bubblewrap";

/// Opens the backend named `bubblewrap`.
///
/// | Setting | Meaning | Default |
/// |---|---|---|
/// | `program` | The `bwrap` to run | The one on `PATH` |
/// | `home` | The folder for state and caches | `SANDKIT_HOME`, or the XDG folders |
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Bubblewrap;

impl Bubblewrap {
    /// The factory, for a [`Registry`](sandkit_core::Registry).
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl BackendFactory for Bubblewrap {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> &[&str] {
        &["program", "home"]
    }

    fn joins_auto(&self) -> bool {
        true
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        blocking(move || {
            let bwrap = Bwrap::find(settings.get("program"))?;
            let home = settings.get("home").map_or_else(Home::from_env, Home::at)?;
            let host = Host {
                bwrap,
                keepers: Keepers::new(&home, NAME)?,
                cgroups: Cgroups::probe(),
                store: Store::new(home.clone(), NAME),
                home,
            };
            Ok(Arc::new(Driver(Arc::new(host))) as _)
        })
        .await
    }
}

/// What this machine offers.
struct Host {
    bwrap: Bwrap,
    home: Home,
    keepers: Keepers,
    cgroups: Cgroups,
    store: Store,
}

struct Driver(Arc<Host>);

#[async_trait]
impl BackendDriver for Driver {
    fn describe(&self) -> Description {
        let one_user = "bubblewrap maps a single user: set `user` for the whole sandbox, or use another backend";
        let capabilities = agent_capabilities()
            .with(Capability::Mounts)
            .without(Capability::SeveralUsers, one_user)
            .without(Capability::PrivilegeEscalation, one_user);
        let mut description = Description::new(NAME, Isolation::SharedKernel, self.0.cgroups.declare(capabilities));
        description.details.insert("runtime".into(), self.0.bwrap.to_string());
        description
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        let SpawnRequest { spec, progress, .. } = request;
        let root = match spec.get_image().filter(|name| *name != host_image::NAME) {
            Some(name) => Some(self.0.store.root(name, Freshness::Cached, &progress).await?),
            None => None,
        };
        let host = Arc::clone(&self.0);
        // The image stays locked against pruning until the keeper holds it too.
        let (launch, _root) = blocking(move || Ok((launch::prepare(&host, &spec, root.as_ref())?, root))).await?;
        self.0.keepers.launch(launch).await.map_err(|error| self.0.bwrap.diagnose(error))
    }

    async fn probe(&self, _: ProbeRequest) -> Result<Done> {
        self.spawn(SpawnRequest::new(Spec::new())).await?.driver.teardown(TeardownRequest::new()).await
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        self.0.keepers.connect(&request.id).await
    }

    async fn list(&self, _: ListRequest) -> Result<Listing<SandboxInfo>> {
        self.0.keepers.list().await
    }

    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        self.0.keepers.gc().await
    }

    async fn pull(&self, request: PullRequest) -> Result<ImageInfo> {
        if request.image == host_image::NAME {
            return Ok(ImageInfo::new(NAME, request.image, ByteSize::bytes(0)));
        }
        Ok(self.0.store.root(&request.image, Freshness::Latest, &request.progress).await?.info)
    }

    async fn images(&self, _: ImagesRequest) -> Result<Listing<ImageInfo>> {
        self.0.store.list().await.map(Listing::of)
    }

    async fn prune(&self, _: PruneRequest) -> Result<PruneReport> {
        self.0.store.prune().await.map(PruneReport::new)
    }
}
