//! Content addresses.

use std::{fmt, io};

use serde::Deserialize;
use sha2::{Digest as _, Sha256};

use crate::failure::invalid;

/// A SHA-256 in hex, which is safe to use as a file name.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl Digest {
    pub(crate) fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::from(Sha256::new_with_prefix(bytes))
    }

    pub(crate) fn hex(&self) -> &str {
        &self.0
    }

    pub(crate) fn verify(&self, actual: &Self) -> io::Result<()> {
        if self == actual {
            Ok(())
        } else {
            Err(invalid(format!(
                "{self} is corrupt: its content has the digest {actual}"
            )))
        }
    }
}

impl From<Sha256> for Digest {
    fn from(hasher: Sha256) -> Self {
        Self(hex::encode(hasher.finalize()))
    }
}

impl TryFrom<String> for Digest {
    type Error = io::Error;

    fn try_from(text: String) -> io::Result<Self> {
        let hex = text
            .strip_prefix("sha256:")
            .filter(|hex| hex.len() == 64 && hex.bytes().all(|digit| digit.is_ascii_hexdigit()));
        hex.map(|hex| Self(hex.to_lowercase()))
            .ok_or_else(|| invalid(format!("`{text}` is not a SHA-256 digest")))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}
