//! The gateway's settings, which its operator chooses.

mod validate;

use std::collections::BTreeMap;
use std::path::PathBuf;

use sandkit_core::{Backend, ByteSize, Capability, Limits, Mount, Network, Records};
use sandkit_egress::Policy;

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
    pub(crate) allowed_hosts: Vec<String>,
    pub(crate) interpreter_templates: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) pool_size: usize,
    pub(crate) records: Option<Records>,
    pub(crate) cors_origins: Vec<String>,
    pub(crate) serves_memory_as_files: bool,
    pub(crate) allows_builds: bool,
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
            allowed_hosts: Vec::new(),
            interpreter_templates: Vec::new(),
            env: BTreeMap::new(),
            mounts: Vec::new(),
            pool_size: 0,
            records: None,
            cors_origins: Vec::new(),
            serves_memory_as_files: false,
            allows_builds: true,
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
    /// this setting or [`allow`](Self::allow) they have no network.
    /// The internet includes no private address, and none of the host's.
    #[must_use]
    pub fn internet(mut self) -> Self {
        self.has_internet = true;
        self
    }

    /// Lets sandboxes and builds contact a host, as [`Spec::allow`](sandkit_core::Spec::allow) does, in place of the
    /// [`internet`](Self::internet). A client may ask for fewer of these hosts, and never for others.
    #[must_use]
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.allowed_hosts.push(rule.into());
        self
    }

    /// Serves E2B's code interpreter in the sandboxes of `template`, which the operator offers or a client builds.
    ///
    /// A template named `code-interpreter-v1`, the SDK's default, always has the interpreter. If there is no such
    /// template, that name stands for the first one given here.
    #[must_use]
    pub fn interpreter(mut self, template: impl Into<String>) -> Self {
        self.interpreter_templates.push(template.into());
        self
    }

    /// Sets an environment variable in every sandbox. A client's own value overrides it. Builds do not see it.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Adds a mount to every sandbox, of every key. The steps of a build do not see it.
    #[must_use]
    pub fn mount(mut self, mount: Mount) -> Self {
        self.mounts.push(mount);
        self
    }

    /// Keeps `size` sandboxes of each template started, with the start command ready and the interpreter's kernel
    /// running. A request that sets its own variables, size or network starts a new sandbox instead.
    #[must_use]
    pub fn pool(mut self, size: usize) -> Self {
        self.pool_size = size;
        self
    }

    /// Keeps a record of each sandbox, which [`Records::find`] finds by the id that clients know.
    #[must_use]
    pub fn records(mut self, records: Records) -> Self {
        self.records = Some(records);
        self
    }

    /// Lets web pages of `origin`, such as `https://app.example`, call the gateway. `*` is every origin.
    #[must_use]
    pub fn cors(mut self, origin: impl Into<String>) -> Self {
        self.cors_origins.push(origin.into());
        self
    }

    /// Where the backend has no memory snapshots, takes a files snapshot for a client that asks for a fork or for a
    /// snapshot with memory, in place of refusing. The new sandboxes then lack the source's processes.
    #[must_use]
    pub fn memory_snapshots_as_files(mut self) -> Self {
        self.serves_memory_as_files = true;
        self
    }

    /// Refuses clients' template builds. A build may start from any image that the backend can find or pull.
    #[must_use]
    pub fn no_builds(mut self) -> Self {
        self.allows_builds = false;
        self
    }

    /// The network of a sandbox whose client asks for nothing, and of a build.
    pub(crate) fn default_network(&self) -> Network {
        if self.has_internet {
            Network::Public
        } else if self.allowed_hosts.is_empty() {
            Network::None
        } else {
            Network::Allow(self.allowed_hosts.clone())
        }
    }

    /// What is left of `network`, which an earlier gateway granted, under these settings.
    pub(crate) fn still_granted(&self, network: &Network) -> Network {
        let is_granted = |rule: &&String| self.allowed_hosts.contains(rule) || (self.has_internet && is_public(rule));
        match network {
            Network::Allow(rules) if rules.iter().any(|rule| is_granted(&rule)) => {
                Network::allow(rules.iter().filter(is_granted))
            }
            Network::Public => self.default_network(),
            _ => Network::None,
        }
    }

    pub(crate) fn supports(&self, capability: Capability) -> bool {
        self.backend.capabilities().supports(capability)
    }
}

/// Whether `rule` is a valid rule of an allowlist that opens no private address.
pub(crate) fn is_public(rule: &str) -> bool {
    Policy::new(&Network::allow([rule])).is_ok_and(|policy| !policy.allows_private_addresses())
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
