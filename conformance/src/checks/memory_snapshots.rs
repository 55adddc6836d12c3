//! Snapshots of running processes.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::try_join_all;
use sandkit_core::SnapshotKind::Memory;
use sandkit_core::{ByteSize, Command, ErrorKind, Event, Fork, Mount, Outcome, Sandbox, Spec};

use crate::context::{Checked, Context, ensure, equal, fail, holds, read_rest, read_until, refused, run};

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

/// Adds each number that it reads to a count that is nowhere but in its memory, and prints that.
const COUNTER: &str = "import sys
count = 0
for line in sys.stdin:
    count += int(line)
    print(count, flush=True)";

fn counter() -> Command {
    Command::new("python3").args(["-c", COUNTER]).open_stdin()
}

async fn eight_clones_go_on_from_the_same_count(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    let counter = source.start(counter()).await?;
    let mut output = counter.output();
    counter.write("100\n").await?;
    read_until(&mut output, "100\n").await?;
    for (index, clone) in cx.fork(&source, 8, Fork::new()).await?.iter().enumerate() {
        let copy = clone.process(counter.id().clone());
        copy.write(format!("{index}\n1000\n")).await?;
        copy.close_stdin().await?;
        let expected = format!("100\n{}\n{}\n", 100 + index, 1100 + index);
        equal(
            cx.soon("the count", read_rest(copy.output())).await??,
            (expected.into_bytes(), Outcome::Exited(0)),
        )?;
    }
    counter.write("50\n").await?;
    equal(
        cx.soon("the source's count", read_until(&mut output, "\n")).await??,
        "150\n",
    )
}

/// Answers each connection with a random number, after reseeding if the client asks.
const SERVER: &str = "import random, socket
server, log = socket.create_server(('127.0.0.1', 8000)), open('log', 'w', buffering=1)
while True:
    client = server.accept()[0]
    if client.recv(1) == b's': random.seed()
    print('served', file=log)
    client.sendall(b'%d' % random.getrandbits(64)); client.close()";
const DRAW: &str = "bash -c 'exec 3<>/dev/tcp/127.0.0.1/8000 && printf d >&3 && cat <&3'";

