//! `snapshot`, `snapshots`, `restore`, `commit`, `fork`, `export`, `migrate` and `diff`: save, copy and compare a sandbox's state.

use std::time::SystemTime;

use sandkit::{Error, ErrorKind, Export, Fork, GuestPath, Migration, Result, Snapshot, SnapshotId, SnapshotInfo};
use serde_json::{Value, json};

use crate::args::{
    CommitArgs, DiffArgs, ExportArgs, FolderArgs, ForkArgs, ListFormat, MigrateArgs, RestoreArgs, SnapshotArgs,
    SnapshotsAction, SnapshotsArgs,
};
use crate::backends::{self, BackendChoice};
use crate::config::{self, set_if_some};
use crate::lifecycle::{print_or_tear_down, remove_each};
use crate::{features, images, names, print, progress};

const MAX_LEFT_OUT_PATHS_SHOWN: usize = 10;

pub(crate) async fn snapshot(choice: &BackendChoice, args: SnapshotArgs) -> Result<u8> {
    let SnapshotArgs {
        id,
        kind,
        label,
        lifetime,
        format,
    } = args;
    let options = label
        .into_iter()
        .fold(Snapshot::new(kind), |options, (key, value)| options.label(key, value));
    let options = set_if_some(options, lifetime, Snapshot::lifetime);
    let id = choice.find(&id).await?;
    let backend = choice.open_for_id(id.backend()).await?;
    let snapshot = backend.connect(&id).await?.snapshot_with(options).await?;
    report_left_out(&snapshot.left_out);
    let printed = if format.json {
        print::line(snapshot_json(&snapshot))
    } else {
        print::line(&snapshot.id)
    };
    // If the id was not printed, nobody can use the snapshot.
    if !matches!(printed, Ok(0)) {
        backend.delete_snapshot(&snapshot.id).await?;
    }
    printed
}

pub(crate) async fn snapshots(choice: &BackendChoice, args: SnapshotsArgs) -> Result<u8> {
    match args.action.unwrap_or(SnapshotsAction::Ls(args.listing)) {
        SnapshotsAction::Ls(listing) => {
            let mut snapshots = choice.open().await?.snapshots().await?;
            snapshots.retain(|snapshot| {
                listing
                    .label
                    .iter()
                    .all(|(key, value)| snapshot.labels.get(key) == Some(value))
            });
            // The build cache shows only when its label is asked for.
            if listing.label.is_empty() {
                snapshots.retain(|snapshot| !snapshot.labels.contains_key(sandkit::build::CACHE_LABEL));
            }
            print_snapshots(&snapshots, &listing.format)
        }
        SnapshotsAction::Rm { ids } => remove_snapshots(choice, &ids).await,
    }
}

async fn remove_snapshots(choice: &BackendChoice, texts: &[String]) -> Result<u8> {
    let mut ids = Vec::new();
    for text in texts {
        ids.push(choice.find_snapshot(text).await?);
    }
    features::fall_back_unless_built(ids.iter().map(SnapshotId::backend))?;
    let remove = async |id: &SnapshotId| choice.open_for_id(id.backend()).await?.delete_snapshot(id).await;
    Ok(remove_each(&ids, remove, (ErrorKind::NotFound, "does not exist")).await)
}

fn print_snapshots(snapshots: &[SnapshotInfo], listing: &ListFormat) -> Result<u8> {
    if listing.format.json {
        return print::line(snapshots.iter().map(snapshot_json).collect::<Value>());
    }
    if listing.quiet {
        return print::lines(snapshots.iter().map(|snapshot| &snapshot.id));
    }
    let mut rows = vec![["ID", "KIND", "SIZE", "AGE", "SOURCE", "IMAGE", "ENDS IN", "LABELS"].map(String::from)];
    for snapshot in snapshots {
        rows.push([
            snapshot.id.to_string(),
            snapshot.kind.to_string(),
            print::megabytes(snapshot.size.as_u64()),
            print::time_between(snapshot.created_at, SystemTime::now()),
            snapshot.source.id.to_string(),
            snapshot.source.image.clone(),
            snapshot
                .expires_at
                .map(|time| print::time_between(SystemTime::now(), time))
                .unwrap_or_default(),
            print::labels(&snapshot.labels),
        ]);
    }
    print::line(print::table(&rows))
}

fn snapshot_json(snapshot: &SnapshotInfo) -> Value {
    json!({
        "id": snapshot.id,
        "backend": snapshot.id.backend(),
        "kind": snapshot.kind,
        "source": snapshot.source.id,
        "image": snapshot.source.image,
        "size": snapshot.size,
        "left_out": snapshot.left_out,
        "created_at": print::time(snapshot.created_at),
        "expires_at": snapshot.expires_at.map(print::time),
        "labels": snapshot.labels,
    })
}

