//! Creates a sandbox: validates E2B's options, and refuses by name any that the gateway cannot honour.

use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::{Extension, Json};
use sandkit_core::{ByteSize, Capability, Network};
use sandkit_e2b_protocol::control::{ALL_ADDRESSES, MIN_RETENTION_SECONDS, NetworkConfig, NewSandbox, SandboxAccess};
use sandkit_e2b_protocol::header;

use super::sandboxes::access;
use super::{Caller, ManagerState};
use crate::Gateway;
use crate::extract::JsonBody;
use crate::failure::{ApiResult, Failure, refuse_unknown_options};
use crate::manager::{CreateOptions, Lifecycle, OnTimeout};
use crate::templates::Size;

pub(super) const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
const MAX_TIMEOUT_SECONDS: u32 = 30 * 24 * 3600;

pub(super) async fn create(
    State(manager): ManagerState,
    Extension(tenant): Caller,
    uri: Uri,
    headers: HeaderMap,
    JsonBody(mut request): JsonBody<NewSandbox>,
) -> ApiResult<(StatusCode, Json<SandboxAccess>)> {
    // The SDK starts its MCP server itself, with a command.
    request.unknown_fields.remove("mcp");
    refuse_unknown_options(&request.unknown_fields)?;
    let mut config = request.network.take().unwrap_or_default();
    // On `/sandboxes`, the route without `/v2`, the SDK sends `true` by default, so there `true` is not a request for
    // the internet.
    let is_explicit = |allowed: &bool| !allowed || uri.path().starts_with("/v2/");
    config.allow_internet_access = request.allow_internet_access.filter(is_explicit);
    if config
        .mask_request_host
        .as_ref()
        .is_some_and(|host| HeaderValue::try_from(host).is_err())
    {
        return Err(Failure::invalid("`maskRequestHost` is not a host name"));
    }
    let options = CreateOptions {
        tenant: tenant.clone(),
        size: size(&manager.settings, request.memory_mb, request.cpu_count)?,
        lifecycle: lifecycle(&manager.settings, &request)?,
        network: network(&manager.settings, &config)?,
        template: request.template_id,
        env: request.env_vars.unwrap_or_default(),
        metadata: request.metadata.unwrap_or_default(),
        has_private_ports: config.allow_public_traffic == Some(false),
        masked_host: config.mask_request_host,
    };
    let gateway_sandbox = match headers.get(header::IDEMPOTENCY_KEY) {
        Some(key) => {
            let key = String::from_utf8_lossy(key.as_bytes()).into_owned();
            manager.create_once(tenant, key, manager.create(options)).await?
        }
        None => manager.create(options).await?,
    };
    Ok((
        StatusCode::CREATED,
        Json(gateway_sandbox.with_descriptor(|descriptor| access(&manager, descriptor))),
    ))
}

pub(super) fn timeout(seconds: u64) -> ApiResult<u32> {
    let allowed = u32::try_from(seconds)
        .ok()
        .filter(|seconds| *seconds <= MAX_TIMEOUT_SECONDS);
    allowed.ok_or_else(|| Failure::invalid("a timeout is at most 30 days"))
}

pub(super) fn retention(seconds: Option<u64>) -> ApiResult<Option<u32>> {
    let Some(seconds) = seconds else {
        return Ok(None);
    };
    match u32::try_from(seconds) {
        Ok(retention) if seconds >= MIN_RETENTION_SECONDS => Ok(Some(retention)),
        _ => Err(Failure::invalid("`pausedRetentionSeconds` is from 1 hour to 136 years")),
    }
}

/// The size that a request asks for, which may be less than the operator's limits and not more.
pub(super) fn size(settings: &Gateway, memory_mb: Option<u32>, cpu_count: Option<u32>) -> ApiResult<Size> {
    let size = Size {
        memory: memory_mb.map(|size| ByteSize::mib(size.into())),
        cpus: cpu_count.map(f64::from),
    };
    match (settings.limits.memory, settings.limits.cpus) {
        (Some(max), _) if size.memory > Some(max) => Err(Failure::invalid(format!(
            "`memoryMB` is over this server's limit of {max}"
        ))),
        (_, Some(max)) if size.cpus > Some(max) => Err(Failure::invalid(format!(
            "`cpuCount` is over this server's limit of {max}"
        ))),
        _ => Ok(size),
    }
}

