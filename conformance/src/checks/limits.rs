//! Limits hold. Each hog is bounded, so a backend that ignores a limit harms nothing.

use std::time::Duration;

use sandkit_core::{ByteSize, Command, ErrorKind, Outcome, Sandbox, Signal, Spec};

use crate::context::{Checked, Context, ensure, equal, holds, refused, run, succeeded};
use crate::fixture::python;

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

const MEMORY: ByteSize = ByteSize::mib(128);
pub(super) const HOG: &str = "python3 -c 'b\"x\" * 2**29'";

async fn a_memory_kill_is_told_apart(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().memory(MEMORY)).await?;
    equal(sandbox.info().await?.limits.memory, Some(MEMORY))?;
    for (line, outcome) in [
        ("python3 -c 'b\"x\" * 2**25'", Outcome::Exited(0)),
        (&format!("exec {HOG}"), Outcome::OutOfMemory),
        (&format!("{HOG}; exit $?"), Outcome::OutOfMemory),
        // This kill is real, but it must not be blamed for the next two.
        (&format!("{HOG}; true"), Outcome::Exited(0)),
        ("exit 137", Outcome::Exited(137)),
        ("kill -9 $$", Outcome::Signalled(Signal::KILL)),
    ] {
        equal(
            (line, sandbox.exec(Command::shell(line)).await?.outcome),
            (line, outcome),
        )?;
    }
    equal(
        sandbox
            .exec(Command::shell("sleep 600").timeout(Duration::from_millis(100)))
            .await?
            .outcome,
        Outcome::TimedOut,
    )
}

async fn a_memory_hog_does_not_take_the_sandbox_down(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().memory(MEMORY)).await?;
    sandbox.files().write("kept", "still here").await?;
    let bystander = run(&sandbox, "sleep 600 & echo $!").await?;
    equal(holds(&sandbox, HOG).await?, false)?;
    equal(
        holds(&sandbox, "head -c 200000000 /dev/zero >/dev/shm/large").await?,
        false,
    )?;
    run(&sandbox, "rm /dev/shm/large").await?;
    equal(sandbox.files().read_text("kept").await?, "still here")?;
    equal(
        run(&sandbox, &format!("kill -0 {} && echo ok", bystander.trim())).await?,
        "ok\n",
    )
}

async fn a_shell_that_outgrows_its_memory_ends_alone(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().memory(MEMORY)).await?;
    equal(sandbox.info().await?.limits.memory, Some(MEMORY))?;
    sandbox.files().write("kept", "still here").await?;
    let doubling = |times| format!("text=x; for _ in $(seq {times}); do text=$text$text; done");
    for (line, outcome) in [
        (&*doubling(20), Outcome::Exited(0)),
        (&doubling(29), Outcome::OutOfMemory),
        ("exit 137", Outcome::Exited(137)),
    ] {
        equal(
            (line, sandbox.exec(Command::shell(line)).await?.outcome),
            (line, outcome),
        )?;
    }
    equal(run(&sandbox, "cat kept").await?, "still here")
}

/// Compares the time in which a loop saw the clock move smoothly with all that passed.
/// Smooth is set by this machine's own pace: a wider gap would count other processes' short turns as the loop's.
const SPIN: &str = "import time
ticks = [time.monotonic() for _ in range(1001)]
smooth = max(5e-6, 20 * sorted(after - before for before, after in zip(ticks, ticks[1:]))[500])
start = last = time.monotonic(); running = 0
while last - start < 3:
    now = time.monotonic()
    if now - last < smooth: running += now - last
    last = now
share = running / (last - start)";

async fn cpu_time_is_capped(cx: Context) -> Checked {
    let spin = format!("{SPIN}\nprint(share)");
    let sandbox = cx.spawn(cx.spec().cpus(0.1)).await?;
    let share: f64 = succeeded(sandbox.exec(python(&spin)).await?)?.trim().parse()?;
    ensure(
        share < 0.13,
        format!("it used {share:.2} of a core, with a limit of 0.1"),
    )
}

/// Forks up to 100 sleepers, prints how many, and then sleeps too.
const CROWD: &str = "import os, time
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

