//! Snapshots that include memory, so that running processes continue in each clone.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::try_join_all;
use sandkit_core::SnapshotKind::Memory;
use sandkit_core::{ByteSize, Command, ErrorKind, Event, Fork, Mount, Outcome, Sandbox, Spec};

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context, fail};
use crate::workload::{background_python, python, read_to_exit, read_until, run_shell, shell_succeeds};

checks! {
    eight_clones_go_on_from_the_same_count [MemorySnapshot, Processes, Attach, Stdin],
    the_hook_can_reseed_a_cloned_process [MemorySnapshot],
    sockets_and_open_files_survive [MemorySnapshot],
    streams_resume_or_end_with_an_error [MemorySnapshot, Processes, Attach],
    other_calls_go_on_meanwhile [MemorySnapshot],
    a_clone_can_be_cloned [MemorySnapshot, Processes, Attach, Stdin],
    the_files_alone_can_be_restored [MemorySnapshot],
    a_deleted_open_file_is_kept_or_refused [MemorySnapshot],
    a_polled_socket_is_kept_or_refused [MemorySnapshot],
    a_mounted_file_that_the_host_changed_is_kept_or_refused [MemorySnapshot, Mounts],
    limits_still_hold [MemorySnapshot, MemoryLimit, ProcessLimit],
}

/// Adds each number on stdin to a total that exists only in its memory, and prints the total.
const COUNTER_SCRIPT: &str = "import sys
count = 0
for line in sys.stdin:
    count += int(line)
    print(count, flush=True)";

fn counter_command() -> Command {
    python(COUNTER_SCRIPT).open_stdin()
}

async fn eight_clones_go_on_from_the_same_count(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let counter = source.start(counter_command()).await?;
    let mut output = counter.output();
    counter.write("100\n").await?;
    read_until(&mut output, "100\n").await?;
    for (index, clone) in cx.fork(&source, 8, Fork::new()).await?.iter().enumerate() {
        let copy = clone.process(counter.id().clone());
        copy.write(format!("{index}\n1000\n")).await?;
        copy.close_stdin().await?;
        let expected = format!("100\n{}\n{}\n", 100 + index, 1100 + index);
        ensure_eq(
            cx.with_timeout("the count", read_to_exit(copy.output())).await??,
            (expected.into_bytes(), Outcome::Exited(0)),
        )?;
    }
    counter.write("50\n").await?;
    ensure_eq(
        cx.with_timeout("the source's count", read_until(&mut output, "\n"))
            .await??,
        "150\n",
    )
}

/// Answers each connection with a random number, and appends a line to `log`. Reseeds first if the client sends `s`.
const RANDOM_SERVER_SCRIPT: &str = "import random, socket
server, log = socket.create_server(('127.0.0.1', 8000)), open('log', 'w', buffering=1)
while True:
    client = server.accept()[0]
    if client.recv(1) == b's': random.seed()
    print('served', file=log)
    client.sendall(b'%d' % random.getrandbits(64)); client.close()";
/// Asks [`RANDOM_SERVER_SCRIPT`] for a random number, without reseeding.
const GET_RANDOM_NUMBER: &str = "bash -c 'exec 3<>/dev/tcp/127.0.0.1/8000 && printf d >&3 && cat <&3'";

/// Spawns a sandbox in which [`RANDOM_SERVER_SCRIPT`] is running.
async fn spawn_with_random_server(cx: &Context) -> Checked<Sandbox> {
    let sandbox = cx.spawn_default().await?;
    sandbox.exec(background_python(RANDOM_SERVER_SCRIPT)).await?;
    cx.wait_until("the server to start", || shell_succeeds(&sandbox, GET_RANDOM_NUMBER))
        .await?;
    Ok(sandbox)
}

async fn the_hook_can_reseed_a_cloned_process(cx: Context) -> Checked {
    let source = spawn_with_random_server(&cx).await?;
    let reseeding = Spec::new().after_restore(GET_RANDOM_NUMBER.replace("printf d", "printf s"));
    for (spec, distinct) in [(Spec::new(), 1), (reseeding, 4)] {
        let clones = cx.fork(&source, 4, Fork::new().spec(spec)).await?;
        let numbers: BTreeSet<_> = try_join_all(clones.iter().map(|clone| run_shell(clone, GET_RANDOM_NUMBER)))
            .await?
            .into_iter()
            .collect();
        ensure_eq(numbers.len(), distinct)?;
    }
    Ok(())
}

