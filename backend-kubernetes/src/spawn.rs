//! Turns a spec into a running sandbox: creates the pod, waits for its agent, and configures the agent.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use sandkit_core::driver::Opened;
use sandkit_core::internal::settings::within_lifetime;
use sandkit_core::internal::{hostname_taken, run_to_completion};
use sandkit_core::{CaveatScope, Error, ErrorKind, Network, Result, SandboxId, SandboxInfo, Spec, SpecReport};
use sandkit_host::{AgentDriver, SandboxDescriptor, needs_link};
use sandkit_image::Source;
use sandkit_protocol::pod::{ImageDefaults, PodConfig};
use sandkit_support::CleanupGuard;
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::image_defaults::DefaultsSource;
use crate::names::{DESCRIBE_CONTAINER, annotation, encode_time};
use crate::pod_handle::PodHandle;
use crate::pod_view::PodView;
use crate::sandbox_pod::SandboxPod;
use crate::settings::{Config, NetworkMode};
use crate::{caveats, inventory, manifest, members, startup, template};

/// All of a pod's annotations together may have 256 KiB, and a changed allow-list may be added later.
const MAX_DESCRIPTOR_BYTES: usize = 192 << 10;
/// A quota goes on counting a replaced pod until the cluster's controller has seen that pod go.
const MAX_QUOTA_RETRIES: u32 = 10;
const QUOTA_RETRY_DELAY: Duration = Duration::from_millis(300);

pub(crate) async fn spawn(cluster: &Cluster, spec: Spec) -> Result<Opened> {
    let spec = within_lifetime(spec, cluster.config.max_lifetime)?;
    let image = registry_image(&spec).await?;
    let network_mode = network_mode_for(&cluster.config, &spec)?;
    let mut source = cluster.non_root_images.source_for(image, &spec);
    let mut replaced_pod = None;
    let mut quota_retries = 0;
    loop {
        let error = match spawn_pod(cluster, &spec, image, network_mode, source).await {
            Ok(Attempt::Ready(opened)) => return Ok(*opened),
            Ok(Attempt::NeedsDescribeContainer(handle)) => {
                tracing::debug!(pod = %handle.name, "replacing the pod, to learn the image's user in an init container");
                source = DefaultsSource::DescribeContainer;
                replaced_pod = Some(handle);
                quota_retries = MAX_QUOTA_RETRIES;
                continue;
            }
            Err(error) => error,
        };
        // A failed spawn leaves no pod, and the replaced pod may be all that fills the quota.
        if let Some(handle) = replaced_pod.take()
            && let Err(error) = handle.delete_and_wait(async {}).await
        {
            tracing::warn!(pod = %handle.name, %error, "cannot remove the replaced pod");
        }
        if error.kind() != ErrorKind::QuotaExceeded || quota_retries == 0 {
            return Err(error);
        }
        quota_retries -= 1;
        tokio::time::sleep(QUOTA_RETRY_DELAY).await;
    }
}

/// Everything that [`spawn`] would refuse before its first request to the cluster.
pub(crate) async fn check(config: &Config, spec: &Spec) -> Result<SpecReport> {
    let mut report = SpecReport::new();
    report
        .refusals
        .extend(within_lifetime(spec.clone(), config.max_lifetime).err());
    // Saved files bring their own image's name.
    if spec.get_origin().is_none() {
        report.refusals.extend(registry_image(spec).await.err());
    }
    report.refusals.extend(network_mode_for(config, spec).err());
    let info = SandboxInfo::new(SandboxId::random(crate::NAME)?, spec);
    report.refusals.extend(check_descriptor_size(&info).err());
    report.refusals.extend(manifest::refusals(spec));
    // The backend's own caveat covers the network `direct`.
    if config.network_mode != NetworkMode::InterfacesDown && spec.get_network() != Network::Direct {
        report.caveats.push(sandkit_host::caveats::no_raw_sockets());
    }
    Ok(report)
}

enum Attempt {
    Ready(Box<Opened>),
    /// The pod cannot be a sandbox of this image, and is marked for deletion. Never returned for a pod that has a
    /// describe container.
    NeedsDescribeContainer(Arc<PodHandle>),
}

