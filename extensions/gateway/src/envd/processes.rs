//! The service `process.Process`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{Stream, StreamExt, stream};
use sandkit_core::{Command, Event, Events, NotStarted, Outcome, Process, ProcessInfo, Signal, TerminalSize};
use sandkit_e2b_protocol::Base64;
use sandkit_e2b_protocol::connect::Empty;
use sandkit_e2b_protocol::process::{
    self as wire, Config, End, Info, Input, ListResponse, Output, Pty, Reply, Select, Selector, SendInput, SendSignal,
    Start, StreamInput, Update,
};

use super::UserContext;
use super::commands::{CommandDescriptor, TrackedCommand};
use super::rpc::{RpcCall, reply};
use crate::failure::{ApiResult, Failure};
use crate::manager::BackendSandbox;

/// The exit code that envd gives a process that did not exit by itself.
const NO_EXIT_CODE: i32 = -1;

pub(super) async fn dispatch(method: &str, context: UserContext, mut call: RpcCall) -> ApiResult<Response> {
    match method {
        "Start" => return start(context, call).await,
        "Connect" => return connect(context.backend_sandbox, call).await,
        "StreamInput" => return stream_input(&context.backend_sandbox, call).await,
        "List" => return reply(list(&context.backend_sandbox, call.request().await?).await?),
        "SendInput" => {
            let SendInput { process, input } = call.request().await?;
            find_running(&context.backend_sandbox, &process)
                .await?
                .write(input)
                .await?;
        }
        "CloseStdin" => {
            let found = find_running(&context.backend_sandbox, &call.request::<Select>().await?.process).await?;
            if found.has_terminal() == Some(true) {
                return Err(Failure::invalid(
                    "a terminal's input cannot be closed: send byte 4, which is Ctrl-D",
                ));
            }
            found.process.close_stdin().await?;
        }
        "SendSignal" => {
            let SendSignal { process, signal } = call.request().await?;
            let process = find_running(&context.backend_sandbox, &process).await?.process;
            match signal.as_str() {
                "SIGNAL_SIGKILL" => process.kill().await?,
                "SIGNAL_SIGTERM" => process.signal(Signal::TERM).await?,
                other => return Err(Failure::unsupported(format!("invalid signal: {other:?}"))),
            }
        }
        "Update" => {
            let Update { process, pty } = call.request().await?;
            let process = find_running(&context.backend_sandbox, &process).await?.process;
            if let Some(pty) = pty {
                process.resize(terminal_size(&pty)).await?;
            }
        }
        other => {
            return Err(Failure::unsupported(format!(
                "this server does not offer process.Process/{other}"
            )));
        }
    }
    reply(Empty {})
}

fn terminal_size(pty: &Pty) -> TerminalSize {
    TerminalSize::new(pty.size.cols, pty.size.rows)
}

async fn start(context: UserContext, mut call: RpcCall) -> ApiResult<Response> {
    let Start {
        process: config,
        pty,
        tag,
        stdin,
    } = call.request().await?;
    let UserContext { backend_sandbox, user } = &context;
    let cwd = context.resolve(config.cwd.as_deref().unwrap_or_default())?;
    let mut command = Command::new(&config.cmd)
        .args(&config.args)
        .cwd(&cwd)
        .user(&user.run_as);
    for name in ["USER", "LOGNAME"]
        .into_iter()
        .filter(|name| !backend_sandbox.info.env.contains_key(*name))
    {
        command = command.env(name, &user.name);
    }
    for (name, value) in &config.envs {
        command = command.env(name, value);
    }
    if let Some(timeout) = call.timeout()? {
        command = command.timeout(timeout);
    }
    if let Some(pty) = &pty {
        command = command.terminal(terminal_size(pty));
    }
    if pty.is_some() || stdin != Some(false) {
        command = command.open_stdin();
    }
    let process = backend_sandbox.sandbox.start(command).await?;
    let Some(pid) = process.pid() else {
        return Err(match process.wait().await?.outcome {
            Outcome::NotStarted(NotStarted::NoSuchCwd) => Failure::invalid(format!("cwd '{cwd}' does not exist")),
            Outcome::NotStarted(NotStarted::NoSuchUser) => Failure::unauthenticated("invalid username"),
            outcome => Failure::invalid(format!("{:?} was {outcome}", config.cmd)),
        });
    };
    let descriptor = CommandDescriptor {
        id: process.id().clone(),
        config,
        tag,
        has_terminal: pty.is_some(),
        delivered: 0,
        lost: 0,
    };
    let tracked = backend_sandbox.commands.add(&backend_sandbox.sandbox, descriptor).await;
    let events = output_events(context.backend_sandbox, process.output(), Some(tracked));
    Ok(stream_events(call, pid, events))
}

