//! Moves trees with shell commands.

use std::time::UNIX_EPOCH;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::WRITE_STEP;
use super::script::{Records, Script, malformed};
use crate::driver::{Done, Location, SandboxDriver, TreeItem, UploadRequest};
use crate::{Entry, FileKind, Result, Streamed};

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
    let mut records = Records::new(Script::new(at, walk).stream(driver).await?);
    records.has_more().await?;
    let items = stream::try_unfold((records, None::<u64>), async |(mut records, unread)| {
        match unread {
            Some(0) if !records.field().await?.is_empty() => return Err(malformed()),
            Some(0) | None => {}
            Some(unread) => {
                let data = records.raw(unread).await?;
                let unread = unread - data.len() as u64;
                return Ok(Some((TreeItem::Data(data), (records, Some(unread)))));
            }
        }
        Ok(records.entry().await?.map(|entry| {
            let unread = (entry.metadata.kind == FileKind::File).then_some(entry.metadata.size);
            (TreeItem::Entry(entry), (records, unread))
        }))
    });
    Ok(items.boxed())
}

pub(crate) async fn upload(driver: &(impl SandboxDriver + ?Sized), request: UploadRequest) -> Result<Done> {
    let UploadRequest {
        at,
        mut items,
        keep_owners,
    } = request;
    super::mkdir(driver, &at).await?;
    let staged = at.path.join(format!(".sandkit-upload-{}", crate::id::random_name()?));
    let script = |entry: &Entry, body: &str| {
        let seconds = entry
            .metadata
            .modified
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_secs();
        Script::new(&Location::new(at.path.join(&entry.path), at.user.clone()), body)
            .arg(&staged)
            .arg(format!("{:o}", entry.metadata.mode))
            .arg(format!("@{seconds}"))
            .arg(
                entry
                    .metadata
                    .link_target
                    .as_ref()
                    .map_or(&[][..], |target| target.as_bytes()),
            )
            .arg(if keep_owners {
                format!("{}:{}", entry.metadata.uid, entry.metadata.gid)
            } else {
                String::new()
            })
    };
    let (mut file, mut content, mut folders) = (None::<Entry>, Vec::new(), Vec::new());
    loop {
        let item = items.try_next().await?;
        if let Some(TreeItem::Data(data)) = &item {
            content.extend_from_slice(data);
            if let Some(file) = file.as_ref().filter(|_| content.len() >= WRITE_STEP) {
                script(file, r#"cat >>"$2""#)
                    .stdin(std::mem::take(&mut content))
                    .run(driver)
                    .await?;
            }
            continue;
        }
        if let Some(file) = file.take() {
            let commit = r#"cat >>"$2"; give "$6" "$2"; chmod "$3" "$2"; touch -d "$4" "$2"; mv -fT -- "$2" "$1""#;
            script(&file, commit)
                .stdin(std::mem::take(&mut content))
                .run(driver)
                .await?;
        }
        let Some(TreeItem::Entry(entry)) = item else { break };
        match entry.metadata.kind {
            FileKind::Folder => {
                script(
                    &entry,
                    r#"mkdir -p -- "$1"; give "$6" "$1/."; chmod u+rwx -- "$1" 2>/dev/null || :"#,
                )
                .run(driver)
                .await?;
                folders.push(entry);
            }
            FileKind::Symlink => {
                let link = r#"ln -s -- "$5" "$2"; give "$6" "$2"; touch -h -d "$4" "$2"; mv -fT -- "$2" "$1""#;
                script(&entry, link).run(driver).await?;
            }
            _ => file = Some(entry),
        }
    }
    for folder in folders.iter().rev() {
        script(
            folder,
            r#"[ ! -O "$1" ] && [ -z "$6" ] || { touch -d "$4" -- "$1"; chmod "$3" -- "$1"; }"#,
        )
        .run(driver)
        .await?;
    }
    Ok(Done::new())
}
