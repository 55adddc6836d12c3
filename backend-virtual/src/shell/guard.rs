//! A hook before each simple command, which stops a script that would exhaust the interpreter's stack or memory.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bashkit::hooks::{HookAction, Interceptor, ToolEvent};

use super::context::ShellContext;
use super::hazards::REDIRECTED_SHELL;
use crate::command::StopReason;

/// The bytes of stack that nested commands may use. The interpreter lets `eval`, `env` and the like nest without
/// bound. The rest of the stack is left for the innermost command.
const MAX_NESTING_BYTES: usize = 16 << 20;
const TOO_DEEP: &str = "the command reached a limit of the virtual backend: commands may nest 16MiB of stack deep";
/// `find`, `test` and `expr` recurse once for each operator in their arguments.
const MAX_OPERATORS: usize = 2000;
const TOO_MANY_OPERATORS: &str = "the command reached a limit of the virtual backend: 2000 operators in one expression";
/// Commands that run another command. Each copies all of its arguments to do so.
const WRAPPERS: &[&str] = &[
    "builtin", "busybox", "command", "env", "eval", "exec", "flock", "nice", "nohup", "timeout",
];
const MAX_WRAPPERS: usize = 16;
const TOO_MANY_WRAPPERS: &str = "the command reached a limit of the virtual backend: 16 commands that run one another";

/// Makes the hook. Call this on the interpreter's thread, since nesting is measured from the caller's stack position.
pub(super) fn before_each_command(shell: &Arc<ShellContext>) -> Interceptor<ToolEvent> {
    let shell = Arc::clone(shell);
    let stack_base = stack_position();
    Box::new(move |call| {
        let stop = if stack_position().abs_diff(stack_base) > MAX_NESTING_BYTES {
            Some(StopReason::Refused(TOO_DEEP))
        } else {
            reason_to_stop(&shell, &call)
        };
        if let Some(stop) = stop {
            shell.command.stop(stop);
            return HookAction::Cancel(String::new());
        }
        match call.name.as_str() {
            "eval" | "sh" | "bash" | "trap" | "alias" => shell.scan_for_hazards(call.args.join(" ").as_bytes()),
            // `printf` can output all of its arguments. A charge over the limit stops the command by itself.
            "printf" => {
                for word in &call.args {
                    if shell.charge_memory(word.as_bytes()).is_err() {
                        break;
                    }
                }
            }
            _ => {}
        }
        HookAction::Continue(call)
    })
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
