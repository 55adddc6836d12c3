//! A code interpreter in a sandbox: run a cell, keep its variables, and get back text, tables and charts.
//!
//! ```no_run
//! # use sandkit_interpreter::Interpreter;
//! # async fn example(sandbox: sandkit_core::Sandbox) -> sandkit_core::Result<()> {
//! let interpreter = Interpreter::new(&sandbox);
//! interpreter.run("x = 6").await?;
//! let execution = interpreter.run("x * 7").await?;
//! assert_eq!(execution.text(), Some("42"));
//! # Ok(()) }
//! ```
//!
//! The image needs `python3`, 3.8 or newer. Cells run on the image's own Jupyter kernels, in any language. Where the
//! image has no kernel for Python, they run on plain `python3`.

// Each context is a server in the sandbox, written in Python (`guest`), which owns one kernel. `launch` starts the
// server, which leaves a `descriptor` for other clients to find. Each cell is one `connection` to the server, whose
// messages `events` checks and converts.

#![forbid(unsafe_code)]

mod cell;
mod connection;
mod context;
mod descriptor;
mod events;
mod execution;
mod interpreter;
mod json_size;
mod launch;
mod options;
mod result;
mod variables;

pub use cell::Cell;
pub use context::Context;
pub use events::{CellEvent, CellEvents};
pub use execution::{CellError, CellOutcome, Execution};
pub use interpreter::Interpreter;
pub use options::ContextOptions;
pub use result::{CellResult, Table};

/// What sandkit's other crates need from this one. This module is no part of the API, and any release may change it.
#[doc(hidden)]
pub mod internal {
    pub use crate::launch::is_server;
}
