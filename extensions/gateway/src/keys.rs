//! Secrets: making them, and comparing them in constant time.

use sandkit_core::Result;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

/// `N` random bytes in hex, which suits an id as well as a token.
pub(crate) fn random<const N: usize>() -> Result<String> {
    sandkit_core::internal::random::<N>().map(hex::encode)
}

/// Compares digests, so that not even the length shows.
pub(crate) fn same(offered: &[u8], secret: &str) -> bool {
    Sha256::digest(offered)[..].ct_eq(&Sha256::digest(secret)[..]).into()
}

/// Stands for an API key in records, which so never hold one.
#[derive(Debug, Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Owner(String);

impl Owner {
    /// The owner that `offered` is, if it is one of `keys`. Every key is tried.
    pub(crate) fn among(keys: &[String], offered: &[u8]) -> Option<Self> {
        let is_known = keys.iter().fold(false, |found, key| found | same(offered, key));
        is_known.then(|| Self(hex::encode(Sha256::digest(offered))))
    }
}
