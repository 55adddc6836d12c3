//! The backend's driver, which spawns and finds a fake's sandboxes.

use std::sync::Arc;

use sandkit_core::driver::{
    BackendDriver, ConnectRequest, DeleteSnapshotRequest, Description, Done, FindSnapshotRequest, GcRequest,
    ImagesRequest, InspectImageRequest, ListRequest, Listing, Opened, Origin, PruneRequest, PullRequest,
    SnapshotsRequest, SpawnRequest, StartRequest, async_trait,
};
use sandkit_core::internal::{HELPER_MOUNT_POINT, hostname_taken};
use sandkit_core::{
    ByteSize, EndCause, GcReport, ImageDetails, ImageInfo, PruneReport, Result, SandboxId, SandboxInfo, SnapshotInfo,
    SnapshotKind, Spec,
};
use sandkit_support::lock;

use crate::image::{DEFAULT_IMAGE, image_id, make_spec_folders};
use crate::sandbox::FakeSandbox;
use crate::state::{SharedState, State, gone_error};
use crate::world::{World, alive};
use crate::{Operation, SeenSandbox};

pub(crate) struct FakeBackend {
    pub(crate) world: Arc<World>,
    pub(crate) description: Description,
}

impl FakeBackend {
    fn create(&self, spec: Spec) -> Result<Arc<SharedState>> {
        let mut info = SandboxInfo::new(SandboxId::random(&self.description.name)?, &spec);
        let image = lock(&self.world.images).resolve(&spec, &mut info)?;
        let mut state = State::new(info, image, &spec);
        if let Some(Origin::Snapshot { id, kind, .. }) = spec.get_origin() {
            let saved = self.world.snapshots.find(id)?;
            if *kind == SnapshotKind::Memory {
                state.processes = saved.continued_processes();
            }
            state.tree = saved.tree;
            make_spec_folders(&mut state.tree, &state.info)?;
        }
        Ok(Arc::new(SharedState::new(spec, state)))
    }

    /// Lists the new sandbox, unless a live member of its group has its host name.
    fn admit(&self, state: &Arc<SharedState>) -> Result<()> {
        let mut seen = lock(&self.world.seen);
        if let Some((group, hostname)) = member_name(&state.spec) {
            let has_same_name = |other: &SeenSandbox| member_name(other.spec()) == Some((group, hostname));
            if alive(&seen).iter().any(has_same_name) {
                return Err(hostname_taken(group, hostname));
            }
        }
        seen.sandboxes.push(SeenSandbox(Arc::clone(state)));
        Ok(())
    }

    fn find(&self, id: &SandboxId) -> Result<Arc<SharedState>> {
        self.world.faults.check(Operation::Connect, id.as_str())?;
        let seen = lock(&self.world.seen);
        let found = seen.sandboxes.iter().find(|sandbox| sandbox.id() == id);
        let sandbox = found.ok_or_else(|| gone_error(EndCause::UnknownHere))?;
        Ok(Arc::clone(&sandbox.0))
    }

    fn image_info(&self, name: &str) -> ImageInfo {
        ImageInfo::new(&self.description.name, name, ByteSize::bytes(0))
    }
}

fn member_name(spec: &Spec) -> Option<(&str, &str)> {
    spec.get_group().zip(spec.get_hostname())
}

fn open(world: &Arc<World>, state: Arc<SharedState>, ends_when_dropped: bool) -> Result<Opened> {
    let info = state.when_alive(|state| Ok(state.info.clone()))?;
    let driver = FakeSandbox {
        world: Arc::clone(world),
        state,
        ends_when_dropped,
    };
    Ok(Opened::new(Arc::new(driver), info))
}

#[async_trait]
impl BackendDriver for FakeBackend {
    fn describe(&self) -> Description {
        self.description.clone()
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        let spec = request.spec;
        if spec
            .get_mounts()
            .iter()
            .any(|mount| *mount.guest() == HELPER_MOUNT_POINT)
        {
            // sandkit prepares a volume in a sandbox of its own. A separate world hides that sandbox from the test.
            return open(&Arc::default(), self.create(spec)?, true);
        }
        lock(&self.world.seen).specs.push(spec.clone());
        let image = spec.get_image().unwrap_or(DEFAULT_IMAGE).to_owned();
        self.world.faults.check(Operation::Spawn, &image)?;
        let ends_when_dropped = !spec.is_detached();
        let state = self.create(spec)?;
        self.admit(&state)?;
        lock(&self.world.pulled_images).insert(image);
        open(&self.world, state, ends_when_dropped)
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        open(&self.world, self.find(&request.id)?, false)
    }

    async fn start(&self, request: StartRequest) -> Result<Opened> {
        let state = self.find(&request.id)?;
        state.when_alive(|state| {
            if state.info.stopped {
                if request.files_only {
                    state.stop_and_lose_memory();
                }
                state.resume();
            }
            Ok(())
        })?;
        open(&self.world, state, false)
    }

    async fn list(&self, _: ListRequest) -> Result<Listing<SandboxInfo>> {
        let sandboxes = self.world.alive_sandboxes();
        Ok(Listing::of(sandboxes.iter().map(SeenSandbox::info).collect()))
    }

    /// A fake sandbox leaves no remains.
    async fn gc(&self, _: GcRequest) -> Result<GcReport> {
        Ok(GcReport::default())
    }

    async fn pull(&self, request: PullRequest) -> Result<ImageInfo> {
        self.world.faults.check(Operation::Pull, &request.image)?;
        let info = self.image_info(&request.image);
        lock(&self.world.pulled_images).insert(request.image);
        Ok(info)
    }

    async fn images(&self, _: ImagesRequest) -> Result<Listing<ImageInfo>> {
        let names = lock(&self.world.pulled_images);
        Ok(Listing::of(names.iter().map(|name| self.image_info(name)).collect()))
    }

    async fn prune(&self, _: PruneRequest) -> Result<PruneReport> {
        let sandboxes = self.world.alive_sandboxes();
        let in_use: Vec<_> = sandboxes.iter().map(|sandbox| sandbox.info().image).collect();
        let mut names = lock(&self.world.pulled_images);
        let unused = names.extract_if(.., |name| !in_use.contains(name));
        Ok(PruneReport::new(unused.map(|name| self.image_info(&name)).collect()))
    }

    async fn inspect_image(&self, request: InspectImageRequest) -> Result<ImageDetails> {
        let config = lock(&self.world.images).config(&request.image);
        Ok(ImageDetails::new(image_id(&request.image), config))
    }

    async fn snapshots(&self, _: SnapshotsRequest) -> Result<Listing<SnapshotInfo>> {
        Ok(Listing::of(self.world.snapshots.list()))
    }

    async fn find_snapshot(&self, request: FindSnapshotRequest) -> Result<SnapshotInfo> {
        self.world.snapshots.find(&request.id).map(|saved| saved.info)
    }

    async fn delete_snapshot(&self, request: DeleteSnapshotRequest) -> Result<Done> {
        self.world.snapshots.delete(&request.id).map(|()| Done::new())
    }
}
