//! Opens a backend, and finds what it has: sandboxes, snapshots, images, volumes and groups.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Once;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sandkit::{Capabilities, Filter};

use crate::arguments::CommandArgument;
use crate::call::Call;
use crate::runtime::Local;
use crate::sandbox::Sandbox;
use crate::settings::parse_spec;
use crate::stream::Stream;
use crate::values::{Converted, Raised, ToPython, convert};

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Backend {
    pub(crate) handle: Local<sandkit::Backend>,
    #[pyo3(get)]
    name: String,
    #[pyo3(get)]
    isolation: String,
    #[pyo3(get)]
    capabilities: Vec<&'static str>,
    caveats: Vec<sandkit::Caveat>,
}

convert! { |value, py| Backend => value.into_bound_py_any(py), }

pub(crate) fn names_of(capabilities: &Capabilities) -> Vec<&'static str> {
    capabilities.iter().map(sandkit::Capability::name).collect()
}

#[pyfunction]
pub(crate) fn open(name: String) -> Result<Call, Raised> {
    static LOGGING: Once = Once::new();
    let mut logging = Ok(());
    LOGGING.call_once(|| logging = sandkit_cli::log_if_asked());
    logging?;
    Ok(Call::start(async move {
        let backend = sandkit::open(&name).await?;
        Ok(Backend {
            name: backend.name().to_owned(),
            isolation: backend.isolation().to_string(),
            capabilities: names_of(backend.capabilities()),
            caveats: backend.caveats().to_vec(),
            handle: Local::new(backend)?,
        })
    })?)
}

#[pymethods]
impl Backend {
    #[getter]
    fn caveats<'py>(&self, py: Python<'py>) -> Converted<'py> {
        self.caveats.clone().to_python(py)
    }

    /// Whether this process opened the backend, and is not a forked child of the one that did.
    fn is_usable(&self) -> bool {
        self.handle.get().is_ok()
    }

    fn probe(&self) -> Result<Call, Raised> {
        self.handle.call(|backend| async move { backend.probe().await })
    }

    fn spawn(&self, spec: &str) -> Result<Call, Raised> {
        let spec = parse_spec(spec)?;
        let is_detached = spec.is_detached();
        self.handle
            .call(|backend| async move { Sandbox::spawned(backend.spawn(spec).await?, is_detached) })
    }

    fn connect(&self, id: String) -> Result<Call, Raised> {
        self.handle
            .call(|backend| async move { Sandbox::connected(backend.connect(&id.parse()?).await?) })
    }

    fn start(&self, id: String, files_only: bool) -> Result<Call, Raised> {
        let options = sandkit::Start::new();
        let options = if files_only { options.files_only() } else { options };
        self.handle
            .call(|backend| async move { Sandbox::connected(backend.start_with(&id.parse()?, options).await?) })
    }

    fn sandboxes(&self, labels: BTreeMap<String, String>, group: Option<String>) -> Result<Call, Raised> {
        let filter = group.into_iter().fold(Filter::all(), Filter::group);
        let filter = labels
            .into_iter()
            .fold(filter, |filter, (key, value)| filter.label(key, value));
        self.handle.call(|backend| async move { backend.list(filter).await })
    }

    fn gc(&self) -> Result<Call, Raised> {
        self.handle
            .call(|backend| async move { Ok(backend.gc().await?.removed) })
    }

    fn snapshots(&self) -> Result<Call, Raised> {
        self.handle.call(|backend| async move { backend.snapshots().await })
    }

    fn delete_snapshot(&self, id: String) -> Result<Call, Raised> {
        self.handle
            .call(|backend| async move { backend.delete_snapshot(&id.parse()?).await })
    }

    fn pull(&self, image: String) -> Result<Call, Raised> {
        self.handle.call(|backend| async move { backend.pull(&image).await })
    }

    fn images(&self) -> Result<Call, Raised> {
        self.handle.call(|backend| async move { backend.images().await })
    }

    fn tag_image(&self, image: String, name: String) -> Result<Call, Raised> {
        self.handle
            .call(|backend| async move { backend.tag_image(&image, &name).await })
    }

    fn save_image(&self, image: String, file: PathBuf) -> Result<Call, Raised> {
        self.handle
            .call(|backend| async move { backend.save_image(&image, file).await })
    }

    fn remove_image(&self, name: String) -> Result<Call, Raised> {
        self.handle
            .call(|backend| async move { backend.remove_image(&name).await })
    }

    fn volumes(&self) -> Result<Call, Raised> {
        self.handle.call(|backend| async move { backend.volumes().await })
    }

    fn remove_volume(&self, name: String) -> Result<Call, Raised> {
        self.handle
            .call(|backend| async move { backend.remove_volume(&name).await })
    }

    fn down(&self, group: String, volumes: bool) -> Result<Call, Raised> {
        let backend = self.handle.get()?.clone();
        Ok(Call::start_cleanup(crate::compose::down(backend, group, volumes))?)
    }

    fn pool(
        &self,
        spec: &str,
        settings: &str,
        prepare: Option<CommandArgument>,
        check: Option<CommandArgument>,
    ) -> Result<Call, Raised> {
        let (options, is_detached) = crate::pool::options(spec, settings, prepare, check)?;
        self.handle
            .call(|backend| async move { crate::pool::Pool::new(backend.pool(options).await?, is_detached) })
    }

    fn build(
        &self,
        settings: &str,
        mounted_secrets: BTreeMap<String, crate::arguments::Data>,
    ) -> Result<Stream, Raised> {
        Ok(crate::build::start(
            self.handle.get()?.clone(),
            settings,
            mounted_secrets,
        )?)
    }
}
