//! Ids for sandboxes and processes.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

const MAX_LOCAL_ID_BYTES: usize = 128;

/// A sandbox's id, `BACKEND-LOCAL`. It holds no colon and no credential, and is safe to store.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SandboxId(String);

impl SandboxId {
    /// The id of the sandbox that `backend` knows as `local` (letters, digits, `-` and `_`, not starting with `snap-`).
    pub fn new(backend: &str, local: &str) -> Result<Self> {
        if local.starts_with(crate::snapshot::LOCAL_ID_PREFIX) {
            return Err(Error::invalid(format!(
                "`{backend}-{local}` names a snapshot, and not a sandbox"
            )));
        }
        Self::from_parts(backend, local)
    }

    /// Validates the form that the ids of sandboxes and of snapshots share.
    pub(crate) fn from_parts(backend: &str, local: &str) -> Result<Self> {
        let id = format!("{backend}-{local}");
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_';
        if !is_backend_name(backend)
            || !(1..=MAX_LOCAL_ID_BYTES).contains(&local.len())
            || !local.chars().all(is_allowed)
        {
            return Err(malformed_id_error(&id));
        }
        Ok(Self(id))
    }

    /// A fresh id on `backend`.
    pub fn random(backend: &str) -> Result<Self> {
        Self::new(backend, &random_name()?)
    }

    /// The backend's name.
    pub fn backend(&self) -> &str {
        self.0.split_once('-').map_or("", |(backend, _)| backend)
    }

    /// The part that the backend chose.
    pub fn local(&self) -> &str {
        self.0.split_once('-').map_or("", |(_, local)| local)
    }

    /// The whole id.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub(crate) fn is_backend_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_lowercase())
        && name
            .chars()
            .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_')
}

/// Sixteen random hexadecimal digits.
pub(crate) fn random_name() -> Result<String> {
    random::<8>().map(hex::encode)
}

/// Bytes from the operating system's secure random generator.
pub fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(ErrorKind::Other, format!("the system gave no random bytes: {cause}")))?;
    Ok(bytes)
}

fn malformed_id_error(text: &str) -> Error {
    Error::invalid(format!("`{text}` is not a sandbox id"))
        .with_fix("an id looks like bubblewrap-0123456789abcdef; `sandkit ls` lists them")
}

impl FromStr for SandboxId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (backend, local) = text.split_once('-').ok_or_else(|| malformed_id_error(text))?;
        Self::new(backend, local)
    }
}

impl TryFrom<String> for SandboxId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<SandboxId> for String {
    fn from(id: SandboxId) -> Self {
        id.0
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Names a command within its sandbox, for any client. It is not a Linux pid and is never reused.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ProcessId(String);

impl ProcessId {
    /// The process that the backend knows as `id`.
    pub fn new(id: impl Into<String>) -> Self {
        Self(id.into())
    }

    /// The id that the entry point has in every sandbox.
    pub fn entrypoint() -> Self {
        Self::new("entrypoint")
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ProcessId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_names_its_backend() {
        let id: SandboxId = "e2b-a-b".parse().unwrap();
        assert_eq!((id.backend(), id.local()), ("e2b", "a-b"));
    }

    #[test]
    fn an_id_cannot_be_a_path_or_a_snapshots_or_hold_a_colon() {
        for text in [
            "",
            "abc",
            "docker-",
            "-abc",
            "docker-../x",
            "docker-a:b",
            "docker-snap-1",
        ] {
            assert_eq!(text.parse::<SandboxId>().unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }
}
