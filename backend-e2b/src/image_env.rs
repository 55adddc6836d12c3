//! Gives a sandbox its image's `ENV`. E2B applies those variables while it builds a template, and then drops them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sandkit_core::driver::Settings;
use sandkit_core::internal::settings::invalid;
use sandkit_core::{Caveat, CaveatScope, Error, ErrorKind, ImageConfig, Result, Spec};
use sandkit_remote::settings::ImageMap;
use sandkit_support::lock;

/// A spawn goes on without the variables after this time, since the service may be in reach while the registry is not.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(30);
/// A failed lookup is not tried again for this long, so that not every spawn waits for it.
const FAILURE_MEMORY: Duration = Duration::from_secs(300);

/// The outcome of looking an image up.
struct Lookup {
    ended_at: Instant,
    /// The error is a message.
    config: Result<ImageConfig, String>,
}

pub(crate) struct ImageEnv {
    templates: ImageMap,
    /// False with the setting `image_env=off`.
    is_on: bool,
    /// The last lookup of each image. Concurrent spawns share one lookup, by waiting for its lock.
    lookups: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Option<Lookup>>>>>,
}

impl ImageEnv {
    pub(crate) fn new(settings: &Settings, templates: ImageMap) -> Result<Self> {
        let is_on = match settings.get("image_env") {
            None | Some("on") => true,
            Some("off") => false,
            Some(other) => return Err(invalid(format!("`image_env` cannot be `{other}`"), "use on or off")),
        };
        Ok(Self {
            templates,
            is_on,
            lookups: Mutex::default(),
        })
    }

    /// The caveat for a spec whose image's variables will not be looked up.
    pub(crate) fn caveat_if_unread(&self, spec: &Spec) -> Option<Caveat> {
        let fix = match spec.get_image().filter(|image| self.templates.is_mapped(image)) {
            None => "name the template's image in the spec, and open `e2b?templates=IMAGE=TEMPLATE`",
            Some(_) if !self.is_on => "set the variables in the spec, or leave `image_env` on",
            Some(_) => return None,
        };
        let message = "E2B gives commands none of the variables that the template's image sets with `ENV`";
        Some(Caveat::new("no_image_env", CaveatScope::Rare, message, fix))
    }

    /// Adds each of the image's variables that `spec` does not set itself.
    pub(crate) async fn add_to(&self, mut spec: Spec) -> (Spec, Vec<Caveat>) {
        // A sandbox that starts from a snapshot has inherited its source's variables.
        if spec.get_origin().is_some() {
            return (spec, Vec::new());
        }
        if let Some(caveat) = self.caveat_if_unread(&spec) {
            return (spec, vec![caveat]);
        }
        let image = spec.get_image().unwrap_or_default().to_owned();
        let config = match self.config_of(&image).await {
            Ok(config) => config,
            Err(cause) => {
                let message = format!("commands lack the `ENV` of `{image}`: {cause}");
                let fix =
                    "log in to the image's registry, or set the variables in the spec and open `e2b?image_env=off`";
                return (
                    spec,
                    vec![Caveat::new("no_image_env", CaveatScope::Always, message, fix)],
                );
            }
        };
        let caveats = ignored_defaults(&config, &spec).into_iter().collect();
        let own_variables = spec.get_env().clone();
        for (name, value) in config.env.into_iter().chain(own_variables) {
            spec = spec.env(name, value);
        }
        (spec, caveats)
    }

    async fn config_of(&self, image: &str) -> Result<ImageConfig, String> {
        let slot = Arc::clone(lock(&self.lookups).entry(image.into()).or_default());
        let mut last_lookup = slot.lock().await;
        if let Some(lookup) = &*last_lookup
            && (lookup.config.is_ok() || lookup.ended_at.elapsed() < FAILURE_MEMORY)
        {
            return lookup.config.clone();
        }
        let config = match tokio::time::timeout(LOOKUP_TIMEOUT, read_config(image)).await {
            Ok(config) => config.map_err(|error| error.message().to_owned()),
            Err(_) => Err(format!("its registry did not answer in {LOOKUP_TIMEOUT:?}")),
        };
        *last_lookup = Some(Lookup {
            ended_at: Instant::now(),
            config: config.clone(),
        });
        config
    }
}

/// The caveat for an image whose `USER` or `WORKDIR` a local backend would apply.
fn ignored_defaults(config: &ImageConfig, spec: &Spec) -> Option<Caveat> {
    let mut options = Vec::new();
    if spec.get_user().is_none() && !matches!(config.user.as_str(), "" | "root" | "0") {
        options.push(format!("`user` to {:?}", config.user));
    }
    if spec.get_workdir().is_none() && !matches!(config.workdir.as_str(), "" | "/" | "/workspace") {
        options.push(format!("`workdir` to {:?}", config.workdir));
    }
    if options.is_empty() {
        return None;
    }
    let message = "commands run as root in /workspace, whatever the image's `USER` and `WORKDIR`";
    let fix = format!("set {}", options.join(", and "));
    Some(Caveat::new(
        "no_image_user_or_workdir",
        CaveatScope::Always,
        message,
        fix,
    ))
}

/// Looks the image up as a local backend would: under a local name first, and then in its registry.
#[cfg(unix)]
async fn read_config(image: &str) -> Result<ImageConfig> {
    use sandkit_image::{Source, Store, fetch_config};

    let store = Store::new(sandkit_core::internal::Home::from_env()?, crate::NAME);
    if let Some(details) = store.inspect_committed(image).await? {
        return Ok(details.config);
    }
    match Source::parse(image).await? {
        Source::Remote(remote) => Ok(fetch_config(&remote).await?.into()),
        Source::Local(_) => Err(Error::new(
            ErrorKind::Unsupported,
            "it is a path, to which `sandkit images tag` can give a name",
        )),
    }
}

#[cfg(not(unix))]
async fn read_config(_: &str) -> Result<ImageConfig> {
    Err(Error::new(ErrorKind::Unsupported, "sandkit reads images only on Unix"))
}
