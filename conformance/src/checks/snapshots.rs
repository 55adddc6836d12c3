//! Snapshots of a sandbox's files. The shell scripts here also serve the checks of archives and diffs.

use std::time::Duration;

use sandkit_core::{
    ByteSize, Capability, Command, ErrorKind, Mount, Sandbox, Shell, SnapshotId, SnapshotKind::Files, Spec,
};

use crate::assertions::{ensure, ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context, Stop};
use crate::probes::{sees_marker_process, start_marker_process};
use crate::workload::{python, run_shell, shell_succeeds};

checks! {
    every_kind_of_change_is_restored [FilesSnapshot],
    the_source_and_the_copy_part_ways [FilesSnapshot],
    unsynced_writes_are_all_there [FilesSnapshot],
    it_is_of_one_moment [FilesSnapshot],
    processes_go_on_and_are_not_copied [FilesSnapshot, Processes, Stdin],
    settings_are_inherited_unless_set [FilesSnapshot],
    extended_attributes_are_kept [FilesSnapshot, NativePrograms],
    a_replaced_folder_stays_replaced [FilesSnapshot],
    owners_are_kept [FilesSnapshot, SeveralUsers],
    a_mount_is_left_out_and_named [FilesSnapshot, Mounts, NativePrograms],
    they_are_listed_and_deleted [FilesSnapshot],
    a_cancelled_one_leaves_nothing [FilesSnapshot],
    a_long_chain_keeps_every_step [FilesSnapshot],
}

/// Builds `tree`, with each kind of file and mode.
///
/// `.wh.real` looks like an OCI whiteout, a name that some overlay file systems forbid. Modification times are set
/// explicitly, since a runtime's clock and the host's clock can stamp one write with two different seconds.
const BUILD_TREE: &str = r#"mkdir -p tree/empty tree/locked; cd tree
    printf '#!/bin/sh\necho ran\n' >script; chmod 4751 script; seq 200000 >large; : >'a b'
    (echo real >.wh.real) 2>/dev/null || true
    echo x >locked/file; chmod 555 locked; chmod 1777 empty
    ln -s script link; ln -s /etc/nowhere dangling
    touch -h -d @1500000000 . * */*; touch -d @1000000000 large empty"#;
/// Prints the metadata and checksums of what [`BUILD_TREE`] builds.
pub(super) const DESCRIBE_TREE: &str =
    "set -e; cd tree; stat -c '%N %F %a %u:%g %Y' . * */*; cksum script large odd*; [ ! -e .wh.real ] || cat .wh.real";

/// Runs [`BUILD_TREE`], and then the shell line `extra`. A file call adds a name that is not UTF-8, since not every shell
/// can write one.
pub(super) async fn build_tree(sandbox: &Sandbox, extra: &str) -> Checked {
    sandbox.files().write(&b"tree/odd\n\xff"[..], "x\n").await?;
    run_shell(sandbox, &format!("set -e; {BUILD_TREE}; {extra}"))
        .await
        .map(drop)
}

/// Builds the tree, adds a hard link and files elsewhere, and edits, deletes and replaces files of the image.
pub(super) async fn change_everything(sandbox: &Sandbox) -> Checked {
    let extra = r#"ln large ../same; echo tmp >/tmp/note; echo home >"$HOME/note"
        echo 'added:x:77:77::/:/bin/sh' >>/etc/passwd; rm /etc/group
        [ ! -d /etc/apt ] || { rm -r /etc/apt; mkdir /etc/apt; echo new >/etc/apt/only; }"#;
    build_tree(sandbox, extra).await
}

/// Describes all that [`change_everything`] touches, for comparison between two sandboxes.
pub(super) async fn describe_everything(sandbox: &Sandbox) -> Checked<String> {
    let extra =
        r#"stat -c %h large; cat /tmp/note "$HOME/note" /etc/passwd; ls -A /etc /tmp; ls -AR /etc/apt 2>&1 || true"#;
    run_shell(sandbox, &format!("{DESCRIBE_TREE}; {extra}")).await
}

async fn every_kind_of_change_is_restored(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    change_everything(&source).await?;
    let before = describe_everything(&source).await?;
    let snapshot = cx.snapshot(&source, Files).await?;
    source.teardown().await?;
    let copy = cx.restore(&snapshot).await?;
    ensure_eq(describe_everything(&copy).await?, before.as_str())?;
    ensure_eq(copy.files().exists("/etc/group").await?, false)?;
    // What a copy inherited must be in its own snapshots too.
    let second = cx.restore(&cx.snapshot(&copy, Files).await?).await?;
    ensure_eq(describe_everything(&second).await?, before)
}

