//! What a build tells its caller while it runs.

use std::sync::Arc;

/// One thing that has happened in a build.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum BuildEvent<'a> {
    /// A `RUN`, `COPY`, `ADD` or `WORKDIR` starts, or has been found in the cache.
    #[non_exhaustive]
    Step {
        /// The step's place in the build, from 1.
        number: usize,
        /// How many steps the build has.
        total: usize,
        /// The Dockerfile's line on which the instruction starts.
        line: usize,
        /// The start of the instruction, with control characters escaped.
        text: &'a str,
        /// Whether an earlier build's result is used.
        is_cached: bool,
    },
    /// Bytes that the current step wrote to stdout or stderr.
    Output(&'a [u8]),
    /// Something that the caller should know, and that does not stop the build.
    Notice(&'a str),
}

pub(crate) type Listener = Arc<dyn Fn(BuildEvent<'_>) + Send + Sync>;
