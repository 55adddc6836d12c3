//! Starts a new or a stopped sandbox under a keeper. The steps are [`plan_launch`], [`start_sandbox`] and [`run_and_publish`].

use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use sandkit_core::driver::{Opened, Reporter};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Error, ErrorKind, Result, Secret, Spec};
use sandkit_image::{ImageFormat, UnpackedImage};
use sandkit_keeper::client::{GroupRegistry, IdleKeeper};
use sandkit_protocol::plan::Persistence;
use sandkit_support::LogFailure;
use tracing::debug;

use super::context::{Launch, SpawnContext};
use super::instance::{LocalInstance, info_from_status, to_error};
use super::stopped::StoppedSandbox;
use super::users::Users;
use super::{BackendResources, LocalRuntime};
use crate::AgentDriver;

/// How many times a start is repeated after a failure that the runtime calls transient.
const MAX_RETRIES: u32 = 4;
/// With fewer free bytes or inodes than these, a failed start is reported as a full disk.
const MIN_FREE_BYTES: u64 = 1 << 20;
const MIN_FREE_INODES: u64 = 64;

/// A stopped sandbox that is to run again.
pub(super) struct Restart {
    pub(super) sandbox: StoppedSandbox,
    pub(super) is_files_only: bool,
}

/// Spawns a sandbox, and tries again after a transient failure such as a vanished mount.
pub(super) async fn spawn<R: LocalRuntime>(
    runtime: &Arc<R>,
    resources: &Arc<BackendResources>,
    spec: &Spec,
    restart: Option<&Arc<Restart>>,
    progress: &Reporter,
) -> Result<Opened> {
    let has_memory = async || match restart {
        Some(restart) => !restart.is_files_only && restart.sandbox.has_kept_memory().await,
        None => false,
    };
    let had_memory = has_memory().await;
    let mut retries = 0;
    loop {
        let outcome = spawn_once(runtime, resources, spec, restart, progress).await;
        let has_lost_memory = had_memory && !has_memory().await;
        match outcome {
            // A retry would succeed with no processes, and say nothing.
            Err(error) if has_lost_memory => {
                let message = format!("{}; the memory that the stop kept is lost", error.message());
                return Err(Error::new(error.kind(), message).with_fix("start it again, with its files only"));
            }
            Err(error) if error.kind() == ErrorKind::Unavailable && error.is_retry_safe() && retries < MAX_RETRIES => {
                retries += 1;
                debug!(retries, cause = ?error.message(), "retrying the spawn at once");
            }
            Err(error) => return Err(resources.snapshots.explain_failed_restore(spec, error).await),
            Ok(opened) => return Ok(opened),
        }
    }
}

async fn spawn_once<R: LocalRuntime>(
    runtime: &Arc<R>,
    resources: &Arc<BackendResources>,
    spec: &Spec,
    restart: Option<&Arc<Restart>>,
    progress: &Reporter,
) -> Result<Opened> {
    let started = Instant::now();
    // The keeper needs no plan to start, and a start is short enough for the overlap to count.
    let (planned, keeper) = tokio::join!(
        plan_launch(runtime, resources, spec, restart, progress),
        resources.keepers.start()
    );
    // `_image` holds a lock against pruning. The lock must last until the keeper has taken its own.
    let (launch, _image) = planned?;
    log_plan(&launch, started);

    match start_sandbox(resources, keeper?, launch, spec.get_secrets(), started).await {
        Ok(opened) => Ok(opened),
        Err(error) => {
            let runtime = Arc::clone(runtime);
            let state_folder = resources.home.state_path(R::NAME);
            blocking(move || Err(diagnose(&*runtime, &state_folder, error))).await
        }
    }
}

/// Prepares the image, and has the runtime plan the launch.
async fn plan_launch<R: LocalRuntime>(
    runtime: &Arc<R>,
    resources: &Arc<BackendResources>,
    spec: &Spec,
    restart: Option<&Arc<Restart>>,
    progress: &Reporter,
) -> Result<(Launch, Option<UnpackedImage>)> {
    let started = Instant::now();
    let mut users = match restart.and_then(|restart| restart.sandbox.descriptor.layer_folders.as_ref()) {
        Some(layer_folders) => Users::owning(layer_folders),
        None => Users::choose(runtime.id_map(), spec, &resources.home).await?,
    };
    // Only the unpacked image tells who the sandbox's user is. If that user needs another id map, the loop repeats once.
    loop {
        let restore_source = match restart.cloned() {
            Some(restart) => Some(blocking(move || restart.sandbox.restore_source(restart.is_files_only)).await?),
            None => resources.snapshots.restore_source(spec).await?,
        };
        let base = restore_source.as_ref().map(|source| &source.image);
        let image = users.prepare_image(resources, spec, base, progress).await?;
        debug!(backend = R::NAME, elapsed = ?started.elapsed(), "the image is ready");

        let runtime = Arc::clone(runtime);
        let resources = Arc::clone(resources);
        let spec = spec.clone();
        let restart = restart.cloned();
        let planned = blocking(move || {
            let stopped = restart.as_ref().map(|restart| &restart.sandbox);
            let mut context = SpawnContext::new(
                R::NAME,
                &resources,
                spec,
                users,
                image.as_ref(),
                restore_source,
                stopped,
            )?;
            if stopped.is_none()
                && let Some(remapped_users) = context.users.remap_if_needed(&context)?
            {
                return Ok(ControlFlow::Continue(remapped_users));
            }
            context.single_user = runtime.single_user(&context)?;
            context.prepare_saved_files(&resources, !matches!(runtime.image_format(), ImageFormat::Disk(_)))?;
            let runtime_plan = runtime.plan(&context)?;
            let backend_caveats = runtime.describe(&resources.cgroups).caveats;
            Ok(ControlFlow::Break((
                context.into_launch(runtime_plan, backend_caveats)?,
                image,
            )))
        });
        match planned.await? {
            ControlFlow::Break(launch_and_image) => return Ok(launch_and_image),
            ControlFlow::Continue(remapped_users) => users = remapped_users,
        }
    }
}

