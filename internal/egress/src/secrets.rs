//! Puts secrets' values in place of their placeholders, and says whom to trust with them.

use std::sync::{Arc, Mutex, OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HeaderValue};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use rustls_platform_verifier::BuilderVerifierExt;
use sandkit_core::{Destination, Error, ErrorKind, Result, Secret};

use crate::{Target, lock};

/// Parts of the names of headers that servers commonly send back, or show in a log of their own.
const ECHOED: [&str; 10] = [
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
pub(crate) struct Secrets(Mutex<Vec<Secret>>);

impl Secrets {
    /// Adds `secret`, in place of the same one.
    pub(crate) fn keep(&self, secret: Secret) -> Result<()> {
        secret.authorities().map(|pem| roots(pem, &secret)).transpose()?;
        let mut secrets = lock(&self.0);
        secrets.retain(|other| !other.is_same_as(&secret));
        secrets.push(secret);
        Ok(())
    }

    pub(crate) fn all(&self) -> Vec<Secret> {
        lock(&self.0).clone()
    }

    pub(crate) fn meant_for(&self, target: &Target) -> Vec<Secret> {
        let is_for = |secret: &Secret| {
            let rule = secret.host().parse::<Destination>().ok()?;
            Some(Target::new(&rule.host, rule.port.unwrap_or(target.port))? == *target)
        };
        lock(&self.0)
            .iter()
            .filter(|secret| is_for(secret) == Some(true))
            .cloned()
            .collect()
    }
}

fn roots(pem: &str, secret: &Secret) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let mut certificates = CertificateDer::pem_slice_iter(pem.as_bytes());
    if certificates.all(|found| found.is_ok_and(|found| roots.add(found).is_ok())) && !roots.is_empty() {
        return Ok(roots);
    }
    Err(Error::new(
        ErrorKind::InvalidInput,
        format!("what {secret} is to trust is not a list of PEM certificates"),
    ))
}

/// Whom to trust with `secrets`, which are all for one host. Blocks.
pub(crate) fn trust(secrets: &[Secret]) -> Result<Arc<ClientConfig>> {
    static THIS_MACHINES: OnceLock<Arc<ClientConfig>> = OnceLock::new();
    let failed = |cause: rustls::Error| {
        Error::new(
            ErrorKind::Other,
            format!("the host has no authorities to trust: {cause}"),
        )
    };
    let config = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .map_err(failed)?;
    let mut valued = secrets.iter().filter(|secret| secret.reveal().is_some());
    let first = valued.next();
    if valued.any(|other| other.authorities() != first.and_then(Secret::authorities)) {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            "its secrets trust different authorities",
        ));
    }
    match (
        first.and_then(|secret| Some((secret.authorities()?, secret))),
        THIS_MACHINES.get(),
    ) {
        (Some((pem, secret)), _) => Ok(config
            .with_root_certificates(roots(pem, secret)?)
            .with_no_client_auth()
            .into()),
        (None, Some(known)) => Ok(Arc::clone(known)),
        (None, None) => {
            let config = config.with_platform_verifier().map_err(failed)?.with_no_client_auth();
            Ok(Arc::clone(THIS_MACHINES.get_or_init(|| config.into())))
        }
    }
}

/// Fails, with the reason, if a placeholder's value is not at hand.
pub(crate) fn fill(headers: &mut HeaderMap, secrets: &[Secret]) -> Result<(), String> {
    for (name, value) in headers {
        let may_hold = |secret: &&Secret| match secret.headers() {
            [] => !ECHOED.iter().any(|part| name.as_str().contains(part)),
            chosen => chosen.iter().any(|chosen| chosen == name.as_str()),
        };
        let secrets: Vec<_> = secrets.iter().filter(may_hold).collect();
        let Ok(text) = str::from_utf8(value.as_bytes()) else {
            continue;
        };
        // git and pip send a token as a password.
        let login = text
            .split_once(' ')
            .filter(|(scheme, _)| name == AUTHORIZATION && scheme.eq_ignore_ascii_case("basic"));
        let filled = match login
            .and_then(|(_, login)| String::from_utf8(BASE64_STANDARD.decode(login.trim()).ok()?).ok())
        {
            Some(login) => filled(&login, &secrets)?.map(|login| format!("Basic {}", BASE64_STANDARD.encode(login))),
            None => filled(text, &secrets)?,
        };
        if let Some(filled) = filled {
            *value = HeaderValue::try_from(filled).map_err(|_| "a secret does not fit in a header")?;
            value.set_sensitive(true);
        }
    }
    Ok(())
}

/// `None` if `text` has no placeholder.
fn filled(text: &str, secrets: &[&Secret]) -> Result<Option<String>, String> {
    /// So that a request of placeholders cannot grow to fill the host's memory.
    const MOST_IN_ONE_HEADER: usize = 4;
    let mut filled: Option<String> = None;
    for secret in secrets.iter().filter(|secret| text.contains(&secret.placeholder())) {
        let value = secret.reveal().ok_or_else(|| {
            format!(
                "this client of the sandbox lacks the value of {secret}: supply it again, as with --secret {secret}"
            )
        })?;
        filled = Some(
            filled
                .as_deref()
                .unwrap_or(text)
                .replacen(&secret.placeholder(), value, MOST_IN_ONE_HEADER),
        );
    }
    Ok(filled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_some_headers_are_filled() {
        let secret = Secret::new("KEY", "a.test", "value");
        let filled_with = |secret: Secret| {
            let names = ["authorization", "x-api-key", "origin", "x-request-id"];
            let mut headers: HeaderMap = names
                .iter()
                .map(|name| (name.parse().unwrap(), secret.placeholder().parse().unwrap()))
                .collect();
            fill(&mut headers, &[secret]).unwrap();
            names.map(|name| headers[name] == "value")
        };
        assert_eq!(filled_with(secret.clone()), [true, true, false, false]);
        assert_eq!(filled_with(secret.only_in("X-Api-Key")), [false, true, false, false]);
    }
}
