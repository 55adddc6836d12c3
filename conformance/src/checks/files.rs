//! The calls on single files: read, write, stat, list, rename, remove and extended attributes.

use std::time::{Duration, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{Bytes, ErrorKind, FileKind, GuestPath};

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context, Stop, fail};
use crate::workload::{pseudo_random_bytes, run_shell, shell_succeeds};

checks! {
    hard_links_share_size_and_content [NativePrograms],
    content_round_trips,
    a_large_file_streams_both_ways,
    calls_and_commands_see_the_same_files,
    any_name_works,
    stat_and_list_describe,
    overwriting_keeps_mode_and_links,
    a_cancelled_write_leaves_the_old_content,
    rename_moves_and_replaces,
    rename_crosses_file_systems [NativePrograms],
    remove_follows_no_link,
    errors_are_typed_and_name_the_path,
    a_pipe_is_refused_not_waited_for [NativePrograms],
    attributes_are_set_read_and_removed [Attributes],
}

async fn content_round_trips(cx: Context) -> Checked {
    let files = cx.spawn_default().await?.files();
    for content in [pseudo_random_bytes(200 << 10), b"\xff\0a\r\n".to_vec(), Vec::new()] {
        files.write("new/parents/file", &content).await?;
        ensure(
            files.read("/workspace/new/parents/file").await? == content,
            format!("{} bytes came back changed", content.len()),
        )?;
    }
    Ok(())
}

async fn a_large_file_streams_both_ways(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let content = Bytes::from(pseudo_random_bytes(cx.scaled_amount(64 << 20, 4 << 20)));
    let chunks: Vec<std::io::Result<_>> = content
        .chunks(1_000_003)
        .map(|chunk| Ok(content.slice_ref(chunk)))
        .collect();
    sandbox.files().write_stream("large", stream::iter(chunks)).await?;
    ensure_eq(
        run_shell(&sandbox, "wc -c large").await?,
        format!("{} large\n", content.len()),
    )?;
    let downloaded: Vec<_> = sandbox.files().read_stream("large").await?.try_collect().await?;
    ensure(downloaded.concat() == content, "it came back changed")
}

async fn calls_and_commands_see_the_same_files(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let mut folders = vec!["/tmp", "/workspace"];
    for optional in ["/", "/dev/shm"] {
        if shell_succeeds(&sandbox, &format!("test -w {optional}")).await? {
            folders.push(optional);
        }
    }
    for folder in folders {
        run_shell(&sandbox, &format!("ls {folder}")).await?;
        sandbox.files().write(format!("{folder}/a"), "from a call").await?;
        ensure_eq(
            run_shell(&sandbox, &format!("cat {folder}/a; echo z >{folder}/b")).await?,
            "from a call",
        )?;
        ensure_eq(sandbox.files().read_text(format!("{folder}/b")).await?, "z\n")?;
    }
    Ok(())
}

async fn any_name_works(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let files = sandbox.files();
    // Some overlay file systems reserve four of a name's 255 bytes, and report that limit. Without `stat -f`, the full
    // 255 are required.
    let reported_max_name = run_shell(&sandbox, "stat -f -c %l . 2>/dev/null || echo 255")
        .await?
        .trim()
        .parse::<usize>()?;
    let longest = vec![b'x'; reported_max_name.clamp(251, 255)];
    let mut names = [
        &b"-rf"[..],
        b" a  b ",
        b"new\nline\n",
        b"\xff\xfe",
        b"*?[a]",
        b"'\"\\$(x)",
        b"...",
        b".hidden",
        "日本語".as_bytes(),
        &longest,
    ];
    names.sort_unstable();
    for name in names {
        files.write(name, name).await?;
        ensure_eq(&files.read(name).await?[..], name)?;
    }
    ensure_eq(
        files
            .list(".")
            .await?
            .into_iter()
            .map(|entry| entry.path)
            .collect::<Vec<_>>(),
        names.map(GuestPath::from),
    )?;
    for name in names {
        files.rename(name, "moved").await?;
        files.rename("moved", name).await?;
        files.remove(name).await?;
    }
    ensure_eq(files.list(".").await?, [])
}

