//! The tools, defined once for every model and every backend.

mod background;
mod commands;
mod definition;
mod edit;
mod find;
mod preview;
mod read;
mod text;
mod versions;

use std::sync::Arc;

pub use definition::ToolDefinition;
use definition::{Entry, Need};
use sandkit_core::{ByteSize, Capability, Error, ErrorKind, Files, Network, Result, Sandbox};
use serde_json::Value;

use crate::Checkout;

const CATALOGUE: [Entry; 13] = [
    Entry::of::<commands::Run>(),
    Entry::of::<background::Start>(),
    Entry::of::<background::Stop>(),
    Entry::of::<background::Logs>(),
    Entry::of::<read::ReadFile>(),
    Entry::of::<edit::WriteFile>(),
    Entry::of::<edit::EditFile>(),
    Entry::of::<find::ListFiles>(),
    Entry::of::<find::Search>(),
    Entry::of::<preview::OpenPreview>(),
    Entry::of::<versions::Diff>(),
    Entry::of::<versions::Snapshot>(),
    Entry::of::<versions::Rollback>(),
];

const DEFAULT_CAP: usize = 32 * 1024;
const MIN_CAP: ByteSize = ByteSize::kib(4);
const MAX_CAP: ByteSize = ByteSize::mib(8);

/// Lets a model work in one sandbox. Clones share its processes, previews and versions.
///
/// No argument of any tool changes the sandbox's image, user, mounts, network or limits, or reaches
/// the host's files.
#[derive(Clone)]
pub struct Tools {
    shared: Arc<Shared>,
    /// The most bytes in a result.
    cap: usize,
}

struct Shared {
    sandbox: Sandbox,
    network: Network,
    /// Or why there are none.
    versions: Result<versions::Versions, String>,
    jobs: background::Jobs,
    previews: preview::Previews,
    /// Models make calls in parallel, and two edits of one file must both last.
    editing: tokio::sync::Mutex<()>,
}

/// What a tool says to the model.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolOutput {
    /// The outcome in words, or what went wrong and what to try.
    pub text: String,
    /// Whether the tool failed. A command that ran and failed is an outcome, not an error.
    pub is_error: bool,
}

impl Tools {
    /// Tools for `sandbox`. For `diff`, `snapshot` and `rollback`, this copies its work folder to the
    /// host, where versions of it are kept until the tools are dropped.
    ///
    /// Those three are left out if the work folder is a mount, or is too large for a workspace.
    pub async fn new(sandbox: &Sandbox) -> Result<Self> {
        let checkout = match Checkout::unnamed(sandbox).await {
            Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::LimitExceeded) => {
                Err(error.message().to_owned())
            }
            made => Ok(made?),
        };
        Self::build(sandbox, checkout).await
    }

    /// Tools for a durable workspace, which is saved after each call that may change files.
    pub async fn in_workspace(checkout: &Checkout) -> Result<Self> {
        Self::build(checkout.sandbox(), Ok(checkout.clone())).await
    }

    async fn build(sandbox: &Sandbox, checkout: Result<Checkout, String>) -> Result<Self> {
        let versions = match checkout {
            Ok(checkout) => Ok(versions::Versions::new(checkout).await?),
            Err(reason) => Err(reason),
        };
        let shared = Shared {
            sandbox: sandbox.clone(),
            network: sandbox.info().await?.network,
            versions,
            jobs: background::Jobs::default(),
            previews: preview::Previews::default(),
            editing: tokio::sync::Mutex::default(),
        };
        Ok(Self {
            shared: Arc::new(shared),
            cap: DEFAULT_CAP,
        })
    }

    /// Keeps each result within `cap`, from 4 KiB to 8 MiB. The default is 32 KiB.
    pub fn output_cap(self, cap: ByteSize) -> Result<Self> {
        let fit = usize::try_from(cap.as_u64())
            .ok()
            .filter(|_| (MIN_CAP..=MAX_CAP).contains(&cap));
        let cap =
            fit.ok_or_else(|| crate::invalid(format!("a tool's output cap must be from {MIN_CAP} to {MAX_CAP}")))?;
        Ok(Self { cap, ..self })
    }

    /// The tools that work on this sandbox's backend.
    pub fn definitions(&self) -> Vec<ToolDefinition> {
        self.offered()
            .map(|entry| entry.define(self.shared.network != Network::None))
            .collect()
    }

    /// A few sentences on the sandbox, for the model's system prompt.
    pub fn instructions(&self) -> String {
        let network = match &self.shared.network {
            Network::None => "It has no network, so nothing can be downloaded.".to_owned(),
            Network::Allow(rules) => format!("Its network reaches only: {}.", rules.join(", ")),
            _ => "It can reach the internet.".to_owned(),
        };
        let programs = if self.sandbox().capabilities().supports(Capability::NativePrograms) {
            ""
        } else {
            " Its shell has the usual text and file commands built in, and it runs no native programs such as python or git."
        };
        let versions = match self.shared.versions {
            Ok(_) => " Each change to the work folder is saved as a version, to which `rollback` can return.",
            Err(_) => "",
        };
        format!(
            "These tools work in a sandbox, not on the user's machine. Relative paths start at its work folder, {}. \
             {network}{programs}{versions} Only the operator can change its image, network and limits.",
            self.sandbox().workdir()
        )
    }

    /// Runs the tool `name`. `arguments` is an object, or a string of JSON that holds one.
    ///
    /// Whatever goes wrong is told to the model. Dropping the future kills the call's command.
    pub async fn call(&self, name: &str, arguments: Value) -> ToolOutput {
        let called = async {
            let entry = CATALOGUE
                .iter()
                .find(|entry| entry.name == name)
                .ok_or_else(|| self.refusal(name, "there is no such tool"))?;
            self.lack(entry.need)
                .map_or(Ok(()), |reason| Err(self.refusal(name, &reason)))?;
            (entry.run)(self, arguments).await
        };
        let (text, is_error) = called
            .await
            .map_or_else(|error| (text::explain(&error), true), |text| (text, false));
        ToolOutput {
            text: text::capped(text, self.cap),
            is_error,
        }
    }

    fn offered(&self) -> impl Iterator<Item = &Entry> {
        CATALOGUE.iter().filter(|entry| self.lack(entry.need).is_none())
    }

    fn lack(&self, need: Need) -> Option<String> {
        match need {
            Need::Capability(needed) if !self.sandbox().capabilities().supports(needed) => Some(format!(
                "it needs the capability `{needed}`, which the backend `{}` lacks",
                self.sandbox().id().backend()
            )),
            Need::Versions => self.shared.versions.as_ref().err().cloned(),
            _ => None,
        }
    }

    fn refusal(&self, name: &str, reason: &str) -> Error {
        let offered: Vec<_> = self.offered().map(|entry| entry.name).collect();
        crate::invalid(format!("{name:?} cannot be called: {reason}"))
            .with_fix(format!("use one of {}", offered.join(", ")))
    }

    fn sandbox(&self) -> &Sandbox {
        &self.shared.sandbox
    }

    fn files(&self) -> Files {
        self.sandbox().files()
    }

    /// What a result's body may take, which leaves room for the words around it.
    fn room(&self) -> usize {
        self.cap - 1024
    }
}

impl std::fmt::Debug for Tools {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tools").field(self.sandbox().id()).finish()
    }
}
