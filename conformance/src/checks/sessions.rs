//! Shells that remember.

use sandkit_core::{Command, ErrorKind, Outcome, Shell};

use crate::context::{Checked, Context, ensure, equal, refused, succeeded};

checks! {
    folder_and_variables_are_kept,
    bash_keeps_functions_arrays_and_aliases [NativePrograms],
    strict_mode_and_here_documents_do_not_wedge_it,
    it_survives_a_timeout,
    a_deleted_folder_stops_the_line,
    a_closed_one_says_so,
}

fn shells(cx: &Context) -> Vec<Shell> {
    let bash = cx.supports(sandkit_core::Capability::NativePrograms).then(Shell::bash);
    [Shell::default()].into_iter().chain(bash).collect()
}

async fn folder_and_variables_are_kept(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().env("DOOMED", "yes")).await?;
    for shell in shells(&cx) {
        let (session, other) = (
            sandbox.session_with(shell.clone()).await?,
            sandbox.session_with(shell).await?,
        );
        succeeded(session.run("mkdir -p 'a b'; cd 'a b'; plain=\"it's\n$$x\"; plain=${plain%%[0-9]*}; export SHARED=1; unset DOOMED; umask 027").await?)?;
        let show = r#"printf '%s|' "$(pwd)" "$plain" "${DOOMED-unset}" "$(umask)" "$(sh -c 'echo $SHARED$plain')""#;
        for _ in 0..2 {
            equal(
                succeeded(session.run(show).await?)?,
                "/workspace/a b|it's\n|unset|0027|1|",
            )?;
        }
        equal(succeeded(session.run("cd -").await?)?, "/workspace\n")?;
        equal(succeeded(other.run(show).await?)?, "/workspace||yes|0022||")?;
    }
    Ok(())
}

async fn bash_keeps_functions_arrays_and_aliases(cx: Context) -> Checked {
    let session = cx.sandbox().await?.session_with(Shell::bash()).await?;
    succeeded(
        session
            .run("greet() { echo \"hi $1\"; }; export -f greet; list=(a 'b c'); alias say=echo; trap 'echo bye' EXIT")
            .await?,
    )?;
    let output = session
        .run("greet \"${list[1]}\"; say there; bash -c 'greet child'")
        .await?;
    equal(
        (&*output.stdout_text(), &*output.stderr_text()),
        ("hi b c\nthere\nhi child\n", ""),
    )
}

async fn strict_mode_and_here_documents_do_not_wedge_it(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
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
            let output = cx.soon(line, session.run(line)).await??;
            equal(
                (line, output.outcome, &*output.stdout_text()),
                (line, Outcome::Exited(code), stdout),
            )?;
        }
    }
    Ok(())
}

async fn it_survives_a_timeout(cx: Context) -> Checked {
    let session = cx.sandbox().await?.session().await?;
    succeeded(session.run("cd /tmp; kept=1").await?)?;
    let slow = Command::shell("echo started; sleep 600").timeout(cx.seconds(2));
    let output = cx.soon("the timeout", session.exec(slow)).await??;
    equal(
        (output.outcome, &*output.stdout_text()),
        (Outcome::TimedOut, "started\n"),
    )?;
    equal(succeeded(session.run("echo $kept $PWD").await?)?, "1 /tmp\n")
}

async fn a_deleted_folder_stops_the_line(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    for shell in shells(&cx) {
        let session = sandbox.session_with(shell).await?;
        succeeded(session.run("mkdir doomed; cd doomed").await?)?;
        sandbox.files().remove("doomed").await?;
        let output = session.run("echo ran").await?;
        ensure(
            !output.success() && output.stdout.is_empty() && output.stderr_text().contains("doomed"),
            format!("{output:?}"),
        )?;
        equal(succeeded(session.run("pwd").await?)?, "/workspace\n")?;
    }
    Ok(())
}

async fn a_closed_one_says_so(cx: Context) -> Checked {
    let session = cx.sandbox().await?.session().await?;
    refused(
        session.exec(Command::shell("pwd").cwd("/tmp")).await,
        ErrorKind::InvalidInput,
    )?;
    session.close().await?;
    session.close().await?;
    refused(session.run("true").await, ErrorKind::NotFound).map(drop)
}
