//! Answers an MCP client's requests, also before the sandbox has started.

use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig, Tool, ToolAnnotations,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, Peer, RoleServer, ServerHandler};
use sandkit_core::Network;
use sandkit_tools::internal::{definitions_before_start, instructions_before_start, is_tool};
use sandkit_tools::{ToolDefinition, Tools};
use serde_json::Value;
use tokio::sync::SetOnce;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// Clients give up on a silent call after a minute or less, and show the progress to their users.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
/// How long `tools/list` waits for the sandbox, whose list is exact. Some clients count it as part of the handshake.
const LIST_DELAY: Duration = Duration::from_secs(1);
/// How long a request that has been read may take to reach its handler.
const DISPATCH_DELAY: Duration = Duration::from_millis(100);

/// What the handler shares with the session around it.
pub(crate) struct Shared {
    /// The tools, or why the sandbox did not start.
    pub(crate) tools: SetOnce<Result<Tools, String>>,
    expected_network: Option<Network>,
    pub(crate) cancel_calls: CancellationToken,
    pub(crate) calls: TaskTracker,
}

impl Shared {
    pub(crate) fn new(expected_network: Option<Network>) -> Self {
        Self {
            tools: SetOnce::new(),
            expected_network,
            cancel_calls: CancellationToken::new(),
            calls: TaskTracker::new(),
        }
    }

    pub(crate) async fn wait_until_no_call_awaits_the_start(self: Arc<Self>) {
        while timeout(DISPATCH_DELAY, self.tools.wait()).await.is_err() && !self.calls.is_empty() {}
    }

    fn started_tools(&self) -> Option<&Tools> {
        self.tools.get()?.as_ref().ok()
    }

    /// Tells the client to list the tools again, if the started sandbox lacks any of the `listed` ones.
    async fn announce_shorter_list(self: Arc<Self>, listed: usize, client: Peer<RoleServer>) {
        let started = self.cancel_calls.run_until_cancelled(self.tools.wait()).await;
        if matches!(started, Some(Ok(tools)) if tools.definitions().len() != listed) {
            client.notify_tool_list_changed().await.ok();
        }
    }

    /// MCP makes an unknown tool an error of the protocol. A tool that this backend lacks is refused to the model instead.
    fn require_known_tool(&self, name: &str) -> Result<(), ErrorData> {
        if is_tool(name) {
            return Ok(());
        }
        let offered = self
            .started_tools()
            .map_or_else(|| definitions_before_start(None), Tools::definitions);
        let names = Vec::from_iter(offered.into_iter().map(|tool| tool.name));
        let message = format!("there is no such tool as {name:?}: use one of {}", names.join(", "));
        Err(ErrorData::invalid_params(message, None))
    }

    async fn call(&self, request: &CallToolRequestParams) -> CallToolResult {
        let tools = match self.tools.wait().await {
            Ok(tools) => tools,
            Err(cause) => {
                let text = format!("Error: the sandbox did not start: {cause}\nWhat to try: tell the user");
                return CallToolResult::error(vec![ContentBlock::text(text)]);
            }
        };
        let arguments = request.arguments.clone().map_or(Value::Null, Value::Object);
        let output = tools.call(&request.name, arguments).await;
        let mut content = vec![ContentBlock::text(output.text)];
        for image in output.images {
            content.push(ContentBlock::image(
                BASE64_STANDARD.encode(image.data),
                image.media_type,
            ));
        }
        if output.is_error {
            CallToolResult::error(content)
        } else {
            CallToolResult::success(content)
        }
    }

    /// Never returns. The progress is the seconds so far, since nobody knows the total.
    async fn keep_reporting_progress<T>(&self, tool: &str, context: &RequestContext<RoleServer>) -> T {
        let Some(token) = context.meta.get_progress_token() else {
            return std::future::pending().await;
        };
        let started = Instant::now();
        loop {
            sleep(PROGRESS_INTERVAL).await;
            let message = match self.tools.get() {
                Some(_) => format!("`{tool}` is running"),
                None => "the sandbox is starting".into(),
            };
            let progress = ProgressNotificationParam::new(token.clone(), started.elapsed().as_secs_f64().floor());
            context.peer.notify_progress(progress.with_message(message)).await.ok();
        }
    }
}

pub(crate) struct Handler(pub(crate) Arc<Shared>);

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        let instructions = match self.0.started_tools() {
            Some(tools) => tools.instructions(),
            None => instructions_before_start(self.0.expected_network.as_ref()),
        };
        ServerConfig::new(
            ServerCapabilities::builder()
                .enable_tools()
                .enable_tool_list_changed()
                .build(),
        )
        .with_server_info(Implementation::new("sandkit", env!("CARGO_PKG_VERSION")))
        .with_instructions(instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let definitions = match timeout(LIST_DELAY, self.0.tools.wait()).await {
            Ok(Ok(tools)) => tools.definitions(),
            _ => {
                let all = definitions_before_start(self.0.expected_network.as_ref());
                tokio::spawn(Arc::clone(&self.0).announce_shorter_list(all.len(), context.peer));
                all
            }
        };
        Ok(ListToolsResult::with_all_items(
            definitions.into_iter().map(to_mcp_tool).collect(),
        ))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        self.0.require_known_tool(&request.name)?;
        let _in_flight = self.0.calls.token();
        let started = Instant::now();
        let result = tokio::select! {
            biased;
            () = self.0.cancel_calls.cancelled() => None,
            () = context.ct.cancelled() => None,
            result = self.0.call(&request) => Some(result),
            never = self.0.keep_reporting_progress(&request.name, &context) => never,
        };
        let Some(result) = result else {
            tracing::debug!(tool = ?request.name, elapsed = ?started.elapsed(), "a tool call was cancelled");
            return Err(ErrorData::internal_error("the call was cancelled", None));
        };
        let failed = result.is_error == Some(true);
        tracing::debug!(tool = ?request.name, failed, elapsed = ?started.elapsed(), "called a tool");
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
