//! Starts a scripted command, streams its output, and controls it.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use sandkit_core::driver::{
    AttachRequest, Control, ControlRequest, ExecMode, ExecRequest, Execution, SessionCall, Stdin,
};
use sandkit_core::{Error, ErrorKind, Event, NotStarted, ProcessId, Restart, Result, Signal};
use sandkit_memfs::tree::{LastLink, Node};
use sandkit_support::lock;

use crate::image::default_reply;
use crate::process::ScriptedProcess;
use crate::state::{SharedState, State};
use crate::world::World;
use crate::{Operation, Reply, SeenCommand, SeenSandbox};

/// How a session's script exits when the session's state is gone: see [`SessionCall::state_folder`].
const SESSION_CLOSED_EXIT_CODE: i32 = 125;

pub(crate) fn start(world: &World, sandbox: &Arc<SharedState>, request: &ExecRequest) -> Result<Execution> {
    let command = describe(&sandbox.lock(), request);
    let seen_index = (!request.is_internal).then(|| {
        let commands = &mut lock(&world.seen).commands;
        commands.push(command.clone());
        commands.len() - 1
    });
    let reply = match sandbox.when_running(|state| unscripted_reply(state, request))? {
        Some(reply) => reply,
        None => scripted_reply(world, sandbox, &command)?,
    };
    let index = sandbox.when_running(|state| {
        let index = state.processes.next_index();
        let process = ScriptedProcess::new(index, request, command.line, seen_index, reply);
        state.processes.add(process);
        Ok(index)
    })?;
    Ok(execution(OutputReader {
        sandbox: Arc::clone(sandbox),
        index,
        next_event: 0,
        bytes_to_skip: 0,
        kills_when_dropped: request.mode != ExecMode::Start,
    }))
}

fn describe(state: &State, request: &ExecRequest) -> SeenCommand {
    let info = &state.info;
    let mut env = std::collections::BTreeMap::from_iter(state.image_config.env.clone());
    env.extend(info.env.clone());
    for secret in &info.secrets {
        env.insert(secret.name().to_owned(), secret.placeholder());
    }
    env.extend(request.env.clone());
    let words = request.argv.iter().map(|word| String::from_utf8_lossy(word).into());
    SeenCommand {
        sandbox: info.id.clone(),
        line: request.line().into_owned(),
        argv: request.shell_line.is_none().then(|| words.collect()),
        cwd: request.cwd.clone(),
        env,
        user: request.user.as_ref().unwrap_or(&info.user).clone(),
        stdin: match &request.stdin {
            Stdin::Data(data) => data.to_vec(),
            _ => Vec::new(),
        },
        timeout: request.timeout,
        is_in_session: request.session.is_some(),
    }
}

/// The reply or the error that the contract dictates, whatever the rules say.
fn unscripted_reply(state: &State, request: &ExecRequest) -> Result<Option<Reply>> {
    if let Some(options) = &request.entrypoint {
        check_entrypoint(state, options.restart)?;
    }
    let cwd = state.tree.get(request.cwd.as_bytes(), LastLink::Follow);
    if !cwd.is_ok_and(Node::is_folder) {
        return Ok(Some(Reply::not_started(NotStarted::NoSuchCwd)));
    }
    if request.is_internal {
        return Ok(Some(Reply::success()));
    }
    Ok(request.session.as_ref().and_then(|call| reply_if_closed(state, call)))
}

fn reply_if_closed(state: &State, session: &SessionCall) -> Option<Reply> {
    let folder = session.state_folder();
    let is_closed = state
        .tree
        .get(folder.join("state").as_bytes(), LastLink::Follow)
        .is_err();
    is_closed.then(|| Reply::exit(SESSION_CLOSED_EXIT_CODE).stderr(format!("sandkit: session state lost: {folder}\n")))
}

fn check_entrypoint(state: &State, restart: Restart) -> Result<()> {
    if restart != Restart::Never {
        let error = Error::new(ErrorKind::Unsupported, "the fake does not `restart` an entry point");
        return Err(error.with_fix("use `Restart::Never`, or test on a real backend"));
    }
    let mut running = state.processes.running();
    if running.any(|process| process.info.id == ProcessId::entrypoint()) {
        return Err(Error::new(ErrorKind::AlreadyExists, "an entry point is running"));
    }
    Ok(())
}

/// Runs the test's closures, which may call the fake. So the caller must hold no lock.
fn scripted_reply(world: &World, sandbox: &Arc<SharedState>, command: &SeenCommand) -> Result<Reply> {
    world.faults.check(Operation::Exec, &command.line)?;
    if let Some(rule) = world.rules.first_match(command) {
        return Ok(rule.reply(command, &SeenSandbox(Arc::clone(sandbox))));
    }
    default_reply(&command.line).ok_or_else(|| {
        lock(&world.seen).unmatched_lines.push(command.line.clone());
        world.rules.no_match_error(command)
    })
}

pub(crate) fn attach(sandbox: &Arc<SharedState>, request: AttachRequest) -> Result<Execution> {
    Ok(execution(OutputReader {
        sandbox: Arc::clone(sandbox),
        index: sandbox.when_running(|state| state.processes.find(&request.id))?,
        next_event: 0,
        bytes_to_skip: usize::try_from(request.offset).unwrap_or(usize::MAX),
        kills_when_dropped: false,
    }))
}

pub(crate) fn control(world: &World, sandbox: &SharedState, request: ControlRequest) -> Result<()> {
    let seen_index = sandbox.when_running(|state| {
        let index = state.processes.find(&request.id)?;
        state.processes.update(index, |process| {
            process.control(&request.action)?;
            Ok(process.seen_index)
        })
    })?;
    if let (Control::Write(data), Some(index)) = (&request.action, seen_index) {
        lock(&world.seen).commands[index].stdin.extend_from_slice(data);
    }
    Ok(())
}

fn execution(reader: OutputReader) -> Execution {
    let info = reader.sandbox.lock().processes.get(reader.index).info.clone();
    let events = stream::unfold(Some(reader), async |reader| {
        let mut reader = reader?;
        let event = reader.next().await;
        let is_last = matches!(event, Ok(Event::Exit(_)) | Err(_));
        Some((event, (!is_last).then_some(reader)))
    });
    let mut execution = Execution::new(info.id, events.boxed());
    execution.pid = info.pid;
    execution
}

/// One reader's position in a process's output.
struct OutputReader {
    sandbox: Arc<SharedState>,
    index: usize,
    next_event: usize,
    bytes_to_skip: usize,
    kills_when_dropped: bool,
}

impl OutputReader {
    async fn next(&mut self) -> Result<Event> {
        loop {
            let available = |state: &State| state.processes.get(self.index).event(self.next_event);
            let mut event = self.sandbox.wait_for(available).await?;
            self.next_event += 1;
            if let Event::Stdout(data) | Event::Stderr(data) = &mut event {
                let skipped = self.bytes_to_skip.min(data.len());
                self.bytes_to_skip -= skipped;
                *data = data.slice(skipped..);
                if data.is_empty() {
                    continue;
                }
            }
            return Ok(event);
        }
    }
}

impl Drop for OutputReader {
    fn drop(&mut self) {
        if self.kills_when_dropped {
            let kill = |process: &mut ScriptedProcess| process.signal(Signal::KILL);
            self.sandbox.update(|state| state.processes.update(self.index, kill));
        }
    }
}
