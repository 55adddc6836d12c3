//! Sessions: shells that keep their folder, variables and functions from one line to the next.

use sandkit_core::{ByteSize, Command, ErrorKind, Outcome, Shell, SnapshotKind};

use crate::assertions::{ensure, ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};

checks! {
    folder_and_variables_are_kept,
    bash_keeps_functions_arrays_and_aliases [NativePrograms],
    options_are_kept_on_and_off [NativePrograms],
    strict_mode_and_here_documents_do_not_wedge_it,
    it_survives_a_timeout,
    a_deleted_folder_stops_the_line,
    a_closed_one_says_so,
    a_named_one_is_reopened_listed_and_streamed,
    a_named_one_is_in_a_snapshot [FilesSnapshot],
}

/// The shells to test: the default one, and bash where there are native programs.
fn shells(cx: &Context) -> Vec<Shell> {
    let mut shells = vec![Shell::default()];
    if cx.supports(sandkit_core::Capability::NativePrograms) {
        shells.push(Shell::bash());
    }
    shells
}

async fn folder_and_variables_are_kept(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().env("REMOVED", "yes")).await?;
    for shell in shells(&cx) {
        let session = sandbox.session_with(shell.clone()).await?;
        let other = sandbox.session_with(shell).await?;
        let change_state = "mkdir -p 'a b'; cd 'a b'; plain=\"it's\n$$x\"; plain=${plain%%[0-9]*}; \
                            export SHARED=1; unset REMOVED; umask 027";
        expect_success(session.run(change_state).await?)?;
        let print_state =
            r#"printf '%s|' "$(pwd)" "$plain" "${REMOVED-unset}" "$(umask)" "$(sh -c 'echo $SHARED$plain')""#;
        for _ in 0..2 {
            ensure_eq(
                expect_success(session.run(print_state).await?)?,
                "/workspace/a b|it's\n|unset|0027|1|",
            )?;
        }
        ensure_eq(expect_success(session.run("cd -").await?)?, "/workspace\n")?;
        ensure_eq(expect_success(other.run(print_state).await?)?, "/workspace||yes|0022||")?;
    }
    Ok(())
}

async fn bash_keeps_functions_arrays_and_aliases(cx: Context) -> Checked {
    let session = cx.spawn_default().await?.session_with(Shell::bash()).await?;
    expect_success(
        session
            .run("greet() { echo \"hi $1\"; }; export -f greet; list=(a 'b c'); alias say=echo; trap 'echo bye' EXIT")
            .await?,
    )?;
    let output = session
        .run("greet \"${list[1]}\"; say there; bash -c 'greet child'")
        .await?;
    ensure_eq(
        (&*output.stdout_text(), &*output.stderr_text()),
        ("hi b c\nthere\nhi child\n", ""),
    )?;
    if cx.supports(sandkit_core::Capability::NativePrograms) {
        // Each of these makes bash stricter about the saved state.
        expect_success(
            session
                .run("odd-name() { :; }; export POSIXLY_CORRECT=1; readonly IFS; set -a")
                .await?,
        )?;
        let output = session
            .run("greet again; case $- in *a*) echo on; esac; env | grep ^__sandkit")
            .await?;
        ensure_eq((&*output.stdout_text(), &*output.stderr_text()), ("hi again\non\n", ""))?;
    }
    Ok(())
}

async fn options_are_kept_on_and_off(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    for shell in shells(&cx) {
        let (change, print) = if shell == Shell::bash() {
            (
                "set -efu +B; shopt -s nullglob; shopt -u sourcepath",
                "set +o; shopt -p",
            )
        } else {
            ("set -efu", "set +o")
        };
        let session = sandbox.session_with(shell).await?;
        for change in [change, "IFS=x; set +e -C"] {
            let expected = expect_success(session.run(format!("{change}; {print}")).await?)?;
            ensure_eq(expect_success(session.run(print).await?)?, &*expected)?;
        }
    }
    Ok(())
}