async fn spawn_pod(
    cluster: &Cluster,
    spec: &Spec,
    image: &str,
    network_mode: NetworkMode,
    source: DefaultsSource,
) -> Result<Attempt> {
    let pod_name = inventory::new_pod_name()?;
    let mut info = SandboxInfo::new(inventory::sandbox_id(&cluster.api, &pod_name)?, spec);
    if network_mode == NetworkMode::Open {
        info.network = Network::Direct;
    }
    if network_mode != NetworkMode::InterfacesDown {
        info.caveats.push(sandkit_host::caveats::no_raw_sockets());
    }
    check_descriptor_size(&info)?;

    if let Some((group, hostname)) = spec.get_group().zip(spec.get_hostname())
        && members::find(&cluster.api, group, hostname).await?.is_some()
    {
        return Err(hostname_taken(group, hostname));
    }

    let started = Instant::now();
    let manifest = manifest::build(cluster, &pod_name, image, spec, network_mode, needs_link(&info), source)?;
    let handle = PodHandle::new(cluster.api.clone(), pod_name);
    let (created_pod, delete_guard) = create_pod(&handle, manifest).await?;
    tracing::debug!(sandbox = %info.id, pod = %handle.name, elapsed = ?started.elapsed(), "created the pod");

    let start_sandbox = async {
        let (running_pod, report) = startup::install_and_await_agent(cluster, &handle, created_pod).await?;
        let defaults = match (source, report) {
            (DefaultsSource::Spec, _) => None,
            (DefaultsSource::DescribeContainer, _) => Some(described_defaults(&running_pod)?),
            (DefaultsSource::SandboxContainer, Some(report)) if report.is_root => Some(report.defaults),
            (DefaultsSource::SandboxContainer, report) => {
                // A missing report says nothing of the image.
                if report.is_some() {
                    cluster.non_root_images.insert(image);
                }
                handle.api.delete(&handle.name).await?;
                return Ok(None);
            }
        };
        let mut info = complete_info(info, spec, &running_pod, defaults);
        // A LimitRange or GKE Autopilot sets a limit that the user has not chosen.
        if let Some(limit) = info.default_limits.disk
            && !template::limits_disk(&cluster.config.template)
        {
            info.caveats.push(caveats::eviction_at_disk_limit(limit));
        }
        configure_agent(&cluster.config, &handle, spec, info, network_mode, &running_pod)
            .await
            .map(Some)
    };
    match start_sandbox.await {
        Ok(None) => {
            delete_guard.disarm();
            Ok(Attempt::NeedsDescribeContainer(handle))
        }
        Ok(Some((sandbox_pod, opened))) => {
            if spec.is_detached() {
                delete_guard.disarm();
            } else {
                sandbox_pod.delete_on_drop(delete_guard);
            }
            Ok(Attempt::Ready(Box::new(opened)))
        }
        Err(error) => {
            match handle.delete_and_wait(async {}).await {
                Ok(()) => delete_guard.disarm(),
                // The guard tries the deletion once more, in the background.
                Err(error) => tracing::warn!(pod = %handle.name, %error, "cannot remove the pod after a failed spawn"),
            }
            Err(error)
        }
    }
}

/// Returns the spec's image, which must be one that a node can pull.
async fn registry_image(spec: &Spec) -> Result<&str> {
    let message = match spec.get_image() {
        None => "Kubernetes has no default image".into(),
        Some(image) if image == "host" || matches!(Source::parse(image).await?, Source::Local(_)) => {
            format!("the image `{image}` is on this machine, where no node can get it")
        }
        Some(image) => return Ok(image),
    };
    Err(Error::new(ErrorKind::Unsupported, message).with_fix("set `image` to one in a registry that the nodes reach"))
}

fn network_mode_for(config: &Config, spec: &Spec) -> Result<NetworkMode> {
    let network = spec.get_network();
    if network == Network::Direct {
        return Ok(NetworkMode::Open);
    }
    if config.network_mode == NetworkMode::Open && spec.sets_network() {
        let message = format!("`network=cluster` cannot enforce the network `{network}`");
        return Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix("leave the spec's network out, or use `network=down` or `network=policy`"));
    }
    Ok(config.network_mode)
}

fn check_descriptor_size(info: &SandboxInfo) -> Result<()> {
    if SandboxDescriptor::new(info.clone())?.encode()?.len() > MAX_DESCRIPTOR_BYTES {
        let message = "on Kubernetes, a sandbox's variables, labels and allow-list can have 192 KiB in all";
        return Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("put large values in a file"));
    }
    Ok(())
}

