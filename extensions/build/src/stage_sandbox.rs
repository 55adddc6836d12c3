//! A stage's files, and the sandbox that shows them. The sandbox starts only when a step needs it.

use std::collections::BTreeSet;
use std::time::Duration;

use sandkit_core::{
    Backend, Capability, Error, ErrorKind, GuestPath, Mount, Result, Sandbox, Snapshot, SnapshotId, SnapshotKind, Spec,
};
use sandkit_support::LogFailure;

use crate::Build;
use crate::cache::{CACHE_LABEL, SCOPE_LABEL};

const DAY: Duration = Duration::from_secs(24 * 3600);
/// A sandbox ends with its build anyway.
const SANDBOX_LIFETIME: Duration = DAY.saturating_mul(7);
const CACHE_LIFETIME: Duration = DAY.saturating_mul(30);

/// Names one state of a stage's files.
#[derive(Clone)]
pub(crate) enum State {
    /// `id` is `None` for `scratch`.
    Image {
        name: String,
        id: Option<String>,
    },
    Snapshot(SnapshotId),
}

impl State {
    /// Text that no state with other files has.
    pub(crate) fn key(&self) -> &str {
        match self {
            Self::Image { id, .. } => id.as_deref().unwrap_or("scratch"),
            Self::Snapshot(id) => id.as_str(),
        }
    }
}

pub(crate) struct StageSandbox<'a> {
    pub(crate) backend: &'a Backend,
    build: &'a Build,
    pub(crate) state: State,
    /// The sockets, pipes and devices that steps have made, which no snapshot holds.
    pub(crate) left_out: BTreeSet<GuestPath>,
    running: Option<Sandbox>,
}

impl<'a> StageSandbox<'a> {
    pub(crate) fn new(backend: &'a Backend, build: &'a Build, state: State) -> Self {
        Self {
            backend,
            build,
            state,
            left_out: BTreeSet::new(),
            running: None,
        }
    }

    /// The sandbox, which is started if need be.
    pub(crate) async fn get(&mut self) -> Result<Sandbox> {
        match &self.running {
            Some(sandbox) => Ok(sandbox.clone()),
            None => self.restart_with(Vec::new()).await,
        }
    }

    /// Starts a new sandbox in the current state, with `mounts`.
    pub(crate) async fn restart_with(&mut self, mounts: Vec<Mount>) -> Result<Sandbox> {
        self.stop().await;
        // Setting the network keeps the sandbox from inheriting that of the build which took the snapshot.
        let mut spec = self.build.spec.clone().network(self.build.spec.get_network());
        spec = spec.image_as_is().workdir("/").user("root").lifetime(SANDBOX_LIFETIME);
        spec = mounts.into_iter().fold(spec, Spec::mount);
        // `sudo` gives a step nothing that `USER root` would not.
        if self.backend.capabilities().supports(Capability::PrivilegeEscalation) {
            spec = spec.allow_privilege_escalation();
        }
        spec = match &self.state {
            State::Image { name, .. } => spec.with_image(name),
            State::Snapshot(id) => spec.with_snapshot(id.clone()),
        };
        let sandbox = self.running.insert(self.backend.spawn(spec).await?);
        if let State::Image { name, id: Some(id) } = &self.state
            && sandbox.info().await?.image_id != *id
        {
            let message = format!("the image `{name}` was replaced during the build");
            return Err(Error::new(ErrorKind::ImageMismatch, message).with_fix("build again"));
        }
        Ok(sandbox.clone())
    }

    /// Makes the sandbox's present files the current state.
    pub(crate) async fn save(&mut self) -> Result<SnapshotId> {
        let mut options = Snapshot::new(SnapshotKind::Files)
            .lazy()
            .label(CACHE_LABEL, "step")
            .lifetime(CACHE_LIFETIME);
        if let Some(scope) = &self.build.cache_scope {
            options = options.label(SCOPE_LABEL, scope);
        }
        let snapshot = self.get().await?.snapshot_with(options).await?;
        let is_mount = |path: &GuestPath| snapshot.source.mounts.iter().any(|mount| mount.guest() == path);
        self.left_out
            .extend(snapshot.left_out.iter().filter(|path| !is_mount(path)).cloned());
        self.state = State::Snapshot(snapshot.id.clone());
        Ok(snapshot.id)
    }

    /// Goes on from a snapshot in the cache.
    pub(crate) async fn skip_to(&mut self, id: SnapshotId) {
        self.stop().await;
        self.state = State::Snapshot(id);
    }

    pub(crate) async fn stop(&mut self) {
        if let Some(sandbox) = self.running.take() {
            sandbox.teardown().await.log_failure("tear down a build's sandbox");
        }
    }
}
