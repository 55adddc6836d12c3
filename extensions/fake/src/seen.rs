//! What a test reads back: the commands, file calls and sandboxes that the fake has seen.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use sandkit_core::{EndCause, GuestPath, SandboxId, SandboxInfo, Spec};
use sandkit_memfs::tree::{Content, LastLink};

use crate::Operation;
use crate::state::SharedState;

/// A command that the code under test sent. `Debug` shows the line, but no input and no variable.
#[derive(Clone)]
#[non_exhaustive]
pub struct SeenCommand {
    /// The sandbox that got the command.
    pub sandbox: SandboxId,
    /// The text that rules match. A shell line and a session's line are as they were written. A program and its
    /// arguments are joined by spaces, with single quotes around a word that a shell would need them for.
    pub line: String,
    /// The program and its arguments, or `None` for a shell line.
    pub argv: Option<Vec<String>>,
    /// The absolute folder to run in.
    pub cwd: GuestPath,
    /// The variables of the image, the spec and the command. A secret has its placeholder.
    pub env: BTreeMap<String, String>,
    /// Who runs the command.
    pub user: String,
    /// The input, with whatever has been written to the process since its start.
    pub stdin: Vec<u8>,
    /// The time limit, with its default resolved.
    pub timeout: Option<Duration>,
    /// Whether the command came through a session.
    pub is_in_session: bool,
}

impl fmt::Debug for SeenCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SeenCommand")
            .field("sandbox", &self.sandbox)
            .field("line", &self.line)
            .field("cwd", &self.cwd)
            .finish_non_exhaustive()
    }
}

/// A file call that the code under test made.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileCall {
    /// The sandbox that got the call.
    pub sandbox: SandboxId,
    /// The kind of call.
    pub operation: Operation,
    /// The absolute path.
    pub path: GuestPath,
    /// The absolute target of a rename.
    pub to: Option<GuestPath>,
}

/// A test's view of a sandbox, which stays usable after the sandbox has ended. The view does not keep the sandbox
/// alive, and its calls are neither recorded nor failed by faults.
#[derive(Clone)]
pub struct SeenSandbox(pub(crate) Arc<SharedState>);

impl SeenSandbox {
    /// The sandbox's id.
    pub fn id(&self) -> &SandboxId {
        &self.0.id
    }

    /// The spec from which the sandbox was spawned. A clone's spec has the settings that it inherited.
    pub fn spec(&self) -> &Spec {
        &self.0.spec
    }

    /// The sandbox's latest settings and state.
    pub fn info(&self) -> SandboxInfo {
        self.0.lock().info.clone()
    }

    /// Why the sandbox ended, or `None` while it is alive. A sandbox that was dropped without a teardown has
    /// [`EndCause::OwnerGone`].
    pub fn end_cause(&self) -> Option<EndCause> {
        self.0.lock().end_cause
    }

    /// A file's content, or `None` if no file is there. A relative path starts at the work folder.
    pub fn read(&self, path: impl Into<GuestPath>) -> Option<Vec<u8>> {
        let state = self.0.lock();
        let path = state.info.workdir.join(path);
        match &state.tree.get(path.as_bytes(), LastLink::Follow).ok()?.content {
            Content::File(data) => Some(data.to_vec()),
            _ => None,
        }
    }

    /// Like [`read`](Self::read), as text, with U+FFFD for bytes that are not UTF-8.
    pub fn read_text(&self, path: impl Into<GuestPath>) -> Option<String> {
        self.read(path).map(|data| String::from_utf8_lossy(&data).into_owned())
    }

    /// Makes the sandbox die. Its running commands and all later calls fail as
    /// [`Gone`](sandkit_core::ErrorKind::Gone), with `cause`.
    pub fn end(&self, cause: EndCause) {
        self.0.update(|state| state.end(cause));
    }
}

impl fmt::Debug for SeenSandbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SeenSandbox").field(self.id()).finish()
    }
}

/// Everything that a fake has seen, oldest first.
#[derive(Default)]
pub(crate) struct Seen {
    pub(crate) specs: Vec<Spec>,
    pub(crate) sandboxes: Vec<SeenSandbox>,
    pub(crate) commands: Vec<SeenCommand>,
    pub(crate) unmatched_lines: Vec<String>,
    pub(crate) file_calls: Vec<FileCall>,
}
