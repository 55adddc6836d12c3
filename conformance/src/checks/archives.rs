//! Exporting a sandbox to an archive, restoring the archive, and migrating, all within one backend.

use std::fs;
use std::path::Path;

use sandkit_core::{Capability, Command, ErrorKind, Export, Migration, Mount, Sandbox, Spec};

use super::snapshots::{
    BUILD_OTHER_USERS_FILES, DESCRIBE_TREE, PRINT_OWNERS, build_tree, change_everything, describe_everything,
};
use crate::assertions::{ensure, ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context, Stop, fail};
use crate::workload::{run_shell, shell_succeeds};

checks! {
    chosen_folders_are_restored_and_nothing_else,
    every_change_is_restored [LayerArchives],
    owners_are_kept_in_both_forms [SeveralUsers],
    a_damaged_one_is_refused_and_leaves_no_sandbox,
    a_failed_export_keeps_the_old_file,
    restoring_never_changes_a_mount [Mounts],
    migrating_leaves_the_source,
}

/// Exports only the work folder, which every backend can do.
fn work_folder_export() -> Export {
    Export::new().folder(".")
}

/// The forms of export that the backend has: every change to the image if it can, and chosen folders.
fn export_forms(cx: &Context) -> Vec<Export> {
    if cx.supports(Capability::LayerArchives) {
        vec![Export::new(), work_folder_export()]
    } else {
        vec![work_folder_export()]
    }
}

async fn restore(cx: &Context, file: &Path) -> sandkit_core::Result<Sandbox> {
    cx.spawn(cx.with_run_label(Spec::archive(file))).await
}

async fn chosen_folders_are_restored_and_nothing_else(cx: Context) -> Checked {
    let source = cx.spawn(cx.spec().env("A", "1")).await?;
    let host_folder = tempfile::tempdir()?;
    build_tree(
        &source,
        "mkdir /tmp/second; echo 2 >/tmp/second/file; touch /tmp/unchosen",
    )
    .await?;
    let file = host_folder.path().join("archive");
    let written = source
        .export_with(&file, work_folder_export().folder("/tmp/second"))
        .await?;
    ensure_eq(written.size.as_u64(), file.metadata()?.len())?;
    let copy = restore(&cx, &file).await?;
    ensure_eq(
        run_shell(&copy, DESCRIBE_TREE).await?,
        run_shell(&source, DESCRIBE_TREE).await?,
    )?;
    ensure_eq(
        run_shell(&copy, "echo $A; cat /tmp/second/file; test ! -e /tmp/unchosen").await?,
        "1\n2\n",
    )
}

async fn every_change_is_restored(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let host_folder = tempfile::tempdir()?;
    change_everything(&source).await?;
    let file = host_folder.path().join("archive");
    source.export(&file).await?;
    let before = describe_everything(&source).await?;
    source.teardown().await?;
    ensure_eq(describe_everything(&restore(&cx, &file).await?).await?, before)
}

async fn owners_are_kept_in_both_forms(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let host_folder = tempfile::tempdir()?;
    let as_root =
        async |sandbox: &Sandbox, line| expect_success(sandbox.exec(Command::shell(line).user("root")).await?);
    as_root(&source, BUILD_OTHER_USERS_FILES).await?;
    let file = host_folder.path().join("archive");
    for form in export_forms(&cx) {
        source.export_with(&file, form).await?;
        ensure_eq(
            as_root(&restore(&cx, &file).await?, PRINT_OWNERS).await?,
            as_root(&source, PRINT_OWNERS).await?,
        )?;
    }
    Ok(())
}

