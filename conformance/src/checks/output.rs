//! A command's output and input arrive exactly and completely, with bounded buffering.

use std::time::Duration;

use sandkit_core::{ByteSize, Command, Event, Outcome};

use crate::assertions::{ensure, ensure_eq, expect_success};
use crate::context::{Checked, Context};
use crate::workload::{pseudo_random_bytes, read_to_exit, read_until, run_shell};

checks! {
    bytes_are_exact_and_streams_apart,
    short_output_is_never_lost,
    a_slow_reader_gets_the_end,
    a_stalled_reader_holds_back_only_its_own_command,
    a_prompt_arrives_without_a_newline,
    a_flood_keeps_its_head_and_tail [NativePrograms],
    the_cap_can_be_chosen,
    the_streams_can_be_opened_by_name,
    stdin_is_empty_unless_supplied,
    large_input_arrives_whole [Stdin],
}

async fn bytes_are_exact_and_streams_apart(cx: Context) -> Checked {
    let output = cx
        .spawn_default()
        .await?
        .exec(Command::shell(r"printf '\377\000a\r\n'; printf '\376\n\n' >&2"))
        .await?;
    ensure_eq(
        (output.stdout, output.stderr),
        (b"\xff\0a\r\n".to_vec(), b"\xfe\n\n".to_vec()),
    )
}

async fn short_output_is_never_lost(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let worker = async || {
        for _ in 0..cx.scaled_amount(1250, 10) {
            ensure_eq(run_shell(&sandbox, "echo x").await?, "x\n")?;
        }
        Checked::Ok(())
    };
    tokio::try_join!(worker(), worker(), worker(), worker()).map(drop)
}

async fn a_slow_reader_gets_the_end(cx: Context) -> Checked {
    let (_, mut events) = cx
        .spawn_default()
        .await?
        .stream(Command::shell("head -c 20000000 /dev/zero; printf END"))
        .await?;
    tokio::time::sleep(Duration::from_secs(1)).await;
    while events.offset() < 19_500_000 {
        ensure(
            matches!(events.next().await.transpose()?, Some(Event::Stdout(_))),
            "the output ended early",
        )?;
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    let before = events.offset();
    let (rest, outcome) = read_to_exit(events).await?;
    ensure_eq(
        (before + rest.len() as u64, rest.ends_with(b"END"), outcome),
        (20_000_003, true, Outcome::Exited(0)),
    )
}

async fn a_stalled_reader_holds_back_only_its_own_command(cx: Context) -> Checked {
    // More than the kernel itself may hold, which is 36 MB for one TCP connection with Linux's defaults.
    const MEGABYTES: usize = 100;

    let sandbox = cx.spawn_default().await?;
    sandbox.files().write("written", "").await?;
    let flood = format!(
        "n=0; while [ $n -lt {MEGABYTES} ] && [ ! -e enough ]; do \
         head -c 1000000 /dev/zero; printf . >>written; n=$((n + 1)); done"
    );
    let (_, events) = sandbox.stream(Command::shell(flood)).await?;
    let megabytes_written = async || {
        let dots = cx.with_timeout("another call", run_shell(&sandbox, "cat written"));
        Checked::Ok(dots.await??.len())
    };

    let mut buffered = None;
    loop {
        tokio::time::sleep(cx.scaled_seconds(1)).await;
        let now = megabytes_written().await?;
        if buffered.replace(now) == Some(now) {
            break;
        }
    }
    ensure(
        buffered < Some(MEGABYTES),
        format!("{MEGABYTES} MB were buffered for a reader that took none"),
    )?;

    // The command must go on once its output is read, and nothing may be lost.
    if cx.scaled_amount(MEGABYTES, 1) < MEGABYTES {
        sandbox.files().write("enough", "").await?;
    }
    let (output, outcome) = read_to_exit(events).await?;
    ensure_eq(
        (output.len(), outcome),
        (megabytes_written().await? * 1_000_000, Outcome::Exited(0)),
    )
}

async fn a_prompt_arrives_without_a_newline(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let (_, mut events) = sandbox
        .stream(Command::shell(
            "printf 'name? '; until [ -e go ]; do sleep 0.05; done; printf done",
        ))
        .await?;
    cx.with_timeout("the prompt", read_until(&mut events, "name? "))
        .await??;
    run_shell(&sandbox, "touch go").await?;
    ensure_eq(read_to_exit(events).await?, (b"done".to_vec(), Outcome::Exited(0)))
}

async fn a_flood_keeps_its_head_and_tail(cx: Context) -> Checked {
    let megabytes = cx.scaled_amount(2000, 20) as u64;
    // `dd` makes large writes. `head` would spend minutes on system calls where each one is emulated.
    let flood = format!("dd if=/dev/zero bs=1MB count={megabytes} iflag=fullblock status=none");
    let output = cx
        .spawn_default()
        .await?
        .exec(Command::shell(format!("echo first; {flood}; echo last; exit 7")))
        .await?;
    ensure(
        output.stdout.starts_with(b"first\n") && output.stdout.ends_with(b"last\n"),
        "the head or the tail is missing",
    )?;
    let default_cap = 8 << 20;
    let total = megabytes * 1_000_000 + "first\nlast\n".len() as u64;
    ensure_eq(output.outcome, Outcome::Exited(7))?;
    ensure_eq(
        (output.stdout.len() as u64, output.dropped_bytes()),
        (default_cap, total - default_cap),
    )
}

async fn the_cap_can_be_chosen(cx: Context) -> Checked {
    let command = Command::shell("printf 0123456789; printf abc >&2").output_cap(ByteSize::bytes(4));
    let output = cx.spawn_default().await?.exec(command).await?;
    ensure_eq(
        (
            &*output.stdout_text(),
            output.stdout_dropped,
            &*output.stderr_text(),
            output.stderr_dropped,
        ),
        ("0189", 6, "abc", 0),
    )
}

async fn the_streams_can_be_opened_by_name(cx: Context) -> Checked {
    let output = cx
        .spawn_default()
        .await?
        .exec(Command::shell(
            "echo a >/dev/stdout; echo b >/dev/stderr; cat /dev/stdin",
        ))
        .await?;
    ensure_eq(
        (output.outcome, &*output.stdout_text(), &*output.stderr_text()),
        (Outcome::Exited(0), "a\n", "b\n"),
    )
}

async fn stdin_is_empty_unless_supplied(cx: Context) -> Checked {
    ensure_eq(
        cx.with_timeout("`cat` to end", run_shell(&cx.spawn_default().await?, "cat; echo end"))
            .await??,
        "end\n",
    )
}

async fn large_input_arrives_whole(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let input = sandkit_core::Bytes::from(pseudo_random_bytes(cx.scaled_amount(64 << 20, 4 << 20)));
    ensure_eq(
        expect_success(sandbox.exec(Command::shell("wc -c").stdin(input.clone())).await?)?,
        format!("{}\n", input.len()),
    )?;
    let (_, echoed) = sandbox.stream(Command::shell("cat").stdin(input.clone())).await?;
    ensure(read_to_exit(echoed).await?.0 == input, "`cat` gave back other bytes")?;
    let first = sandbox.exec(Command::shell("head -c 1").stdin(input.clone())).await?;
    ensure_eq((first.outcome, &first.stdout[..]), (Outcome::Exited(0), &input[..1]))
}
