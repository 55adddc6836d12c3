//! Reads bytes, guest paths and commands from Python's values.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyDict, PyMemoryView, PyString};
use sandkit::{Bytes, Command, Error, ErrorKind, GuestPath, Shell, TerminalSize, parse_duration};

use crate::values::Raised;

/// Content: bytes, or text as UTF-8.
pub(crate) struct Data(pub(crate) Bytes);

impl FromPyObject<'_, '_> for Data {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = value.py();
        let bytes = if value.is_instance_of::<PyString>() {
            // As in `os.fsencode`, so that a name which is not UTF-8 goes back as it came.
            value.call_method1(intern!(py, "encode"), ("utf-8", "surrogateescape"))?
        } else if value.is_instance_of::<PyMemoryView>() {
            py.get_type::<PyBytes>().call1((value,))?
        } else {
            value.to_owned()
        };
        match bytes.extract::<PyBackedBytes>() {
            // A copy, since a thread of the runtime must not release a Python object.
            Ok(bytes) => Ok(Self(Bytes::copy_from_slice(&bytes))),
            Err(_) => Err(wrong_type("str or bytes", &value)),
        }
    }
}

/// A path in a sandbox, or an argument of a command: text, bytes or a path object.
pub(crate) struct Word(Bytes);

impl FromPyObject<'_, '_> for Word {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let Data(bytes) = match value.getattr_opt(intern!(value.py(), "__fspath__"))? {
            Some(to_path) => to_path.call0()?.extract()?,
            None => value.extract()?,
        };
        Ok(Self(bytes))
    }
}

impl From<Word> for GuestPath {
    fn from(word: Word) -> Self {
        word.0.to_vec().into()
    }
}

fn wrong_type(expected: &str, value: &Bound<'_, PyAny>) -> PyErr {
    match value.get_type().name() {
        Ok(name) => PyTypeError::new_err(format!("expected {expected}, not {name}")),
        Err(error) => error,
    }
}

/// A command, from the pair that `sandkit._options.command` makes: a shell line or an argv, and the options.
pub(crate) struct CommandArgument(pub(crate) Command);

impl FromPyObject<'_, '_> for CommandArgument {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (words, options): (Bound<'_, PyAny>, Bound<'_, PyDict>) = value.extract()?;
        let mut command = if words.is_instance_of::<PyString>() || words.is_instance_of::<PyBytes>() {
            Command::shell(words.extract::<Word>()?.0)
        } else {
            from_argv(&words)?
        };
        for (name, value) in options {
            let name = name.extract::<String>()?;
            command =
                with_option(command, &name, &value).map_err(|raised| name_option(&name, raised.into(), value.py()))?;
        }
        Ok(Self(command))
    }
}

fn from_argv(words: &Bound<'_, PyAny>) -> Result<Command, Raised> {
    let words: Vec<Bound<'_, PyAny>> = words
        .extract()
        .map_err(|_| wrong_type("a shell line or a list of arguments", words))?;
    let argv = words.iter().map(|word| Ok(word.extract::<Word>()?.0));
    let argv = argv.collect::<PyResult<Vec<_>>>()?;
    let (program, arguments) = argv
        .split_first()
        .ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the list of arguments names no program"))?;
    Ok(Command::new(program).args(arguments))
}

fn with_option(command: Command, name: &str, value: &Bound<'_, PyAny>) -> Result<Command, Raised> {
    Ok(match name {
        "timeout" if value.is_none() => command.no_timeout(),
        "cwd" | "env" | "user" | "stdin" | "terminal" | "output_cap" | "shell" if value.is_none() => command,
        "timeout" => command.timeout(parse_duration(&value.extract::<String>()?)?),
        "cwd" => command.cwd(value.extract::<Word>()?),
        "env" => {
            let pairs = value
                .call_method0("items")
                .map_err(|_| wrong_type("a mapping", value))?;
            pairs.try_iter()?.try_fold(command, |command, pair| {
                let (name, value): (String, String) = pair?.extract()?;
                PyResult::Ok(command.env(name, value))
            })?
        }
        "user" => command.user(value.str()?.to_string()),
        "stdin" => command.stdin(value.extract::<Data>()?.0),
        "open_stdin" if value.extract::<bool>()? => command.open_stdin(),
        "open_stdin" => command,
        "terminal" => match value.extract::<bool>() {
            Ok(true) => command.terminal(TerminalSize::default()),
            Ok(false) => command,
            Err(_) => {
                let (columns, rows) = value.extract()?;
                command.terminal(TerminalSize::new(columns, rows))
            }
        },
        "output_cap" => command.output_cap(value.str()?.to_string().parse()?),
        "shell" => command.with_shell(Shell::new(value.extract::<Vec<String>>()?)),
        _ => return Err(PyTypeError::new_err("a command has no such option").into()),
    })
}

fn name_option(name: &str, error: PyErr, py: Python<'_>) -> PyErr {
    if error.is_instance_of::<PyTypeError>(py) {
        return PyTypeError::new_err(format!("`{name}`: {}", error.value(py)));
    }
    error
}