async fn a_damaged_one_is_refused_and_leaves_no_sandbox(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let host_folder = tempfile::tempdir()?;
    source.files().write("file", "precious").await?;
    let file = host_folder.path().join("archive");
    source.export_with(&file, work_folder_export()).await?;
    let intact = fs::read(&file)?;
    let replaced = |old: &str, new: &str| {
        let start = intact.windows(old.len()).position(|window| window == old.as_bytes());
        let start = start.ok_or_else(|| fail(format!("the archive has no `{old}` to damage")))?;
        Checked::Ok([&intact[..start], new.as_bytes(), &intact[start + new.len()..]].concat())
    };
    for (bytes, expected_text) in [
        (intact[..intact.len() / 2].to_vec(), "cut short"),
        (replaced("precious", "previous")?, "corrupt"),
        (replaced(r#""version": 1,"#, r#""version":99,"#)?, "newer version"),
        (b"something else\n".repeat(100), "not one of"),
    ] {
        fs::write(&file, bytes)?;
        let error = expect_error(restore(&cx, &file).await, ErrorKind::InvalidData)?;
        ensure(
            error.message().contains(expected_text) && error.fix().is_some(),
            format!("it does not say `{expected_text}` and a fix: {error}"),
        )?;
    }
    if !cx.supports(Capability::Labels) {
        return Err(Stop::Skipped(
            "damage is refused, but without `labels` a leftover sandbox cannot be listed".into(),
        ));
    }
    ensure_eq(cx.list_sandboxes().await?.len(), 1)
}

async fn a_failed_export_keeps_the_old_file(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let host_folder = tempfile::tempdir()?;
    let file = host_folder.path().join("archive");
    fs::write(&file, "old")?;
    expect_error(
        source
            .export_with(&file, work_folder_export().folder("/tmp/missing"))
            .await,
        ErrorKind::NotFound,
    )?;
    ensure_eq(fs::read_to_string(&file)?, "old")?;

    run_shell(&source, "head -c 50000000 /dev/zero >large").await?;
    // Cancels a second export as soon as its temporary file appears next to the old archive.
    let has_temporary_file = || async { Ok(host_folder.path().read_dir()?.count() > 1) };
    tokio::select! {
        biased;
        begun = cx.wait_until("the export to begin", has_temporary_file) => begun?,
        written = source.export_with(&file, work_folder_export()) => {
            ensure_eq(written?.size.as_u64(), file.metadata()?.len())?;
            ensure_eq(has_temporary_file().await?, false)?;
            return Err(Stop::Skipped("the export finished before it could be cancelled".into()));
        }
    }
    cx.wait_until("the temporary file to be removed", || async {
        Ok(!has_temporary_file().await?)
    })
    .await?;
    ensure_eq(fs::read_to_string(&file)?, "old")
}

async fn restoring_never_changes_a_mount(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    let host_folder = tempfile::tempdir()?;
    let mounted = tempfile::tempdir()?;
    fs::write(mounted.path().join("file"), "host")?;
    let file = host_folder.path().join("archive");
    // In most images `/var/run` is a symlink to `/run`, and so reaches the mount indirectly. In any other image, the
    // archive names the mount point itself.
    let folder = if shell_succeeds(&source, "[ /var/run -ef /run ]").await? {
        "/var/run/app"
    } else {
        "/run/app"
    };
    run_shell(&source, "mkdir -p /run/app; echo guest >/run/app/other").await?;
    source.export_with(&file, Export::new().folder(folder)).await?;
    let spec = cx
        .with_run_label(Spec::archive(file))
        .mount(Mount::writable(mounted.path(), "/run/app"));
    expect_error(cx.spawn(spec).await, ErrorKind::InvalidInput)?;
    ensure_eq(
        (
            fs::read_to_string(mounted.path().join("file"))?,
            mounted.path().read_dir()?.count(),
        ),
        ("host".into(), 1),
    )
}

async fn migrating_leaves_the_source(cx: Context) -> Checked {
    let source = cx.spawn_default().await?;
    run_shell(&source, "echo base >log").await?;
    let folders = || Migration::new().folder(".");
    let forms = if cx.supports(Capability::LayerArchives) {
        vec![Migration::new(), folders()]
    } else {
        vec![folders()]
    };
    for form in forms {
        let copy = cx.track(source.migrate_with(cx.backend(), form).await?.sandbox);
        ensure_eq(run_shell(&copy, "echo copy >>log; cat log").await?, "base\ncopy\n")?;
    }
    expect_error(
        source
            .migrate_with(cx.backend(), folders().spec(Spec::new().after_restore("false")))
            .await,
        ErrorKind::HookFailed,
    )?;
    ensure_eq(run_shell(&source, "cat log").await?, "base\n")
}