async fn serving(cx: &Context) -> Checked<Sandbox> {
    let sandbox = cx.sandbox().await?;
    sandbox.exec(Command::shell(r#"python3 -c "$1" &"#).arg(SERVER)).await?;
    cx.until("the server to start", || holds(&sandbox, DRAW))
        .await
        .map(|()| sandbox)
}

async fn the_hook_can_reseed_a_cloned_process(cx: Context) -> Checked {
    let source = serving(&cx).await?;
    let reseeding = Spec::new().after_restore(DRAW.replace("printf d", "printf s"));
    for (spec, distinct) in [(Spec::new(), 1), (reseeding, 4)] {
        let clones = cx.fork(&source, 4, Fork::new().spec(spec)).await?;
        let draws: BTreeSet<_> = try_join_all(clones.iter().map(|clone| run(clone, DRAW)))
            .await?
            .into_iter()
            .collect();
        equal(draws.len(), distinct)?;
    }
    Ok(())
}

async fn sockets_and_open_files_survive(cx: Context) -> Checked {
    let source = serving(&cx).await?;
    run(&source, "echo shared >/dev/shm/note; mkfifo pipe").await?;
    let snapshot = cx.snapshot(&source, Memory).await?;
    equal(snapshot.kind, Memory)?;
    let look = format!("{DRAW} >/dev/null; cat log /dev/shm/note");
    equal(run(&source, &look).await?, "served\nserved\nshared\n")?;
    source.teardown().await?;
    equal(
        run(&cx.restore(&snapshot).await?, &look).await?,
        "served\nserved\nshared\n",
    )
}

async fn streams_resume_or_end_with_an_error(cx: Context) -> Checked {
    let mut sandbox = cx.sandbox().await?;
    let id = sandbox
        .start(Command::shell("while :; do seq 5000; sleep 0.1; done"))
        .await?
        .id()
        .clone();
    let mut offset = 0;
    for _ in 0..cx.fewer(20, 3) {
        let mut output = sandbox.process(id.clone()).output_from(offset);
        cx.soon("the output to resume", read_some(&mut output, 1)).await??;
        let snapshot = cx.snapshot(&sandbox, Memory).await?;
        offset = output.offset();
        // More than can have been on its way. An error will do, and silence will not.
        cx.soon("the old stream to resume or end", read_some(&mut output, 30_000))
            .await?
            .ok();
        equal(run(&sandbox, "echo ok").await?, "ok\n")?;
        sandbox.teardown().await?;
        sandbox = cx.restore(&snapshot).await?;
        equal(run(&sandbox, "echo ok").await?, "ok\n")?;
        cx.backend().delete_snapshot(&snapshot.id).await?;
    }
    Ok(())
}

async fn read_some(output: &mut sandkit_core::Events, bytes: u64) -> Checked {
    let goal = output.offset() + bytes;
    while output.offset() < goal {
        let event = output.next().await.transpose()?;
        ensure(
            matches!(event, Some(Event::Stdout(_) | Event::Skipped(_))),
            format!("the output ended with {event:?}"),
        )?;
    }
    Ok(())
}

async fn other_calls_go_on_meanwhile(cx: Context) -> Checked {
    let (sandbox, saving) = (cx.sandbox().await?, AtomicBool::new(true));
    let bystander = format!("echo >>log; kill -0 {}", run(&sandbox, "sleep 600 & echo $!").await?);
    let save = async {
        for _ in 0..cx.fewer(10, 2) {
            cx.snapshot(&sandbox, Memory).await?;
        }
        saving.store(false, Ordering::Relaxed);
        Ok(())
    };
    let call = async {
        let mut calls = 0;
        while saving.load(Ordering::Relaxed) {
            cx.soon("a call", run(&sandbox, &bystander)).await??;
            calls += 1;
        }
        Checked::Ok(calls)
    };
    let ((), calls) = tokio::try_join!(save, call)?;
    equal(sandbox.files().stat("log").await?.size, calls)
}

async fn a_clone_can_be_cloned(cx: Context) -> Checked {
    let mut sandbox = cx.sandbox().await?;
    let id = sandbox.start(counter()).await?.id().clone();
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
    equal(
        cx.soon("the count", read_rest(sandbox.process(id).output())).await??.0,
        b"1\n2\n3\n",
    )
}

async fn the_files_alone_can_be_restored(cx: Context) -> Checked {
    let snapshot = cx.snapshot(&serving(&cx).await?, Memory).await?;
    let copy = cx.spawn(cx.labelled(Spec::snapshot(snapshot.id)).files_only()).await?;
    equal(
        (run(&copy, "cat log").await?, holds(&copy, DRAW).await?),
        ("served\n".into(), false),
    )
}

async fn a_deleted_open_file_is_kept_or_refused(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    run(
        &source,
        "echo held >doomed; exec 3<doomed; rm doomed; (until [ -e go ]; do sleep 0.05; done; cat <&3 >seen) &",
    )
    .await?;
    expect_kept_or_refused(&cx, &source, "touch go; grep -q held seen").await
}

async fn a_polled_socket_is_kept_or_refused(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    let server = "import asyncio
async def main():
    await (await asyncio.start_server(lambda _, out: (out.write(b'1'), out.close()), '127.0.0.1', 8000)).serve_forever()
asyncio.run(main())";
    let connect = "bash -c 'grep 1 </dev/tcp/127.0.0.1/8000'";
    source.exec(Command::shell(r#"python3 -c "$1" &"#).arg(server)).await?;
    cx.until("the server to start", || holds(&source, connect)).await?;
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
        run(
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

/// Either way, `proof` must come to hold in the source.
async fn expect_kept_or_refused(cx: &Context, source: &Sandbox, proof: &str) -> Checked {
    let copies = match cx.fork(source, 1, Fork::new().kind(Memory)).await {
        Ok(copies) => copies,
        failed => refused(failed, ErrorKind::Unsupported).map(|_| Vec::new())?,
    };
    for sandbox in copies.iter().chain([source]) {
        cx.until("the process to go on", || holds(sandbox, proof)).await?;
    }
    Ok(())
}

async fn limits_still_hold(cx: Context) -> Checked {
    let source = cx.spawn(cx.spec().memory(ByteSize::mib(128)).pids(32)).await?;
    let holder = "python3 -c 'import time; held = b\"x\" * 2**26; open(\"full\", \"w\"); time.sleep(600)' & echo $!";
    let holder = run(&source, holder).await?;
    cx.until("the memory to fill", || holds(&source, "test -e full"))
        .await?;
    for sandbox in cx.fork(&source, 1, Fork::new()).await?.iter().chain([&source]) {
        run(sandbox, &format!("kill {holder}")).await?;
        equal(
            sandbox.exec(Command::shell(super::limits::HOG)).await?.outcome,
            Outcome::OutOfMemory,
        )?;
        super::limits::expect_at_most_32_processes(sandbox).await?;
    }
    Ok(())
}