fn lifecycle(settings: &Gateway, request: &NewSandbox) -> ApiResult<Lifecycle> {
    let (on_timeout, needs) = match (request.auto_pause, request.auto_pause_memory) {
        (Some(true), Some(false)) => (OnTimeout::PauseWithoutMemory, Some(Capability::FilesSnapshot)),
        (Some(true), _) => (OnTimeout::Pause, Some(Capability::Pause)),
        _ => (OnTimeout::Kill, None),
    };
    if let Some(capability) = needs {
        require(settings, capability, "`autoPause`")?;
    }
    let auto_resume = request.auto_resume.as_ref().is_some_and(|choice| choice.enabled);
    if auto_resume && on_timeout == OnTimeout::PauseWithoutMemory {
        return Err(Failure::invalid(
            "`autoResume` cannot wake a sandbox that is paused without its memory",
        ));
    }
    let timeout = timeout(request.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS))?;
    Ok(Lifecycle {
        on_timeout,
        auto_resume,
        timeout,
        retention: retention(request.paused_retention_seconds)?,
    })
}

/// The network policy for `config`. A gateway without `--internet` refuses an explicit request for more than the
/// operator's allow-list, and otherwise gives that list.
pub(super) fn network(settings: &Gateway, config: &NetworkConfig) -> ApiResult<Network> {
    refuse_unknown_options(&config.unknown_fields)?;
    let allowed = config.allow_out.clone().unwrap_or_default();
    let denied = config.deny_out.clone().unwrap_or_default();
    let is_closed =
        config.allow_internet_access == Some(false) || denied.iter().any(|cidr_block| cidr_block == ALL_ADDRESSES);
    let partial_denial = || Failure::unsupported(format!("this server's `denyOut` can hold only {ALL_ADDRESSES}"));
    if !settings.has_internet {
        let wants_more = allowed.iter().any(|rule| !settings.allowed_hosts.contains(rule));
        if wants_more || (!is_closed && config.allow_internet_access == Some(true)) {
            return Err(Failure::unsupported(match &settings.allowed_hosts[..] {
                [] => "this server gives no access to the internet: start it with --internet".to_owned(),
                hosts => format!("this server's sandboxes may contact only {}", hosts.join(", ")),
            }));
        }
        return match (is_closed, settings.default_network()) {
            (true, _) if !allowed.is_empty() => Ok(Network::Allow(allowed)),
            (true, _) | (_, Network::None) => Ok(Network::None),
            (false, _) if !denied.is_empty() => Err(partial_denial()),
            (false, granted) => Ok(granted),
        };
    }
    let allow_list = if allowed.is_empty() {
        Network::None
    } else {
        Network::Allow(allowed)
    };
    let policy = sandkit_egress::Policy::new(&allow_list)?;
    if policy.allows_private_addresses() {
        return Err(Failure::invalid("`allowOut` cannot name a private address"));
    }
    // An upstream proxy would resolve the name, perhaps to a private address.
    if is_closed && policy.has_exact_name() && sandkit_egress::has_upstream_proxy() {
        return Err(Failure::unsupported(
            "this server is behind a proxy, so `allowOut` takes only wildcards and addresses",
        ));
    }
    match (is_closed, denied.is_empty()) {
        (true, _) => Ok(allow_list),
        (false, true) => Ok(Network::Public),
        (false, false) => Err(partial_denial()),
    }
}

pub(super) fn require(settings: &Gateway, capability: Capability, option: &str) -> ApiResult<()> {
    if settings.supports(capability) {
        return Ok(());
    }
    let backend = settings.backend.name();
    Err(Failure::unsupported(format!(
        "{option} needs the capability `{capability}`, which this server's backend, {backend}, lacks"
    )))
}
