//! Reads a source of `COPY --from`, in the sandbox of another stage or of an image.

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::TreeItem;
use sandkit_core::{Entry, Error, ErrorKind, FileKind, Files, GuestPath, Result, Streamed};

use super::{Tree, belongs_to_runtime};
use crate::dockerfile::excerpt;
use crate::guest_files::kind_of;
use crate::pattern;

/// The paths that `sources` name or match. A pattern may match nothing, as in Docker.
pub(super) async fn find(files: &Files, sources: &[String]) -> Result<Vec<GuestPath>> {
    let mut found = Vec::new();
    for source in sources {
        let mut paths = vec![GuestPath::from("/")];
        for name in pattern::clean_names(source) {
            paths = if pattern::has_wildcard(name) {
                expand_wildcard(files, &paths, name).await?
            } else {
                paths.iter().map(|path| path.join(name)).collect()
            };
        }
        for path in paths {
            if files.exists(&path).await? {
                found.push(path);
            } else if !pattern::has_wildcard(source) {
                let message = format!("what `--from` names has no `{}`", excerpt(source));
                return Err(Error::new(ErrorKind::NotFound, message).with_fix("give the path from its root"));
            }
        }
    }
    Ok(found)
}

async fn expand_wildcard(files: &Files, folders: &[GuestPath], name_pattern: &str) -> Result<Vec<GuestPath>> {
    let expression = pattern::for_name(name_pattern)?;
    let mut paths = Vec::new();
    for folder in folders {
        if kind_of(files, &folder.join(".")).await? == Some(FileKind::Folder) {
            let names = files.list(folder).await?.into_iter().map(|entry| entry.path);
            paths.extend(
                names
                    .filter(|name| expression.is_match(name.as_bytes()))
                    .map(|name| folder.join(name)),
            );
            pattern::check_match_count(paths.len())?;
        }
    }
    paths.retain(|path| !belongs_to_runtime(path));
    Ok(paths)
}

pub(super) async fn read(files: Files, path: &GuestPath) -> Result<Tree> {
    let real_path = files.real_path(path).await?;
    let metadata = files.stat(&real_path).await?;
    if metadata.kind != FileKind::Folder {
        let name = path.file_name().unwrap_or_else(|| path.clone());
        let items = read_entry(files, real_path, Entry::new(name.clone(), metadata)).await?;
        return Ok(Tree::new(Some(name), items));
    }
    if real_path != "/" {
        return Ok(Tree::new(None, files.read_tree(real_path).await?));
    }
    // The root is read entry by entry, to stay out of /proc and the like.
    let mut entries = files.list("/").await?;
    entries.retain(|entry| !belongs_to_runtime(&real_path.join(&entry.path)) && entry.path != ".dockerenv");
    let items = stream::iter(entries).then(move |entry| read_entry(files.clone(), real_path.join(&entry.path), entry));
    Ok(Tree::new(None, items.try_flatten().boxed()))
}

/// `entry`, followed by what is in the file or the folder at `path`.
async fn read_entry(files: Files, path: GuestPath, entry: Entry) -> Result<Streamed<TreeItem>> {
    let folder = entry.path.clone();
    let content = match entry.metadata.kind {
        FileKind::File => files.read_stream(path).await?.map_ok(TreeItem::Data).boxed(),
        FileKind::Folder => {
            let move_into_folder = move |item| match item {
                TreeItem::Entry(inner) => TreeItem::Entry(Entry::new(folder.join(inner.path), inner.metadata)),
                data => data,
            };
            files.read_tree(path).await?.map_ok(move_into_folder).boxed()
        }
        _ => stream::empty().boxed(),
    };
    Ok(stream::iter([Ok(TreeItem::Entry(entry))]).chain(content).boxed())
}
