//! Watching a folder.

use futures_util::TryStreamExt;
use sandkit_core::{ErrorKind, Streamed, WatchEvent, WatchKind};

use crate::context::{Checked, Context, ensure, equal, fail, refused, run};

checks! {
    changes_by_commands_are_reported_in_order [Watch],
    new_folders_are_watched_too [Watch],
    file_calls_show_no_scratch_names [Watch],
    it_ends_with_its_folder [Watch],
}

/// The changes up to and with the creation of `last`, without repeats.
async fn changes_until(cx: &Context, watch: &mut Streamed<WatchEvent>, last: &str) -> Checked<Vec<String>> {
    let mut seen = Vec::new();
    while seen.last() != Some(&format!("Created {last}")) {
        let change = cx
            .soon(last, watch.try_next())
            .await??
            .ok_or_else(|| fail("the watch ended"))?;
        seen.push(format!(
            "{:?} {}",
            change.kind,
            change.path.to_string().trim_start_matches("/workspace/")
        ));
        seen.dedup();
    }
    Ok(seen)
}

async fn changes_by_commands_are_reported_in_order(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    run(&sandbox, "mkdir -p old/er").await?;
    let mut watch = sandbox.files().watch(".").await?;
    run(&sandbox, "echo 1 >old/er/a; mv old/er/a b; rm b; mkdir end").await?;
    let expected = [
        "Created old/er/a",
        "Modified old/er/a",
        "Removed old/er/a",
        "Created b",
        "Removed b",
        "Created end",
    ];
    equal(changes_until(&cx, &mut watch, "end").await?, expected)
}

async fn new_folders_are_watched_too(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    let mut watch = sandbox.files().watch(".").await?;
    run(&sandbox, "mkdir -p a/b/c && mkdir a/b/c/at-once").await?;
    changes_until(&cx, &mut watch, "a/b/c/at-once").await?;
    run(&sandbox, "mv a z").await?;
    changes_until(&cx, &mut watch, "z/b/c/at-once").await?;
    run(&sandbox, "mkdir z/b/later").await?;
    changes_until(&cx, &mut watch, "z/b/later").await.map(drop)
}

async fn file_calls_show_no_scratch_names(cx: Context) -> Checked {
    let files = cx.sandbox().await?.files();
    let mut watch = files.watch(".").await?;
    files.write("a", "1").await?;
    files.write("a", "2").await?;
    files.mkdir("end").await?;
    equal(
        changes_until(&cx, &mut watch, "end").await?,
        ["Created a", "Modified a", "Created end"],
    )
}

async fn it_ends_with_its_folder(cx: Context) -> Checked {
    let files = cx.sandbox().await?.files();
    refused(files.watch("folder").await, ErrorKind::NotFound)?;
    files.mkdir("folder").await?;
    let watch = files.watch("folder").await?;
    files.remove("folder").await?;
    let changes: Vec<_> = cx.soon("the watch to end", watch.try_collect()).await??;
    ensure(
        changes.last() == Some(&WatchEvent::new(WatchKind::Removed, "/workspace/folder".into())),
        format!("it ended with {changes:?}"),
    )
}
