//! Archives of chosen folders, which need only the file calls that every backend has.

use std::collections::HashSet;
use std::io::{self, Read};
use std::time::{Duration, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt, future, stream};
use tar::{EntryType, Header};
use tokio::sync::mpsc;

use super::container::padding;
use crate::driver::{DownloadRequest, LayerItem, Location, Section, TreeItem, UploadRequest};
use crate::files::tidy;
use crate::{
    Capability, Entry, Error, ErrorKind, FileKind, Files, GuestPath, Metadata, Mount, Result, Sandbox, SandboxInfo,
    Streamed,
};

const CHUNK: u64 = 256 * 1024;

/// Absolute and tidy, without those that another holds.
pub(super) fn choose(sandbox: &Sandbox, folders: Vec<GuestPath>) -> Result<Vec<GuestPath>> {
    let mut chosen = folders
        .into_iter()
        .map(|folder| Ok(tidy(&sandbox.resolve(folder)?)))
        .collect::<Result<Vec<_>>>()?;
    chosen.iter().try_for_each(refuse_unfit)?;
    chosen.sort_by(|a, b| a.components().cmp(b.components()));
    chosen.dedup_by(|later, earlier| later.starts_with(earlier));
    Ok(chosen)
}

fn refuse_unfit(folder: &GuestPath) -> Result<()> {
    let is_runtimes = matches!(folder.components().next(), None | Some(b"proc" | b"sys" | b"dev"));
    if is_runtimes || !folder.is_absolute() || folder.components().any(|name| name == b"..") {
        return Err(
            Error::invalid("an archived folder cannot be the root, be in /proc, /sys or /dev, or hold `..`")
                .with_path(folder),
        );
    }
    Ok(())
}

/// Restoring replaces a folder's content, which must never be the host's, whatever links lead there.
async fn refuse_mounts_on(files: &Files, folder: &GuestPath, mounts: &[Mount]) -> Result<()> {
    refuse_unfit(folder)?;
    let real = files.real_path(folder).await?;
    refuse_unfit(&real)?;
    for mount in mounts {
        let point = files.real_path(mount.guest()).await?;
        if point.starts_with(&real) || real.starts_with(&point) || folder.starts_with(mount.guest()) {
            return Err(Error::invalid(format!(
                "the archive replaces {folder}, so nothing can be mounted in it or over it"
            ))
            .with_path(mount.guest())
            .with_fix("mount it somewhere else"));
        }
    }
    Ok(())
}

/// Root, where that is somebody else.
fn administrator(sandbox: &Sandbox) -> Result<Option<String>> {
    sandbox.other_user(
        sandbox
            .capabilities()
            .supports(Capability::SeveralUsers)
            .then(|| "root".into()),
    )
}

/// The folders as a tar whose names start at the root.
pub(super) async fn pack(sandbox: &Sandbox, info: &SandboxInfo, folders: &[GuestPath]) -> Result<Streamed<LayerItem>> {
    let (user, mut trees) = (administrator(sandbox)?, Vec::new());
    let files = user.iter().fold(sandbox.files(), |files, user| files.as_user(user));
    for folder in folders {
        let top = TreeItem::Entry(Entry::new(folder.clone(), files.stat(folder.join(".")).await?));
        let mounts = info.mounts.iter().map(|mount| tidy(mount.guest()));
        let below: Vec<_> = mounts
            .filter(|mount| mount != folder && mount.starts_with(folder))
            .collect();
        let (sandbox, at, mut covered) = (sandbox.clone(), Location::new(folder.clone(), user.clone()), false);
        let (folder, left_out) = (folder.clone(), below.clone());
        let download = stream::once(async move {
            sandbox
                .driver()
                .download(DownloadRequest::new(at))
                .await
                .map(|tree| tree.items)
        });
        let inside = download.try_flatten().try_filter_map(move |mut item| {
            if let TreeItem::Entry(entry) = &mut item {
                entry.path = folder.join(&entry.path);
                covered = below.iter().any(|mount| entry.path.starts_with(mount));
            }
            future::ok((!covered).then_some(item))
        });
        trees.push((stream::iter([Ok(top)]).chain(inside), left_out));
    }
    let (trees, mounts): (Vec<_>, Vec<_>) = trees.into_iter().unzip();
    let mut packer = Packer::default();
    let items = stream::iter(trees)
        .flatten()
        .map_ok(Some)
        .chain(stream::iter([Ok(None)]));
    let mounts = mounts.concat().into_iter().map(|mount| Ok(LayerItem::LeftOut(mount)));
    Ok(stream::iter(mounts)
        .chain(items.map(move |item| packer.accept(item?)))
        .boxed())
}

