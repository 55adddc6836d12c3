//! Uploads with ignore rules.

use std::path::Path;

use futures_util::TryStreamExt;
use sandkit::{ErrorKind, FileKind, Result, Spec, TreeItem, Upload};
use tempfile::TempDir;

fn folder_with(files: &[(&str, &[u8])]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }
    folder
}

/// The files that arrive, but for those of rules, and how many paths were ignored.
async fn upload(folder: impl AsRef<Path>, options: Upload) -> Result<(String, u64)> {
    let sandbox = sandkit::open("virtual").await?.spawn(Spec::new()).await?;
    let transfer = sandbox.files().upload_dir_with(folder, "copy", options).await?;
    let mut tree = sandbox.files().read_tree("copy").await?;
    let mut paths = Vec::new();
    while let Some(item) = tree.try_next().await? {
        if let TreeItem::Entry(entry) = item
            && entry.metadata.kind != FileKind::Folder
        {
            paths.push(entry.path.to_string());
        }
    }
    paths.retain(|path| !path.ends_with(".gitignore") && !path.ends_with("info/exclude"));
    paths.sort();
    Ok((paths.join(" "), transfer.ignored))
}

#[tokio::test]
async fn gitignore_files_nest_and_negate_outside_a_repository() {
    let folder = folder_with(&[
        (".gitignore", b"*.log\n/top\nbuild/\n!build/kept\n"),
        ("a.log", b""),
        ("top", b""),
        ("build/kept", b""),
        ("build/deep/other", b""),
        ("src/.gitignore", b"!keep.log\nlocal\n"),
        ("src/keep.log", b""),
        ("src/local", b""),
        ("src/top", b""),
        ("src/build", b""),
        ("local", b""),
    ]);
    let arrived = upload(&folder, Upload::new().gitignore()).await.unwrap();
    assert_eq!(arrived, ("local src/build src/keep.log src/top".into(), 4));
    assert_eq!(upload(&folder, Upload::new()).await.unwrap().1, 0);

    let overridden = Upload::new().gitignore().exclude("src").exclude("!a.log");
    assert_eq!(upload(&folder, overridden).await.unwrap().0, "a.log local");
}

#[tokio::test]
async fn rules_are_read_as_editors_save_them() {
    let utf16 = Vec::from_iter("\u{feff}.env\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    for rules in [
        &b"\xef\xbb\xbf.env\r\n"[..],
        b"# note\r\n\r\n.env  \r\n",
        b".env",
        &utf16,
    ] {
        let folder = folder_with(&[(".gitignore", rules), (".env", b""), ("kept", b"")]);
        let from_file = Upload::new().exclude_from(folder.path().join(".gitignore"));
        for options in [Upload::new().gitignore(), from_file] {
            assert_eq!(upload(&folder, options).await.unwrap().0, "kept");
        }
    }
}

#[tokio::test]
async fn a_repositorys_rules_reach_its_subfolders_but_not_its_own_files_or_a_nested_repository() {
    let folder = folder_with(&[
        (".gitignore", b"logs/\n/app/.env\n/vendor\n"),
        (".git/info/exclude", b"notes\n"),
        (".git/logs/HEAD", b""),
        ("app/.env", b""),
        ("app/notes", b""),
        ("app/main", b""),
        ("app/nested/.git/HEAD", b""),
        ("app/nested/notes", b""),
        ("vendor/logs/a", b""),
    ]);
    let files_from = async |path, options| upload(folder.path().join(path), options).await.unwrap().0;
    assert_eq!(
        files_from("", Upload::new().gitignore()).await,
        ".git/logs/HEAD app/main app/nested/.git/HEAD app/nested/notes"
    );
    assert_eq!(
        files_from("app", Upload::new().gitignore().exclude(".git")).await,
        "main nested/notes"
    );
    assert_eq!(files_from("vendor", Upload::new().gitignore()).await, "logs/a");
}

#[tokio::test]
async fn an_ignored_folder_is_not_read() {
    let too_large = vec![b'#'; (1 << 20) + 1];
    let folder = folder_with(&[("cache/.gitignore", &too_large), ("kept", b"")]);
    let error = upload(&folder, Upload::new().gitignore()).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::LimitExceeded && error.message().contains("cache/.gitignore"),
        "{error}"
    );
    let arrived = upload(&folder, Upload::new().gitignore().exclude("cache/")).await;
    assert_eq!(arrived.unwrap(), ("kept".into(), 1));
}

#[tokio::test]
async fn a_pattern_that_could_match_nothing_is_refused() {
    let folder = folder_with(&[("rules", b"fine\n[a\n")]);
    for pattern in ["[a", "", "#a", "./target", "a\nb"] {
        let error = upload(&folder, Upload::new().exclude(pattern)).await.unwrap_err();
        assert!(error.message().ends_with("is not a pattern to exclude"), "{error}");
    }
    let error_from = async |name| {
        let options = Upload::new().exclude_from(folder.path().join(name));
        upload(&folder, options).await.unwrap_err()
    };
    assert!(error_from("rules").await.message().contains("rules: line 2: `[a`"));
    assert_eq!(error_from("missing").await.kind(), ErrorKind::NotFound);
}
