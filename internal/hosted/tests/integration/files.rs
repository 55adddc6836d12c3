//! Writing, uploading, watching and scanning files.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{SandboxDriver, TreeItem, UploadRequest, WatchRequest};
use sandkit_core::internal::{FileContent, ScanItem, ScanRequest};
use sandkit_core::{Entry, ErrorKind, FileKind, Metadata, Streamed, WatchEvent, WatchKind};

use crate::bubblewrap::has_other_users;
use crate::sandbox::{TestSandbox, at, binary_data, patiently};

#[tokio::test]
async fn a_write_makes_folders_and_replaces_a_file_in_one_step() {
    let sandbox = TestSandbox::new().await;
    sandbox.write("/a/b/file", &binary_data(2_500_000), None).await.unwrap();
    assert!(sandbox.sh_with_stdin("cat /a/b/file", b"").await == binary_data(2_500_000));
    assert_eq!(sandbox.sh("stat -c %a /a/b/file").await, "644\n");

    let old_inode = sandbox.sh("chmod 750 /a/b/file; stat -c %i /a/b/file").await;
    sandbox.write("/a/b/file", b"new", None).await.unwrap();
    assert_ne!(sandbox.sh("stat -c %i /a/b/file").await, old_inode);
    assert_eq!(
        sandbox.sh("cd /a/b; ls -A; stat -c %a file; cat file").await,
        "file\n750\nnew"
    );
    sandbox.write("/a/b/file", b"", Some(0o600)).await.unwrap();
    assert_eq!(sandbox.sh("stat -c '%a %s' /a/b/file").await, "600 0\n");
}

#[tokio::test]
async fn a_write_goes_through_a_symlink_and_reaches_every_hard_link() {
    let sandbox = TestSandbox::new().await;
    sandbox
        .sh("cd /tmp; echo old and long >file; ln file other; ln -s file link")
        .await;
    sandbox.write("/tmp/link", b"new", None).await.unwrap();
    let seen = sandbox.sh("cd /tmp; ls -A; readlink link; cat other").await;
    assert_eq!(seen, "file\nlink\nother\nfile\nnew");
}

#[tokio::test]
async fn a_write_that_cannot_be_done_has_a_typed_error() {
    let sandbox = TestSandbox::new().await;
    sandbox.sh("touch /file; mkfifo /fifo").await;
    for (path, kind) in [
        ("/tmp", ErrorKind::IsAFolder),
        ("/file/below", ErrorKind::NotAFolder),
        ("/fifo", ErrorKind::InvalidInput),
        ("/usr/sandkit-test", ErrorKind::ReadOnly),
    ] {
        assert_eq!(sandbox.write(path, b"", None).await.unwrap_err().kind(), kind, "{path}");
    }
}

fn entry(path: &str, kind: FileKind, mode: u32, owner: u32) -> TreeItem {
    let mut metadata = Metadata::new(kind, mode);
    metadata.modified = UNIX_EPOCH + Duration::new(1000, 500);
    metadata.uid = owner;
    metadata.gid = owner;
    if kind == FileKind::Symlink {
        metadata.link_target = Some("folder/file".into());
    }
    TreeItem::Entry(Entry::new(path.into(), metadata))
}

#[tokio::test]
async fn an_upload_merges_a_tree_with_its_modes_times_and_owners() {
    let sandbox = TestSandbox::new().await;
    sandbox
        .sh("mkdir -p /tree/folder; echo old >/tree/folder/file; echo kept >/tree/kept")
        .await;
    let owner = if has_other_users() { 7 } else { 0 };
    let items = [
        entry("folder", FileKind::Folder, 0o550, owner),
        entry("folder/file", FileKind::File, 0o4750, owner),
        TreeItem::Data("one ".into()),
        TreeItem::Data("two\n".into()),
        entry("empty", FileKind::File, 0o600, owner),
        entry("link", FileKind::Symlink, 0o777, owner),
    ];
    let mut request = UploadRequest::new(at("/tree"), stream::iter(items).map(Ok).boxed());
    request.keep_owners = true;
    patiently(sandbox.driver.upload(request)).await.unwrap();

    let listing = sandbox
        .sh("cd /tree; stat -c '%A %u:%g %.9Y' folder folder/file empty link")
        .await;
    let modes = ["dr-xr-x---", "-rwsr-x---", "-rw-------", "lrwxrwxrwx"];
    assert_eq!(
        listing,
        modes
            .map(|mode| format!("{mode} {owner}:{owner} 1000.000000500\n"))
            .concat()
    );
    assert_eq!(sandbox.sh("cd /tree; cat link empty kept").await, "one two\nkept\n");
}

