//! Turns results and errors into the Python classes in `sandkit._results` and `sandkit._errors`.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::{Duration, SystemTime};

use heck::ToSnakeCase;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList};
use pyo3::{IntoPyObjectExt, intern};
use sandkit::build::BuildReport;
use sandkit::{
    ArchiveInfo, ByteSize, Bytes, Caveat, Difference, Entry, Error, Event, Exit, GuestPath, ImageInfo, Metadata,
    Network, Outcome, Output, ProcessId, ProcessInfo, ProcessUsage, SandboxId, SandboxInfo, SnapshotId, SnapshotInfo,
    Transfer, Usage, VolumeInfo, WatchEvent,
};

pub(crate) type Converted<'py> = PyResult<Bound<'py, PyAny>>;

/// A result that a thread of the runtime can hold, and a Python thread can convert.
pub(crate) trait ToPython: Send + 'static {
    fn to_python(self, py: Python<'_>) -> Converted<'_>;
}

/// Any result.
pub(crate) struct Value(Box<dyn for<'py> FnOnce(Python<'py>) -> Converted<'py> + Send>);

impl Value {
    pub(crate) fn new(value: impl ToPython) -> Self {
        Self(Box::new(move |py| value.to_python(py)))
    }
}

/// An exception that a method raises. It lets `?` take both Python's errors and sandkit's.
pub(crate) struct Raised(PyErr);