async fn strict_mode_and_here_documents_do_not_wedge_it(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    for shell in shells(&cx) {
        let strict = if shell == Shell::bash() {
            "set -euo pipefail"
        } else {
            "set -eu"
        };
        let session = sandbox.session_with(shell).await?;
        for (line, code, stdout) in [
            (strict, 0, ""),
            ("false", 1, ""),
            ("false; echo unreached", 1, ""),
            ("cat <<END\nbody\nEND", 0, "body\n"),
            ("kept=1; exit 3", 3, ""),
            ("echo 'unfinished", 2, ""),
            ("echo ok $kept", 0, "ok 1\n"),
        ] {
            let output = cx.with_timeout(line, session.run(line)).await??;
            ensure_eq(
                (line, output.outcome, &*output.stdout_text()),
                (line, Outcome::Exited(code), stdout),
            )?;
        }
    }
    Ok(())
}

async fn it_survives_a_timeout(cx: Context) -> Checked {
    let session = cx.spawn_default().await?.session().await?;
    expect_success(session.run("cd /tmp; kept=1").await?)?;
    let slow = Command::shell("echo started; sleep 600").timeout(cx.scaled_seconds(2));
    let output = cx.with_timeout("the timeout", session.exec(slow)).await??;
    ensure_eq(
        (output.outcome, &*output.stdout_text()),
        (Outcome::TimedOut, "started\n"),
    )?;
    ensure_eq(expect_success(session.run("echo $kept $PWD").await?)?, "1 /tmp\n")
}

async fn a_deleted_folder_stops_the_line(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    for shell in shells(&cx) {
        let session = sandbox.session_with(shell).await?;
        expect_success(session.run("mkdir old-cwd; cd old-cwd").await?)?;
        sandbox.files().remove("old-cwd").await?;
        let output = session.run("echo ran").await?;
        ensure(
            !output.success() && output.stdout.is_empty() && output.stderr_text().contains("old-cwd"),
            format!("{output:?}"),
        )?;
        ensure_eq(expect_success(session.run("pwd").await?)?, "/workspace\n")?;
    }
    Ok(())
}

async fn a_closed_one_says_so(cx: Context) -> Checked {
    let session = cx.spawn_default().await?.session().await?;
    expect_error(
        session.exec(Command::shell("pwd").cwd("/tmp")).await,
        ErrorKind::InvalidInput,
    )?;
    session.close().await?;
    session.close().await?;
    let with_little_output = Command::shell("true").output_cap(ByteSize::bytes(8));
    expect_error(session.exec(with_little_output).await, ErrorKind::NotFound)?;
    expect_error(session.run("true").await, ErrorKind::NotFound).map(drop)
}

async fn a_named_one_is_reopened_listed_and_streamed(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let shell = Shell::new(["/bin/sh", "-u", "-c"]);
    let open = || sandbox.named_session_with("build", shell.clone());
    let (first, second) = tokio::try_join!(open(), open())?;
    let (_, events) = first.stream(Command::shell("cd /tmp; kept=1; echo streamed")).await?;
    ensure_eq(
        expect_success(events.into_output(ByteSize::kib(1)).await?)?,
        "streamed\n",
    )?;

    let reopened = sandbox.named_session("build").await?;
    ensure_eq(reopened.shell(), &shell)?;
    ensure_eq(expect_success(reopened.run("echo $kept $PWD").await?)?, "1 /tmp\n")?;
    let in_another_shell = sandbox.named_session_with("build", Shell::default()).await;
    expect_error(in_another_shell, ErrorKind::AlreadyExists)?;
    ensure_eq(sandbox.sessions().await?, ["build"])?;

    second.close().await?;
    first.close().await?;
    ensure_eq(sandbox.sessions().await?, [""; 0])?;
    let (_, events) = first.stream(Command::shell("true")).await?;
    expect_error(events.into_output(ByteSize::kib(1)).await, ErrorKind::NotFound).map(drop)
}

async fn a_named_one_is_in_a_snapshot(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let session = sandbox.named_session("build").await?;
    expect_success(session.run("kept=before").await?)?;
    let snapshot = cx.snapshot(&sandbox, SnapshotKind::Files).await?;
    expect_success(session.run("kept=after").await?)?;
    let copy = cx.restore(&snapshot).await?.named_session("build").await?;
    ensure_eq(expect_success(copy.run("echo $kept").await?)?, "before\n")
}
