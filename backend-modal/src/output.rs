//! Reads a process's output and exit from the router, and reopens a stream at the byte where it was cut.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_modal_protocol::router::{
    TaskExecStdioFileDescriptor, TaskExecStdioReadRequest, TaskExecStdioReadResponse, TaskExecStopReason,
    TaskExecWaitRequest,
};
use sandkit_remote::supervised::ProgramEvent;

use crate::grpc::{MessageStream, malformed};
use crate::router::Router;

/// All of stdout, then stderr if the process failed, and then the exit.
///
/// Each stream takes a request of its own, and sandkit's scripts write to stderr only to say why they fail.
pub(crate) fn program_events(router: Arc<Router>, exec_id: String) -> Streamed<ProgramEvent> {
    let stdout = read(&router, &exec_id, TaskExecStdioFileDescriptor::Stdout).map_ok(ProgramEvent::Stdout);
    let ending = stream::once(async move {
        let code = wait(&router, &exec_id).await?;
        let stderr = match code {
            Some(0) | None => stream::empty().boxed(),
            Some(_) => read(&router, &exec_id, TaskExecStdioFileDescriptor::Stderr),
        };
        let exit = stream::iter([Ok(ProgramEvent::Exit(code))]);
        Result::<_>::Ok(stderr.map_ok(ProgramEvent::Stderr).chain(exit))
    });
    stdout.chain(ending.try_flatten()).map_err(as_cut_stream).boxed()
}

/// The process has started, so a failure to read it is reported as a cut stream, after which the caller looks again.
fn as_cut_stream(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Protocol => error,
        _ => Error::new(ErrorKind::Unreachable, error.message()).with_retry_safe(false),
    }
}

/// The exit code of a process whose stdout has ended, or `None` if a signal killed it.
async fn wait(router: &Router, exec_id: &str) -> Result<Option<i32>> {
    let request = TaskExecWaitRequest {
        task_id: router.task_id().await?,
        exec_id: exec_id.into(),
    };
    let exit = router.call(request).await?;
    if exit.stop_reason() == TaskExecStopReason::TaskShutdown {
        return Err(Error::new(ErrorKind::Unreachable, "the sandbox is shutting down"));
    }
    if exit.code.is_none() && exit.signal.is_none() {
        return Err(malformed("an exit has neither a code nor a signal"));
    }
    Ok(exit.code)
}

fn read(router: &Arc<Router>, exec_id: &str, descriptor: TaskExecStdioFileDescriptor) -> Streamed<Bytes> {
    let reader = Reader {
        router: Arc::clone(router),
        exec_id: exec_id.into(),
        descriptor,
        offset: 0,
        messages: None,
    };
    let chunks = stream::try_unfold(reader, |mut reader| async move {
        Ok(reader.next_chunk().await?.map(|chunk| (chunk, reader)))
    });
    chunks.boxed()
}

struct Reader {
    router: Arc<Router>,
    exec_id: String,
    descriptor: TaskExecStdioFileDescriptor,
    /// How many bytes have been passed on.
    offset: u64,
    messages: Option<MessageStream<TaskExecStdioReadResponse>>,
}

impl Reader {
    async fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        let message = match &mut self.messages {
            None => self.open().await?,
            Some(messages) => match messages.next().await {
                // A router's token may expire while a stream is open.
                Err(error) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Unauthorized) => {
                    tracing::debug!(offset = self.offset, "reopening a stream of output");
                    self.open().await?
                }
                message => message?,
            },
        };
        let Some(TaskExecStdioReadResponse { data }) = message else {
            return Ok(None);
        };
        self.offset += data.len() as u64;
        Ok(Some(data))
    }

    /// Opens a stream at the current offset, and returns its first message.
    async fn open(&mut self) -> Result<Option<TaskExecStdioReadResponse>> {
        let request = TaskExecStdioReadRequest {
            task_id: self.router.task_id().await?,
            exec_id: self.exec_id.clone(),
            offset: self.offset,
            file_descriptor: self.descriptor.into(),
        };
        // The supervisor of a silent command sends keep-alive frames, well within twice the default timeout.
        let idle_timeout = self.router.control.timeout * 2;
        let messages = self.router.stream(request, idle_timeout).await?;
        self.messages.insert(messages).next().await
    }
}
