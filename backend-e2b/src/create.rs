//! Creates a sandbox on E2B exactly once, even if a response is lost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::TryStreamExt;
use sandkit_core::internal::run_to_completion;
use sandkit_core::{Error, ErrorKind, Network, Result};
use sandkit_e2b_protocol::control::{NewSandbox, SandboxAccess};
use sandkit_remote::descriptor::SandboxDescriptor;
use sandkit_remote::http::summary_for_log;
use sandkit_remote::lease::seconds_until;
use sandkit_remote::random_name;
use sandkit_support::{Backoff, CleanupGuard};

use crate::api::{Api, CreateFailure};
use crate::handle::SandboxHandle;
use crate::metadata::{DESCRIPTOR_KEY, NONCE_KEY, metadata_value, sandbox_id};
use crate::network;

const MAX_ATTEMPTS: u32 = 4;
/// The time that a new sandbox gets to become usable. If this process dies first, E2B ends the sandbox after this time.
pub(crate) const TIME_TO_PREPARE: Duration = Duration::from_secs(60);

pub(crate) struct CreatedSandbox {
    pub(crate) handle: Arc<SandboxHandle>,
    pub(crate) delete_on_drop: CleanupGuard,
}

/// Creates a sandbox from `template`. If the caller stops waiting, the sandbox is deleted once it exists.
pub(crate) async fn create_sandbox(
    api: &Arc<Api>,
    template: String,
    descriptor: SandboxDescriptor,
    labels: BTreeMap<String, String>,
) -> Result<CreatedSandbox> {
    let nonce = random_name()?;
    let mut network = network::encode(&descriptor.network)?;
    network.allow_public_traffic = Some(api.config.has_public_ports);
    // At creation, `allow_internet_access` is a field of the sandbox itself, and is enough to close the network.
    let allow_internet_access = network.allow_internet_access.take();
    if descriptor.network == Network::None {
        network.deny_out = None;
    }
    let mut metadata = labels;
    metadata.insert(DESCRIPTOR_KEY.into(), descriptor.to_json()?);
    metadata.insert(NONCE_KEY.into(), nonce.clone());
    let body = NewSandbox {
        template_id: template,
        timeout: Some(seconds_until(SystemTime::now() + TIME_TO_PREPARE)),
        metadata: Some(metadata),
        env_vars: Some(BTreeMap::new()),
        allow_internet_access,
        network: Some(network),
        ..NewSandbox::default()
    };
    let api = Arc::clone(api);
    run_to_completion(async move {
        let started = Instant::now();
        let access = create_exactly_once(&api, &body, &nonce).await?;
        let handle = SandboxHandle::new(Arc::clone(&api), access, descriptor)?;
        let id = handle.id.clone();
        tracing::debug!(sandbox = %id, elapsed = ?started.elapsed(), "created the sandbox");
        let delete_on_drop = CleanupGuard::new("delete the sandbox", async move { api.delete_sandbox(&id).await });
        Ok(CreatedSandbox { handle, delete_on_drop })
    })
    .await
}

/// After an unclear failure, looks for the sandbox by its `nonce`. Retries only if E2B said that it was busy.
async fn create_exactly_once(api: &Arc<Api>, body: &NewSandbox, nonce: &str) -> Result<SandboxAccess> {
    for attempts in 1..=MAX_ATTEMPTS {
        let failure = match api.create_sandbox(body, nonce).await {
            Ok(access) => return Ok(access),
            Err(failure) => failure,
        };
        if failure.error.kind() == ErrorKind::NotFound {
            let message = format!(
                "there is no template `{}`: {}",
                body.template_id,
                failure.error.message()
            );
            return Err(Error::new(ErrorKind::ImageNotFound, message));
        }
        if !may_have_created(&failure) {
            return Err(failure.error);
        }
        let CreateFailure { error, busy_delay } = failure;
        let retry_delay = busy_delay.filter(|delay| attempts < MAX_ATTEMPTS && *delay <= api.config.timeout);
        let delay = Backoff::REMOTE_CALL
            .delay_after(attempts)
            .max(retry_delay.unwrap_or_default());
        let cause = summary_for_log(&error);
        tracing::debug!(
            cause,
            attempts,
            ?delay,
            "checking whether a failed request created the sandbox"
        );
        tokio::time::sleep(delay).await;

        match api.list_sandboxes([(NONCE_KEY, nonce)].into_iter()).try_next().await {
            Ok(Some(listed)) if metadata_value(&listed, NONCE_KEY) == Some(nonce) => {
                // A list leaves the access token out.
                let id = sandbox_id(&listed.access.sandbox_id)?;
                return Ok(api.get_sandbox(&id).await?.access);
            }
            Ok(None) if retry_delay.is_some() => {}
            Ok(None) if error.kind() == ErrorKind::Unreachable => return Err(error.with_retry_safe(true)),
            _ => return Err(error),
        }
    }
    Err(Error::new(ErrorKind::Unreachable, "the service is busy"))
}

fn may_have_created(failure: &CreateFailure) -> bool {
    match failure.error.kind() {
        ErrorKind::OutcomeUnknown | ErrorKind::Protocol | ErrorKind::Other => true,
        ErrorKind::Unreachable => failure.busy_delay.is_some() || !failure.error.is_retry_safe(),
        _ => false,
    }
}