#[derive(Default)]
struct Packer {
    /// The last file, and how much of it is still to come.
    file: Option<(Entry, u64)>,
}

impl Packer {
    /// `None` is the end.
    fn accept(&mut self, item: Option<TreeItem>) -> Result<LayerItem> {
        let changed = |path: &GuestPath| {
            Error::new(ErrorKind::Other, "it changed while it was being saved")
                .with_path(path)
                .with_retry_safe(true)
                .with_fix("stop what writes to it")
        };
        let entry = match (item, &mut self.file) {
            (Some(TreeItem::Data(data)), Some((file, unsent))) => {
                *unsent = unsent
                    .checked_sub(data.len() as u64)
                    .ok_or_else(|| changed(&file.path))?;
                let is_last = *unsent == 0 && !data.is_empty();
                return Ok(LayerItem::Data(if is_last {
                    [&data, padding(file.metadata.size)].concat().into()
                } else {
                    data
                }));
            }
            (Some(TreeItem::Data(_)), None) => {
                return Err(Error::new(ErrorKind::Protocol, "the guest sent content for no file"));
            }
            (_, Some((file, 1..))) => return Err(changed(&file.path)),
            (Some(TreeItem::Entry(entry)), _) => entry,
            (None, _) => return Ok(LayerItem::Data(vec![0; 1024].into())),
        };
        self.file = (entry.metadata.kind == FileKind::File).then(|| (entry.clone(), entry.metadata.size));
        if entry.metadata.kind == FileKind::Special {
            return Ok(LayerItem::LeftOut(entry.path));
        }
        let header =
            describe(&entry).map_err(|cause| Error::io("cannot describe it in a tar", cause).with_path(entry.path))?;
        Ok(LayerItem::Data(header.into()))
    }
}

fn describe(Entry { path, metadata }: &Entry) -> io::Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    let modified = metadata.modified.duration_since(UNIX_EPOCH).unwrap_or_default();
    let exact = format!("{}.{:09}", modified.as_secs(), modified.subsec_nanos());
    tar.append_pax_extensions((modified.subsec_nanos() > 0).then_some(("mtime", exact.as_bytes())))?;
    let mut header = Header::new_gnu();
    let fields = header.as_old_mut();
    let target = metadata.link_target.as_ref().map_or(&[][..], GuestPath::as_bytes);
    // The builder would tidy names and targets, and they must stay as they are.
    for (text, field, long_form) in [
        (&path.as_bytes()[1..], &mut fields.name, EntryType::GNULongName),
        (target, &mut fields.linkname, EntryType::GNULongLink),
    ] {
        field.iter_mut().zip(text).for_each(|(slot, byte)| *slot = *byte);
        if text.len() > field.len() {
            let mut long = Header::new_gnu();
            long.set_entry_type(long_form);
            long.set_size(text.len() as u64 + 1);
            tar.append_data(&mut long, "@LongLink", text.chain(&[0][..]))?;
        }
    }
    header.set_entry_type(match metadata.kind {
        FileKind::Folder => EntryType::Directory,
        FileKind::Symlink => EntryType::Symlink,
        _ => EntryType::Regular,
    });
    header.set_size(if metadata.kind == FileKind::File {
        metadata.size
    } else {
        0
    });
    header.set_mode(metadata.mode);
    header.set_uid(metadata.uid.into());
    header.set_gid(metadata.gid.into());
    header.set_mtime(modified.as_secs());
    header.set_cksum();
    Ok([&tar.get_ref()[..], header.as_bytes()].concat())
}

/// Makes each of `folders` hold what `tar` has there, and nothing else.
pub(crate) async fn restore_folders(
    sandbox: &Sandbox,
    tar: Section,
    folders: &[GuestPath],
    flatten: bool,
) -> Result<()> {
    let (user, several_users) = (
        administrator(sandbox)?,
        sandbox.capabilities().supports(Capability::SeveralUsers),
    );
    let files = user.iter().fold(sandbox.files(), |files, user| files.as_user(user));
    let own = own_ids(sandbox).await?;
    for folder in folders {
        refuse_mounts_on(&files, folder, &sandbox.defaults().mounts).await?;
        let (parent, name) = folder.split_last();
        match files.list(folder).await {
            Ok(entries) => {
                for entry in entries {
                    files.remove_all(folder.join(entry.path)).await?;
                }
            }
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotAFolder) => {
                files.remove_all(folder).await?
            }
            Err(error) => return Err(error),
        }
        let items = unpack(tar.clone(), folder.clone()).and_then(move |mut item| {
            if let TreeItem::Entry(Entry { path, metadata }) = &mut item {
                if flatten {
                    (metadata.uid, metadata.gid) = own;
                } else if !several_users && (metadata.uid, metadata.gid) != own {
                    let reason = format!(
                        "it belongs to {}:{}, and the sandbox's one user is {}:{}",
                        metadata.uid, metadata.gid, own.0, own.1
                    );
                    return future::err(crate::internal::mixed_owners(&reason).with_path(&*path));
                }
                *path = path
                    .components()
                    .skip(parent.components().count() + 1)
                    .fold(name.clone(), |path, name| path.join(name));
            }
            future::ok(item)
        });
        let mut request = UploadRequest::new(Location::new(folder.split_last().0, user.clone()), items.boxed());
        request.keep_owners = several_users;
        sandbox.driver().upload(request).await?;
    }
    Ok(())
}

