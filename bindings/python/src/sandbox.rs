//! A handle on a sandbox.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sandkit::{Export, Fork, GuestPath, Migration, ProcessId, Result, Shell, Snapshot, Stop, parse_duration};

use crate::arguments::{CommandArgument, Word};
use crate::backend::{Backend, names_of};
use crate::call::Call;
use crate::cleanup::Cleanup;
use crate::files::Files;
use crate::interpreter::Interpreter;
use crate::ports::{self, Forward, Preview};
use crate::process::{Process, Session, streamed};
use crate::runtime::Local;
use crate::settings::{SecretSettings, network_of, parse, parse_fork_spec, parse_migration_spec};
use crate::values::{Converted, Raised, ToPython};

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Sandbox {
    handle: Local<sandkit::Sandbox>,
    /// Only a sandbox that this handle has spawned has a teardown.
    teardown: Option<Cleanup>,
    is_detached: bool,
    #[pyo3(get)]
    id: String,
    #[pyo3(get)]
    capabilities: Vec<&'static str>,
    workdir: GuestPath,
    caveats: Vec<sandkit::Caveat>,
}

impl Sandbox {
    pub(crate) fn connected(sandbox: sandkit::Sandbox) -> Result<Self> {
        Ok(Self {
            teardown: None,
            is_detached: false,
            id: sandbox.id().to_string(),
            capabilities: names_of(sandbox.capabilities()),
            workdir: sandbox.workdir().clone(),
            caveats: sandbox.caveats().to_vec(),
            handle: Local::new(sandbox)?,
        })
    }

    /// The teardown is explicit, because a forked child keeps open the socket whose closing would end the sandbox.
    pub(crate) fn spawned(sandbox: sandkit::Sandbox, is_detached: bool) -> Result<Self> {
        let owned = sandbox.clone();
        let teardown = Cleanup::new("tear down the sandbox", async move { owned.teardown().await })?;
        Ok(Self {
            teardown: Some(teardown),
            is_detached,
            ..Self::connected(sandbox)?
        })
    }
}

