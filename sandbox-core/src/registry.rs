//! Turns a string into a backend.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::choice::{self, Choice};
use crate::driver::{BackendFactory, Description, Settings};
use crate::{Backend, Error, ErrorKind, Result};

const AUTO: &str = "auto";
const VIRTUAL: &str = "virtual";
const USE_VIRTUAL: &str = "use the backend `virtual`, which needs nothing installed but runs no native programs";

/// The backends that can be opened by name.
#[derive(Clone, Default)]
pub struct Registry {
    factories: Vec<Arc<dyn BackendFactory>>,
}

impl Registry {
    /// An empty registry.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a backend, in place of any of the same name. `auto` prefers those registered first.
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
        let place = self.names().position(|known| known == name);
        match place {
            Some(place) => self.factories[place] = Arc::new(factory),
            None => self.factories.push(Arc::new(factory)),
        }
        Ok(())
    }

    /// The registered names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.factories.iter().map(|factory| factory.name())
    }

    /// What the backend `name` can do at best, if it says. Unlike opening it, this needs no runtime.
    pub fn best_case(&self, name: &str) -> Option<Description> {
        self.factories
            .iter()
            .find(|factory| factory.name() == name)?
            .best_case()
    }

    /// Opens `NAME` or `NAME?KEY=VALUE&…`, with values encoded as in a URL.
    ///
    /// `auto` picks, for each spec, the first local backend that can honour all of it.
    pub async fn open(&self, backend: &str) -> Result<Backend> {
        let (name, query) = backend.trim().split_once('?').unwrap_or((backend.trim(), ""));
        if name == AUTO {
            parse_settings(name, query, &[])?;
            let local = self
                .factories
                .iter()
                .filter(|factory| factory.joins_auto())
                .cloned()
                .collect();
            let last_resort = self.names().any(|name| name == VIRTUAL).then_some(USE_VIRTUAL);
            return Choice::among(local, last_resort).await.map(Backend::of);
        }
        let factory = self
            .factories
            .iter()
            .find(|factory| factory.name() == name)
            .ok_or_else(|| {
                let known: Vec<_> = [AUTO].into_iter().chain(self.names()).collect();
                Error::invalid(format!("there is no backend named `{name}`"))
                    .with_fix(format!("use one of {}", known.join(", ")))
            })?;
        choice::open(&**factory, parse_settings(name, query, factory.settings())?)
            .await
            .map(Backend::new)
    }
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
