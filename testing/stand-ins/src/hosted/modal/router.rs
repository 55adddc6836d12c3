//! The command router: commands and snapshots.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Buf;
use futures_util::{Stream, StreamExt, future};
use sandkit::{Command, Outcome as ExitOutcome};
use sandkit_modal_protocol::router::*;
use sandkit_modal_protocol::status::{RequestProgress, TaskErrorDetail};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::ModalMock;
use super::grpc::{Code, Outcome, Status, require};
use super::images::MockImage;
use super::sandboxes::{self, MockSandbox, check_arguments};
use crate::hosted::fleet::{LogItem, Program};

const SIGKILL: i32 = 9;
/// A shell's code for a program that it cannot run.
const CANNOT_RUN: i32 = 127;

pub(super) fn not_started() -> TaskErrorDetail {
    TaskErrorDetail {
        request_progress: RequestProgress::NotStarted.into(),
    }
}

fn find_task(mock: &ModalMock, task_id: &str) -> Outcome<Arc<MockSandbox>> {
    require(task_id.starts_with("ta-"), Code::InvalidArgument, "a malformed task id")?;
    sandboxes::find(mock, &task_id.replace("ta-", "sb-"))
}

fn find_exec(mock: &ModalMock, task_id: &str, exec_id: &str) -> Outcome<Arc<Program>> {
    let sandbox = find_task(mock, task_id)?;
    let program_id = once_for(&sandbox, exec_id).get().cloned();
    let program = program_id.and_then(|id| sandbox.vm.program(&id));
    program.ok_or_else(|| Status::new(Code::NotFound, "no such exec"))
}

/// Holds the outcome of the request to which the client gave `id`.
fn once_for(sandbox: &MockSandbox, id: &str) -> Arc<OnceCell<String>> {
    Arc::clone(sandbox.state().once_by_id.entry(id.into()).or_default())
}

fn is_uuid(id: &str) -> bool {
    let digits = id.replace('-', "");
    digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_variable_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    name.starts_with(|first: char| !first.is_ascii_digit()) && name.bytes().all(is_allowed)
}

pub(super) async fn start(mock: &ModalMock, request: TaskExecStartRequest) -> Outcome<TaskExecStartResponse> {
    let sandbox = find_task(mock, &request.task_id)?;
    sandbox.require_running()?;
    check_arguments(&request.command_args)?;
    require(is_uuid(&request.exec_id), Code::InvalidArgument, "a malformed exec id")?;
    let mut env = BTreeMap::new();
    for source in request.secret_sources.clone() {
        env.extend(source.env.unwrap_or_default().contents);
    }
    let has_valid_names = env.keys().all(|name| is_variable_name(name));
    require(has_valid_names, Code::InvalidArgument, "a malformed variable")?;

    let description = json!({
        "env": env,
        "cwd": request.workdir,
        "stdout": request.stdout_config() == TaskExecStdoutConfig::Pipe,
        "stderr": request.stderr_config() == TaskExecStderrConfig::Pipe,
    });
    let argv = &request.command_args;
    let run = async || {
        let command = Command::new(&argv[0]).args(&argv[1..]).open_stdin();
        match mock.fleet.start(&sandbox.vm, &description, command).await {
            Some(program) => Ok(program.id.clone()),
            None => Err(Status::new(Code::FailedPrecondition, "the task is shutting down")),
        }
    };
    once_for(&sandbox, &request.exec_id).get_or_try_init(run).await?;
    Ok(TaskExecStartResponse {})
}

pub(super) async fn read_output(
    mock: &ModalMock,
    request: TaskExecStdioReadRequest,
) -> Outcome<impl Stream<Item = TaskExecStdioReadResponse> + use<>> {
    let program = find_exec(mock, &request.task_id, &request.exec_id)?;
    let wanted = match request.file_descriptor() {
        TaskExecStdioFileDescriptor::Stdout => "stdout",
        TaskExecStdioFileDescriptor::Stderr => "stderr",
    };
    let is_piped = program.request[wanted] == true;
    let mut bytes_to_skip = usize::try_from(request.offset).unwrap();
    Ok(program.follow().filter_map(move |item| {
        future::ready(match item {
            LogItem::Frame(_, name, mut data) if name == wanted && is_piped => {
                let skipped = bytes_to_skip.min(data.len());
                bytes_to_skip -= skipped;
                data.advance(skipped);
                (!data.is_empty()).then_some(TaskExecStdioReadResponse { data })
            }
            _ => None,
        })
    }))
}

