//! Where the server is, and what it can do if it is sandkit's own gateway.

use reqwest::{Method, StatusCode};
use sandkit_core::driver::{Description, Settings};
use sandkit_core::internal::settings::invalid;
use sandkit_core::{Capability, Error, ErrorKind, Isolation, Result};
use sandkit_e2b_protocol::control::SandboxAccess;
use sandkit_e2b_protocol::{ENVD_PORT, header};
use sandkit_remote::http::RetryPolicy;
use sandkit_remote::settings::{Variables, parse_base_url};

use crate::api::Api;

const DEFAULT_DOMAIN: &str = "e2b.app";
/// E2B's own domains. On these, one host name serves every sandbox, so that sandboxes can share connections.
const E2B_DOMAINS: [&str; 3] = ["e2b.app", "e2b.dev", "e2b.pro"];

/// On sandkit's gateway, the first of each pair is available only if the gateway's backend has the second.
const DEPENDING_ON_GATEWAY: [(Capability, Capability); 9] = {
    use Capability::*;
    [
        (PrivilegeEscalation, PrivilegeEscalation),
        (FilesSnapshot, FilesSnapshot),
        (MemorySnapshot, MemorySnapshot),
        (Pause, Pause),
        (AllowList, AllowList),
        (PublicNetwork, PublicNetwork),
        (DirectNetwork, PublicNetwork),
        (Sizing, MemoryLimit),
        (Sizing, CpuLimit),
    ]
};

pub(crate) struct Server {
    pub(crate) api_url: String,
    domain: String,
    /// Replaces the URL of envd for every sandbox.
    sandbox_url: Option<String>,
    /// Whether anyone who knows a sandbox's URL can reach its ports.
    pub(crate) has_public_ports: bool,
}

impl Server {
    pub(crate) fn read(settings: &Settings, variables: &Variables) -> Result<Self> {
        let domain = variables.get("E2B_DOMAIN").unwrap_or_else(|| DEFAULT_DOMAIN.into());
        Ok(Self {
            has_public_ports: match settings.get("ports") {
                None | Some("private") => false,
                Some("public") => true,
                Some(other) => return Err(invalid(format!("`ports` cannot be `{other}`"), "use private or public")),
            },
            api_url: match variables.base_url("E2B_API_URL")? {
                Some(url) => url,
                None => parse_base_url("E2B_DOMAIN", &format!("https://api.{domain}"))?,
            },
            sandbox_url: variables.base_url("E2B_SANDBOX_URL")?,
            domain,
        })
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

/// What sandkit's own gateway (`sandkit serve`) reports about the backend behind it, which may do less than E2B.
pub(crate) struct Gateway {
    isolation: Isolation,
    /// The names of the backend's capabilities, joined by commas.
    capabilities: String,
}

impl Gateway {
    /// Asks the server's `/health`. `None` if the server is not sandkit's gateway.
    pub(crate) async fn detect(api: &Api) -> Result<Option<Self>> {
        if api.server.is_hosted_by_e2b() {
            return Ok(None);
        }
        let unavailable = |error: Error| {
            Error::new(ErrorKind::Unavailable, error.message()).with_fix("check E2B_API_URL and E2B_DOMAIN")
        };
        let retry = RetryPolicy::Idempotent;
        let request = api.http.request(Method::GET, "/health");
        let response = api.http.send(request, api.timeout, retry).await.map_err(unavailable)?;
        if response.status().is_server_error() || response.status() == StatusCode::TOO_MANY_REQUESTS {
            let error = api.http.read_error(response, api.timeout).await.into_error(retry);
            return Err(unavailable(error));
        }
        let header_text = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        match (header_text(header::ISOLATION), header_text(header::CAPABILITIES)) {
            (Some(isolation), Some(capabilities)) => Ok(Some(Self {
                isolation: isolation.parse()?,
                capabilities: capabilities.into(),
            })),
            _ => Ok(None),
        }
    }

    /// Whether the gateway's backend reads images itself, and so gives commands their variables.
    pub(crate) fn applies_image_env(&self) -> bool {
        self.has(Capability::Images) || self.has(Capability::Entrypoint)
    }

    /// Removes from `description` what the gateway's backend cannot do.
    pub(crate) fn restrict(&self, description: &mut Description) -> Result<()> {
        if !self.has(Capability::SeveralUsers) {
            let message = "this gateway's backend lacks `several_users`, so nothing can run as root";
            return Err(Error::new(ErrorKind::Unavailable, message).with_fix("serve Docker, or gVisor as root"));
        }
        description.isolation = self.isolation;
        for (capability, needed) in DEPENDING_ON_GATEWAY {
            if !self.has(needed) {
                let reason = format!("the gateway's backend lacks `{needed}`");
                let capabilities = std::mem::take(&mut description.capabilities);
                description.capabilities = capabilities.without(capability, &reason);
            }
        }
        if !description.capabilities.supports(Capability::Sizing) {
            for limit in [Capability::MemoryLimit, Capability::CpuLimit] {
                let capabilities = std::mem::take(&mut description.capabilities);
                description.capabilities = capabilities.without(limit, "the gateway's backend has no limits");
            }
        }
        Ok(())
    }

    fn has(&self, capability: Capability) -> bool {
        self.capabilities.split(',').any(|name| name == capability.name())
    }
}