pub(crate) async fn restore(choice: &BackendChoice, args: RestoreArgs) -> Result<u8> {
    let sandbox = choice.connect_to(&args.id).await?;
    let snapshot = choice.find_snapshot(&args.snapshot).await?;
    if args.files_only {
        sandbox.restore_files(&snapshot).await?;
    } else {
        sandbox.restore(&snapshot).await?;
    }
    Ok(0)
}

pub(crate) async fn commit(choice: &BackendChoice, args: CommitArgs) -> Result<u8> {
    let image = choice.connect_to(&args.id).await?.commit(&args.name).await?;
    if args.format.json {
        print::line(images::image_json(&image))
    } else {
        print::line(image.name)
    }
}

pub(crate) async fn fork(choice: &BackendChoice, args: ForkArgs) -> Result<u8> {
    let spec = config::named_spec(&args.name, args.spec)?.detached();
    if args.count > 1 && spec.get_labels().contains_key(names::LABEL) {
        let error = Error::new(ErrorKind::InvalidInput, "several clones cannot share one name");
        return Err(error.with_fix("fork one at a time"));
    }
    let source = choice.connect_to(&args.id).await?;
    let _name = names::reserve(&choice.for_backend(source.id().backend()), &spec).await?;
    let options = set_if_some(Fork::new().spec(spec), args.kind, Fork::kind);
    let forked = source.fork_with(args.count, options).await?;
    report_left_out(&forked.left_out);
    let build_json = |mut clones: Vec<Value>| {
        for clone in &mut clones {
            clone["kind"] = json!(forked.kind);
            clone["left_out"] = json!(forked.left_out);
        }
        clones.into()
    };
    print_or_tear_down(&forked.sandboxes, &args.format, build_json).await
}

pub(crate) async fn export(choice: &BackendChoice, args: ExportArgs) -> Result<u8> {
    let mut options = Export::new();
    for folder in guest_paths(args.folders) {
        options = options.folder(folder);
    }
    let archive = choice
        .connect_to(&args.id)
        .await?
        .export_with(&args.file, options)
        .await?;
    report_left_out(&archive.left_out);
    if args.format.json {
        print::line(json!({ "size": archive.size, "left_out": archive.left_out }))
    } else {
        Ok(0)
    }
}

pub(crate) async fn migrate(choice: &BackendChoice, args: MigrateArgs) -> Result<u8> {
    // `auto` may open a second backend only after the export has begun.
    if backends::name_of(&args.to) == "auto" {
        features::fall_back_unless_built(features::LOCAL_BACKENDS)?;
    }
    let spec = config::named_spec(&args.name, args.spec)?.detached();
    let _name = names::reserve(&BackendChoice::new(Some(args.to.clone())), &spec).await?;
    let mut options = Migration::new().spec(spec);
    for folder in guest_paths(args.folders) {
        options = options.folder(folder);
    }
    let target = backends::open(&args.to).await?.on_progress(progress::listener());
    let target = backends::recorded(target)?;
    let migrated = choice
        .connect_to(&args.id)
        .await?
        .migrate_with(&target, options)
        .await?;
    report_left_out(&migrated.left_out);
    let build_json = |mut objects: Vec<Value>| {
        let mut sandbox = objects.remove(0);
        sandbox["left_out"] = json!(migrated.left_out);
        sandbox
    };
    print_or_tear_down(std::slice::from_ref(&migrated.sandbox), &args.format, build_json).await
}

pub(crate) async fn diff(choice: &BackendChoice, DiffArgs { id, since, format }: DiffArgs) -> Result<u8> {
    let sandbox = choice.connect_to(&id).await?;
    let differences = match since {
        Some(snapshot) => sandbox.diff_since(&choice.find_snapshot(&snapshot).await?).await?,
        None => sandbox.diff().await?,
    };
    if format.json {
        return print::line(json!(differences));
    }
    print::differences(&differences)
}

fn guest_paths(folders: FolderArgs) -> impl Iterator<Item = GuestPath> {
    folders.path.into_iter().map(|path| path.into_encoded_bytes().into())
}

fn report_left_out(paths: &[GuestPath]) {
    for path in paths.iter().take(MAX_LEFT_OUT_PATHS_SHOWN) {
        print::note(format_args!("{path} is left out: it is a mount, a socket or a pipe"));
    }
    let not_shown = paths.len().saturating_sub(MAX_LEFT_OUT_PATHS_SHOWN);
    if not_shown > 0 {
        print::note(format_args!("so are {not_shown} more, which --json lists"));
    }
}
