//! The catalogue of tools, and the handle that dispatches a model's calls to them.

use std::sync::Arc;

use sandkit_core::{ByteSize, Capability, Error, ErrorKind, Files, Network, Result, Sandbox, Shell};
use sandkit_interpreter::Interpreter;
use sandkit_workspace::Checkout;
use sandkit_workspace::internal::{invalid, temporary_checkout};
use serde_json::Value;

use crate::definition::{CatalogueEntry, Reply, Requirement, ToolDefinition};
use crate::{ToolImage, background, code, commands, edit, find, preview, read, text, versions};

const CATALOGUE: [CatalogueEntry; 14] = [
    CatalogueEntry::of::<commands::Run>(),
    CatalogueEntry::of::<code::RunCode>(),
    CatalogueEntry::of::<background::Start>(),
    CatalogueEntry::of::<background::Stop>(),
    CatalogueEntry::of::<background::Logs>(),
    CatalogueEntry::of::<read::ReadFile>(),
    CatalogueEntry::of::<edit::WriteFile>(),
    CatalogueEntry::of::<edit::EditFile>(),
    CatalogueEntry::of::<find::ListFiles>(),
    CatalogueEntry::of::<find::Search>(),
    CatalogueEntry::of::<preview::OpenPreview>(),
    CatalogueEntry::of::<versions::Diff>(),
    CatalogueEntry::of::<versions::Snapshot>(),
    CatalogueEntry::of::<versions::Rollback>(),
];

const INTRODUCTION: &str =
    "These tools work in a sandbox, not on the user's machine. Relative paths start at its work folder";
const WHO_DECIDES: &str = "Only the operator can change its image, network and limits.";

const DEFAULT_CAP: usize = 32 * 1024;
const MIN_CAP: ByteSize = ByteSize::kib(4);
const MAX_CAP: ByteSize = ByteSize::mib(8);
/// The part of the cap that is reserved for the sentences around a result's body.
const FRAMING_BYTES: usize = 1024;

/// Lets a model work in one sandbox. Clones share its processes, previews and versions.
///
/// No argument of any tool changes the sandbox's image, user, mounts, network or limits, or reaches
/// the host's files.
#[derive(Clone)]
pub struct Tools {
    pub(crate) shared: Arc<SharedState>,
    /// The most bytes in a result.
    cap: usize,
}

pub(crate) struct SharedState {
    sandbox: Sandbox,
    network: Network,
    /// The shell for the model's command lines.
    pub(crate) shell: Shell,
    /// The work folder's versions, or the reason why it cannot have any.
    pub(crate) versions: Result<versions::Versions, String>,
    pub(crate) processes: background::BackgroundProcesses,
    pub(crate) interpreter: Interpreter,
    pub(crate) previews: preview::Previews,
    /// Models make calls in parallel, and two edits of one file must both last.
    pub(crate) edit_lock: tokio::sync::Mutex<()>,
}

/// What a tool says to the model.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ToolOutput {
    /// The outcome in words, or what went wrong and what to try.
    pub text: String,
    /// Whether the tool failed. A command that ran and failed is an outcome, not an error.
    pub is_error: bool,
    /// The first of the [`images`](Self::images).
    pub image: Option<ToolImage>,
    /// The picture that `read_file` has read or the charts that `run_code` has drawn, to be shown beside the text. The
    /// output cap does not count them.
    pub images: Vec<ToolImage>,
}

