//! Turns a request for a sandbox into an order, or refuses it by name.

use axum::extract::State;
use axum::http::{HeaderMap, HeaderValue, StatusCode, Uri};
use axum::{Extension, Json};
use sandkit_core::{ByteSize, Capability, Limits, Network};
use sandkit_e2b_protocol::control::{Access, EVERYWHERE, MIN_RETENTION, NetworkConfig, NewSandbox};
use sandkit_e2b_protocol::header;

use super::sandboxes::access;
use super::{Caller, Options, Shared};
use crate::Gateway;
use crate::failure::{Answer, Failure, refuse_others};
use crate::fleet::{Lifecycle, OnTimeout, Order};

pub(super) const USUAL_TIMEOUT: u64 = 300;
const MAX_TIMEOUT: u32 = 30 * 24 * 3600;

pub(super) async fn create(
    State(fleet): Shared,
    Extension(owner): Caller,
    uri: Uri,
    headers: HeaderMap,
    Options(mut wanted): Options<NewSandbox>,
) -> Answer<(StatusCode, Json<Access>)> {
    // The SDK starts its MCP server itself, with a command.
    wanted.others.remove("mcp");
    refuse_others(&wanted.others)?;
    let mut config = wanted.network.take().unwrap_or_default();
    // On the older route the SDK sends `true` unasked.
    let is_stated = |allowed: &bool| !allowed || uri.path().starts_with("/v2/");
    config.allow_internet_access = wanted.allow_internet_access.filter(is_stated);
    if config
        .mask_request_host
        .as_ref()
        .is_some_and(|host| HeaderValue::try_from(host).is_err())
    {
        return Err(Failure::invalid("`maskRequestHost` is not a host name"));
    }
    let order = Order {
        owner: owner.clone(),
        limits: limits(&fleet.settings.limits, &wanted)?,
        lifecycle: lifecycle(&fleet.settings, &wanted)?,
        network: network(&fleet.settings, &config)?,
        template: wanted.template_id,
        env: wanted.env_vars.unwrap_or_default(),
        metadata: wanted.metadata.unwrap_or_default(),
        has_private_ports: config.allow_public_traffic == Some(false),
        masked_host: config.mask_request_host,
    };
    let hosted = match headers.get(header::IDEMPOTENCY_KEY) {
        Some(key) => {
            fleet
                .once(
                    (owner, String::from_utf8_lossy(key.as_bytes()).into()),
                    fleet.create(order),
                )
                .await?
        }
        None => fleet.create(order).await?,
    };
    Ok((StatusCode::CREATED, Json(hosted.read(|record| access(&fleet, record)))))
}

pub(super) fn timeout(seconds: u64) -> Answer<u32> {
    let allowed = u32::try_from(seconds).ok().filter(|seconds| *seconds <= MAX_TIMEOUT);
    allowed.ok_or_else(|| Failure::invalid("a timeout is at most 30 days"))
}

pub(super) fn retention(seconds: Option<u64>) -> Answer<Option<u32>> {
    let check = |seconds| u32::try_from(seconds).ok().filter(|_| seconds >= MIN_RETENTION);
    let refusal = || Failure::invalid("`pausedRetentionSeconds` is from 1 hour to 136 years");
    seconds.map(|seconds| check(seconds).ok_or_else(refusal)).transpose()
}

fn limits(most: &Limits, wanted: &NewSandbox) -> Answer<Limits> {
    let mut limits = most.clone();
    limits.memory = wanted.memory_mb.map(|size| ByteSize::mib(size.into())).or(most.memory);
    limits.cpus = wanted.cpu_count.map(f64::from).or(most.cpus);
    match (most.memory, most.cpus) {
        (Some(size), _) if limits.memory > most.memory => Err(Failure::invalid(format!(
            "`memoryMB` is over this server's limit of {size}"
        ))),
        (_, Some(cores)) if limits.cpus > most.cpus => Err(Failure::invalid(format!(
            "`cpuCount` is over this server's limit of {cores}"
        ))),
        _ => Ok(limits),
    }
}

fn lifecycle(settings: &Gateway, wanted: &NewSandbox) -> Answer<Lifecycle> {
    let (on_timeout, needs) = match (wanted.auto_pause, wanted.auto_pause_memory) {
        (Some(true), Some(false)) => (OnTimeout::PauseWithoutMemory, Some(Capability::FilesSnapshot)),
        (Some(true), _) => (OnTimeout::Pause, Some(Capability::Pause)),
        _ => (OnTimeout::Kill, None),
    };
    needs.map_or(Ok(()), |capability| require(settings, capability, "`autoPause`"))?;
    let auto_resume = wanted.auto_resume.as_ref().is_some_and(|choice| choice.enabled);
    if auto_resume && on_timeout == OnTimeout::PauseWithoutMemory {
        return Err(Failure::invalid(
            "`autoResume` cannot wake a sandbox that is paused without its memory",
        ));
    }
    let timeout = timeout(wanted.timeout.unwrap_or(USUAL_TIMEOUT))?;
    Ok(Lifecycle {
        on_timeout,
        auto_resume,
        timeout,
        retention: retention(wanted.paused_retention_seconds)?,
    })
}

/// Unless it is asked for in so many words, a server that does not give the internet gives nothing.
pub(super) fn network(settings: &Gateway, config: &NetworkConfig) -> Answer<Network> {
    refuse_others(&config.others)?;
    let (allowed, denied) = (
        config.allow_out.clone().unwrap_or_default(),
        config.deny_out.clone().unwrap_or_default(),
    );
    let is_closed = config.allow_internet_access == Some(false) || denied.iter().any(|block| block == EVERYWHERE);
    if !settings.has_internet {
        if !allowed.is_empty() || (!is_closed && config.allow_internet_access == Some(true)) {
            return Err(Failure::unsupported(
                "this server gives no access to the internet: start it with --internet",
            ));
        }
        return Ok(Network::None);
    }
    let listed = if allowed.is_empty() {
        Network::None
    } else {
        Network::Allow(allowed)
    };
    let policy = sandkit_egress::Policy::new(&listed)?;
    if policy.reaches_inward() {
        return Err(Failure::invalid("`allowOut` cannot name a private address"));
    }
    // That proxy would resolve the name, perhaps to a private address.
    if is_closed && policy.has_exact_name() && sandkit_egress::has_upstream() {
        return Err(Failure::unsupported(
            "this server is behind a proxy, so `allowOut` takes only wildcards and addresses",
        ));
    }
    match (is_closed, denied.is_empty()) {
        (true, _) => Ok(listed),
        (false, true) => Ok(Network::Public),
        (false, false) => Err(Failure::unsupported(format!(
            "this server's `denyOut` can hold only {EVERYWHERE}"
        ))),
    }
}

fn require(settings: &Gateway, capability: Capability, option: &str) -> Answer<()> {
    if settings.supports(capability) {
        return Ok(());
    }
    let backend = settings.backend.name();
    Err(Failure::unsupported(format!(
        "{option} needs the capability `{capability}`, which this server's backend, {backend}, lacks"
    )))
}
