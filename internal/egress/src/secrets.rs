//! Replaces secrets' placeholders with their values, and decides which servers' certificates to trust with them.

use std::sync::{Arc, Mutex, OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use sandkit_core::{Destination, Error, ErrorKind, Result, Secret};
use sandkit_support::lock;

use crate::http::request::Header;
use crate::target::Target;

/// So that a request full of placeholders cannot grow to fill the host's memory.
const MAX_REPLACEMENTS_PER_HEADER: usize = 4;
/// Servers commonly echo or log headers whose names hold one of these, so by default such headers get no secret.
const ECHOED_HEADERS: [&str; 10] = [
    "origin",
    "referer",
    "user-agent",
    "access-control",
    "request-id",
    "correlation",
    "trace",
    "forwarded",
    "accept",
    "content-",
];

#[derive(Default)]
pub(crate) struct Secrets {
    list: Mutex<Vec<Secret>>,
}

impl Secrets {
    /// Adds `secret`, in place of any earlier copy. Fails if its CA certificates do not parse.
    pub(crate) fn add(&self, secret: Secret) -> Result<()> {
        if let Some(pem) = secret.authorities() {
            parse_ca_certificates(pem, &secret)?;
        }
        let mut list = lock(&self.list);
        list.retain(|other| !other.is_same_as(&secret));
        list.push(secret);
        Ok(())
    }

    pub(crate) fn all(&self) -> Vec<Secret> {
        lock(&self.list).clone()
    }

    /// The secrets that may be sent to `target`.
    pub(crate) fn for_target(&self, target: &Target) -> Vec<Secret> {
        lock(&self.list)
            .iter()
            .filter(|secret| is_for_target(secret, target))
            .cloned()
            .collect()
    }
}

/// A secret whose host has no port is for every port.
fn is_for_target(secret: &Secret, target: &Target) -> bool {
    let Ok(destination) = secret.host().parse::<Destination>() else {
        return false;
    };
    Target::new(&destination.host, destination.port.unwrap_or(target.port)).as_ref() == Some(target)
}

fn parse_ca_certificates(pem: &str, secret: &Secret) -> Result<RootCertStore> {
    let invalid = || {
        Error::new(
            ErrorKind::InvalidInput,
            format!("what {secret} is to trust is not a list of PEM certificates"),
        )
    };
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()) {
        let certificate = certificate.map_err(|_| invalid())?;
        roots.add(certificate).map_err(|_| invalid())?;
    }
    if roots.is_empty() {
        return Err(invalid());
    }
    Ok(roots)
}

/// The TLS configuration for the one host that gets `secrets`. Blocks.
///
/// The configuration trusts the secrets' own CA certificates if they have any, and otherwise the system's.
pub(crate) fn tls_client_config(secrets: &[Secret]) -> Result<Arc<ClientConfig>> {
    static SYSTEM_CONFIG: OnceLock<Arc<ClientConfig>> = OnceLock::new();
    let setup_error = |cause: rustls::Error| {
        Error::new(
            ErrorKind::Other,
            format!("the host has no authorities to trust: {cause}"),
        )
    };
    let builder = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .map_err(setup_error)?;
    if let Some(roots) = custom_ca_certificates(secrets)? {
        return Ok(builder.with_root_certificates(roots).with_no_client_auth().into());
    }
    if let Some(config) = SYSTEM_CONFIG.get() {
        return Ok(Arc::clone(config));
    }
    let config = builder
        .with_platform_verifier()
        .map_err(setup_error)?
        .with_no_client_auth();
    Ok(Arc::clone(SYSTEM_CONFIG.get_or_init(|| config.into())))
}

/// The CA certificates on which all the secrets that have a value must agree.
fn custom_ca_certificates(secrets: &[Secret]) -> Result<Option<RootCertStore>> {
    let mut with_values = secrets.iter().filter(|secret| secret.reveal().is_some());
    let Some(first) = with_values.next() else {
        return Ok(None);
    };
    if with_values.any(|other| other.authorities() != first.authorities()) {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            "its secrets trust different authorities",
        ));
    }
    first
        .authorities()
        .map(|pem| parse_ca_certificates(pem, first))
        .transpose()
}

/// Replaces the placeholders in `headers`. Fails, with the reason, if this proxy lacks a placeholder's value.
pub(crate) fn insert_values(headers: &mut [Header], secrets: &[Secret]) -> Result<(), String> {
    for Header { name, value } in headers {
        let Ok(text) = str::from_utf8(value) else {
            continue;
        };
        let name = name.to_ascii_lowercase();
        let secrets: Vec<_> = secrets
            .iter()
            .filter(|secret| may_go_in_header(secret, &name))
            .collect();
        // git and pip send a token as the password of Basic authentication, where Base64 hides the placeholder.
        let basic_credentials = if name == "authorization" {
            decode_basic_auth(text)
        } else {
            None
        };
        let new_text = match basic_credentials {
            Some(credentials) => replace_placeholders(&credentials, &secrets)?
                .map(|credentials| format!("Basic {}", BASE64_STANDARD.encode(credentials))),
            None => replace_placeholders(text, &secrets)?,
        };
        if let Some(new_text) = new_text {
            // A secret's value has no control character, so it cannot end the header.
            *value = new_text.into_bytes();
        }
    }
    Ok(())
}

fn may_go_in_header(secret: &Secret, header_name: &str) -> bool {
    match secret.headers() {
        [] => !ECHOED_HEADERS.iter().any(|part| header_name.contains(part)),
        allowed_names => allowed_names.iter().any(|allowed| allowed == header_name),
    }
}

/// Returns the `USER:PASSWORD` of a `Basic` authorization.
fn decode_basic_auth(authorization: &str) -> Option<String> {
    let (scheme, base64) = authorization.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    String::from_utf8(BASE64_STANDARD.decode(base64.trim()).ok()?).ok()
}

/// Returns `None` if `text` has no placeholder.
fn replace_placeholders(text: &str, secrets: &[&Secret]) -> Result<Option<String>, String> {
    let mut replaced: Option<String> = None;
    for secret in secrets {
        let placeholder = secret.placeholder();
        if !text.contains(&placeholder) {
            continue;
        }
        let value = secret.reveal().ok_or_else(|| {
            format!(
                "this client of the sandbox lacks the value of {secret}: supply it again, as with --secret {secret}"
            )
        })?;
        let current = replaced.as_deref().unwrap_or(text);
        replaced = Some(current.replacen(&placeholder, value, MAX_REPLACEMENTS_PER_HEADER));
    }
    Ok(replaced)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_some_headers_are_filled() {
        let secret = Secret::new("KEY", "a.test", "value");
        let filled_with = |secret: Secret| {
            let mut headers = ["Authorization", "x-api-key", "Origin", "x-request-id"]
                .map(|name| Header::new(name, secret.placeholder()));
            insert_values(&mut headers, &[secret]).unwrap();
            headers.map(|header| header.value == b"value")
        };
        assert_eq!(filled_with(secret.clone()), [true, true, false, false]);
        assert_eq!(filled_with(secret.only_in("X-Api-Key")), [false, true, false, false]);
    }
}
