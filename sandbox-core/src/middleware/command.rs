//! Passes one command through middleware.
//!
//! The caller needs the command's events before the middleware has returned. So [`PendingCommand::run`] sends them over
//! a channel, and the caller's stream drives the middleware's future. No task is spawned, and dropping the stream
//! cancels both the middleware and the command.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use futures_util::future::{self, BoxFuture};
use futures_util::{FutureExt, StreamExt, stream};
use sandkit_support::CleanupGuard;
use tokio::sync::{mpsc, oneshot};

use super::call::Action;
use super::{Call, Handler, Reply, not_run_error};
use crate::driver::watchdog::Watchdog;
use crate::driver::{Control, ControlRequest, ExecMode, ExecRequest, Execution};
use crate::events::missing_exit_error;
use crate::{ByteSize, Command, Error, Event, Output, ProcessId, Result, Sandbox, Streamed, capture};

/// How much of each stream a [`Reply`] keeps.
const REPLY_OUTPUT_CAP: ByteSize = ByteSize::kib(64);

/// A command that waits for the middleware's decision.
pub(super) struct PendingCommand {
    request: ExecRequest,
    command: Command,
    line: String,
    is_rewritten: bool,
    caller: oneshot::Sender<Started>,
}

/// A command that has been sent.
struct Started {
    execution: Execution,
    /// Kills a background command, unless its caller gets a handle on it.
    kill_guard: Option<CleanupGuard>,
}

impl PendingCommand {
    pub(super) fn request(&self) -> &ExecRequest {
        &self.request
    }

    pub(super) fn command(&self) -> &Command {
        &self.command
    }

    pub(super) fn line(&self) -> &str {
        &self.line
    }

    pub(super) fn replace_command(&mut self, command: Command) {
        self.line = command.line();
        self.command = command;
        self.is_rewritten = true;
    }

    /// Sends the command, and hands its events to the caller. Returns the output, unless the command runs in the
    /// background.
    pub(super) async fn run(self, sandbox: &Sandbox) -> Result<Option<Output>> {
        let request = if self.is_rewritten {
            rewritten_request(self.request, self.command, sandbox)?
        } else {
            self.request
        };
        Watchdog::guard(request, |request| send(request, sandbox, self.caller)).await
    }
}

fn rewritten_request(original: ExecRequest, command: Command, sandbox: &Sandbox) -> Result<ExecRequest> {
    if command.output_cap.is_some() {
        return Err(Error::invalid(
            "middleware cannot set `output_cap`, which is the caller's",
        ));
    }
    let mut request = match original.session {
        Some(call) => call.into_request(command, sandbox, original.mode)?,
        None => command.into_request(sandbox, original.mode)?,
    };
    request.entrypoint = original.entrypoint;
    Ok(request)
}

async fn send(request: ExecRequest, sandbox: &Sandbox, caller: oneshot::Sender<Started>) -> Result<Option<Output>> {
    let mode = request.mode;
    let mut execution = sandbox.driver().exec(request).await?;
    // A send fails only if the caller has left, and what was sent then ends the command as it is dropped.
    if mode == ExecMode::Start {
        let kill_guard = Some(kill_guard(sandbox.clone(), execution.id.clone()));
        caller.send(Started { execution, kill_guard }).ok();
        return Ok(None);
    }
    // With room for one event, a slow caller slows the command as it does without middleware.
    let (sender, mut receiver) = mpsc::channel(1);
    let forwarded = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok);
    let events = std::mem::replace(&mut execution.events, forwarded.boxed());
    let kill_guard = None;
    caller.send(Started { execution, kill_guard }).ok();
    forward_and_collect(events, sender).await.map(Some)
}

fn kill_guard(sandbox: Sandbox, id: ProcessId) -> CleanupGuard {
    CleanupGuard::new("kill a command that its caller never got", async move {
        let request = ControlRequest::new(id, Control::Kill);
        sandbox.driver().control(request).await.map(drop)
    })
}

async fn forward_and_collect(events: Streamed<Event>, caller: mpsc::Sender<Event>) -> Result<Output> {
    let caller = &caller;
    let forward = |event: Result<Event>| async move {
        if let Ok(event) = &event
            && caller.send(event.clone()).await.is_err()
        {
            return Some(Err(missing_exit_error()));
        }
        // A gap is the caller's to judge, and would fail the collection.
        (!matches!(event, Ok(Event::Skipped(_)))).then_some(event)
    };
    capture::collect(pin!(events.filter_map(forward)), REPLY_OUTPUT_CAP).await
}

/// Gives `request` to the middleware, and returns as soon as the command has been sent.
pub(super) async fn intercept(handler: &Handler, sandbox: &Sandbox, request: ExecRequest) -> Result<Execution> {
    // The wait for an approval is no part of the command's time.
    request.watchdog.disarm();
    let command = Command::from_request(&request);
    let (caller, mut on_start) = oneshot::channel();
    let pending = PendingCommand {
        line: command.line(),
        command,
        request,
        is_rewritten: false,
        caller,
    };
    let mut middleware = handler(Call::new(sandbox.clone(), Action::Command(Box::new(pending))));
    let started = tokio::select! {
        Ok(started) = &mut on_start => started,
        result = &mut middleware => match on_start.try_recv() {
            Ok(started) => {
                middleware = future::ready(result).boxed();
                started
            }
            Err(_) => return Err(result.err().unwrap_or_else(not_run_error)),
        },
    };
    let mut execution = started.execution;
    match started.kill_guard {
        Some(kill_guard) => {
            if let Err(error) = middleware.await {
                kill_guard.run().await;
                return Err(error);
            }
            kill_guard.disarm();
        }
        None => execution.events = drive_middleware(execution.events, middleware),
    }
    Ok(execution)
}

/// Polls `middleware` while the caller reads `events`. The exit waits until the middleware has returned, and an error
/// from the middleware takes the exit's place.
fn drive_middleware(events: Streamed<Event>, middleware: BoxFuture<'static, Result<Reply>>) -> Streamed<Event> {
    let mut events = Some(events);
    let mut middleware = future::maybe_done(middleware);
    let next = move |context: &mut Context<'_>| {
        let Some(source) = &mut events else {
            return Poll::Ready(None);
        };
        let has_returned = middleware.poll_unpin(context).is_ready();
        let last = match ready!(source.poll_next_unpin(context)) {
            Some(Ok(event)) if !matches!(event, Event::Exit(_)) => return Poll::Ready(Some(Ok(event))),
            last => last,
        };
        if !has_returned {
            *source = stream::iter(last).boxed();
            return Poll::Pending;
        }
        events = None;
        match Pin::new(&mut middleware).take_output() {
            Some(Err(error)) => Poll::Ready(Some(Err(error))),
            _ => Poll::Ready(last),
        }
    };
    stream::poll_fn(next).boxed()
}