pub(super) async fn expect_at_most_32_processes(sandbox: &Sandbox) -> Checked {
    let count: u32 = succeeded(sandbox.exec(Command::new("python3").args(["-c", CROWD])).await?)?
        .trim()
        .parse()?;
    ensure(
        (16..32).contains(&count),
        format!("it made {count} processes, with a limit of 32"),
    )
}

async fn a_sandbox_full_of_processes_recovers(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().pids(32)).await?;
    let crowd = sandbox
        .start(Command::new("python3").args(["-c", &format!("{CROWD}\ntime.sleep(600)")]))
        .await?;
    crate::context::read_until(&mut crowd.output(), "\n").await?;
    equal(
        sandbox.exec(Command::new("true")).await?.outcome,
        Outcome::NotStarted(sandkit_core::NotStarted::NoResources),
    )?;
    sandbox.files().write("served", "even now").await?;
    crowd.kill().await?;
    equal(run(&sandbox, "cat served").await?, "even now")
}

async fn several_users_share_the_process_limit(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().pids(32)).await?;
    for user in ["71", "72", "73"] {
        let crowd = CROWD.replace("count < 100", "count < 20");
        sandbox
            .exec(Command::new("python3").args(["-c", &crowd]).user(user))
            .await?;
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
    // A few are sandkit's own.
    cx.until("there to be few enough", || async { Ok(count().await? <= 32 + 5) })
        .await
}

async fn disk_use_is_capped(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().disk(ByteSize::mib(64))).await?;
    equal(holds(&sandbox, "head -c 200000000 /dev/urandom >large").await?, false)?;
    refused(
        sandbox.files().write("more", vec![1; 32 << 20]).await,
        ErrorKind::StorageFull,
    )?;
    sandbox.files().remove("large").await?;
    equal(run(&sandbox, "echo ok >small; cat small").await?, "ok\n")
}

/// `press` prints `True` once it has met the limit, and stays at it. The neighbour has the same limit, and does `work`.
async fn expect_a_neighbour_to_answer(cx: &Context, spec: Spec, press: Command, work: &str) -> Checked {
    let (pressed, neighbour) = (cx.spawn(spec.clone()).await?, cx.spawn(spec).await?);
    let said = crate::context::read_until(&mut pressed.start(press).await?.output(), "\n").await?;
    ensure(said == "True\n", "the first sandbox never met its limit")?;
    neighbour.files().write("kept", "answered").await?;
    equal(run(&neighbour, &format!("{work} && cat kept")).await?, "answered")
}

async fn a_neighbour_answers_at_the_memory_limit(cx: Context) -> Checked {
    let press = format!("exec 2>/dev/null; {HOG} && echo False || echo True; for _ in $(seq 100); do {HOG}; done");
    let (press, work) = (Command::shell(press), "python3 -c 'b\"x\" * 2**25'");
    expect_a_neighbour_to_answer(&cx, cx.spec().memory(MEMORY), press, work).await
}

async fn a_neighbour_answers_at_the_cpu_limit(cx: Context) -> Checked {
    let press = python(&format!(
        "{SPIN}\nprint(share < 0.13, flush=True)\nwhile time.monotonic() < start + 300: pass"
    ));
    expect_a_neighbour_to_answer(&cx, cx.spec().cpus(0.1), press, "true").await
}

async fn a_neighbour_answers_at_the_process_limit(cx: Context) -> Checked {
    let press = python(&format!(
        "{}\ntime.sleep(600)",
        CROWD.replace("print(count", "print(count < 32")
    ));
    expect_a_neighbour_to_answer(&cx, cx.spec().pids(32), press, "echo | cat | cat | cat >/dev/null").await
}

async fn a_neighbour_answers_at_the_disk_limit(cx: Context) -> Checked {
    let press = Command::shell("head -c 200000000 /dev/zero >large 2>/dev/null && echo False || echo True");
    expect_a_neighbour_to_answer(
        &cx,
        cx.spec().disk(ByteSize::mib(64)),
        press,
        "head -c 20000000 /dev/zero >some",
    )
    .await
}
