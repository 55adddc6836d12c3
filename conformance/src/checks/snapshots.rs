//! Snapshots of files.

use std::time::Duration;

use sandkit_core::{
    ByteSize, Capability, Command, ErrorKind, Mount, Sandbox, Shell, SnapshotId, SnapshotKind::Files, Spec,
};

use crate::context::{Checked, Context, Stop, ensure, equal, holds, refused, run, succeeded};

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

/// Makes one of each kind of thing in the work folder. Some overlays forbid the name that a layer gives a deletion.
/// Times are set, since a runtime's clock and its host's can stamp one write with two different seconds.
const FILL: &str = r#"mkdir -p tree/empty tree/locked; cd tree
    printf '#!/bin/sh\necho ran\n' >script; chmod 4751 script; seq 200000 >large; : >'a b'
    (echo real >.wh.real) 2>/dev/null || true
    echo x >locked/file; chmod 555 locked; chmod 1777 empty
    ln -s script link; ln -s /etc/nowhere dangling
    touch -h -d @1500000000 . * */*; touch -d @1000000000 large empty"#;
pub(super) const DESCRIBE: &str =
    "cd tree; stat -c '%N %F %a %u:%g %Y' . * */*; cksum script large odd*; [ ! -e .wh.real ] || cat .wh.real";

/// Runs [`FILL`] and then `rest`. The odd name comes through a file call, since not every shell can spell it.
pub(super) async fn fill(sandbox: &Sandbox, rest: &str) -> Checked {
    sandbox.files().write(&b"tree/odd\n\xff"[..], "x\n").await?;
    run(sandbox, &format!("set -e; {FILL}; {rest}")).await.map(drop)
}

/// Does that, and also edits, deletes and replaces what the image has.
pub(super) async fn change_everything(sandbox: &Sandbox) -> Checked {
    let rest = r#"ln large ../same; echo tmp >/tmp/note; echo home >"$HOME/note"
        echo 'added:x:77:77::/:/bin/sh' >>/etc/passwd; rm /etc/group
        [ ! -d /etc/apt ] || { rm -r /etc/apt; mkdir /etc/apt; echo new >/etc/apt/only; }"#;
    fill(sandbox, rest).await
}

pub(super) async fn describe_everything(sandbox: &Sandbox) -> Checked<String> {
    let rest =
        r#"stat -c %h large; cat /tmp/note "$HOME/note" /etc/passwd; ls -A /etc /tmp; ls -AR /etc/apt 2>&1 || true"#;
    run(sandbox, &format!("set -e; {DESCRIBE}; {rest}")).await
}

async fn every_kind_of_change_is_restored(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    change_everything(&source).await?;
    let (before, snapshot) = (describe_everything(&source).await?, cx.snapshot(&source, Files).await?);
    source.teardown().await?;
    let copy = cx.restore(&snapshot).await?;
    equal(describe_everything(&copy).await?, before.as_str())?;
    equal(copy.files().exists("/etc/group").await?, false)?;
    // What a copy inherited must be in its own snapshots too.
    let second = cx.restore(&cx.snapshot(&copy, Files).await?).await?;
    equal(describe_everything(&second).await?, before)
}

async fn the_source_and_the_copy_part_ways(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    run(&source, "echo shared >log").await?;
    let snapshot = cx.snapshot(&source, Files).await?;
    run(&source, "echo source >>log").await?;
    equal(
        run(&cx.restore(&snapshot).await?, "echo copy >>log; cat log").await?,
        "shared\ncopy\n",
    )?;
    equal(run(&source, "cat log").await?, "shared\nsource\n")?;
    equal(run(&cx.restore(&snapshot).await?, "cat log").await?, "shared\n")
}

async fn unsynced_writes_are_all_there(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    run(&source, "for n in $(seq 1000); do echo $n >$n; done").await?;
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    equal(run(&copy, "cat $(seq 1000)").await?, run(&source, "seq 1000").await?)
}

/// The writer keeps `a` at most one ahead of `z`, and a large file lies between them.
async fn it_is_of_one_moment(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    run(
        &source,
        "head -c 30000000 /dev/urandom >m; while :; do echo >>a; echo >>z; done &",
    )
    .await?;
    cx.until("the writer to start", || holds(&source, "test -s z")).await?;
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    let (first, last) = (copy.files().stat("a").await?.size, copy.files().stat("z").await?.size);
    ensure(
        first == last || first == last + 1,
        format!("`a` has {first} lines, and `z` has {last}"),
    )?;
    cx.until("the writer to go on", || async {
        Ok(source.files().stat("z").await?.size > first + 10)
    })
    .await
}

