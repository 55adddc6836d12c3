//! `sandkit._native`: the Rust handles, as the Python package in `python/sandkit` needs them.
//!
//! A method that waits for anything starts its work on the process's [`runtime`], and returns a [`call::Call`] at once.
//! Python then blocks on the call or awaits it, so each method exists once for both styles. No thread of the runtime
//! ever touches the interpreter, so none can deadlock on the GIL or outlive the interpreter's exit.
//!
//! [`arguments`] and [`settings`] read what Python passes, and [`values`] makes what Python gets back.

#![cfg(unix)]
#![allow(rustdoc::private_intra_doc_links, reason = "only contributors read this page")]

mod arguments;
mod backend;
mod build;
mod call;
mod cleanup;
mod compose;
mod files;
mod interpreter;
mod pool;
mod ports;
mod process;
mod program;
mod runtime;
mod sandbox;
mod settings;
mod stream;
mod values;

#[pyo3::pymodule(name = "_native")]
mod native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        backend::{Backend, open},
        call::{Call, Waker},
        compose::{Compose, Project},
        files::{Files, Writer},
        interpreter::{Context, Interpreter},
        pool::Pool,
        ports::{Forward, Preview},
        process::{Process, Session},
        program::run_program,
        runtime::release_inherited_locks,
        sandbox::Sandbox,
        settings::names_private_address,
        stream::Stream,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::cleanup::run_at_exit();
        module.add("VERSION", env!("CARGO_PKG_VERSION"))
    }
}
