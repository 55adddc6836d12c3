//! Running a command, and how it ends.

use std::time::Duration;

use sandkit_core::{Capability, Command, ErrorKind, NotStarted, Outcome, Shell, Signal};

use crate::context::{Checked, Context, ensure, equal, holds, refused, run, succeeded};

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
        .sandbox()
        .await?
        .exec(Command::shell("echo out; echo err >&2; sleep 0.2; exit 7"))
        .await?;
    equal(
        (output.outcome, &*output.stdout_text(), &*output.stderr_text()),
        (Outcome::Exited(7), "out\n", "err\n"),
    )?;
    ensure(
        output.duration >= Duration::from_millis(200),
        format!("it slept 200 ms, and took {:?}", output.duration),
    )
}

async fn arguments_arrive_exactly(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let args = ["two words", "", "$HOME `x` *", "it's \"so\"", "a\nb", "日本"];
    for command in printers() {
        equal(
            sandbox.exec(command.args(args)).await?.stdout,
            (args.join("|") + "|").as_bytes(),
        )?;
    }
    Ok(())
}

async fn arguments_that_are_not_text_arrive_or_are_refused(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    for command in printers() {
        match sandbox.exec(command.arg(b"\xff")).await {
            Err(error) if error.kind() == ErrorKind::Unsupported && !cx.supports(Capability::NativePrograms) => ensure(
                error.message().contains("UTF-8"),
                format!("it does not say why: {error}"),
            )?,
            output => equal(output?.stdout, b"\xff|")?,
        }
    }
    Ok(())
}

fn printers() -> [Command; 2] {
    [
        Command::new("printf").arg("%s|"),
        Command::shell(r#"printf '%s|' "$@""#),
    ]
}

async fn variables_come_from_the_call_then_the_sandbox(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().env("A", "sandbox").env("B", "sandbox")).await?;
    let show = || Command::shell(r#"printf '%s|' "$A" "$B" "$C""#);
    equal(
        succeeded(sandbox.exec(show().env("B", "call").env("C", "x=y\n'z'")).await?)?,
        "sandbox|call|x=y\n'z'|",
    )?;
    equal(succeeded(sandbox.exec(show()).await?)?, "sandbox|sandbox||")?;
    refused(sandbox.exec(show().env("A=B", "c")).await, ErrorKind::InvalidInput).map(drop)
}

async fn the_folder_defaults_to_an_empty_workspace(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    equal(
        run(&sandbox, r#"pwd; ls -A; mkdir sub; touch "$HOME/probe" /tmp/probe"#).await?,
        "/workspace\n",
    )?;
    equal(
        succeeded(sandbox.exec(Command::shell("pwd").cwd("sub")).await?)?,
        "/workspace/sub\n",
    )?;
    equal(
        succeeded(sandbox.exec(Command::shell("pwd").cwd("/tmp")).await?)?,
        "/tmp\n",
    )
}

async fn the_work_folder_can_be_chosen(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().workdir("/tmp/my app")).await?;
    sandbox.files().write("a", "here").await?;
    equal(run(&sandbox, "pwd; cat a").await?, "/tmp/my app\nhere")?;
    equal(sandbox.info().await?.workdir, "/tmp/my app")
}

async fn the_shell_can_be_chosen(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().shell(Shell::bash())).await?;
    equal(run(&sandbox, "echo {1..3}").await?, "1 2 3\n")?;
    // The documented way to reach tools that an image sets up in ~/.bashrc.
    run(&sandbox, r#"echo 'export FROM_RC=yes' >>"$HOME/.bashrc""#).await?;
    let interactive = Command::shell("echo $FROM_RC").with_shell(Shell::new(["bash", "-ic"]));
    equal(succeeded(sandbox.exec(interactive).await?)?, "yes\n")?;
    let missing = sandbox
        .exec(Command::shell("true").with_shell(Shell::new(["/no/shell", "-c"])))
        .await?;
    equal(missing.outcome, Outcome::NotStarted(NotStarted::NoSuchProgram))?;
    ensure(
        missing.stderr_text().contains("no shell"),
        format!("it does not say so: {missing:?}"),
    )
}

async fn a_signal_is_not_an_exit_code(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    for (line, outcome) in [
        ("exit 137", Outcome::Exited(137)),
        ("kill -9 $$", Outcome::Signalled(Signal::KILL)),
        ("kill -TERM $$", Outcome::Signalled(Signal::TERM)),
    ] {
        equal(sandbox.exec(Command::shell(line)).await?.outcome, outcome)?;
    }
    Ok(())
}

async fn signals_start_at_their_defaults(cx: Context) -> Checked {
    let output = cx
        .sandbox()
        .await?
        .exec(Command::new("bash").args(["-c", "yes | head -n 1; echo ${PIPESTATUS[0]}"]))
        .await?;
    equal((&*output.stdout_text(), &*output.stderr_text()), ("y\n141\n", ""))
}

async fn what_cannot_start_says_why(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    sandbox.files().write("plain", "#!/bin/sh\n").await?;
    for (command, reason, named) in [
        (Command::new("no-such-tool"), NotStarted::NoSuchProgram, "no-such-tool"),
        (Command::new("./plain"), NotStarted::NotExecutable, "./plain"),
        (
            Command::new("true").cwd("missing"),
            NotStarted::NoSuchCwd,
            "/workspace/missing",
        ),
    ] {
        let output = sandbox.exec(command).await?;
        equal(output.outcome, Outcome::NotStarted(reason))?;
        equal(output.stderr_text(), format!("sandkit: {named}: {reason}\n"))?;
    }
    equal(
        sandbox.exec(Command::shell("no-such-tool")).await?.outcome,
        Outcome::Exited(127),
    )?;
    equal(
        sandbox.exec(Command::shell("./plain")).await?.outcome,
        Outcome::Exited(126),
    )
}

async fn a_background_child_neither_holds_the_call_nor_dies(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    // The child goes on only after the call has returned, and then writes more than any pipe holds.
    let line =
        "(until [ -e go ]; do sleep 0.05; done; head -c 5000000 /dev/zero && echo late >&2 && touch alive) & echo up";
    equal(cx.soon("the call to return", run(&sandbox, line)).await??, "up\n")?;
    run(&sandbox, "touch go").await?;
    cx.until("the child to finish", || holds(&sandbox, "test -e alive"))
        .await
}

async fn orphans_are_reaped(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let orphan = run(&sandbox, "sleep 0.2 & echo $!").await?;
    let reaped = format!("test ! -e /proc/{orphan}");
    cx.until("the orphan to be reaped", || holds(&sandbox, &reaped)).await
}

async fn a_long_script_runs_or_names_the_limit(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let script = |letters| format!("text='{}'; printf %s \"$text\" | wc -c; echo $#", "é".repeat(letters));
    equal(run(&sandbox, &script(100 * 1024)).await?, "204800\n0\n")?;
    let error = refused(
        sandbox.exec(Command::shell(script(1 << 20))).await,
        ErrorKind::LimitExceeded,
    )?;
    ensure(
        error.message().contains("1MiB"),
        format!("it does not name the limit: {error}"),
    )
}

async fn many_run_at_once(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    // None can end until all have started.
    let lines: Vec<_> = (0..24)
        .map(|index| format!("touch {index}; until [ $(ls | wc -l) = 24 ]; do sleep 0.1; done; echo {index}"))
        .collect();
    let all = futures_util::future::try_join_all(lines.iter().map(|line| run(&sandbox, line)));
    equal(
        cx.soon("24 commands to meet", all).await??,
        (0..24).map(|index| format!("{index}\n")).collect::<Vec<_>>(),
    )
}
