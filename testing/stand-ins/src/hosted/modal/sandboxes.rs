//! Sandboxes on the control plane.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use sandkit::{Command, Outcome as ExitOutcome};
use sandkit_modal_protocol::images::GenericStatus;
use sandkit_modal_protocol::network::*;
use sandkit_modal_protocol::sandboxes::*;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::grpc::{Code, Outcome, Status, require};
use super::images::MockImage;
use super::{ModalMock, page_after};
use crate::hosted::fleet::{Fleet, MockVm};

const DEFAULT_TIMEOUT_SECS: u32 = 300;
const MAX_TIMEOUT_SECS: u32 = 24 * 3600;
const MAX_ARGUMENT_BYTES: usize = 65_536;
const LISTED_AFTER_END: Duration = Duration::from_secs(2);

pub(super) struct MockSandbox {
    pub(super) vm: Arc<MockVm>,
    app_id: String,
    pub(super) image: MockImage,
    state: Mutex<SandboxState>,
}

#[derive(Default)]
pub(super) struct SandboxState {
    pub(super) definition: Sandbox,
    pub(super) tags: Vec<SandboxTag>,
    status: SandboxStatus,
    ended_at: Option<Instant>,
    /// The first request for each of these finds the sandbox still starting.
    was_asked_for_status: bool,
    was_asked_for_task: bool,
    was_given_a_policy: bool,
    /// The outcome of each command's start and of each snapshot, by the id that the client chose.
    pub(super) once_by_id: HashMap<String, Arc<OnceCell<String>>>,
    /// The commands whose stdin a client has closed.
    pub(super) closed_stdins: Vec<String>,
}

impl MockSandbox {
    pub(super) fn state(&self) -> MutexGuard<'_, SandboxState> {
        self.state.lock().unwrap()
    }

    pub(super) fn require_running(&self) -> Outcome<()> {
        let is_running = self.state().ended_at.is_none();
        require(is_running, Code::FailedPrecondition, "the sandbox has already finished")
    }

    /// Ends the sandbox, unless it has ended or is ending.
    pub(super) async fn end(&self, fleet: &Fleet, reason: &str, exit_code: Option<i32>) {
        {
            let mut state = self.state();
            if state.ended_at.is_some() {
                return;
            }
            state.ended_at = Some(Instant::now());
            state.status.set_state(State::Terminating);
            state.status.termination_reason_str = reason.into();
            state.status.exit_code = exit_code;
        }
        fleet.delete(&self.vm).await;
        self.state().status.set_state(State::Terminated);
    }
}

pub(super) fn find(mock: &ModalMock, id: &str) -> Outcome<Arc<MockSandbox>> {
    require(id.starts_with("sb-"), Code::InvalidArgument, "a malformed sandbox id")?;
    let sandbox = mock.sandboxes.lock().unwrap().get(id).cloned();
    sandbox.ok_or_else(|| Status::new(Code::NotFound, "no such sandbox"))
}

pub(super) fn check_arguments(arguments: &[String]) -> Outcome<()> {
    let size: usize = arguments.iter().map(String::len).sum();
    let is_allowed = (1..=MAX_ARGUMENT_BYTES).contains(&size);
    require(is_allowed, Code::InvalidArgument, "no arguments, or too many")
}

fn check_policy(policy: &OutboundPolicy) -> Outcome<()> {
    let ends_with_any = policy.routes.last().is_some_and(|route| route.any.is_some());
    require(ends_with_any, Code::InvalidArgument, "the last route must be any")?;
    for route in &policy.routes[..policy.routes.len() - 1] {
        let is_valid = match (&route.ip, &route.tls, &route.any) {
            (Some(ip), None, None) => !ip.cidrs.is_empty(),
            (None, Some(tls), None) => !tls.domains.is_empty(),
            _ => false,
        };
        require(is_valid, Code::InvalidArgument, "a malformed route")?;
    }
    Ok(())
}

fn is_blocked(definition: &Sandbox) -> bool {
    let access = definition.network_access.clone().unwrap_or_default();
    access.network_access_type() == NetworkAccessType::Blocked
}

