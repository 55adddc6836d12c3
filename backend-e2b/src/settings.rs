//! E2B's variables, and the backend's own settings.

use std::time::Duration;

use sandkit_core::Result;
use sandkit_core::driver::Settings;
use sandkit_e2b_protocol::ENVD_PORT;
use sandkit_remote::settings::{Images, Variables, base_url, deadline, invalid, lease};

const USUAL_DOMAIN: &str = "e2b.app";
/// Where one host serves every sandbox, so that they share connections.
const OWN_DOMAINS: [&str; 3] = ["e2b.app", "e2b.dev", "e2b.pro"];

pub(crate) struct Config {
    pub(crate) key: String,
    pub(crate) api_url: String,
    domain: String,
    sandbox_url: Option<String>,
    pub(crate) templates: Images,
    pub(crate) lease: Duration,
    /// For an ordinary call.
    pub(crate) deadline: Duration,
    pub(crate) has_public_ports: bool,
}

impl Config {
    pub(crate) fn read(settings: &Settings, variables: &Variables) -> Result<Self> {
        let domain = variables.get("E2B_DOMAIN").unwrap_or_else(|| USUAL_DOMAIN.into());
        Ok(Self {
            templates: Images::read(settings, "template", "base")?,
            lease: lease(settings)?,
            deadline: deadline(settings)?,
            has_public_ports: match settings.get("ports") {
                None | Some("private") => false,
                Some("public") => true,
                Some(other) => return Err(invalid(format!("`ports` cannot be `{other}`"), "use private or public")),
            },
            key: variables.require(
                "E2B_API_KEY",
                "set it to your team's key, or set the variables that `sandkit serve` prints",
            )?,
            api_url: match variables.url("E2B_API_URL")? {
                Some(url) => url,
                None => base_url("E2B_DOMAIN", &format!("https://api.{domain}"))?,
            },
            sandbox_url: variables.url("E2B_SANDBOX_URL")?,
            domain,
        })
    }

    /// For a call that starts, stops or saves a machine.
    pub(crate) fn long_deadline(&self) -> Duration {
        sandkit_remote::hosted::long(self.deadline)
    }

    /// How often envd should break a stream's silence.
    pub(crate) fn keepalive(&self) -> Duration {
        Duration::from_secs((self.deadline * 2).as_secs().min(50))
    }

    pub(crate) fn is_hosted_by_e2b(&self) -> bool {
        OWN_DOMAINS
            .iter()
            .any(|domain| self.api_url == format!("https://api.{domain}"))
    }

    pub(crate) fn envd_url(&self, id: &str, own_domain: Option<&str>) -> String {
        match (
            &self.sandbox_url,
            own_domain.filter(|domain| !domain.is_empty()).unwrap_or(&self.domain),
        ) {
            (Some(url), _) => url.clone(),
            (None, domain) if OWN_DOMAINS.contains(&domain) => format!("https://sandbox.{domain}"),
            (None, domain) => format!("https://{ENVD_PORT}-{id}.{domain}"),
        }
    }
}