async fn stat_and_list_describe(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let owner = run_shell(
        &sandbox,
        "printf abc >file; chmod 640 file; touch -d @1000000000 file; ln -s nowhere link; echo $(id -u) $(id -g)",
    )
    .await?;
    let files = sandbox.files();
    for _ in 0..2 {
        files.mkdir("folder/inner").await?;
    }
    let file = files.stat("file").await?;
    ensure_eq(
        (file.mode, file.modified, format!("{} {}\n", file.uid, file.gid)),
        (0o640, UNIX_EPOCH + Duration::from_secs(1_000_000_000), owner),
    )?;
    let listed = files.list(".").await?;
    let summaries: Vec<_> = listed
        .iter()
        .map(|entry| (entry.path.to_string(), entry.metadata.kind, entry.metadata.size))
        .collect();
    ensure_eq(
        summaries,
        [
            ("file".into(), FileKind::File, 3),
            ("folder".into(), FileKind::Folder, 0),
            ("link".into(), FileKind::Symlink, 0),
        ],
    )?;
    ensure_eq((&listed[0].metadata, listed[1].metadata.mode), (&file, 0o755))?;
    ensure_eq(files.stat("link").await?.link_target, Some("nowhere".into()))?;
    ensure_eq(
        (files.exists("link").await?, files.exists("nowhere").await?),
        (true, false),
    )
}

async fn overwriting_keeps_mode_and_links(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let files = sandbox.files();
    files.write_with_mode("script", "old", 0o750).await?;
    run_shell(&sandbox, "ln -s script link").await?;
    files.write("link", "new").await?;
    files.write("fresh", "").await?;
    ensure_eq(
        (files.read_text("script").await?, files.stat("link").await?.kind),
        ("new".into(), FileKind::Symlink),
    )?;
    ensure_eq(
        (files.stat("script").await?.mode, files.stat("fresh").await?.mode),
        (0o750, 0o644),
    )
}

