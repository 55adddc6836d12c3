//! A sandbox gets at least the memory and CPUs that its spec asks for, and says so if it got more.

use sandkit_core::{ByteSize, Capability, Fork, Sandbox, SnapshotKind, Spec};

use crate::assertions::{ensure, ensure_eq};
use crate::context::{Checked, Context};
use crate::workload::run_shell;

checks! {
    it_is_at_least_what_was_asked [Sizing],
    a_clone_inherits_it [Sizing, FilesSnapshot],
}

/// Few services offer exactly this much, so most must round.
const MEMORY: ByteSize = ByteSize::mib(600);
const CPUS: f64 = 0.75;

fn sized_spec(cx: &Context) -> Spec {
    cx.spec().memory(MEMORY).cpus(CPUS)
}

async fn it_is_at_least_what_was_asked(cx: Context) -> Checked {
    let sandbox = cx.spawn(sized_spec(&cx)).await?;
    expect_the_size(&cx, &sandbox).await?;
    run_shell(&sandbox, "python3 -c 'b\"x\" * 300 * 2**20'").await?;
    Ok(())
}

async fn a_clone_inherits_it(cx: Context) -> Checked {
    let source = cx.spawn(sized_spec(&cx)).await?;
    for clone in cx.fork(&source, 1, Fork::new().kind(SnapshotKind::Files)).await? {
        expect_the_size(&cx, &clone).await?;
    }
    Ok(())
}

async fn expect_the_size(cx: &Context, sandbox: &Sandbox) -> Checked {
    let info = sandbox.info().await?;
    ensure_eq((info.limits.memory, info.limits.cpus), (Some(MEMORY), Some(CPUS)))?;
    if cx.supports(Capability::MemoryLimit) && cx.supports(Capability::CpuLimit) {
        // The group `limits` shows that such a backend gives exactly the size.
        return Ok(());
    }
    let given = (info.default_limits.memory, info.default_limits.cpus);
    ensure(
        given.0 >= Some(MEMORY) && given.1 >= Some(CPUS),
        format!("the machine has only {given:?}"),
    )?;
    let says_rounded = info.caveats.iter().any(|caveat| caveat.name() == "rounded_size");
    ensure_eq(says_rounded, given != (Some(MEMORY), Some(CPUS)))
}
