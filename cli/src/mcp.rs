//! `mcp`: serves a new sandbox's tools to one MCP client, over stdin and stdout.

use std::time::{Duration, Instant};

use sandkit::tools::Tools;
use sandkit::tools::internal::OTHER_PROCESS;
use sandkit::{Capability, ErrorKind, Records, Result, Sandbox};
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
    let spec = config::for_one_command(config::spec_from(choice, &args.start, args.spec).await?)?;
    let may_inherit_network = spec.get_snapshot().is_some() || spec.get_archive().is_some();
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

/// Never returns. Once the sandbox has ended, the tools' results report that.
async fn keep_renewing_lifetime(sandbox: &Sandbox) -> Result<u8> {
    renew_until_the_maximum(RENEWAL_INTERVAL, async || {
        sandbox.extend_lifetime(RENEWED_LIFETIME).await.map(drop)
    })
    .await;
    print::note("the sandbox will end within an hour, at the backend's `max_lifetime`");
    std::future::pending().await
}

/// Calls `renew` at each `interval`, until the backend allows no longer lifetime. Any other failure may pass.
async fn renew_until_the_maximum(interval: Duration, mut renew: impl AsyncFnMut() -> Result<()>) {
    loop {
        tokio::time::sleep(interval).await;
        match renew().await {
            Err(error) if error.kind() == ErrorKind::LimitExceeded => return,
            Err(error) => print::note(error),
            Ok(()) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use sandkit::Error;

    use super::*;

    #[tokio::test]
    async fn renewals_outlast_an_outage_and_stop_at_the_backends_maximum() {
        let mut failures = [Some(ErrorKind::Unreachable), None, Some(ErrorKind::LimitExceeded)].into_iter();
        let renew = async || match failures.next().expect("no renewal after the maximum") {
            Some(kind) => Err(Error::new(kind, "refused")),
            None => Ok(()),
        };
        renew_until_the_maximum(Duration::ZERO, renew).await;
        assert_eq!(failures.len(), 0);
    }
}
