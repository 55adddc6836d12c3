//! `mcp`: serves a new sandbox's tools to one MCP client, over stdin and stdout.

use std::time::{Duration, Instant};

use sandkit::tools::Tools;
use sandkit::tools::internal::OTHER_PROCESS;
use sandkit::{Capability, Records, Result, Sandbox};
use tokio::sync::SetOnce;

use crate::args::McpArgs;
use crate::backends::{self, BackendChoice};
use crate::checkout::SpawnedSandbox;
use crate::{config, print, signals};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(5 * 60);
const RENEWED_LIFETIME: Duration = Duration::from_secs(60 * 60);
/// Clients kill a server 2 seconds after they have closed its input, or have sent SIGTERM.
const TIME_TO_EXIT: Duration = Duration::from_millis(1600);
/// The record's diff must leave time for the teardown after it.
const RECORD_DIFF_TIMEOUT: Duration = Duration::from_millis(700);

pub(crate) async fn mcp(choice: &BackendChoice, args: McpArgs) -> Result<u8> {
    let may_inherit_network = args.start.from.is_some();
    let spec = config::for_one_command(config::spec_from(args.start.from, args.spec)?)?;
    let network = (spec.sets_network() || !may_inherit_network).then(|| spec.get_network());
    // The sandbox is kept outside the future that an interrupt drops, so that the teardown below still runs.
    let spawned = SetOnce::new();
    let start = async {
        let with_short_diff = |records: Records| records.diff_timeout(RECORD_DIFF_TIMEOUT);
        let backend = backends::recorded_with(choice.open().await?, with_short_diff)?;
        let new_sandbox = SpawnedSandbox::spawn_on(&backend, choice, spec.clone(), args.start.workspace).await?;
        spawned.set(new_sandbox).ok();
        let SpawnedSandbox { sandbox, checkout } = spawned.wait().await;
        let mut tools = match checkout {
            Some(checkout) => Tools::in_workspace(checkout).await?,
            None => Tools::new(sandbox).await?,
        };
        if let Some(output_cap) = args.output_cap {
            tools = tools.output_cap(output_cap)?;
        }
        print::note(format_args!("serving {} over MCP on stdin and stdout", sandbox.id()));
        Ok(tools)
    };
    let until_lifetime_ends = async {
        let spawned: &SpawnedSandbox = spawned.wait().await;
        if !spec.sets_lifetime() && spawned.sandbox.capabilities().supports(Capability::Lifetime) {
            spawned.within_lifetime(keep_renewing_lifetime(&spawned.sandbox)).await
        } else {
            spawned.within_lifetime(std::future::pending()).await
        }
    };
    let mut client_left_at = None;
    let code = signals::unless_interrupted(async {
        tokio::select! {
            end = sandkit_mcp::serve_mcp_while_starting(start, network, tokio::io::stdin(), tokio::io::stdout()) => {
                client_left_at = Some(end?.client_left_at);
                Ok(0)
            }
            failure = until_lifetime_ends => failure,
        }
    })
    .await;
    let deadline = client_left_at.unwrap_or_else(Instant::now) + TIME_TO_EXIT;
    let spawned = spawned.into_inner().map(|spawned| spawned.for_call(OTHER_PROCESS));
    if spawned.is_none() {
        signals::wait_for_clean_up_at_exit();
    }
    signals::exit_by(deadline);
    SpawnedSandbox::end_by(spawned, code, Some(deadline)).await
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
