//! Requests about sandboxes on the control plane: create, status, tags, list and terminate.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, future, stream};
use sandkit_core::internal::none_if_not_found;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_modal_protocol::sandboxes::{
    SandboxCreateV2Request, SandboxGetStatusRequest, SandboxInfo, SandboxListPageRequest, SandboxStatus, SandboxTag,
    SandboxTagsGetRequest, SandboxTagsSetRequest, SandboxTerminateRequest, State,
};
use sandkit_remote::http::poll_until;

use crate::control::Control;
use crate::grpc::{CallOptions, malformed, required};
use crate::tags::Tags;

const BRIEF_THROTTLE: Duration = Duration::from_secs(1);

/// Asks for a sandbox, and returns its id. `name` is the unique name in the request.
pub(crate) async fn create(control: &Arc<Control>, name: &str, request: SandboxCreateV2Request) -> Result<String> {
    let options = CallOptions {
        // A longer wait is left to the framework, which queues the creations and obeys `create_wait`.
        max_throttle_wait: control.profile().max_throttle_wait.unwrap_or(BRIEF_THROTTLE),
        ..CallOptions::repeatable(control.long_timeout())
    };
    let refusal = match control.grpc.call(&**control, &request, options).await {
        Ok(reply) => return required(reply.sandbox_id, "sandbox id"),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => error,
        Err(error) => return Err(error),
    };
    tracing::debug!("an earlier attempt created the sandbox, so it is looked up by its name");
    let mut named = list(control).try_filter(|sandbox| future::ready(sandbox.name == name));
    Ok(named.try_next().await?.ok_or(refusal)?.id)
}

/// Waits until a new sandbox runs its main process.
pub(crate) async fn wait_until_started(control: &Control, id: &str) -> Result<()> {
    let check = || async {
        let Some(status) = get_status(control, id).await? else {
            return Ok(None);
        };
        match state_of(&status) {
            State::Ready => Ok(Some(())),
            State::Terminating | State::Terminated => {
                let message = format!("the sandbox did not start: {}", describe_end(control, &status));
                Err(Error::new(ErrorKind::Other, message).with_fix("check that the image has `perl`"))
            }
            _ => Ok(None),
        }
    };
    poll_until("the sandbox to start", control.long_timeout(), check).await
}

/// `None` if Modal knows no such sandbox.
pub(crate) async fn get_status(control: &Control, id: &str) -> Result<Option<SandboxStatus>> {
    match control.call(SandboxGetStatusRequest { sandbox_id: id.into() }).await {
        Ok(reply) => reply.status.map(Some).ok_or_else(|| malformed("it has no status")),
        // Modal refuses an id that does not have the form of its own.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The status's state, or else the first of its fallbacks that this crate knows.
pub(crate) fn state_of(status: &SandboxStatus) -> State {
    let mut states = [status.state()].into_iter().chain(status.state_fallbacks());
    states.find(|state| *state != State::Unspecified).unwrap_or_default()
}

pub(crate) fn is_ending(status: &SandboxStatus) -> bool {
    matches!(state_of(status), State::Terminating | State::Terminated)
}

pub(crate) fn has_ended(sandbox: &SandboxInfo) -> bool {
    sandbox.status.as_ref().is_some_and(is_ending)
}

/// Why a sandbox ended, in Modal's words.
pub(crate) fn describe_end(control: &Control, status: &SandboxStatus) -> String {
    let mut text = format!("Modal gives the reason `{}`", status.termination_reason_str);
    if let Some(code) = status.exit_code {
        text += &format!(", with exit code {code}");
    }
    if let Some(message) = &status.message {
        text += &format!(": {message}");
    }
    control.sanitize(&text)
}

pub(crate) async fn get_tags(control: &Control, id: &str) -> Result<Tags> {
    let reply = control.call(SandboxTagsGetRequest { sandbox_id: id.into() }).await?;
    Ok(Tags::decode(reply.tags))
}

pub(crate) async fn set_tags(control: &Control, id: &str, tags: Vec<SandboxTag>) -> Result<()> {
    let sandbox_id = id.into();
    control.call(SandboxTagsSetRequest { sandbox_id, tags }).await
}

/// The sandboxes of sandkit's app, whoever created them.
pub(crate) fn list(control: &Arc<Control>) -> Streamed<SandboxInfo> {
    let control = Arc::clone(control);
    let entries = stream::once(async move {
        let Some(app_id) = control.find_app().await? else {
            return Ok(stream::empty().boxed());
        };
        let request_for = move |page_token| SandboxListPageRequest {
            app_id: app_id.clone(),
            page_token,
        };
        Result::<_>::Ok(control.pages(request_for, |page| (page.sandboxes, page.next_page_token)))
    });
    let sandboxes = entries.try_flatten().try_filter_map(|entry| future::ok(entry.sandbox));
    sandboxes.boxed()
}

/// Ends a sandbox, and waits until it has ended. Succeeds if there is no such sandbox.
pub(crate) async fn terminate(control: &Control, id: &str) -> Result<()> {
    let request = SandboxTerminateRequest { sandbox_id: id.into() };
    match none_if_not_found(control.call(request).await) {
        Ok(None) => return Ok(()),
        Err(error) if error.kind() != ErrorKind::Conflict => return Err(error),
        // A conflict may mean that the sandbox is ending already, which its status shows.
        Ok(Some(_)) | Err(_) => {}
    }
    let check = || async {
        let status = get_status(control, id).await?;
        let has_ended = status.is_none_or(|status| state_of(&status) == State::Terminated);
        Ok(has_ended.then_some(()))
    };
    poll_until("the sandbox to end", control.long_timeout(), check).await
}
