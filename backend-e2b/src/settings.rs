//! Reads E2B's environment variables and the backend's own settings.

use std::time::Duration;

use sandkit_core::Result;
use sandkit_core::driver::Settings;
use sandkit_core::internal::settings::{invalid, lease};
use sandkit_e2b_protocol::ENVD_PORT;
use sandkit_e2b_protocol::control::SandboxAccess;
use sandkit_remote::settings::{ImageMap, Variables, long_timeout, parse_base_url, request_timeout};

const DEFAULT_DOMAIN: &str = "e2b.app";
/// E2B's own domains. On these, one host name serves every sandbox, so that sandboxes can share connections.
const E2B_DOMAINS: [&str; 3] = ["e2b.app", "e2b.dev", "e2b.pro"];
const MAX_KEEPALIVE_SECONDS: u64 = 50;

pub(crate) struct Config {
    pub(crate) key: String,
    pub(crate) api_url: String,
    domain: String,
    /// Replaces the URL of envd for every sandbox.
    sandbox_url: Option<String>,
    pub(crate) templates: ImageMap,
    pub(crate) lease: Duration,
    /// The timeout of an ordinary request.
    pub(crate) timeout: Duration,
    /// Whether anyone who knows a sandbox's URL can reach its ports.
    pub(crate) has_public_ports: bool,
}

impl Config {
    pub(crate) fn read(settings: &Settings, variables: &Variables) -> Result<Self> {
        let domain = variables.get("E2B_DOMAIN").unwrap_or_else(|| DEFAULT_DOMAIN.into());
        Ok(Self {
            templates: ImageMap::from_settings(settings, "template", "base")?,
            lease: lease(settings)?,
            timeout: request_timeout(settings)?,
            has_public_ports: match settings.get("ports") {
                None | Some("private") => false,
                Some("public") => true,
                Some(other) => return Err(invalid(format!("`ports` cannot be `{other}`"), "use private or public")),
            },
            key: variables.require(
                "E2B_API_KEY",
                "set it to your team's key, or set the variables that `sandkit serve` prints",
            )?,
            api_url: match variables.base_url("E2B_API_URL")? {
                Some(url) => url,
                None => parse_base_url("E2B_DOMAIN", &format!("https://api.{domain}"))?,
            },
            sandbox_url: variables.base_url("E2B_SANDBOX_URL")?,
            domain,
        })
    }

    /// The timeout of a request that starts, stops or saves a VM.
    pub(crate) fn long_timeout(&self) -> Duration {
        long_timeout(self.timeout)
    }

    /// How often envd is asked to send a keepalive on a silent stream.
    pub(crate) fn keepalive_interval(&self) -> Duration {
        Duration::from_secs((self.timeout * 2).as_secs().min(MAX_KEEPALIVE_SECONDS))
    }

    pub(crate) fn is_hosted_by_e2b(&self) -> bool {
        E2B_DOMAINS
            .iter()
            .any(|domain| self.api_url == format!("https://api.{domain}"))
    }

    /// The base URL of a sandbox's envd.
    pub(crate) fn envd_url(&self, access: &SandboxAccess) -> String {
        if let Some(url) = &self.sandbox_url {
            return url.clone();
        }
        let sandbox_domain = access.domain.as_deref().filter(|domain| !domain.is_empty());
        let domain = sandbox_domain.unwrap_or(&self.domain);
        if E2B_DOMAINS.contains(&domain) {
            format!("https://sandbox.{domain}")
        } else {
            format!("https://{ENVD_PORT}-{}.{domain}", access.sandbox_id)
        }
    }
}