async fn the_source_and_the_copy_part_ways(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    run_shell(&source, "echo shared >log").await?;
    let snapshot = cx.snapshot(&source, Files).await?;
    run_shell(&source, "echo source >>log").await?;
    ensure_eq(
        run_shell(&cx.restore(&snapshot).await?, "echo copy >>log; cat log").await?,
        "shared\ncopy\n",
    )?;
    ensure_eq(run_shell(&source, "cat log").await?, "shared\nsource\n")?;
    ensure_eq(run_shell(&cx.restore(&snapshot).await?, "cat log").await?, "shared\n")
}

async fn unsynced_writes_are_all_there(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    run_shell(&source, "for n in $(seq 1000); do echo $n >$n; done").await?;
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    ensure_eq(
        run_shell(&copy, "cat $(seq 1000)").await?,
        run_shell(&source, "seq 1000").await?,
    )
}

/// A loop appends to `a` and then to `z`, so `a` is at most one line ahead at any moment. The large file `m` sorts
/// between them, so a snapshot that copies files while the loop runs would find `z` ahead.
async fn it_is_of_one_moment(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    run_shell(
        &source,
        "head -c 30000000 /dev/urandom >m; while :; do echo >>a; echo >>z; done &",
    )
    .await?;
    cx.wait_until("the writer to start", || shell_succeeds(&source, "test -s z"))
        .await?;
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    let first = copy.files().stat("a").await?.size;
    let last = copy.files().stat("z").await?.size;
    ensure(
        first == last || first == last + 1,
        format!("`a` has {first} lines, and `z` has {last}"),
    )?;
    cx.wait_until("the writer to go on", || async {
        Ok(source.files().stat("z").await?.size > first + 10)
    })
    .await
}

async fn processes_go_on_and_are_not_copied(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let process = source
        .start(Command::shell("read line; echo got $line").open_stdin())
        .await?;
    start_marker_process(&cx, &source).await?;
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    ensure_eq(sees_marker_process(&copy).await?, false)?;
    process.write("it\n").await?;
    ensure_eq(
        expect_success(process.output().into_output(ByteSize::kib(1)).await?)?,
        "got it\n",
    )
}

async fn settings_are_inherited_unless_set(cx: Context) -> Checked {
    let mut spec = cx
        .spec()
        .env("A", "1")
        .env("B", "1")
        .workdir("/tmp/w")
        .shell(Shell::new(["sh", "-ec"]));
    if cx.supports(Capability::User) {
        spec = spec.user("1234");
    }
    if cx.supports(Capability::ProcessLimit) {
        spec = spec.pids(200);
    }
    let source = cx.spawn(spec).await?;
    let source_info = source.info().await?;
    let snapshot = cx.snapshot(&source, Files).await?;
    let copy = cx
        .spawn(cx.with_run_label(Spec::snapshot(snapshot.id)).env("B", "2"))
        .await?;
    ensure_eq(run_shell(&copy, "touch mine; echo $A $B $PWD").await?, "1 2 /tmp/w\n")?;
    let copy_info = copy.info().await?;
    ensure_eq(
        (copy_info.image, copy_info.user, copy_info.shell, copy_info.limits),
        (
            source_info.image,
            source_info.user,
            source_info.shell,
            source_info.limits,
        ),
    )
}

async fn extended_attributes_are_kept(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    // Only a refusal by the file system is a reason to skip. A missing `python3` fails the check.
    let set_attribute = "import os
open('file', 'w').close()
try: os.setxattr('file', 'user.note', b'a\\0b')
except OSError: print('unsupported')";
    if expect_success(source.exec(python(set_attribute)).await?)? == "unsupported\n" {
        return Err(Stop::Skipped(
            "the sandbox's file system has no extended attributes".into(),
        ));
    }
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    ensure_eq(
        run_shell(
            &copy,
            r#"python3 -c 'import os; print(os.getxattr("file", "user.note"))'"#,
        )
        .await?,
        "b'a\\x00b'\n",
    )
}

