//! Serves a sandbox's tools over the Model Context Protocol.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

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
const LAST_ANSWERS: Duration = Duration::from_secs(1);

/// Serves `tools` to one MCP client, over the two halves of its stdio transport, until it leaves.
///
/// A call that the client cancels kills its command. So does the client's leaving, or dropping the future.
pub async fn serve_mcp(
    tools: Tools,
    input: impl AsyncRead + Send + Unpin + 'static,
    output: impl AsyncWrite + Send + Unpin + 'static,
) -> Result<()> {
    let (left, calls) = (CancellationToken::new(), TaskTracker::new());
    let _leaving = left.clone().drop_guard();
    let handler = Handler {
        tools,
        left: left.clone(),
        calls: calls.clone(),
    };
    let input_ended = CancellationToken::new();
    let service = match handler
        .serve((
            Watched {
                input,
                ended: input_ended.clone(),
            },
            output,
        ))
        .await
    {
        Ok(service) => service,
        Err(ServerInitializeError::ConnectionClosed(_)) => return Ok(()),
        Err(cause) => {
            return Err(Error::new(
                ErrorKind::Protocol,
                format!("the MCP client did not start as it should: {cause}"),
            ));
        }
    };
    let hurry = async {
        input_ended.cancelled().await;
        tokio::time::sleep(LAST_ANSWERS).await;
        left.cancel();
        std::future::pending().await
    };
    let served = tokio::select! {
        served = service.waiting() => served,
        never = hurry => never,
    };
    left.cancel();
    calls.close();
    calls.wait().await;
    served
        .map(drop)
        .map_err(|cause| Error::io("the MCP server was interrupted", cause.into()))
}

struct Handler {
    tools: Tools,
    left: CancellationToken,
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
            self.tools.definitions().into_iter().map(describe).collect(),
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let _in_flight = self.calls.token();
        let call = self
            .tools
            .call(&request.name, request.arguments.map_or(Value::Null, Value::Object));
        let output = self
            .left
            .run_until_cancelled(context.ct.run_until_cancelled(call))
            .await
            .flatten();
        let output = output.ok_or_else(|| ErrorData::internal_error("the call was cancelled", None))?;
        let content = vec![ContentBlock::text(output.text)];
        Ok(if output.is_error {
            CallToolResult::error(content)
        } else {
            CallToolResult::success(content)
        }
        .into())
    }
}

fn describe(tool: ToolDefinition) -> Tool {
    let hints = ToolAnnotations::new()
        .read_only(tool.read_only)
        .destructive(tool.destructive)
        .open_world(tool.open_world);
    let schema = tool.input_schema.as_object().cloned().unwrap_or_default();
    Tool::new(tool.name, tool.description, schema).with_annotations(hints)
}

/// Tells when the input has ended.
struct Watched<R> {
    input: R,
    ended: CancellationToken,
}

impl<R: AsyncRead + Unpin> AsyncRead for Watched<R> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<std::io::Result<()>> {
        let room = buffer.remaining();
        let read = std::task::ready!(Pin::new(&mut self.input).poll_read(cx, buffer));
        if room > 0 && buffer.remaining() == room {
            self.ended.cancel();
        }
        Poll::Ready(read)
    }
}
