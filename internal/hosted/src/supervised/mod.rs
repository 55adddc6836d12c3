//! Commands, files and ports that behave as on every other backend, on a service that can only start a program.
//!
//! Each command runs under a supervisor written in Perl, which every Debian and Ubuntu image has. The script travels
//! with the request, so nothing is installed. The supervisor is a subreaper, and so can kill the command's whole
//! process tree. It reports how the main process ended, and keeps a log of the output from which a cut stream resumes.
//! `docs/internals/supervisor.md` has the protocol.
//!
//! | Module | Job |
//! |---|---|
//! | `driver` | Maps each `SandboxDriver` call to one of the modules below |
//! | `exec`, `control`, `output` | Start a command; send it requests and stdin; read its output |
//! | `files`, `ports`, `mirror` | Run a script as a hidden command to change or watch files, reach a port, or copy a sandbox |
//! | `source`, `scripts` | Join the Perl files of each script; run a script as a command |
//! | `payload`, `staging` | Get parameters and stdin to a script, in the request or through a file |
//! | `frames`, `base64_output` | Encode and decode what the scripts read and print |
//! | `transport` | The trait through which all of the above reaches the service |

mod base64_output;
mod control;
mod driver;
mod exec;
mod files;
mod frames;
mod mirror;
mod output;
mod payload;
mod ports;
mod scan;
mod scripts;
mod source;
pub(crate) mod staging;
#[cfg(test)]
mod tests;
mod transport;

use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use frames::FrameReader;
use payload::ScriptParams;
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo};
use source::Script;
pub use transport::{ProgramEvent, ProgramRequest, SandboxTransport, TransportLimits};
use transport::{StdinMode, cleanup_guard, random_tag};

/// What [`SupervisedDriver::prepare`] needs to know besides the sandbox's defaults.
#[derive(Default)]
pub struct PrepareOptions {
    /// The descriptor to write inside the sandbox, and so into its snapshots.
    pub descriptor_json: String,
    /// Whether the sandbox was restored with running processes, whose state files must be kept.
    pub has_processes: bool,
    /// Whether restored files are given to the sandbox's user.
    pub flatten_owners: bool,
}

/// Hides the descriptor, which holds variables.
impl std::fmt::Debug for PrepareOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PrepareOptions")
            .field("has_processes", &self.has_processes)
            .field("flatten_owners", &self.flatten_owners)
            .finish_non_exhaustive()
    }
}

/// A sandbox driver for commands, files and ports. A backend wraps it to add lifetime, network and snapshots.
#[derive(Clone)]
pub struct SupervisedDriver {
    transport: Arc<dyn SandboxTransport>,
    defaults: Arc<SandboxInfo>,
}

impl SupervisedDriver {
    /// A driver whose commands get the user, variables and privileges in `defaults`.
    pub fn new(transport: Arc<dyn SandboxTransport>, defaults: SandboxInfo) -> Self {
        Self {
            transport,
            defaults: Arc::new(defaults),
        }
    }

    /// Makes a new sandbox usable: checks its user, makes the work folder and the home, and writes the descriptor.
    pub async fn prepare(&self, options: PrepareOptions) -> Result<()> {
        let started = Instant::now();
        let params = ScriptParams::new()
            .with("user", &self.defaults.user)
            .with("workdir", &self.defaults.workdir)
            .with("descriptor", options.descriptor_json)
            .with_flag("has_processes", options.has_processes)
            .with_flag("flatten", options.flatten_owners);
        self.start_script(Script::Prepare, params).await?.reply().await?;
        tracing::debug!(sandbox = %self.defaults.id, elapsed = ?started.elapsed(), "prepared the sandbox");
        Ok(())
    }

    /// Reads the descriptor that [`prepare`](Self::prepare) last wrote. The workload may have edited it since.
    pub async fn read_descriptor(&self) -> Result<Bytes> {
        // Without parameters, the script only prints the descriptor.
        self.start_script(Script::Prepare, ScriptParams::new())
            .await?
            .reply()
            .await
    }

    /// Starts a script as root, with no stdin and no supervisor. Dropping the reader before the end kills the script.
    async fn start_script(&self, script: Script, params: ScriptParams) -> Result<FrameReader> {
        let transport = Arc::clone(&self.transport);
        let tag = random_tag()?;
        let payload = params.pack(&transport, None).await?;
        let events = payload.start(&*transport, script, &tag, StdinMode::Closed).await?;
        let kill = async move { transport.kill_program(&tag).await };
        let kill_on_drop = cleanup_guard(&self.transport, "kill the abandoned script", kill);
        Ok(FrameReader::new(events).with_cleanup(kill_on_drop))
    }
}

impl std::fmt::Debug for SupervisedDriver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SupervisedDriver").field(&self.defaults.id).finish()
    }
}

/// The error for a variant of one of sandkit-core's enums that is newer than this crate.
fn unsupported(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("a service cannot take {what}"))
}
