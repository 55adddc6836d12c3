//! Watching a folder for changes.

use futures_util::TryStreamExt;
use sandkit_core::{ErrorKind, Streamed, WatchEvent, WatchKind};

use crate::assertions::{ensure, ensure_eq, expect_error};
use crate::context::{Checked, Context, fail};
use crate::workload::run_shell;

checks! {
    changes_by_commands_are_reported_in_order [Watch],
    new_folders_are_watched_too [Watch],
    file_calls_show_no_scratch_names [Watch],
    it_ends_with_its_folder [Watch],
}

/// Reads changes, as `KIND PATH`, up to and including the creation of `last_path`. Consecutive repeats are dropped.
async fn changes_until(cx: &Context, watch: &mut Streamed<WatchEvent>, last_path: &str) -> Checked<Vec<String>> {
    let mut changes = Vec::new();
    while changes.last() != Some(&format!("Created {last_path}")) {
        let change = cx
            .with_timeout(last_path, watch.try_next())
            .await??
            .ok_or_else(|| fail("the watch ended"))?;
        changes.push(format!(
            "{:?} {}",
            change.kind,
            change.path.to_string().trim_start_matches("/workspace/")
        ));
        changes.dedup();
    }
    Ok(changes)
}

async fn changes_by_commands_are_reported_in_order(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    run_shell(&sandbox, "mkdir -p old/er").await?;
    let mut watch = sandbox.files().watch(".").await?;
    run_shell(&sandbox, "echo 1 >old/er/a; mv old/er/a b; rm b; mkdir end").await?;
    let expected = [
        "Created old/er/a",
        "Modified old/er/a",
        "Removed old/er/a",
        "Created b",
        "Removed b",
        "Created end",
    ];
    ensure_eq(changes_until(&cx, &mut watch, "end").await?, expected)
}

async fn new_folders_are_watched_too(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let mut watch = sandbox.files().watch(".").await?;
    run_shell(&sandbox, "mkdir -p a/b/c && mkdir a/b/c/at-once").await?;
    changes_until(&cx, &mut watch, "a/b/c/at-once").await?;
    run_shell(&sandbox, "mv a z").await?;
    changes_until(&cx, &mut watch, "z/b/c/at-once").await?;
    run_shell(&sandbox, "mkdir z/b/later").await?;
    changes_until(&cx, &mut watch, "z/b/later").await.map(drop)
}

async fn file_calls_show_no_scratch_names(cx: Context) -> Checked {
    let files = cx.spawn_default().await?.files();
    let mut watch = files.watch(".").await?;
    files.write("a", "1").await?;
    files.write("a", "2").await?;
    files.mkdir("end").await?;
    ensure_eq(
        changes_until(&cx, &mut watch, "end").await?,
        ["Created a", "Modified a", "Created end"],
    )
}

async fn it_ends_with_its_folder(cx: Context) -> Checked {
    let files = cx.spawn_default().await?.files();
    expect_error(files.watch("folder").await, ErrorKind::NotFound)?;
    files.mkdir("folder").await?;
    let watch = files.watch("folder").await?;
    files.remove("folder").await?;
    let changes: Vec<_> = cx.with_timeout("the watch to end", watch.try_collect()).await??;
    ensure(
        changes.last() == Some(&WatchEvent::new(WatchKind::Removed, "/workspace/folder".into())),
        format!("it ended with {changes:?}"),
    )
}
