//! This backend's own built-in commands, for cases where the interpreter's bundled command differs from Linux's.

mod echo;
mod identity;
mod inodes;
mod streams;
mod time;
mod wrapper;

use std::sync::Arc;

use bashkit::{
    BashBuilder, Builtin, BuiltinContext, Command, CommandContext, CommandResolver, CommandStatus, ExecOptions,
    ExecResult, Result, async_trait,
};
use futures_util::future::BoxFuture;
use tokio::sync::watch;
pub(super) use wrapper::wrap_command;

use super::context::{ShellContext, yield_turn};
use crate::NO_NATIVE_PROGRAMS;

/// The implementation of a [`StreamingCommand`], which returns the exit code.
type CommandFn = for<'a> fn(&'a Arc<ShellContext>, CommandContext<'a>) -> BoxFuture<'a, Result<i32>>;

/// A command that writes its output as it goes.
struct StreamingCommand {
    shell: Arc<ShellContext>,
    body: CommandFn,
}

#[async_trait]
impl Command for StreamingCommand {
    async fn execute(&self, call: CommandContext<'_>) -> Result<CommandStatus> {
        (self.body)(&self.shell, call).await.map(CommandStatus::with_code)
    }
}

/// Adds all of this backend's built-ins. The command's exit code will be sent on `exit_code_sender`.
pub(super) fn add_all(
    mut builder: BashBuilder,
    shell: &Arc<ShellContext>,
    exit_code_sender: watch::Sender<Option<i32>>,
) -> BashBuilder {
    let streaming_commands: [(&str, CommandFn); 6] = [
        ("head", |shell, call| Box::pin(streams::head(shell, call))),
        ("seq", |shell, call| Box::pin(streams::seq(shell, call))),
        ("yes", |shell, call| Box::pin(streams::yes(shell, call))),
        ("ln", |shell, call| Box::pin(inodes::ln(shell, call))),
        ("stat", |shell, call| Box::pin(inodes::stat(shell, call))),
        ("touch", |shell, call| Box::pin(inodes::touch(shell, call))),
    ];
    for (name, body) in streaming_commands {
        builder = builder.command(
            name,
            StreamingCommand {
                shell: Arc::clone(shell),
                body,
            },
        );
    }
    wrapper::add(builder, &shell.command, exit_code_sender)
        .builtin(
            "echo",
            Box::new(echo::Echo {
                shell: Arc::clone(shell),
            }),
        )
        .builtin("id", Box::new(identity::Id))
        .builtin("sleep", Box::new(time::Sleep))
        .builtin("timeout", Box::new(time::Timeout))
        .builtin("true", Box::new(True))
        .builtin(":", Box::new(True))
        .command_resolver(Arc::new(NotFoundResolver))
}

/// Makes the command `name` fail as not found, even though a file of that name exists.
pub(super) fn add_not_found(builder: BashBuilder, name: String) -> BashBuilder {
    builder.builtin(name.clone(), Box::new(NotFound { name }))
}

/// Writes `reason` to stderr, and returns the exit code 1.
async fn fail(call: &CommandContext<'_>, reason: impl std::fmt::Display) -> Result<i32> {
    call.stderr
        .write_all(format!("{}: {reason}\n", call.name).as_bytes())
        .await?;
    Ok(1)
}

/// Runs the interpreter's bundled command of the same name, in a nested interpreter. This serves the options for which
/// the bundled command is already right.
async fn run_bundled(
    mut builder: BashBuilder,
    shell: &ShellContext,
    call: &CommandContext<'_>,
    stdin: Vec<u8>,
) -> Result<i32> {
    for (name, value) in call.env {
        builder = builder.env(name, value);
    }
    let mut bash = builder.cwd(call.cwd).build();
    let options = ExecOptions::new().positional(call.args.to_vec()).stdin(stdin);
    let result = bash
        .exec_with_options(&format!("{} \"$@\"", call.name), options)
        .await?;
    streams::write(shell, call, result.stdout.as_bytes()).await?;
    call.stderr.write_all(result.stderr.as_bytes()).await?;
    Ok(result.exit_code)
}

/// `true` and `:`. These yield, so that a loop such as `while :; do …` does not starve the command's other jobs.
struct True;

#[async_trait]
impl Builtin for True {
    async fn execute(&self, _: BuiltinContext<'_>) -> Result<ExecResult> {
        yield_turn().await;
        Ok(ExecResult::default())
    }
}

/// A command that does not exist. It fails with 127, and explains that there are no native programs.
struct NotFound {
    name: String,
}

/// Resolves every unknown command to [`NotFound`].
struct NotFoundResolver;

impl CommandResolver for NotFoundResolver {
    fn resolve(&self, name: &str) -> Option<Arc<dyn Builtin>> {
        Some(Arc::new(NotFound { name: name.into() }))
    }
}

#[async_trait]
impl Builtin for NotFound {
    async fn execute(&self, _: BuiltinContext<'_>) -> Result<ExecResult> {
        Ok(ExecResult::err(
            format!("sh: {}: command not found ({NO_NATIVE_PROGRAMS})\n", self.name),
            127,
        ))
    }
}
