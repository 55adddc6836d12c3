//! Running a command on a pseudo-terminal.

use sandkit_core::{Command, Outcome, Signal, TerminalSize};

use crate::assertions::{ensure_eq, expect_success};
use crate::context::{Checked, Context};
use crate::workload::{read_to_exit, read_until, shell_succeeds};

checks! {
    it_is_a_terminal_only_when_asked [Terminal],
    a_prompt_is_answered [Terminal, Processes, Stdin],
    it_can_be_resized [Terminal, Processes, Stdin],
    control_c_interrupts [Terminal, Processes, Stdin],
    input_ends [Terminal, Stdin],
    the_end_of_the_output_is_kept [Terminal],
}

fn on_terminal(line: &str) -> Command {
    Command::shell(line).terminal(TerminalSize::new(100, 30))
}

async fn it_is_a_terminal_only_when_asked(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let output = sandbox
        .exec(on_terminal(
            "[ -t 0 ] && [ -t 1 ] && [ -n \"$TERM\" ] && stty size </dev/tty && echo err >&2",
        ))
        .await?;
    ensure_eq(
        (&*output.stdout_text(), &*output.stderr_text()),
        ("30 100\r\nerr\r\n", ""),
    )?;
    ensure_eq(
        shell_succeeds(&sandbox, "[ -t 0 ] || [ -t 1 ] || (: </dev/tty)").await?,
        false,
    )
}

async fn a_prompt_is_answered(cx: Context) -> Checked {
    let process = cx
        .spawn_default()
        .await?
        .start(on_terminal(r#"printf 'name? '; read name; printf "hi $name""#).open_stdin())
        .await?;
    let mut output = process.output();
    cx.with_timeout("the prompt", read_until(&mut output, "name? "))
        .await??;
    process.write("ann\r").await?;
    ensure_eq(
        read_to_exit(output).await?,
        (b"ann\r\nhi ann".to_vec(), Outcome::Exited(0)),
    )
}

async fn it_can_be_resized(cx: Context) -> Checked {
    let process = cx
        .spawn_default()
        .await?
        .start(on_terminal("read go; stty size").open_stdin())
        .await?;
    process.resize(TerminalSize::new(120, 50)).await?;
    process.write("\n").await?;
    ensure_eq(read_to_exit(process.output()).await?.0, b"\r\n50 120\r\n")
}

async fn control_c_interrupts(cx: Context) -> Checked {
    let process = cx
        .spawn_default()
        .await?
        .start(on_terminal("printf ready; exec sleep 600").open_stdin())
        .await?;
    read_until(&mut process.output(), "ready").await?;
    process.write("\x03").await?;
    ensure_eq(
        cx.with_timeout("the interrupt", process.wait()).await??.outcome,
        Outcome::Signalled(Signal::INT),
    )
}

async fn input_ends(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    ensure_eq(
        expect_success(
            cx.with_timeout("no input to end", sandbox.exec(on_terminal("cat; wc -c")))
                .await??,
        )?,
        "0\r\n",
    )?;
    expect_success(
        cx.with_timeout("an interactive shell to end", sandbox.exec(on_terminal("bash --norc")))
            .await??,
    )?;
    ensure_eq(
        expect_success(
            cx.with_timeout("half a line to end", sandbox.exec(on_terminal("wc -c").stdin("abc")))
                .await??,
        )?,
        "abc3\r\n",
    )
}

async fn the_end_of_the_output_is_kept(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    for _ in 0..cx.scaled_amount(20, 2) {
        let output = sandbox
            .exec(on_terminal("head -c 200000 /dev/zero; printf done"))
            .await?;
        ensure_eq((output.stdout.len(), output.stdout.ends_with(b"done")), (200_004, true))?;
    }
    Ok(())
}