async fn connect(backend_sandbox: Arc<BackendSandbox>, mut call: RpcCall) -> ApiResult<Response> {
    let SelectedProcess { process, info, tracked } =
        find(&backend_sandbox, &call.request::<Select>().await?.process).await?;
    let pid = info.pid.unwrap_or_default();
    let offset = tracked
        .as_ref()
        .map_or(0, |tracked| tracked.delivered.load(Ordering::Relaxed));
    let events = process.output_from(offset);
    Ok(stream_events(
        call,
        pid,
        output_events(backend_sandbox, events, tracked),
    ))
}

fn stream_events(
    call: RpcCall,
    pid: u32,
    events: impl Stream<Item = ApiResult<wire::Event>> + Send + 'static,
) -> Response {
    let events = stream::iter([Ok(wire::Event::Start { pid })]).chain(events);
    call.stream(
        events.map(|event| Ok(Reply { event: event? })),
        Reply {
            event: wire::Event::Keepalive(Empty {}),
        },
    )
}

fn output_events(
    backend_sandbox: Arc<BackendSandbox>,
    events: Events,
    tracked: Option<Arc<TrackedCommand>>,
) -> impl Stream<Item = ApiResult<wire::Event>> {
    let has_terminal = tracked.as_ref().is_some_and(|tracked| tracked.descriptor.has_terminal);
    let lost_earlier = tracked
        .as_ref()
        .map_or(0, |tracked| tracked.lost.load(Ordering::Relaxed));
    stream::try_unfold(
        (backend_sandbox, events, tracked, lost_earlier),
        move |(backend_sandbox, mut events, tracked, mut lost_bytes)| async move {
            let event = loop {
                break match events.next().await.transpose()? {
                    Some(Event::Stdout(data)) if has_terminal => wire::Event::Data(Output::Pty(Base64(data))),
                    Some(Event::Stdout(data)) => wire::Event::Data(Output::Stdout(Base64(data))),
                    Some(Event::Stderr(data)) => wire::Event::Data(Output::Stderr(Base64(data))),
                    // The protocol has no event for a gap. The client gets the rest, and hears of the gap at the end.
                    Some(Event::Skipped(bytes)) => {
                        lost_bytes = bytes.saturating_add(lost_bytes);
                        if let Some(tracked) = &tracked {
                            tracked.note_gap(events.offset());
                        }
                        continue;
                    }
                    Some(Event::Exit(exit)) => {
                        if let Some(tracked) = &tracked {
                            let commands = &backend_sandbox.commands;
                            commands.mark_finished(&tracked.descriptor.id, events.offset());
                        }
                        let end = end_event(exit.outcome)?;
                        if lost_bytes > 0 {
                            return Err(lost_output_error(lost_bytes, &end));
                        }
                        wire::Event::End(end)
                    }
                    Some(_) => continue,
                    None => return Ok(None),
                };
            };
            if let Some(tracked) = &tracked {
                tracked.delivered.fetch_max(events.offset(), Ordering::Relaxed);
            }
            Ok(Some((event, (backend_sandbox, events, tracked, lost_bytes))))
        },
    )
}

fn lost_output_error(lost_bytes: u64, end: &End) -> Failure {
    let message = format!(
        "the command ended with {}, but {lost_bytes} bytes of its output are no longer kept; \
         read the output while the command runs, or send it to a file",
        end.status
    );
    Failure::new(StatusCode::GONE, "data_loss", message)
}

fn end_event(outcome: Outcome) -> ApiResult<End> {
    let (exit_code, exited, status) = match outcome {
        Outcome::Exited(code) => (code, true, format!("exit status {code}")),
        Outcome::TimedOut => {
            return Err(Failure::new(
                StatusCode::GATEWAY_TIMEOUT,
                "deadline_exceeded",
                "the command timed out",
            ));
        }
        Outcome::Signalled(Signal::KILL) => (NO_EXIT_CODE, false, "signal: killed".into()),
        Outcome::Signalled(Signal::TERM) => (NO_EXIT_CODE, false, "signal: terminated".into()),
        other => (NO_EXIT_CODE, false, other.to_string()),
    };
    Ok(End {
        exit_code,
        exited,
        error: (exit_code != 0).then(|| status.clone()),
        status,
    })
}

