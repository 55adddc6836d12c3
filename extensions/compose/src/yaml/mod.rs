//! A YAML document as a tree whose nodes know their lines.
//!
//! `parse` builds the tree within limits, and `field` reads typed values from it.

mod field;
mod parse;

use std::fmt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use sandkit_core::internal::escaped;
use sandkit_core::{Error, ErrorKind};

pub(crate) use self::field::{Field, Scope, parse_size};
pub(crate) use self::parse::read;

/// A line in a file.
#[derive(Debug, Clone)]
pub(crate) struct Place {
    file: Arc<str>,
    line: usize,
}

impl Place {
    pub(crate) fn new(file: &Path, line: usize) -> Self {
        let current_folder = std::env::current_dir().unwrap_or_default();
        let short = file
            .strip_prefix(".")
            .or_else(|_| file.strip_prefix(current_folder))
            .unwrap_or(file);
        Self {
            file: escaped(&short.to_string_lossy()).into(),
            line,
        }
    }

    fn at_line(&self, line: usize) -> Self {
        Self {
            file: Arc::clone(&self.file),
            line,
        }
    }

    /// Puts the file and the line in front of `error`.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.with_context(self)
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// An alias shares its anchor's node.
pub(crate) struct Node {
    place: Place,
    value: Value,
}

enum Value {
    Null,
    /// Numbers and booleans too, as they were written.
    Text(String),
    List(Vec<Rc<Node>>),
    /// With any `<<` merged in.
    Map(Vec<Rc<Pair>>),
}

struct Pair {
    key: String,
    place: Place,
    value: Rc<Node>,
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}
