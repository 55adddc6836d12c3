//! Checks the operator's settings before the gateway starts.

use axum::http::HeaderValue;
use sandkit_core::{Capability, Error, ErrorKind, Result};
use sandkit_egress::Policy;

use super::Gateway;

const MAX_POOL_SIZE: usize = 4096;

impl Gateway {
    /// Refuses settings that would make every request fail.
    pub(crate) fn validate(&self) -> Result<()> {
        self.validate_values()?;
        Policy::new(&self.default_network())?;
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
            (self.pool_size > MAX_POOL_SIZE, "a pool's size is at most 4096"),
            (
                self.has_internet && !self.allowed_hosts.is_empty(),
                "sandboxes get the internet or an allow-list, and not both",
            ),
            (
                !self.cors_origins.iter().all(|origin| is_origin(origin)),
                "an origin is `*` or SCHEME://HOST[:PORT], in lower case and with no path",
            ),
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
        let needed_for_options = [
            (!self.allowed_hosts.is_empty()).then_some(Capability::AllowList),
            self.serves_memory_as_files.then_some(Capability::FilesSnapshot),
            self.limits.memory.map(|_| Capability::MemoryLimit),
            self.limits.cpus.map(|_| Capability::CpuLimit),
            self.limits.pids.map(|_| Capability::ProcessLimit),
            self.limits.disk.map(|_| Capability::DiskLimit),
        ];
        let Some(missing) = always_needed
            .into_iter()
            .chain(needed_for_options.into_iter().flatten())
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

/// Whether `text` could equal the header `Origin` of a browser's request.
fn is_origin(text: &str) -> bool {
    let has_only_a_host = text
        .split_once("://")
        .is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*', ' ', ',']));
    text == "*" || (has_only_a_host && text == text.to_lowercase() && HeaderValue::from_str(text).is_ok())
}