impl From<PyErr> for Raised {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Raised> for PyErr {
    fn from(raised: Raised) -> Self {
        raised.0
    }
}

impl From<Error> for Raised {
    fn from(error: Error) -> Self {
        let fields = (
            name_of(error.kind()),
            error.to_string(),
            error.fix().map(str::to_owned),
            error.backend().map(str::to_owned),
            error.end_cause().map(name_of),
            error.is_retry_safe(),
        );
        Python::attach(|py| {
            let make = || {
                let (kind, text, fix, backend, end_cause, is_retry_safe) = fields;
                let path = error.path().cloned().to_python(py)?;
                let arguments = (kind, text, fix, path, backend, end_cause, is_retry_safe);
                py.import("sandkit._errors")?.call_method1("make_error", arguments)
            };
            Self(make().map_or_else(|failure| failure, PyErr::from_value))
        })
    }
}

/// A variant's name in snake case, such as `not_found`.
pub(crate) fn name_of(variant: impl Debug) -> String {
    format!("{variant:?}").to_snake_case()
}

/// Implements [`ToPython`] for each type, as the expression that follows it.
macro_rules! convert {
    (|$value:ident, $py:ident| $($type:ty => $conversion:expr,)+) => {
        $(impl $crate::values::ToPython for $type {
            fn to_python(self, $py: pyo3::Python<'_>) -> $crate::values::Converted<'_> {
                let $value = self;
                $conversion
            }
        })+
    };
}
pub(crate) use convert;

/// Makes an instance of the dataclass `$class` of `sandkit._results`.
macro_rules! record {
    ($py:ident, $class:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        let fields = pyo3::types::PyDict::new($py);
        $(fields.set_item(pyo3::intern!($py, stringify!($field)), $crate::values::ToPython::to_python($value, $py)?)?;)*
        $crate::values::results_module($py)?.call_method(pyo3::intern!($py, stringify!($class)), (), Some(&fields))
    }};
}
pub(crate) use record;

pub(crate) fn results_module(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let module = MODULE.get_or_try_init(py, || py.import("sandkit._results").map(Bound::unbind))?;
    Ok(module.bind(py))
}

impl<T: ToPython> ToPython for Option<T> {
    fn to_python(self, py: Python<'_>) -> Converted<'_> {
        self.map_or_else(|| ().to_python(py), |value| value.to_python(py))
    }
}

impl<T: ToPython> ToPython for Vec<T> {
    fn to_python(self, py: Python<'_>) -> Converted<'_> {
        let items = self.into_iter().map(|item| item.to_python(py));
        PyList::new(py, items.collect::<PyResult<Vec<_>>>()?).map(Bound::into_any)
    }
}

impl<T: ToPython> ToPython for BTreeMap<String, T> {
    fn to_python(self, py: Python<'_>) -> Converted<'_> {
        let dict = PyDict::new(py);
        for (key, value) in self {
            dict.set_item(key, value.to_python(py)?)?;
        }
        Ok(dict.into_any())
    }
}

impl<A: ToPython, B: ToPython> ToPython for (A, B) {
    fn to_python(self, py: Python<'_>) -> Converted<'_> {
        (self.0.to_python(py)?, self.1.to_python(py)?).into_bound_py_any(py)
    }
}

impl ToPython for () {
    fn to_python(self, py: Python<'_>) -> Converted<'_> {
        Ok(py.None().into_bound(py))
    }
}

convert! { |value, py|
    Value => (value.0)(py),
    bool => value.into_bound_py_any(py),
    i32 => value.into_bound_py_any(py),
    u16 => value.into_bound_py_any(py),
    u32 => value.into_bound_py_any(py),
    u64 => value.into_bound_py_any(py),
    usize => value.into_bound_py_any(py),
    f64 => value.into_bound_py_any(py),
    String => value.into_bound_py_any(py),
    Bytes => Ok(PyBytes::new(py, &value).into_any()),
    ByteSize => value.as_u64().to_python(py),
    Duration => value.as_secs_f64().to_python(py),
    // A guest can give a file a time that no `datetime` holds, so times are seconds, as in `os.stat`.
    SystemTime => match value.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(since) => since.to_python(py),
        Err(earlier) => (-earlier.duration().as_secs_f64()).to_python(py),
    },
    GuestPath => PyBytes::new(py, value.as_bytes()).call_method1(intern!(py, "decode"), ("utf-8", "surrogateescape")),
    SandboxId => value.to_string().to_python(py),
    SnapshotId => value.to_string().to_python(py),
    ProcessId => value.to_string().to_python(py),
}

/// The fields that `Exit` and `Output` share: the signal, and why the command did not start.
fn details_of(outcome: Outcome) -> (Option<i32>, Option<String>) {
    let reason = match outcome {
        Outcome::NotStarted(reason) => Some(name_of(reason)),
        _ => None,
    };
    (outcome.signal().map(sandkit::Signal::number), reason)
}

/// The kind of a network, and the rules of an allow-list.
fn parts_of(network: Network) -> (String, Vec<String>) {
    match network {
        Network::Allow(rules) => ("allow".into(), rules),
        other => (other.to_string(), Vec::new()),
    }
}

convert! { |value, py|
    Exit => {
        let (signal, not_started) = details_of(value.outcome);
        record!(py, Exit {
            outcome: value.outcome.name().to_owned(),
            code: value.outcome.code(),
            signal: signal,
            not_started: not_started,
            duration: value.duration,
        })
    },
    Output => {
        let (signal, not_started) = details_of(value.outcome);
        record!(py, Output {
            outcome: value.outcome.name().to_owned(),
            code: value.outcome.code(),
            signal: signal,
            not_started: not_started,
            duration: value.duration,
            stdout: Bytes::from(value.stdout),
            stderr: Bytes::from(value.stderr),
            stdout_dropped: value.stdout_dropped,
            stderr_dropped: value.stderr_dropped,
        })
    },
    Event => match value {
        Event::Stdout(data) => record!(py, Stdout { data: data }),
        Event::Stderr(data) => record!(py, Stderr { data: data }),
        Event::Skipped(count) => record!(py, Skipped { count: count }),
        Event::Exit(exit) => exit.to_python(py),
        _ => record!(py, Skipped { count: 0_u64 }),
    },
    ProcessInfo => record!(py, ProcessInfo { id: value.id, command: value.command, pid: value.pid, exit: value.exit }),
    Usage => record!(py, Usage { cpu: value.cpu, memory: value.memory, processes: value.processes }),
    ProcessUsage => record!(py, ProcessUsage {
        pid: value.pid,
        command: value.command,
        cpu: value.cpu,
        memory: value.memory,
    }),
    Metadata => record!(py, Metadata {
        kind: name_of(value.kind),
        size: value.size,
        mode: value.mode,
        uid: value.uid,
        gid: value.gid,
        modified: value.modified,
        link_target: value.link_target,
    }),
    Entry => record!(py, Entry { path: value.path, metadata: value.metadata }),
    WatchEvent => record!(py, WatchEvent { kind: name_of(value.kind), path: value.path }),
    Difference => record!(py, Difference { kind: name_of(value.kind), path: value.path }),
    Transfer => record!(py, Transfer {
        entries: value.entries,
        bytes: value.bytes,
        skipped: value.skipped,
        orphaned_git_files: value.orphaned_git_files,
        ignored: value.ignored,
    }),
    Caveat => record!(py, Caveat {
        name: value.name().to_owned(),
        message: value.message().to_owned(),
        fix: value.fix().to_owned(),
    }),
    SandboxInfo => {
        let (network, allow) = parts_of(value.network);
        record!(py, SandboxInfo {
            id: value.id,
            image: value.image,
            image_id: value.image_id,
            env: value.env,
            user: value.user,
            workdir: value.workdir,
            labels: value.labels,
            memory: value.limits.memory,
            cpus: value.limits.cpus,
            pids: value.limits.pids,
            disk: value.limits.disk,
            network: network,
            allow: allow,
            group: value.group,
            hostname: value.hostname,
            detached: value.detached,
            paused: value.paused,
            persistent: value.persistent,
            stopped: value.stopped,
            created_at: value.created_at,
            expires_at: value.expires_at,
            caveats: value.caveats,
            details: value.details,
        })
    },
    SnapshotInfo => record!(py, SnapshotInfo {
        id: value.id,
        kind: value.kind.to_string(),
        source: value.source,
        created_at: value.created_at,
        expires_at: value.expires_at,
        size: value.size,
        labels: value.labels,
        left_out: value.left_out,
    }),
    ArchiveInfo => record!(py, ArchiveInfo { size: value.size, left_out: value.left_out }),
    ImageInfo => record!(py, ImageInfo { backend: value.backend, name: value.name, size: value.size }),
    VolumeInfo => record!(py, VolumeInfo { name: value.name, labels: value.labels, created_at: value.created_at }),
    BuildReport => record!(py, BuildReport {
        name: value.name,
        image_id: value.image_id,
        steps: value.steps,
        cached_steps: value.cached_steps,
    }),
}
