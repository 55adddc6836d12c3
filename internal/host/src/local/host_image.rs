//! The image `host`: the machine's installed programs, read-only, without its homes or secrets.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sandkit_core::internal::Home;
use sandkit_core::{Error, Result};
use sandkit_protocol::plan::PlannedEntry;
use sandkit_protocol::wire::ByteString;
use walkdir::WalkDir;

use super::{Layout, etc_files};

pub(super) const NAME: &str = "host";

/// The image's own users, so that a sandbox does not learn the host's.
pub(super) const PASSWD: &str =
    "root:x:0:0:root:/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/sh\n";
pub(super) const GROUP: &str = "root:x:0:\nuser:x:1000:\nnogroup:x:65534:\n";

const PROGRAM_FOLDERS: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// What programs need from `/etc`, besides the [`etc_files`]. Everything else there may hold a secret.
const ETC_ENTRIES: [&str; 22] = [
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "fonts",
    "java",
    "ld.so.cache",
    "localtime",
    "matplotlibrc",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/java/cacerts",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "pki/tls/openssl.d",
    "protocols",
    "services",
    "ssl/ca-bundle.pem",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
];

/// Settings of locally installed programs, which may hold credentials.
const LOCAL_ETC: &str = "/usr/local/etc";

/// The host's paths as read-only mounts on an almost empty root. Blocks.
pub(super) fn layout(home: &Home) -> Result<Layout> {
    let mut layout = Layout::plain();
    layout.skeleton.extend([
        PlannedEntry::Folder(ByteString::from_os_str("etc")),
        PlannedEntry::File(ByteString::from_os_str("etc/passwd"), PASSWD.into()),
        PlannedEntry::File(ByteString::from_os_str("etc/group"), GROUP.into()),
    ]);
    let mut existing_folders = HashSet::from(["/", "/etc"].map(PathBuf::from));
    let programs = PROGRAM_FOLDERS.into_iter().map(PathBuf::from);
    let settings = ETC_ENTRIES.into_iter().map(|name| Path::new("/etc").join(name));
    for path in programs.chain(settings).chain(java_settings()) {
        if let Some(target) = link_into_usr(&path) {
            // A symbolic link costs far less to make than a mount.
            layout
                .skeleton
                .push(PlannedEntry::Symlink(relative(&path), ByteString::from_os_str(target)));
        } else if path.exists() {
            // The mount's parent folders are part of the skeleton, so that a diff does not show them as added.
            let parents: Vec<_> = path.ancestors().skip(1).collect();
            for parent in parents.into_iter().rev() {
                if existing_folders.insert(parent.to_owned()) {
                    layout.skeleton.push(PlannedEntry::Folder(relative(parent)));
                }
            }
            layout.bind_read_only(&path);
        }
    }
    if fs::symlink_metadata(LOCAL_ETC).is_ok_and(|metadata| metadata.is_dir()) {
        layout.hide(LOCAL_ETC.into());
    }
    if let Some(etc_cache) = etc_files::cached_folder(home)? {
        add_etc_files(&mut layout, &etc_cache, &existing_folders)
            .map_err(|cause| Error::io(format_args!("cannot read {}", etc_cache.display()), cause))?;
    }
    Ok(layout)
}

/// Gives the sandbox its own copy of each file in the folder `etc_cache`, except where the layout has something already.
fn add_etc_files(layout: &mut Layout, etc_cache: &Path, existing_folders: &HashSet<PathBuf>) -> io::Result<()> {
    let guest_path = |path: &Path| Path::new("/").join(path.strip_prefix(etc_cache).unwrap_or(path));
    let non_folders = layout
        .skeleton
        .iter()
        .filter(|entry| !matches!(entry, PlannedEntry::Folder(_)));
    let taken: HashSet<_> = non_folders
        .map(|entry| Path::new("/").join(entry.path().as_path()))
        .chain(layout.binds.iter().map(|bind| bind.guest.clone()))
        .collect();
    let entries = WalkDir::new(etc_cache).min_depth(1).sort_by_file_name().into_iter();
    for entry in entries.filter_entry(|entry| !taken.contains(&guest_path(entry.path()))) {
        let entry = entry?;
        let guest = guest_path(entry.path());
        if entry.file_type().is_symlink() {
            let target = ByteString::from_os_str(entry.path().read_link()?);
            layout.skeleton.push(PlannedEntry::Symlink(relative(&guest), target));
        } else if entry.file_type().is_file() {
            let source = ByteString::from_os_str(entry.path());
            layout
                .skeleton
                .push(PlannedEntry::CopyWithMode(relative(&guest), source));
        } else if !existing_folders.contains(&guest) {
            layout.skeleton.push(PlannedEntry::Folder(relative(&guest)));
        }
    }
    Ok(())
}

/// The target of `path`, if `path` is a symbolic link directly in `/` or `/etc` that leads into `/usr`.
fn link_into_usr(path: &Path) -> Option<PathBuf> {
    let target = path.read_link().ok()?;
    let is_shallow = path.components().count() <= 3;
    (is_shallow && path.canonicalize().ok()?.starts_with("/usr")).then_some(target)
}

fn relative(path: &Path) -> ByteString {
    ByteString::from_os_str(path.strip_prefix("/").unwrap_or(path))
}

/// Debian keeps each JDK's settings in `/etc/java-VERSION-openjdk`.
fn java_settings() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir("/etc").into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"java-"))
        .map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_shown(path: &str) -> bool {
        ETC_ENTRIES
            .iter()
            .any(|entry| Path::new(path).starts_with(Path::new("/etc").join(entry)))
    }

    #[test]
    fn each_distributions_trusted_certificates_are_shown_and_its_keys_are_not() {
        for default_of_openssl in [
            "/etc/ssl/certs/ca-certificates.crt",
            "/etc/pki/tls/cert.pem",
            "/etc/pki/tls/openssl.cnf",
            "/etc/ssl/cert.pem",
            "/etc/ssl/ca-bundle.pem",
        ] {
            assert!(is_shown(default_of_openssl), "{default_of_openssl}");
        }
        for private in [
            "/etc/pki/tls/private/a.key",
            "/etc/ssl/private/a.key",
            "/etc/pki/entitlement/a.pem",
        ] {
            assert!(!is_shown(private), "{private}");
        }
    }
}
