//! Downloads chosen folders, and encodes them as a tar stream.

use std::io::{self, Read};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, future, stream};
use tar::{EntryType, Header};

use super::folders::{files_as, root_override};
use super::format::{TAR_TRAILER, tar_padding};
use crate::driver::{DownloadRequest, LayerItem, Location, TreeItem};
use crate::{Entry, Error, ErrorKind, FileKind, GuestPath, Result, Sandbox, SandboxInfo, Streamed};

/// Streams `folders` as a tar whose names start at the root. Mounts inside the folders are left out.
pub(super) async fn pack_folders(
    sandbox: &Sandbox,
    info: &SandboxInfo,
    folders: &[GuestPath],
) -> Result<Streamed<LayerItem>> {
    let user = root_override(sandbox)?;
    let files = files_as(sandbox, user.as_deref());
    let mut trees = Vec::new();
    let mut left_out = Vec::new();
    for folder in folders {
        let folder_entry = TreeItem::Entry(Entry::new(folder.clone(), files.stat(folder.join(".")).await?));
        let mounts: Vec<_> = info
            .mounts
            .iter()
            .map(|mount| mount.guest().normalized())
            .filter(|mount| mount != folder && mount.starts_with(folder))
            .collect();
        left_out.extend(mounts.iter().cloned().map(LayerItem::LeftOut));
        let contents = download_without_mounts(sandbox.clone(), Location::new(folder.clone(), user.clone()), mounts);
        trees.push(stream::iter([Ok(folder_entry)]).chain(contents));
    }
    let mut encoder = TarEncoder::default();
    let items_then_end = stream::iter(trees)
        .flatten()
        .map_ok(Some)
        .chain(stream::iter([Ok(None)]));
    let tar = items_then_end.map(move |item| match item? {
        Some(TreeItem::Entry(entry)) => encoder.encode_entry(entry),
        Some(TreeItem::Data(data)) => encoder.encode_data(data),
        None => encoder.encode_end(),
    });
    Ok(stream::iter(left_out).map(Ok).chain(tar).boxed())
}

/// The tree under `at`, with absolute paths and without `mounts`. The download starts when the stream is first read.
fn download_without_mounts(sandbox: Sandbox, at: Location, mounts: Vec<GuestPath>) -> Streamed<TreeItem> {
    let folder = at.path.clone();
    let download = async move { Ok(sandbox.driver().download(DownloadRequest::new(at)).await?.items) };
    let mut is_in_mount = false;
    let items = download.try_flatten_stream().try_filter_map(move |mut item| {
        if let TreeItem::Entry(entry) = &mut item {
            entry.path = folder.join(&entry.path);
            is_in_mount = mounts.iter().any(|mount| entry.path.starts_with(mount));
        }
        future::ok(if is_in_mount { None } else { Some(item) })
    });
    items.boxed()
}

/// Turns tree items into the bytes of a tar, and checks that each file is as long as its header says.
#[derive(Default)]
struct TarEncoder {
    current_file: Option<CurrentFile>,
}

struct CurrentFile {
    path: GuestPath,
    size: u64,
    remaining: u64,
}

impl TarEncoder {
    fn encode_entry(&mut self, entry: Entry) -> Result<LayerItem> {
        self.finish_file()?;
        match entry.metadata.kind {
            FileKind::Special => return Ok(LayerItem::LeftOut(entry.path)),
            FileKind::File => {
                let size = entry.metadata.size;
                self.current_file = Some(CurrentFile {
                    path: entry.path.clone(),
                    size,
                    remaining: size,
                });
            }
            FileKind::Folder | FileKind::Symlink => {}
        }
        let headers = tar_headers(&entry)
            .map_err(|cause| Error::io("cannot describe it in a tar", cause).with_path(entry.path))?;
        Ok(LayerItem::Data(headers.into()))
    }

    fn encode_data(&mut self, data: Bytes) -> Result<LayerItem> {
        let Some(file) = &mut self.current_file else {
            return Err(Error::new(ErrorKind::Protocol, "the guest sent content for no file"));
        };
        file.remaining = file
            .remaining
            .checked_sub(data.len() as u64)
            .ok_or_else(|| file_changed_error(&file.path))?;
        if file.remaining == 0 && !data.is_empty() {
            return Ok(LayerItem::Data([&data, tar_padding(file.size)].concat().into()));
        }
        Ok(LayerItem::Data(data))
    }

    fn encode_end(&mut self) -> Result<LayerItem> {
        self.finish_file()?;
        Ok(LayerItem::Data(TAR_TRAILER.into()))
    }

    fn finish_file(&mut self) -> Result<()> {
        match self.current_file.take() {
            Some(file) if file.remaining > 0 => Err(file_changed_error(&file.path)),
            _ => Ok(()),
        }
    }
}

fn file_changed_error(path: &GuestPath) -> Error {
    Error::new(ErrorKind::Other, "it changed while it was being saved")
        .with_path(path)
        .with_retry_safe(true)
        .with_fix("stop what writes to it")
}

/// The entry's tar header, after the extension headers for a fractional time and for long names.
fn tar_headers(Entry { path, metadata }: &Entry) -> io::Result<Vec<u8>> {
    let mut extensions = tar::Builder::new(Vec::new());
    let modified = metadata.modified.duration_since(UNIX_EPOCH).unwrap_or_default();
    if modified.subsec_nanos() > 0 {
        let exact_time = format!("{}.{:09}", modified.as_secs(), modified.subsec_nanos());
        extensions.append_pax_extensions([("mtime", exact_time.as_bytes())])?;
    }
    let mut header = Header::new_gnu();
    let fields = header.as_old_mut();
    let path_without_slash = &path.as_bytes()[1..];
    let link_target = metadata.link_target.as_ref().map_or(&[][..], GuestPath::as_bytes);
    set_name_field(
        &mut fields.name,
        path_without_slash,
        EntryType::GNULongName,
        &mut extensions,
    )?;
    set_name_field(
        &mut fields.linkname,
        link_target,
        EntryType::GNULongLink,
        &mut extensions,
    )?;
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
    Ok([&extensions.get_ref()[..], header.as_bytes()].concat())
}

/// Copies `name` into a header's `field`, and adds a GNU extension of `long_type` if the name does not fit.
///
/// The `tar` crate's own setters would normalize the name, and a name must be kept byte for byte.
fn set_name_field(
    field: &mut [u8],
    name: &[u8],
    long_type: EntryType,
    extensions: &mut tar::Builder<Vec<u8>>,
) -> io::Result<()> {
    let length = name.len().min(field.len());
    field[..length].copy_from_slice(&name[..length]);
    if name.len() > field.len() {
        let mut long_header = Header::new_gnu();
        long_header.set_entry_type(long_type);
        long_header.set_size(name.len() as u64 + 1);
        extensions.append_data(&mut long_header, "@LongLink", name.chain(&[0][..]))?;
    }
    Ok(())
}
