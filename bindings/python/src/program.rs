//! The `sandkit` program, which the wheel's script runs inside the interpreter.

use std::ffi::OsString;

use pyo3::prelude::*;
use sandkit_support::invocation;

/// Runs the program with `arguments`, and returns its exit code.
///
/// `python` with `python_arguments` must start the program again, as a few of its commands need.
#[pyfunction]
pub(crate) fn run_program(
    py: Python<'_>,
    python: OsString,
    python_arguments: Vec<OsString>,
    arguments: Vec<OsString>,
) -> u8 {
    invocation::set_interpreted(python, python_arguments, arguments);
    py.detach(sandkit_cli::main)
}
