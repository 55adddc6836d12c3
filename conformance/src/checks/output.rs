//! Output and input: exact, whole and bounded.

use std::time::Duration;

use sandkit_core::{ByteSize, Command, Event, Outcome};

use crate::context::{Checked, Context, ensure, equal, holds, noise, read_rest, read_until, run, succeeded};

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
        .sandbox()
        .await?
        .exec(Command::shell(r"printf '\377\000a\r\n'; printf '\376\n\n' >&2"))
        .await?;
    equal(
        (output.stdout, output.stderr),
        (b"\xff\0a\r\n".to_vec(), b"\xfe\n\n".to_vec()),
    )
}

async fn short_output_is_never_lost(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let worker = async || {
        for _ in 0..cx.fewer(1250, 10) {
            equal(run(&sandbox, "echo x").await?, "x\n")?;
        }
        Checked::Ok(())
    };
    tokio::try_join!(worker(), worker(), worker(), worker()).map(drop)
}

async fn a_slow_reader_gets_the_end(cx: Context) -> Checked {
    let (_, mut events) = cx
        .sandbox()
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
    let (rest, outcome) = read_rest(events).await?;
    equal(
        (before + rest.len() as u64, rest.ends_with(b"END"), outcome),
        (20_000_003, true, Outcome::Exited(0)),
    )
}

async fn a_stalled_reader_holds_back_only_its_own_command(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let size = cx.fewer(100_000_000, 10_000_000);
    let (_, events) = sandbox
        .stream(Command::shell(format!("head -c {size} /dev/zero; touch finished")))
        .await?;
    tokio::time::sleep(cx.seconds(1)).await;
    ensure(
        !cx.soon("another call", holds(&sandbox, "test -e finished")).await??,
        format!("{size} bytes were buffered for a reader that took none"),
    )?;
    equal(read_rest(events).await?.0.len(), size)
}

async fn a_prompt_arrives_without_a_newline(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let (_, mut events) = sandbox
        .stream(Command::shell(
            "printf 'name? '; until [ -e go ]; do sleep 0.05; done; printf done",
        ))
        .await?;
    cx.soon("the prompt", read_until(&mut events, "name? ")).await??;
    run(&sandbox, "touch go").await?;
    equal(read_rest(events).await?, (b"done".to_vec(), Outcome::Exited(0)))
}

async fn a_flood_keeps_its_head_and_tail(cx: Context) -> Checked {
    let megabytes = cx.fewer(2000, 20) as u64;
    // Large writes, since `head` would spend minutes on system calls where each is emulated.
    let flood = format!("dd if=/dev/zero bs=1MB count={megabytes} iflag=fullblock status=none");
    let output = cx
        .sandbox()
        .await?
        .exec(Command::shell(format!("echo first; {flood}; echo last; exit 7")))
        .await?;
    ensure(
        output.stdout.starts_with(b"first\n") && output.stdout.ends_with(b"last\n"),
        "the head or the tail is missing",
    )?;
    equal(
        (output.outcome, output.stdout.len(), output.dropped_bytes()),
        (Outcome::Exited(7), 8 << 20, megabytes * 1_000_000 + 11 - (8 << 20)),
    )
}

async fn the_cap_can_be_chosen(cx: Context) -> Checked {
    let command = Command::shell("printf 0123456789; printf abc >&2").output_cap(ByteSize::bytes(4));
    let output = cx.sandbox().await?.exec(command).await?;
    equal(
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
        .sandbox()
        .await?
        .exec(Command::shell(
            "echo a >/dev/stdout; echo b >/dev/stderr; cat /dev/stdin",
        ))
        .await?;
    equal(
        (output.outcome, &*output.stdout_text(), &*output.stderr_text()),
        (Outcome::Exited(0), "a\n", "b\n"),
    )
}

async fn stdin_is_empty_unless_supplied(cx: Context) -> Checked {
    equal(
        cx.soon("`cat` to end", run(&cx.sandbox().await?, "cat; echo end"))
            .await??,
        "end\n",
    )
}

async fn large_input_arrives_whole(cx: Context) -> Checked {
    let (sandbox, input) = (
        cx.sandbox().await?,
        sandkit_core::Bytes::from(noise(cx.fewer(64 << 20, 4 << 20))),
    );
    equal(
        succeeded(sandbox.exec(Command::shell("wc -c").stdin(input.clone())).await?)?,
        format!("{}\n", input.len()),
    )?;
    let (_, echoed) = sandbox.stream(Command::shell("cat").stdin(input.clone())).await?;
    ensure(read_rest(echoed).await?.0 == input, "`cat` gave back other bytes")?;
    let first = sandbox.exec(Command::shell("head -c 1").stdin(input.clone())).await?;
    equal((first.outcome, &first.stdout[..]), (Outcome::Exited(0), &input[..1]))
}
