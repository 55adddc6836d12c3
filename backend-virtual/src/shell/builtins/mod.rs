//! The commands that need the shell's own state, where the interpreter's bundled command differs from bash's.

mod echo;
mod expansions;
mod time;
mod wrapper;

use std::sync::Arc;

use bashkit::{BashBuilder, Builtin, BuiltinContext, CommandResolver, ExecResult, Result, async_trait};
pub(super) use expansions::{CHECK_OUTPUT, CHECK_REPLACEMENT, OPEN_OUTPUT, TRANSLATE_REGEX};
pub(super) use wrapper::{add_wrapper, wrap_command};

use super::context::{ShellContext, yield_turn};
use super::rewrite::BUFFER_STDIN;
use crate::NO_NATIVE_PROGRAMS;

/// A hidden built-in, which fails as the native program that its argument names would.
pub(super) const NOT_FOUND: &str = "__sandkit_not_found";

/// A hidden built-in, which refuses what its second argument names, and exits with its first argument.
pub(super) const REFUSE: &str = "__sandkit_refuse";

pub(super) fn add_all(builder: BashBuilder, shell: &Arc<ShellContext>) -> BashBuilder {
    expansions::add_all(builder, shell)
        .builtin(
            "echo",
            Box::new(echo::Echo {
                shell: Arc::clone(shell),
            }),
        )
        .builtin("sleep", Box::new(time::Sleep))
        .builtin("timeout", Box::new(time::Timeout(Arc::clone(shell))))
        .builtin("true", Box::new(True(Arc::clone(shell))))
        .builtin(":", Box::new(True(Arc::clone(shell))))
        .builtin(BUFFER_STDIN, Box::new(True(Arc::clone(shell))))
        .builtin(NOT_FOUND, Box::new(NotFound { name: None }))
        .builtin(REFUSE, Box::new(Refuse(Arc::clone(shell))))
        .command_resolver(Arc::new(NotFoundResolver))
}

/// `true` and `:`. These yield, so that a loop such as `while :; do …` does not starve the command's other jobs.
struct True(Arc<ShellContext>);

#[async_trait]
impl Builtin for True {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        yield_turn().await;
        self.0.adopt_umask(&call);
        Ok(ExecResult::default())
    }
}

struct Refuse(Arc<ShellContext>);

#[async_trait]
impl Builtin for Refuse {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        let [exit_code, what] = call.args else {
            return Ok(ExecResult::default());
        };
        Ok(ExecResult::err(
            self.0.refuse("bash", what),
            exit_code.parse().unwrap_or(1),
        ))
    }
}

/// A command that does not exist. It fails with 127, and explains that there are no native programs.
struct NotFound {
    /// `None` if the first argument is the name.
    name: Option<String>,
}

/// Resolves every unknown command to [`NotFound`].
struct NotFoundResolver;

impl CommandResolver for NotFoundResolver {
    fn resolve(&self, name: &str) -> Option<Arc<dyn Builtin>> {
        Some(Arc::new(NotFound {
            name: Some(name.into()),
        }))
    }
}

#[async_trait]
impl Builtin for NotFound {
    async fn execute(&self, call: BuiltinContext<'_>) -> Result<ExecResult> {
        Ok(ExecResult::err(
            format!(
                "sh: {}: command not found ({NO_NATIVE_PROGRAMS})\n",
                self.name.as_ref().or(call.args.first()).map_or("", String::as_str)
            ),
            127,
        ))
    }
}
