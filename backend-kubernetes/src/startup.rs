//! Takes a new pod from its creation to a running agent: waits for its containers, and uploads the static program.
//!
//! The kubelet looks at its containers once a second, so a pod's status shows a running container up to a second
//! late. An attach or an exec works at once, so each is tried while its container is due to start.

use std::time::Duration;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_protocol::Role;
use sandkit_protocol::plan::read_line;
use sandkit_protocol::pod::{ContainerReport, OWNER_CONNECT_TIMEOUT};
use sandkit_support::Backoff;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::api::REQUEST_TIMEOUT;
use crate::api_error::sanitize;
use crate::cluster::Cluster;
use crate::names::{INSTALL_CONTAINER, PROGRAM_PATH, SANDBOX_CONTAINER};
use crate::pod_handle::PodHandle;
use crate::pod_status::{PodEnd, start_error, unschedulable_error};
use crate::pod_view::PodView;
use crate::settings::Config;
use crate::watch::PodWatch;
use crate::{autoscaler, phrases, streams};

const MAX_ATTACH_ATTEMPTS: u32 = 10;
const UPLOAD_CHUNK_BYTES: usize = 256 << 10;
const MAX_REPORT_BYTES: u64 = 64 << 10;
/// The waits before each try at a container that the status does not yet show as running. They are few, because a
/// container that takes longer is waiting for a pull or a busy node, and each try costs the API server a connection.
const EARLY_TRY_DELAYS: [Duration; 8] = {
    let (short, long) = (Duration::from_millis(60), Duration::from_millis(120));
    [long, short, short, short, short, long, long, long]
};

/// Returns the pod once its agent runs, with the report of the sandbox's container if that container gives one.
pub(crate) async fn install_and_await_agent(
    cluster: &Cluster,
    handle: &PodHandle,
    created_pod: PodView,
) -> Result<(PodView, Option<ContainerReport>)> {
    // This check must precede the upload: with the host's network, the install container would take the node offline.
    if let Some(grant) = created_pod.isolation_breach() {
        let message = format!("the pod was given {grant}, which no sandbox may have");
        return Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix("exempt sandkit's pods from the webhook that does so, or take it out of `pod_template`"));
    }
    let mut startup = StartupWatch {
        cluster,
        schedule_timeout: cluster.config.schedule_timeout.min(cluster.config.start_timeout),
        watch: PodWatch::new(&handle.api, &handle.name, Some(created_pod)),
        started: Instant::now(),
        has_logged_node: false,
    };
    let program = cluster.agent.bytes().await?;
    let (_, attached) = startup
        .wait_until_running_or_answers(INSTALL_CONTAINER, || attach(handle))
        .await?;
    install_agent(handle, attached, &program).await?;

    let (pod, report) = startup
        .wait_until_running_or_answers(SANDBOX_CONTAINER, || ask_for_report(handle))
        .await?;
    if report.is_some() {
        return Ok((pod, report));
    }
    // If a failure here lasts, connecting to the agent meets it too, and explains it.
    let report = ask_for_report(handle).await.inspect_err(|error| {
        tracing::debug!(pod = %handle.name, cause = ?error.message(), "the container gave no report");
    });
    Ok((pod, report.ok()))
}

/// Watches a starting pod, within the timeouts of the settings.
struct StartupWatch<'a> {
    cluster: &'a Cluster,
    /// Grows to the start's timeout once an autoscaler is known to be adding a node.
    schedule_timeout: Duration,
    watch: PodWatch,
    /// The timeouts count from here, for all containers together.
    started: Instant,
    has_logged_node: bool,
}

impl StartupWatch<'_> {
    /// Waits until `container` runs. Returns the result of `probe` too, if that worked before the status changed.
    async fn wait_until_running_or_answers<T, F: Future<Output = Result<T>>>(
        &mut self,
        container: &str,
        probe: impl Fn() -> F,
    ) -> Result<(PodView, Option<T>)> {
        let Cluster { api, config, agent, .. } = self.cluster;
        let phase_started = Instant::now();
        let mut delays = EARLY_TRY_DELAYS.into_iter();
        let mut next_try = None;
        loop {
            let pod = self.watch.pod.as_ref().ok_or_else(|| PodEnd::Deleted.to_error())?;
            let name = pod.metadata.name.clone();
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
                return Ok((pod.clone(), None));
            }
            if next_try.is_none() && pod.is_next_to_start(container) {
                next_try = delays.next().map(|delay| Instant::now() + delay);
            }
            let (time_limit, timeout_error) = match pod.condition("PodScheduled", "False") {
                // An unschedulable pod is not a failure yet, because an autoscaler may add a node.
                Some(condition) => (
                    self.schedule_timeout,
                    no_node_error(&condition.message, agent.architecture),
                ),
                None => (config.start_timeout, start_timeout_error(pod, container, config)),
            };
            let deadline = self.started + time_limit;
            let wake_at = next_try.map_or(deadline, |next_try| next_try.min(deadline));
            if let Ok(changed) = timeout_at(wake_at, self.watch.wait_for_change()).await {
                changed?;
                continue;
            }
            if wake_at == deadline {
                let may_wait_longer = config.waits_for_autoscaler && time_limit < config.start_timeout;
                if !may_wait_longer || !autoscaler::is_adding_a_node(api, &name).await {
                    return Err(timeout_error);
                }
                tracing::debug!(pod = %name, "waiting for the node that an autoscaler is adding");
                self.schedule_timeout = config.start_timeout;
                continue;
            }
            next_try = None;
            if let Ok(Ok(reached)) = timeout_at(deadline, probe()).await
                && let Some(pod) = &self.watch.pod
            {
                tracing::debug!(pod = %name, container, elapsed = ?phase_started.elapsed(), "the container answers");
                return Ok((pod.clone(), Some(reached)));
            }
        }
    }
}

