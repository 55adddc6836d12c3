//! Makes and finds a sandbox's contexts.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::internal::{escaped, random};
use sandkit_core::{Capability, Error, ErrorKind, GuestPath, Result, Sandbox};
use sandkit_support::lock;
use tokio::sync::OnceCell;

use crate::descriptor::{ContextFolder, Descriptor};
use crate::launch::Launch;
use crate::options::normalize_language;
use crate::{Cell, Context, ContextOptions, Execution};

const DEFAULT_ID_PREFIX: &str = "default-";
const CONCURRENT_READS: usize = 8;

/// The code interpreter of one sandbox. Making one starts nothing.
///
/// Each language has a default [`Context`], which every client of the sandbox shares. Further contexts have state of
/// their own.
#[derive(Clone)]
pub struct Interpreter {
    sandbox: Sandbox,
    user: Option<String>,
    workdir: GuestPath,
    cache: Arc<Cache>,
}

#[derive(Default)]
struct Cache {
    folder: OnceCell<ContextFolder>,
    /// By id.
    default_contexts: Mutex<HashMap<String, Context>>,
}

impl Interpreter {
    /// The capabilities that a sandbox needs for an interpreter.
    pub const CAPABILITIES: &[Capability] = &[
        Capability::NativePrograms,
        Capability::Processes,
        Capability::Stdin,
        Capability::Ports,
    ];

    /// The interpreter of `sandbox`, whose kernels run as the sandbox's user.
    pub fn new(sandbox: &Sandbox) -> Self {
        Self {
            sandbox: sandbox.clone(),
            user: None,
            workdir: sandbox.workdir().clone(),
            cache: Arc::default(),
        }
    }

    /// Runs the kernels as `user`. Each user has contexts of their own.
    #[must_use]
    pub fn as_user(self, user: impl Into<String>) -> Self {
        Self {
            user: Some(user.into()),
            cache: Arc::default(),
            ..self
        }
    }

    /// Starts new contexts in `folder`, in place of the sandbox's work folder.
    #[must_use]
    pub fn workdir(self, folder: impl Into<GuestPath>) -> Self {
        Self {
            workdir: self.sandbox.workdir().join(folder),
            cache: Arc::default(),
            ..self
        }
    }

    /// Runs `cell` in Python's default context. See [`Context::run`] and [`default_context`](Self::default_context).
    pub async fn run(&self, cell: impl Into<Cell>) -> Result<Execution> {
        self.default_context("python").await?.run(cell).await
    }

    /// The default context of `language`, which is started if the sandbox has none. If that context is closed, its
    /// next cell starts it again.
    ///
    /// # Errors
    ///
    /// Those of [`create_context`](Self::create_context).
    pub async fn default_context(&self, language: &str) -> Result<Context> {
        let id = format!("{DEFAULT_ID_PREFIX}{}", normalize_language(language)?);
        if let Some(context) = lock(&self.cache.default_contexts).get(&id) {
            return Ok(context.clone());
        }
        let launch = Launch {
            options: Some(ContextOptions::new().language(language).to_json(&self.workdir)?),
            ..self.launch_of(id.clone()).await?
        };
        let descriptor = match launch.folder.read(&id).await? {
            Some(descriptor) => descriptor,
            None => launch.clone().run().await?,
        };
        let context = Context::new(launch, descriptor);
        lock(&self.cache.default_contexts).insert(id, context.clone());
        Ok(context)
    }

    /// Starts a new context, and returns once its kernel is ready.
    ///
    /// # Errors
    ///
    /// - [`Unsupported`](ErrorKind::Unsupported) if the sandbox lacks one of the [`CAPABILITIES`](Self::CAPABILITIES),
    ///   or the image lacks `python3` or a kernel for the language.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) for a malformed option, or a folder that does not exist.
    /// - [`NotReady`](ErrorKind::NotReady), with the end of its output, if the kernel fails to start.
    pub async fn create_context(&self, options: ContextOptions) -> Result<Context> {
        let launch = self.launch_of(hex::encode(random::<8>()?)).await?;
        let first_launch = Launch {
            options: Some(options.to_json(&self.workdir)?),
            ..launch.clone()
        };
        Ok(Context::new(launch, first_launch.run().await?))
    }

    /// The context `id`, which any client may have made.
    ///
    /// # Errors
    ///
    /// [`NotFound`](ErrorKind::NotFound) if this user has no such context in the sandbox.
    pub async fn open_context(&self, id: &str) -> Result<Context> {
        let launch = self.launch_of(id.to_owned()).await?;
        match launch.folder.read(id).await? {
            Some(descriptor) => Ok(Context::new(launch, descriptor)),
            None => Err(Error::new(
                ErrorKind::NotFound,
                format!("there is no context `{}`", escaped(id)),
            )),
        }
    }

    /// This user's contexts in the sandbox, oldest first.
    pub async fn contexts(&self) -> Result<Vec<Context>> {
        let folder = self.folder().await?;
        let read = |id: String| async move { Ok::<_, Error>(folder.read(&id).await?.map(|found| (id, found))) };
        let reads = stream::iter(folder.ids().await?).map(read).buffered(CONCURRENT_READS);
        let found: Vec<_> = reads.try_collect().await?;
        let mut found: Vec<(String, Descriptor)> = found.into_iter().flatten().collect();
        found.sort_by(|(_, one), (_, other)| one.created_at.total_cmp(&other.created_at));
        let open = |(id, descriptor)| Context::new(Launch::of_existing(folder.clone(), id), descriptor);
        Ok(found.into_iter().map(open).collect())
    }

    async fn launch_of(&self, id: String) -> Result<Launch> {
        Ok(Launch::of_existing(self.folder().await?.clone(), id))
    }

    async fn folder(&self) -> Result<&ContextFolder> {
        let find = async || {
            for capability in Self::CAPABILITIES {
                self.sandbox.capabilities().require(*capability, "the interpreter")?;
            }
            let user = match &self.user {
                Some(user) => user.clone(),
                None => self.sandbox.info().await?.user,
            };
            Ok(ContextFolder::new(self.sandbox.clone(), user))
        };
        self.cache.folder.get_or_try_init(find).await
    }
}

impl fmt::Debug for Interpreter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Interpreter").field(self.sandbox.id()).finish()
    }
}
