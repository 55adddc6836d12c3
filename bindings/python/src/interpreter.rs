//! A sandbox's code interpreter, and its contexts.

use std::collections::BTreeMap;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sandkit::interpreter::{self, Cell, CellError, CellEvent, CellOutcome, CellResult, ContextOptions, Execution};
use sandkit::{ByteSize, GuestPath, Result};
use serde::Deserialize;

use crate::arguments::Word;
use crate::call::Call;
use crate::runtime::Local;
use crate::settings::{DurationText, parse};
use crate::stream::Stream;
use crate::values::{Converted, Raised, ToPython, convert, record};

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Interpreter(Local<interpreter::Interpreter>);

#[pyclass(frozen, module = "sandkit._native")]
pub(crate) struct Context {
    handle: Local<interpreter::Context>,
    #[pyo3(get)]
    id: String,
    #[pyo3(get)]
    language: String,
    #[pyo3(get)]
    is_jupyter: bool,
    cwd: GuestPath,
}

convert! { |value, py|
    Context => value.into_bound_py_any(py),
    CellError => record!(py, CellError { name: value.name, value: value.value, traceback: value.traceback }),
    CellResult => record!(py, CellResult { is_main: value.is_main, formats: value.formats, left_out: value.left_out }),
    Execution => record!(py, Execution {
        outcome: value.outcome.name().to_owned(),
        kernel_exit: match value.outcome {
            CellOutcome::KernelDied(outcome) => Some(sandkit::Exit::new(outcome, value.duration)),
            _ => None,
        },
        duration: value.duration,
        count: value.count,
        stdout: value.stdout,
        stderr: value.stderr,
        results: value.results,
        error: value.error,
        dropped_bytes: value.dropped_bytes,
        dropped_results: value.dropped_results,
        is_state_lost: value.is_state_lost,
    }),
}

impl Interpreter {
    pub(crate) fn new(sandbox: &sandkit::Sandbox) -> Result<Self> {
        Local::new(interpreter::Interpreter::new(sandbox)).map(Self)
    }
}

#[pymethods]
impl Interpreter {
    fn default_context(&self, language: String) -> Result<Call, Raised> {
        self.0
            .call(|interpreter| async move { Context::new(interpreter.default_context(&language).await?) })
    }

    fn create_context(
        &self,
        language: String,
        cwd: Option<Word>,
        env: BTreeMap<String, String>,
    ) -> Result<Call, Raised> {
        let mut options = cwd
            .into_iter()
            .fold(ContextOptions::new().language(language), ContextOptions::cwd);
        for (name, value) in env {
            options = options.env(name, value);
        }
        self.0
            .call(|interpreter| async move { Context::new(interpreter.create_context(options).await?) })
    }

    fn open_context(&self, id: String) -> Result<Call, Raised> {
        self.0
            .call(|interpreter| async move { Context::new(interpreter.open_context(&id).await?) })
    }

    fn contexts(&self) -> Result<Call, Raised> {
        self.0.call(|interpreter| async move {
            let contexts = interpreter.contexts().await?;
            contexts.into_iter().map(Context::new).collect::<Result<Vec<_>>>()
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CellSettings {
    timeout: Option<DurationText>,
    env: Option<BTreeMap<String, String>>,
    output_cap: Option<ByteSize>,
}

impl Context {
    fn new(context: interpreter::Context) -> Result<Self> {
        Ok(Self {
            id: context.id().to_owned(),
            language: context.language().to_owned(),
            is_jupyter: context.is_jupyter(),
            cwd: context.cwd().clone(),
            handle: Local::new(context)?,
        })
    }
}

#[pymethods]
impl Context {
    #[getter]
    fn cwd<'py>(&self, py: Python<'py>) -> Converted<'py> {
        self.cwd.clone().to_python(py)
    }

    /// A stream of the cell's output, each item under the name of its callback, and then of its `Execution`.
    fn run(&self, code: String, settings: &str) -> Result<Stream, Raised> {
        let settings: CellSettings = parse(settings)?;
        let mut cell = match settings.timeout {
            Some(DurationText(limit)) => Cell::new(code).timeout(limit),
            None => Cell::new(code).no_timeout(),
        };
        cell = settings.output_cap.into_iter().fold(cell, Cell::output_cap);
        for (name, value) in settings.env.unwrap_or_default() {
            cell = cell.env(name, value);
        }
        let context = self.handle.get()?.clone();
        Ok(Stream::reporting(|reporter| async move {
            let report = |event: &CellEvent| match event {
                CellEvent::Stdout(text) => reporter.report(("on_stdout".to_owned(), text.clone())),
                CellEvent::Stderr(text) => reporter.report(("on_stderr".to_owned(), text.clone())),
                CellEvent::Result(result) => reporter.report(("on_result".to_owned(), result.clone())),
                _ => {}
            };
            context.stream(cell).await?.into_execution(report).await
        })?)
    }

    fn restart(&self) -> Result<Call, Raised> {
        self.handle.call(|context| async move { context.restart().await })
    }

    fn close(&self) -> Result<Call, Raised> {
        self.handle.call(|context| async move { context.close().await })
    }
}