async fn a_cancelled_write_leaves_the_old_content(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let files = sandbox.files();
    files.write("file", "old").await?;
    let first_half = || stream::repeat(Bytes::from(vec![1; 1 << 20])).take(8).map(Ok);
    let (half_way_sender, half_way) = tokio::sync::oneshot::channel();
    let stall = stream::once(async {
        half_way_sender.send(()).ok();
        std::future::pending().await
    });
    tokio::select! {
        ended = files.write_stream("file", first_half().chain(stall)) => return Err(fail(format!("it ended by itself: {ended:?}"))),
        _ = half_way => {}
    }
    let broken = first_half().chain(stream::iter([Err(std::io::Error::other("the source broke"))]));
    ensure(
        files.write_stream("file", broken).await.is_err(),
        "a write from a broken source succeeded",
    )?;
    cx.wait_until("the temporary files to be removed", || {
        shell_succeeds(&sandbox, r#"[ "$(ls -A)" = file ]"#)
    })
    .await?;
    ensure(files.read("file").await? == b"old", "the old content is lost")
}

async fn rename_moves_and_replaces(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let files = sandbox.files();
    run_shell(
        &sandbox,
        "mkdir one two full; echo 1 >one/a; echo 2 >one/b; touch full/x",
    )
    .await?;
    files.rename("one/a", "one/b").await?;
    files.rename("one", "two").await?;
    ensure_eq(
        run_shell(&sandbox, "ls . two; cat two/b").await?,
        ".:\nfull\ntwo\n\ntwo:\nb\n1\n",
    )?;
    expect_error(files.rename("two", "full").await, ErrorKind::FolderNotEmpty)?;
    expect_error(files.rename("two/b", "full").await, ErrorKind::IsAFolder).map(drop)
}

async fn rename_crosses_file_systems(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    run_shell(
        &sandbox,
        "mkdir -p tree/empty; echo data >tree/file; chmod 750 tree/file tree; ln -s file tree/link",
    )
    .await?;
    let describe = "stat -c '%N %a %Y' tree tree/* && cat tree/file";
    let before = run_shell(&sandbox, describe).await?;
    sandbox.files().rename("tree", "/dev/shm/tree").await?;
    run_shell(&sandbox, "cp $(command -v env) /dev/shm; /dev/shm/env true").await?;
    ensure_eq(
        run_shell(&sandbox, &format!("ls -A; cd /dev/shm; {describe}")).await?,
        before,
    )
}

async fn remove_follows_no_link(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let files = sandbox.files();
    run_shell(
        &sandbox,
        "mkdir -p kept tree/a/b empty; touch kept/x tree/a/b/y; ln -s ../kept tree/link; ln -s kept link",
    )
    .await?;
    expect_error(files.remove("tree").await, ErrorKind::FolderNotEmpty)?;
    files.remove("empty").await?;
    for path in ["tree", "link/", "never-there"] {
        files.remove_all(path).await?;
    }
    ensure_eq(run_shell(&sandbox, "ls -A . kept").await?, ".:\nkept\n\nkept:\nx\n")
}

async fn errors_are_typed_and_name_the_path(cx: Context) -> Checked {
    let files = cx.spawn_default().await?.files();
    files.write("folder/file", "").await?;
    for (attempt, kind, path) in [
        (files.read("missing").await.map(drop), ErrorKind::NotFound, "missing"),
        (files.stat("missing").await.map(drop), ErrorKind::NotFound, "missing"),
        (files.list("missing").await.map(drop), ErrorKind::NotFound, "missing"),
        (files.remove("missing").await, ErrorKind::NotFound, "missing"),
        (files.rename("missing", "other").await, ErrorKind::NotFound, "missing"),
        (files.read("folder").await.map(drop), ErrorKind::IsAFolder, "folder"),
        (files.write("folder", "").await, ErrorKind::IsAFolder, "folder"),
        (
            files.list("folder/file").await.map(drop),
            ErrorKind::NotAFolder,
            "folder/file",
        ),
        (
            files.write("folder/file/below", "").await,
            ErrorKind::NotAFolder,
            "folder/file/below",
        ),
        (
            files.mkdir("folder/file").await,
            ErrorKind::AlreadyExists,
            "folder/file",
        ),
    ] {
        ensure_eq(
            expect_error(attempt, kind)?.path(),
            Some(&format!("/workspace/{path}").into()),
        )?;
    }
    expect_error(files.read("a\0b").await, ErrorKind::InvalidInput).map(drop)
}

async fn a_pipe_is_refused_not_waited_for(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    run_shell(&sandbox, "mkfifo pipe").await?;
    expect_error(
        cx.with_timeout("the read", sandbox.files().read("pipe")).await?,
        ErrorKind::InvalidInput,
    )?;
    expect_error(
        cx.with_timeout("the write", sandbox.files().write("pipe", "x")).await?,
        ErrorKind::InvalidInput,
    )
    .map(drop)
}

async fn attributes_are_set_read_and_removed(cx: Context) -> Checked {
    let files = cx.spawn_default().await?.files();
    files.write("file", "").await?;
    expect_error(files.attributes("missing").await, ErrorKind::NotFound)?;
    expect_error(
        files.set_attribute("file", "trusted.note", "").await,
        ErrorKind::InvalidInput,
    )?;
    match files.set_attribute("file", "user.note", b"a\0\xff").await {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Err(Stop::Skipped(error.message().into())),
        set => set?,
    }
    files.set_attribute("file", "user.empty", "").await?;
    files.rename("file", "moved").await?;
    let expected = [
        ("user.empty".to_owned(), vec![]),
        ("user.note".to_owned(), b"a\0\xff".to_vec()),
    ];
    ensure_eq(Vec::from_iter(files.attributes("moved").await?), expected)?;
    for _ in 0..2 {
        files.remove_attribute("moved", "user.note").await?;
    }
    ensure_eq(
        files.attributes("moved").await?.into_keys().collect::<Vec<_>>(),
        ["user.empty"],
    )
}

async fn hard_links_share_size_and_content(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    run_shell(&sandbox, "echo 1 >a; ln a b; echo 2 >>b; echo 3 >>a").await?;
    ensure_eq(sandbox.files().read_text("b").await?, "1\n2\n3\n")?;
    let overwrite = "echo x >c; ln c d; cat c >/dev/null; echo longer >d; stat -c %s c";
    ensure_eq(run_shell(&sandbox, overwrite).await?, "7\n")
}