async fn sockets_and_open_files_survive(cx: Context) -> Checked {
    let source = spawn_with_random_server(&cx).await?;
    run_shell(&source, "echo shared >/dev/shm/note; mkfifo pipe").await?;
    let snapshot = cx.snapshot(&source, Memory).await?;
    ensure_eq(snapshot.kind, Memory)?;
    let inspect = format!("{GET_RANDOM_NUMBER} >/dev/null; cat log /dev/shm/note");
    ensure_eq(run_shell(&source, &inspect).await?, "served\nserved\nshared\n")?;
    source.teardown().await?;
    ensure_eq(
        run_shell(&cx.restore(&snapshot).await?, &inspect).await?,
        "served\nserved\nshared\n",
    )
}

async fn streams_resume_or_end_with_an_error(cx: Context) -> Checked {
    let mut sandbox = cx.spawn_default().await?;
    let id = sandbox
        .start(Command::shell("while :; do seq 5000; sleep 0.1; done"))
        .await?
        .id()
        .clone();
    let mut offset = 0;
    for _ in 0..cx.scaled_amount(20, 3) {
        let mut output = sandbox.process(id.clone()).output_from(offset);
        cx.with_timeout("the output to resume", read_some(&mut output, 1))
            .await??;
        let snapshot = cx.snapshot(&sandbox, Memory).await?;
        offset = output.offset();
        // 30,000 bytes are more than can have been in transit. The stream may deliver them or fail, but must not hang.
        cx.with_timeout("the old stream to resume or end", read_some(&mut output, 30_000))
            .await?
            .ok();
        ensure_eq(run_shell(&sandbox, "echo ok").await?, "ok\n")?;
        sandbox.teardown().await?;
        sandbox = cx.restore(&snapshot).await?;
        ensure_eq(run_shell(&sandbox, "echo ok").await?, "ok\n")?;
        cx.backend().delete_snapshot(&snapshot.id).await?;
    }
    Ok(())
}

/// Reads until the output's offset has advanced by `bytes`.
async fn read_some(output: &mut sandkit_core::Events, bytes: u64) -> Checked {
    let target_offset = output.offset() + bytes;
    while output.offset() < target_offset {
        let event = output.next().await.transpose()?;
        ensure(
            matches!(event, Some(Event::Stdout(_) | Event::Skipped(_))),
            format!("the output ended with {event:?}"),
        )?;
    }
    Ok(())
}

async fn other_calls_go_on_meanwhile(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let is_saving = AtomicBool::new(true);
    let log_and_probe = format!(
        "echo >>log; kill -0 {}",
        run_shell(&sandbox, "sleep 600 & echo $!").await?
    );
    let save = async {
        for _ in 0..cx.scaled_amount(10, 2) {
            cx.snapshot(&sandbox, Memory).await?;
        }
        is_saving.store(false, Ordering::Relaxed);
        Ok(())
    };
    let call = async {
        let mut calls = 0;
        while is_saving.load(Ordering::Relaxed) {
            cx.with_timeout("a call", run_shell(&sandbox, &log_and_probe)).await??;
            calls += 1;
        }
        Checked::Ok(calls)
    };
    let ((), calls) = tokio::try_join!(save, call)?;
    ensure_eq(sandbox.files().stat("log").await?.size, calls)
}

async fn a_clone_can_be_cloned(cx: Context) -> Checked {
    let mut sandbox = cx.spawn_default().await?;
    let id = sandbox.start(counter_command()).await?.id().clone();
    for _ in 0..3 {
        sandbox.process(id.clone()).write("1\n").await?;
        let clone = cx
            .fork(&sandbox, 1, Fork::new().kind(Memory))
            .await?
            .pop()
            .ok_or_else(|| fail("there is no clone"))?;
        std::mem::replace(&mut sandbox, clone).teardown().await?;
    }
    sandbox.process(id.clone()).close_stdin().await?;
    ensure_eq(
        cx.with_timeout("the count", read_to_exit(sandbox.process(id).output()))
            .await??
            .0,
        b"1\n2\n3\n",
    )
}

