//! Finds and reads the CA certificates that a sandbox's programs trust.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use sandkit_linux::open_regular;
use sandkit_protocol::wire::ProxySettings;

use crate::environment::Environment;

/// Where Debian and Alpine, Fedora, SUSE, and OpenSSL's own build keep their bundles.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// The folders that hold a `python3.N`, and the bundles that Python's packages bring there.
const PYTHON_PARENTS: [&str; 3] = ["/usr/local/lib", "/usr/lib", "/opt/conda/lib"];
const PYTHON_BUNDLES: [&str; 3] = [
    "site-packages/certifi/cacert.pem",
    "dist-packages/certifi/cacert.pem",
    "site-packages/pip/_vendor/certifi/cacert.pem",
];
/// Files of settings that a variable would override, each with the key that names a bundle. A relative path is in the
/// user's home.
const SETTINGS: [(&str, &str); 8] = [
    ("/etc/gitconfig", "sslcainfo"),
    (".gitconfig", "sslcainfo"),
    (".config/git/config", "sslcainfo"),
    ("/etc/pip.conf", "cert"),
    (".pip/pip.conf", "cert"),
    (".config/pip/pip.conf", "cert"),
    (".cargo/config.toml", "cainfo"),
    (".aws/config", "ca_bundle"),
];
const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_FILES_IN_FOLDER: usize = 1024;
/// The agent's memory, and the bundle's tmpfs, count against the sandbox's limit.
const MAX_BUNDLE_BYTES: usize = 8 << 20;
const PEM_BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const PEM_END: &str = "-----END CERTIFICATE-----";

/// The system's bundles, even those that do not exist yet. Without any, Python's own stand in.
pub(super) fn of_system() -> Vec<PathBuf> {
    let mut sources = SYSTEM_BUNDLES.map(PathBuf::from).to_vec();
    if !sources.iter().any(|path| path.is_file()) {
        let folders = PYTHON_PARENTS.into_iter().flat_map(|parent| list(Path::new(parent)));
        for python in folders.filter(|folder| folder.to_string_lossy().contains("/python3")) {
            sources.extend(PYTHON_BUNDLES.map(|bundle| python.join(bundle)));
        }
    }
    sources
}

/// The system's bundles, and those that the sandbox's variables and its programs' settings name.
///
/// One variable often stands in for another: requests falls back on curl's, and git on OpenSSL's.
pub(super) fn of_sandbox(environment: &Environment) -> Vec<PathBuf> {
    let mut sources = of_system();
    for name in ProxySettings::CA_BUNDLE_VARIABLES.into_iter().chain(["SSL_CERT_DIR"]) {
        sources.extend(environment.variable(name).into_iter().flat_map(std::env::split_paths));
    }
    let home = environment.home();
    for (file, key) in SETTINGS {
        let settings = read_text(&home.as_path().join(file));
        for value in values_of(&settings, key) {
            sources.push(home.as_path().join(value.trim_start_matches("~/")));
        }
    }
    sources.retain(|path| path.is_absolute() && !path.to_string_lossy().starts_with(ProxySettings::CA_BUNDLE_PATH));
    sources
}

/// The values of the lines `KEY = VALUE`, in any section.
fn values_of<'a>(settings: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    settings
        .lines()
        .filter_map(|line| line.split_once(['=', ':']))
        .filter(move |(name, _)| name.trim().eq_ignore_ascii_case(key))
        .map(|(_, value)| value.trim().trim_matches(['"', '\'']))
        .filter(|value| !value.is_empty())
}

/// Each certificate in these files and folders, once.
///
/// Nothing but certificates is kept, since a source could be a link to a file that only the agent may read.
pub(super) fn read_certificates(sources: &[PathBuf]) -> String {
    let mut bundle = String::new();
    let mut seen = BTreeSet::new();
    let files_of = |source: &PathBuf| {
        if source.is_dir() {
            list(source)
        } else {
            vec![source.clone()]
        }
    };
    for file in sources.iter().flat_map(files_of) {
        let text = read_text(&file);
        for (body, _) in text
            .split(PEM_BEGIN)
            .skip(1)
            .filter_map(|rest| rest.split_once(PEM_END))
        {
            if bundle.len() < MAX_BUNDLE_BYTES && seen.insert(super::hash_of(&body)) {
                bundle.extend([PEM_BEGIN, body, PEM_END, "\n"]);
            }
        }
    }
    bundle
}

fn list(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.take(MAX_FILES_IN_FOLDER).map(|entry| entry.path()).collect()
}

fn read_text(path: &Path) -> String {
    let mut content = Vec::new();
    if let Ok(file) = open_regular(path) {
        file.take(MAX_FILE_BYTES).read_to_end(&mut content).ok();
    }
    String::from_utf8_lossy(&content).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_setting_is_found_in_each_programs_syntax() {
        let settings =
            "[http]\r\n\tsslCAInfo = /a.pem\r\n# sslcainfo = /no\nsslcainfo=\"/b c.pem\"\nsslcainfo: /d.pem\n";
        assert_eq!(
            Vec::from_iter(values_of(settings, "sslcainfo")),
            ["/a.pem", "/b c.pem", "/d.pem"]
        );
    }

    #[test]
    fn only_certificates_are_read_and_each_once() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("a.pem");
        let certificate = format!("{PEM_BEGIN}\nQQ==\n{PEM_END}\n");
        std::fs::write(&file, format!("a private key\n{certificate}")).unwrap();
        assert_eq!(read_certificates(&[folder.path().into(), file]), certificate);
    }
}
