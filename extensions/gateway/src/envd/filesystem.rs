//! The service `filesystem.Filesystem`.

use axum::http::StatusCode;
use axum::response::Response;
use futures_util::{StreamExt, stream};
use sandkit_core::{Capability, Command, ErrorKind, FileKind, Files, GuestPath, Result};
use sandkit_e2b_protocol::connect::Empty;
use sandkit_e2b_protocol::filesystem::{AtPath, Entries, Move, OneEntry};

use super::entries::parent;
use super::rpc::{Call, reply};
use super::{Visit, watch};
use crate::failure::{Answer, Failure};

const MAX_LISTED: usize = 100_000;
const DESCRIBED_AT_ONCE: usize = 32;

pub(super) async fn answer(method: &str, visit: Visit, mut call: Call) -> Answer<Response> {
    let described = match method {
        "WatchDir" => return watch::stream(visit, call).await,
        "CreateWatcher" => return reply(watch::create(visit, call.request().await?).await?),
        "GetWatcherEvents" => return reply(visit.live.watchers.events(call.request().await?).await?),
        "RemoveWatcher" => return reply(visit.live.watchers.remove(call.request().await?)?),
        "ListDir" => return reply(list(&visit, call.request().await?).await?),
        "Remove" => {
            visit
                .files()
                .remove_all(visit.resolve(&call.request::<AtPath>().await?.path)?)
                .await?;
            return reply(Empty {});
        }
        "Stat" => visit.resolve(&call.request::<AtPath>().await?.path)?,
        "MakeDir" => make_folder(&visit, visit.resolve(&call.request::<AtPath>().await?.path)?).await?,
        "Move" => rename(&visit, call.request().await?).await?,
        other => {
            return Err(Failure::unsupported(format!(
                "this server does not offer filesystem.Filesystem/{other}"
            )));
        }
    };
    match visit.entry(&described).await {
        Err(error) if error.kind() == ErrorKind::NotAFolder => Err(Failure::not_found(error.to_string())),
        entry => reply(OneEntry { entry: entry? }),
    }
}

async fn make_folder(visit: &Visit, path: GuestPath) -> Answer<GuestPath> {
    if visit.files().exists(&path).await? {
        return Err(match visit.follow(&path).await {
            Some((_, found)) if found.kind == FileKind::Folder => Failure::conflict(format!("{path} exists already")),
            _ => Failure::invalid(format!("{path} exists already, and is not a directory")),
        });
    }
    make_with_parents(visit, &path).await.map(|()| path)
}

async fn make_with_parents(visit: &Visit, folder: &GuestPath) -> Answer<()> {
    let maker = Maker::of(visit, folder).await?;
    maker.files.mkdir(folder).await?;
    maker.hand_over(visit).await
}

async fn rename(visit: &Visit, Move { source, destination }: Move) -> Answer<GuestPath> {
    let (source, destination) = (visit.resolve(&source)?, visit.resolve(&destination)?);
    visit.files().stat(&source).await?;
    make_with_parents(visit, &parent(&destination)).await?;
    visit.files().rename(source, &destination).await?;
    Ok(destination)
}

/// Each folder is followed by what it holds.
async fn list(visit: &Visit, AtPath { path, depth }: AtPath) -> Answer<Entries> {
    let (root, files) = (visit.resolve(&path)?, visit.files());
    let inside = async |folder: &GuestPath, level: u32| -> Result<Vec<_>> {
        let listed = files.list(folder).await?.into_iter().rev();
        Ok(listed
            .map(|entry| (folder.join(entry.path), entry.metadata, level))
            .collect())
    };
    let (mut ahead, mut found) = (inside(&root, 1).await?, Vec::new());
    while let Some((path, metadata, level)) = ahead.pop() {
        if metadata.kind == FileKind::Folder && level < depth {
            match inside(&path, level + 1).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                below => ahead.extend(below?),
            }
        }
        found.push((path, metadata));
        if found.len() + ahead.len() > MAX_LISTED {
            return Err(Failure::too_large(format!(
                "{root} has over {MAX_LISTED} entries to that depth"
            )));
        }
    }
    let tables = &*visit.live.accounts.read(&visit.live).await?;
    let described =
        stream::iter(found).map(|(path, metadata)| async move { visit.describe(&path, metadata, tables).await });
    Ok(Entries {
        entries: described.buffered(DESCRIBED_AT_ONCE).collect().await,
    })
}

/// Makes a path as envd does: anywhere, and so that what is new belongs to the user.
pub(super) struct Maker {
    pub(super) files: Files,
    /// The top of what root makes for the user, who may not write there.
    lent: Option<GuestPath>,
}

impl Maker {
    pub(super) async fn of(visit: &Visit, path: &GuestPath) -> Result<Self> {
        let (root, sandbox) = (visit.files(), &visit.live.sandbox);
        let own = Self {
            files: sandbox.files().as_user(&visit.user.acting_as),
            lent: None,
        };
        let is_other = |(uid, _): &(u32, u32)| *uid != 0 && sandbox.capabilities().supports(Capability::SeveralUsers);
        let Some((uid, _)) = visit.user.ids.filter(is_other) else {
            return Ok(own);
        };
        let (mut nearest, mut missing) = (path.clone(), None);
        loop {
            match root.stat(&nearest).await {
                Err(error) if error.kind() == ErrorKind::NotFound && nearest.file_name().is_some() => {
                    missing = Some(nearest.clone());
                    nearest = parent(&nearest);
                }
                Err(error) => return Err(error),
                Ok(found) => {
                    let is_open = found.kind == FileKind::Folder
                        && found.mode & if found.uid == uid { 0o200 } else { 0o002 } != 0;
                    return Ok(if missing.is_some() && is_open {
                        own
                    } else {
                        Self {
                            files: root,
                            lent: missing,
                        }
                    });
                }
            }
        }
    }

    pub(super) async fn hand_over(&self, visit: &Visit) -> Answer<()> {
        let Some((top, (uid, gid))) = self.lent.as_ref().zip(visit.user.ids) else {
            return Ok(());
        };
        let chown = Command::new("chown")
            .args(["-hR", &format!("{uid}:{gid}"), "--"])
            .arg(top)
            .user("root")
            .cwd("/");
        let output = visit.live.sandbox.exec(chown).await?;
        let failed = || format!("{top} was made, and stays root's: {}", output.stderr_text().trim());
        if output.success() {
            Ok(())
        } else {
            Err(Failure::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", failed()))
        }
    }
}