pub(super) async fn stdin_status(
    mock: &ModalMock,
    request: TaskExecStdinStatusRequest,
) -> Outcome<TaskExecStdinStatusResponse> {
    let program = find_exec(mock, &request.task_id, &request.exec_id)?;
    let written = *program.stdin_bytes.lock().await;
    let sandbox = find_task(mock, &request.task_id)?;
    let closed = sandbox.state().closed_stdins.contains(&request.exec_id);
    Ok(TaskExecStdinStatusResponse {
        num_bytes_written: written as u64,
        closed,
    })
}

pub(super) async fn write_stdin(
    mock: &ModalMock,
    request: TaskExecStdinWriteRequest,
) -> Outcome<TaskExecStdinWriteResponse> {
    let program = find_exec(mock, &request.task_id, &request.exec_id)?;
    let mut written = program.stdin_bytes.lock().await;
    let offset = usize::try_from(request.offset).unwrap();
    require(offset <= *written, Code::InvalidArgument, "the offset is past the end")?;
    let new_data = request.data.slice((*written - offset).min(request.data.len())..);
    if !new_data.is_empty() {
        let is_accepted = program.process.write(new_data.clone()).await.is_ok() || program.end().is_some();
        require(is_accepted, Code::FailedPrecondition, "stdin is closed")?;
        *written += new_data.len();
    }
    if request.eof {
        program.process.close_stdin().await.ok();
        let sandbox = find_task(mock, &request.task_id)?;
        sandbox.state().closed_stdins.push(request.exec_id);
    }
    Ok(TaskExecStdinWriteResponse {})
}

/// `None` while the program runs.
fn exit_of(program: &Program) -> Option<TaskExecWaitResponse> {
    let mut exit = TaskExecWaitResponse::default();
    match program.end()? {
        Some(ExitOutcome::Exited(code)) => exit.code = Some(code),
        Some(ExitOutcome::Signalled(signal)) => exit.signal = Some(signal.number()),
        Some(ExitOutcome::OutOfMemory) => exit.signal = Some(SIGKILL),
        Some(_) => exit.code = Some(CANNOT_RUN),
        None => {
            exit.signal = Some(SIGKILL);
            exit.set_stop_reason(TaskExecStopReason::TaskShutdown);
        }
    }
    Some(exit)
}

pub(super) async fn wait(mock: &ModalMock, request: TaskExecWaitRequest) -> Outcome<TaskExecWaitResponse> {
    let program = find_exec(mock, &request.task_id, &request.exec_id)?;
    program.wait().await;
    Ok(exit_of(&program).unwrap())
}

pub(super) async fn poll(mock: &ModalMock, request: TaskExecPollRequest) -> Outcome<TaskExecPollResponse> {
    let program = find_exec(mock, &request.task_id, &request.exec_id)?;
    let TaskExecWaitResponse { code, signal, .. } = exit_of(&program).unwrap_or_default();
    Ok(TaskExecPollResponse { code, signal })
}

pub(super) async fn snapshot(
    mock: &ModalMock,
    request: TaskSnapshotFilesystemRequest,
) -> Outcome<TaskSnapshotFilesystemResponse> {
    let sandbox = find_task(mock, &request.task_id)?;
    sandbox.require_running()?;
    let has_ttl = request.ttl_seconds.is_some_and(|ttl| ttl > 0 || ttl == -1);
    let is_valid = has_ttl && is_uuid(&request.snapshot_id);
    require(is_valid, Code::InvalidArgument, "a wrong ttl or snapshot id")?;
    let save = async || {
        let image_id = mock.fleet.new_id("im-");
        let saving = mock.fleet.save_snapshot(&sandbox.vm, image_id.clone(), Value::Null);
        saving.await;
        let image = MockImage {
            dockerfile: Vec::new(),
            ..sandbox.image.clone()
        };
        mock.images.lock().unwrap().by_id.insert(image_id.clone(), image);
        image_id
    };
    let image_id = once_for(&sandbox, &request.snapshot_id).get_or_init(save).await.clone();
    Ok(TaskSnapshotFilesystemResponse { image_id })
}
