//! Copying trees between the host and a sandbox.

use std::fs;
use std::path::Path;

use sandkit_core::ErrorKind;

use crate::context::{Checked, Context, ensure, equal, noise, refused, run};

checks! {
    modes_times_links_and_empty_folders_survive,
    an_upload_merges_and_deletes_nothing,
    a_download_stays_inside_its_folder,
    single_files_keep_their_mode,
    special_files_are_reported [NativePrograms],
    a_missing_source_is_an_error,
}

const BUILD: &str = r#"mkdir -p tree/empty tree/locked tree/deep/er; cd tree
    printf '#!/bin/sh\necho old\n' >script; chmod 755 script; echo hush >secret; chmod 600 secret
    echo x >locked/file; chmod 555 locked; seq 200000 >deep/er/large; : >'deep/a b'
    ln -s script link; ln -s /etc/nowhere dangling; touch -d @1000000000 secret empty"#;
const DESCRIBE: &str = "stat -c '%N %F %a' * */* */*/*; stat -c %Y secret empty; cksum script deep/er/large";

async fn modes_times_links_and_empty_folders_survive(cx: Context) -> Checked {
    let (sandbox, host) = (cx.sandbox().await?, tempfile::tempdir()?);
    let files = sandbox.files();
    run(&sandbox, BUILD).await?;
    files.write("tree/script", "#!/bin/sh\necho new\n").await?;
    // Twice each way, so that copying over the read-only folder is covered.
    for _ in 0..2 {
        let down = files.download_dir("tree", host.path()).await?;
        equal(
            (files.upload_dir(host.path(), "made/copy").await?, down.entries),
            (down, 11),
        )?;
    }
    equal(fs::read_to_string(host.path().join("secret"))?, "hush\n")?;
    equal(
        run(&sandbox, &format!("cd made/copy; {DESCRIBE}")).await?,
        run(&sandbox, &format!("cd tree; {DESCRIBE}")).await?,
    )?;
    equal(run(&sandbox, "made/copy/link; chmod 755 tree/locked").await?, "new\n")?;
    // Lets the temporary folder be removed.
    Ok(files.download_dir("tree", host.path()).await.map(drop)?)
}

async fn an_upload_merges_and_deletes_nothing(cx: Context) -> Checked {
    let (sandbox, host) = (cx.sandbox().await?, tempfile::tempdir()?);
    fs::create_dir(host.path().join("sub"))?;
    fs::write(host.path().join("sub/replaced"), "new ")?;
    fs::write(host.path().join("large"), noise(9 << 20))?;
    run(&sandbox, "mkdir sub; echo old >sub/replaced; echo kept >sub/kept").await?;
    equal(sandbox.files().upload_dir(host.path(), ".").await?.bytes, (9 << 20) + 4)?;
    equal(
        run(&sandbox, "cat sub/replaced sub/kept; ls -A").await?,
        "new kept\nlarge\nsub\n",
    )?;
    ensure(
        sandbox.files().read("large").await? == noise(9 << 20),
        "a large file arrived changed",
    )
}

async fn a_download_stays_inside_its_folder(cx: Context) -> Checked {
    let (sandbox, host) = (cx.sandbox().await?, tempfile::tempdir()?);
    let (target, outside) = (host.path().join("target"), host.path().join("outside"));
    fs::create_dir(&outside)?;
    fs::write(outside.join("victim"), "safe")?;
    run(
        &sandbox,
        "mkdir first; ln -s ../outside first/folder; ln -s ../outside/victim first/file",
    )
    .await?;
    run(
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
    equal(
        (
            fs::read_to_string(outside.join("victim"))?,
            fs::read_to_string(target.join("file"))?,
        ),
        ("safe".into(), "evil\n".into()),
    )
}

async fn single_files_keep_their_mode(cx: Context) -> Checked {
    let (sandbox, host) = (cx.sandbox().await?, tempfile::tempdir()?);
    let (files, copy) = (sandbox.files(), host.path().join("new/copy"));
    run(&sandbox, "echo data >program; chmod 4750 program; ln -s program link").await?;
    files.download_file("link", &copy).await?;
    files.upload_file(&copy, "back").await?;
    // Setuid does not reach the host.
    equal(
        (files.read_text("back").await?, files.stat("back").await?.mode),
        ("data\n".into(), 0o750),
    )
}

async fn special_files_are_reported(cx: Context) -> Checked {
    let (sandbox, host) = (cx.sandbox().await?, tempfile::tempdir()?);
    run(&sandbox, "mkfifo pipe; touch file").await?;
    let transfer = cx
        .soon("the download", sandbox.files().download_dir(".", host.path()))
        .await??;
    equal((transfer.entries, transfer.skipped), (1, vec!["pipe".into()]))
}

async fn a_missing_source_is_an_error(cx: Context) -> Checked {
    let (files, host) = (cx.sandbox().await?.files(), tempfile::tempdir()?);
    let missing = host.path().join("missing");
    refused(files.upload_dir(&missing, "made").await, ErrorKind::NotFound)?;
    refused(files.download_dir("made", &missing).await, ErrorKind::NotFound)?;
    equal(Path::exists(&missing), false)
}
