//! Copying folder trees and single files between the host and a sandbox.

use std::fs;
use std::path::Path;

use sandkit_core::ErrorKind;

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context};
use crate::workload::{pseudo_random_bytes, run_shell};

checks! {
    modes_times_links_and_empty_folders_survive,
    an_upload_merges_and_deletes_nothing,
    a_download_stays_inside_its_folder,
    single_files_keep_their_mode,
    special_files_are_reported [NativePrograms],
    a_missing_source_is_an_error,
}

/// Builds `tree`, with 11 entries of various kinds, modes and times.
const BUILD_TREE: &str = r#"mkdir -p tree/empty tree/locked tree/deep/er; cd tree
    printf '#!/bin/sh\necho old\n' >script; chmod 755 script; echo hush >secret; chmod 600 secret
    echo x >locked/file; chmod 555 locked; seq 200000 >deep/er/large; : >'deep/a b'
    ln -s script link; ln -s /etc/nowhere dangling; touch -d @1000000000 secret empty"#;
/// Prints the metadata and checksums of a copy of the tree, from inside that copy.
const DESCRIBE_TREE: &str = "stat -c '%N %F %a' * */* */*/*; stat -c %Y secret empty; cksum script deep/er/large";

async fn modes_times_links_and_empty_folders_survive(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let host = tempfile::tempdir()?;
    let files = sandbox.files();
    run_shell(&sandbox, BUILD_TREE).await?;
    files.write("tree/script", "#!/bin/sh\necho new\n").await?;
    // Twice each way, so that copying over the read-only folder is covered.
    for _ in 0..2 {
        let downloaded = files.download_dir("tree", host.path()).await?;
        ensure_eq(
            (files.upload_dir(host.path(), "made/copy").await?, downloaded.entries),
            (downloaded, 11),
        )?;
    }
    ensure_eq(fs::read_to_string(host.path().join("secret"))?, "hush\n")?;
    let original = run_shell(&sandbox, &format!("cd tree; {DESCRIBE_TREE}")).await?;
    ensure(
        original.contains("symbolic link") && original.contains("1000000000"),
        format!("the description lacks kinds or times: {original:?}"),
    )?;
    ensure_eq(
        run_shell(&sandbox, &format!("cd made/copy; {DESCRIBE_TREE}")).await?,
        original,
    )?;
    ensure_eq(
        run_shell(&sandbox, "made/copy/link; chmod 755 tree/locked").await?,
        "new\n",
    )?;
    // Makes the host's copy of `locked` writable too, so that the temporary folder can be removed.
    Ok(files.download_dir("tree", host.path()).await.map(drop)?)
}

async fn an_upload_merges_and_deletes_nothing(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let host = tempfile::tempdir()?;
    fs::create_dir(host.path().join("sub"))?;
    fs::write(host.path().join("sub/replaced"), "new ")?;
    fs::write(host.path().join("large"), pseudo_random_bytes(9 << 20))?;
    run_shell(&sandbox, "mkdir sub; echo old >sub/replaced; echo kept >sub/kept").await?;
    ensure_eq(sandbox.files().upload_dir(host.path(), ".").await?.bytes, (9 << 20) + 4)?;
    ensure_eq(
        run_shell(&sandbox, "cat sub/replaced sub/kept; ls -A").await?,
        "new kept\nlarge\nsub\n",
    )?;
    ensure(
        sandbox.files().read("large").await? == pseudo_random_bytes(9 << 20),
        "a large file arrived changed",
    )
}

async fn a_download_stays_inside_its_folder(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let host = tempfile::tempdir()?;
    let target = host.path().join("target");
    let outside = host.path().join("outside");
    fs::create_dir(&outside)?;
    fs::write(outside.join("victim"), "safe")?;
    run_shell(
        &sandbox,
        "mkdir first; ln -s ../outside first/folder; ln -s ../outside/victim first/file",
    )
    .await?;
    run_shell(
        &sandbox,
        "mkdir -p second third/folder; echo evil >second/file; echo evil >third/folder/victim",
    )
    .await?;
    let files = sandbox.files();
    files.download_dir("first", &target).await?;
    files.download_dir("second", &target).await?;
    ensure(
        files.download_dir("third", &target).await.is_err(),
        "a folder was merged through a link that leads out",
    )?;
    ensure_eq(
        (
            fs::read_to_string(outside.join("victim"))?,
            fs::read_to_string(target.join("file"))?,
        ),
        ("safe".into(), "evil\n".into()),
    )
}

async fn single_files_keep_their_mode(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let host = tempfile::tempdir()?;
    let files = sandbox.files();
    let copy = host.path().join("new/copy");
    run_shell(&sandbox, "echo data >program; chmod 4750 program; ln -s program link").await?;
    files.download_file("link", &copy).await?;
    files.upload_file(&copy, "back").await?;
    // The download drops the setuid bit.
    ensure_eq(
        (files.read_text("back").await?, files.stat("back").await?.mode),
        ("data\n".into(), 0o750),
    )
}

async fn special_files_are_reported(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let host = tempfile::tempdir()?;
    run_shell(&sandbox, "mkfifo pipe; touch file").await?;
    let transfer = cx
        .with_timeout("the download", sandbox.files().download_dir(".", host.path()))
        .await??;
    ensure_eq((transfer.entries, transfer.skipped), (1, vec!["pipe".into()]))
}

async fn a_missing_source_is_an_error(cx: Context) -> Checked {
    let files = cx.spawn_default().await?.files();
    let host = tempfile::tempdir()?;
    let missing = host.path().join("missing");
    expect_error(files.upload_dir(&missing, "made").await, ErrorKind::NotFound)?;
    expect_error(files.download_dir("made", &missing).await, ErrorKind::NotFound)?;
    ensure_eq(Path::exists(&missing), false)
}
