//! The Docker backend: a container for each sandbox, of the user's unchanged image.
//!
//! Calls travel to a resident agent over one stream, not through the engine's exec and
//! archive calls. Most programs reach it as `sandkit::open("docker")`.

mod agent_volume;
mod container;
mod endpoint;
mod engine;
mod images;
mod inventory;
mod owner;
mod saver;
mod settings;
mod shortcut;
mod spawn;

use std::sync::Arc;

use agent_volume::AgentVolume;
use engine::Engine;
use sandkit_core::driver::{
    BackendDriver, BackendFactory, ConnectRequest, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest,
    GcRequest, ImagesRequest, ListRequest, Listing, Opened, PruneRequest, PullRequest, Settings, SnapshotsRequest,
    SpawnRequest, async_trait,
};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, ErrorKind, GcReport, ImageInfo, PruneReport, Result, SandboxInfo, SnapshotInfo};
use sandkit_host::Snapshots;
use sandkit_image::{Freshness, Store};

const NAME: &str = "docker";

/// Opens the backend named `docker`.
///
/// | Setting | Meaning | Default |
/// |---|---|---|
/// | `host` | The engine, as `unix://…` or `tcp://…` | As the docker CLI finds it |
/// | `context` | A Docker context to take the engine from | The current one |
/// | `runtime` | The OCI runtime that the engine should use | The engine's default |
/// | `channel` | `engine` keeps every call on the engine's attached streams | `auto`: a socket where one can be mounted |
/// | `agent` | A static build of the agent for the engine's architecture | `SANDKIT_AGENT`, or the embedded one |
/// | `home` | The folder for snapshots and caches | `SANDKIT_HOME`, or the XDG folders |
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Docker;

impl Docker {
    /// The factory, for a [`Registry`](sandkit_core::Registry).
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl BackendFactory for Docker {
    fn name(&self) -> &str {
        NAME
    }

    fn settings(&self) -> &[&str] {
        &["host", "context", "runtime", "channel", "agent", "home"]
    }

    fn joins_auto(&self) -> bool {
        true
    }

    fn best_case(&self) -> Option<Description> {
        Some(engine::best_case())
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        let home = settings.get("home").map_or_else(Home::from_env, Home::at)?;
        let allows_shortcut = match settings.get("channel") {
            None | Some("auto") => true,
            Some("engine") => false,
            Some(other) => {
                return Err(
                    Error::new(ErrorKind::InvalidInput, format!("`{other}` is no kind of `channel`"))
                        .with_fix("use `auto` or `engine`"),
                );
            }
        };
        let chosen = settings.clone();
        let engine =
            Engine::connect(blocking(move || endpoint::find(chosen.get("host"), chosen.get("context"))).await?).await?;
        let runtime = settings.get("runtime").map(str::to_owned);
        let info = engine.call(engine::QUICK, engine.api.info()).await?;
        let bridge = engine
            .find(engine::QUICK, engine.api.inspect_network(settings::BRIDGE, None))
            .await;
        let has_bridge = matches!(bridge, Ok(Some(_)));
        let tries_shortcut = allows_shortcut && engine.is_on_this_machine(&info);
        let (has_plain_overlay, description) = (
            engine::has_plain_overlay(&info),
            engine.describe(info, has_bridge, runtime.as_deref())?,
        );
        let agent = AgentVolume::for_engine(settings.get("agent"), &engine.architecture).await?;
        Ok(Arc::new(Driver(Arc::new(Host {
            engine,
            description,
            runtime,
            agent,
            has_plain_overlay,
            tries_shortcut,
            snapshots: Snapshots::new(home.clone()),
            store: Store::new(home.clone(), NAME),
            home,
        }))))
    }
}

/// An engine, and what this client brings to it.
struct Host {
    engine: Engine,
    description: Description,
    runtime: Option<String>,
    agent: AgentVolume,
    has_plain_overlay: bool,
    tries_shortcut: bool,
    snapshots: Snapshots,
    store: Store,
    home: Home,
}

struct Driver(Arc<Host>);

#[async_trait]
impl BackendDriver for Driver {
    fn describe(&self) -> Description {
        self.0.description.clone()
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        spawn::spawn(&self.0, request).await
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        inventory::connect(&self.0, &request.id).await
    }

    async fn list(&self, _: ListRequest) -> Result<Listing<SandboxInfo>> {
        inventory::list(&self.0.engine).await.map(Listing::of)
    }

    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        self.0.snapshots.gc().await?;
        inventory::gc(&self.0.engine).await.map(GcReport::new)
    }

    async fn pull(&self, request: PullRequest) -> Result<ImageInfo> {
        Ok(
            images::ready(&self.0, Some(&request.image), Freshness::Latest, &request.progress)
                .await?
                .info,
        )
    }

    async fn images(&self, _: ImagesRequest) -> Result<Listing<ImageInfo>> {
        images::list(&self.0.engine).await.map(Listing::of)
    }

    async fn prune(&self, _: PruneRequest) -> Result<PruneReport> {
        agent_volume::prune(&self.0).await?;
        images::prune(&self.0.engine, &self.0.snapshots.images().await?)
            .await
            .map(PruneReport::new)
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        self.0.snapshots.list(NAME).await.map(Listing::of)
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        self.0.snapshots.find(request.id).await
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        self.0.snapshots.delete(request.id).await.map(|()| Done::new())
    }
}