#[tokio::test]
async fn a_failed_upload_leaves_no_scratch_file() {
    let sandbox = TestSandbox::new().await;
    sandbox.sh("mkdir -p /tree/taken").await;
    let items = stream::iter([Ok(entry("taken", FileKind::File, 0o644, 0))]).boxed();
    let uploaded = patiently(sandbox.driver.upload(UploadRequest::new(at("/tree"), items))).await;
    assert_eq!(uploaded.unwrap_err().kind(), ErrorKind::IsAFolder);
    assert_eq!(sandbox.sh("ls -A /tree").await, "taken\n");
}

async fn expect_changes(events: &mut Streamed<WatchEvent>, expected: &[(WatchKind, &str)]) {
    for &(kind, path) in expected {
        let event = patiently(events.try_next()).await.unwrap().unwrap();
        assert_eq!((event.kind, event.path), (kind, path.into()));
    }
}

#[tokio::test]
async fn a_watch_reports_each_change_under_its_folder() {
    use WatchKind::{Created, Modified, Removed};
    let sandbox = TestSandbox::new().await;
    sandbox.sh("mkdir -p /top/old /outside/inner").await;
    let mut events = sandbox.driver.watch(WatchRequest::new(at("/top"))).await.unwrap().items;

    sandbox.write("/top/old/file", b"1", None).await.unwrap();
    sandbox.write("/top/old/file", b"2", None).await.unwrap();
    expect_changes(&mut events, &[(Created, "/top/old/file"), (Modified, "/top/old/file")]).await;
    sandbox.sh("mv /outside /top/new").await;
    expect_changes(&mut events, &[(Created, "/top/new"), (Created, "/top/new/inner")]).await;
    sandbox.sh("mv /top/old /moved").await;
    expect_changes(&mut events, &[(Removed, "/top/old")]).await;
    sandbox.sh("rm /moved/file; rmdir /top/new/inner; mv /top /gone").await;
    expect_changes(&mut events, &[(Removed, "/top/new/inner"), (Removed, "/top")]).await;
    assert!(patiently(events.try_next()).await.unwrap().is_none());

    let missing = sandbox.driver.watch(WatchRequest::new(at("/top"))).await;
    assert_eq!(missing.unwrap_err().kind(), ErrorKind::NotFound);
}

/// What a scan said.
#[derive(Default)]
struct Scanned {
    metadata: BTreeMap<String, Metadata>,
    /// The files that count as changed, with any content that came.
    changed: BTreeMap<String, String>,
    cursor: Option<u64>,
}

async fn scan(sandbox: &TestSandbox, request: ScanRequest) -> Scanned {
    let mut items = sandbox.driver.scan(request).await.unwrap().items;
    let mut scanned = Scanned::default();
    let mut path = String::new();
    while let Some(item) = patiently(items.try_next()).await.unwrap() {
        match item {
            ScanItem::Entry(entry, content) => {
                path = entry.path.to_string();
                scanned.metadata.insert(path.clone(), entry.metadata);
                if content != FileContent::Unchanged {
                    scanned.changed.insert(path.clone(), String::new());
                }
            }
            ScanItem::Data(data) => *scanned.changed.get_mut(&path).unwrap() += str::from_utf8(&data).unwrap(),
            ScanItem::Cursor { cursor, .. } => scanned.cursor = Some(cursor),
            ScanItem::Subtree(_) => {}
            ScanItem::Unreadable(path) => panic!("{path} is unreadable"),
        }
    }
    scanned
}

#[tokio::test]
async fn a_scan_lists_every_path_and_sends_the_files_changed_since_its_cursor() {
    let sandbox = TestSandbox::new().await;
    let tree = "mkdir -p /top/folder /top/skipped /outside; cd /top; ln -s same link
        for name in same edited rechecked folder/same skipped/file ../outside/file; do printf old >$name; done
        chmod 640 same; touch -d @1000.25 same
        sleep 0.1";
    sandbox.sh(tree).await;
    let first = scan(&sandbox, ScanRequest::new(at("/top"))).await;
    let file = &first.metadata["same"];
    assert_eq!((file.kind, file.mode, file.size), (FileKind::File, 0o640, 3));
    assert_eq!(file.modified, UNIX_EPOCH + Duration::from_millis(1_000_250));
    assert_eq!(first.metadata["link"].link_target, Some("same".into()));
    assert_eq!(first.metadata["folder"].kind, FileKind::Folder);
    assert_eq!(first.metadata.len(), 8);

    sandbox
        .sh("cd /top; printf new >edited; printf new >skipped/file; mv /outside moved")
        .await;
    let mut request = ScanRequest::new(at("/top"));
    request.since = first.cursor;
    request.with_content = true;
    request.skipped = vec!["skipped".into()];
    request.recheck = vec!["rechecked".into()];
    let second = scan(&sandbox, request).await;
    let expected = [("edited", "new"), ("moved/file", "old"), ("rechecked", "old")];
    assert_eq!(
        second.changed,
        expected.map(|(path, text)| (path.into(), text.into())).into()
    );
    assert!(second.metadata.contains_key("folder/same"));
    assert!(!second.metadata.contains_key("skipped"));
}
