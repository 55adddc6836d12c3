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
    self as wire, Config, End, Info, Input, Listed, Output, Pty, Reply, Select, Selector, SendInput, SendSignal, Start,
    StreamInput, Update,
};

use super::Visit;
use super::commands::{Started, Tracked};
use super::rpc::{Call, reply};
use crate::failure::{Answer, Failure};
use crate::fleet::Live;

pub(super) async fn answer(method: &str, visit: Visit, mut call: Call) -> Answer<Response> {
    match method {
        "Start" => return start(visit, call).await,
        "Connect" => return connect(visit.live, call).await,
        "StreamInput" => return stream_input(&visit.live, call).await,
        "List" => return reply(list(&visit.live, call.request().await?).await?),
        "SendInput" => {
            let SendInput { process, input } = call.request().await?;
            running(&visit.live, &process).await?.write(input).await?;
        }
        "CloseStdin" => {
            let found = running(&visit.live, &call.request::<Select>().await?.process).await?;
            if found.has_terminal() == Some(true) {
                return Err(Failure::invalid(
                    "a terminal's input cannot be closed: send byte 4, which is Ctrl-D",
                ));
            }
            found.process.close_stdin().await?;
        }
        "SendSignal" => {
            let SendSignal { process, signal } = call.request().await?;
            let process = running(&visit.live, &process).await?.process;
            match signal.as_str() {
                "SIGNAL_SIGKILL" => process.kill().await?,
                "SIGNAL_SIGTERM" => process.signal(Signal::TERM).await?,
                other => return Err(Failure::unsupported(format!("invalid signal: {other:?}"))),
            }
        }
        "Update" => {
            let Update { process, pty } = call.request().await?;
            let process = running(&visit.live, &process).await?.process;
            if let Some(pty) = pty {
                process.resize(size_of_terminal(&pty)).await?;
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

fn size_of_terminal(pty: &Pty) -> TerminalSize {
    TerminalSize::new(pty.size.cols, pty.size.rows)
}

async fn start(visit: Visit, mut call: Call) -> Answer<Response> {
    let Start {
        process: config,
        pty,
        tag,
        stdin,
    } = call.request().await?;
    let (Visit { live, user }, cwd) = (&visit, visit.resolve(config.cwd.as_deref().unwrap_or_default())?);
    let mut command = Command::new(&config.cmd)
        .args(&config.args)
        .cwd(&cwd)
        .user(&user.acting_as);
    for name in ["USER", "LOGNAME"]
        .into_iter()
        .filter(|name| !live.info.env.contains_key(*name))
    {
        command = command.env(name, &user.name);
    }
    command = config
        .envs
        .iter()
        .fold(command, |command, (name, value)| command.env(name, value));
    command = call.timeout()?.into_iter().fold(command, Command::timeout);
    command = pty.iter().map(size_of_terminal).fold(command, Command::terminal);
    if pty.is_some() || stdin != Some(false) {
        command = command.open_stdin();
    }
    let process = live.sandbox.start(command).await?;
    let Some(pid) = process.pid() else {
        return Err(match process.wait().await?.outcome {
            Outcome::NotStarted(NotStarted::NoSuchCwd) => Failure::invalid(format!("cwd '{cwd}' does not exist")),
            Outcome::NotStarted(NotStarted::NoSuchUser) => Failure::unauthenticated("invalid username"),
            outcome => Failure::invalid(format!("{:?} was {outcome}", config.cmd)),
        });
    };
    let started = Started {
        id: process.id().clone(),
        config,
        tag,
        has_terminal: pty.is_some(),
        delivered: 0,
    };
    let tracked = live.commands.add(&live.sandbox, started).await;
    Ok(respond(call, pid, output(visit.live, process.output(), Some(tracked))))
}

async fn connect(live: Arc<Live>, mut call: Call) -> Answer<Response> {
    let Found { process, info, tracked } = find(&live, &call.request::<Select>().await?.process).await?;
    let pid = info.pid.unwrap_or_default();
    if let (Some(exit), None) = (&info.exit, &tracked) {
        return Ok(respond(
            call,
            pid,
            stream::iter([end(exit.outcome).map(wire::Event::End)]),
        ));
    }
    let events = process.output_from(
        tracked
            .as_ref()
            .map_or(0, |tracked| tracked.delivered.load(Ordering::Relaxed)),
    );
    Ok(respond(call, pid, output(live, events, tracked)))
}

fn respond(call: Call, pid: u32, events: impl Stream<Item = Answer<wire::Event>> + Send + 'static) -> Response {
    let events = stream::iter([Ok(wire::Event::Start { pid })]).chain(events);
    call.stream(
        events.map(|event| Ok(Reply { event: event? })),
        Reply {
            event: wire::Event::Keepalive(Empty {}),
        },
    )
}

fn output(live: Arc<Live>, events: Events, tracked: Option<Arc<Tracked>>) -> impl Stream<Item = Answer<wire::Event>> {
    let has_terminal = tracked.as_ref().is_some_and(|tracked| tracked.started.has_terminal);
    stream::try_unfold((live, events, tracked), move |(live, mut events, tracked)| async move {
        let event = loop {
            break match events.next().await.transpose()? {
                Some(Event::Stdout(data)) if has_terminal => wire::Event::Data(Output::Pty(Base64(data))),
                Some(Event::Stdout(data)) => wire::Event::Data(Output::Stdout(Base64(data))),
                Some(Event::Stderr(data)) => wire::Event::Data(Output::Stderr(Base64(data))),
                Some(Event::Exit(exit)) => {
                    tracked
                        .iter()
                        .for_each(|tracked| live.commands.remove(&tracked.started.id));
                    wire::Event::End(end(exit.outcome)?)
                }
                // What went unread for too long is lost in envd too, and its protocol cannot say so.
                Some(_) => continue,
                None => return Ok(None),
            };
        };
        if let Some(tracked) = &tracked {
            tracked.delivered.fetch_max(events.offset(), Ordering::Relaxed);
        }
        Ok(Some((event, (live, events, tracked))))
    })
}

fn end(outcome: Outcome) -> Answer<End> {
    let (exit_code, exited, status) = match outcome {
        Outcome::Exited(code) => (code, true, format!("exit status {code}")),
        Outcome::TimedOut => {
            return Err(Failure::new(
                StatusCode::GATEWAY_TIMEOUT,
                "deadline_exceeded",
                "the command timed out",
            ));
        }
        Outcome::Signalled(Signal::KILL) => (-1, false, "signal: killed".into()),
        Outcome::Signalled(Signal::TERM) => (-1, false, "signal: terminated".into()),
        other => (-1, false, other.to_string()),
    };
    Ok(End {
        exit_code,
        exited,
        error: (exit_code != 0).then(|| status.clone()),
        status,
    })
}

async fn stream_input(live: &Live, mut call: Call) -> Answer<Response> {
    let mut chosen = None;
    while let Some(message) = call.next().await? {
        match (message, &chosen) {
            (StreamInput::Start(select), _) => chosen = Some(running(live, &select.process).await?),
            (StreamInput::Data { input }, Some(found)) => found.write(input).await?,
            (StreamInput::Data { .. }, None) => return Err(Failure::invalid("input came before `start`")),
            (StreamInput::Keepalive(_), _) => {}
        }
    }
    Ok(call.stream(stream::iter([Ok(Empty {})]), Empty {}))
}

async fn list(live: &Live, _: Empty) -> Answer<Listed> {
    let listed = live
        .commands
        .list(&live.sandbox)
        .await?
        .into_iter()
        .filter(|(info, _)| info.exit.is_none());
    let described = listed.filter_map(|(info, tracked)| {
        let known = tracked.map(|tracked| (tracked.started.config.clone(), tracked.started.tag.clone()));
        let (config, tag) = known.unwrap_or_else(|| {
            (
                Config {
                    cmd: info.command,
                    ..Config::default()
                },
                None,
            )
        });
        Some(Info {
            config,
            pid: info.pid?,
            tag,
        })
    });
    Ok(Listed {
        processes: described.collect(),
    })
}

struct Found {
    process: Process,
    info: ProcessInfo,
    tracked: Option<Arc<Tracked>>,
}

impl Found {
    /// Unknown for one that was started before a crash of the gateway.
    fn has_terminal(&self) -> Option<bool> {
        self.tracked.as_ref().map(|tracked| tracked.started.has_terminal)
    }

    async fn write(&self, input: Input) -> Answer<()> {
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

/// The newest that matches, whether or not it has ended.
async fn find(live: &Live, selector: &Selector) -> Answer<Found> {
    let found = live
        .commands
        .list(&live.sandbox)
        .await?
        .into_iter()
        .rfind(|(info, tracked)| match selector {
            Selector::Pid(pid) => info.pid == Some(*pid),
            Selector::Tag(tag) => tracked
                .as_ref()
                .is_some_and(|tracked| tracked.started.tag.as_ref() == Some(tag)),
        });
    let (info, tracked) = found.ok_or_else(|| no_such(selector))?;
    Ok(Found {
        process: live.sandbox.process(info.id.clone()),
        info,
        tracked,
    })
}

async fn running(live: &Live, selector: &Selector) -> Answer<Found> {
    Some(find(live, selector).await?)
        .filter(|found| found.info.exit.is_none())
        .ok_or_else(|| no_such(selector))
}

fn no_such(selector: &Selector) -> Failure {
    Failure::not_found(match selector {
        Selector::Pid(pid) => format!("process with pid {pid} not found"),
        Selector::Tag(tag) => format!("process with tag {tag} not found"),
    })
}