/// Who owns what the sandbox's user makes.
async fn own_ids(sandbox: &Sandbox) -> Result<(u32, u32)> {
    let (files, probe) = (sandbox.files(), format!("/tmp/.sandkit-{}", crate::id::random_name()?));
    files.write(&probe, "").await?;
    let made = files.stat(&probe).await?;
    files.remove(&probe).await.map(|()| (made.uid, made.gid))
}

/// What `tar` has at and under `folder`, with absolute paths.
fn unpack(tar: Section, folder: GuestPath) -> Streamed<TreeItem> {
    let (sender, mut receiver) = mpsc::channel(32);
    tokio::task::spawn_blocking(move || {
        let send = |item| {
            sender
                .blocking_send(Ok(item))
                .map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe))
        };
        let read = || {
            let (mut folders, mut seen) = (HashSet::from([folder.split_last().0]), HashSet::new());
            for member in tar::Archive::new(io::BufReader::with_capacity(1 << 16, tar)).entries()? {
                let mut member = member?;
                let entry = read_entry(&mut member)?;
                if !entry.path.starts_with(&folder) {
                    continue;
                }
                // Each has one entry, inside a folder, so that none is written through a link.
                let is_folder = entry.metadata.kind == FileKind::Folder;
                if !folders.contains(&entry.path.split_last().0)
                    || !seen.insert(entry.path.clone())
                    || (entry.path == folder && !is_folder)
                {
                    return Err(io::Error::other(format!("the entry {} is out of place", entry.path)));
                }
                folders.extend(is_folder.then(|| entry.path.clone()));
                let mut unread = entry.metadata.size;
                send(TreeItem::Entry(entry))?;
                while unread > 0 {
                    let mut chunk = vec![0; usize::try_from(unread.min(CHUNK)).unwrap_or(0)];
                    member.read_exact(&mut chunk)?;
                    unread -= chunk.len() as u64;
                    send(TreeItem::Data(chunk.into()))?;
                }
            }
            Ok::<_, io::Error>(())
        };
        if let Err(cause) = read() {
            let message = format!(
                "the archive is corrupt: {}",
                cause.to_string().replace(char::is_control, "")
            );
            sender
                .blocking_send(Err(Error::new(ErrorKind::InvalidData, message)))
                .ok();
        }
    });
    stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed()
}

fn read_entry(member: &mut tar::Entry<impl Read>) -> io::Result<Entry> {
    let path = tidy(&GuestPath::from(&*member.path_bytes()));
    let unfit = || io::Error::other(format!("the entry {path} is not valid"));
    let exact = member
        .pax_extensions()?
        .into_iter()
        .flatten()
        .flatten()
        .find(|attribute| attribute.key() == Ok("mtime"));
    let nanos = exact.and_then(|exact| format!("{:0<9.9}", exact.value().ok()?.split_once('.')?.1).parse().ok());
    let header = member.header();
    let kind = match header.entry_type() {
        _ if path.components().any(|name| name == b"..") => return Err(unfit()),
        EntryType::Regular => FileKind::File,
        EntryType::Directory => FileKind::Folder,
        EntryType::Symlink => FileKind::Symlink,
        _ => return Err(unfit()),
    };
    let mut metadata = Metadata::new(kind, header.mode()? & 0o7777);
    metadata.size = if kind == FileKind::File { member.size() } else { 0 };
    (metadata.uid, metadata.gid) = header
        .uid()?
        .try_into()
        .ok()
        .zip(header.gid()?.try_into().ok())
        .ok_or_else(unfit)?;
    metadata.modified = UNIX_EPOCH
        .checked_add(Duration::new(header.mtime()?, nanos.unwrap_or(0)))
        .ok_or_else(unfit)?;
    metadata.link_target = member.link_name_bytes().map(|target| GuestPath::from(&*target));
    Ok(Entry::new(path, metadata))
}
