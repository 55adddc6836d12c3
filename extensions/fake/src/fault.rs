//! Makes calls fail on request.

use std::sync::Mutex;

use sandkit_core::{Error, ErrorKind, Result};
use sandkit_support::lock;

use crate::pattern::glob_matches;

/// A kind of call, for a [`Fault`] to fail or a [`FileCall`](crate::FileCall) to report.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// `spawn`, and each clone of a fork.
    Spawn,
    /// `connect`, and `start` of a stopped sandbox.
    Connect,
    /// `pull`.
    Pull,
    /// `exec`, `stream`, `start`, and a session's commands.
    Exec,
    /// `snapshot`, and the snapshot that a fork takes.
    Snapshot,
    /// `restore`.
    Restore,
    /// `teardown`.
    Teardown,
    /// Any of the operations below. Only a fault uses this value.
    AnyFileCall,
    /// Reading a file, whole or as a stream.
    Read,
    /// Writing a file, whole or as a stream.
    Write,
    /// `stat` and `exists`.
    Stat,
    /// Listing a folder.
    List,
    /// `mkdir`.
    Mkdir,
    /// `rename`.
    Rename,
    /// `remove` and `remove_all`.
    Remove,
    /// `upload_dir`.
    Upload,
    /// `download_dir`.
    Download,
}

impl Operation {
    fn includes(self, call: Self) -> bool {
        use Operation::*;
        let is_file_call = matches!(
            call,
            Read | Write | Stat | List | Mkdir | Rename | Remove | Upload | Download
        );
        self == call || (self == AnyFileCall && is_file_call)
    }
}

/// An error for [`Fake::inject`](crate::Fake::inject). A call that gets the error has no effect.
///
/// ```
/// use sandkit_core::ErrorKind;
/// use sandkit_fake::{Fake, Fault, Operation};
///
/// let fake = Fake::new();
/// fake.inject(Fault::times(2, Operation::Spawn, ErrorKind::RateLimited).retry_safe(true));
/// fake.inject(Fault::once(Operation::Exec, ErrorKind::Unreachable).after(3));
/// fake.inject(Fault::always(Operation::Write, ErrorKind::StorageFull).matching("/data/*"));
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Fault {
    operation: Operation,
    kind: ErrorKind,
    /// `None` for a fault that never runs out.
    failures_left: Option<usize>,
    calls_to_skip: usize,
    glob: Option<String>,
    is_retry_safe: Option<bool>,
}

impl Fault {
    /// Fails the next such call.
    pub fn once(operation: Operation, kind: ErrorKind) -> Self {
        Self::times(1, operation, kind)
    }

    /// Fails the next `count` such calls.
    pub fn times(count: usize, operation: Operation, kind: ErrorKind) -> Self {
        Self {
            failures_left: Some(count),
            ..Self::always(operation, kind)
        }
    }

    /// Fails every such call, until [`Fake::clear_faults`](crate::Fake::clear_faults).
    pub fn always(operation: Operation, kind: ErrorKind) -> Self {
        Self {
            operation,
            kind,
            failures_left: None,
            calls_to_skip: 0,
            glob: None,
            is_retry_safe: None,
        }
    }

    /// Lets `count` such calls pass first.
    pub fn after(mut self, count: usize) -> Self {
        self.calls_to_skip = count;
        self
    }

    /// Counts only the calls whose subject matches a [glob](crate::Pattern::glob). The subject is a command's line, a
    /// file call's absolute path, the image of a spawn or a pull, and otherwise the sandbox's id.
    pub fn matching(mut self, glob: impl Into<String>) -> Self {
        self.glob = Some(glob.into());
        self
    }

    /// Sets what [`Error::is_retry_safe`] says. By default, only `Unreachable` is safe to retry.
    pub fn retry_safe(mut self, is_safe: bool) -> Self {
        self.is_retry_safe = Some(is_safe);
        self
    }

    /// Counts a call, and returns whether the call must fail.
    fn is_triggered_by(&mut self, call: Operation, subject: &str) -> bool {
        let has_subject = self.glob.as_ref().is_none_or(|glob| glob_matches(glob, subject));
        if !self.operation.includes(call) || !has_subject || self.failures_left == Some(0) {
            return false;
        }
        if self.calls_to_skip > 0 {
            self.calls_to_skip -= 1;
            return false;
        }
        self.failures_left = self.failures_left.map(|count| count - 1);
        true
    }

    fn error(&self) -> Error {
        let error = Error::new(self.kind, format!("the test injected the fault {:?}", self.kind));
        match self.is_retry_safe {
            Some(is_safe) => error.with_retry_safe(is_safe),
            None => error,
        }
    }
}

/// The injected faults, oldest first.
#[derive(Default)]
pub(crate) struct Faults(Mutex<Vec<Fault>>);

impl Faults {
    pub(crate) fn add(&self, fault: Fault) {
        lock(&self.0).push(fault);
    }

    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }

    /// Fails with the first fault that this call triggers.
    pub(crate) fn check(&self, call: Operation, subject: &str) -> Result<()> {
        for fault in lock(&self.0).iter_mut() {
            if fault.is_triggered_by(call, subject) {
                return Err(fault.error());
            }
        }
        Ok(())
    }
}
