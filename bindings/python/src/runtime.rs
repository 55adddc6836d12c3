//! One Tokio runtime for each process, and values that are valid only in the process which made them.
//!
//! A forked child has its parent's memory and sockets, but none of its threads. If the child used or even dropped a
//! handle, it would hang, or would disturb the parent's connection. So the child gets a runtime of its own.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::OnceLock;

use pyo3::prelude::*;
use sandkit::internal::Home;
use sandkit::{Error, ErrorKind, Result};
use tokio::runtime::Builder;

use crate::cleanup::Cleanups;

/// More threads would only wait: the work is done in the sandboxes.
const MAX_THREADS: usize = 4;

pub(crate) struct Runtime {
    pub(crate) tokio: tokio::runtime::Runtime,
    pub(crate) cleanups: Cleanups,
    pid: u32,
    /// In a forked child, the child's runtime. A chain needs no lock, which a fork could leave held.
    next: OnceLock<Box<Runtime>>,
}

static FIRST: OnceLock<Box<Runtime>> = OnceLock::new();

impl Runtime {
    /// The runtime of this process, if it has been started.
    pub(crate) fn if_started() -> Option<&'static Self> {
        let last = Self::chain().last()?;
        last.is_in_this_process().then_some(last)
    }

    /// The runtime of this process. Only a thread that holds the GIL may be the first to ask.
    pub(crate) fn current() -> Result<&'static Self> {
        if let Some(runtime) = Self::if_started() {
            return Ok(runtime);
        }
        let threads = std::thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_THREADS));
        let tokio = Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_name("sandkit")
            .enable_all()
            .build()
            .map_err(|cause| Error::io("cannot start sandkit's threads", cause))?;
        let end_of_chain = Self::chain().last().map_or(&FIRST, |last| &last.next);
        Ok(end_of_chain.get_or_init(|| {
            Box::new(Self {
                tokio,
                cleanups: Cleanups::default(),
                pid: std::process::id(),
                next: OnceLock::new(),
            })
        }))
    }

    pub(crate) fn is_in_this_process(&self) -> bool {
        self.pid == std::process::id()
    }

    fn chain() -> impl Iterator<Item = &'static Self> {
        std::iter::successors(FIRST.get(), |runtime| runtime.next.get()).map(Box::as_ref)
    }
}

/// A value that a forked child can neither use nor drop.
pub(crate) struct Local<T> {
    value: Option<T>,
    runtime: &'static Runtime,
}

impl<T> Local<T> {
    pub(crate) fn new(value: T) -> Result<Self> {
        Ok(Self {
            runtime: Runtime::current()?,
            value: Some(value),
        })
    }

    pub(crate) fn get(&self) -> Result<&T> {
        let value = self.value.as_ref().filter(|_| self.runtime.is_in_this_process());
        value.ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                "this handle belongs to the process from which this one was forked",
            )
            .with_fix("pass the sandbox's id to the child, and call `backend.connect(id)` there")
        })
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.runtime.is_in_this_process() {
            // A handle may start a task as it is dropped.
            let _context = self.runtime.tokio.enter();
            self.value.take();
        } else {
            std::mem::forget(self.value.take());
        }
    }
}

/// In a forked child, lets go of the parent's files in sandkit's home.
///
/// A file's lock lasts until every process has closed the file, so the child would keep the parent from an image or
/// a volume for as long as the child lives.
#[pyfunction]
pub(crate) fn release_inherited_locks() {
    if FIRST.get().is_none() {
        return;
    }
    let (Ok(home), Ok(null), Ok(entries)) = (
        Home::from_env(),
        File::open("/dev/null"),
        Path::new("/proc/self/fd").read_dir(),
    ) else {
        return;
    };
    let folders = Vec::from_iter(home.folders().into_iter().flat_map(Path::canonicalize));
    let is_in_home = |file: &Path| folders.iter().any(|folder| file.starts_with(folder));
    for entry in entries.flatten() {
        if entry.path().read_link().is_ok_and(|file| is_in_home(&file))
            && let Ok(number) = entry.file_name().to_string_lossy().parse::<RawFd>()
        {
            // SAFETY: the descriptor is open, and the child has no other thread that could close it. It stays open,
            // on /dev/null, so its owner never closes another file by that number.
            let mut inherited = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
            replace_file(&null, &mut inherited).ok();
        }
    }
}

fn replace_file(new: &File, descriptor: &mut OwnedFd) -> rustix::io::Result<()> {
    rustix::io::dup2(new, descriptor)?;
    rustix::io::fcntl_setfd(descriptor, rustix::io::FdFlags::CLOEXEC)
}
