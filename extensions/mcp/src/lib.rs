//! Serves a sandbox's tools over the Model Context Protocol.
//!
//! ```no_run
//! use sandkit_core::{Backend, Spec};
//! use sandkit_tools::Tools;
//!
//! # async fn serve(backend: Backend) -> sandkit_core::Result<()> {
//! let sandbox = backend.spawn(Spec::image("python:3.12")).await?;
//! let tools = Tools::new(&sandbox).await?;
//! sandkit_mcp::serve_mcp(tools, tokio::io::stdin(), tokio::io::stdout()).await?;
//! sandbox.teardown().await
//! # }
//! ```
//!
//! The crate `rmcp` speaks the protocol. This file runs a session from its start to the client's leaving, and `handler`
//! answers each request.

#![forbid(unsafe_code)]

mod handler;

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rmcp::ServiceExt;
use rmcp::service::ServerInitializeError;
use sandkit_core::{Error, ErrorKind, Network, Result};
use sandkit_tools::Tools;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};

use crate::handler::{Handler, Shared};

/// How long calls may go on once the input has ended. Clients soon kill a server that stays.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
/// How long the handshake waits for the sandbox, whose description is then exact.
const HANDSHAKE_DELAY: Duration = Duration::from_millis(300);
/// How long the server stays after a failed start, to tell the calls that wait for the sandbox.
const LAST_REPLIES_DELAY: Duration = Duration::from_millis(200);

/// How a session ended.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SessionEnd {
    /// When the client closed the server's input. Clients kill a server that has not exited 2 seconds later.
    pub client_left_at: Instant,
}

/// Serves `tools` to one MCP client, over the two halves of its stdio transport, until it leaves.
///
/// A call that the client cancels kills its command. So does the client's leaving, or dropping the future.
///
/// # Errors
///
/// `Protocol` if the client's handshake is malformed. A tool's failure goes to the client, and is no error here.
pub async fn serve_mcp(
    tools: Tools,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
) -> Result<()> {
    serve_mcp_while_starting(async { Ok(tools) }, None, input, output)
        .await
        .map(drop)
}

/// Like [`serve_mcp`], but answers the client while `start` makes the tools. The model is told of
/// `expected_network` meanwhile, unless that is `None`.
///
/// Clients allow only seconds for the handshake, and a pull or a large workspace takes longer. A tool call waits for
/// the start. If the client leaves first, with no call waiting, `start` is dropped.
///
/// # Errors
///
/// The error of `start`, and those of [`serve_mcp`].
pub async fn serve_mcp_while_starting(
    start: impl Future<Output = Result<Tools>>,
    expected_network: Option<Network>,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
) -> Result<SessionEnd> {
    let shared = Arc::new(Shared::new(expected_network));
    let _cancel_on_drop = shared.cancel_calls.clone().drop_guard();
    let input_ended = Arc::new(SetOnce::new());
    let input = EofDetector {
        input,
        delay: Some(Box::pin(Arc::clone(&shared).wait_until_no_call_awaits_the_start())),
        has_ended: false,
        ended: Arc::clone(&input_ended),
    };
    let mut start = pin!(async {
        let tools = start.await;
        let outcome = tools.as_ref().map_err(ToString::to_string).cloned();
        shared.tools.set(outcome).ok();
        tools.map(drop)
    });
    let has_started = timeout(HANDSHAKE_DELAY, &mut start).await.ok().transpose()?.is_some();

    let fail_with_the_start = async {
        if !has_started && let Err(error) = start.await {
            sleep(LAST_REPLIES_DELAY).await;
            return Err(error);
        }
        std::future::pending().await
    };
    let cancel_after_eof = async {
        input_ended.wait().await;
        sleep(GRACE_PERIOD).await;
        shared.cancel_calls.cancel();
        std::future::pending().await
    };
    let served = tokio::select! {
        served = answer_requests(Handler(Arc::clone(&shared)), input, output) => served,
        failure = fail_with_the_start => failure,
        never = cancel_after_eof => never,
    };
    shared.cancel_calls.cancel();
    shared.calls.close();
    shared.calls.wait().await;
    let client_left_at = input_ended.get().copied().unwrap_or_else(Instant::now);
    served.map(|()| SessionEnd { client_left_at })
}

async fn answer_requests(
    handler: Handler,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
) -> Result<()> {
    let service = match handler.serve((input, output)).await {
        Ok(service) => service,
        Err(ServerInitializeError::ConnectionClosed(_)) => return Ok(()),
        Err(cause) => {
            let message = format!("the MCP client did not start as it should: {cause}");
            return Err(Error::new(ErrorKind::Protocol, message));
        }
    };
    let served = service.waiting().await;
    served
        .map(drop)
        .map_err(|cause| Error::io("the MCP server was interrupted", cause.into()))
}

/// A reader that sets `ended` when `input` reaches its end or fails.
struct EofDetector<R> {
    input: R,
    /// The end is passed on only after this. A script that pipes its requests in has left before the sandbox starts,
    /// and still gets its answers.
    delay: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    has_ended: bool,
    ended: Arc<SetOnce<Instant>>,
}

impl<R: AsyncRead + Unpin> AsyncRead for EofDetector<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        if !self.has_ended {
            let capacity = buffer.remaining();
            let read = std::task::ready!(Pin::new(&mut self.input).poll_read(cx, buffer));
            if read.is_ok() && (capacity == 0 || buffer.remaining() < capacity) {
                return Poll::Ready(read);
            }
            self.has_ended = true;
        }
        if let Some(delay) = &mut self.delay {
            std::task::ready!(delay.as_mut().poll(cx));
            self.delay = None;
            self.ended.set(Instant::now()).ok();
        }
        Poll::Ready(Ok(()))
    }
}