impl Tools {
    /// Tools for `sandbox`. For `diff`, `snapshot` and `rollback`, this copies its work folder to the
    /// host, where versions of it are kept until the tools are dropped.
    ///
    /// Those three are left out if the work folder is a mount, or is too large for a workspace.
    pub async fn new(sandbox: &Sandbox) -> Result<Self> {
        let checkout = match temporary_checkout(sandbox).await {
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
        let info = sandbox.info().await?;
        let shared = SharedState {
            sandbox: sandbox.clone(),
            network: info.network,
            shell: commands::choose_shell(sandbox, info.shell).await?,
            versions,
            processes: background::BackgroundProcesses::default(),
            interpreter: Interpreter::new(sandbox),
            previews: preview::Previews::default(),
            edit_lock: tokio::sync::Mutex::default(),
        };
        Ok(Self {
            shared: Arc::new(shared),
            cap: DEFAULT_CAP,
        })
    }

    /// Keeps each result within `cap`, from 4 KiB to 8 MiB. The default is 32 KiB.
    pub fn output_cap(self, cap: ByteSize) -> Result<Self> {
        match usize::try_from(cap.as_u64()) {
            Ok(bytes) if (MIN_CAP..=MAX_CAP).contains(&cap) => Ok(Self { cap: bytes, ..self }),
            _ => Err(invalid(format!(
                "a tool's output cap must be from {MIN_CAP} to {MAX_CAP}"
            ))),
        }
    }

    /// The tools that work on this sandbox's backend.
    pub fn definitions(&self) -> Vec<ToolDefinition> {
        self.offered()
            .map(|entry| entry.define(Some(&self.shared.network)))
            .collect()
    }

    /// A few sentences on the sandbox, for the model's system prompt.
    pub fn instructions(&self) -> String {
        let network = describe_network(&self.shared.network);
        let programs = if self.sandbox().capabilities().supports(Capability::NativePrograms) {
            &format!(
                " Commands run in {}.",
                self.shared.shell.argv().first().map_or("", String::as_str)
            )
        } else {
            " Its shell has the usual text and file commands built in, and it runs no native programs such as python or git."
        };
        let versions = match self.shared.versions {
            Ok(_) => " Each change to the work folder is saved as a version, to which `rollback` can return.",
            Err(_) => "",
        };
        format!(
            "{INTRODUCTION}, {}.{network}{programs}{versions} {WHO_DECIDES}",
            self.sandbox().workdir()
        )
    }

    /// Runs the tool `name`. `arguments` is an object, or a string of JSON that holds one.
    ///
    /// Whatever goes wrong is told to the model. Dropping the future kills the call's command.
    pub async fn call(&self, name: &str, arguments: Value) -> ToolOutput {
        let refresh_notice = match &self.shared.versions {
            Ok(versions) => versions.refresh_if_requested(&self.shared.edit_lock).await,
            Err(_) => versions::RefreshNotice::default(),
        };
        let result = self.dispatch(name, arguments, refresh_notice.has_changed_files).await;
        let is_error = result.is_err();
        let Reply { text, images } = result.unwrap_or_else(|error| text::explain_error(&error).into());
        ToolOutput {
            text: text::truncate_middle(text + &refresh_notice.text, self.cap),
            is_error,
            image: images.first().cloned(),
            images,
        }
    }

    async fn dispatch(&self, name: &str, arguments: Value, has_new_files: bool) -> Result<Reply> {
        let Some(entry) = CATALOGUE.iter().find(|entry| entry.name == name) else {
            return Err(self.refusal(name, "there is no such tool"));
        };
        if let Some(reason) = self.unmet_requirement(entry.requirement) {
            return Err(self.refusal(name, &reason));
        }
        // The model made this call from what it knew of the old files, and could overwrite the user's newer ones.
        if has_new_files && entry.is_destructive() {
            let error = Error::new(
                ErrorKind::Conflict,
                "the call was not made, since files have just changed",
            );
            return Err(error.with_fix("read the files named below if they bear on it, and call it again"));
        }
        (entry.run)(self, arguments).await
    }

    fn offered(&self) -> impl Iterator<Item = &CatalogueEntry> {
        CATALOGUE
            .iter()
            .filter(|entry| self.unmet_requirement(entry.requirement).is_none())
    }

    /// Why this sandbox does not meet `requirement`, or `None` if it does.
    fn unmet_requirement(&self, requirement: Requirement) -> Option<String> {
        match requirement {
            Requirement::Capabilities(needed) => {
                let missing = needed
                    .iter()
                    .find(|one| !self.sandbox().capabilities().supports(**one))?;
                Some(format!(
                    "it needs the capability `{missing}`, which the backend `{}` lacks",
                    self.sandbox().id().backend()
                ))
            }
            Requirement::Versions => self.shared.versions.as_ref().err().cloned(),
            Requirement::Nothing => None,
        }
    }

    fn refusal(&self, name: &str, reason: &str) -> Error {
        let offered: Vec<_> = self.offered().map(|entry| entry.name).collect();
        invalid(format!("{name:?} cannot be called: {reason}")).with_fix(format!("use one of {}", offered.join(", ")))
    }

    pub(crate) fn sandbox(&self) -> &Sandbox {
        &self.shared.sandbox
    }

    pub(crate) fn files(&self) -> Files {
        self.sandbox().files()
    }

    pub(crate) fn max_body_bytes(&self) -> usize {
        self.cap - FRAMING_BYTES
    }
}

fn describe_network(network: &Network) -> String {
    match network {
        Network::None => " It has no network, so nothing can be downloaded.".to_owned(),
        Network::Allow(rules) => format!(" Its network reaches only: {}.", rules.join(", ")),
        _ => " It can reach the internet.".to_owned(),
    }
}

/// What [`Tools::instructions`] can say of a sandbox that has not started yet. `network` is `None` if it is unknown.
pub fn instructions_before_start(network: Option<&Network>) -> String {
    format!(
        "{INTRODUCTION}.{} {WHO_DECIDES}",
        network.map(describe_network).unwrap_or_default()
    )
}

/// Every tool, for a sandbox that has not started yet. One that turns out not to work is refused by name.
pub fn definitions_before_start(network: Option<&Network>) -> Vec<ToolDefinition> {
    CATALOGUE.iter().map(|entry| entry.define(network)).collect()
}

/// Whether any sandbox has a tool of this name.
pub fn is_tool(name: &str) -> bool {
    CATALOGUE.iter().any(|entry| entry.name == name)
}

impl std::fmt::Debug for Tools {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Tools").field(self.sandbox().id()).finish()
    }
}
