//! Middleware: one closure that sees each command and file call, and may deny it, rewrite it or look at its result.
//!
//! [`Backend::with_middleware`] gives the closure a [`Call`]. The closure returns the [`Reply`] from [`Call::run`], or
//! an error, such as the one from [`Call::deny`].
//!
//! ```
//! # use sandkit_core::*;
//! # fn example(backend: Backend) {
//! let backend = backend.with_middleware(async |call| {
//!     if call.line().is_some_and(|line| line.contains("git push")) {
//!         return Err(call.deny("pushing needs a review"));
//!     }
//!     if call.writes_outside("/workspace") {
//!         return Err(call.deny("only /workspace is writable"));
//!     }
//!     call.run().await
//! });
//! # }
//! ```
//!
//! Middleware runs in this process, and is no security boundary. It does not see what a command does once it runs, what
//! is written to a shell's input, or the calls of a client that lacks the middleware.

// `driver` wraps a sandbox's driver, and makes a `call` of each request. `command` and `file` say what a call is about,
// and `command` also carries a command's output past the closure.

mod call;
mod command;
mod driver;
mod file;

use std::fmt;
use std::sync::Arc;

pub use call::{Call, Reply};
use driver::InterceptedSandbox;
pub use file::{FileCall, FileOperation};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::{Backend, Error, Result};

/// The user's closure, without its type.
type Handler = Arc<dyn Fn(Call) -> BoxFuture<'static, Result<Reply>> + Send + Sync>;

impl Backend {
    /// Returns this backend with `middleware` around each command and file call, on every sandbox that comes from the
    /// returned backend: by a spawn, a connect, a start, a fork, a restore, a migration or a pool. The middleware that
    /// is added last sees a call first. See [the module](crate::middleware) for what middleware cannot see.
    ///
    /// The closure is cloned for each call, so keep anything that it changes in an `Arc`.
    ///
    /// ```
    /// # use sandkit_core::*;
    /// # use std::sync::{Arc, Mutex};
    /// # fn example(backend: Backend) {
    /// let history = Arc::new(Mutex::new(Vec::new()));
    /// let backend = backend.with_middleware(async move |call| {
    ///     let description = call.to_string();
    ///     let reply = call.map_command(|command| command.env("CI", "1")).run().await?;
    ///     history.lock().unwrap().push((description, reply.outcome()));
    ///     Ok(reply)
    /// });
    /// # }
    /// ```
    #[must_use]
    pub fn with_middleware<F, Fut>(&self, middleware: F) -> Self
    where
        F: FnOnce(Call) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<Reply>> + Send + 'static,
    {
        let handler: Handler = Arc::new(move |call| middleware.clone()(call).boxed());
        self.wrap_opened(move |backend, opened| {
            let backend = Self::new(Arc::clone(backend));
            Arc::new(InterceptedSandbox::new(opened, backend, Arc::clone(&handler)))
        })
    }
}

/// Why middleware denied a call. [`Error::denial`] finds it in an error.
#[derive(Debug, Clone)]
pub struct Denial {
    reason: String,
}

impl Denial {
    /// The reason given to [`Call::deny`].
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "denied by middleware: {}", self.reason)
    }
}

impl std::error::Error for Denial {}

impl Error {
    /// The denial, if this error comes from [`Call::deny`] and not from a file's permissions.
    pub fn denial(&self) -> Option<&Denial> {
        std::error::Error::source(self)?.downcast_ref()
    }
}

/// The error for a closure that kept its call, and returned the reply of an earlier one.
fn not_run_error() -> Error {
    Error::invalid("the middleware returned a reply without running its call")
        .with_fix("return the reply of `call.run()`, or an error")
}
