//! The description of a build.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use sandkit_core::internal::{blocking, with_default_tag};
use sandkit_core::{Backend, ByteSize, Capability, Error, ErrorKind, Network, Result, Secret, Spec};

use crate::cache::digest_of;
use crate::dockerfile::{Dockerfile, Instruction, unsupported};
use crate::events::{BuildEvent, Listener};
use crate::plan::Outline;
use crate::{execute, locate, plan};

/// Where an image that nobody named goes. No public registry has this name.
const UNNAMED_REPOSITORY: &str = "localhost/sandkit-build";
const UNNAMED_HASH_DIGITS: usize = 16;

/// How the names start of the images that nobody named in `cache_scope`.
pub(crate) fn unnamed_prefix(cache_scope: Option<&str>) -> String {
    match cache_scope {
        Some(scope) => format!("{UNNAMED_REPOSITORY}:{}-", &digest_of(scope)[..UNNAMED_HASH_DIGITS]),
        None => format!("{UNNAMED_REPOSITORY}:"),
    }
}

/// Describes a build: a context folder, its Dockerfile, and what the steps may use.
#[derive(Clone)]
pub struct Build {
    pub(crate) context: PathBuf,
    file: Option<PathBuf>,
    pub(crate) args: BTreeMap<String, String>,
    pub(crate) labels: BTreeMap<String, String>,
    target: Option<String>,
    pub(crate) replaced_images: BTreeMap<String, String>,
    pub(crate) uses_cache: bool,
    pub(crate) cache_scope: Option<String>,
    /// The network, the secrets and the limits of each step's sandbox.
    pub(crate) spec: Spec,
    pub(crate) mounted_secrets: BTreeMap<String, Bytes>,
    listener: Option<Listener>,
}

/// What a build made.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct BuildReport {
    /// The name by which a spec finds the image.
    pub name: String,
    /// The [`image_id`](sandkit_core::SandboxInfo::image_id) of the image's sandboxes.
    pub image_id: String,
    /// How many instructions changed files.
    pub steps: usize,
    /// How many of those came from the cache.
    pub cached_steps: usize,
}

impl Build {
    /// A build of the Dockerfile in the folder `context`, outside which `COPY` and `ADD` reach nothing.
    pub fn new(context: impl Into<PathBuf>) -> Self {
        Self {
            context: context.into(),
            file: None,
            args: BTreeMap::new(),
            labels: BTreeMap::new(),
            target: None,
            replaced_images: BTreeMap::new(),
            uses_cache: true,
            cache_scope: None,
            spec: Spec::new(),
            mounted_secrets: BTreeMap::new(),
            listener: None,
        }
    }

    /// The build that `path` stands for, if it is a Dockerfile, a folder with one, or a task's folder with one in
    /// `environment`. `None` for anything else, such as a root file system. Blocks.
    pub fn find(path: impl AsRef<Path>) -> Option<Self> {
        let (context, file) = locate::build_for_image(path.as_ref())?;
        Some(Self {
            file,
            ..Self::new(context)
        })
    }

