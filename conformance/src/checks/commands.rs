//! Running a command: its arguments, variables, folder and shell, and the outcome that it reports.

use std::time::Duration;

use sandkit_core::{Capability, Command, ErrorKind, NotStarted, Outcome, Shell, Signal};

use crate::assertions::{ensure, ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};
use crate::probes::are_processes_gone;
use crate::workload::{run_shell, shell_succeeds};

checks! {
    a_failure_is_a_result,
    arguments_arrive_exactly,
    arguments_that_are_not_text_arrive_or_are_refused,
    variables_come_from_the_call_then_the_sandbox,
    the_folder_defaults_to_an_empty_workspace,
    the_work_folder_can_be_chosen,
    the_shell_can_be_chosen [NativePrograms],
    a_signal_is_not_an_exit_code [NativePrograms],
    signals_start_at_their_defaults [NativePrograms],
    what_cannot_start_says_why [NativePrograms],
    a_background_child_neither_holds_the_call_nor_dies,
    orphans_are_reaped [NativePrograms],
    a_long_script_runs_or_names_the_limit,
    many_run_at_once,
}

async fn a_failure_is_a_result(cx: Context) -> Checked {
    let output = cx
        .spawn_default()
        .await?
        .exec(Command::shell("echo out; echo err >&2; sleep 0.2; exit 7"))
        .await?;
    ensure_eq(
        (output.outcome, &*output.stdout_text(), &*output.stderr_text()),
        (Outcome::Exited(7), "out\n", "err\n"),
    )?;
    ensure(
        output.duration >= Duration::from_millis(200),
        format!("it slept 200 ms, and took {:?}", output.duration),
    )
}

async fn arguments_arrive_exactly(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let args = ["two words", "", "$HOME `x` *", "it's \"so\"", "a\nb", "日本"];
    for command in argument_printers() {
        ensure_eq(
            sandbox.exec(command.args(args)).await?.stdout,
            (args.join("|") + "|").as_bytes(),
        )?;
    }
    Ok(())
}

async fn arguments_that_are_not_text_arrive_or_are_refused(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    for command in argument_printers() {
        match sandbox.exec(command.arg(b"\xff")).await {
            Err(error) if error.kind() == ErrorKind::Unsupported && !cx.supports(Capability::NativePrograms) => ensure(
                error.message().contains("UTF-8"),
                format!("it does not say why: {error}"),
            )?,
            output => ensure_eq(output?.stdout, b"\xff|")?,
        }
    }
    Ok(())
}

