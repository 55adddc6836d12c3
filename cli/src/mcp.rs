//! `mcp`: serves a new sandbox's tools to one MCP client, over stdin and stdout.

use std::time::Duration;

use futures_util::TryFutureExt;
use sandkit::tools::Tools;
use sandkit::{Capability, Result, Sandbox};

use crate::args::McpArgs;
use crate::backends::BackendChoice;
use crate::checkout::SpawnedSandbox;
use crate::{config, print, signals};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(5 * 60);
const RENEWED_LIFETIME: Duration = Duration::from_secs(60 * 60);

pub(crate) async fn mcp(choice: &BackendChoice, args: McpArgs) -> Result<u8> {
    let spec = config::spec_from(args.start.from, args.spec)?;
    let has_fixed_lifetime = spec.sets_lifetime();
    // The sandbox is kept outside the future that an interrupt drops, so that the teardown below still runs.
    let mut spawned = None;
    let code = signals::unless_interrupted(async {
        let new_sandbox = SpawnedSandbox::spawn(choice, spec, args.start.workspace).await?;
        let spawned @ SpawnedSandbox { sandbox, checkout } = &*spawned.insert(new_sandbox);
        let mut tools = match checkout {
            Some(checkout) => Tools::in_workspace(checkout).await?,
            None => Tools::new(sandbox).await?,
        };
        if let Some(output_cap) = args.output_cap {
            tools = tools.output_cap(output_cap)?;
        }
        print::note(format_args!("serving {} over MCP on stdin and stdout", sandbox.id()));
        let should_renew = !has_fixed_lifetime && sandbox.capabilities().supports(Capability::Lifetime);
        let serve = sandkit_mcp::serve_mcp(tools, tokio::io::stdin(), tokio::io::stdout());
        tokio::select! {
            code = spawned.within_lifetime(serve.map_ok(|()| 0)) => code,
            never = keep_renewing_lifetime(sandbox), if should_renew => never,
        }
    })
    .await;
    SpawnedSandbox::end_after(spawned, code).await
}

/// Never returns. A hosted service may refuse more time, and the tools' results then report that the sandbox has ended.
async fn keep_renewing_lifetime(sandbox: &Sandbox) -> Result<u8> {
    loop {
        tokio::time::sleep(RENEWAL_INTERVAL).await;
        if let Err(error) = sandbox.extend_lifetime(RENEWED_LIFETIME).await {
            print::note(error);
        }
    }
}
