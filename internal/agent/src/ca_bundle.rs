//! Keeps one file with the image's CA certificates and the sandbox's own, which the egress proxy signs with.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::SystemTime;

use sandkit_linux::open_regular;
use sandkit_protocol::wire::ProxySettings;

/// Where Debian and Alpine, Fedora, SUSE, and OpenSSL's own build keep their bundles.
const IMAGE_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const MAX_BUNDLE_SIZE: u64 = 4 << 20;
const PEM_BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const PEM_END: &str = "-----END CERTIFICATE-----";

/// The combined bundle at [`ProxySettings::CA_BUNDLE_PATH`].
pub(crate) struct CaBundle {
    sandbox_certificate: String,
    times_at_last_write: Cell<Option<ModificationTimes>>,
}

#[derive(Clone, Copy, PartialEq)]
struct ModificationTimes {
    image_bundle: Option<SystemTime>,
    combined_bundle: Option<SystemTime>,
}

impl ModificationTimes {
    fn read(image_bundle: Option<&Path>) -> Self {
        let modified = |path: &Path| path.metadata().ok()?.modified().ok();
        Self {
            image_bundle: image_bundle.and_then(modified),
            combined_bundle: modified(Path::new(ProxySettings::CA_BUNDLE_PATH)),
        }
    }
}

impl CaBundle {
    pub(crate) fn new(sandbox_certificate: String) -> Self {
        let bundle = Self {
            sandbox_certificate,
            times_at_last_write: Cell::default(),
        };
        bundle.refresh();
        bundle
    }

    /// Writes the file again if a command has installed CA certificates, or has changed or removed the file.
    pub(crate) fn refresh(&self) {
        let image_bundle = IMAGE_BUNDLES.into_iter().map(Path::new).find(|path| path.is_file());
        let is_current = self.times_at_last_write.get() == Some(ModificationTimes::read(image_bundle));
        if !is_current && self.write(image_bundle).is_ok() {
            self.times_at_last_write
                .set(Some(ModificationTimes::read(image_bundle)));
        }
    }

    fn write(&self, image_bundle: Option<&Path>) -> io::Result<()> {
        let mut text = image_bundle.map(read_certificates).unwrap_or_default();
        text.push_str(&self.sandbox_certificate);
        let staged = format!("{}.new", ProxySettings::CA_BUNDLE_PATH);
        fs::remove_file(&staged).ok();
        let mut file = File::create_new(&staged)?;
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        file.write_all(text.as_bytes())?;
        fs::rename(staged, ProxySettings::CA_BUNDLE_PATH)
    }
}

/// Keeps only the PEM certificates, since `path` could be a link to a file that only the agent may read.
fn read_certificates(path: &Path) -> String {
    let mut content = Vec::new();
    if let Ok(file) = open_regular(path) {
        file.take(MAX_BUNDLE_SIZE).read_to_end(&mut content).ok();
    }
    String::from_utf8_lossy(&content)
        .split(PEM_BEGIN)
        .skip(1)
        .filter_map(|rest| rest.split_once(PEM_END))
        .map(|(body, _)| format!("{PEM_BEGIN}{body}{PEM_END}\n"))
        .collect()
}
