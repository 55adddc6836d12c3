//! Keeps the CA bundles that commands use while the sandbox has secrets.
//!
//! Programs must trust the sandbox's own CA, which the egress proxy signs with, and must go on trusting what they
//! trusted before. So a variable that names a file is pointed at a copy of that file with the sandbox's CA certificate
//! added. The variables that are not set name the *default bundle*, which has every certificate that `sources` finds.

mod sources;

use std::collections::VecDeque;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use sandkit_protocol::wire::{Exec, ProxySettings};

use crate::environment::Environment;

/// Past this many copies, the oldest is removed.
const MAX_COPIES: usize = 32;

pub(crate) struct CaBundles {
    sandbox_certificate: String,
    default: Bundle,
    /// Oldest first.
    copies: VecDeque<Bundle>,
}

/// A file with the certificates of its sources, and the sandbox's.
struct Bundle {
    path: String,
    sources: Vec<PathBuf>,
    /// The state of the sources and of the file after the last write.
    fingerprint: Option<u64>,
}

impl CaBundles {
    pub(crate) fn new(sandbox_certificate: String) -> Self {
        let mut bundles = Self {
            sandbox_certificate,
            default: Bundle::new(ProxySettings::CA_BUNDLE_PATH.to_owned(), sources::of_system()),
            copies: VecDeque::new(),
        };
        bundles.refresh();
        bundles
    }

    /// Brings the bundles up to date for a new command, and replaces the variables that name other files.
    pub(crate) fn prepare_for(&mut self, exec: &mut Exec, environment: &Environment) {
        self.default.sources = sources::of_sandbox(environment);
        for name in ProxySettings::CA_BUNDLE_VARIABLES {
            let Some(value) = exec.env.get(name).or_else(|| environment.variable(name)) else {
                continue;
            };
            let new_value = if value.is_empty() || value.starts_with(ProxySettings::CA_BUNDLE_PATH) {
                value.clone()
            } else {
                self.copy_of(exec.cwd.as_path().join(value))
            };
            exec.env.insert(name.to_owned(), new_value);
        }
        self.refresh();
    }

    /// Returns the path of the copy, which the next refresh writes.
    fn copy_of(&mut self, source: PathBuf) -> String {
        let path = format!("{}.{:016x}", ProxySettings::CA_BUNDLE_PATH, hash_of(&source));
        if self.copies.iter().any(|copy| copy.path == path) {
            return path;
        }
        if self.copies.len() == MAX_COPIES
            && let Some(oldest) = self.copies.pop_front()
        {
            fs::remove_file(oldest.path).ok();
        }
        self.copies.push_back(Bundle::new(path.clone(), vec![source]));
        path
    }

    /// Writes a bundle again if a command has installed CA certificates, or has changed or removed the bundle.
    pub(crate) fn refresh(&mut self) {
        for bundle in self.copies.iter_mut().chain([&mut self.default]) {
            if bundle.fingerprint != Some(bundle.read_fingerprint()) && bundle.write(&self.sandbox_certificate).is_ok()
            {
                bundle.fingerprint = Some(bundle.read_fingerprint());
            }
        }
    }
}

impl Bundle {
    fn new(path: String, sources: Vec<PathBuf>) -> Self {
        Self {
            path,
            sources,
            fingerprint: None,
        }
    }

    fn read_fingerprint(&self) -> u64 {
        let state_of = |path: &Path| {
            let metadata = path.metadata().ok()?;
            Some((metadata.ino(), metadata.len(), metadata.modified().ok()))
        };
        let sources: Vec<_> = self.sources.iter().map(|source| state_of(source)).collect();
        hash_of(&(sources, state_of(Path::new(&self.path))))
    }

    fn write(&self, sandbox_certificate: &str) -> io::Result<()> {
        let mut text = sources::read_certificates(&self.sources);
        text.push_str(sandbox_certificate);
        let staged = format!("{}.new", self.path);
        fs::remove_file(&staged).ok();
        let mut file = File::create_new(&staged)?;
        file.set_permissions(fs::Permissions::from_mode(0o644))?;
        file.write_all(text.as_bytes())?;
        fs::rename(staged, &self.path)
    }
}

fn hash_of(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