    /// Reads this Dockerfile, in place of the one in the context. A relative path starts at the current folder.
    #[must_use]
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.file = Some(path.into());
        self
    }

    /// Sets the value of an `ARG`.
    #[must_use]
    pub fn arg(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.args.insert(name.into(), value.into());
        self
    }

    /// Adds a label to the image.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Builds this stage, in place of the last.
    #[must_use]
    pub fn target(mut self, stage: impl Into<String>) -> Self {
        self.target = Some(stage.into());
        self
    }

    /// Uses the image `replacement` wherever `FROM` or `COPY --from` names the image `name`.
    #[must_use]
    pub fn replace_image(mut self, name: &str, replacement: impl Into<String>) -> Self {
        self.replaced_images.insert(with_default_tag(name), replacement.into());
        self
    }

    /// Runs every step again. Later builds use the new results.
    #[must_use]
    pub fn no_cache(mut self) -> Self {
        self.uses_cache = false;
        self
    }

    /// Shares cached steps and cache mounts only with builds of the same scope, so that
    /// [`prune_cache_scope`](crate::prune_cache_scope) can delete those alone.
    #[must_use]
    pub fn cache_scope(mut self, scope: impl Into<String>) -> Self {
        self.cache_scope = Some(scope.into());
        self
    }

    /// Sets what each `RUN` may contact. The default is nothing.
    #[must_use]
    pub fn network(mut self, network: Network) -> Self {
        self.spec = self.spec.network(network);
        self
    }

    /// Lets each `RUN` contact a host, as [`Spec::allow`] does.
    #[must_use]
    pub fn allow(mut self, rule: impl Into<String>) -> Self {
        self.spec = self.spec.allow(rule);
        self
    }

    /// Gives each `RUN` a credential that it can use and never sees, as [`Spec::secret`] does.
    #[must_use]
    pub fn secret(mut self, secret: Secret) -> Self {
        self.spec = self.spec.secret(secret);
        self
    }

    /// Sets what `RUN --mount=type=secret,id=ID` shows. Neither the image nor the cache keeps it.
    #[must_use]
    pub fn mounted_secret(mut self, id: impl Into<String>, content: impl Into<Bytes>) -> Self {
        self.mounted_secrets.insert(id.into(), content.into());
        self
    }

    /// Limits the memory of each step.
    #[must_use]
    pub fn memory(mut self, limit: ByteSize) -> Self {
        self.spec = self.spec.memory(limit);
        self
    }

    /// Limits the processor time of each step, in cores.
    #[must_use]
    pub fn cpus(mut self, cores: f64) -> Self {
        self.spec = self.spec.cpus(cores);
        self
    }

    /// Limits the processes and threads of each step.
    #[must_use]
    pub fn pids(mut self, limit: u32) -> Self {
        self.spec = self.spec.pids(limit);
        self
    }

    /// Limits the bytes that each stage writes.
    #[must_use]
    pub fn disk(mut self, limit: ByteSize) -> Self {
        self.spec = self.spec.disk(limit);
        self
    }

    /// Calls `listener` for each step, and with each step's output. The listener must not block for long.
    #[must_use]
    pub fn on_event(mut self, listener: impl Fn(BuildEvent<'_>) + Send + Sync + 'static) -> Self {
        self.listener = Some(Arc::new(listener));
        self
    }

    /// Fails if the Dockerfile is malformed, or needs something that sandkit does not support. Runs and pulls nothing.
    pub async fn check(&self) -> Result<()> {
        self.base_images().await.map(drop)
    }

    /// The images that the needed stages start from or copy from. Fails as [`check`](Self::check) does.
    pub async fn base_images(&self) -> Result<Vec<String>> {
        let dockerfile = self.read_dockerfile().await?;
        let outline = Outline::new(&dockerfile, &self.args, self.target.as_deref())?;
        Ok(outline.images.into_iter().collect())
    }

    /// Fails if Docker's own builder could be made to fetch from the host's network, whatever the steps' network is.
    ///
    /// The classic builder also runs the stages that the target does not need, so every stage is checked.
    #[doc(hidden)]
    pub async fn check_for_docker(&self) -> Result<()> {
        let dockerfile = self.read_dockerfile().await?;
        // Such an argument can name an image that BuildKit runs in place of its own reader of Dockerfiles.
        if self.args.keys().any(|name| name.starts_with("BUILDKIT_")) {
            return Err(unsupported("an argument for BuildKit", "remove it"));
        }
        for (origin, instruction) in dockerfile.stages.iter().flat_map(|stage| &stage.instructions) {
            let may_be_remote = |source: &String| source.contains(['$', ':', '@']);
            let refusal = match instruction {
                Instruction::Unsupported { message, fix } => Error::new(ErrorKind::Unsupported, message).with_fix(fix),
                Instruction::Copy(copy) if copy.unpacks_archives && copy.sources.iter().any(may_be_remote) => {
                    unsupported("an ADD whose source could be a URL", "use COPY")
                }
                _ => continue,
            };
            return Err(origin.blame(refusal));
        }
        Ok(())
    }

    /// Builds the image, and stores it as `name`. An earlier image of that name is replaced once the build has succeeded.
    ///
    /// # Errors
    ///
    /// An error about an instruction starts with the Dockerfile's name and the line.
    ///
    /// - [`InvalidInput`](ErrorKind::InvalidInput), [`Unsupported`](ErrorKind::Unsupported),
    ///   [`LimitExceeded`](ErrorKind::LimitExceeded) or [`NotFound`](ErrorKind::NotFound)
    ///   for the Dockerfile or its context, before the first step runs.
    /// - [`BuildFailed`](ErrorKind::BuildFailed), with the end of the output, if a `RUN` fails.
    /// - Those of [`Backend::spawn`].
    pub async fn run(&self, backend: &Backend, name: &str) -> Result<BuildReport> {
        for capability in [Capability::Images, Capability::FilesSnapshot, Capability::Commit] {
            backend.capabilities().require(capability, "`build`")?;
        }
        // This also refuses a malformed name.
        backend.named_image(name).await?;
        let dockerfile = self.read_dockerfile().await?;
        let outline = Outline::new(&dockerfile, &self.args, self.target.as_deref())?;
        let plan = plan::make(self, backend, &dockerfile, outline).await?;
        execute::build(self, backend, &plan, name).await
    }

    /// Like [`run`](Self::run), under a name that depends only on the paths, the arguments, the labels and the target.
    pub async fn run_unnamed(&self, backend: &Backend) -> Result<BuildReport> {
        let build = self.clone();
        let paths =
            blocking(move || Ok([build.dockerfile_path()?, build.context].map(|path| path.canonicalize().ok())));
        let digest = digest_of(&format!("{:?}", (paths.await?, &self.args, &self.labels, &self.target)));
        let prefix = unnamed_prefix(self.cache_scope.as_deref());
        let name = format!("{prefix}{}", &digest[..UNNAMED_HASH_DIGITS]);
        self.run(backend, &name).await
    }

    /// The Dockerfile that the build reads. Blocks.
    pub fn dockerfile_path(&self) -> Result<PathBuf> {
        match &self.file {
            Some(file) => Ok(file.clone()),
            None => locate::dockerfile_in(&self.context),
        }
    }

    async fn read_dockerfile(&self) -> Result<Dockerfile> {
        let build = self.clone();
        blocking(move || Dockerfile::read(build.dockerfile_path()?)).await
    }

    /// The image that the backend is asked for, where the Dockerfile has `name`.
    pub(crate) fn image_for<'a>(&'a self, name: &'a str) -> &'a str {
        self.replaced_images.get(name).map_or(name, String::as_str)
    }

    pub(crate) fn report(&self, event: BuildEvent<'_>) {
        if let Some(listener) = &self.listener {
            listener(event);
        }
    }
}

/// Leaves out the values of arguments and secrets.
impl fmt::Debug for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Build")
            .field("context", &self.context)
            .field("file", &self.file)
            .field("args", &self.args.keys())
            .field("target", &self.target)
            .finish_non_exhaustive()
    }
}
