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
//! The crate `rmcp` speaks the protocol. This crate passes each call to [`Tools::call`], and cancels the calls in
//! flight when the client leaves.

#![forbid(unsafe_code)]

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_tools::{ToolDefinition, Tools};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// How long calls may go on once the input has ended. Clients soon kill a server that stays.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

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
    let cancel_calls = CancellationToken::new();
    let calls = TaskTracker::new();
    let _cancel_on_drop = cancel_calls.clone().drop_guard();
    let handler = Handler {
        tools,
        cancel_calls: cancel_calls.clone(),
        calls: calls.clone(),
    };
    let input_ended = CancellationToken::new();
    let input = EofDetector {
        input,
        ended: input_ended.clone(),
    };
    let service = match handler.serve((input, output)).await {
        Ok(service) => service,
        Err(ServerInitializeError::ConnectionClosed(_)) => return Ok(()),
        Err(cause) => {
            return Err(Error::new(
                ErrorKind::Protocol,
                format!("the MCP client did not start as it should: {cause}"),
            ));
        }
    };
    let cancel_after_eof = async {
        input_ended.cancelled().await;
        tokio::time::sleep(GRACE_PERIOD).await;
        cancel_calls.cancel();
        std::future::pending().await
    };
    let served = tokio::select! {
        served = service.waiting() => served,
        never = cancel_after_eof => never,
    };
    cancel_calls.cancel();
    calls.close();
    calls.wait().await;
    served
        .map(drop)
        .map_err(|cause| Error::io("the MCP server was interrupted", cause.into()))
}

struct Handler {
    tools: Tools,
    cancel_calls: CancellationToken,
    calls: TaskTracker,
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sandkit", env!("CARGO_PKG_VERSION")))
            .with_instructions(self.tools.instructions())
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(
            self.tools.definitions().into_iter().map(to_mcp_tool).collect(),
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let _in_flight = self.calls.token();
        let started = Instant::now();
        let call = self
            .tools
            .call(&request.name, request.arguments.map_or(Value::Null, Value::Object));
        let output = self
            .cancel_calls
            .run_until_cancelled(context.ct.run_until_cancelled(call))
            .await
            .flatten();
        let Some(output) = output else {
            tracing::debug!(tool = ?request.name, elapsed = ?started.elapsed(), "a tool call was cancelled");
            return Err(ErrorData::internal_error("the call was cancelled", None));
        };
        tracing::debug!(tool = ?request.name, failed = output.is_error, elapsed = ?started.elapsed(), "called a tool");
        let content = vec![ContentBlock::text(output.text)];
        let result = if output.is_error {
            CallToolResult::error(content)
        } else {
            CallToolResult::success(content)
        };
        Ok(result.into())
    }
}

fn to_mcp_tool(tool: ToolDefinition) -> Tool {
    let hints = ToolAnnotations::new()
        .read_only(tool.read_only)
        .destructive(tool.destructive)
        .open_world(tool.open_world);
    let schema = tool.input_schema.as_object().cloned().unwrap_or_default();
    Tool::new(tool.name, tool.description, schema).with_annotations(hints)
}

/// A reader that cancels `ended` when `input` reaches its end or fails.
struct EofDetector<R> {
    input: R,
    ended: CancellationToken,
}

impl<R: AsyncRead + Unpin> AsyncRead for EofDetector<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        let capacity = buffer.remaining();
        let read = std::task::ready!(Pin::new(&mut self.input).poll_read(cx, buffer));
        if capacity > 0 && buffer.remaining() == capacity {
            self.ended.cancel();
        }
        Poll::Ready(read)
    }
}
