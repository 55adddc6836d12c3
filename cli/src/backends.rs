//! Opens the backend that the user chose, or the backend that an id names.

use sandkit::{Backend, ErrorKind, Filter, Records, Result, Sandbox, SandboxId, SandboxInfo};

use crate::{features, log, progress};

/// The value of `--backend` or `SANDKIT_BACKEND`.
#[derive(Clone)]
pub(crate) struct BackendChoice {
    /// `NAME` or `NAME?KEY=VALUE&…`, or `None` for `auto`.
    named: Option<String>,
}

impl BackendChoice {
    pub(crate) fn new(named: Option<String>) -> Self {
        Self {
            named: named.filter(|named| !matches!(named.trim(), "" | "auto")),
        }
    }

    /// The backend that the user named, with its settings. `None` means `auto`.
    pub(crate) fn named(&self) -> Option<&str> {
        self.named.as_deref()
    }

    /// Opens the chosen backend, which shows its progress on stderr.
    pub(crate) async fn open(&self) -> Result<Backend> {
        let backend = open(self.named().unwrap_or("auto")).await?;
        Ok(backend.on_progress(progress::listener()))
    }

    /// Opens a single backend: for `auto`, the first that is usable.
    #[cfg(any(feature = "bench", feature = "conformance", feature = "serve"))]
    pub(crate) async fn open_one(&self) -> Result<Backend> {
        let backend = self.open().await?;
        Ok(Backend::new(backend.driver()))
    }

    /// Opens the backend that an id names. The user's settings apply only if the user chose that same backend.
    pub(crate) async fn open_for_id(&self, id_backend: &str) -> Result<Backend> {
        let Some(named) = self.named() else {
            return open(id_backend).await;
        };
        if !is_registered(name_of(named)) {
            // Opening an unknown backend gives the library's error, which lists the known ones.
            self.open().await?;
        }
        open(if name_of(named) == id_backend {
            named
        } else {
            id_backend
        })
        .await
    }

    /// This choice if it covers the backend `name`, and otherwise that backend with its default settings.
    pub(crate) fn for_backend(&self, name: &str) -> Self {
        if self.is_in_reach(name) {
            self.clone()
        } else {
            Self::new(Some(name.to_owned()))
        }
    }

    /// Whether the user chose a local backend by its name.
    pub(crate) fn is_one_local_backend(&self) -> bool {
        self.named().is_some_and(|named| is_local(name_of(named.trim())))
    }

    /// Whether [`list_in_reach`](Self::list_in_reach) covers the backend `name`.
    pub(crate) fn is_in_reach(&self, name: &str) -> bool {
        match self.named() {
            Some(named) if !self.is_one_local_backend() => name_of(named.trim()) == name,
            _ => is_local(name),
        }
    }

    /// Lists the chosen backend's sandboxes. Names and groups span the local backends, so for one of those this lists
    /// the others' sandboxes too.
    pub(crate) async fn list_in_reach(&self, filter: Filter) -> Result<Vec<SandboxInfo>> {
        self.gather_in_reach(async |backend| backend.list(filter.clone()).await)
            .await
    }

    /// Like [`list_in_reach`](Self::list_in_reach), with another way to list one backend.
    pub(crate) async fn gather_in_reach(
        &self,
        list: impl AsyncFn(&Backend) -> Result<Vec<SandboxInfo>>,
    ) -> Result<Vec<SandboxInfo>> {
        let backend = self.open().await?;
        let mut sandboxes = list(&backend).await?;
        if self.is_one_local_backend()
            && let Some(auto) = open_auto_if_available().await?
        {
            let others = list(&auto).await?;
            sandboxes.extend(others.into_iter().filter(|info| info.id.backend() != backend.name()));
        }
        Ok(sandboxes)
    }

    /// Connects to a running sandbox, and records what is done in it.
    pub(crate) async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
        let backend = self.open_for_id(id.backend()).await?;
        recorded(backend)?.connect(id).await
    }
}

/// Opens `NAME` or `NAME?KEY=VALUE&…`.
pub(crate) async fn open(name_and_settings: &str) -> Result<Backend> {
    // The registry checks the settings first, and a missing backend's placeholder knows none.
    features::require_backend(name_of(name_and_settings.trim()))?;
    sandkit::open(name_and_settings).await
}

/// Opens `auto`, unless no local backend works. One may work only with its settings, which `auto` lacks.
pub(crate) async fn open_auto_if_available() -> Result<Option<Backend>> {
    match open("auto").await {
        Err(error) if error.kind() == ErrorKind::Unavailable => Ok(None),
        opened => opened.map(Some),
    }
}

pub(crate) fn is_local(name: &str) -> bool {
    features::LOCAL_BACKENDS.contains(&name)
}

/// The `NAME` in `NAME?KEY=VALUE&…`.
pub(crate) fn name_of(name_and_settings: &str) -> &str {
    name_and_settings
        .split_once('?')
        .map_or(name_and_settings, |(name, _settings)| name)
}

pub(crate) fn is_registered(name: &str) -> bool {
    sandkit::registry().names().any(|known| known == name)
}

/// Makes `backend` keep a record (the audit log) of each sandbox, unless `SANDKIT_RECORD` is `off`.
pub(crate) fn recorded(backend: Backend) -> Result<Backend> {
    recorded_with(backend, |records| records)
}

/// Like [`recorded`], with other settings for the records.
pub(crate) fn recorded_with(backend: Backend, configure: impl FnOnce(Records) -> Records) -> Result<Backend> {
    Ok(match log::records_from_env()? {
        Some(records) => backend.with_records(&configure(records)),
        None => backend,
    })
}