async fn processes_go_on_and_are_not_copied(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    let process = source
        .start(Command::shell("read line; echo got $line").open_stdin())
        .await?;
    run(&source, "sleep 654 &").await?;
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    equal(
        holds(&copy, "grep -qa 'sleep.65[4]' /proc/[0-9]*/cmdline").await?,
        false,
    )?;
    process.write("it\n").await?;
    equal(
        succeeded(process.output().into_output(ByteSize::kib(1)).await?)?,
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
    spec = if cx.supports(Capability::User) {
        spec.user("1234")
    } else {
        spec
    };
    spec = if cx.supports(Capability::ProcessLimit) {
        spec.pids(200)
    } else {
        spec
    };
    let source = cx.spawn(spec).await?;
    let (was, snapshot) = (source.info().await?, cx.snapshot(&source, Files).await?);
    let copy = cx.spawn(cx.labelled(Spec::snapshot(snapshot.id)).env("B", "2")).await?;
    equal(run(&copy, "touch mine; echo $A $B $PWD").await?, "1 2 /tmp/w\n")?;
    let is = copy.info().await?;
    equal(
        (is.image, is.user, is.shell, is.limits),
        (was.image, was.user, was.shell, was.limits),
    )
}

async fn extended_attributes_are_kept(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    if !holds(
        &source,
        r#"touch file; python3 -c 'import os; os.setxattr("file", "user.note", b"a\0b")'"#,
    )
    .await?
    {
        return Err(Stop::Skipped(
            "the sandbox's file system has no extended attributes".into(),
        ));
    }
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    equal(
        run(
            &copy,
            r#"python3 -c 'import os; print(os.getxattr("file", "user.note"))'"#,
        )
        .await?,
        "b'a\\x00b'\n",
    )
}

/// Nothing looks into the new folder before the snapshot does.
async fn a_replaced_folder_stays_replaced(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    run(&source, "rm -rf /etc/apt; mkdir /etc/apt; ls /etc/skel; true").await?;
    let copy = cx.restore(&cx.snapshot(&source, Files).await?).await?;
    equal(
        (
            copy.files().list("/etc/apt").await?,
            source.files().list("/etc/apt").await?,
        ),
        (vec![], vec![]),
    )
}

pub(super) const GIVE_AWAY: &str =
    "mkdir theirs; touch theirs/file; ln -s file theirs/link; chown -hR 1234:55 theirs; chmod 2750 theirs theirs/file";
pub(super) const OWNERS: &str = "stat -c '%u:%g %a' theirs theirs/*";

async fn owners_are_kept(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    succeeded(source.exec(Command::shell(GIVE_AWAY).user("root")).await?)?;
    let snapshot = cx.snapshot(&source, Files).await?;
    let owners = async |copy: Sandbox| succeeded(copy.exec(Command::shell(OWNERS).user("root")).await?);
    equal(
        owners(cx.restore(&snapshot).await?).await?,
        "1234:55 2750\n1234:55 2750\n1234:55 777\n",
    )?;
    let flattened = cx
        .spawn(cx.labelled(Spec::snapshot(snapshot.id)).user("7:8").flatten_owners())
        .await?;
    equal(owners(flattened).await?, "7:8 2750\n7:8 2750\n7:8 777\n")
}

async fn a_mount_is_left_out_and_named(cx: Context) -> Checked {
    let host = tempfile::tempdir()?;
    let source = cx.spawn(cx.spec().mount(Mount::writable(host.path(), "/data"))).await?;
    run(&source, "echo host >/data/file; echo own >file; mkfifo pipe").await?;
    let snapshot = cx.snapshot(&source, Files).await?;
    let copy = cx.restore(&snapshot).await?;
    equal(
        run(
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
    let source = cx.sandbox().await?;
    source.files().write("file", "kept").await?;
    let (first, second) = (cx.snapshot(&source, Files).await?, cx.snapshot(&source, Files).await?);
    let id: SnapshotId = first.id.to_string().parse()?;
    equal(
        (first.kind, cx.snapshots_of(&source).await?),
        (Files, vec![id.clone(), second.id.clone()]),
    )?;
    let copy = cx.restore(&first).await?;
    cx.backend().delete_snapshot(&id).await?;
    equal(cx.snapshots_of(&source).await?, [second.id])?;
    equal(copy.files().read_text("file").await?, "kept")?;
    refused(cx.restore(&first).await, ErrorKind::NotFound)?;
    refused(cx.backend().delete_snapshot(&id).await, ErrorKind::NotFound).map(drop)
}

async fn a_cancelled_one_leaves_nothing(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    run(&source, "head -c 20000000 /dev/urandom >large").await?;
    let mut finished = Vec::new();
    for millis in [0, 1, 2, 5, 10, 20, 50, 100, 300] {
        if let Ok(taken) =
            tokio::time::timeout(cx.longer(Duration::from_millis(millis)), cx.snapshot(&source, Files)).await
        {
            finished.push(taken?.id);
        }
        equal(cx.soon("the sandbox to go on", run(&source, "echo ok")).await??, "ok\n")?;
    }
    cx.until("the cancelled ones to go", || async {
        Ok(cx.snapshots_of(&source).await? == finished)
    })
    .await
}

/// At full scale, longer than the 125 or so layers that an image can have.
async fn a_long_chain_keeps_every_step(cx: Context) -> Checked {
    let mut sandbox = cx.sandbox().await?;
    let steps = cx.fewer(150, 10);
    for step in 1..=steps {
        sandbox.files().write(step.to_string(), format!("{step}\n")).await?;
        let snapshot = cx.snapshot(&sandbox, Files).await?;
        (sandbox, ()) = tokio::try_join!(cx.restore(&snapshot), sandbox.teardown())?;
        cx.backend().delete_snapshot(&snapshot.id).await?;
    }
    equal(
        run(&sandbox, &format!("cat $(seq {steps})")).await?,
        run(&sandbox, &format!("seq {steps}")).await?,
    )
}
