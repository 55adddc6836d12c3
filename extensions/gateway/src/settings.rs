//! The gateway's settings, which its operator chooses.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandkit_core::{Backend, ByteSize, Capability, Error, ErrorKind, Limits, Result};

/// A gateway's settings. [`bind`](Self::bind) turns them into a [`Server`](crate::Server).
#[derive(Clone)]
pub struct Gateway {
    pub(crate) backend: Backend,
    pub(crate) templates: BTreeMap<String, String>,
    pub(crate) api_keys: Vec<String>,
    pub(crate) state_folder: Option<PathBuf>,
    pub(crate) domain: Option<String>,
    pub(crate) max_sandboxes: usize,
    pub(crate) max_upload: ByteSize,
    pub(crate) limits: Limits,
    pub(crate) has_internet: bool,
}

impl Gateway {
    /// A gateway to `backend`.
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            templates: BTreeMap::new(),
            api_keys: Vec::new(),
            state_folder: None,
            domain: None,
            max_sandboxes: 100,
            max_upload: ByteSize::gib(10),
            limits: Limits::default(),
            has_internet: false,
        }
    }

    /// Offers `image` as the template `name`. With none, `base` is the backend's default image.
    #[must_use]
    pub fn template(mut self, name: impl Into<String>, image: impl Into<String>) -> Self {
        self.templates.insert(name.into(), image.into());
        self
    }

    /// Accepts this key, whose sandboxes and snapshots no other key sees. With none, a key is made
    /// and kept in the state folder.
    #[must_use]
    pub fn api_key(mut self, key: impl Into<String>) -> Self {
        self.api_keys.push(key.into());
        self
    }

    /// Keeps the gateway's state in `folder`, and not in a folder of sandkit's home that is named for the backend.
    #[must_use]
    pub fn state_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.state_folder = Some(folder.into());
        self
    }

    /// Has clients reach a sandbox's port at `PORT-ID.DOMAIN`. The default is `localhost:` and the gateway's port.
    #[must_use]
    pub fn domain(mut self, domain: impl Into<String>) -> Self {
        self.domain = Some(domain.into());
        self
    }

    /// Limits each key's sandboxes, running or paused. The default is 100.
    #[must_use]
    pub fn max_sandboxes(mut self, count: usize) -> Self {
        self.max_sandboxes = count;
        self
    }

    /// Limits one upload, after decompression. The default is 10 GiB.
    #[must_use]
    pub fn max_upload(mut self, size: ByteSize) -> Self {
        self.max_upload = size;
        self
    }

    /// Gives each sandbox these limits. A client may ask for less memory or fewer cores.
    #[must_use]
    pub fn limits(mut self, limits: Limits) -> Self {
        self.limits = limits;
        self
    }

    /// Gives sandboxes the public internet unless their client asks for less, as E2B does. Without
    /// this setting they have no network. No client can reach a private address, the host's included.
    #[must_use]
    pub fn internet(mut self) -> Self {
        self.has_internet = true;
        self
    }

    pub(crate) fn supports(&self, capability: Capability) -> bool {
        self.backend.capabilities().supports(capability)
    }

    /// Refuses settings that would make every request fail.
    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_values()?;
        self.validate_capabilities()
    }

    fn validate_values(&self) -> Result<()> {
        let is_header_value = |text: &String| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
        let rules = [
            (
                self.has_internet && !self.supports(Capability::PublicNetwork),
                "the internet needs the capability `public_network`, which this backend lacks",
            ),
            (
                !self.api_keys.iter().all(is_header_value),
                "an API key is one or more visible ASCII characters",
            ),
            (
                !self
                    .domain
                    .iter()
                    .all(|name| is_header_value(name) && !name.contains('/')),
                "a domain is HOST or HOST:PORT",
            ),
            (
                self.templates
                    .iter()
                    .any(|(name, image)| name.is_empty() || image.is_empty()),
                "a template is NAME=IMAGE",
            ),
            (self.max_sandboxes == 0, "the limit on sandboxes must be at least 1"),
        ];
        if let Some((_, rule)) = rules.into_iter().find(|(broken, _)| *broken) {
            return Err(Error::new(ErrorKind::InvalidInput, rule));
        }
        Ok(())
    }

    fn validate_capabilities(&self) -> Result<()> {
        let always_needed = [
            Capability::Processes,
            Capability::Attach,
            Capability::Detach,
            Capability::Lifetime,
        ];
        let needed_for_limits = [
            self.limits.memory.map(|_| Capability::MemoryLimit),
            self.limits.cpus.map(|_| Capability::CpuLimit),
            self.limits.pids.map(|_| Capability::ProcessLimit),
            self.limits.disk.map(|_| Capability::DiskLimit),
        ];
        let Some(missing) = always_needed
            .into_iter()
            .chain(needed_for_limits.into_iter().flatten())
            .find(|capability| !self.supports(*capability))
        else {
            return Ok(());
        };
        let message = format!(
            "this gateway needs the capability `{missing}`, which {} lacks here",
            self.backend.name()
        );
        let fix = self.backend.capabilities().fix_for(missing);
        Err(Error::new(ErrorKind::Unsupported, message)
            .with_fix(fix.unwrap_or("pick a backend that `sandkit doctor` lists with it")))
    }
}

/// Hides the API keys.
impl std::fmt::Debug for Gateway {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Gateway")
            .field("backend", &self.backend)
            .field("templates", &self.templates)
            .finish_non_exhaustive()
    }
}
