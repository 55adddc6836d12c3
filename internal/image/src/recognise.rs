//! Tells by its content what a path that was given as an image is. The order of an archive's members does not matter.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use crate::error::refuse;
use crate::layer::ImageLayer;

pub(crate) const OCI_LAYOUT_FILE: &str = "oci-layout";
pub(crate) const DOCKER_MANIFEST_FILE: &str = "manifest.json";
/// Any one of these makes a root file system, whatever else is beside it.
const SYSTEM_FILES: [&str; 4] = ["bin/sh", "usr/bin/env", "usr/bin/sh", "usr/lib/os-release"];
/// Where a task of Harbor or Terminal-Bench has its Dockerfile.
const TASK_FOLDER: &str = "environment";
/// All of these together make one of sandkit's own archives.
const SANDKIT_ARCHIVE_FILES: [&str; 3] = ["files.tar", "manifest.json", "SHA256SUMS"];
/// How much of a file is searched for a Dockerfile's first instruction.
const DOCKERFILE_HEAD_BYTES: u64 = 16 << 10;

const BUILD_FIX: &str = "build it with `sandkit build` or `sandkit::build::Build`, and name the result. For a registry's \
                         image that has the same name, add its tag, as in NAME:latest";
const ARCHIVE_FIX: &str = "start from it with `--from` or `Spec::archive`";

/// What a folder or an archive holds.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Content {
    RootFileSystem,
    /// Perhaps an OCI layout or what `docker save` writes, in this folder: the top, or the archive's only folder.
    ImageFiles(PathBuf),
}

/// Fails, with the fix, for what is commonly mistaken for an image.
pub(crate) fn folder(path: &Path) -> io::Result<Content> {
    if SYSTEM_FILES
        .iter()
        .any(|name| path.join(name).symlink_metadata().is_ok())
    {
        return Ok(Content::RootFileSystem);
    }
    let mut markers = BTreeSet::new();
    for folder in ["", TASK_FOLDER].map(Path::new) {
        let entries = path.join(folder).read_dir().into_iter().flatten().flatten();
        markers.extend(
            entries
                .map(|entry| folder.join(entry.file_name()))
                .filter(|name| is_marker(name)),
        );
    }
    judge(Path::new(""), &markers)
}

/// Like [`folder`], for a tar. Reads the tar until it is plainly a root file system, or else to its end.
pub(crate) fn archive(tar: &ImageLayer) -> io::Result<Content> {
    let mut top_names = BTreeSet::new();
    let mut markers = BTreeSet::new();
    let mut wrapped_system_files = 0;
    let mut archive = tar::Archive::new(tar.open()?);
    // Damage is reported when the tar is unpacked.
    for entry in archive.entries()?.map_while(Result::ok) {
        let path = entry.path()?;
        let name: PathBuf = path
            .components()
            .filter(|part| matches!(part, Component::Normal(_)))
            .collect();
        if SYSTEM_FILES.iter().any(|file| name == Path::new(file)) {
            return Ok(Content::RootFileSystem);
        }
        if SYSTEM_FILES.iter().any(|file| name.iter().skip(1).eq(Path::new(file))) {
            wrapped_system_files += 1;
        }
        // git writes a global header, and macOS a `._NAME` beside each file.
        let is_packers_own = entry.header().entry_type().is_pax_global_extensions()
            || name.as_os_str().as_encoded_bytes().starts_with(b"._");
        if !is_packers_own && top_names.len() < 2 {
            top_names.extend(name.iter().next().map(PathBuf::from));
        }
        if name.iter().count() <= 3 && is_marker(&name) {
            markers.insert(name);
        }
    }
    if top_names.is_empty() && is_dockerfile(tar)? {
        return Err(refuse("it is a Dockerfile, which must be built first", BUILD_FIX));
    }
    if top_names.len() == 1 && wrapped_system_files > 1 {
        let fix = "pack the folder's content, as with `tar -C FOLDER -cf image.tar .`";
        return Err(refuse("its root file system is inside a folder", fix));
    }
    let top = match top_names.first() {
        Some(only) if top_names.len() == 1 && !markers.contains(only) => only,
        _ => Path::new(""),
    };
    judge(top, &markers)
}

/// Whether the name at the end of `path` helps to tell what a folder holds.
fn is_marker(path: &Path) -> bool {
    let mut names = SANDKIT_ARCHIVE_FILES.iter().chain(&[OCI_LAYOUT_FILE]);
    names.any(|name| path.ends_with(name)) || is_named_dockerfile(path)
}

/// `Dockerfile`, `Dockerfile.dev`, `app.dockerfile`, `Containerfile` and the like.
fn is_named_dockerfile(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.split('.')
        .any(|part| matches!(part, "dockerfile" | "containerfile"))
}

/// Judges what has no system file, by those of its `markers` that are in its folder `top`.
fn judge(top: &Path, markers: &BTreeSet<PathBuf>) -> io::Result<Content> {
    let exists = |name: &str| markers.contains(&top.join(name));
    let has_dockerfile = markers.iter().any(|path| {
        is_named_dockerfile(path)
            && path
                .parent()
                .is_some_and(|parent| parent == top || parent == top.join(TASK_FOLDER))
    });
    if SANDKIT_ARCHIVE_FILES.into_iter().all(exists) {
        Err(refuse("it is an archive of a sandbox's files", ARCHIVE_FIX))
    } else if exists(OCI_LAYOUT_FILE) {
        Ok(Content::ImageFiles(top.into()))
    } else if has_dockerfile {
        Err(refuse("it holds a Dockerfile, which must be built first", BUILD_FIX))
    } else if exists(DOCKER_MANIFEST_FILE) {
        Ok(Content::ImageFiles(top.into()))
    } else {
        Ok(Content::RootFileSystem)
    }
}

fn is_dockerfile(file: &ImageLayer) -> io::Result<bool> {
    let mut head = Vec::new();
    // A damaged compressed file is no Dockerfile.
    file.open()?.take(DOCKERFILE_HEAD_BYTES).read_to_end(&mut head).ok();
    let mut first_words = head
        .split(|byte| *byte == b'\n')
        .filter_map(|line| line.split(u8::is_ascii_whitespace).find(|word| !word.is_empty()));
    Ok(first_words.any(|word| word.to_ascii_uppercase().ends_with(b"FROM")))
}

/// Whether `path` is a Dockerfile, or a file that starts as a tar does, plain or compressed.
pub(crate) fn is_archive_or_dockerfile(path: &Path) -> bool {
    let tar = ImageLayer::Tar {
        path: path.to_owned(),
        digest: None,
    };
    let has_first_entry =
        |stream| Ok::<_, io::Error>(matches!(tar::Archive::new(stream).entries()?.next(), Some(Ok(_))));
    path.is_file() && (is_named_dockerfile(path) || tar.open().and_then(has_first_entry).unwrap_or(false))
}
