//! SHA-256 digests, by which images name and verify their content.

use std::{fmt, io};

use serde::Deserialize;
use sha2::{Digest as _, Sha256};

use crate::error::invalid;

const SHA256_HEX_LENGTH: usize = 64;

/// A SHA-256 digest. Its [`hex`](Self::hex) form is safe to use as a file name.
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

    /// Fails unless the content's `actual` digest is this one.
    pub(crate) fn verify(&self, actual: &Self) -> io::Result<()> {
        if self != actual {
            return Err(invalid(format!(
                "{self} is corrupt: its content has the digest {actual}"
            )));
        }
        Ok(())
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
        let is_sha256 =
            |hex: &str| hex.len() == SHA256_HEX_LENGTH && hex.bytes().all(|digit| digit.is_ascii_hexdigit());
        match text.strip_prefix("sha256:") {
            Some(hex) if is_sha256(hex) => Ok(Self(hex.to_lowercase())),
            _ => Err(invalid(format!("`{text}` is not a SHA-256 digest"))),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

/// A writer that hashes everything that it passes on.
pub(crate) struct HashingWriter<W> {
    output: W,
    hasher: Sha256,
}

impl<W> HashingWriter<W> {
    pub(crate) fn new(output: W) -> Self {
        let hasher = Sha256::new();
        Self { output, hasher }
    }

    pub(crate) fn digest(self) -> Digest {
        self.hasher.into()
    }
}

impl<W: io::Write> io::Write for HashingWriter<W> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let length = self.output.write(data)?;
        self.hasher.update(&data[..length]);
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
