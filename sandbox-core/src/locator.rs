//! A sandbox's id, with the settings of the backend that reaches it.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Registry, Result, Sandbox, SandboxId};

/// All that another process needs to reach a sandbox, as one string: `ID` or `ID?KEY=VALUE&…`.
///
/// An id names its backend, but not the backend's settings, such as Docker's `host`. A locator has both. `Debug` hides
/// the settings, and `Display` and serde write them.
///
/// ```
/// # use sandkit_core::*;
/// let id: SandboxId = "docker-0123456789abcdef".parse()?;
/// let locator = Locator::new("docker?host=tcp://builder:2376", id)?;
/// assert_eq!(locator.to_string(), "docker-0123456789abcdef?host=tcp://builder:2376");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Locator {
    id: SandboxId,
    /// Empty, or `?` and the settings.
    query: String,
}

impl Locator {
    /// Locates the sandbox `id`, which was spawned on `backend`. `backend` is written as for [`Registry::open`].
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `id` belongs to another backend.
    pub fn new(backend: &str, id: SandboxId) -> Result<Self> {
        let (name, query) = split_before_query(backend);
        if name != id.backend() && (name, query) != ("auto", "") {
            return Err(Error::invalid(format!("{id} does not belong to the backend `{name}`")));
        }
        Ok(Self {
            id,
            query: query.into(),
        })
    }

    /// The sandbox's id.
    pub fn id(&self) -> &SandboxId {
        &self.id
    }

    /// The sandbox's backend and its settings, as [`Registry::open`] takes them.
    pub fn backend(&self) -> String {
        format!("{}{}", self.id.backend(), self.query)
    }
}

fn split_before_query(text: &str) -> (&str, &str) {
    let text = text.trim();
    text.split_at(text.find('?').unwrap_or(text.len()))
}

impl Registry {
    /// Opens the backend that `locator` names, with its settings, and connects to the sandbox.
    ///
    /// # Errors
    ///
    /// [`Gone`](crate::ErrorKind::Gone) if the sandbox has ended, or any error of [`open`](Self::open).
    pub async fn connect_at(&self, locator: &Locator) -> Result<Sandbox> {
        self.open(&locator.backend()).await?.connect(locator.id()).await
    }
}

impl fmt::Display for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.id, self.query)
    }
}

impl fmt::Debug for Locator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locator").field("id", &self.id).finish_non_exhaustive()
    }
}

impl FromStr for Locator {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (id, query) = split_before_query(text);
        Ok(Self {
            id: id.parse()?,
            query: query.into(),
        })
    }
}

impl TryFrom<String> for Locator {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Locator> for String {
    fn from(locator: Locator) -> Self {
        locator.to_string()
    }
}