/// Two commands that print each further argument followed by `|`: a program, and a shell line.
fn argument_printers() -> [Command; 2] {
    [
        Command::new("printf").arg("%s|"),
        Command::shell(r#"printf '%s|' "$@""#),
    ]
}

async fn variables_come_from_the_call_then_the_sandbox(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().env("A", "sandbox").env("B", "sandbox")).await?;
    let print_variables = || Command::shell(r#"printf '%s|' "$A" "$B" "$C""#);
    ensure_eq(
        expect_success(
            sandbox
                .exec(print_variables().env("B", "call").env("C", "x=y\n'z'"))
                .await?,
        )?,
        "sandbox|call|x=y\n'z'|",
    )?;
    ensure_eq(
        expect_success(sandbox.exec(print_variables()).await?)?,
        "sandbox|sandbox||",
    )?;
    expect_error(
        sandbox.exec(print_variables().env("A=B", "c")).await,
        ErrorKind::InvalidInput,
    )
    .map(drop)
}

async fn the_folder_defaults_to_an_empty_workspace(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    ensure_eq(
        run_shell(&sandbox, r#"pwd; ls -A; mkdir sub; touch "$HOME/probe" /tmp/probe"#).await?,
        "/workspace\n",
    )?;
    ensure_eq(
        expect_success(sandbox.exec(Command::shell("pwd").cwd("sub")).await?)?,
        "/workspace/sub\n",
    )?;
    ensure_eq(
        expect_success(sandbox.exec(Command::shell("pwd").cwd("/tmp")).await?)?,
        "/tmp\n",
    )
}

async fn the_work_folder_can_be_chosen(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().workdir("/tmp/my app")).await?;
    sandbox.files().write("a", "here").await?;
    ensure_eq(run_shell(&sandbox, "pwd; cat a").await?, "/tmp/my app\nhere")?;
    ensure_eq(sandbox.info().await?.workdir, "/tmp/my app")
}

async fn the_shell_can_be_chosen(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().shell(Shell::bash())).await?;
    ensure_eq(run_shell(&sandbox, "echo {1..3}").await?, "1 2 3\n")?;
    // The documented way to reach tools that an image sets up in ~/.bashrc.
    run_shell(&sandbox, r#"echo 'export FROM_RC=yes' >>"$HOME/.bashrc""#).await?;
    let interactive = Command::shell("echo $FROM_RC").with_shell(Shell::new(["bash", "-ic"]));
    ensure_eq(expect_success(sandbox.exec(interactive).await?)?, "yes\n")?;
    let missing = sandbox
        .exec(Command::shell("true").with_shell(Shell::new(["/no/shell", "-c"])))
        .await?;
    ensure_eq(missing.outcome, Outcome::NotStarted(NotStarted::NoSuchProgram))?;
    ensure(
        missing.stderr_text().contains("no shell"),
        format!("it does not say so: {missing:?}"),
    )
}

async fn a_signal_is_not_an_exit_code(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    for (line, outcome) in [
        ("exit 137", Outcome::Exited(137)),
        ("kill -9 $$", Outcome::Signalled(Signal::KILL)),
        ("kill -TERM $$", Outcome::Signalled(Signal::TERM)),
    ] {
        ensure_eq(sandbox.exec(Command::shell(line)).await?.outcome, outcome)?;
    }
    Ok(())
}

async fn signals_start_at_their_defaults(cx: Context) -> Checked {
    let output = cx
        .spawn_default()
        .await?
        .exec(Command::new("bash").args(["-c", "yes | head -n 1; echo ${PIPESTATUS[0]}"]))
        .await?;
    ensure_eq((&*output.stdout_text(), &*output.stderr_text()), ("y\n141\n", ""))
}

async fn what_cannot_start_says_why(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    sandbox.files().write("plain", "#!/bin/sh\n").await?;
    for (command, reason, culprit) in [
        (Command::new("no-such-tool"), NotStarted::NoSuchProgram, "no-such-tool"),
        (Command::new("./plain"), NotStarted::NotExecutable, "./plain"),
        (
            Command::new("true").cwd("missing"),
            NotStarted::NoSuchCwd,
            "/workspace/missing",
        ),
    ] {
        let output = sandbox.exec(command).await?;
        ensure_eq(output.outcome, Outcome::NotStarted(reason))?;
        ensure_eq(output.stderr_text(), format!("sandkit: {culprit}: {reason}\n"))?;
    }
    ensure_eq(
        sandbox.exec(Command::shell("no-such-tool")).await?.outcome,
        Outcome::Exited(127),
    )?;
    ensure_eq(
        sandbox.exec(Command::shell("./plain")).await?.outcome,
        Outcome::Exited(126),
    )
}

async fn a_background_child_neither_holds_the_call_nor_dies(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    // The child goes on only after the call has returned, and then writes more than any pipe holds.
    let line =
        "(until [ -e go ]; do sleep 0.05; done; head -c 5000000 /dev/zero && echo late >&2 && touch alive) & echo up";
    ensure_eq(
        cx.with_timeout("the call to return", run_shell(&sandbox, line))
            .await??,
        "up\n",
    )?;
    run_shell(&sandbox, "touch go").await?;
    cx.wait_until("the child to finish", || shell_succeeds(&sandbox, "test -e alive"))
        .await
}

async fn orphans_are_reaped(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let orphan: u32 = run_shell(&sandbox, "sleep 0.2 & echo $!").await?.trim().parse()?;
    let orphan = orphan.to_string();
    cx.wait_until("the orphan to be reaped", || are_processes_gone(&sandbox, &orphan))
        .await
}

async fn a_long_script_runs_or_names_the_limit(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let script = |letters| format!("text='{}'; printf %s \"$text\" | wc -c; echo $#", "é".repeat(letters));
    ensure_eq(run_shell(&sandbox, &script(100 * 1024)).await?, "204800\n0\n")?;
    let arguments = vec!["a".repeat(99_999); 19];
    let count_bytes = Command::new("sh").args(["-c", r#"printf %s "$*" | wc -c"#, "sh"]);
    if cx.supports(Capability::NativePrograms) {
        ensure_eq(
            expect_success(sandbox.exec(count_bytes.args(arguments)).await?)?,
            "1899999\n",
        )?;
    }
    let error = expect_error(
        sandbox.exec(Command::shell(script(1 << 20))).await,
        ErrorKind::LimitExceeded,
    )?;
    ensure(
        error.message().contains("2MiB"),
        format!("it does not name the limit: {error}"),
    )
}

async fn many_run_at_once(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    // Each command waits for the files of all the others, so none can end until all have started.
    let lines: Vec<_> = (0..24)
        .map(|index| format!("touch {index}; until [ $(ls | wc -l) = 24 ]; do sleep 0.1; done; echo {index}"))
        .collect();
    let all = futures_util::future::try_join_all(lines.iter().map(|line| run_shell(&sandbox, line)));
    ensure_eq(
        cx.with_timeout("24 commands to meet", all).await??,
        (0..24).map(|index| format!("{index}\n")).collect::<Vec<_>>(),
    )
}
