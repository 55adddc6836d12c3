//! Single file calls.

use std::time::{Duration, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::{Bytes, ErrorKind, FileKind, GuestPath};

use crate::context::{Checked, Context, Stop, ensure, equal, holds, noise, refused, run};

checks! {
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
    let files = cx.sandbox().await?.files();
    for content in [noise(200 << 10), b"\xff\0a\r\n".to_vec(), Vec::new()] {
        files.write("new/parents/file", &content).await?;
        ensure(
            files.read("/workspace/new/parents/file").await? == content,
            format!("{} bytes came back changed", content.len()),
        )?;
    }
    Ok(())
}

async fn a_large_file_streams_both_ways(cx: Context) -> Checked {
    let (sandbox, content) = (cx.sandbox().await?, Bytes::from(noise(cx.fewer(64 << 20, 4 << 20))));
    let chunks: Vec<std::io::Result<_>> = content
        .chunks(1_000_003)
        .map(|chunk| Ok(content.slice_ref(chunk)))
        .collect();
    sandbox.files().write_stream("large", stream::iter(chunks)).await?;
    equal(
        run(&sandbox, "wc -c large").await?,
        format!("{} large\n", content.len()),
    )?;
    let back: Vec<_> = sandbox.files().read_stream("large").await?.try_collect().await?;
    ensure(back.concat() == content, "it came back changed")
}

async fn calls_and_commands_see_the_same_files(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let mut folders = vec!["/tmp", "/workspace"];
    for optional in ["/", "/dev/shm"] {
        if holds(&sandbox, &format!("test -w {optional}")).await? {
            folders.push(optional);
        }
    }
    for folder in folders {
        run(&sandbox, &format!("ls {folder}")).await?;
        sandbox.files().write(format!("{folder}/a"), "from a call").await?;
        equal(
            run(&sandbox, &format!("cat {folder}/a; echo z >{folder}/b")).await?,
            "from a call",
        )?;
        equal(sandbox.files().read_text(format!("{folder}/b")).await?, "z\n")?;
    }
    Ok(())
}

async fn any_name_works(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let files = sandbox.files();
    // Some overlays keep four bytes of the 255 for themselves, and say so.
    let stated = run(&sandbox, "stat -f -c %l . 2>/dev/null || echo 255")
        .await?
        .trim()
        .parse::<usize>()?;
    let longest = vec![b'x'; stated.clamp(251, 255)];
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
        equal(&files.read(name).await?[..], name)?;
    }
    equal(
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
    equal(files.list(".").await?, [])
}

async fn stat_and_list_describe(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let owner = run(
        &sandbox,
        "printf abc >file; chmod 640 file; touch -d @1000000000 file; ln -s nowhere link; echo $(id -u) $(id -g)",
    )
    .await?;
    let files = sandbox.files();
    for _ in 0..2 {
        files.mkdir("folder/inner").await?;
    }
    let file = files.stat("file").await?;
    equal(
        (file.mode, file.modified, format!("{} {}\n", file.uid, file.gid)),
        (0o640, UNIX_EPOCH + Duration::from_secs(1_000_000_000), owner),
    )?;
    let listed = files.list(".").await?;
    let facts: Vec<_> = listed
        .iter()
        .map(|entry| (entry.path.to_string(), entry.metadata.kind, entry.metadata.size))
        .collect();
    equal(
        facts,
        [
            ("file".into(), FileKind::File, 3),
            ("folder".into(), FileKind::Folder, 0),
            ("link".into(), FileKind::Symlink, 0),
        ],
    )?;
    equal((&listed[0].metadata, listed[1].metadata.mode), (&file, 0o755))?;
    equal(files.stat("link").await?.link_target, Some("nowhere".into()))?;
    equal(
        (files.exists("link").await?, files.exists("nowhere").await?),
        (true, false),
    )
}

async fn overwriting_keeps_mode_and_links(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let files = sandbox.files();
    files.write_with_mode("script", "old", 0o750).await?;
    run(&sandbox, "ln -s script link").await?;
    files.write("link", "new").await?;
    files.write("fresh", "").await?;
    equal(
        (files.read_text("script").await?, files.stat("link").await?.kind),
        ("new".into(), FileKind::Symlink),
    )?;
    equal(
        (files.stat("script").await?.mode, files.stat("fresh").await?.mode),
        (0o750, 0o644),
    )
}

async fn a_cancelled_write_leaves_the_old_content(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let files = sandbox.files();
    files.write("file", "old").await?;
    let half = || stream::repeat(Bytes::from(vec![1; 1 << 20])).take(8).map(Ok);
    let (reached, half_way) = tokio::sync::oneshot::channel();
    let stall = stream::once(async {
        reached.send(()).ok();
        std::future::pending().await
    });
    tokio::select! {
        ended = files.write_stream("file", half().chain(stall)) => ensure(false, format!("it ended by itself: {ended:?}"))?,
        _ = half_way => {}
    }
    let broken = half().chain(stream::iter([Err(std::io::Error::other("the source broke"))]));
    ensure(
        files.write_stream("file", broken).await.is_err(),
        "a write from a broken source succeeded",
    )?;
    cx.until("scratch files to go", || holds(&sandbox, r#"[ "$(ls -A)" = file ]"#))
        .await?;
    ensure(files.read("file").await? == b"old", "the old content is lost")
}

async fn rename_moves_and_replaces(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let files = sandbox.files();
    run(
        &sandbox,
        "mkdir one two full; echo 1 >one/a; echo 2 >one/b; touch full/x",
    )
    .await?;
    files.rename("one/a", "one/b").await?;
    files.rename("one", "two").await?;
    equal(
        run(&sandbox, "ls . two; cat two/b").await?,
        ".:\nfull\ntwo\n\ntwo:\nb\n1\n",
    )?;
    refused(files.rename("two", "full").await, ErrorKind::FolderNotEmpty)?;
    refused(files.rename("two/b", "full").await, ErrorKind::IsAFolder).map(drop)
}

async fn rename_crosses_file_systems(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    run(
        &sandbox,
        "mkdir -p tree/empty; echo data >tree/file; chmod 750 tree/file tree; ln -s file tree/link",
    )
    .await?;
    let describe = "stat -c '%N %a %Y' tree tree/*; cat tree/file";
    let before = run(&sandbox, describe).await?;
    sandbox.files().rename("tree", "/dev/shm/tree").await?;
    run(&sandbox, "cp $(command -v env) /dev/shm; /dev/shm/env true").await?;
    equal(run(&sandbox, &format!("ls -A; cd /dev/shm; {describe}")).await?, before)
}

async fn remove_follows_no_link(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let files = sandbox.files();
    run(
        &sandbox,
        "mkdir -p kept tree/a/b empty; touch kept/x tree/a/b/y; ln -s ../kept tree/link; ln -s kept link",
    )
    .await?;
    refused(files.remove("tree").await, ErrorKind::FolderNotEmpty)?;
    files.remove("empty").await?;
    for path in ["tree", "link/", "never-there"] {
        files.remove_all(path).await?;
    }
    equal(run(&sandbox, "ls -A . kept").await?, ".:\nkept\n\nkept:\nx\n")
}

async fn errors_are_typed_and_name_the_path(cx: Context) -> Checked {
    let files = cx.sandbox().await?.files();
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
        equal(
            refused(attempt, kind)?.path(),
            Some(&format!("/workspace/{path}").into()),
        )?;
    }
    refused(files.read("a\0b").await, ErrorKind::InvalidInput).map(drop)
}

async fn a_pipe_is_refused_not_waited_for(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    run(&sandbox, "mkfifo pipe").await?;
    refused(
        cx.soon("the read", sandbox.files().read("pipe")).await?,
        ErrorKind::InvalidInput,
    )?;
    refused(
        cx.soon("the write", sandbox.files().write("pipe", "x")).await?,
        ErrorKind::InvalidInput,
    )
    .map(drop)
}

async fn attributes_are_set_read_and_removed(cx: Context) -> Checked {
    let files = cx.sandbox().await?.files();
    files.write("file", "").await?;
    refused(files.attributes("missing").await, ErrorKind::NotFound)?;
    refused(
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
    equal(Vec::from_iter(files.attributes("moved").await?), expected)?;
    for _ in 0..2 {
        files.remove_attribute("moved", "user.note").await?;
    }
    equal(
        files.attributes("moved").await?.into_keys().collect::<Vec<_>>(),
        ["user.empty"],
    )
}
