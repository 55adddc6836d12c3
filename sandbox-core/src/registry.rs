//! Opens a backend from a string such as `docker?host=…`.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::candidates::{Candidates, open_driver};
use crate::driver::{BackendFactory, CheckRequest, Description, Settings};
use crate::{Backend, Error, ErrorKind, Result, Sandbox, SandboxId, Spec, SpecReport};

const AUTO: &str = "auto";
const VIRTUAL: &str = "virtual";
const USE_VIRTUAL_FIX: &str = "use the backend `virtual`, which needs nothing installed but runs no native programs";

type BackendWrapper = Arc<dyn Fn(Backend) -> Backend + Send + Sync>;

/// The backends that can be opened by name.
#[derive(Clone, Default)]
pub struct Registry {
    factories: Vec<Arc<dyn BackendFactory>>,
    /// Innermost first.
    wrappers: Vec<BackendWrapper>,
}

impl Registry {
    /// An empty registry.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a backend, in place of any of the same name. `auto` prefers the backends that were registered first.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a malformed name, and [`AlreadyExists`](ErrorKind::AlreadyExists)
    /// for the name `auto`.
    pub fn register(&mut self, factory: impl BackendFactory) -> Result<()> {
        let name = factory.name();
        if !crate::id::is_backend_name(name) {
            return Err(Error::invalid(format!("`{name}` cannot name a backend"))
                .with_fix("start with a lower-case letter, then use those, digits and `_`"));
        }
        if name == AUTO {
            return Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("the backend name `{name}` is taken"),
            ));
        }
        let index = self.names().position(|known| known == name);
        match index {
            Some(index) => self.factories[index] = Arc::new(factory),
            None => self.factories.push(Arc::new(factory)),
        }
        Ok(())
    }

    /// Passes every backend that this registry opens from now on through `wrapper`, so that middleware, records or a
    /// quota hold wherever a backend is opened. A later wrapper goes around the earlier ones.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(mut registry: Registry, records: Records, id: SandboxId) -> Result<()> {
    /// registry.wrap_backends(move |backend| backend.with_records(&records));
    /// let recorded = registry.connect(&id).await?;
    /// # Ok(()) }
    /// ```
    pub fn wrap_backends(&mut self, wrapper: impl Fn(Backend) -> Backend + Send + Sync + 'static) {
        self.wrappers.push(Arc::new(wrapper));
    }

    /// The registered names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.factories.iter().map(|factory| factory.name())
    }

    /// What the backend `name` can do at best, if its factory says so. Unlike opening the backend, this needs no
    /// runtime.
    pub fn best_case(&self, name: &str) -> Option<Description> {
        self.factory(name)?.best_case()
    }

    /// Opens `NAME` or `NAME?KEY=VALUE&…`, with values encoded as in a URL.
    ///
    /// `auto` picks, for each spec, the first local backend that can honour every option.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for an unknown name or setting, and
    /// [`Unavailable`](ErrorKind::Unavailable), with the fix, if the backend's runtime is missing.
    pub async fn open(&self, backend: &str) -> Result<Backend> {
        let backend = self.open_unwrapped(backend).await?;
        Ok(self.wrappers.iter().fold(backend, |backend, wrapper| wrapper(backend)))
    }

    /// Connects to the sandbox `id`, on the backend that the id names, with that backend's default settings.
    ///
    /// # Errors
    ///
    /// Those of [`open`](Self::open) and of [`Backend::connect`].
    pub async fn connect(&self, id: &SandboxId) -> Result<Sandbox> {
        self.open(id.backend()).await?.connect(id).await
    }

    async fn open_unwrapped(&self, backend: &str) -> Result<Backend> {
        let (name, query) = split_query(backend);
        if name == AUTO {
            parse_settings(name, query, &[])?;
            return self.open_auto().await;
        }
        let factory = self.known_factory(name)?;
        let settings = parse_settings(name, query, factory.settings())?;
        open_driver(factory, settings).await.map(Backend::new)
    }

    /// Says what `backend` would refuse in `spec`, and which caveats the sandbox would have. Starts no sandbox.
    ///
    /// `backend` is written as for [`open`](Self::open). A backend that lacks its runtime or its login here is judged
    /// by its [best case](Self::best_case). What depends on the image's content or on an account's plan is not checked.
    ///
    /// ```no_run
    /// # use sandkit_core::*;
    /// # async fn example(registry: Registry, spec: Spec) -> Result<()> {
    /// for refusal in registry.check("vercel", &spec).await?.refusals {
    ///     println!("{refusal}");
    /// }
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for `auto`, an unknown name or setting, or a spec that no backend could
    /// accept. The error of `open`, for a backend that cannot be opened and states no best case.
    pub async fn check(&self, backend: &str, spec: &Spec) -> Result<SpecReport> {
        spec.validate()?;
        let (name, query) = split_query(backend);
        if name == AUTO {
            return Err(Error::invalid("`auto` stands for several backends").with_fix("check each by its name"));
        }
        let factory = self.known_factory(name)?;
        let settings = parse_settings(name, query, factory.settings())?;
        let mut report = match open_driver(factory, settings.clone()).await {
            Ok(driver) => SpecReport::from_description(driver.describe(), spec),
            Err(error) => match factory.best_case() {
                Some(best_case) if error.kind() != ErrorKind::InvalidInput => SpecReport {
                    unavailable: Some(error),
                    ..SpecReport::from_description(best_case, spec)
                },
                _ => return Err(error),
            },
        };
        let own_findings = factory.check(CheckRequest::new(settings, spec.clone())).await?;
        report.refusals.extend(own_findings.refusals);
        report.caveats.extend(own_findings.caveats);
        Ok(report)
    }

    fn known_factory(&self, name: &str) -> Result<&dyn BackendFactory> {
        self.factory(name).ok_or_else(|| {
            let known: Vec<_> = [AUTO].into_iter().chain(self.names()).collect();
            let error = Error::invalid(format!("there is no backend named `{name}`"));
            error.with_fix(format!("use one of {}", known.join(", ")))
        })
    }

    async fn open_auto(&self) -> Result<Backend> {
        let local_factories = self
            .factories
            .iter()
            .filter(|factory| factory.joins_auto())
            .cloned()
            .collect();
        let last_resort_fix = self.factory(VIRTUAL).is_some().then_some(USE_VIRTUAL_FIX);
        let candidates = Candidates::open_first_available(local_factories, last_resort_fix).await?;
        Ok(Backend::from_candidates(candidates))
    }

    fn factory(&self, name: &str) -> Option<&dyn BackendFactory> {
        self.factories
            .iter()
            .map(Arc::as_ref)
            .find(|factory| factory.name() == name)
    }
}

/// Splits `NAME?QUERY`. The query may be absent.
fn split_query(backend: &str) -> (&str, &str) {
    let backend = backend.trim();
    backend.split_once('?').unwrap_or((backend, ""))
}

fn parse_settings(backend: &str, query: &str, known: &[&str]) -> Result<Settings> {
    let mut settings = BTreeMap::new();
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        if !known.contains(&&*key) {
            let fix = if known.is_empty() {
                "it takes none".to_owned()
            } else {
                format!("it takes {}", known.join(", "))
            };
            return Err(Error::invalid(format!("`{backend}` has no setting `{key}`")).with_fix(fix));
        }
        if value.is_empty() || settings.insert(key.to_string(), value.into_owned()).is_some() {
            return Err(Error::invalid(format!("the setting `{key}` needs exactly one value"))
                .with_fix(format!("write {backend}?{key}=VALUE")));
        }
    }
    Ok(Settings(settings))
}

impl std::fmt::Debug for Registry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}
