//! Host folders in a sandbox.

use std::fs;

use sandkit_core::{ErrorKind, Mount};

use crate::context::{Checked, Context, equal, holds, refused, run};

checks! {
    a_read_only_mount_cannot_be_changed [Mounts],
    a_writable_mount_is_shared_both_ways [Mounts],
    mounts_nest_in_any_order [Mounts],
    a_single_file_can_be_mounted [Mounts],
    a_link_in_a_mount_does_not_lead_to_the_host [Mounts],
    a_missing_source_is_refused [Mounts],
    a_mount_inside_leaves_the_work_folder_writable [Mounts, SeveralUsers],
}

fn folder_with_file() -> Checked<tempfile::TempDir> {
    let host = tempfile::tempdir()?;
    fs::write(host.path().join("file"), "host")?;
    Ok(host)
}

async fn a_read_only_mount_cannot_be_changed(cx: Context) -> Checked {
    let host = folder_with_file()?;
    let sandbox = cx
        .spawn(cx.spec().mount(Mount::read_only(host.path(), "/data")))
        .await?;
    equal(run(&sandbox, "cat /data/file").await?, "host")?;
    equal(
        holds(
            &sandbox,
            "mount -o remount,rw /data; echo x >/data/file || touch /data/new || rm /data/file || chmod 777 /data",
        )
        .await?,
        false,
    )?;
    refused(sandbox.files().write("/data/file", "x").await, ErrorKind::ReadOnly)?;
    refused(
        sandbox.files().rename("/data/file", "stolen").await,
        ErrorKind::ReadOnly,
    )?;
    equal(
        (
            fs::read_to_string(host.path().join("file"))?,
            host.path().read_dir()?.count(),
        ),
        ("host".into(), 1),
    )
}

async fn a_writable_mount_is_shared_both_ways(cx: Context) -> Checked {
    let host = folder_with_file()?;
    let sandbox = cx
        .spawn(cx.spec().mount(Mount::writable(host.path(), "/workspace")))
        .await?;
    fs::write(host.path().join("later"), " later")?;
    run(&sandbox, "cat file later >joined").await?;
    sandbox.teardown().await?;
    equal(fs::read_to_string(host.path().join("joined"))?, "host later")
}

async fn mounts_nest_in_any_order(cx: Context) -> Checked {
    let (outer, inner) = (folder_with_file()?, folder_with_file()?);
    fs::create_dir(outer.path().join("inner"))?;
    let spec = cx
        .spec()
        .mount(Mount::writable(inner.path(), "/data/inner"))
        .mount(Mount::read_only(outer.path(), "/data"));
    equal(
        run(
            &cx.spawn(spec).await?,
            "cat /data/file; echo ' inner' >>/data/inner/file; cat /data/inner/file",
        )
        .await?,
        "hosthost inner\n",
    )
}

async fn a_single_file_can_be_mounted(cx: Context) -> Checked {
    let host = folder_with_file()?;
    let sandbox = cx
        .spawn(
            cx.spec()
                .mount(Mount::writable(host.path().join("file"), "/tmp/with, odd: name")),
        )
        .await?;
    sandbox.files().write("/tmp/with, odd: name", "new").await?;
    equal(fs::read_to_string(host.path().join("file"))?, "new")
}

async fn a_link_in_a_mount_does_not_lead_to_the_host(cx: Context) -> Checked {
    let (shown, hidden) = (folder_with_file()?, folder_with_file()?);
    let sandbox = cx
        .spawn(cx.spec().mount(Mount::writable(shown.path(), "/data")))
        .await?;
    run(&sandbox, &format!("ln -s '{}' /data/link", hidden.path().display())).await?;
    refused(sandbox.files().read("/data/link/file").await, ErrorKind::NotFound).map(drop)
}

async fn a_missing_source_is_refused(cx: Context) -> Checked {
    let host = tempfile::tempdir()?;
    let missing = host.path().join("missing");
    let error = refused(
        cx.spawn(cx.spec().mount(Mount::writable(&missing, "/data"))).await,
        ErrorKind::NotFound,
    )?;
    equal((error.message().contains("missing"), missing.exists()), (true, false))
}

async fn a_mount_inside_leaves_the_work_folder_writable(cx: Context) -> Checked {
    let host = folder_with_file()?;
    let sandbox = cx
        .spawn(
            cx.spec()
                .user("1234")
                .mount(Mount::read_only(host.path(), "/workspace/data/in")),
        )
        .await?;
    equal(run(&sandbox, "touch file data/file && ls data").await?, "file\nin\n")
}