impl ToPython for Sandbox {
    fn to_python(self, py: Python<'_>) -> Converted<'_> {
        // Until now, a cancellation would have left a detached sandbox whose id nobody knows.
        if let (Some(teardown), true) = (&self.teardown, self.is_detached) {
            teardown.disarm();
        }
        self.into_bound_py_any(py)
    }
}

#[pymethods]
impl Sandbox {
    #[getter]
    fn workdir<'py>(&self, py: Python<'py>) -> Converted<'py> {
        self.workdir.clone().to_python(py)
    }

    #[getter]
    fn caveats<'py>(&self, py: Python<'py>) -> Converted<'py> {
        self.caveats.clone().to_python(py)
    }

    /// Whether the sandbox ends with this handle.
    fn is_owner(&self) -> bool {
        self.teardown.as_ref().is_some_and(Cleanup::is_armed)
    }

    fn teardown(&self) -> Result<Call, Raised> {
        let sandbox = self.handle.get()?.clone();
        self.teardown.iter().for_each(Cleanup::disarm);
        Ok(Call::start_cleanup(async move { sandbox.teardown().await })?)
    }

    fn interpreter(&self) -> Result<Interpreter, Raised> {
        Ok(Interpreter::new(self.handle.get()?)?)
    }

    fn info(&self) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move { sandbox.info().await })
    }

    fn usage(&self) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move { sandbox.usage().await })
    }

    fn extend_lifetime(&self, remaining: &str) -> Result<Call, Raised> {
        let remaining = parse_duration(remaining)?;
        self.handle
            .call(|sandbox| async move { sandbox.extend_lifetime(remaining).await })
    }

    fn pause(&self) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move { sandbox.pause().await })
    }

    fn resume(&self) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move { sandbox.resume().await })
    }

    fn stop(&self, keep_memory: bool) -> Result<Call, Raised> {
        let options = if keep_memory {
            Stop::new().keep_memory()
        } else {
            Stop::new()
        };
        self.handle
            .call(|sandbox| async move { sandbox.stop_with(options).await })
    }

    fn exec(&self, command: CommandArgument) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move { sandbox.exec(command.0).await })
    }

    fn stream(&self, command: CommandArgument) -> Result<Call, Raised> {
        self.handle
            .call(|sandbox| async move { streamed(sandbox.stream(command.0).await?) })
    }

    fn start(&self, command: CommandArgument) -> Result<Call, Raised> {
        self.handle
            .call(|sandbox| async move { Process::new(sandbox.start(command.0).await?) })
    }

    fn processes(&self) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move { sandbox.processes().await })
    }

    /// Without an id, the entry point.
    fn process(&self, id: Option<String>) -> Result<Process, Raised> {
        let id = id.map_or_else(ProcessId::entrypoint, ProcessId::new);
        Ok(Process::new(self.handle.get()?.process(id))?)
    }

    fn session(&self, name: Option<String>, shell: Option<Vec<String>>) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move {
            Session::new(match (name, shell.map(Shell::new)) {
                (Some(name), Some(shell)) => sandbox.named_session_with(&name, shell).await?,
                (Some(name), None) => sandbox.named_session(&name).await?,
                (None, Some(shell)) => sandbox.session_with(shell).await?,
                (None, None) => sandbox.session().await?,
            })
        })
    }

    fn sessions(&self) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move { sandbox.sessions().await })
    }

    fn files(&self, user: Option<String>) -> Result<Files, Raised> {
        let files = self.handle.get()?.files();
        Ok(Files::new(user.into_iter().fold(files, sandkit::Files::as_user))?)
    }

    fn expose(&self, port: u16, address: Option<String>) -> Result<Call, Raised> {
        let address = address.as_deref().map(ports::parse_address).transpose()?;
        self.handle.call(|sandbox| async move {
            Preview::new(match address {
                Some(address) => sandbox.expose_at(port, address).await?,
                None => sandbox.expose(port).await?,
            })
        })
    }

    fn dial(&self, port: u16) -> Result<Call, Raised> {
        self.handle
            .call(|sandbox| async move { ports::as_socket(sandbox.dial(port).await?) })
    }

    fn forward(&self, port: u16, target: String) -> Result<Call, Raised> {
        self.handle
            .call(|sandbox| async move { Forward::new(sandbox.forward(port, &target).await?) })
    }

    fn set_network(&self, network: Option<&str>, allow: Vec<String>) -> Result<Call, Raised> {
        let network = network_of(network, allow)?;
        self.handle
            .call(|sandbox| async move { sandbox.set_network(network).await })
    }

    fn supply_secret(&self, secret: &str) -> Result<Call, Raised> {
        let secret = parse::<SecretSettings>(secret)?.into_secret()?;
        self.handle
            .call(|sandbox| async move { sandbox.supply_secret(secret).await })
    }

    fn snapshot(&self, kind: &str, labels: BTreeMap<String, String>, lifetime: Option<&str>) -> Result<Call, Raised> {
        let mut options = Snapshot::new(kind.parse()?);
        for (key, value) in labels {
            options = options.label(key, value);
        }
        if let Some(lifetime) = lifetime {
            options = options.lifetime(parse_duration(lifetime)?);
        }
        self.handle
            .call(|sandbox| async move { sandbox.snapshot_with(options).await })
    }

    fn restore(&self, snapshot: &str, files_only: bool) -> Result<Call, Raised> {
        let id = snapshot.parse()?;
        self.handle.call(|sandbox| async move {
            if files_only {
                sandbox.restore_files(&id).await
            } else {
                sandbox.restore(&id).await
            }
        })
    }

    /// Gives the clones, and the paths that they lack.
    fn fork(&self, count: usize, kind: Option<&str>, spec: &str) -> Result<Call, Raised> {
        let spec = parse_fork_spec(spec)?;
        let is_detached = spec.is_detached();
        let mut options = Fork::new().spec(spec);
        if let Some(kind) = kind {
            options = options.kind(kind.parse()?);
        }
        self.handle.call(|sandbox| async move {
            let forked = sandbox.fork_with(count, options).await?;
            let clones = forked
                .sandboxes
                .into_iter()
                .map(|clone| Self::spawned(clone, is_detached));
            Ok((clones.collect::<Result<Vec<_>>>()?, forked.left_out))
        })
    }

    /// Gives the new sandbox, and the paths that it lacks.
    fn migrate(&self, backend: &Backend, folders: Vec<Word>, spec: &str) -> Result<Call, Raised> {
        let (backend, spec) = (backend.handle.get()?.clone(), parse_migration_spec(spec)?);
        let is_detached = spec.is_detached();
        let options = folders.into_iter().fold(Migration::new().spec(spec), Migration::folder);
        self.handle.call(|sandbox| async move {
            let migrated = sandbox.migrate_with(&backend, options).await?;
            Ok((Self::spawned(migrated.sandbox, is_detached)?, migrated.left_out))
        })
    }

    fn export(&self, file: PathBuf, folders: Vec<Word>) -> Result<Call, Raised> {
        let options = folders.into_iter().fold(Export::new(), Export::folder);
        self.handle
            .call(|sandbox| async move { sandbox.export_with(file, options).await })
    }

    fn commit(&self, name: String) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move { sandbox.commit(&name).await })
    }

    fn diff(&self, since: Option<String>) -> Result<Call, Raised> {
        self.handle.call(|sandbox| async move {
            match since {
                Some(snapshot) => sandbox.diff_since(&snapshot.parse()?).await,
                None => sandbox.diff().await,
            }
        })
    }
}