/// Nothing lists the new folder before the snapshot is taken, so the snapshot cannot rely on a cached listing.
async fn a_replaced_folder_stays_replaced(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let image_has_files = shell_succeeds(&source, r#"[ -d /etc/apt ] && [ -n "$(ls -A /etc/apt)" ]"#).await?;
    run_shell(
        &source,
        "rm -rf /etc/apt && mkdir /etc/apt && { ls /etc/skel || true; }",
    )
    .await?;
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    ensure_eq(
        (
            copy.files().list("/etc/apt").await?,
            source.files().list("/etc/apt").await?,
        ),
        (vec![], vec![]),
    )?;
    if !image_has_files {
        return Err(Stop::Skipped(
            "the image has no files in /etc/apt that could come back".into(),
        ));
    }
    Ok(())
}

/// Builds a folder, a file and a symlink that belong to another user and group. Needs root.
pub(super) const BUILD_OTHER_USERS_FILES: &str =
    "mkdir other; touch other/file; ln -s file other/link; chown -hR 1234:55 other; chmod 2750 other other/file";
/// Prints the owners and modes of what [`BUILD_OTHER_USERS_FILES`] builds.
pub(super) const PRINT_OWNERS: &str = "stat -c '%u:%g %a' other other/*";

async fn owners_are_kept(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    expect_success(
        source
            .exec(Command::shell(BUILD_OTHER_USERS_FILES).user("root"))
            .await?,
    )?;
    let snapshot = cx.snapshot(&source, Files).await?;
    let owners = async |copy: Sandbox| expect_success(copy.exec(Command::shell(PRINT_OWNERS).user("root")).await?);
    ensure_eq(
        owners(cx.restore(&snapshot).await?).await?,
        "1234:55 2750\n1234:55 2750\n1234:55 777\n",
    )?;
    let flattened = cx
        .spawn(
            cx.with_run_label(Spec::snapshot(snapshot.id))
                .user("7:8")
                .flatten_owners(),
        )
        .await?;
    ensure_eq(owners(flattened).await?, "7:8 2750\n7:8 2750\n7:8 777\n")
}

async fn a_mount_is_left_out_and_named(cx: Context) -> Checked {
    let host = tempfile::tempdir()?;
    let source = cx.spawn(cx.spec().mount(Mount::writable(host.path(), "/data"))).await?;
    run_shell(&source, "echo host >/data/file; echo own >file; mkfifo pipe").await?;
    let snapshot = cx.snapshot(&source, Files).await?;
    let copy = cx.restore(&snapshot).await?;
    ensure_eq(
        run_shell(
            &copy,
            "cat file; [ ! -e /data/file ] && { [ ! -e pipe ] || [ -p pipe ]; }",
        )
        .await?,
        "own\n",
    )?;
    ensure(
        snapshot.left_out.contains(&"/data".into()),
        format!("the mount is not in {:?}", snapshot.left_out),
    )
}

async fn they_are_listed_and_deleted(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    source.files().write("file", "kept").await?;
    let first = cx.snapshot(&source, Files).await?;
    let second = cx.snapshot(&source, Files).await?;
    let id: SnapshotId = first.id.to_string().parse()?;
    ensure_eq(
        (first.kind, cx.snapshots_of(&source).await?),
        (Files, vec![id.clone(), second.id.clone()]),
    )?;
    let copy = cx.restore(&first).await?;
    cx.backend().delete_snapshot(&id).await?;
    ensure_eq(cx.snapshots_of(&source).await?, [second.id])?;
    ensure_eq(copy.files().read_text("file").await?, "kept")?;
    expect_error(cx.restore(&first).await, ErrorKind::NotFound)?;
    expect_error(cx.backend().delete_snapshot(&id).await, ErrorKind::NotFound).map(drop)
}

async fn a_cancelled_one_leaves_nothing(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    run_shell(&source, "head -c 20000000 /dev/urandom >large").await?;
    let mut finished = Vec::new();
    for millis in [0, 1, 2, 5, 10, 20, 50, 100, 300] {
        if let Ok(taken) = tokio::time::timeout(
            cx.scaled_time(Duration::from_millis(millis)),
            cx.snapshot(&source, Files),
        )
        .await
        {
            finished.push(taken?.id);
        }
        ensure_eq(
            cx.with_timeout("the sandbox to go on", run_shell(&source, "echo ok"))
                .await??,
            "ok\n",
        )?;
    }
    cx.wait_until("the cancelled ones to go", || async {
        Ok(cx.snapshots_of(&source).await? == finished)
    })
    .await
}

/// At full scale, the chain of snapshots is longer than the 125 or so layers that a Docker image can have.
async fn a_long_chain_keeps_every_step(cx: Context) -> Checked {
    let mut sandbox = cx.spawn_default().await?;
    let steps = cx.scaled_amount(150, 10);
    for step in 1..=steps {
        sandbox.files().write(step.to_string(), format!("{step}\n")).await?;
        let snapshot = cx.snapshot(&sandbox, Files).await?;
        (sandbox, ()) = tokio::try_join!(cx.restore(&snapshot), sandbox.teardown())?;
        cx.backend().delete_snapshot(&snapshot.id).await?;
    }
    ensure_eq(
        run_shell(&sandbox, &format!("cat $(seq {steps})")).await?,
        run_shell(&sandbox, &format!("seq {steps}")).await?,
    )
}
