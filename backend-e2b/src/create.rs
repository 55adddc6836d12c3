//! Creates a sandbox on E2B exactly once, even if a response is lost.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use futures_util::TryStreamExt;
use reqwest::{Method, StatusCode};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_e2b_protocol::control::{MIN_RETENTION_SECONDS, NewSandbox, SandboxAccess};
use sandkit_e2b_protocol::header;
use sandkit_remote::http::{ErrorResponse, RetryPolicy, path_segment, summary_for_log};
use sandkit_remote::lease::seconds_until;
use sandkit_remote::vendor::{LABEL_KEY, NewVm, Size, Vm, VmSource};
use sandkit_support::{Backoff, LogFailure};

use crate::api::{Api, is_missing_route, vendor_error};
use crate::metadata::{NONCE_KEY, metadata_value, to_vm};
use crate::{PROFILE, network, template_size};

pub(crate) async fn create_vm(api: &Arc<Api>, new_vm: NewVm) -> Result<Vm> {
    let nonce = new_vm.idempotency_key();
    let body = request_body(api, new_vm, &nonce).await?;
    let template = body.template_id.clone();
    let id = match post_to_any_route(api, body, &nonce).await {
        Ok(access) => access.sandbox_id,
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let message = format!("there is no template `{template}`: {}", error.message());
            return Err(Error::new(ErrorKind::ImageNotFound, message));
        }
        Err(error) if may_have_created(&error) => find_by_nonce(api, &nonce, error).await?,
        Err(error) => return Err(error),
    };
    let path = format!("/sandboxes/{}", path_segment(&id)?);
    let vm = match api.get_sandbox(&id).await {
        Ok(Some(detail)) => to_vm(&api.server, detail),
        Ok(None) => Err(Error::new(ErrorKind::Gone, "the sandbox ended before it was ready")),
        Err(error) => Err(error),
    };
    if vm.is_err() {
        api.delete(&path).await.log_failure("delete the unreadable sandbox");
    }
    vm
}

async fn request_body(api: &Api, new_vm: NewVm, nonce: &str) -> Result<NewSandbox> {
    let (template_id, size) = match new_vm.source {
        // A snapshot has the size of its source.
        VmSource::Snapshot(id) => (id, Size::default()),
        VmSource::DefaultImage => (PROFILE.default_image.into(), new_vm.size),
        VmSource::Image(template) => {
            let size = template_size::fit(api, &template, new_vm.size).await?;
            (template, size)
        }
    };
    let mut network = network::encode(&new_vm.firewall);
    network.allow_public_traffic = Some(api.server.has_public_ports);
    // At creation, `allow_internet_access` is a field of the sandbox itself, and is enough to close the network.
    let allow_internet_access = network.allow_internet_access.take();
    if allow_internet_access == Some(false) {
        network.deny_out = None;
    }
    // E2B cannot change metadata, so the whole descriptor takes the place of sandkit's label.
    let mut metadata = new_vm.labels;
    metadata.insert(LABEL_KEY.into(), new_vm.descriptor.to_json()?);
    metadata.insert(NONCE_KEY.into(), nonce.into());
    Ok(NewSandbox {
        template_id,
        timeout: Some(seconds_until(SystemTime::now() + new_vm.time_to_live)),
        metadata: Some(metadata),
        env_vars: Some(BTreeMap::new()),
        allow_internet_access,
        network: Some(network),
        cpu_count: size.whole_cpus(),
        memory_mb: size.memory_mib().map(|mib| u32::try_from(mib).unwrap_or(u32::MAX)),
        auto_pause: Some(false),
        // A sandbox that has had a snapshot is listed as paused once it expires, by default for ever.
        paused_retention_seconds: Some(MIN_RETENTION_SECONDS),
        ..NewSandbox::default()
    })
}

async fn post_to_any_route(api: &Api, mut body: NewSandbox, nonce: &str) -> Result<SandboxAccess> {
    if !api.is_older_server.load(Ordering::Relaxed) {
        match post(api, "/v2/sandboxes", &body, nonce).await {
            Err(error) if is_missing_route(&error) => api.is_older_server.store(true, Ordering::Relaxed),
            created => return created,
        }
    }
    // On the older route, envd needs no token unless one is asked for.
    body.secure = Some(true);
    body.paused_retention_seconds = None;
    post(api, "/sandboxes", &body, nonce).await
}

async fn post(api: &Api, path: &str, body: &NewSandbox, nonce: &str) -> Result<SandboxAccess> {
    let request = api
        .request(Method::POST, path)
        .header(header::IDEMPOTENCY_KEY, nonce)
        .json(body);
    let http = api.http.without_rate_limit_retries();
    let response = http
        .send_checked(request, api.long_timeout(), RetryPolicy::NonIdempotent, vendor_error)
        .await?;
    http.read_json(response, api.timeout).await
}

fn may_have_created(error: &Error) -> bool {
    match error.kind() {
        ErrorKind::OutcomeUnknown | ErrorKind::Protocol | ErrorKind::Other => true,
        ErrorKind::Unreachable => !error.is_retry_safe() || is_busy(error),
        _ => false,
    }
}

fn is_busy(error: &Error) -> bool {
    ErrorResponse::has_status(error, StatusCode::SERVICE_UNAVAILABLE)
}

/// Returns the id of the sandbox that a request created although it failed with `error`, or else that error.
async fn find_by_nonce(api: &Arc<Api>, nonce: &str, error: Error) -> Result<String> {
    let cause = summary_for_log(&error);
    tracing::debug!(cause, "checking whether a failed request created the sandbox");
    tokio::time::sleep(Backoff::REMOTE_CALL.delay_after(1)).await;
    match api.list_sandboxes([(NONCE_KEY, nonce)].into_iter()).try_next().await {
        Ok(Some(listed)) if metadata_value(&listed, NONCE_KEY) == Some(nonce) => Ok(listed.access.sandbox_id),
        Ok(None) if error.kind() == ErrorKind::Unreachable => Err(error.with_retry_safe(true)),
        // The caller would send the request again after a 503, and the first one may have taken effect.
        _ if is_busy(&error) => Err(Error::new(ErrorKind::OutcomeUnknown, error.message())),
        _ => Err(error),
    }
}