fn log_plan(launch: &Launch, started: Instant) {
    let id = launch.descriptor.id();
    for cgroup in &launch.plan.cgroups {
        debug!(sandbox = %id, path = ?cgroup.path.as_path(), settings = ?cgroup.settings, "planned a cgroup");
    }
    // The agent gets its key and variables over a socket, so the command line holds neither.
    let argv = || Vec::from_iter(launch.plan.argv.iter().map(|argument| argument.as_path()));
    debug!(sandbox = %id, elapsed = ?started.elapsed(), argv = ?argv(), "planned the launch");
}

/// Has the keeper start the sandbox. If that fails, a stopped sandbox stays stopped, and of a new one nothing is left.
async fn start_sandbox(
    resources: &Arc<BackendResources>,
    keeper: IdleKeeper,
    launch: Launch,
    secrets: &[Secret],
    started: Instant,
) -> Result<Opened> {
    let id = launch.descriptor.id();
    let keeper = resources.keepers.assign(keeper, id);
    debug!(sandbox = %id, elapsed = ?started.elapsed(), folder = ?keeper.folder(), "started the keeper");

    let instance = LocalInstance::new(Arc::clone(resources), keeper, launch.descriptor.clone(), true);
    let opened = run_and_publish(&resources.home, &instance, &launch, secrets, started).await;
    if opened.is_err() {
        debug!(sandbox = %id, elapsed = ?started.elapsed(), "the sandbox did not start");
        match launch.plan.persistence {
            Some(Persistence::Restart) => instance
                .keeper
                .stop()
                .await
                .log_failure("stop a sandbox that did not start"),
            _ => instance.keeper.abandon().await,
        }
    }
    opened
}

async fn run_and_publish(
    home: &Home,
    instance: &Arc<LocalInstance>,
    launch: &Launch,
    secrets: &[Secret],
    started: Instant,
) -> Result<Opened> {
    let keeper = &instance.keeper;
    let descriptor = &launch.descriptor;
    let id = descriptor.id();

    // The check of a large layer takes about as long as the runtime's start, so the two overlap.
    let check = launch
        .unpacked
        .clone()
        .map(|unpacked| tokio::task::spawn_blocking(move || unpacked.check()));
    let layer_file = launch.layer.as_ref().map(|layer| layer.file.as_fd());
    keeper.send_plan(&launch.plan, layer_file).await.map_err(to_error)?;
    debug!(sandbox = %id, elapsed = ?started.elapsed(), "the keeper has created the folder and the cgroups");

    if let Some((group, hostname)) = descriptor.member_name() {
        GroupRegistry::join(home, group, hostname, keeper.folder()).await?;
    }

    let driver = AgentDriver::for_owner(Arc::clone(instance) as _, descriptor, secrets)?;
    let ready = driver.wait_until_ready(launch.bytes_to_restore).await;
    if let Some(check) = check {
        check
            .await
            .map_err(|cause| Error::io("cannot check the snapshot's layers", cause.into()))??;
    }
    ready?;
    debug!(sandbox = %id, elapsed = ?started.elapsed(), "the agent is ready");

    let status = keeper.publish(descriptor.encode()?).await.map_err(to_error)?;
    // Detaching is the last thing awaited, so a cancelled spawn never leaves a detached sandbox.
    if descriptor.is_detached() {
        keeper.detach().await?;
    }
    debug!(sandbox = %id, elapsed = ?started.elapsed(), detached = descriptor.is_detached(), "published the sandbox");
    Ok(driver.into_opened(info_from_status(descriptor, &status)))
}

/// Explains a failed start. Blocks.
fn diagnose(runtime: &impl LocalRuntime, state_folder: &Path, error: Error) -> Error {
    // A runtime that runs out of disk just exits, often with a message that points elsewhere.
    if error.kind() == ErrorKind::Gone && is_nearly_full(state_folder) {
        let message = format!("SANDKIT_HOME has no space left: {}", error.message());
        return Error::new(ErrorKind::StorageFull, message).with_fix("free some room, or move it");
    }
    runtime.diagnose(error)
}

/// A disk that was full is only nearly full by now, because the failed start's files have been removed.
fn is_nearly_full(folder: &Path) -> bool {
    let Ok(disk) = rustix::fs::statvfs(folder) else {
        return false;
    };
    // A file system that does not count blocks or inodes reports a total of zero.
    let lacks_bytes = disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES;
    let lacks_inodes = disk.f_files > 0 && disk.f_favail < MIN_FREE_INODES;
    lacks_bytes || lacks_inodes
}
