//! The tools: the commands that are programs on a real system. The set is closed, and `table` lists it.
//!
//! A tool gives the result of GNU's, or refuses the call by name. `options` checks the arguments, `call` and `files`
//! are what a tool works with, `bundled` adapts the interpreter's own tools, and each other file holds a few tools.

mod bundled;
mod call;
mod cat;
mod columns;
mod compress;
mod copy;
mod create;
mod date;
mod diff;
mod edits;
mod expr;
mod files;
mod generate;
mod grep;
mod head_tail;
mod hex;
mod identity;
mod ls;
mod mode;
mod options;
mod patch;
mod paths;
mod pattern;
mod remove;
mod sed;
mod sizes;
mod stat;
mod table;
mod tar;
mod test;
mod translate;
mod xargs;

use std::sync::Arc;

use bashkit::{
    BashBuilder, Builtin, BuiltinContext, BuiltinRegistry, Command, CommandContext, CommandStatus, ExecResult,
    ExecutionPlan, async_trait,
};

use self::call::{Call, Failure, Result, Stream, unsupported};
pub(super) use self::options::Options;
pub(super) use self::stat::shown_size;
use self::table::{Body, TOOLS, Tool};
use super::charset::Charset;
use super::context::{REFUSAL_EXIT_CODE, ShellContext};
use crate::tree::LastLink;

/// The name of every tool.
pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    TOOLS.iter().flat_map(|tool| tool.names.split(' '))
}

fn find(name: &str) -> Option<&'static Tool> {
    TOOLS
        .iter()
        .find(|tool| tool.names.split(' ').any(|known| known == name))
}

/// The options of `name`, if it is a tool that the interpreter runs by itself. Only a hook can check those.
pub(super) fn options_of_direct(name: &str) -> Option<&'static str> {
    find(name).filter(|tool| matches!(tool.body, Body::Direct))?.options
}

/// A POSIX extended regular expression in the syntax of the `regex` crate. On failure, returns the words that name what
/// is not supported.
pub(super) fn translate_extended_regex(regex: &str) -> std::result::Result<String, String> {
    match pattern::translate(regex, pattern::Syntax::Extended, Charset::Utf8) {
        Ok(translation) if translation.backtracks => Err("a back-reference".into()),
        Ok(translation) => Ok(translation.source),
        Err(Failure::Unsupported(what)) => Err(what),
        // An invalid expression stays one.
        Err(_) => Ok("(".into()),
    }
}

/// Whether a call of the tool `name` is sure to use up its stdin.
pub(super) fn reads_stdin(name: &str, arguments: &[String]) -> bool {
    let operands_before_files = match name {
        "cat" | "head" | "tail" | "sort" | "uniq" | "wc" | "cut" | "tac" | "nl" => 0,
        "sed" | "awk" | "grep" => 1,
        "tr" | "tee" | "xargs" => return true,
        _ => return false,
    };
    let options = find(name).and_then(|tool| Options::parse(tool.options?, arguments).ok());
    options.is_some_and(|options| {
        let has_other_input = operands_before_files == 1 && ["e", "f", "r", "R"].iter().any(|key| options.has(key));
        let reads_nothing = name == "awk" && options.operands.iter().any(|program| program.contains("BEGIN"));
        options.operands.len() == operands_before_files && !has_other_input && !reads_nothing
    })
}

/// Adds the tools to an interpreter. The name `bundled` keeps the interpreter's own tool.
pub(super) fn add_all(mut builder: BashBuilder, shell: &Arc<ShellContext>, bundled: Option<&str>) -> BashBuilder {
    for name in ["test", "["] {
        builder = builder.builtin(
            name,
            Box::new(test::Test {
                shell: Arc::clone(shell),
                name,
            }),
        );
    }
    // A registry is the only way to turn a streaming command into a built-in that can be wrapped.
    let registry = BuiltinRegistry::new();
    for tool in TOOLS.iter().filter(|tool| !matches!(tool.body, Body::Direct)) {
        for name in tool.names.split(' ').filter(|name| Some(*name) != bundled) {
            let shell = Arc::clone(shell);
            registry.insert_command(
                name,
                Runner {
                    shell: Arc::clone(&shell),
                    tool,
                },
            );
            if let Some(command) = registry.remove(name) {
                builder = builder.builtin(name, Box::new(WithUmask { shell, command }));
            }
        }
    }
    builder
}

/// Tells the file system the shell's umask, which a streaming command cannot see, before redirections create files.
struct WithUmask {
    shell: Arc<ShellContext>,
    command: Arc<dyn Builtin>,
}

#[async_trait]
impl Builtin for WithUmask {
    fn streams_io(&self) -> bool {
        true
    }

    async fn execution_plan(&self, call: &BuiltinContext<'_>) -> bashkit::Result<Option<ExecutionPlan>> {
        self.shell.adopt_umask(call);
        Ok(None)
    }

    async fn execute(&self, call: BuiltinContext<'_>) -> bashkit::Result<ExecResult> {
        self.command.execute(call).await
    }
}

struct Runner {
    shell: Arc<ShellContext>,
    tool: &'static Tool,
}

impl Runner {
    async fn run(&self, call: &mut Call<'_>) -> Result {
        refuse_if_shadowed(call)?;
        match self.tool.options {
            Some(declaration) => call.options = Options::parse(declaration, call.context.args).or_else(unsupported)?,
            None => call.options.operands = call.context.args.to_vec(),
        }
        match self.tool.body {
            Body::Own(body) => body(call).await,
            Body::Bundled(input) => bundled::run(call, input).await,
            Body::Direct => Ok(()),
        }
    }
}

#[async_trait]
impl Command for Runner {
    async fn execute(&self, context: CommandContext<'_>) -> bashkit::Result<CommandStatus> {
        let mut call = Call::new(&self.shell, context);
        let result = self.run(&mut call).await;
        call.release_input();
        let reported = match call.recover(result) {
            Err(Failure::Unsupported(what)) => {
                call.exit_code = REFUSAL_EXIT_CODE;
                call.emit(Stream::Stderr, self.shell.refuse(call.context.name, &what).as_bytes())
            }
            other => other.map(drop),
        };
        match reported.and(call.flush().await) {
            Err(Failure::Interpreter(error)) => Err(error),
            _ => Ok(CommandStatus::with_code(call.exit_code)),
        }
    }
}

/// The interpreter prefers a tool to a program of the same name that comes earlier in `PATH`, and bash would not.
fn refuse_if_shadowed(call: &Call<'_>) -> Result {
    let folders = call
        .context
        .env
        .get("PATH")
        .into_iter()
        .flat_map(|path| path.split(':'));
    for folder in folders.take_while(|folder| !matches!(*folder, "/usr/bin" | "/bin")) {
        let program = files::join(folder, call.context.name);
        let entry = call.entry(&program, LastLink::Follow);
        if entry.is_ok_and(|entry| !entry.node.is_folder() && entry.node.mode & 0o111 != 0) {
            return unsupported(format!("running {program} in place of a built-in tool"));
        }
    }
    Ok(())
}