fn check_definition(definition: &Sandbox) -> Outcome<()> {
    check_arguments(&definition.entrypoint_args)?;
    let is_short_enough = definition.timeout_secs <= MAX_TIMEOUT_SECS;
    require(is_short_enough, Code::InvalidArgument, "the timeout is over 24 hours")?;
    let resources = definition.resources.clone().unwrap_or_default();
    for (reserved, cap) in [
        (resources.memory_mb, resources.memory_mb_max),
        (resources.milli_cpu, resources.milli_cpu_max),
    ] {
        let is_valid = cap == 0 || (1..=cap).contains(&reserved);
        require(is_valid, Code::InvalidArgument, "a cap needs a request below it")?;
    }
    match &definition.outbound_policy {
        Some(policy) => {
            require(!is_blocked(definition), Code::InvalidArgument, "a blocked network")?;
            check_policy(policy)
        }
        None => Ok(()),
    }
}

/// The caps, as the fleet takes them.
fn size_of(definition: &Sandbox) -> Value {
    let resources = definition.resources.clone().unwrap_or_default();
    json!({
        "memory_mib": (resources.memory_mb_max > 0).then_some(resources.memory_mb_max),
        "cpus": (resources.milli_cpu_max > 0).then(|| f64::from(resources.milli_cpu_max) / 1000.0),
    })
}

fn check_creation_rate(mock: &ModalMock) -> Outcome<()> {
    let interval = *mock.creation_interval.lock().unwrap();
    let mut last_creation = mock.last_creation.lock().unwrap();
    if let Some(remaining) = last_creation.and_then(|time| interval.checked_sub(time.elapsed())) {
        return Err(Status::throttled(remaining.as_secs_f32()));
    }
    *last_creation = Some(Instant::now());
    Ok(())
}

pub(super) async fn create(mock: &Arc<ModalMock>, request: SandboxCreateV2Request) -> Outcome<SandboxCreateV2Response> {
    let definition = request.definition.unwrap_or_default();
    check_definition(&definition)?;
    let has_app = mock.apps.lock().unwrap().values().any(|id| *id == request.app_id);
    require(has_app, Code::NotFound, "no such app")?;
    let _guard = mock.image_deletion.read().await;
    let image = mock.images.lock().unwrap().by_id.get(&definition.image_id).cloned();
    let is_usable = |image: &MockImage| image.result().unwrap_or_default().status() == GenericStatus::Success;
    let no_such_image = || Status::new(Code::NotFound, "no such image");
    let image = image.filter(is_usable).ok_or_else(no_such_image)?;
    let has_the_name = |other: &Arc<MockSandbox>| {
        let other = other.state();
        definition.name.is_some() && other.definition.name == definition.name && other.ended_at.is_none()
    };
    let is_name_taken = mock.sandboxes.lock().unwrap().values().any(has_the_name);
    require(!is_name_taken, Code::AlreadyExists, "the name is taken")?;
    check_creation_rate(mock)?;

    let sandbox_id = mock.fleet.new_id("sb-01ABCDEFGHJKMNPQR");
    let snapshot = image.dockerfile.is_empty().then_some(&*definition.image_id);
    let timeout = match definition.timeout_secs {
        0 => DEFAULT_TIMEOUT_SECS,
        seconds => seconds,
    };
    let timeout = Duration::from_secs(timeout.into());
    let vm = mock
        .fleet
        .create(sandbox_id.clone(), snapshot, timeout, size_of(&definition));
    let argv = [image.entrypoint.clone(), definition.entrypoint_args.clone()].concat();
    let sandbox = Arc::new(MockSandbox {
        vm: vm.await.ok_or_else(no_such_image)?,
        app_id: request.app_id,
        image,
        state: Mutex::new(SandboxState {
            definition,
            tags: request.tags,
            ..SandboxState::default()
        }),
    });
    sandbox.state().status.set_state(State::Ready);
    run_main_process(mock, &sandbox, &argv).await;
    mock.sandboxes.lock().unwrap().insert(sandbox_id.clone(), sandbox);
    Ok(SandboxCreateV2Response { sandbox_id })
}

/// Starts the main process, and a task that ends the sandbox when that process ends.
async fn run_main_process(mock: &ModalMock, sandbox: &Arc<MockSandbox>, argv: &[String]) {
    let command = Command::new(&argv[0]).args(&argv[1..]);
    let program = mock.fleet.start(&sandbox.vm, &Value::Null, command).await.unwrap();
    let fleet = Arc::clone(&mock.fleet);
    let sandbox = Arc::clone(sandbox);
    tokio::spawn(async move {
        program.wait().await;
        let (reason, exit_code) = match program.end().flatten() {
            Some(ExitOutcome::Exited(0)) => ("exited", Some(0)),
            Some(ExitOutcome::Exited(code)) => ("failed", Some(code)),
            Some(_) => ("failed", None),
            None => ("timeout", None),
        };
        sandbox.end(&fleet, reason, exit_code).await;
    });
}

