//! Finds a Dockerfile on the host.

use std::path::{Path, PathBuf};

use sandkit_core::internal::find_in_any_case;
use sandkit_core::{Error, ErrorKind, Result};

const FILE_NAMES: [&str; 2] = ["Dockerfile", "Containerfile"];
/// Where a task of Harbor or Terminal-Bench has its Dockerfile.
const TASK_FOLDER: &str = "environment";
/// A folder with any of these is an image, even if a Dockerfile lies in it.
const IMAGE_FILES: [&str; 5] = [
    "bin/sh",
    "usr/bin/env",
    "usr/bin/sh",
    "usr/lib/os-release",
    "oci-layout",
];
const ARCHIVE_EXTENSIONS: [&str; 4] = ["tar", "tgz", "gz", "zst"];

pub(crate) fn dockerfile_in(folder: &Path) -> Result<PathBuf> {
    if !folder.exists() {
        return Err(Error::new(
            ErrorKind::NotFound,
            format!("there is no folder {}", folder.display()),
        ));
    }
    if folder.is_file() {
        let message = format!("the context {} is not a folder", folder.display());
        return Err(Error::new(ErrorKind::NotAFolder, message).with_fix("name its folder, and the Dockerfile with -f"));
    }
    let file = find_in_any_case(folder, &FILE_NAMES).ok_or_else(|| {
        let message = format!("there is no Dockerfile in {}", folder.display());
        Error::new(ErrorKind::NotFound, message).with_fix("name the file with -f")
    })?;
    require_inside(&file, folder).map_err(|error| error.with_fix("if you trust it, name the file with -f"))?;
    Ok(file)
}

/// Fails if `file`, which nobody named, is a link that leads out of `folder`.
pub(crate) fn require_inside(file: &Path, folder: &Path) -> Result<()> {
    match (file.canonicalize(), folder.join(".").canonicalize()) {
        (Ok(real_file), Ok(real_folder)) if real_file.starts_with(&real_folder) => Ok(()),
        _ => {
            let message = format!("{} is a link that leads out of its folder", file.display());
            Err(Error::new(ErrorKind::PermissionDenied, message))
        }
    }
}

/// The context that `path` means where an image is expected, and the Dockerfile if `path` names that.
pub(crate) fn build_for_image(path: &Path) -> Option<(PathBuf, Option<PathBuf>)> {
    if path.is_file() {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let is_archive = name
            .rsplit('.')
            .next()
            .is_some_and(|last| ARCHIVE_EXTENSIONS.contains(&last));
        let is_dockerfile = name
            .split(['.', '-', '_'])
            .any(|part| FILE_NAMES.iter().any(|known| known.eq_ignore_ascii_case(part)));
        return (is_dockerfile && !is_archive).then_some((path.parent()?.join("."), Some(path.to_owned())));
    }
    if IMAGE_FILES
        .iter()
        .any(|name| path.join(name).symlink_metadata().is_ok())
    {
        return None;
    }
    let task_folder = Some(path.join(TASK_FOLDER)).filter(|folder| !folder.is_symlink());
    let mut folders = std::iter::once(path.to_owned()).chain(task_folder);
    folders
        .find(|folder| find_in_any_case(folder, &FILE_NAMES).is_some())
        .map(|folder| (folder, None))
}
