//! Makes a pod, hands it the agent, and claims it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use sandkit_core::driver::Opened;
use sandkit_core::internal::settings::within_lifetime;
use sandkit_core::internal::to_the_end;
use sandkit_core::{Error, ErrorKind, Network, Result, SandboxInfo, Spec};
use sandkit_host::{AgentSandbox, Record};
use sandkit_image::Source;
use sandkit_protocol::pod::{Claim, ImageFacts, UNCLAIMED_FOR};
use sandkit_support::Backoff;
use sandkit_support::CleanupGuard;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::api::printable;
use crate::fate::{Fate, obstacle, unschedulable};
use crate::pod::{Place, Pod};
use crate::settings::{Config, Seal};
use crate::view::{DESCRIBE, INSTALL, PodView, SANDBOX, millis, note};
use crate::watch::Watch;
use crate::{Cluster, inventory, manifest, streams};

/// All of a pod's annotations may have 256 KiB, and an allow-list may come later.
const MAX_RECORD: usize = 192 << 10;
const ATTACH_TRIES: u32 = 10;

pub(crate) async fn spawn(cluster: &Cluster, spec: Spec) -> Result<Opened> {
    let spec = within_lifetime(spec, cluster.config.max_lifetime)?;
    let (image, seal) = (image_of(&spec).await?, seal_for(&cluster.config, &spec)?);
    let (id, name) = inventory::new_id(&cluster.api)?;
    let mut info = SandboxInfo::new(id, &spec);
    if seal == Seal::Cluster {
        info.network = Network::Direct;
    }
    if Record::new(info.clone())?.encode()?.len() > MAX_RECORD {
        let message = "on Kubernetes, a sandbox's variables, labels and allow-list can have 192 KiB in all";
        return Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("put large values in a file"));
    }
    let (manifest, place) = (
        manifest::pod(cluster, &name, image, &spec, seal)?,
        Place::new(cluster.api.clone(), name),
    );
    let (created, unless_claimed) = create(&place, manifest).await?;
    let started = async {
        let running = start(cluster, &place, created).await?;
        claim(
            cluster,
            &place,
            &spec,
            described(info, &spec, &running)?,
            seal,
            &running,
        )
        .await
    };
    match started.await {
        Ok((pod, opened)) => {
            if spec.is_detached() {
                unless_claimed.disarm();
            } else if let Ok(mut slot) = pod.unless_detached.lock() {
                *slot = Some(unless_claimed);
            }
            Ok(opened)
        }
        Err(error) => {
            if place.remove(async {}).await.is_ok() {
                unless_claimed.disarm();
            }
            Err(error)
        }
    }
}

async fn image_of(spec: &Spec) -> Result<&str> {
    let refusal = |message: String| {
        Error::new(ErrorKind::Unsupported, message).with_fix("set `image` to one in a registry that the nodes reach")
    };
    match spec.get_image() {
        None => Err(refusal("Kubernetes has no default image".into())),
        Some(image) if image == "host" || matches!(Source::parse(image).await?, Source::Local(_)) => Err(refusal(
            format!("the image `{image}` is on this machine, where no node can get it"),
        )),
        Some(image) => Ok(image),
    }
}

fn seal_for(config: &Config, spec: &Spec) -> Result<Seal> {
    match (spec.get_network(), config.seal) {
        (Network::Direct, _) => Ok(Seal::Cluster),
        (network, Seal::Cluster) if spec.sets_network() => Err(Error::new(
            ErrorKind::Unsupported,
            format!("`network=cluster` cannot enforce the network `{network}`"),
        )
        .with_fix("leave the spec's network out, or use `network=down` or `network=policy`")),
        (_, seal) => Ok(seal),
    }
}

/// The pod is deleted when the [`CleanupGuard`] is dropped. A deletion that overtook the creation would find nothing.
async fn create(place: &Arc<Place>, manifest: Value) -> Result<(PodView, CleanupGuard)> {
    let (place, doomed) = (Arc::clone(place), Arc::clone(place));
    to_the_end(async move {
        let undo = CleanupGuard::new(
            "clean up",
            async move { doomed.api.delete(&doomed.name).await.map(drop) },
        );
        place.api.create(&manifest, false).await.map(|pod| (pod, undo))
    })
    .await
}

