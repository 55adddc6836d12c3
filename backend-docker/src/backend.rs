//! Opens the backend, and routes each of its calls to the module that does the work.

use std::sync::Arc;

use sandkit_core::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest,
    ImagesRequest, InspectImageRequest, ListRequest, Listing, Opened, PruneRequest, PullRequest, RemoveImageRequest,
    SaveImageRequest, Settings, SnapshotsRequest, SpawnRequest, StartRequest, TagImageRequest, async_trait,
};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{
    Error, ErrorKind, Filter, GcReport, ImageDetails, ImageInfo, PruneReport, Result, SandboxInfo, SnapshotInfo,
};
use sandkit_host::{ContainerKeeper, SnapshotStore};
use sandkit_image::{CommittedImages, Freshness, Store};
use sandkit_support::LogFailure;

use crate::agent_volume::AgentVolume;
use crate::endpoint::Endpoint;
use crate::engine_facts::EngineFacts;
use crate::local_vm::LocalVm;
use crate::state::BackendState;
use crate::{NAME, capabilities, endpoint, image_export, images, inventory, layers, restart, spawn};

pub(crate) struct DockerBackend {
    state: Arc<BackendState>,
    description: Description,
}

impl DockerBackend {
    pub(crate) async fn open(settings: Settings) -> Result<Self> {
        let home = settings.get("home").map_or_else(Home::from_env, Home::at)?;
        let allows_channel_socket = allows_channel_socket(&settings)?;
        let runtime = settings.get("runtime").map(str::to_owned);
        let endpoint = find_endpoint(settings.clone()).await?;
        // An engine can gain a runtime without a restart.
        let (engine, facts) = match runtime {
            Some(_) => EngineFacts::ask(endpoint).await?,
            None => EngineFacts::recall_or_ask(endpoint, &home).await?,
        };

        let is_on_this_machine = capabilities::is_on_this_machine(&engine, &facts.system);
        let tries_channel_socket = allows_channel_socket && is_on_this_machine;
        let mut description = capabilities::describe(&engine, &facts, runtime.as_deref(), tries_channel_socket)?;
        description.home = Some(home.clone());
        let agent_volume = AgentVolume::for_engine(settings.get("agent"), &engine.architecture).await?;

        let state = Arc::new(BackendState {
            has_recursive_read_only: capabilities::has_recursive_read_only(&engine, &facts.system, runtime.as_deref()),
            local_vm: LocalVm::recognise(&engine, &facts).filter(|_| !is_on_this_machine),
            engine,
            runtime,
            agent_volume,
            has_plain_overlay: capabilities::has_plain_overlay(&facts.system),
            facts,
            is_on_this_machine,
            tries_channel_socket,
            snapshots: SnapshotStore::new(home.clone()),
            image_store: Store::new(home.clone(), NAME),
            home,
        });
        Ok(Self { state, description })
    }
}

fn allows_channel_socket(settings: &Settings) -> Result<bool> {
    match settings.get("channel") {
        None | Some("auto") => Ok(true),
        Some("engine") => Ok(false),
        Some(other) => {
            let message = format!("`{other}` is no kind of `channel`");
            Err(Error::new(ErrorKind::InvalidInput, message).with_fix("use `auto` or `engine`"))
        }
    }
}

async fn find_endpoint(settings: Settings) -> Result<Endpoint> {
    blocking(move || endpoint::find(settings.get("host"), settings.get("context"))).await
}

#[async_trait]
impl BackendDriver for DockerBackend {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        spawn::spawn(&self.state, request).await
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        inventory::connect(&self.state, &request.id).await
    }

    async fn start(&self, request: StartRequest) -> Result<Opened> {
        restart::restart(&self.state, &request.id).await
    }

    async fn list(&self, request: ListRequest) -> Result<Listing<SandboxInfo>> {
        inventory::list(&self.state, &request.filter).await.map(Listing::of)
    }

    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        let removed = inventory::gc(&self.state).await?;
        // A container outlives a keeper that was killed, so that keeper's sandbox is not reported.
        ContainerKeeper::sweep(&self.state.home, NAME).await?;
        self.state.snapshots.gc().await?;
        layers::collect(&self.state).await?;
        Ok(GcReport::new(removed))
    }

    async fn pull(&self, request: PullRequest) -> Result<ImageInfo> {
        let image = images::ensure(&self.state, Some(&request.image), Freshness::Latest, &request.progress).await?;
        Ok(image.info)
    }

    async fn inspect_image(&self, request: InspectImageRequest) -> Result<ImageDetails> {
        if let Some(details) = self.state.image_store.inspect_by_local_name(&request).await? {
            return Ok(details);
        }
        let image = images::ensure(&self.state, Some(&request.image), Freshness::Cached, &request.progress).await?;
        Ok(ImageDetails::new(image.identity, image.config.into()))
    }

    async fn tag_image(&self, request: TagImageRequest) -> Result<ImageInfo> {
        CommittedImages::check_name(&request.name)?;
        let (source, _file) = image_export::fetch(&self.state, &request.image, &request.progress).await?;
        self.state
            .image_store
            .tag(source, request.name, &request.progress)
            .await
    }

    async fn save_image(&self, request: SaveImageRequest) -> Result<Done> {
        let (source, _file) = image_export::fetch(&self.state, &request.image, &request.progress).await?;
        let store = &self.state.image_store;
        store
            .save(source, &request.image, request.file, &request.progress)
            .await?;
        Ok(Done::new())
    }

    async fn images(&self, _: ImagesRequest) -> Result<Listing<ImageInfo>> {
        let mut images = images::list(&self.state.engine).await?;
        let committed = CommittedImages::new(self.state.home.clone());
        blocking(move || {
            committed.add_to_listing(NAME, &mut images);
            Ok(Listing::of(images))
        })
        .await
    }

    async fn remove_image(&self, request: RemoveImageRequest) -> Result<Done> {
        let images = CommittedImages::new(self.state.home.clone());
        let name = request.name.clone();
        blocking(move || images.remove(&name)).await?;
        if request.removes_copies {
            let needed = needed_images(&self.state).await?;
            images::prune(&self.state.engine, &needed, Some(&request.name)).await?;
        }
        Ok(Done::new())
    }

    async fn prune(&self, _: PruneRequest) -> Result<PruneReport> {
        self.state.agent_volume.prune_others(&self.state.engine).await?;
        let needed = needed_images(&self.state).await?;
        let removed = images::prune(&self.state.engine, &needed, None).await?;
        Ok(PruneReport::new(removed))
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        self.state.snapshots.list(NAME).await.map(Listing::of)
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        self.state.snapshots.find(request.id).await
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        self.state.snapshots.delete(request.id).await?;
        layers::collect(&self.state)
            .await
            .log_failure("remove unused layers from the engine");
        Ok(Done::new())
    }
}

/// The identities of the images that snapshots and sandboxes need.
async fn needed_images(state: &BackendState) -> Result<Vec<String>> {
    let mut needed = state.snapshots.images().await?;
    // The engine does not know that a container on a snapshot's layers needs the image under them.
    let sandboxes = inventory::list(state, &Filter::all()).await?;
    needed.extend(sandboxes.into_iter().map(|info| info.image_id));
    Ok(needed)
}
