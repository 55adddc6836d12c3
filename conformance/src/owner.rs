//! A second process that owns sandboxes, so that checks can see what its death does.

use std::process::Stdio;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use sandkit_core::{Capability, Command};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Child;

use crate::Suite;
use crate::context::{Checked, Context, Stop, fail};

/// Holds `RUN_ID` or `RUN_ID detached` in the copy that plays the owner.
const ROLE: &str = "SANDKIT_CONFORMANCE_OWNER";
const READY: &str = "the owner is ready";

pub(crate) const SANDBOXES: usize = 3;
/// Long enough for all of the sandboxes to start, with their routers, on a busy machine.
pub(crate) const DETACHED_LIFETIME: Duration = Duration::from_secs(16);

/// Starts a copy of this program, and waits until it has spawned its sandboxes.
pub(crate) async fn start(context: &Context, detached: bool) -> Checked<Child> {
    if !context.suite.can_rerun {
        return Err(Stop::Skipped(
            "it needs a second process: see `Suite::rerun_as_owner`".into(),
        ));
    }
    let mut owner = tokio::process::Command::from(sandkit_support::invocation::rerun_command()?)
        .env(
            ROLE,
            format!("{}{}", context.run_id, if detached { " detached" } else { "" }),
        )
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    let mut lines = BufReader::new(owner.stdout.take().ok_or_else(|| fail("no pipe to the owner"))?).lines();
    let mut said = String::new();
    while let Some(line) = lines.next_line().await? {
        if line == READY {
            return Ok(owner);
        }
        said += &line;
    }
    Err(fail(format!("the owner did not get ready: {said}")))
}

/// Has the owner end by itself, without a teardown: `exit` or `panic`.
pub(crate) async fn tell(mut owner: Child, order: &str) -> Checked {
    owner
        .stdin
        .take()
        .ok_or_else(|| fail("no pipe to the owner"))?
        .write_all(order.as_bytes())
        .await?;
    owner.wait().await?;
    Ok(())
}

/// In the copy, plays the owner and never returns.
pub(crate) async fn play_if_asked(suite: &Suite) {
    let Ok(role) = std::env::var(ROLE) else { return };
    let holding = async {
        let mut context = Context::new(suite.clone())?;
        context.run_id = role.trim_end_matches(" detached").to_owned();
        let spec = if context.run_id == role {
            context.spec()
        } else {
            context
                .spec()
                .detached()
                .lifetime(context.scaled_time(DETACHED_LIFETIME))
        };
        // Members of a group may end by another mechanism, so all but the first are members.
        let spec_of = |index: usize| match index {
            1.. if context.supports(Capability::Groups) => {
                spec.clone().group(&context.run_id).hostname(format!("m{index}"))
            }
            _ => spec.clone(),
        };
        let ready_count = &AtomicUsize::new(0);
        let hold = async |index| {
            let sandbox = context.spawn(spec_of(index)).await?;
            sandbox.exec(Command::shell("sleep 600 &")).await?;
            ready_count.fetch_add(1, Ordering::Relaxed);
            // Under a service's rate limit, the first sandbox could expire while the last waits to be created.
            while spec.is_detached() && ready_count.load(Ordering::Relaxed) < SANDBOXES {
                sandbox.extend_lifetime(spec.get_lifetime()).await?;
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
            Checked::Ok(())
        };
        futures_util::future::try_join_all((0..SANDBOXES).map(hold)).await?;
        println!("{READY}");
        let order = tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await??;
        assert!(order != "panic", "the owner was told to panic");
        Ok::<_, Stop>(context)
    };
    let held = holding.await;
    if let Err(failure) = &held {
        println!("{failure:?}");
    }
    std::process::exit(0)
}
