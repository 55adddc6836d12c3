//! Finds the files in the host's `/etc` that programs in `/usr` need, and that cannot hold a secret.
//!
//! A file is safe if anyone may read it and it is exactly as its package shipped it. dpkg records those
//! checksums. On a host without dpkg, no file is found.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use md5::{Digest, Md5};
use sandkit_core::internal::Home;
use sandkit_core::{Error, Result};
use walkdir::WalkDir;

const DPKG_STATUS: &str = "var/lib/dpkg/status";
const DPKG_INFO: &str = "var/lib/dpkg/info";
/// The starts of the names in `/etc` that programs read directly, with no symbolic link in `/usr` to show it.
const READ_DIRECTLY: [&str; 12] = [
    "ImageMagick-",
    "R",
    "debian_version",
    "gdb",
    "lynx",
    "manpath.config",
    "mke2fs.conf",
    "mono",
    "papersize",
    "php",
    "postgresql-common",
    "texmf",
];
const WORLD_READABLE: u32 = 0o004;

/// Returns a cached folder whose `etc` holds copies of the files. It is made again when packages change. Blocks.
pub(super) fn cached_folder(home: &Home) -> Result<Option<PathBuf>> {
    let root = Path::new("/");
    let Ok(status) = root.join(DPKG_STATUS).metadata() else {
        return Ok(None);
    };
    let cache = home.cache_folder("host-settings-v1")?;
    let copy = cache.join(format!("{}.{}", status.ctime(), status.ctime_nsec()));
    let make = || {
        let scratch = tempfile::tempdir_in(&cache)?;
        copy_settings(root, scratch.path())?;
        fs::rename(scratch.path(), &copy)
    };
    // Another spawn may make the copy first.
    if !copy.exists()
        && let Err(cause) = make()
        && !copy.exists()
    {
        return Err(Error::io("cannot copy the host's settings from /etc", cause));
    }
    Ok(Some(copy))
}

/// Copies from the system whose root is `root`.
fn copy_settings(root: &Path, target: &Path) -> io::Result<()> {
    let packages = Packages::read(root);
    let is_public = |entry: &walkdir::DirEntry| entry.metadata().is_ok_and(|data| data.mode() & WORLD_READABLE != 0);
    let has_public_parents = |path: &Path| {
        let mut parents = path.ancestors().skip(1).take_while(|parent| *parent != root);
        parents.all(|parent| {
            parent
                .symlink_metadata()
                .is_ok_and(|data| data.is_dir() && data.mode() & WORLD_READABLE != 0)
        })
    };
    for needed in packages
        .needed_paths(root)
        .iter()
        .filter(|path| has_public_parents(path))
    {
        let entries = WalkDir::new(needed).follow_root_links(false).into_iter();
        for entry in entries.filter_entry(is_public).flatten() {
            let relative = entry.path().strip_prefix(root).map_err(io::Error::other)?;
            let copy = target.join(relative);
            if copy.symlink_metadata().is_ok() {
                continue;
            }
            if entry.file_type().is_symlink() {
                fs::create_dir_all(copy.parent().unwrap_or(target))?;
                std::os::unix::fs::symlink(entry.path().read_link()?, copy)?;
            } else if entry.file_type().is_file()
                && let Some(checksum) = packages.checksums.get(&Path::new("/").join(relative))
                && let Ok(content) = fs::read(entry.path())
                && hex::encode(Md5::digest(&content)) == *checksum
            {
                fs::create_dir_all(copy.parent().unwrap_or(target))?;
                fs::write(&copy, content)?;
                fs::set_permissions(copy, entry.metadata()?.permissions())?;
            }
        }
    }
    Ok(())
}

/// What dpkg knows of the files in `/etc`.
#[derive(Default)]
struct Packages {
    /// The MD5 of each file as it was shipped, by absolute path.
    checksums: HashMap<PathBuf, String>,
    /// For each package that ships such a file, the names that the list of its files may have.
    file_lists: BTreeSet<String>,
}

impl Packages {
    fn read(root: &Path) -> Self {
        let mut packages = Self::default();
        for stanza in read_text(&root.join(DPKG_STATUS)).split("\n\n") {
            let Some((_, conffiles)) = stanza.split_once("\nConffiles:\n") else {
                continue;
            };
            let field = |name: &str| {
                stanza
                    .lines()
                    .find_map(|line| line.strip_prefix(name))
                    .unwrap_or_default()
            };
            let (name, architecture) = (field("Package: "), field("Architecture: "));
            packages.file_lists.insert(format!("{name}.list"));
            packages.file_lists.insert(format!("{name}:{architecture}.list"));
            for line in conffiles.lines().take_while(|line| line.starts_with(' ')) {
                if let [path, checksum, ..] = line.split_whitespace().collect::<Vec<_>>()[..] {
                    packages.checksums.insert(path.into(), checksum.into());
                }
            }
        }
        packages
    }

    /// The paths in `/etc` to which the packages link from `/usr`, and those in [`READ_DIRECTLY`].
    fn needed_paths(&self, root: &Path) -> BTreeSet<PathBuf> {
        let etc = root.join("etc");
        let mut needed = BTreeSet::new();
        for list in &self.file_lists {
            for path in read_text(&root.join(DPKG_INFO).join(list)).lines() {
                if path.starts_with("/usr/")
                    && let Ok(target) = root.join(&path[1..]).read_link()
                    && let Ok(in_etc) = target.strip_prefix("/etc")
                    && in_etc.iter().next().is_some()
                    && in_etc.iter().all(|name| name != "..")
                {
                    needed.insert(etc.join(in_etc));
                }
            }
        }
        for entry in etc.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name();
            if READ_DIRECTLY
                .iter()
                .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
            {
                needed.insert(entry.path());
            }
        }
        needed
    }
}

fn read_text(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn only_needed_files_that_are_public_and_as_shipped_are_copied() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str, mode| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(&path, text).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        };
        write("etc/tool/shipped", "default", 0o644);
        write("etc/tool/edited", "password", 0o644);
        write("etc/tool/private", "default", 0o640);
        write("etc/tool/added", "default", 0o644);
        write("etc/unneeded", "default", 0o644);
        let checksum = hex::encode(Md5::digest("default"));
        let conffiles = ["tool/shipped", "tool/edited", "tool/private", "unneeded"]
            .map(|name| format!(" /etc/{name} {checksum}\n"));
        let status = format!(
            "Package: tool\nArchitecture: all\nConffiles:\n{}Description: x\n",
            conffiles.concat()
        );
        write(DPKG_STATUS, &status, 0o644);
        write("var/lib/dpkg/info/tool.list", "/usr\n/usr/conf\n", 0o644);
        fs::create_dir(root.path().join("usr")).unwrap();
        symlink("/etc/tool", root.path().join("usr/conf")).unwrap();

        let target = tempfile::tempdir().unwrap();
        copy_settings(root.path(), target.path()).unwrap();
        let entries = WalkDir::new(target.path()).into_iter().flatten();
        let files: Vec<_> = entries
            .filter(|entry| entry.file_type().is_file())
            .map(|entry| entry.into_path())
            .collect();
        assert_eq!(files, [target.path().join("etc/tool/shipped")]);
    }
}
