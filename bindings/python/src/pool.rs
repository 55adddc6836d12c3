//! A pool of ready sandboxes.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sandkit::internal::{append_to_tail, as_predicate, quote_output};
use sandkit::{Command, Error, ErrorKind, PoolOptions, Result};
use serde::Deserialize;

use crate::arguments::CommandArgument;
use crate::call::Call;
use crate::cleanup::Cleanup;
use crate::runtime::Local;
use crate::sandbox::Sandbox;
use crate::settings::{DurationText, parse, parse_spec};
use crate::values::{Raised, convert};

#[derive(Deserialize)]
struct Settings {
    size: usize,
    check_every: Option<DurationText>,
    idle: Option<DurationText>,
}

/// Also says whether the pool's sandboxes are detached.
pub(crate) fn options(
    spec: &str,
    settings: &str,
    prepare: Option<CommandArgument>,
    check: Option<CommandArgument>,
) -> Result<(PoolOptions, bool)> {
    let (spec, settings): (_, Settings) = (parse_spec(spec)?, parse(settings)?);
    let is_detached = spec.is_detached();
    let mut options = PoolOptions::new(spec, settings.size);
    if let Some(CommandArgument(command)) = prepare {
        options = options.prepare(move |sandbox| run_preparation(sandbox, command.clone()));
    }
    if let Some(CommandArgument(command)) = check {
        options = options.check(command);
    }
    if let Some(DurationText(interval)) = settings.check_every {
        options = options.check_every(interval);
    }
    if let Some(DurationText(limit)) = settings.idle {
        options = options.idle(limit);
    }
    Ok((options, is_detached))
}

async fn run_preparation(sandbox: sandkit::Sandbox, command: Command) -> Result<()> {
    let output = sandbox.exec(command).await?;
    if output.success() {
        return Ok(());
    }
    let mut tail = Vec::new();
    append_to_tail(&mut tail, &output.stdout);
    append_to_tail(&mut tail, &output.stderr);
    let (ending, said) = (as_predicate(output.outcome), quote_output(&tail));
    let message = format!("the pool's `prepare` command {ending}{said}");
    Err(Error::new(ErrorKind::HookFailed, message))
}

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Pool {
    handle: Local<sandkit::Pool>,
    are_sandboxes_detached: bool,
    cleanup: Cleanup,
}

convert! { |value, py| Pool => value.into_bound_py_any(py), }

impl Pool {
    pub(crate) fn new(pool: sandkit::Pool, are_sandboxes_detached: bool) -> Result<Self> {
        Ok(Self {
            handle: Local::new(pool.clone())?,
            are_sandboxes_detached,
            cleanup: Cleanup::new("shut the pool down", async move { pool.shutdown().await })?,
        })
    }
}

#[pymethods]
impl Pool {
    fn is_owner(&self) -> bool {
        self.cleanup.is_armed()
    }

    fn ready(&self) -> Result<usize, Raised> {
        Ok(self.handle.get()?.ready())
    }

    fn take(&self) -> Result<Call, Raised> {
        let is_detached = self.are_sandboxes_detached;
        self.handle
            .call(|pool| async move { Sandbox::spawned(pool.take().await?, is_detached) })
    }

    fn fill(&self) -> Result<Call, Raised> {
        self.handle.call(|pool| async move { pool.fill().await })
    }

    fn shutdown(&self) -> Result<Call, Raised> {
        let pool = self.handle.get()?.clone();
        self.cleanup.disarm();
        Ok(Call::start_cleanup(async move { pool.shutdown().await })?)
    }
}