/// Returns once the agent runs.
async fn start(cluster: &Cluster, place: &Place, created: PodView) -> Result<PodView> {
    // Before the agent is sent, which would take a node's own interfaces down.
    if let Some(gift) = created.loosening() {
        return Err(Error::new(
            ErrorKind::Unsupported,
            format!("the pod was given {gift}, which no sandbox may have"),
        )
        .with_fix("exempt sandkit's pods from the webhook that does so, or take it out of `pod_template`"));
    }
    let (mut watch, began) = (Watch::new(&place.api, &place.name, Some(created)), Instant::now());
    await_running(&mut watch, INSTALL, &cluster.config, began).await?;
    let sent = async {
        let mut tried = 0;
        let (mut stdout, mut stdin) = loop {
            tried += 1;
            match streams::open(&place.api, &place.name, INSTALL, &[]).await {
                // A node that has just joined is not reached at once.
                Err(error) if error.is_retry_safe() && tried < ATTACH_TRIES => {
                    sleep(Backoff::REMOTE_CALL.delay_after(tried)).await
                }
                opened => break opened?,
            }
        };
        let cut = |cause| {
            Error::new(
                ErrorKind::Unreachable,
                format!("cannot send the agent to the pod: {cause}"),
            )
        };
        for chunk in cluster.agent.program.chunks(1 << 18) {
            stdin.write_all(chunk).await.map_err(cut)?;
        }
        stdin.flush().await.map_err(cut)?;
        // It closes when the container has ended, and the pod then tells how.
        tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await.ok();
        Result::<()>::Ok(())
    };
    let stalled = |_| Error::new(ErrorKind::Unreachable, "sending the agent to the pod stalled");
    if let Err(error) = timeout(UNCLAIMED_FOR, sent).await.map_err(stalled)? {
        return Err(place
            .api
            .get(&place.name)
            .await
            .ok()
            .flatten()
            .as_ref()
            .and_then(obstacle)
            .unwrap_or(error));
    }
    await_running(&mut watch, SANDBOX, &cluster.config, began).await
}

async fn await_running(watch: &mut Watch, container: &str, config: &Config, began: Instant) -> Result<PodView> {
    loop {
        let pod = watch.pod.as_ref().ok_or_else(|| Fate::Unknown.error())?;
        if let Some(error) = obstacle(pod) {
            return Err(error);
        }
        if pod.is_running(container) {
            return Ok(pod.clone());
        }
        let (limit, overdue) = match pod.condition("PodScheduled", "False") {
            // An autoscaler may yet add a node.
            Some(why) => (
                config.schedule_timeout.min(config.start_timeout),
                unschedulable(&why.message),
            ),
            None => (config.start_timeout, too_slow(pod, container, config)),
        };
        timeout_at(began + limit, watch.next()).await.map_err(|_| overdue)??;
    }
}

fn too_slow(pod: &PodView, container: &str, config: &Config) -> Error {
    let waiting = pod.containers().find_map(|container| container.state.waiting.as_ref());
    let why = waiting.map(|state| printable(&format!("{} {}", state.reason, state.message)));
    let why = why.unwrap_or_else(|| "no word from a node".into());
    Error::new(
        ErrorKind::Unreachable,
        format!(
            "the container {container} did not start in {:?}: {why}",
            config.start_timeout
        ),
    )
    .with_fix(format!(
        "raise `start_timeout`, or read `kubectl events --for pod/{}`",
        pod.metadata.name
    ))
}

fn described(mut info: SandboxInfo, spec: &Spec, pod: &PodView) -> Result<SandboxInfo> {
    if manifest::leaves_to_image(spec) {
        let facts = pod
            .end_of(DESCRIBE)
            .and_then(|end| serde_json::from_str::<ImageFacts>(&end.message).ok());
        let ImageFacts { user, workdir } = facts.ok_or_else(|| {
            Error::new(
                ErrorKind::Protocol,
                "the pod did not tell the image's user and work folder",
            )
            .with_fix("set `user` and `workdir`")
        })?;
        let working_dir = Some(workdir).filter(|folder| folder != "/");
        sandkit_image::Config {
            env: None,
            user: Some(user),
            working_dir,
        }
        .apply(spec, &mut info);
    }
    info.default_limits = pod.limits_beyond(spec.get_limits());
    // The lifetime starts once the image is there.
    info.created_at = SystemTime::now();
    Ok(info)
}

async fn claim(
    cluster: &Cluster,
    place: &Arc<Place>,
    spec: &Spec,
    info: SandboxInfo,
    seal: Seal,
    running: &PodView,
) -> Result<(Arc<Pod>, Opened)> {
    let Config {
        lease, max_lifetime, ..
    } = cluster.config;
    let (record, env): (_, BTreeMap<_, _>) = (Record::new(info.clone())?, spec.get_env().clone());
    let mut pod = Pod::new(Arc::clone(place), record.clone());
    pod.claim = Some(Claim {
        boot: record.boot(env),
        lifetime: spec.get_lifetime(),
        lease,
        memory_is_limited: running.limits_beyond(Default::default()).memory.is_some(),
        is_offline: seal == Seal::Down,
    })
    .into();
    let pod = Arc::new(pod);
    let sandbox = AgentSandbox::launched(Arc::<Pod>::clone(&pod), &record, spec.get_secrets())?;
    sandbox.check(0).await?;
    if !record.is_detached() {
        sandbox.hold_lease(lease);
    }
    let notes = json!({
        note::RECORD: record.encode()?,
        note::EXPIRES_AT: millis(info.created_at + spec.get_lifetime()),
        note::CEILING: millis(info.created_at + max_lifetime),
    });
    let info = place.annotate(None, notes).await?.info(&place.api.namespace, &record);
    if record.is_detached() {
        sandbox.detach().await?;
    }
    Ok((pod, Opened::new(Arc::new(sandbox), info)))
}
