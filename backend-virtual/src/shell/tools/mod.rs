//! Commands of this backend's own, where the interpreter's would give another result than Linux does.

mod echo;
mod frame;
mod identity;
mod inodes;
mod streams;
mod time;

use std::sync::Arc;

use bashkit::{
    BashBuilder, Builtin, BuiltinContext, Command, CommandContext, CommandResolver, CommandStatus, ExecOptions,
    ExecResult, Result, async_trait,
};
pub(super) use frame::framed;
use futures_util::future::BoxFuture;
use tokio::sync::watch;

use super::workplace::{Workplace, give_way};
use crate::NO_NATIVE_PROGRAMS;

type Body = for<'a> fn(&'a Arc<Workplace>, CommandContext<'a>) -> BoxFuture<'a, Result<i32>>;

/// A command that writes its output as it goes.
struct Tool(Arc<Workplace>, Body);

#[async_trait]
impl Command for Tool {
    async fn execute(&self, call: CommandContext<'_>) -> Result<CommandStatus> {
        (self.1)(&self.0, call).await.map(CommandStatus::with_code)
    }
}

pub(super) fn add_all(builder: BashBuilder, place: &Arc<Workplace>, exit: watch::Sender<Option<i32>>) -> BashBuilder {
    let tools: [(&str, Body); 6] = [
        ("head", |place, call| Box::pin(streams::head(place, call))),
        ("seq", |place, call| Box::pin(streams::seq(place, call))),
        ("yes", |place, call| Box::pin(streams::yes(place, call))),
        ("ln", |place, call| Box::pin(inodes::ln(place, call))),
        ("stat", |place, call| Box::pin(inodes::stat(place, call))),
        ("touch", |place, call| Box::pin(inodes::touch(place, call))),
    ];
    let builder = tools.into_iter().fold(builder, |builder, (name, body)| {
        builder.command(name, Tool(Arc::clone(place), body))
    });
    frame::add(builder, &place.run, exit)
        .builtin("echo", Box::new(echo::Echo(Arc::clone(place))))
        .builtin("id", Box::new(identity::Id))
        .builtin("sleep", Box::new(time::Sleep))
        .builtin("timeout", Box::new(time::Timeout))
        .builtin("true", Box::new(True))
        .builtin(":", Box::new(True))
        .command_resolver(Arc::new(NotFound(String::new())))
}

pub(super) fn add_missing(builder: BashBuilder, name: String) -> BashBuilder {
    builder.builtin(name.clone(), Box::new(NotFound(name)))
}

/// Says why the command failed, and gives its code.
async fn fail(call: &CommandContext<'_>, reason: impl std::fmt::Display) -> Result<i32> {
    call.stderr
        .write_all(format!("{}: {reason}\n", call.name).as_bytes())
        .await
        .map(|()| 1)
}

/// Hands a form that a tool here has no need to change to the interpreter's command of that name.
async fn bundled(builder: BashBuilder, place: &Workplace, call: &CommandContext<'_>, stdin: Vec<u8>) -> Result<i32> {
    let mut bash = call
        .env
        .iter()
        .fold(builder, |builder, (name, value)| builder.env(name, value))
        .cwd(call.cwd)
        .build();
    let options = ExecOptions::new().positional(call.args.to_vec()).stdin(stdin);
    let result = bash
        .exec_with_options(&format!("{} \"$@\"", call.name), options)
        .await?;
    streams::write(place, call, result.stdout.as_bytes()).await?;
    call.stderr.write_all(result.stderr.as_bytes()).await?;
    Ok(result.exit_code)
}

/// `true` and `:`, which keep a loop from starving the command's other jobs.
struct True;

#[async_trait]
impl Builtin for True {
    async fn execute(&self, _: BuiltinContext<'_>) -> Result<ExecResult> {
        give_way().await;
        Ok(ExecResult::default())
    }
}

/// Stands for the command of this name, which does not exist.
struct NotFound(String);

impl CommandResolver for NotFound {
    fn resolve(&self, name: &str) -> Option<Arc<dyn Builtin>> {
        Some(Arc::new(Self(name.into())))
    }
}

#[async_trait]
impl Builtin for NotFound {
    async fn execute(&self, _: BuiltinContext<'_>) -> Result<ExecResult> {
        Ok(ExecResult::err(
            format!("sh: {}: command not found ({NO_NATIVE_PROGRAMS})\n", self.0),
            127,
        ))
    }
}
