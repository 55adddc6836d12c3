//! Mounting the host's folders and files, named volumes and tmpfs in a sandbox.

use std::fs;

use sandkit_core::{ByteSize, Capability, ErrorKind, Mount, Tmpfs};

use crate::assertions::{ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};
use crate::workload::{python, run_shell, shell_succeeds};

checks! {
    a_read_only_mount_cannot_be_changed [Mounts],
    a_writable_mount_is_shared_both_ways [Mounts],
    mounts_nest_in_any_order [Mounts],
    a_single_file_can_be_mounted [Mounts],
    a_link_in_a_mount_does_not_lead_to_the_host [Mounts],
    a_missing_source_is_refused [Mounts],
    a_mount_inside_leaves_the_work_folder_writable [Mounts, SeveralUsers],
    a_volume_outlives_its_sandboxes [Mounts, Labels],
    a_tmpfs_is_in_memory_and_has_its_size [Tmpfs],
}

fn folder_with_file() -> Checked<tempfile::TempDir> {
    let host = tempfile::tempdir()?;
    fs::write(host.path().join("file"), "host")?;
    Ok(host)
}

/// Tries to remount `/data` as writable, and ignores the result. It calls mount(2) directly, because an image need
/// not have the `mount` program. The kernel locks `nosuid` and `nodev` in a user namespace, so it also tries with those.
const REMOUNT_SCRIPT: &str = "import ctypes
MS_NOSUID, MS_NODEV, MS_REMOUNT, MS_BIND = 2, 4, 32, 4096
for kept_flags in (0, MS_NOSUID | MS_NODEV):
    ctypes.CDLL(None).mount(b'none', b'/data', None, ctypes.c_ulong(MS_REMOUNT | MS_BIND | kept_flags), None)";

async fn a_read_only_mount_cannot_be_changed(cx: Context) -> Checked {
    let host = folder_with_file()?;
    let sandbox = cx
        .spawn(cx.spec().mount(Mount::read_only(host.path(), "/data")))
        .await?;
    ensure_eq(run_shell(&sandbox, "cat /data/file").await?, "host")?;
    if cx.supports(Capability::NativePrograms) {
        expect_success(sandbox.exec(python(REMOUNT_SCRIPT)).await?)?;
    }
    ensure_eq(
        shell_succeeds(
            &sandbox,
            "mount -o remount,rw /data; echo x >/data/file || touch /data/new || rm /data/file || chmod 777 /data",
        )
        .await?,
        false,
    )?;
    expect_error(sandbox.files().write("/data/file", "x").await, ErrorKind::ReadOnly)?;
    expect_error(
        sandbox.files().rename("/data/file", "stolen").await,
        ErrorKind::ReadOnly,
    )?;
    ensure_eq(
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
    run_shell(&sandbox, "cat file later >joined").await?;
    sandbox.teardown().await?;
    ensure_eq(fs::read_to_string(host.path().join("joined"))?, "host later")
}

async fn mounts_nest_in_any_order(cx: Context) -> Checked {
    let outer = folder_with_file()?;
    let inner = folder_with_file()?;
    fs::create_dir(outer.path().join("inner"))?;
    let spec = cx
        .spec()
        .mount(Mount::writable(inner.path(), "/data/inner"))
        .mount(Mount::read_only(outer.path(), "/data"));
    ensure_eq(
        run_shell(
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
    ensure_eq(fs::read_to_string(host.path().join("file"))?, "new")
}

async fn a_link_in_a_mount_does_not_lead_to_the_host(cx: Context) -> Checked {
    let mounted = folder_with_file()?;
    let not_mounted = folder_with_file()?;
    let sandbox = cx
        .spawn(cx.spec().mount(Mount::writable(mounted.path(), "/data")))
        .await?;
    run_shell(
        &sandbox,
        &format!("ln -s '{}' /data/link", not_mounted.path().display()),
    )
    .await?;
    expect_error(sandbox.files().read("/data/link/file").await, ErrorKind::NotFound).map(drop)
}

async fn a_missing_source_is_refused(cx: Context) -> Checked {
    let host = tempfile::tempdir()?;
    let missing = host.path().join("missing");
    let error = expect_error(
        cx.spawn(cx.spec().mount(Mount::writable(&missing, "/data"))).await,
        ErrorKind::NotFound,
    )?;
    ensure_eq((error.message().contains("missing"), missing.exists()), (true, false))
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
    ensure_eq(
        run_shell(&sandbox, "touch file data/file && ls data").await?,
        "file\nin\n",
    )
}

async fn a_volume_outlives_its_sandboxes(cx: Context) -> Checked {
    let volume = Mount::volume(&cx.run_id, "/cache");
    let writer = cx.spawn(cx.spec().mount(volume.clone())).await?;
    run_shell(&writer, "echo kept >/cache/file").await?;
    expect_error(cx.backend().remove_volume(&cx.run_id).await, ErrorKind::InUse)?;
    writer.teardown().await?;
    let reader = cx.spawn(cx.spec().mount(volume.into_read_only())).await?;
    ensure_eq(
        run_shell(&reader, "cat /cache/file; touch /cache/new || echo refused").await?,
        "kept\nrefused\n",
    )?;
    reader.teardown().await?;
    cx.backend().remove_volume(&cx.run_id).await?;
    expect_error(cx.backend().remove_volume(&cx.run_id).await, ErrorKind::NotFound).map(drop)
}

async fn a_tmpfs_is_in_memory_and_has_its_size(cx: Context) -> Checked {
    let spec = cx
        .spec()
        .mount(Mount::tmpfs("/scratch", Tmpfs::new().size(ByteSize::mib(2))));
    let sandbox = cx.spawn(spec.shared_memory(ByteSize::mib(4))).await?;
    let line = "stat -f -c %T /scratch; stat -c %a /scratch
        for folder in /scratch /dev/shm; do head -c 3M /dev/zero >$folder/file && echo fits || echo full; done
        head -c 3M /dev/zero >/dev/shm/more || echo full";
    ensure_eq(run_shell(&sandbox, line).await?, "tmpfs\n1777\nfull\nfits\nfull\n")
}
