//! `mcp`.

use std::time::Duration;

use clap::Args;
use sandkit::tools::Tools;
use sandkit::{ByteSize, Capability, Result, Sandbox};

use crate::args::{SpecArgs, StartArgs};
use crate::checkout::Started;
use crate::lifecycle::Choice;
use crate::{config, print, signals};

#[derive(Debug, Args)]
#[command(
    after_help = "The flags fix the sandbox, and no tool can widen it. Without --lifetime, it lasts while the client stays."
)]
pub(crate) struct McpArgs {
    /// The most bytes in a tool's result, from 4KiB to 8MiB
    #[arg(long, value_name = "32KiB")]
    output_cap: Option<ByteSize>,
    #[command(flatten)]
    start: StartArgs,
    #[command(flatten)]
    spec: SpecArgs,
}

pub(crate) async fn mcp(
    backend: &Choice,
    McpArgs {
        output_cap,
        start,
        spec,
    }: McpArgs,
) -> Result<u8> {
    let spec = config::spec_from(start.from, spec)?;
    let (has_lifetime, mut started) = (spec.sets_lifetime(), None);
    let code = signals::unless_interrupted(async {
        let Started { sandbox, checkout } = started.insert(Started::spawn(backend, spec, start.workspace).await?);
        let tools = match checkout {
            Some(checkout) => Tools::in_workspace(checkout).await?,
            None => Tools::new(sandbox).await?,
        };
        let tools = output_cap.into_iter().try_fold(tools, Tools::output_cap)?;
        print::note(format_args!("serving {} over MCP on stdin and stdout", sandbox.id()));
        tokio::select! {
            served = sandkit_gateway::serve_mcp(tools, tokio::io::stdin(), tokio::io::stdout()) => served.map(|()| 0),
            never = keep_alive(sandbox), if !has_lifetime && sandbox.capabilities().supports(Capability::Lifetime) => never,
        }
    })
    .await;
    Started::end_after(started, code).await
}

/// Never ends. A service may refuse more time, and then the tools tell of the sandbox's end.
async fn keep_alive(sandbox: &Sandbox) -> Result<u8> {
    loop {
        tokio::time::sleep(Duration::from_secs(300)).await;
        if let Err(error) = sandbox.extend_lifetime(Duration::from_secs(3600)).await {
            print::note(error);
        }
    }
}
