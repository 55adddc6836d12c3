//! What the caller says about a compose file: where it is, and what it may use.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandkit_build::BuildEvent;
use sandkit_core::internal::{blocking, find_in_any_case};
use sandkit_core::{Backend, Error, ErrorKind, Network, Result, Spec};

use crate::harness::Harness;
use crate::model::Model;
use crate::{Project, load, start};

const FILE_NAMES: [&str; 4] = [
    "compose.yaml",
    "compose.yml",
    "docker-compose.yaml",
    "docker-compose.yml",
];

type Listener = Arc<dyn Fn(ComposeEvent<'_>) + Send + Sync>;

/// Describes how to bring a compose file up.
///
/// The file may come from a stranger. It gets no host path outside its own folder, no variable of this process, no
/// other project's volume, no network and no privilege, unless a method here grants that.
#[derive(Clone)]
pub struct Compose {
    pub(crate) files: Vec<PathBuf>,
    /// Whether the files were found in a folder, and not named by the caller.
    pub(crate) are_files_found: bool,
    pub(crate) group: Option<String>,
    pub(crate) variables: BTreeMap<String, String>,
    pub(crate) env_files: Vec<PathBuf>,
    pub(crate) profiles: BTreeSet<String>,
    pub(crate) allowed_paths: Vec<PathBuf>,
    pub(crate) allowed_volumes: BTreeSet<String>,
    pub(crate) allows_privilege_escalation: bool,
    pub(crate) tags_images: bool,
    pub(crate) publishes_ports: bool,
    /// The network, the lifetime and the detachment of every service.
    pub(crate) spec: Spec,
    pub(crate) harness: Option<Harness>,
    listener: Option<Listener>,
}

/// One thing that has happened while a project comes up.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum ComposeEvent<'a> {
    /// Progress in the build of the named service's image.
    Build(&'a str, BuildEvent<'a>),
    /// The named service's entry point has started.
    Started(&'a str),
    /// The named service's health check has succeeded.
    Healthy(&'a str),
    /// The named service has exited with code 0, as another one needs it to.
    Completed(&'a str),
    /// Something that the caller should know, and that does not stop the project.
    Notice(&'a str),
    /// Every build has ended. The services start next.
    ImagesReady,
}

/// What [`Compose::check`] finds.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The group that the services would form.
    pub group: String,
    /// The services that would start, each after those on which it depends.
    pub services: Vec<String>,
    /// Whether any port would be published on the host.
    pub publishes_ports: bool,
    /// The notices that the files lead to.
    pub notices: Vec<String>,
}

impl Compose {
    /// The project in this compose file. Its relative paths start at the file's folder.
    pub fn new(file: impl Into<PathBuf>) -> Self {
        Self {
            files: vec![file.into()],
            are_files_found: false,
            group: None,
            variables: BTreeMap::new(),
            env_files: Vec::new(),
            profiles: BTreeSet::new(),
            allowed_paths: Vec::new(),
            allowed_volumes: BTreeSet::new(),
            allows_privilege_escalation: false,
            tags_images: false,
            publishes_ports: true,
            spec: Spec::new(),
            harness: None,
            listener: None,
        }
    }

    /// The project in `folder`: its `compose.yaml` or `docker-compose.yml`, and any `.override` file. Blocks.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if the folder has no compose file.
    pub fn find(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let file = find_in_any_case(folder, &FILE_NAMES).ok_or_else(|| {
            let message = format!("there is no compose.yaml or docker-compose.yml in {}", folder.display());
            Error::new(ErrorKind::NotFound, message).with_fix("name the file with -f")
        })?;
        let override_names = FILE_NAMES.map(|name| name.replace(".y", ".override.y"));
        let mut compose = Self::new(file);
        compose
            .files
            .extend(find_in_any_case(folder, &override_names.each_ref().map(String::as_str)));
        compose.are_files_found = true;
        Ok(compose)
    }

    /// Applies another file over the earlier ones.
    #[must_use]
    pub fn override_with(mut self, file: impl Into<PathBuf>) -> Self {
        self.files.push(file.into());
        self
    }

    /// Names the group. The default is the file's `name`, or else its folder's.
    #[must_use]
    pub fn group(mut self, name: impl Into<String>) -> Self {
        self.group = Some(name.into());
        self
    }

    /// Sets a variable for `${NAME}`. It wins over `.env`.
    #[must_use]
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Reads variables from this file, in place of `.env`. A later file wins.
    #[must_use]
    pub fn env_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.env_files.push(file.into());
        self
    }

    /// Also starts the services that have this profile.
    #[must_use]
    pub fn profile(mut self, name: impl Into<String>) -> Self {
        self.profiles.insert(name.into());
        self
    }

    /// Lets the file read, build from and mount whatever is at or under this path on the host.
    #[must_use]
    pub fn allow_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.allowed_paths.push(path.into());
        self
    }

    /// Lets the file mount a volume that it did not make.
    #[must_use]
    pub fn allow_volume(mut self, name: impl Into<String>) -> Self {
        self.allowed_volumes.insert(name.into());
        self
    }

    /// Lets setuid programs in the services gain privileges, as [`Spec::allow_privilege_escalation`] does.
    #[must_use]
    pub fn allow_privilege_escalation(mut self) -> Self {
        self.allows_privilege_escalation = true;
        self
    }

    /// Stores a built image under its service's `image`. Without this, a file cannot replace one of your images.
    #[must_use]
    pub fn tag_images(mut self) -> Self {
        self.tags_images = true;
        self
    }

    /// Publishes none of the file's `ports`, so that several copies of the project can run at once.
    #[must_use]
    pub fn no_ports(mut self) -> Self {
        self.publishes_ports = false;
        self
    }

    /// Sets what the builds may contact, and the services that are on a network which is not `internal`. The default is
    /// nothing.
    #[must_use]
    pub fn network(mut self, network: Network) -> Self {
        self.spec = self.spec.network(network);
        self
    }

    /// Adds a host to the [`network`](Self::network), as [`Spec::allow`] does.
    #[must_use]
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.spec = self.spec.allow(rule);
        self
    }

    /// Ends each service this long after its start. The default is one hour.
    #[must_use]
    pub fn lifetime(mut self, lifetime: Duration) -> Self {
        self.spec = self.spec.lifetime(lifetime);
        self
    }

    /// Lets the services outlive this process. Published ports last only as long as the [`Project`].
    #[must_use]
    pub fn detached(mut self) -> Self {
        self.spec = self.spec.detached();
        self
    }

    /// Calls `listener` for each event. The listener must not block for long.
    #[must_use]
    pub fn on_event(mut self, listener: impl Fn(ComposeEvent<'_>) + Send + Sync + 'static) -> Self {
        self.listener = Some(Arc::new(listener));
        self
    }

    /// Fails if a file or a Dockerfile is malformed, or needs what sandkit does not support or the caller has not
    /// granted. Runs and pulls nothing.
    pub async fn check(&self) -> Result<Summary> {
        let model = self.load().await?;
        Ok(Summary {
            publishes_ports: self.publishes_ports && model.services.iter().any(|service| !service.ports.is_empty()),
            services: model.services.into_iter().map(|service| service.name).collect(),
            group: model.group,
            notices: model.notices,
        })
    }

    /// Builds the images, starts the services in the order of `depends_on`, and waits for their health checks.
    ///
    /// # Errors
    ///
    /// After any error, nothing is left running. An error about a key starts with the file's name and the line.
    ///
    /// - Those of [`check`](Self::check), of a build and of a spawn.
    /// - [`AlreadyExists`](ErrorKind::AlreadyExists) if the group has a member, or a port is in use.
    /// - [`NotReady`](ErrorKind::NotReady), with the end of its log, if a service fails or is unhealthy.
    pub async fn up(&self, backend: &Backend) -> Result<Project> {
        let model = self.load().await?;
        for notice in &model.notices {
            self.report(ComposeEvent::Notice(notice));
        }
        start::up(self, backend, &model).await
    }

    pub(crate) async fn load(&self) -> Result<Model> {
        let compose = self.clone();
        let model = blocking(move || load::load(&compose)).await?;
        for service in &model.services {
            if let Some((place, settings)) = &service.build {
                settings.to_build().check().await.map_err(|error| place.blame(error))?;
            }
        }
        Ok(model)
    }

    pub(crate) fn report(&self, event: ComposeEvent<'_>) {
        if let Some(listener) = &self.listener {
            listener(event);
        }
    }
}

/// Leaves out the values of variables.
impl fmt::Debug for Compose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compose")
            .field("files", &self.files)
            .field("group", &self.group)
            .field("variables", &self.variables.keys())
            .finish_non_exhaustive()
    }
}