/// Creates the pod, and returns it with a guard that deletes it.
///
/// The request runs to its end even if the spawn is cancelled, because a deletion that overtook it would find nothing.
async fn create_pod(handle: &Arc<PodHandle>, manifest: Value) -> Result<(PodView, CleanupGuard)> {
    let handle = Arc::clone(handle);
    run_to_completion(async move {
        let guard = delete_guard(Arc::clone(&handle));
        let pod = handle.api.create(&manifest).await?;
        Ok((pod, guard))
    })
    .await
}

fn delete_guard(handle: Arc<PodHandle>) -> CleanupGuard {
    CleanupGuard::new("delete the pod", async move {
        handle.api.delete(&handle.name).await.map(drop)
    })
}

/// Adds to `info` what is known only once the pod runs.
fn complete_info(mut info: SandboxInfo, spec: &Spec, pod: &PodView, defaults: Option<ImageDefaults>) -> SandboxInfo {
    if let Some(ImageDefaults { user, workdir }) = defaults {
        let image_config = sandkit_image::Config {
            user: Some(user),
            // A container starts in `/` if its image sets no working directory.
            working_dir: if workdir == "/" { None } else { Some(workdir) },
            ..Default::default()
        };
        image_config.apply(spec, &mut info);
    }
    info.default_limits = pod.default_limits(spec.get_limits());
    // Time spent on scheduling and pulls does not count towards the lifetime.
    info.created_at = SystemTime::now();
    info
}

/// Reads the image's user and working directory from the describe container's termination message.
fn described_defaults(pod: &PodView) -> Result<ImageDefaults> {
    let report = pod
        .termination(DESCRIBE_CONTAINER)
        .and_then(|state| serde_json::from_str(&state.message).ok());
    report.ok_or_else(|| {
        let message = "the pod did not tell the image's user and work folder";
        Error::new(ErrorKind::Protocol, message).with_fix("set `user` and `workdir`")
    })
}

/// Sends the agent its configuration, then writes the annotations that let other clients find the sandbox.
async fn configure_agent(
    config: &Config,
    handle: &Arc<PodHandle>,
    spec: &Spec,
    info: SandboxInfo,
    network_mode: NetworkMode,
    running_pod: &PodView,
) -> Result<(Arc<SandboxPod>, Opened)> {
    let started = Instant::now();
    let mut descriptor = SandboxDescriptor::new(info.clone())?;
    let agent_config = PodConfig {
        config: descriptor.agent_config(spec.get_env().clone()),
        lifetime: spec.get_lifetime(),
        lease: config.lease,
        memory_is_limited: running_pod.has_memory_limit(),
        is_offline: network_mode == NetworkMode::InterfacesDown,
    };
    let sandbox_pod = Arc::new(SandboxPod::new(
        Arc::clone(handle),
        descriptor.clone(),
        Some(agent_config),
    ));
    let sandbox = AgentDriver::for_owner(Arc::<SandboxPod>::clone(&sandbox_pod), &descriptor, spec.get_secrets())?;
    // A pod never starts from a snapshot, so there are no bytes to restore.
    sandbox.wait_until_ready(0).await?;
    if !descriptor.is_detached() {
        sandbox.keep_renewing_lease(config.lease);
    }
    if running_pod.has_memory_limit() && caveats::oom_kills_whole_container(&sandbox).await {
        descriptor.add_caveat(caveats::oom_ends_sandbox(CaveatScope::Always));
    }

    let annotations = json!({
        annotation::DESCRIPTOR: descriptor.encode()?,
        annotation::EXPIRES_AT: encode_time(info.created_at + spec.get_lifetime()),
        annotation::MAX_EXPIRES_AT: encode_time(info.created_at + config.max_lifetime),
    });
    let annotated_pod = handle.annotate(None, annotations).await?;
    let info = annotated_pod.sandbox_info(&handle.api.namespace, &descriptor);
    if descriptor.is_detached() {
        sandbox.detach().await?;
    }
    tracing::debug!(sandbox = %info.id, elapsed = ?started.elapsed(), "the agent is ready");
    Ok((sandbox_pod, sandbox.into_opened(info)))
}
