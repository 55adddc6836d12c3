//! A hook before each simple command, which refuses what the interpreter would get wrong, and stops a script that
//! would exhaust the interpreter's stack or memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bashkit::hooks::{HookAction, Interceptor, ToolEvent};
use sandkit_support::lock;

use super::context::ShellContext;
use super::hazards::REDIRECTED_SHELL;
use super::tools::{self, Options};
use super::{floats, sources};
use crate::command::StopReason;

/// The bytes of stack that nested commands may use. The interpreter lets `eval`, `env` and the like nest without
/// bound. The rest of the stack is left for the innermost command.
const MAX_NESTING_BYTES: usize = 16 << 20;
const TOO_DEEP: &str = "the command reached a limit of the virtual backend: commands may nest 16MiB of stack deep";
/// `find`, `test` and `expr` recurse once for each operator in their arguments.
const MAX_OPERATORS: usize = 2000;
const TOO_MANY_OPERATORS: &str = "the command reached a limit of the virtual backend: 2000 operators in one expression";
/// Commands that run another command. Each copies all of its arguments to do so.
const WRAPPERS: &[&str] = &["builtin", "command", "env", "eval", "exec", "nice", "nohup", "timeout"];
const MAX_WRAPPERS: usize = 16;
const TOO_MANY_WRAPPERS: &str = "the command reached a limit of the virtual backend: 16 commands that run one another";

/// The options of the shell's built-ins that would ignore any other option.
const BUILTIN_OPTIONS: &[(&str, &str)] = &[
    ("dirs", "c l p v #n"),
    ("pwd", "L P"),
    ("read", "+ a= d= e n= N= p= r s t= u="),
];

/// Makes the hook. Call this on the interpreter's thread, since nesting is measured from the caller's stack position.
pub(super) fn before_each_command(shell: &Arc<ShellContext>) -> Interceptor<ToolEvent> {
    let shell = Arc::clone(shell);
    let stack_base = *shell.stack_base.get_or_init(stack_position);
    Box::new(move |mut call| {
        let stop = if stack_position().abs_diff(stack_base) > MAX_NESTING_BYTES {
            Some(StopReason::Refused(TOO_DEEP))
        } else {
            reason_to_stop(&shell, &call)
        };
        if let Some(stop) = stop {
            shell.command.stop(stop);
            return HookAction::Cancel(String::new());
        }
        if let Err(what) = check_arguments(&shell, &mut call) {
            shell.refuse(&call.name, &what);
            return HookAction::Cancel(String::new());
        }
        // `printf` can output all of its arguments. A charge over the limit stops the command by itself.
        if call.name == "printf" {
            call.args
                .iter()
                .try_for_each(|word| shell.charge_memory(word.as_bytes()))
                .ok();
        }
        if shell.command.stop_reason().is_some() {
            return HookAction::Cancel(String::new());
        }
        HookAction::Continue(call)
    })
}

/// Checks the arguments, and puts them into a form that the interpreter gets right. On failure, returns the words that
/// name what is not supported.
fn check_arguments(shell: &ShellContext, ToolEvent { name, args }: &mut ToolEvent) -> Result<(), String> {
    lock(&shell.script_reads).on_command(name);
    // A session saves its variables with `declare -p`, and must not lose them all for the sake of one.
    if name == "declare" && args.first().is_some_and(|word| word == "-p") {
        shell.note_input("\u{fffd}".as_bytes());
    }
    args.iter().try_for_each(|word| shell.require_intact(word.as_bytes()))?;
    if let Some(declaration) = tools::options_of_direct(name) {
        *args = Options::parse(declaration, args)?.to_arguments();
    } else if let Some((_, declaration)) = BUILTIN_OPTIONS.iter().find(|(known, _)| known == name) {
        Options::parse(declaration, args)?;
    }
    if name == "printf" {
        floats::round_printf_arguments(args);
    }
    // The next command may be one of the interpreter's, which does not tell the file system the umask.
    if name == "umask"
        && let Some(umask) = args.first().and_then(|octal| u32::from_str_radix(octal, 8).ok())
    {
        shell.set_umask(umask & 0o777);
    }
    sources::prepare_call(shell, name, args)
}

/// The approximate address of the top of this thread's stack.
fn stack_position() -> usize {
    let local = 0_u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

/// Why the simple command must not run, if there is a reason.
fn reason_to_stop(shell: &ShellContext, ToolEvent { name, args }: &ToolEvent) -> Option<StopReason> {
    let count_operators = || {
        args.iter()
            .filter(|word| word.starts_with(['(', '!', '-', ',']))
            .count()
    };
    let count_wrappers = || args.iter().filter(|word| WRAPPERS.contains(&word.as_str())).count();
    match name.as_str() {
        _ if args.len() as u64 > shell.budget.words => Some(StopReason::TooManyArguments),
        "exec" if args.is_empty() && shell.may_redirect_with_exec.load(Ordering::Relaxed) => {
            Some(StopReason::Refused(REDIRECTED_SHELL))
        }
        "find" | "test" | "[" | "expr" if count_operators() > MAX_OPERATORS => {
            Some(StopReason::Refused(TOO_MANY_OPERATORS))
        }
        name if WRAPPERS.contains(&name) && count_wrappers() >= MAX_WRAPPERS => {
            Some(StopReason::Refused(TOO_MANY_WRAPPERS))
        }
        _ => None,
    }
}
