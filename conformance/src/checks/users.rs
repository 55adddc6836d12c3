//! Which user runs a command, owns a written file, and is checked for permission.

use sandkit_core::{Capability, Command, ErrorKind, NotStarted, Outcome, Sandbox, TerminalSize};

use crate::assertions::{ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};
use crate::workload::{run_shell, shell_succeeds};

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
    ensure_eq(
        run_shell(
            &sandbox,
            r#"touch f "$HOME/g" /tmp/h && echo $(id -u) $(id -g) >/dev/stdout"#,
        )
        .await?,
        "4321 55\n",
    )?;
    ensure_eq(sandbox.info().await?.user, "4321:55")
}

async fn written_files_belong_to_the_user(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().user("1234")).await?;
    let host = tempfile::tempdir()?;
    let parent = sandbox.files().stat("/tmp").await?;
    std::fs::write(host.path().join("uploaded"), "")?;
    sandbox.files().write("/tmp/a/b/c.txt", "x").await?;
    sandbox.files().upload_dir(host.path(), "/tmp/a/tree").await?;
    let owners = run_shell(
        &sandbox,
        "cd /tmp; echo x >>a/b/c.txt && touch a/b/d && stat -c %u a a/b a/b/c.txt a/tree a/tree/uploaded",
    )
    .await?;
    ensure_eq(owners, "1234\n".repeat(5))?;
    ensure_eq(
        sandbox.files().stat("/tmp").await.map(|now| (now.uid, now.mode))?,
        (parent.uid, parent.mode),
    )
}

async fn file_calls_have_the_users_permissions(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().user("1234")).await?;
    run_shell(
        &sandbox,
        "mkdir shut; echo a >hidden; echo b >fixed; echo c >shut/open; chmod 0 hidden; chmod 444 fixed; chmod 555 shut",
    )
    .await?;
    let files = sandbox.files();
    expect_error(files.read("hidden").await, ErrorKind::PermissionDenied)?;
    expect_error(files.write("fixed", "").await, ErrorKind::PermissionDenied)?;
    expect_error(files.write("shut/new", "").await, ErrorKind::PermissionDenied)?;
    files.write("shut/open", "still writable").await?;
    ensure_eq(run_shell(&sandbox, "cat fixed shut/open").await?, "b\nstill writable")
}

async fn an_unknown_user_is_refused(cx: Context) -> Checked {
    let error = expect_error(cx.spawn(cx.spec().user("no-such-user")).await, ErrorKind::InvalidInput)?;
    ensure_eq(error.message().contains("no-such-user"), true)
}

async fn one_call_can_be_another_user(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().user("1234")).await?;
    let print_identity = || Command::shell("echo $(id -u) $(id -G) $HOME >/dev/stdout");
    ensure_eq(
        expect_success(sandbox.exec(print_identity().user("root")).await?)?,
        "0 0 /root\n",
    )?;
    let mut other = print_identity().user("77:88");
    if cx.supports(Capability::Terminal) {
        other = other.terminal(TerminalSize::default());
    }
    ensure_eq(expect_success(sandbox.exec(other).await?)?.trim_end(), "77 88 /home/77")?;
    ensure_eq(
        expect_success(sandbox.exec(print_identity()).await?)?,
        "1234 0 /home/1234\n",
    )?;
    ensure_eq(
        sandbox.exec(print_identity().user("no-such-user")).await?.outcome,
        Outcome::NotStarted(NotStarted::NoSuchUser),
    )
}

async fn file_calls_can_be_another_user(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().user("1234")).await?;
    let as_default_user = sandbox.files();
    let as_root = sandbox.files().as_user("root");
    as_root.write_with_mode("/secret", "hush", 0o600).await?;
    expect_error(as_default_user.read("/secret").await, ErrorKind::PermissionDenied)?;
    expect_error(as_default_user.remove("/secret").await, ErrorKind::PermissionDenied)?;
    ensure_eq(
        expect_success(sandbox.exec(Command::shell("cat /secret").user("root")).await?)?,
        "hush",
    )?;
    ensure_eq(shell_succeeds(&sandbox, "cat /secret").await?, false)?;
    as_default_user.write("mine", "1").await?;
    as_root.write("mine", "2").await?;
    ensure_eq(
        (as_root.stat("/secret").await?.uid, as_root.stat("mine").await?.uid),
        (0, 1234),
    )?;
    expect_error(
        as_default_user.as_user("no-such-user").read("mine").await,
        ErrorKind::InvalidInput,
    )
    .map(drop)
}

/// Installs a setuid-root copy of `id`, and returns the effective uid that the copy prints for the sandbox's user.
async fn uid_through_setuid_program(sandbox: &Sandbox) -> Checked<String> {
    expect_success(
        sandbox
            .exec(Command::shell("cp $(command -v id) /tmp/id && chmod 4755 /tmp/id").user("root"))
            .await?,
    )?;
    // Without the owner and the setuid bit, an unchanged uid would prove nothing.
    ensure_eq(run_shell(sandbox, "stat -c '%u %a' /tmp/id").await?, "0 4755\n")?;
    run_shell(sandbox, "/tmp/id -u").await
}

async fn setuid_gains_nothing_by_default(cx: Context) -> Checked {
    ensure_eq(
        uid_through_setuid_program(&cx.spawn(cx.spec().user("1234")).await?).await?,
        "1234\n",
    )
}

async fn setuid_works_when_asked_for(cx: Context) -> Checked {
    ensure_eq(
        uid_through_setuid_program(&cx.spawn(cx.spec().user("1234").allow_privilege_escalation()).await?).await?,
        "0\n",
    )
}
