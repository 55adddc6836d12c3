//! Who runs commands and owns files.

use sandkit_core::{Capability, Command, ErrorKind, NotStarted, Outcome, Sandbox, TerminalSize};

use crate::context::{Checked, Context, equal, holds, refused, run, succeeded};

checks! {
    a_user_with_no_entry_can_work [User],
    written_files_belong_to_the_user [User],
    file_calls_have_the_users_permissions [User],
    an_unknown_user_is_refused [User],
    one_call_can_be_another_user [SeveralUsers],
    file_calls_can_be_another_user [SeveralUsers],
    setuid_gains_nothing_by_default [SeveralUsers],
    setuid_works_when_asked_for [SeveralUsers, PrivilegeEscalation],
}

async fn a_user_with_no_entry_can_work(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().user("4321:55")).await?;
    equal(
        run(
            &sandbox,
            r#"touch f "$HOME/g" /tmp/h && echo $(id -u) $(id -g) >/dev/stdout"#,
        )
        .await?,
        "4321 55\n",
    )?;
    equal(sandbox.info().await?.user, "4321:55")
}

async fn written_files_belong_to_the_user(cx: Context) -> Checked {
    let (sandbox, host) = (cx.spawn(cx.spec().user("1234")).await?, tempfile::tempdir()?);
    let parent = sandbox.files().stat("/tmp").await?;
    std::fs::write(host.path().join("uploaded"), "")?;
    sandbox.files().write("/tmp/a/b/c.txt", "x").await?;
    sandbox.files().upload_dir(host.path(), "/tmp/a/tree").await?;
    let owners = run(
        &sandbox,
        "cd /tmp; echo x >>a/b/c.txt && touch a/b/d && stat -c %u a a/b a/b/c.txt a/tree a/tree/uploaded",
    )
    .await?;
    equal(owners, "1234\n".repeat(5))?;
    equal(
        sandbox.files().stat("/tmp").await.map(|now| (now.uid, now.mode))?,
        (parent.uid, parent.mode),
    )
}

async fn file_calls_have_the_users_permissions(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().user("1234")).await?;
    run(
        &sandbox,
        "mkdir shut; echo a >hidden; echo b >fixed; echo c >shut/open; chmod 0 hidden; chmod 444 fixed; chmod 555 shut",
    )
    .await?;
    let files = sandbox.files();
    refused(files.read("hidden").await, ErrorKind::PermissionDenied)?;
    refused(files.write("fixed", "").await, ErrorKind::PermissionDenied)?;
    refused(files.write("shut/new", "").await, ErrorKind::PermissionDenied)?;
    files.write("shut/open", "still writable").await?;
    equal(run(&sandbox, "cat fixed shut/open").await?, "b\nstill writable")
}

async fn an_unknown_user_is_refused(cx: Context) -> Checked {
    let error = refused(cx.spawn(cx.spec().user("no-such-user")).await, ErrorKind::InvalidInput)?;
    equal(error.message().contains("no-such-user"), true)
}

async fn one_call_can_be_another_user(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().user("1234")).await?;
    let show = || Command::shell("echo $(id -u) $(id -G) $HOME >/dev/stdout");
    equal(succeeded(sandbox.exec(show().user("root")).await?)?, "0 0 /root\n")?;
    let other = show().user("77:88");
    let other = if cx.supports(Capability::Terminal) {
        other.terminal(TerminalSize::default())
    } else {
        other
    };
    equal(succeeded(sandbox.exec(other).await?)?.trim_end(), "77 88 /home/77")?;
    equal(succeeded(sandbox.exec(show()).await?)?, "1234 0 /home/1234\n")?;
    equal(
        sandbox.exec(show().user("no-such-user")).await?.outcome,
        Outcome::NotStarted(NotStarted::NoSuchUser),
    )
}

async fn file_calls_can_be_another_user(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().user("1234")).await?;
    let (own, root) = (sandbox.files(), sandbox.files().as_user("root"));
    root.write_with_mode("/secret", "hush", 0o600).await?;
    refused(own.read("/secret").await, ErrorKind::PermissionDenied)?;
    refused(own.remove("/secret").await, ErrorKind::PermissionDenied)?;
    equal(holds(&sandbox, "cat /secret").await?, false)?;
    own.write("mine", "1").await?;
    root.write("mine", "2").await?;
    equal(
        (root.stat("/secret").await?.uid, root.stat("mine").await?.uid),
        (0, 1234),
    )?;
    refused(own.as_user("no-such-user").read("mine").await, ErrorKind::InvalidInput).map(drop)
}

async fn uid_through_setuid_program(sandbox: &Sandbox) -> Checked<String> {
    succeeded(
        sandbox
            .exec(Command::shell("cp $(command -v id) /tmp/id && chmod 4755 /tmp/id").user("root"))
            .await?,
    )?;
    run(sandbox, "/tmp/id -u").await
}

async fn setuid_gains_nothing_by_default(cx: Context) -> Checked {
    equal(
        uid_through_setuid_program(&cx.spawn(cx.spec().user("1234")).await?).await?,
        "1234\n",
    )
}

async fn setuid_works_when_asked_for(cx: Context) -> Checked {
    equal(
        uid_through_setuid_program(&cx.spawn(cx.spec().user("1234").allow_privilege_escalation()).await?).await?,
        "0\n",
    )
}
