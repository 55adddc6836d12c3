//! The image `host`: the machine's installed programs, read-only, without its homes or secrets.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use sandkit_protocol::plan::Content;
use sandkit_protocol::wire::Raw;

use super::Layout;

pub(super) const NAME: &str = "host";

/// The image's own users. The host's list is its own business.
pub(super) const PASSWD: &str =
    "root:x:0:0:root:/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\nnobody:x:65534:65534::/nonexistent:/bin/sh\n";
pub(super) const GROUP: &str = "root:x:0:\nuser:x:1000:\nnogroup:x:65534:\n";

const PROGRAMS: [&str; 7] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"];

/// What programs need from `/etc`. Everything else there stays out, since it may hold a secret.
const SETTINGS: [&str; 15] = [
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "fonts",
    "java",
    "ld.so.cache",
    "localtime",
    "mime.types",
    "os-release",
    "pki/ca-trust",
    "pki/tls/certs",
    "protocols",
    "services",
    "ssl/certs",
    "ssl/openssl.cnf",
];

/// Settings of locally installed programs, which may hold credentials.
const LOCAL_SETTINGS: &str = "/usr/local/etc";

pub(super) fn layout() -> Layout {
    let mut layout = Layout::plain();
    let inside = |path: &Path| Raw::os(path.strip_prefix("/").unwrap_or(path));
    layout.skeleton.extend([
        Content::Folder(inside("/etc".as_ref())),
        Content::File(inside("/etc/passwd".as_ref()), PASSWD.into()),
        Content::File(inside("/etc/group".as_ref()), GROUP.into()),
    ]);
    let settings = SETTINGS
        .into_iter()
        .map(|name| Path::new("/etc").join(name))
        .chain(java_settings());
    let mut made = HashSet::from(["/", "/etc"].map(PathBuf::from));
    for path in PROGRAMS.into_iter().map(PathBuf::from).chain(settings) {
        // A link costs far less to make than a mount.
        match path.read_link() {
            Ok(target)
                if path.components().count() <= 3 && path.canonicalize().is_ok_and(|real| real.starts_with("/usr")) =>
            {
                layout.skeleton.push(Content::Link(inside(&path), Raw::os(target)));
            }
            _ if path.exists() => {
                // Made here, so that they are no change of the sandbox's.
                let above: Vec<_> = path
                    .ancestors()
                    .skip(1)
                    .filter(|folder| made.insert(folder.to_path_buf()))
                    .collect();
                layout
                    .skeleton
                    .extend(above.into_iter().rev().map(|folder| Content::Folder(inside(folder))));
                layout.show(&path);
            }
            _ => {}
        }
    }
    if fs::symlink_metadata(LOCAL_SETTINGS).is_ok_and(|found| found.is_dir()) {
        layout.hide(LOCAL_SETTINGS.into());
    }
    layout
}

/// Debian keeps each JDK's settings in `/etc/java-VERSION-openjdk`.
fn java_settings() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir("/etc").into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"java-"))
        .map(|entry| entry.path())
}
