//! Ends a project, from its sandboxes' labels alone.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use sandkit_core::internal::none_if_not_found;
use sandkit_core::{Backend, Capability, Result, Sandbox, SandboxInfo, Signal, VolumeInfo};

use crate::labels;

/// Docker's default.
const DEFAULT_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Stops the services of `group` gracefully, and then tears all its members down. Named volumes stay.
pub async fn down(backend: &Backend, group: &str) -> Result<()> {
    let members = backend.group(group).members().await?;
    let connections = join_all(members.iter().map(|member| backend.connect(&member.id))).await;
    stop_services(&Vec::from_iter(connections.into_iter().flatten())).await;
    backend.group(group).teardown().await?;
    remove_anonymous_volumes(backend, group).await
}

/// Sends each service its stop signal, before those on which it depends, and waits for it through its grace period.
///
/// A sandbox that is no service, or that does not answer, is passed over: its teardown ends it anyway.
pub async fn stop_services(sandboxes: &[Sandbox]) {
    let mut levels: BTreeMap<u32, Vec<_>> = BTreeMap::new();
    for (sandbox, info) in sandboxes
        .iter()
        .zip(join_all(sandboxes.iter().map(Sandbox::info)).await)
    {
        if let Ok(info) = info
            && let Some(level) = info.labels.get(labels::LEVEL).and_then(|level| level.parse().ok())
        {
            levels.entry(level).or_default().push(stop_service(sandbox, info));
        }
    }
    for stops in levels.into_values().rev() {
        join_all(stops).await;
    }
}

async fn stop_service(sandbox: &Sandbox, info: SandboxInfo) {
    let grace_period = info
        .labels
        .get(labels::STOP_GRACE_PERIOD)
        .and_then(|text| humantime::parse_duration(text).ok());
    let stop = async {
        let signal_name = match info.labels.get(labels::STOP_SIGNAL) {
            Some(name) => name.clone(),
            None => sandbox.image_config().await.unwrap_or_default().stop_signal,
        };
        let entrypoint = sandbox.entrypoint();
        entrypoint
            .signal(Signal::from_name(&signal_name).unwrap_or(Signal::TERM))
            .await?;
        entrypoint.wait().await
    };
    if !info.paused {
        tokio::time::timeout(grace_period.unwrap_or(DEFAULT_GRACE_PERIOD), stop)
            .await
            .ok();
    }
}

/// Deletes the volumes that a compose file made for `group`, with their files. Returns their names.
///
/// # Errors
///
/// [`InUse`](sandkit_core::ErrorKind::InUse) while a sandbox has one of them.
pub async fn remove_volumes(backend: &Backend, group: &str) -> Result<Vec<String>> {
    remove_volumes_if(backend, group, |_| true).await
}

/// Like [`remove_volumes`], for those that have no name in the file.
pub async fn remove_anonymous_volumes(backend: &Backend, group: &str) -> Result<()> {
    let is_anonymous = |volume: &VolumeInfo| volume.labels.contains_key(labels::VOLUME_IS_ANONYMOUS);
    remove_volumes_if(backend, group, is_anonymous).await.map(drop)
}

async fn remove_volumes_if(backend: &Backend, group: &str, is_wanted: fn(&VolumeInfo) -> bool) -> Result<Vec<String>> {
    let mut removed = Vec::new();
    if backend.capabilities().supports(Capability::Mounts) {
        for volume in backend.volumes().await? {
            if volume
                .labels
                .get(labels::VOLUME_GROUP)
                .is_some_and(|owner| owner == group)
                && is_wanted(&volume)
            {
                none_if_not_found(backend.remove_volume(&volume.name).await)?;
                removed.push(volume.name);
            }
        }
    }
    Ok(removed)
}
