//! Starts a command under its supervisor, `supervise.pl`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandkit_core::driver::{ExecMode, ExecRequest, Execution, Stdin};
use sandkit_core::internal::run_to_completion;
use sandkit_core::{ErrorKind, ProcessId, Result, Streamed};
use sandkit_support::CleanupGuard;

use super::control::{SupervisorRequest, supervisor_tag};
use super::frames::FrameReader;
use super::output::{OutputReader, ReadMode};
use super::payload::{PERL, ScriptParams};
use super::source::Script;
use super::transport::{StdinMode, cleanup_guard};
use super::{SupervisedDriver, unsupported};

const RANDOM_DIGITS_IN_ID: usize = 12;
/// How often a kill is retried while the sandbox is paused. Nobody waits for the kill, so this can be slow.
const KILL_RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The options of a command that an `ExecRequest` cannot express.
pub(super) struct RunOptions {
    /// Replaces the request's stdin.
    pub(super) stdin: Option<Streamed<Bytes>>,
    /// Runs this script, with the request's `argv` as its arguments. Such a command is *hidden*: it is not listed.
    pub(super) script: Option<Script>,
    pub(super) on_drop: OnDrop,
}

impl RunOptions {
    pub(super) const USER_COMMAND: Self = Self {
        stdin: None,
        script: None,
        on_drop: OnDrop::KillAfter(Duration::ZERO),
    };
}

/// What becomes of a command whose output is dropped before its exit. A command in `ExecMode::Start` is never killed.
#[derive(Clone, Copy)]
pub(super) enum OnDrop {
    KillAfter(Duration),
    LetFinish,
}

/// Where a command's stdin comes from.
enum StdinSource {
    /// All of the data travels with the script's parameters.
    Data(Streamed<Bytes>),
    /// The supervisor's own stdin, which the client writes to later.
    Open,
    Closed,
}

impl StdinSource {
    fn new(stdin: &Stdin) -> Result<Self> {
        match stdin {
            Stdin::Data(data) => Ok(Self::Data(stream::iter([Ok(data.clone())]).boxed())),
            Stdin::Open => Ok(Self::Open),
            Stdin::Closed => Ok(Self::Closed),
            _ => Err(unsupported("this kind of stdin")),
        }
    }
}

impl SupervisedDriver {
    /// Starts a command, and returns once its supervisor has answered.
    pub(super) async fn run_command(&self, request: ExecRequest, options: RunOptions) -> Result<Execution> {
        let stdin = match options.stdin {
            Some(data) => StdinSource::Data(data),
            None => StdinSource::new(&request.stdin)?,
        };
        let id = new_process_id()?;
        let params = self
            .supervisor_params(&id, &request)
            .with_flag("runs_script", options.script.is_some());
        let (params, stdin_data, stdin_mode) = match stdin {
            StdinSource::Data(data) => (params.with("stdin", "data"), Some(data), StdinMode::Closed),
            StdinSource::Open => (params.with("stdin", "open"), None, StdinMode::Open),
            StdinSource::Closed => (params.with("stdin", "closed"), None, StdinMode::Closed),
        };
        let mut payload = params.pack(&self.transport, stdin_data).await?;
        payload.command_script = options.script;

        let program = match options.script {
            Some(_) => PERL.into(),
            None => String::from_utf8_lossy(request.argv.first().map_or(&[], Vec::as_slice)),
        };
        tracing::debug!(sandbox = %self.defaults.id, process = %id, ?program, "starting a command");
        let mut reader = OutputReader::new(self.clone(), id.clone(), ReadMode::Lossless);
        reader.cleanup = self.guard_for_dropped_output(&id, request.mode, options.on_drop);
        let transport = self.transport.clone();
        // The start runs to completion even if the caller is cancelled, since a kill that overtook it would find
        // nothing.
        run_to_completion(async move {
            let tag = supervisor_tag(&id);
            let start_result = payload.start(&*transport, Script::Supervise, &tag, stdin_mode).await;
            reader.read_after_start(start_result.map(FrameReader::new)).await
        })
        .await
    }

    /// The parameters of `supervise.pl`, except `runs_script` and `stdin`.
    fn supervisor_params(&self, id: &ProcessId, request: &ExecRequest) -> ScriptParams {
        // The script keeps the last value of each name, so the request's variables win.
        let variables = self.defaults.env.iter().chain(&request.env);
        let mut params = ScriptParams::new()
            .with("id", id.as_str())
            .with_all("argv", &request.argv)
            .with("cwd", &request.cwd)
            .with_all("env", variables.flat_map(|(name, value)| [name, value]))
            .with("user", request.user.as_ref().unwrap_or(&self.defaults.user))
            .with_flag("may_escalate", self.defaults.privilege_escalation)
            .with("window", self.transport.limits().output_window.to_string())
            // A "tied" command has a client that reads it to the end, so the supervisor need not remember it for long.
            .with_flag("tied", request.mode != ExecMode::Start);
        if let Some(timeout) = request.timeout {
            params = params.with("timeout", timeout.as_secs_f64().to_string());
        }
        if let Some(size) = &request.terminal {
            params = params.with_all("terminal", [size.columns.to_string(), size.rows.to_string()]);
        }
        params
    }

    /// The clean-up for output that is dropped before the command's exit, if one is needed.
    fn guard_for_dropped_output(&self, id: &ProcessId, mode: ExecMode, on_drop: OnDrop) -> Option<CleanupGuard> {
        let driver = self.clone();
        let id = id.clone();
        if let OnDrop::KillAfter(grace) = on_drop
            && mode != ExecMode::Start
        {
            return Some(cleanup_guard(
                &self.transport,
                "kill the abandoned command",
                async move {
                    tokio::time::sleep(grace).await;
                    driver.kill_when_not_paused(&id).await
                },
            ));
        }
        if self.transport.limits().output_window == 0 {
            return None;
        }
        // Without a release, the command would block, waiting for this client to ask for the next window.
        let release = async move { driver.call_supervisor(&id, SupervisorRequest::Release).await };
        Some(cleanup_guard(&self.transport, "let the command run unread", release))
    }

    async fn kill_when_not_paused(&self, id: &ProcessId) -> Result<()> {
        loop {
            match self.call_supervisor(id, SupervisorRequest::Kill).await {
                Err(error) if error.kind() == ErrorKind::Paused => tokio::time::sleep(KILL_RETRY_INTERVAL).await,
                killed => return killed,
            }
        }
    }
}

/// A new id in hex. The time comes first, so that ids sort by age.
fn new_process_id() -> Result<ProcessId> {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let millis = since_epoch.as_millis();
    let random = &crate::random_name()?[..RANDOM_DIGITS_IN_ID];
    Ok(ProcessId::new(format!("{millis:012x}{random}")))
}
