//! Uploads and downloads folder trees with shell scripts.

use std::time::UNIX_EPOCH;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::WRITE_BATCH_BYTES;
use super::script::{Script, ScriptOutput, malformed_output_error};
use crate::driver::{Done, Location, SandboxDriver, TreeItem, UploadRequest};
use crate::{Entry, FileKind, GuestPath, Result, Streamed};

pub(crate) async fn download(driver: &(impl SandboxDriver + ?Sized), at: &Location) -> Result<Streamed<TreeItem>> {
    // An empty field after each file shows that it was as long as `describe` said.
    let walk = r#"
        walk() {
            for name in "$1"* "$1".[!.]* "$1"..?*; do
                present "$name" || continue
                printf '%s\0' "$name"; describe "$name"
                if folder "$name"; then (enter "$name"); walk "$name/"
                elif [ -f "$name" ] && [ ! -L "$name" ]; then cat -- "./$name"; printf '\0'; fi
            done
        }
        enter "$1"; walk ''"#;
    let mut output = ScriptOutput::new(Script::new(at, walk).stream(driver).await?);
    // Waiting for the first output makes a missing or forbidden folder fail the call, and not the stream.
    output.has_more().await?;
    // `unread` is the rest of the current file's length, or `None` if the current entry is no file.
    let items = stream::try_unfold((output, None::<u64>), async |(mut output, unread)| {
        match unread {
            Some(0) if !output.next_field().await?.is_empty() => return Err(malformed_output_error()),
            Some(0) | None => {}
            Some(unread) => {
                let data = output.next_bytes(unread).await?;
                let unread = unread - data.len() as u64;
                return Ok(Some((TreeItem::Data(data), (output, Some(unread)))));
            }
        }
        Ok(output.next_entry().await?.map(|entry| {
            let unread = (entry.metadata.kind == FileKind::File).then_some(entry.metadata.size);
            (TreeItem::Entry(entry), (output, unread))
        }))
    });
    Ok(items.boxed())
}

// The scripts of an upload. `Upload::script` lists their arguments.
const APPEND_TO_FILE: &str = r#"cat >>"$2""#;
const FINISH_FILE: &str =
    r#"cat >>"$2"; set_owner "$6" "$2"; chmod "$3" "$2"; touch -d "$4" "$2"; mv -fT -- "$2" "$1""#;
const CREATE_LINK: &str = r#"ln -s -- "$5" "$2"; set_owner "$6" "$2"; touch -h -d "$4" "$2"; mv -fT -- "$2" "$1""#;
const CREATE_FOLDER: &str = r#"mkdir -p -- "$1"; set_owner "$6" "$1/."; chmod u+rwx -- "$1" 2>/dev/null || :"#;
const FINISH_FOLDER: &str = r#"[ ! -O "$1" ] && [ -z "$6" ] || { touch -d "$4" -- "$1"; chmod "$3" -- "$1"; }"#;

/// What the scripts of one upload share.
struct Upload {
    root: Location,
    /// Where each file or link is made before it is renamed into place.
    staging_path: GuestPath,
    keep_owners: bool,
}

impl Upload {
    /// A script whose `$1` is the entry's path, `$2` the staging path, `$3` the mode, `$4` the modification time, `$5`
    /// the link's target, and `$6` the owner. The last two may be empty.
    fn script(&self, entry: &Entry, body: &str) -> Script {
        let metadata = &entry.metadata;
        let modified = metadata.modified.duration_since(UNIX_EPOCH).unwrap_or_default();
        let link_target = metadata.link_target.as_ref().map_or(&[][..], GuestPath::as_bytes);
        let owner = if self.keep_owners {
            format!("{}:{}", metadata.uid, metadata.gid)
        } else {
            String::new()
        };
        let at = Location::new(self.root.path.join(&entry.path), self.root.user.clone());
        Script::new(&at, body)
            .arg(&self.staging_path)
            .arg(format!("{:o}", metadata.mode))
            .arg(format!("@{}", modified.as_secs()))
            .arg(link_target)
            .arg(owner)
    }
}

pub(crate) async fn upload(driver: &(impl SandboxDriver + ?Sized), request: UploadRequest) -> Result<Done> {
    let UploadRequest {
        at,
        mut items,
        keep_owners,
    } = request;
    super::mkdir(driver, &at).await?;
    let upload = Upload {
        staging_path: at.path.join(format!(".sandkit-upload-{}", crate::id::random_name()?)),
        root: at,
        keep_owners,
    };
    let mut current_file: Option<Entry> = None;
    let mut content = Vec::new();
    let mut folders = Vec::new();
    loop {
        let item = items.try_next().await?;
        if let Some(TreeItem::Data(data)) = &item {
            content.extend_from_slice(data);
            if let Some(file) = &current_file
                && content.len() >= WRITE_BATCH_BYTES
            {
                let batch = std::mem::take(&mut content);
                upload.script(file, APPEND_TO_FILE).stdin(batch).run(driver).await?;
            }
            continue;
        }
        if let Some(file) = current_file.take() {
            let batch = std::mem::take(&mut content);
            upload.script(&file, FINISH_FILE).stdin(batch).run(driver).await?;
        }
        let Some(TreeItem::Entry(entry)) = item else { break };
        match entry.metadata.kind {
            FileKind::Folder => {
                upload.script(&entry, CREATE_FOLDER).run(driver).await?;
                folders.push(entry);
            }
            FileKind::Symlink => {
                upload.script(&entry, CREATE_LINK).run(driver).await?;
            }
            _ => current_file = Some(entry),
        }
    }
    // Folders get their modes and times last, because writing into a folder changes its time, and its mode may
    // forbid the write.
    for folder in folders.iter().rev() {
        upload.script(folder, FINISH_FOLDER).run(driver).await?;
    }
    Ok(Done::new())
}
