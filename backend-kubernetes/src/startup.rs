//! Takes a new pod from its creation to a running agent: waits for its containers, and uploads the static program.

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_protocol::pod::OWNER_CONNECT_TIMEOUT;
use sandkit_support::Backoff;
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::api_error::sanitize;
use crate::cluster::Cluster;
use crate::names::{INSTALL_CONTAINER, SANDBOX_CONTAINER};
use crate::pod_handle::PodHandle;
use crate::pod_status::{PodEnd, start_error, unschedulable_error};
use crate::pod_view::PodView;
use crate::settings::Config;
use crate::streams;
use crate::watch::PodWatch;

const MAX_ATTACH_ATTEMPTS: u32 = 10;
const UPLOAD_CHUNK_BYTES: usize = 256 << 10;

/// Returns the pod once its agent runs.
pub(crate) async fn install_and_await_agent(
    cluster: &Cluster,
    handle: &PodHandle,
    created_pod: PodView,
) -> Result<PodView> {
    // This check must precede the upload: with the host's network, the install container would take the node offline.
    if let Some(grant) = created_pod.isolation_breach() {
        let message = format!("the pod was given {grant}, which no sandbox may have");
        return Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix("exempt sandkit's pods from the webhook that does so, or take it out of `pod_template`"));
    }
    let mut startup = StartupWatch {
        config: &cluster.config,
        watch: PodWatch::new(&handle.api, &handle.name, Some(created_pod)),
        started: Instant::now(),
        has_logged_node: false,
    };
    startup.wait_until_running(INSTALL_CONTAINER).await?;
    install_agent(handle, &cluster.agent.bytes().await?).await?;
    startup.wait_until_running(SANDBOX_CONTAINER).await
}

/// Watches a starting pod, within the timeouts of the settings.
struct StartupWatch<'a> {
    config: &'a Config,
    watch: PodWatch,
    /// The timeouts count from here, for all containers together.
    started: Instant,
    has_logged_node: bool,
}

impl StartupWatch<'_> {
    async fn wait_until_running(&mut self, container: &str) -> Result<PodView> {
        let config = self.config;
        let phase_started = Instant::now();
        loop {
            let pod = self.watch.pod.as_ref().ok_or_else(|| PodEnd::Deleted.to_error())?;
            let name = &pod.metadata.name;
            if !self.has_logged_node
                && let Some(node) = &pod.spec.node_name
            {
                self.has_logged_node = true;
                tracing::debug!(pod = %name, ?node, elapsed = ?self.started.elapsed(), "the pod is scheduled");
            }
            if let Some(error) = start_error(pod) {
                return Err(error);
            }
            if pod.is_running(container) {
                tracing::debug!(pod = %name, container, elapsed = ?phase_started.elapsed(), "the container is running");
                return Ok(pod.clone());
            }
            let (time_limit, timeout_error) = match pod.condition("PodScheduled", "False") {
                // An unschedulable pod is not a failure yet, because an autoscaler may add a node.
                Some(condition) => (
                    config.schedule_timeout.min(config.start_timeout),
                    unschedulable_error(&condition.message),
                ),
                None => (config.start_timeout, start_timeout_error(pod, container, config)),
            };
            match timeout_at(self.started + time_limit, self.watch.wait_for_change()).await {
                Ok(result) => result?,
                Err(_) => return Err(timeout_error),
            }
        }
    }
}

fn start_timeout_error(pod: &PodView, container: &str, config: &Config) -> Error {
    let cause = match pod
        .container_statuses()
        .find_map(|status| status.state.waiting.as_ref())
    {
        Some(waiting) => sanitize(&format!("{} {}", waiting.reason, waiting.message)),
        None => "no word from a node".into(),
    };
    let message = format!(
        "the container {container} did not start in {:?}: {cause}",
        config.start_timeout
    );
    let fix = format!(
        "raise `start_timeout`, or read `kubectl events --for pod/{}`",
        pod.metadata.name
    );
    Error::new(ErrorKind::Unreachable, message).with_fix(fix)
}

/// Uploads the program within `OWNER_CONNECT_TIMEOUT`, after which the install container gives up.
async fn install_agent(handle: &PodHandle, program: &[u8]) -> Result<()> {
    let started = Instant::now();
    let Ok(result) = timeout(OWNER_CONNECT_TIMEOUT, upload(handle, program)).await else {
        return Err(Error::new(
            ErrorKind::Unreachable,
            "sending the agent to the pod stalled",
        ));
    };
    if let Err(upload_error) = result {
        // If the pod has failed, its status explains more than the broken stream does.
        let pod = handle.api.get(&handle.name).await.ok().flatten();
        return Err(pod.as_ref().and_then(start_error).unwrap_or(upload_error));
    }
    tracing::debug!(pod = %handle.name, bytes = program.len(), elapsed = ?started.elapsed(), "uploaded the agent");
    Ok(())
}

/// Writes the program to the install container's stdin, and waits for that container to end.
async fn upload(handle: &PodHandle, program: &[u8]) -> Result<()> {
    let mut attempts = 0;
    let (mut stdout, mut stdin) = loop {
        attempts += 1;
        match streams::exec_or_attach(&handle.api, &handle.name, INSTALL_CONTAINER, &[]).await {
            // The API server cannot reach a node at once when that node has just joined.
            Err(error) if error.is_retry_safe() && attempts < MAX_ATTACH_ATTEMPTS => {
                let delay = Backoff::REMOTE_CALL.delay_after(attempts);
                tracing::debug!(pod = %handle.name, cause = ?error.message(), ?delay, "retrying the upload's attach");
                sleep(delay).await;
            }
            result => break result?,
        }
    };
    let write_error = |cause| {
        Error::new(
            ErrorKind::Unreachable,
            format!("cannot send the agent to the pod: {cause}"),
        )
    };
    for chunk in program.chunks(UPLOAD_CHUNK_BYTES) {
        stdin.write_all(chunk).await.map_err(write_error)?;
    }
    stdin.flush().await.map_err(write_error)?;
    // The stream closes when the container has ended, and the pod's status then tells how.
    tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await.ok();
    Ok(())
}