async fn the_files_alone_can_be_restored(cx: Context) -> Checked {
    let snapshot = cx.snapshot(&spawn_with_random_server(&cx).await?, Memory).await?;
    let copy = cx
        .spawn(cx.with_run_label(Spec::snapshot(snapshot.id)).files_only())
        .await?;
    ensure_eq(
        (
            run_shell(&copy, "cat log").await?,
            shell_succeeds(&copy, GET_RANDOM_NUMBER).await?,
        ),
        ("served\n".into(), false),
    )
}

async fn a_deleted_open_file_is_kept_or_refused(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    run_shell(
        &source,
        "echo held >deleted; exec 3<deleted; rm deleted; (until [ -e go ]; do sleep 0.05; done; cat <&3 >seen) &",
    )
    .await?;
    expect_kept_or_refused(&cx, &source, "touch go; grep -q held seen").await
}

async fn a_polled_socket_is_kept_or_refused(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let server = "import asyncio
async def main():
    await (await asyncio.start_server(lambda _, out: (out.write(b'1'), out.close()), '127.0.0.1', 8000)).serve_forever()
asyncio.run(main())";
    let connect = "bash -c 'grep 1 </dev/tcp/127.0.0.1/8000'";
    source.exec(background_python(server)).await?;
    cx.wait_until("the server to start", || shell_succeeds(&source, connect))
        .await?;
    expect_kept_or_refused(&cx, &source, connect).await
}

async fn a_mounted_file_that_the_host_changed_is_kept_or_refused(cx: Context) -> Checked {
    for is_replaced in [false, true] {
        let host = tempfile::tempdir()?;
        let file = host.path().join("file");
        std::fs::write(&file, "held")?;
        let source = cx
            .spawn(cx.spec().mount(Mount::read_only(host.path(), "/data")))
            .await?;
        run_shell(
            &source,
            "exec 3</data/file; (until [ -e go ]; do sleep 0.05; done; cat <&3 >seen) &",
        )
        .await?;
        std::fs::remove_file(&file)?;
        if is_replaced {
            std::fs::write(&file, "new!")?;
        }
        expect_kept_or_refused(&cx, &source, "touch go; grep -q held seen").await?;
    }
    Ok(())
}

/// Forks `source` with its memory, which may be refused as unsupported. The shell line `proof` must then come to
/// succeed in the source, and in the clone if there is one.
async fn expect_kept_or_refused(cx: &Context, source: &Sandbox, proof: &str) -> Checked {
    let copies = match cx.fork(source, 1, Fork::new().kind(Memory)).await {
        Ok(copies) => copies,
        failed => expect_error(failed, ErrorKind::Unsupported).map(|_| Vec::new())?,
    };
    for sandbox in copies.iter().chain([source]) {
        cx.wait_until("the process to go on", || shell_succeeds(sandbox, proof))
            .await?;
    }
    Ok(())
}

async fn limits_still_hold(cx: Context) -> Checked {
    let source = cx.spawn(cx.spec().memory(ByteSize::mib(128)).pids(32)).await?;
    let holder = "python3 -c 'import time; held = b\"x\" * 2**26; open(\"full\", \"w\"); time.sleep(600)' & echo $!";
    let holder = run_shell(&source, holder).await?;
    cx.wait_until("the memory to fill", || shell_succeeds(&source, "test -e full"))
        .await?;
    for sandbox in cx.fork(&source, 1, Fork::new()).await?.iter().chain([&source]) {
        run_shell(sandbox, &format!("kill {holder}")).await?;
        ensure_eq(
            sandbox.exec(Command::shell(super::limits::MEMORY_HOG)).await?.outcome,
            Outcome::OutOfMemory,
        )?;
        super::limits::expect_at_most_32_processes(sandbox).await?;
    }
    Ok(())
}