/// sandkit itself selects nodes by the agent's `architecture`, which a user would not think of.
fn no_node_error(scheduler_message: &str, architecture: &str) -> Error {
    let error = unschedulable_error(scheduler_message);
    if !phrases::reports_selector_mismatch(scheduler_message) {
        return error;
    }
    let usual_fix = error.fix().unwrap_or_default();
    let fix = format!(
        "the agent needs an {architecture} node, so for other nodes set `agent` to a build for them; or {usual_fix}"
    );
    error.with_fix(fix)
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
async fn install_agent(handle: &PodHandle, attached: Option<Attached>, program: &[u8]) -> Result<()> {
    let started = Instant::now();
    let Ok(result) = timeout(OWNER_CONNECT_TIMEOUT, upload(handle, attached, program)).await else {
        return Err(Error::new(
            ErrorKind::Unreachable,
            "sending the agent to the pod stalled",
        ));
    };
    if let Err(error) = result {
        // If the pod has failed, its status explains more than the broken stream does.
        let pod = handle.api.get(&handle.name).await.ok().flatten();
        return Err(pod.as_ref().and_then(start_error).unwrap_or(error));
    }
    tracing::debug!(pod = %handle.name, bytes = program.len(), elapsed = ?started.elapsed(), "uploaded the agent");
    Ok(())
}

/// The streams of an install container that is waiting for the program.
struct Attached {
    stdout: Box<dyn AsyncRead + Send + Unpin>,
    stdin: Box<dyn AsyncWrite + Send + Unpin>,
}

/// The API server accepts an attach before it has asked the node, so only the container's echo shows that it worked.
async fn attach(handle: &PodHandle) -> Result<Attached> {
    let (mut stdout, mut stdin) = streams::exec_or_attach(&handle.api, &handle.name, INSTALL_CONTAINER, &[]).await?;
    let echo = async {
        stdin.write_all(b"\n").await?;
        stdin.flush().await?;
        stdout.read_u8().await
    };
    timeout(REQUEST_TIMEOUT, echo)
        .await
        .unwrap_or_else(|elapsed| Err(elapsed.into()))
        .map_err(|cause| upload_error(cause).with_retry_safe(true))?;
    Ok(Attached {
        stdout: Box::new(stdout),
        stdin: Box::new(stdin),
    })
}

async fn attach_with_retries(handle: &PodHandle) -> Result<Attached> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        match attach(handle).await {
            // The API server cannot reach a node at once when that node has just joined.
            Err(error) if error.is_retry_safe() && attempts < MAX_ATTACH_ATTEMPTS => {
                let delay = Backoff::REMOTE_CALL.delay_after(attempts);
                tracing::debug!(pod = %handle.name, cause = ?error.message(), ?delay, "retrying the upload's attach");
                sleep(delay).await;
                handle.get_live().await?;
            }
            result => return result,
        }
    }
}

/// Writes the program to the install container's stdin, and waits for that container to end.
async fn upload(handle: &PodHandle, attached: Option<Attached>, program: &[u8]) -> Result<()> {
    let Attached { mut stdout, mut stdin } = match attached {
        Some(attached) => attached,
        None => attach_with_retries(handle).await?,
    };
    for chunk in program.chunks(UPLOAD_CHUNK_BYTES) {
        stdin.write_all(chunk).await.map_err(upload_error)?;
    }
    stdin.flush().await.map_err(upload_error)?;
    // The stream closes when the container has ended, and the pod's status then tells how.
    tokio::io::copy(&mut stdout, &mut tokio::io::sink()).await.ok();
    Ok(())
}

#[allow(clippy::needless_pass_by_value, reason = "it is for `map_err`")]
fn upload_error(cause: std::io::Error) -> Error {
    let message = format!("cannot send the agent to the pod: {}", sanitize(&cause.to_string()));
    Error::new(ErrorKind::Unreachable, message)
}

/// Runs the static program in the sandbox's container, where it starts with that container's user and folder.
async fn ask_for_report(handle: &PodHandle) -> Result<ContainerReport> {
    let argv = [PROGRAM_PATH, Role::DescribeContainer.argument()];
    let (stdout, _stdin) = streams::exec_or_attach(&handle.api, &handle.name, SANDBOX_CONTAINER, &argv).await?;
    let mut stdout = stdout.take(MAX_REPORT_BYTES);
    let cause = match timeout(REQUEST_TIMEOUT, read_line(&mut stdout, &mut Vec::new())).await {
        Ok(Ok(Some(report))) => return Ok(report),
        Ok(Err(cause)) => sanitize(&cause.to_string()),
        Ok(Ok(None)) | Err(_) => "no answer".into(),
    };
    Err(Error::new(ErrorKind::Unreachable, cause))
}
