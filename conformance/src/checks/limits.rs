//! The limits on memory, CPU, processes and disk are enforced. Every workload here is itself bounded, so a backend
//! that ignores a limit does not harm the host.

use std::time::Duration;

use sandkit_core::{ByteSize, Command, ErrorKind, Outcome, Sandbox, Signal, Spec};

use crate::assertions::{ensure, ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};
use crate::workload::{python, read_until, run_shell, shell_succeeds};

checks! {
    a_memory_kill_is_told_apart [MemoryLimit, NativePrograms],
    a_memory_hog_does_not_take_the_sandbox_down [MemoryLimit, NativePrograms],
    a_shell_that_outgrows_its_memory_ends_alone [MemoryLimit],
    cpu_time_is_capped [CpuLimit],
    processes_are_capped [ProcessLimit],
    a_sandbox_full_of_processes_recovers [ProcessLimit, Processes],
    several_users_share_the_process_limit [ProcessLimit, SeveralUsers],
    disk_use_is_capped [DiskLimit],
    a_neighbour_answers_at_the_memory_limit [MemoryLimit, Processes],
    a_neighbour_answers_at_the_cpu_limit [CpuLimit, Processes],
    a_neighbour_answers_at_the_process_limit [ProcessLimit, Processes],
    a_neighbour_answers_at_the_disk_limit [DiskLimit, Processes],
}

const MEMORY_LIMIT: ByteSize = ByteSize::mib(128);
/// Allocates 512 MiB, which is over [`MEMORY_LIMIT`].
pub(super) const MEMORY_HOG: &str = "python3 -c 'b\"x\" * 2**29'";
/// Allocates 32 MiB, which is within [`MEMORY_LIMIT`].
const SMALL_ALLOCATION: &str = "python3 -c 'b\"x\" * 2**25'";

async fn a_memory_kill_is_told_apart(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().memory(MEMORY_LIMIT)).await?;
    ensure_eq(sandbox.info().await?.limits.memory, Some(MEMORY_LIMIT))?;
    for (line, outcome) in [
        (SMALL_ALLOCATION, Outcome::Exited(0)),
        (&format!("exec {MEMORY_HOG}"), Outcome::OutOfMemory),
        (&format!("{MEMORY_HOG}; exit $?"), Outcome::OutOfMemory),
        // The OOM killer does act here, but that must not be reported as the cause of the next two outcomes.
        (&format!("{MEMORY_HOG}; true"), Outcome::Exited(0)),
        ("exit 137", Outcome::Exited(137)),
        ("kill -9 $$", Outcome::Signalled(Signal::KILL)),
    ] {
        ensure_eq(
            (line, sandbox.exec(Command::shell(line)).await?.outcome),
            (line, outcome),
        )?;
    }
    ensure_eq(
        sandbox
            .exec(Command::shell("sleep 600").timeout(Duration::from_millis(100)))
            .await?
            .outcome,
        Outcome::TimedOut,
    )
}

async fn a_memory_hog_does_not_take_the_sandbox_down(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().memory(MEMORY_LIMIT)).await?;
    sandbox.files().write("kept", "still here").await?;
    let background_pid = run_shell(&sandbox, "sleep 600 & echo $!").await?;
    run_shell(&sandbox, SMALL_ALLOCATION).await?;
    ensure_eq(shell_succeeds(&sandbox, MEMORY_HOG).await?, false)?;
    ensure_eq(
        shell_succeeds(&sandbox, "head -c 200000000 /dev/zero >/dev/shm/large").await?,
        false,
    )?;
    run_shell(&sandbox, "rm /dev/shm/large").await?;
    ensure_eq(sandbox.files().read_text("kept").await?, "still here")?;
    ensure_eq(
        run_shell(&sandbox, &format!("kill -0 {} && echo ok", background_pid.trim())).await?,
        "ok\n",
    )
}

async fn a_shell_that_outgrows_its_memory_ends_alone(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().memory(MEMORY_LIMIT)).await?;
    ensure_eq(sandbox.info().await?.limits.memory, Some(MEMORY_LIMIT))?;
    sandbox.files().write("kept", "still here").await?;
    let double_a_string = |times| format!("text=x; for _ in $(seq {times}); do text=$text$text; done");
    for (line, outcome) in [
        (&*double_a_string(20), Outcome::Exited(0)),
        (&double_a_string(29), Outcome::OutOfMemory),
        ("exit 137", Outcome::Exited(137)),
    ] {
        ensure_eq(
            (line, sandbox.exec(Command::shell(line)).await?.outcome),
            (line, outcome),
        )?;
    }
    ensure_eq(run_shell(&sandbox, "cat kept").await?, "still here")
}

/// Busy-loops for 3 s, and sets `share` to the fraction of that time in which it was on a CPU.
///
/// A gap between two clock readings counts as running time only if it is under `smooth`. That threshold comes from
/// this machine's median gap, since a wider one would count the short time slices of other processes too.
const CPU_SHARE_SCRIPT: &str = "import time
ticks = [time.monotonic() for _ in range(1001)]
smooth = max(5e-6, 20 * sorted(after - before for before, after in zip(ticks, ticks[1:]))[500])
start = last = time.monotonic(); running = 0
while last - start < 3:
    now = time.monotonic()
    if now - last < smooth: running += now - last
    last = now
share = running / (last - start)";

async fn cpu_time_is_capped(cx: Context) -> Checked {
    let script = format!("{CPU_SHARE_SCRIPT}\nprint(share)");
    let sandbox = cx.spawn(cx.spec().cpus(0.1)).await?;
    let share: f64 = expect_success(sandbox.exec(python(&script)).await?)?.trim().parse()?;
    ensure(share > 0.0, "the loop measured no running time")?;
    ensure(
        share < 0.13,
        format!("it used {share:.2} of a core, with a limit of 0.1"),
    )
}

