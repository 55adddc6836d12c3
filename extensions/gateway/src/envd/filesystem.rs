//! The service `filesystem.Filesystem`.

use axum::response::Response;
use futures_util::{StreamExt, stream};
use sandkit_core::{Capability, Command, ErrorKind, FileKind, Files, GuestPath, Result};
use sandkit_e2b_protocol::connect::Empty;
use sandkit_e2b_protocol::filesystem::{Entries, Move, OneEntry, PathRequest};

use super::entries::parent;
use super::rpc::{RpcCall, reply};
use super::{UserContext, watch};
use crate::failure::{ApiResult, Failure};

const MAX_LISTED: usize = 100_000;
const MAX_CONCURRENT_DESCRIBES: usize = 32;

pub(super) async fn dispatch(method: &str, context: UserContext, mut call: RpcCall) -> ApiResult<Response> {
    let described_path = match method {
        "WatchDir" => return watch::stream(context, call).await,
        "CreateWatcher" => return reply(watch::create(context, call.request().await?).await?),
        "GetWatcherEvents" => return reply(context.backend_sandbox.watchers.events(call.request().await?).await?),
        "RemoveWatcher" => return reply(context.backend_sandbox.watchers.remove(call.request().await?)?),
        "ListDir" => return reply(list(&context, call.request().await?).await?),
        "Remove" => {
            context
                .files()
                .remove_all(context.resolve(&call.request::<PathRequest>().await?.path)?)
                .await?;
            return reply(Empty {});
        }
        "Stat" => context.resolve(&call.request::<PathRequest>().await?.path)?,
        "MakeDir" => make_folder(&context, context.resolve(&call.request::<PathRequest>().await?.path)?).await?,
        "Move" => rename(&context, call.request().await?).await?,
        other => {
            return Err(Failure::unsupported(format!(
                "this server does not offer filesystem.Filesystem/{other}"
            )));
        }
    };
    match context.entry(&described_path).await {
        Err(error) if error.kind() == ErrorKind::NotAFolder => Err(Failure::not_found(error.to_string())),
        entry => reply(OneEntry { entry: entry? }),
    }
}

async fn make_folder(context: &UserContext, path: GuestPath) -> ApiResult<GuestPath> {
    if context.files().exists(&path).await? {
        return Err(match context.canonicalize(&path).await {
            Some((_, found)) if found.kind == FileKind::Folder => Failure::conflict(format!("{path} exists already")),
            _ => Failure::invalid(format!("{path} exists already, and is not a directory")),
        });
    }
    make_with_parents(context, &path).await.map(|()| path)
}

async fn make_with_parents(context: &UserContext, folder: &GuestPath) -> ApiResult<()> {
    let creator = PathCreator::of(context, folder).await?;
    creator.files.mkdir(folder).await?;
    creator.chown_to_user(context).await
}

async fn rename(context: &UserContext, Move { source, destination }: Move) -> ApiResult<GuestPath> {
    let source = context.resolve(&source)?;
    let destination = context.resolve(&destination)?;
    context.files().stat(&source).await?;
    make_with_parents(context, &parent(&destination)).await?;
    context.files().rename(source, &destination).await?;
    Ok(destination)
}

/// Lists a folder depth first, so that each folder is followed by its entries.
async fn list(context: &UserContext, PathRequest { path, depth }: PathRequest) -> ApiResult<Entries> {
    let root = context.resolve(&path)?;
    let files = context.files();
    let children = async |folder: &GuestPath, level: u32| -> Result<Vec<_>> {
        let listed = files.list(folder).await?.into_iter().rev();
        Ok(listed
            .map(|entry| (folder.join(entry.path), entry.metadata, level))
            .collect())
    };
    let mut pending = children(&root, 1).await?;
    let mut found = Vec::new();
    while let Some((path, metadata, level)) = pending.pop() {
        if metadata.kind == FileKind::Folder && level < depth {
            match children(&path, level + 1).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                below => pending.extend(below?),
            }
        }
        found.push((path, metadata));
        if found.len() + pending.len() > MAX_LISTED {
            return Err(Failure::too_large(format!(
                "{root} has over {MAX_LISTED} entries to that depth"
            )));
        }
    }
    let tables = &*context.backend_sandbox.accounts.read(&context.backend_sandbox).await?;
    let entries =
        stream::iter(found).map(|(path, metadata)| async move { context.describe(&path, metadata, tables).await });
    Ok(Entries {
        entries: entries.buffered(MAX_CONCURRENT_DESCRIBES).collect().await,
    })
}

/// Creates a path as envd does: anywhere, and with the user as the owner of what is new.
///
/// Where the user may not write, root creates the path, and [`chown_to_user`](Self::chown_to_user) then hands it over.
pub(super) struct PathCreator {
    pub(super) files: Files,
    /// The outermost path that root creates for the user.
    path_to_chown: Option<GuestPath>,
}

impl PathCreator {
    pub(super) async fn of(context: &UserContext, path: &GuestPath) -> Result<Self> {
        const OWNER_WRITE: u32 = 0o200;
        const OTHERS_WRITE: u32 = 0o002;

        let root_files = context.files();
        let sandbox = &context.backend_sandbox.sandbox;
        let as_user = Self {
            files: sandbox.files().as_user(&context.user.run_as),
            path_to_chown: None,
        };
        let uid = match context.user.ids {
            Some((uid, _)) if uid != 0 && sandbox.capabilities().supports(Capability::SeveralUsers) => uid,
            _ => return Ok(as_user),
        };
        let mut ancestor = path.clone();
        let mut outermost_missing = None;
        let existing = loop {
            match root_files.stat(&ancestor).await {
                Err(error) if error.kind() == ErrorKind::NotFound && ancestor.file_name().is_some() => {
                    outermost_missing = Some(ancestor.clone());
                    ancestor = parent(&ancestor);
                }
                metadata => break metadata?,
            }
        };
        let write_bit = if existing.uid == uid { OWNER_WRITE } else { OTHERS_WRITE };
        let user_may_create = existing.kind == FileKind::Folder && existing.mode & write_bit != 0;
        if outermost_missing.is_some() && user_may_create {
            return Ok(as_user);
        }
        Ok(Self {
            files: root_files,
            path_to_chown: outermost_missing,
        })
    }

    pub(super) async fn chown_to_user(&self, context: &UserContext) -> ApiResult<()> {
        let (Some(path), Some((uid, gid))) = (&self.path_to_chown, context.user.ids) else {
            return Ok(());
        };
        let chown = Command::new("chown")
            .args(["-hR", &format!("{uid}:{gid}"), "--"])
            .arg(path)
            .user("root")
            .cwd("/");
        let output = context.backend_sandbox.sandbox.exec(chown).await?;
        if output.success() {
            return Ok(());
        }
        Err(Failure::internal(format!(
            "{path} was made, and stays root's: {}",
            output.stderr_text().trim()
        )))
    }
}
