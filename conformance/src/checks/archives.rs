//! Archives and migration, from a backend to itself.

use std::fs;
use std::path::Path;

use sandkit_core::{Capability, Command, ErrorKind, Export, Migration, Mount, Sandbox, Spec};

use super::snapshots::{DESCRIBE, GIVE_AWAY, OWNERS, change_everything, describe_everything, fill};
use crate::context::{Checked, Context, ensure, equal, holds, refused, run, succeeded};

checks! {
    chosen_folders_are_restored_and_nothing_else,
    every_change_is_restored [LayerArchives],
    owners_are_kept_in_both_forms [SeveralUsers],
    a_damaged_one_is_refused_and_leaves_no_sandbox,
    a_failed_export_keeps_the_old_file,
    restoring_never_changes_a_mount [Mounts],
    migrating_leaves_the_source,
}

fn workspace() -> Export {
    Export::new().folder(".")
}

async fn restore(cx: &Context, file: &Path) -> sandkit_core::Result<Sandbox> {
    cx.spawn(cx.labelled(Spec::archive(file))).await
}

async fn chosen_folders_are_restored_and_nothing_else(cx: Context) -> Checked {
    let (source, host) = (cx.spawn(cx.spec().env("A", "1")).await?, tempfile::tempdir()?);
    fill(
        &source,
        "mkdir /tmp/second; echo 2 >/tmp/second/file; touch /tmp/unchosen",
    )
    .await?;
    let file = host.path().join("archive");
    let written = source.export_with(&file, workspace().folder("/tmp/second")).await?;
    equal(written.size.as_u64(), file.metadata()?.len())?;
    let copy = restore(&cx, &file).await?;
    equal(run(&copy, DESCRIBE).await?, run(&source, DESCRIBE).await?)?;
    equal(
        run(&copy, "echo $A; cat /tmp/second/file; test ! -e /tmp/unchosen").await?,
        "1\n2\n",
    )
}

async fn every_change_is_restored(cx: Context) -> Checked {
    let (source, host) = (cx.sandbox().await?, tempfile::tempdir()?);
    change_everything(&source).await?;
    let file = host.path().join("archive");
    source.export(&file).await?;
    let before = describe_everything(&source).await?;
    source.teardown().await?;
    equal(describe_everything(&restore(&cx, &file).await?).await?, before)
}

async fn owners_are_kept_in_both_forms(cx: Context) -> Checked {
    let (source, host) = (cx.sandbox().await?, tempfile::tempdir()?);
    let as_root = async |sandbox: &Sandbox, line| succeeded(sandbox.exec(Command::shell(line).user("root")).await?);
    as_root(&source, GIVE_AWAY).await?;
    let file = host.path().join("archive");
    for form in cx
        .supports(Capability::LayerArchives)
        .then(Export::new)
        .into_iter()
        .chain([workspace()])
    {
        source.export_with(&file, form).await?;
        equal(
            as_root(&restore(&cx, &file).await?, OWNERS).await?,
            as_root(&source, OWNERS).await?,
        )?;
    }
    Ok(())
}

async fn a_damaged_one_is_refused_and_leaves_no_sandbox(cx: Context) -> Checked {
    let (source, host) = (cx.sandbox().await?, tempfile::tempdir()?);
    source.files().write("file", "precious").await?;
    let file = host.path().join("archive");
    source.export_with(&file, workspace()).await?;
    let whole = fs::read(&file)?;
    let replaced = |old: &str, new: &str| {
        let start = whole
            .windows(old.len())
            .position(|window| window == old.as_bytes())
            .unwrap_or(0);
        [&whole[..start], new.as_bytes(), &whole[start + new.len()..]].concat()
    };
    for (bytes, named) in [
        (whole[..whole.len() / 2].to_vec(), "cut short"),
        (replaced("precious", "previous"), "corrupt"),
        (replaced(r#""version": 1,"#, r#""version":99,"#), "newer version"),
        (b"something else\n".repeat(100), "not one of"),
    ] {
        fs::write(&file, bytes)?;
        let error = refused(restore(&cx, &file).await, ErrorKind::InvalidData)?;
        ensure(
            error.message().contains(named) && error.fix().is_some(),
            format!("it does not say `{named}` and a fix: {error}"),
        )?;
    }
    if cx.supports(Capability::Labels) {
        equal(cx.listed().await?.len(), 1)
    } else {
        Ok(())
    }
}

async fn a_failed_export_keeps_the_old_file(cx: Context) -> Checked {
    let (source, host) = (cx.sandbox().await?, tempfile::tempdir()?);
    let file = host.path().join("archive");
    fs::write(&file, "old")?;
    refused(
        source.export_with(&file, workspace().folder("/tmp/missing")).await,
        ErrorKind::NotFound,
    )?;
    run(&source, "head -c 50000000 /dev/zero >large").await?;
    let has_begun = || async { Ok(host.path().read_dir()?.count() > 1) };
    tokio::select! {
        biased;
        begun = cx.until("the export to begin", has_begun) => begun?,
        written = source.export_with(&file, workspace()) => return equal(written?.size.as_u64(), file.metadata()?.len()),
    }
    cx.until("the scratch file to go", || async { Ok(!has_begun().await?) })
        .await?;
    equal(fs::read_to_string(&file)?, "old")
}

async fn restoring_never_changes_a_mount(cx: Context) -> Checked {
    let (source, host, mounted) = (cx.sandbox().await?, tempfile::tempdir()?, tempfile::tempdir()?);
    fs::write(mounted.path().join("file"), "host")?;
    let file = host.path().join("archive");
    // In most images `/var/run` leads to `/run`. In any other, this names the mount outright.
    let folder = if holds(&source, "[ /var/run -ef /run ]").await? {
        "/var/run/app"
    } else {
        "/run/app"
    };
    run(&source, "mkdir -p /run/app; echo guest >/run/app/other").await?;
    source.export_with(&file, Export::new().folder(folder)).await?;
    let spec = cx
        .labelled(Spec::archive(file))
        .mount(Mount::writable(mounted.path(), "/run/app"));
    refused(cx.spawn(spec).await, ErrorKind::InvalidInput)?;
    equal(
        (
            fs::read_to_string(mounted.path().join("file"))?,
            mounted.path().read_dir()?.count(),
        ),
        ("host".into(), 1),
    )
}

async fn migrating_leaves_the_source(cx: Context) -> Checked {
    let source = cx.sandbox().await?;
    run(&source, "echo base >log").await?;
    let folders = || Migration::new().folder(".");
    for form in cx
        .supports(Capability::LayerArchives)
        .then(Migration::new)
        .into_iter()
        .chain([folders()])
    {
        let copy = cx.adopt(source.migrate_with(cx.backend(), form).await?.sandbox);
        equal(run(&copy, "echo copy >>log; cat log").await?, "base\ncopy\n")?;
    }
    refused(
        source
            .migrate_with(cx.backend(), folders().spec(Spec::new().after_restore("false")))
            .await,
        ErrorKind::HookFailed,
    )?;
    equal(run(&source, "cat log").await?, "base\n")
}
