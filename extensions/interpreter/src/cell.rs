//! Describes a cell, and turns it into the request that the server reads.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use serde_json::json;

use crate::variables;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_OUTPUT_CAP: ByteSize = ByteSize::mib(8);
const MAX_OUTPUT_CAP: ByteSize = ByteSize::mib(256);
const MAX_CODE_SIZE: ByteSize = ByteSize::mib(16);

/// A piece of code to run in a [`Context`](crate::Context). A string converts into a cell with every default.
///
/// ```
/// # use sandkit_interpreter::Cell;
/// # use std::time::Duration;
/// let cell = Cell::new("model.fit(x, y)").timeout(Duration::from_secs(60));
/// ```
///
/// `Debug` shows neither the code nor the variables' values.
#[derive(Clone)]
pub struct Cell {
    code: String,
    env: BTreeMap<String, String>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) output_cap: ByteSize,
}

impl Cell {
    /// A cell of at most 16 MiB of `code`.
    pub fn new(code: impl Into<String>) -> Self {
        Self {
            code: code.into(),
            env: BTreeMap::new(),
            timeout: Some(DEFAULT_TIMEOUT),
            output_cap: DEFAULT_OUTPUT_CAP,
        }
    }

    /// Sets an environment variable for this cell alone. Works in Python, R and bash, and is refused elsewhere.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Interrupts the cell after `limit`, and keeps the context's state. The default is 10 minutes. The time that the
    /// cell waits for earlier cells counts, and the start of a kernel does not.
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Some(limit);
        self
    }

    /// Lets the cell run as long as its sandbox.
    #[must_use]
    pub fn no_timeout(mut self) -> Self {
        self.timeout = None;
        self
    }

    /// Keeps at most `cap` of printed text, half from its start and half from its end, and as much again of results.
    /// The default is 8 MiB, and the most is 256 MiB.
    #[must_use]
    pub fn output_cap(mut self, cap: ByteSize) -> Self {
        self.output_cap = cap;
        self
    }

    /// Checks the cell, and returns its line of JSON for a kernel of `language`.
    pub(crate) fn to_request(&self, language: &str) -> Result<String> {
        if self.timeout.is_some_and(|limit| limit.is_zero()) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a timeout of zero would let nothing run",
            ));
        }
        if self.output_cap > MAX_OUTPUT_CAP {
            let message = format!("a cell's output cap is at most {MAX_OUTPUT_CAP}");
            return Err(Error::new(ErrorKind::InvalidInput, message).with_fix("write large output to a file"));
        }
        if self.code.len() as u64 > MAX_CODE_SIZE.as_u64() {
            let message = format!("the cell is over the limit of {MAX_CODE_SIZE}");
            return Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("put large data in a file"));
        }
        let (before, after) = variables::set_and_restore(language, &self.env)?.unzip();
        let request = json!({
            "before": before,
            // An editor's byte order mark and line endings are no part of the code, and R and bash would trip on them.
            "code": self.code.trim_start_matches('\u{feff}').replace("\r\n", "\n"),
            "after": after,
            "timeout": self.timeout.map(|limit| limit.as_secs_f64()),
            "output_cap": self.output_cap.as_u64(),
        });
        Ok(format!("{request}\n"))
    }
}

impl From<&str> for Cell {
    fn from(code: &str) -> Self {
        Self::new(code)
    }
}

impl From<String> for Cell {
    fn from(code: String) -> Self {
        Self::new(code)
    }
}

impl fmt::Debug for Cell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cell")
            .field("env", &self.env.keys())
            .field("timeout", &self.timeout)
            .field("output_cap", &self.output_cap)
            .finish_non_exhaustive()
    }
}