async fn stream_input(backend_sandbox: &BackendSandbox, mut call: RpcCall) -> ApiResult<Response> {
    let mut selected = None;
    while let Some(message) = call.next().await? {
        match (message, &selected) {
            (StreamInput::Start(select), _) => selected = Some(find_running(backend_sandbox, &select.process).await?),
            (StreamInput::Data { input }, Some(found)) => found.write(input).await?,
            (StreamInput::Data { .. }, None) => return Err(Failure::invalid("input came before `start`")),
            (StreamInput::Keepalive(_), _) => {}
        }
    }
    Ok(call.stream(stream::iter([Ok(Empty {})]), Empty {}))
}

async fn list(backend_sandbox: &BackendSandbox, _: Empty) -> ApiResult<ListResponse> {
    let listed = backend_sandbox
        .commands
        .list(&backend_sandbox.sandbox)
        .await?
        .into_iter()
        // An application that kills every listed command must not kill its interpreter.
        .filter(|(info, _)| info.exit.is_none() && !sandkit_interpreter::internal::is_server(info));
    let described = listed.filter_map(|(info, tracked)| {
        let (config, tag) = match tracked {
            Some(tracked) => (tracked.descriptor.config.clone(), tracked.descriptor.tag.clone()),
            None => (
                Config {
                    cmd: info.command,
                    ..Config::default()
                },
                None,
            ),
        };
        Some(Info {
            config,
            pid: info.pid?,
            tag,
        })
    });
    Ok(ListResponse {
        processes: described.collect(),
    })
}

struct SelectedProcess {
    process: Process,
    info: ProcessInfo,
    tracked: Option<Arc<TrackedCommand>>,
}

impl SelectedProcess {
    /// `None` for a process that was started before a crash of the gateway.
    fn has_terminal(&self) -> Option<bool> {
        self.tracked.as_ref().map(|tracked| tracked.descriptor.has_terminal)
    }

    async fn write(&self, input: Input) -> ApiResult<()> {
        match (input, self.has_terminal()) {
            (Input::Stdin(_), Some(true)) => {
                Err(Failure::invalid("the process has a terminal: send its input as `pty`"))
            }
            (Input::Pty(_), Some(false)) => Err(Failure::invalid(
                "the process has no terminal: send its input as `stdin`",
            )),
            (Input::Stdin(data) | Input::Pty(data), _) => self.process.write(data.0).await.map_err(|error| {
                if error.kind() != sandkit_core::ErrorKind::StdinClosed {
                    return error.into();
                }
                Failure::new(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "internal",
                    "stdin not enabled or closed",
                )
            }),
        }
    }
}

/// The newest process that matches, whether or not it has ended.
async fn find(backend_sandbox: &BackendSandbox, selector: &Selector) -> ApiResult<SelectedProcess> {
    let found = backend_sandbox
        .commands
        .list(&backend_sandbox.sandbox)
        .await?
        .into_iter()
        .rfind(|(info, tracked)| match selector {
            Selector::Pid(pid) => info.pid == Some(*pid),
            Selector::Tag(tag) => tracked
                .as_ref()
                .is_some_and(|tracked| tracked.descriptor.tag.as_ref() == Some(tag)),
        });
    let (info, tracked) = found.ok_or_else(|| not_found_error(selector))?;
    Ok(SelectedProcess {
        process: backend_sandbox.sandbox.process(info.id.clone()),
        info,
        tracked,
    })
}

async fn find_running(backend_sandbox: &BackendSandbox, selector: &Selector) -> ApiResult<SelectedProcess> {
    let found = find(backend_sandbox, selector).await?;
    if found.info.exit.is_some() {
        return Err(not_found_error(selector));
    }
    Ok(found)
}

fn not_found_error(selector: &Selector) -> Failure {
    Failure::not_found(match selector {
        Selector::Pid(pid) => format!("process with pid {pid} not found"),
        Selector::Tag(tag) => format!("process with tag {tag} not found"),
    })
}