pub(super) async fn get_status(
    mock: &ModalMock,
    request: SandboxGetStatusRequest,
) -> Outcome<SandboxGetStatusResponse> {
    let sandbox = find(mock, &request.sandbox_id)?;
    let mut state = sandbox.state();
    let mut status = state.status.clone();
    if !std::mem::replace(&mut state.was_asked_for_status, true) {
        status = SandboxStatus::default();
        status.set_state(State::Scheduled);
    }
    Ok(SandboxGetStatusResponse { status: Some(status) })
}

pub(super) async fn get_task_id(
    mock: &ModalMock,
    request: SandboxGetTaskIdRequest,
) -> Outcome<SandboxGetTaskIdResponse> {
    let sandbox = find(mock, &request.sandbox_id)?;
    let is_scheduled = std::mem::replace(&mut sandbox.state().was_asked_for_task, true);
    Ok(SandboxGetTaskIdResponse {
        task_id: is_scheduled.then(|| request.sandbox_id.replace("sb-", "ta-")),
    })
}

pub(super) async fn get_router_access(
    mock: &ModalMock,
    request: SandboxGetCommandRouterAccessRequest,
) -> Outcome<SandboxGetCommandRouterAccessResponse> {
    find(mock, &request.sandbox_id)?.require_running()?;
    Ok(SandboxGetCommandRouterAccessResponse {
        jwt: mock.token_for("router"),
        url: mock.url.clone(),
    })
}

pub(super) async fn get_tags(mock: &ModalMock, request: SandboxTagsGetRequest) -> Outcome<SandboxTagsGetResponse> {
    let tags = find(mock, &request.sandbox_id)?.state().tags.clone();
    Ok(SandboxTagsGetResponse { tags })
}

pub(super) async fn set_tags(mock: &ModalMock, request: SandboxTagsSetRequest) -> Outcome<()> {
    let sandbox = find(mock, &request.sandbox_id)?;
    sandbox.require_running()?;
    sandbox.state().tags = request.tags;
    Ok(())
}

pub(super) async fn set_policy(
    mock: &ModalMock,
    request: SandboxSetOutboundPolicyRequest,
) -> Outcome<SandboxSetOutboundPolicyResponse> {
    let sandbox = find(mock, &request.sandbox_id)?;
    sandbox.require_running()?;
    let policy = request.outbound_policy.unwrap_or_default();
    check_policy(&policy)?;
    let mut state = sandbox.state();
    require(
        !is_blocked(&state.definition),
        Code::FailedPrecondition,
        "it is blocked",
    )?;
    let has_started = std::mem::replace(&mut state.was_given_a_policy, true);
    require(has_started, Code::Unavailable, "the sandbox is starting")?;
    state.definition.outbound_policy = Some(policy);
    Ok(SandboxSetOutboundPolicyResponse {})
}

pub(super) async fn list(mock: &ModalMock, request: SandboxListPageRequest) -> Outcome<SandboxListPageResponse> {
    let mut listed = Vec::new();
    for (id, sandbox) in mock.sandboxes.lock().unwrap().iter() {
        let state = sandbox.state();
        if sandbox.app_id != request.app_id || state.ended_at.is_some_and(|time| time.elapsed() > LISTED_AFTER_END) {
            continue;
        }
        let info = SandboxInfo {
            id: id.clone(),
            tags: state.tags.clone(),
            name: state.definition.name.clone().unwrap_or_default(),
            // Modal's client never reads this field, so the service may not fill it.
            image_id: String::new(),
            status: Some(state.status.clone()),
        };
        listed.push((id.clone(), SandboxEntry { sandbox: Some(info) }));
    }
    let (sandboxes, next_page_token) = page_after(&request.page_token, listed);
    Ok(SandboxListPageResponse {
        sandboxes,
        next_page_token,
    })
}

/// Answers before the sandbox has ended.
pub(super) async fn terminate(mock: &ModalMock, request: SandboxTerminateRequest) -> Outcome<SandboxTerminateResponse> {
    let sandbox = find(mock, &request.sandbox_id)?;
    let fleet = Arc::clone(&mock.fleet);
    tokio::spawn(async move { sandbox.end(&fleet, "user_terminated", None).await });
    Ok(SandboxTerminateResponse {})
}
