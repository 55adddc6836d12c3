//! Performs a `RUN`, with its cache and secret mounts.

use std::collections::BTreeSet;

use bytes::Bytes;
use sandkit_core::internal::{append_to_tail, as_predicate, quote_output};
use sandkit_core::{
    Command, Error, ErrorKind, Event, FileKind, GuestPath, Mount, Network, Outcome, Result, Sandbox, SnapshotId, Volume,
};

use crate::cache::{CACHE_LABEL, Cache, SCOPE_LABEL, digest_of};
use crate::dockerfile::Origin;
use crate::guest_files::{self, Owner};
use crate::plan::{CacheMount, MountOwner, RunStep, SecretMount};
use crate::stage_sandbox::StageSandbox;
use crate::{Build, BuildEvent};

const SHARED_MEMORY: &str = "/dev/shm";
/// Where a heredoc that starts with `#!` is written. No snapshot has this folder.
pub(crate) const SCRIPT_PATH: &str = "/dev/shm/.sandkit-script";
/// What a file is renamed to while a secret takes its place.
const COVERED_SUFFIX: &[u8] = b".sandkit-covered";
/// Output with any of these suggests that a step has failed for want of a network.
const NETWORK_WORDS: [&str; 8] = [
    "resol",
    "connect",
    "network",
    "address",
    "fetch",
    "download",
    "locate package",
    "getaddrinfo",
];
const VOLUME_HASH_DIGITS: usize = 24;

/// Runs the step, and returns the snapshot of its result.
pub(crate) async fn perform(
    build: &Build,
    cache: &Cache,
    origin: &Origin,
    step: &RunStep,
    stage: &mut StageSandbox<'_>,
) -> Result<SnapshotId> {
    let mut sandbox = stage.get().await?;
    if step.caches.is_empty() {
        run_with_secrets(build, origin, step, &sandbox).await?;
        return stage.save().await;
    }

    let mut mounts = Vec::new();
    let mut mount_point_folders = BTreeSet::new();
    for mount in &step.caches {
        let mut volume = Volume::new(volume_name(build, mount))
            .unshared()
            .label(CACHE_LABEL, "mount");
        if let Some(scope) = &build.cache_scope {
            volume = volume.label(SCOPE_LABEL, scope);
        }
        let name = stage.backend.create_volume(volume).await?.name;
        let target = sandbox.files().real_path(&mount.target).await?;
        mount_point_folders.extend(guest_files::missing_paths(&sandbox.files(), &target).await?);
        let writable = Mount::volume(name, target).without_copy();
        mounts.push(if mount.is_read_only {
            writable.into_read_only()
        } else {
            writable
        });
    }
    // The locks are taken in the order of their names, so that two builds never wait for each other.
    let mut locks = Vec::new();
    let exclusive_mounts = step.caches.iter().filter(|mount| mount.is_exclusive);
    for name in BTreeSet::from_iter(exclusive_mounts.map(|mount| volume_name(build, mount))) {
        locks.push(cache.slot(&name).await?);
    }
    sandbox = stage.restart_with(mounts).await?;
    for mount in step.caches.iter().filter(|mount| !mount.is_read_only) {
        let target = sandbox.files().real_path(&mount.target).await?;
        guest_files::write_entry(&sandbox, &target, metadata(mount.owner, FileKind::Folder), Bytes::new()).await?;
    }
    run_with_secrets(build, origin, step, &sandbox).await?;
    let with_mount_points = stage.save().await?;
    stage.stop().await;
    if mount_point_folders.is_empty() {
        return Ok(with_mount_points);
    }

    // The image must not keep the folders that were made only to mount on.
    let deepest_first = Vec::from_iter(mount_point_folders.into_iter().rev());
    guest_files::remove_if_empty(&stage.get().await?.files(), &deepest_first).await?;
    let result = stage.save().await?;
    stage.backend.delete_snapshot(&with_mount_points).await?;
    Ok(result)
}

/// As in BuildKit, mounts with different owners do not share their content.
fn volume_name(build: &Build, mount: &CacheMount) -> String {
    let MountOwner { uid, gid, mode } = mount.owner;
    // The scope comes first, where no mount's id can imitate it.
    let scope = build
        .cache_scope
        .as_ref()
        .map(|scope| format!("{scope:?} "))
        .unwrap_or_default();
    let digest = digest_of(&format!("{scope}{uid} {gid} {mode} {}", mount.id));
    format!("sandkit-build-{}", &digest[..VOLUME_HASH_DIGITS])
}

