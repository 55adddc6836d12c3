//! Commands that run in the background, and shell sessions.

use std::sync::Arc;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sandkit::{Error, ErrorKind, Ready, Result, Signal, TerminalSize};
use serde::Deserialize;

use crate::arguments::{CommandArgument, Data};
use crate::call::Call;
use crate::runtime::{Local, Runtime};
use crate::settings::{DurationText, parse};
use crate::stream::Stream;
use crate::values::{Raised, convert};

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Process {
    handle: Local<Arc<sandkit::Process>>,
    #[pyo3(get)]
    id: String,
    #[pyo3(get)]
    pid: Option<u32>,
}

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Session(Local<sandkit::Session>);

convert! { |value, py|
    Process => value.into_bound_py_any(py),
    Session => value.into_bound_py_any(py),
    Stream => value.into_bound_py_any(py),
}

#[derive(Deserialize)]
struct Readiness {
    port: Option<u16>,
    path: Option<String>,
    status: Option<u16>,
    output: Option<String>,
    timeout: DurationText,
}

impl Readiness {
    fn into_ready(self) -> Result<Ready> {
        let ready = match (self.port, self.path, self.status, self.output) {
            (Some(port), None, None, None) => Ready::port(port),
            (Some(port), Some(path), status, None) => Ready::http(port, path, status.unwrap_or(200)),
            (None, None, None, Some(text)) => Ready::output(text),
            _ => {
                let message = "wait for a `port`, for a `port` with a `path` and any `status`, or for some `output`";
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        };
        Ok(ready.timeout(self.timeout.0))
    }
}

impl Process {
    pub(crate) fn new(process: sandkit::Process) -> Result<Self> {
        Ok(Self {
            id: process.id().to_string(),
            pid: process.pid(),
            handle: Local::new(Arc::new(process))?,
        })
    }
}

/// Wraps what a sandbox's or a session's `stream` returns.
pub(crate) fn streamed((process, events): (sandkit::Process, sandkit::Events)) -> Result<(Process, Stream)> {
    Ok((Process::new(process)?, Stream::new(events)?))
}

#[pymethods]
impl Process {
    fn output(&self, offset: Option<u64>) -> Result<Stream, Raised> {
        let process = self.handle.get()?;
        let _context = Runtime::current()?.tokio.enter();
        let events = offset.map_or_else(|| process.output(), |offset| process.output_from(offset));
        Ok(Stream::new(events)?)
    }

    fn release_output(&self) -> Result<(), Raised> {
        let process = self.handle.get()?;
        let _context = Runtime::current()?.tokio.enter();
        process.release_output();
        Ok(())
    }

    fn wait(&self) -> Result<Call, Raised> {
        self.handle.call(|process| async move { process.wait().await })
    }

    fn wait_ready(&self, readiness: &str) -> Result<Call, Raised> {
        let ready = parse::<Readiness>(readiness)?.into_ready()?;
        self.handle
            .call(|process| async move { process.wait_ready(ready).await })
    }

    fn write(&self, data: Data) -> Result<Call, Raised> {
        self.handle.call(|process| async move { process.write(data.0).await })
    }

    fn close_stdin(&self) -> Result<Call, Raised> {
        self.handle.call(|process| async move { process.close_stdin().await })
    }

    fn resize(&self, columns: u16, rows: u16) -> Result<Call, Raised> {
        let size = TerminalSize::new(columns, rows);
        self.handle.call(|process| async move { process.resize(size).await })
    }

    fn signal(&self, name: &str) -> Result<Call, Raised> {
        let unknown = || Error::new(ErrorKind::InvalidInput, format!("{name:?} is not a signal"));
        let signal = Signal::from_name(name).ok_or_else(unknown)?;
        self.handle.call(|process| async move { process.signal(signal).await })
    }

    fn kill(&self) -> Result<Call, Raised> {
        self.handle.call(|process| async move { process.kill().await })
    }
}

impl Session {
    pub(crate) fn new(session: sandkit::Session) -> Result<Self> {
        Local::new(session).map(Self)
    }
}

#[pymethods]
impl Session {
    /// Whether this process opened the session, and is not a forked child of the one that did.
    fn is_owner(&self) -> bool {
        self.0.get().is_ok()
    }

    fn exec(&self, command: CommandArgument) -> Result<Call, Raised> {
        self.0.call(|session| async move { session.exec(command.0).await })
    }

    fn stream(&self, command: CommandArgument) -> Result<Call, Raised> {
        self.0
            .call(|session| async move { streamed(session.stream(command.0).await?) })
    }

    fn close(&self) -> Result<Call, Raised> {
        self.0.call(|session| async move { session.close().await })
    }
}
