//! `snapshot`, `snapshots`, `fork`, `export`, `migrate` and `diff`.

use std::time::SystemTime;

use sandkit::{
    Difference, DifferenceKind, ErrorKind, Export, Fork, GuestPath, Migration, Result, SnapshotId, SnapshotInfo,
};
use serde_json::{Value, json};

use crate::args::{
    DiffArgs, ExportArgs, Folders, ForkArgs, ListFormat, MigrateArgs, SnapshotArgs, SnapshotsAction, SnapshotsArgs,
};
use crate::lifecycle::{Choice, announce, remove_each};
use crate::{config, print};

const LEFT_OUT_SHOWN: usize = 10;

pub(crate) async fn snapshot(choice: &Choice, SnapshotArgs { id, kind, format }: SnapshotArgs) -> Result<u8> {
    let backend = choice.open_for_id(id.backend()).await?;
    let snapshot = backend.connect(&id).await?.snapshot(kind).await?;
    report_left_out(&snapshot.left_out);
    let printed = if format.json {
        print::line(describe(&snapshot))
    } else {
        print::line(&snapshot.id)
    };
    // Nobody knows its id.
    if !matches!(printed, Ok(0)) {
        backend.delete_snapshot(&snapshot.id).await?;
    }
    printed
}

pub(crate) async fn snapshots(choice: &Choice, args: SnapshotsArgs) -> Result<u8> {
    match args.action.unwrap_or(SnapshotsAction::Ls(args.listing)) {
        SnapshotsAction::Ls(listing) => list(&choice.open().await?.snapshots().await?, &listing),
        SnapshotsAction::Rm { ids } => {
            let remove = async |id: &SnapshotId| choice.open_for_id(id.backend()).await?.delete_snapshot(id).await;
            Ok(remove_each(&ids, remove, (ErrorKind::NotFound, "does not exist")).await)
        }
    }
}

fn list(snapshots: &[SnapshotInfo], listing: &ListFormat) -> Result<u8> {
    if listing.format.json {
        return print::line(snapshots.iter().map(describe).collect::<Value>());
    }
    if listing.quiet {
        return print::lines(snapshots.iter().map(|snapshot| &snapshot.id));
    }
    let mut rows = vec![["ID", "KIND", "SIZE", "AGE", "SOURCE", "IMAGE"].map(String::from)];
    rows.extend(snapshots.iter().map(|snapshot| {
        [
            snapshot.id.to_string(),
            snapshot.kind.to_string(),
            print::megabytes(snapshot.size.as_u64()),
            print::span(snapshot.created_at, SystemTime::now()),
            snapshot.source.id.to_string(),
            snapshot.source.image.clone(),
        ]
    }));
    print::line(print::table(&rows))
}

fn describe(snapshot: &SnapshotInfo) -> Value {
    json!({
        "id": snapshot.id,
        "backend": snapshot.id.backend(),
        "kind": snapshot.kind,
        "source": snapshot.source.id,
        "image": snapshot.source.image,
        "size": snapshot.size,
        "left_out": snapshot.left_out,
        "created_at": print::time(snapshot.created_at),
    })
}

pub(crate) async fn fork(choice: &Choice, args: ForkArgs) -> Result<u8> {
    let options = args
        .kind
        .into_iter()
        .fold(Fork::new().spec(config::spec(args.spec)?.detached()), Fork::kind);
    let forked = choice.connect(&args.id).await?.fork_with(args.count, options).await?;
    report_left_out(&forked.left_out);
    let as_json = |mut clones: Vec<Value>| {
        for clone in &mut clones {
            (clone["kind"], clone["left_out"]) = (json!(forked.kind), json!(forked.left_out));
        }
        clones.into()
    };
    announce(&forked.sandboxes, &args.format, as_json).await
}

pub(crate) async fn export(choice: &Choice, args: ExportArgs) -> Result<u8> {
    let options = paths(args.folders).fold(Export::new(), Export::folder);
    let archive = choice.connect(&args.id).await?.export_with(&args.file, options).await?;
    report_left_out(&archive.left_out);
    if args.format.json {
        print::line(json!({ "size": archive.size, "left_out": archive.left_out }))
    } else {
        Ok(0)
    }
}

pub(crate) async fn migrate(choice: &Choice, args: MigrateArgs) -> Result<u8> {
    let options = paths(args.folders).fold(
        Migration::new().spec(config::spec(args.spec)?.detached()),
        Migration::folder,
    );
    let target = crate::log::recorded(sandkit::open(&args.to).await?.on_progress(crate::progress::listener()))?;
    let migrated = choice.connect(&args.id).await?.migrate_with(&target, options).await?;
    report_left_out(&migrated.left_out);
    let as_json = |mut only: Vec<Value>| {
        only[0]["left_out"] = json!(migrated.left_out);
        only.remove(0)
    };
    announce(std::slice::from_ref(&migrated.sandbox), &args.format, as_json).await
}

pub(crate) async fn diff(choice: &Choice, DiffArgs { id, since, format }: DiffArgs) -> Result<u8> {
    let sandbox = choice.connect(&id).await?;
    let differences = match since {
        Some(snapshot) => sandbox.diff_since(&snapshot).await?,
        None => sandbox.diff().await?,
    };
    if format.json {
        return print::line(json!(differences));
    }
    print::lines(differences.iter().map(|Difference { kind, path, .. }| match kind {
        DifferenceKind::Added => format!("A {path}"),
        DifferenceKind::Deleted => format!("D {path}"),
        _ => format!("C {path}"),
    }))
}

fn paths(folders: Folders) -> impl Iterator<Item = GuestPath> {
    folders.path.into_iter().map(|path| path.into_encoded_bytes().into())
}

fn report_left_out(paths: &[GuestPath]) {
    for path in paths.iter().take(LEFT_OUT_SHOWN) {
        print::note(format_args!("{path} is left out: it is a mount, a socket or a pipe"));
    }
    if paths.len() > LEFT_OUT_SHOWN {
        print::note(format_args!(
            "so are {} more, which --json lists",
            paths.len() - LEFT_OUT_SHOWN
        ));
    }
}