fn metadata(MountOwner { uid, gid, mode }: MountOwner, kind: FileKind) -> sandkit_core::Metadata {
    Owner { uid, gid }.metadata(kind, mode)
}

/// After a failure the secrets stay, since the sandbox is torn down and never saved.
async fn run_with_secrets(build: &Build, origin: &Origin, step: &RunStep, sandbox: &Sandbox) -> Result<()> {
    let files = sandbox.files();
    files.mkdir(&step.workdir).await?;
    if let Some(script) = &step.script {
        files.write_with_mode(SCRIPT_PATH, script, 0o755).await?;
    }
    let mut placed_secrets = Vec::new();
    for secret in &step.secrets {
        placed_secrets.push(PlacedSecret::place(sandbox, secret).await?);
    }
    run_command(build, origin, step, sandbox).await?;
    for placed in placed_secrets.into_iter().rev() {
        placed.remove(sandbox).await?;
    }
    // A step that starts from the cache finds this folder empty, so every step must.
    for entry in files.list(SHARED_MEMORY).await? {
        files
            .remove_all(GuestPath::from(SHARED_MEMORY).join(entry.path))
            .await?;
    }
    Ok(())
}

async fn run_command(build: &Build, origin: &Origin, step: &RunStep, sandbox: &Sandbox) -> Result<()> {
    let mut command = Command::new(&step.argv[0])
        .args(&step.argv[1..])
        .cwd(&step.workdir)
        .no_timeout();
    command = step
        .env
        .iter()
        .chain(&step.unkeyed_env)
        .fold(command, |command, (name, value)| command.env(name, value));
    command = step.user.iter().fold(command, Command::user);
    let (process, mut events) = sandbox.stream(command).await?;
    let mut tail = Vec::new();
    while let Some(event) = events.next().await {
        match event? {
            Event::Stdout(data) | Event::Stderr(data) => {
                build.report(BuildEvent::Output(&data));
                append_to_tail(&mut tail, &data);
            }
            Event::Exit(exit) if !exit.outcome.success() => return Err(failure(build, origin, exit.outcome, &tail)),
            _ => {}
        }
    }
    // As in a container, what the command leaves running ends with it.
    process.kill().await
}

fn failure(build: &Build, origin: &Origin, outcome: Outcome, tail: &[u8]) -> Error {
    let message = format!("`{}` {}{}", origin.text, as_predicate(outcome), quote_output(tail));
    let error = Error::new(ErrorKind::BuildFailed, message);
    let output = String::from_utf8_lossy(tail).to_lowercase();
    if build.spec.get_network() == Network::None && NETWORK_WORDS.iter().any(|word| output.contains(word)) {
        return error.with_fix("the build's network is closed: open it with --allow HOST or --network public");
    }
    error
}

/// A secret's file in the sandbox, and what must be undone to leave no trace of it.
struct PlacedSecret {
    path: GuestPath,
    covered_file: Option<GuestPath>,
    made_folders: Vec<GuestPath>,
}

impl PlacedSecret {
    async fn place(sandbox: &Sandbox, secret: &SecretMount) -> Result<Self> {
        let files = sandbox.files();
        let path = files.real_path(&secret.target).await?;
        let made_folders = guest_files::missing_paths(&files, &guest_files::parent_of(&path)).await?;
        let mut covered_file = None;
        if guest_files::kind_of(&files, &path).await? == Some(FileKind::File) {
            let aside = covered_file.insert(GuestPath::from([path.as_bytes(), COVERED_SUFFIX].concat()));
            files.rename(&path, &*aside).await?;
        }
        guest_files::write_entry(
            sandbox,
            &path,
            metadata(secret.owner, FileKind::File),
            secret.content.clone(),
        )
        .await?;
        Ok(Self {
            path,
            covered_file,
            made_folders,
        })
    }

    async fn remove(self, sandbox: &Sandbox) -> Result<()> {
        let files = sandbox.files();
        // Docker's mount cannot be moved, whereas this file could have been moved into the image.
        files
            .remove(&self.path)
            .await
            .map_err(|error| error.with_context("the step has moved or removed a secret"))?;
        if let Some(covered_file) = self.covered_file {
            files.rename(covered_file, self.path).await?;
        }
        guest_files::remove_if_empty(&files, &self.made_folders).await
    }
}