/// Forks up to 100 children that sleep, and prints how many forks succeeded.
const FORK_SCRIPT: &str = "import os, time
count = 0
try:
    while count < 100:
        if os.fork() == 0: time.sleep(600); os._exit(0)
        count += 1
except OSError: pass
print(count, flush=True)";

async fn processes_are_capped(cx: Context) -> Checked {
    expect_at_most_32_processes(&cx.spawn(cx.spec().pids(32)).await?).await
}

/// Fails unless the sandbox allows at least 16 processes, and fewer than 32.
pub(super) async fn expect_at_most_32_processes(sandbox: &Sandbox) -> Checked {
    let count: u32 = expect_success(sandbox.exec(python(FORK_SCRIPT)).await?)?
        .trim()
        .parse()?;
    ensure(
        (16..32).contains(&count),
        format!("it made {count} processes, with a limit of 32"),
    )
}

async fn a_sandbox_full_of_processes_recovers(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().pids(32)).await?;
    let forker = sandbox
        .start(python(&format!("{FORK_SCRIPT}\ntime.sleep(600)")))
        .await?;
    read_until(&mut forker.output(), "\n").await?;
    ensure_eq(
        sandbox.exec(Command::new("true")).await?.outcome,
        Outcome::NotStarted(sandkit_core::NotStarted::NoResources),
    )?;
    sandbox.files().write("served", "even now").await?;
    forker.kill().await?;
    ensure_eq(run_shell(&sandbox, "cat served").await?, "even now")
}

async fn several_users_share_the_process_limit(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().pids(32)).await?;
    let fork_20 = FORK_SCRIPT.replace("count < 100", "count < 20");
    let first_user = sandbox.exec(python(&fork_20).user("71")).await?;
    let forked: u32 = expect_success(first_user)?.trim().parse()?;
    ensure(
        forked >= 16,
        format!("the first user could make only {forked} processes"),
    )?;
    // These users run into the limit, so their commands may fail in any way.
    for user in ["72", "73"] {
        sandbox.exec(python(&fork_20).user(user)).await?;
    }
    let count = || async {
        let listed = sandbox.files().list("/proc").await?;
        Checked::Ok(
            listed
                .iter()
                .filter(|entry| entry.path.to_string().parse::<u32>().is_ok())
                .count(),
        )
    };
    // Up to 5 more are sandkit's own: the agent and the reapers. A count of 0 would mean that `/proc` shows nothing.
    cx.wait_until("the processes to be within the limit", || async {
        Ok((1..=32 + 5).contains(&count().await?))
    })
    .await
}

async fn disk_use_is_capped(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().disk(ByteSize::mib(64))).await?;
    ensure_eq(
        shell_succeeds(&sandbox, "head -c 200000000 /dev/urandom >large").await?,
        false,
    )?;
    expect_error(
        sandbox.files().write("more", vec![1; 32 << 20]).await,
        ErrorKind::StorageFull,
    )?;
    sandbox.files().remove("large").await?;
    ensure_eq(run_shell(&sandbox, "echo ok >small; cat small").await?, "ok\n")
}

/// Spawns two sandboxes from `spec`, keeps one at its limit, and requires the shell line `work` to succeed in the
/// other.
///
/// `saturate` must print `True` once it has reached the limit, and then stay at the limit.
async fn expect_a_neighbour_to_answer(cx: &Context, spec: Spec, saturate: Command, work: &str) -> Checked {
    let (saturated, neighbour) = cx.spawn_pair(spec).await?;
    let reached_limit = read_until(&mut saturated.start(saturate).await?.output(), "\n").await?;
    ensure(reached_limit == "True\n", "the first sandbox never met its limit")?;
    neighbour.files().write("kept", "answered").await?;
    ensure_eq(run_shell(&neighbour, &format!("{work} && cat kept")).await?, "answered")
}

async fn a_neighbour_answers_at_the_memory_limit(cx: Context) -> Checked {
    let saturate = format!(
        "exec 2>/dev/null; {MEMORY_HOG} && echo False || echo True; for _ in $(seq 100); do {MEMORY_HOG}; done"
    );
    let saturate = Command::shell(saturate);

    expect_a_neighbour_to_answer(&cx, cx.spec().memory(MEMORY_LIMIT), saturate, SMALL_ALLOCATION).await
}

async fn a_neighbour_answers_at_the_cpu_limit(cx: Context) -> Checked {
    let saturate = python(&format!(
        "{CPU_SHARE_SCRIPT}\nprint(share < 0.13, flush=True)\nwhile time.monotonic() < start + 300: pass"
    ));
    expect_a_neighbour_to_answer(&cx, cx.spec().cpus(0.1), saturate, "true").await
}

async fn a_neighbour_answers_at_the_process_limit(cx: Context) -> Checked {
    let saturate = python(&format!(
        "{}\ntime.sleep(600)",
        FORK_SCRIPT.replace("print(count", "print(count < 32")
    ));
    expect_a_neighbour_to_answer(&cx, cx.spec().pids(32), saturate, "echo | cat | cat | cat >/dev/null").await
}

async fn a_neighbour_answers_at_the_disk_limit(cx: Context) -> Checked {
    let saturate = Command::shell("head -c 200000000 /dev/zero >large 2>/dev/null && echo False || echo True");
    expect_a_neighbour_to_answer(
        &cx,
        cx.spec().disk(ByteSize::mib(64)),
        saturate,
        "head -c 20000000 /dev/zero >some",
    )
    .await
}
