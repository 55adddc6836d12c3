//! Keeps one file with the image's certificate authorities and the sandbox's own.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use sandkit_linux::open_regular;
use sandkit_protocol::wire::Proxy;

/// Where Debian and Alpine, Fedora, SUSE, and OpenSSL's own build keep theirs.
const BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const MAX_BUNDLE: u64 = 4 << 20;
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

pub(super) struct Authorities {
    own: String,
    /// The times of the image's file and of ours, when ours was written.
    written: Cell<Option<[Option<SystemTime>; 2]>>,
}

impl Authorities {
    pub(super) fn new(own: String) -> Self {
        let authorities = Self {
            own,
            written: Cell::default(),
        };
        authorities.refresh();
        authorities
    }

    /// A command may have installed authorities, or removed the file.
    pub(super) fn refresh(&self) {
        let bundle = BUNDLES.into_iter().map(Path::new).find(|path| path.is_file());
        let times = || [bundle, Some(Path::new(Proxy::AUTHORITIES))].map(|path| path?.metadata().ok()?.modified().ok());
        if self.written.get() != Some(times()) && self.write(bundle).is_ok() {
            self.written.set(Some(times()));
        }
    }

    fn write(&self, bundle: Option<&Path>) -> io::Result<()> {
        let mut theirs = Vec::new();
        bundle
            .map(|path| open_regular(path)?.take(MAX_BUNDLE).read_to_end(&mut theirs))
            .transpose()
            .ok();
        // Only certificates, since a link there could lead to what only the agent may read.
        let theirs = String::from_utf8_lossy(&theirs);
        let bodies = theirs
            .split(BEGIN)
            .skip(1)
            .filter_map(|rest| Some(rest.split_once(END)?.0));
        let text: String = bodies
            .map(|body| format!("{BEGIN}{body}{END}\n"))
            .chain([self.own.clone()])
            .collect();
        let staged = format!("{}.new", Proxy::AUTHORITIES);
        fs::remove_file(&staged).ok();
        let mut file = File::create_new(&staged)?;
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        file.write_all(text.as_bytes())?;
        fs::rename(staged, Proxy::AUTHORITIES)
    }
}
