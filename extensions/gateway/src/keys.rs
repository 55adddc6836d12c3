//! Ids, tokens and API keys: making them, and comparing them in constant time.

use axum::http::HeaderMap;
use sandkit_core::Result;
use sandkit_e2b_protocol::header;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// A sandbox's id is all that guards its public ports, so the id must be too long to guess.
pub(crate) const ID_BYTES: usize = 12;
pub(crate) const TOKEN_BYTES: usize = 32;

/// Whether `text` has the form of a sandbox's id.
pub(crate) fn is_id(text: &str) -> bool {
    text.len() == ID_BYTES * 2 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// `N` random bytes in hex, which suits an id as well as a token.
pub(crate) fn random<const N: usize>() -> Result<String> {
    sandkit_core::internal::random::<N>().map(hex::encode)
}

/// A random UUID, since E2B's SDK parses a build's id as one.
pub(crate) fn random_uuid() -> Result<String> {
    let digits = random::<16>()?;
    let groups = [
        &digits[..8],
        &digits[8..12],
        &digits[12..16],
        &digits[16..20],
        &digits[20..],
    ];
    Ok(groups.join("-"))
}

/// A token for `purpose` that only the holder of `secret` can make, and that does not reveal the secret.
pub(crate) fn derive(secret: &str, purpose: &str) -> String {
    hex::encode(Sha256::digest(format!("{purpose}:{secret}")))
}

/// Compares digests, so that timing does not reveal even the secret's length.
pub(crate) fn constant_time_eq(offered: &[u8], secret: &str) -> bool {
    Sha256::digest(offered)[..].ct_eq(&Sha256::digest(secret)[..]).into()
}

/// Whether `headers` carry `token` as the traffic token.
pub(crate) fn has_traffic_token(headers: &HeaderMap, token: &str) -> bool {
    let offered = headers.get(header::TRAFFIC_TOKEN);
    offered.is_some_and(|offered| constant_time_eq(offered.as_bytes(), token))
}

/// The holder of an API key, known by the key's SHA-256 so that no stored descriptor contains a key.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Tenant(String);

impl Tenant {
    /// A name for the tenant's folders and build cache.
    pub(crate) fn short_name(&self) -> &str {
        self.0.get(..32).unwrap_or(&self.0)
    }

    /// The tenant whose key is `offered`, if that is one of `keys`. Every key is compared, to take constant time.
    pub(crate) fn authenticate(keys: &[String], offered: &[u8]) -> Option<Self> {
        let is_known = keys
            .iter()
            .fold(false, |found, key| found | constant_time_eq(offered, key));
        is_known.then(|| Self(hex::encode(Sha256::digest(offered))))
    }
}
