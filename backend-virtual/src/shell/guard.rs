//! Stops a command that is about to do what the interpreter does not guard against.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bashkit::hooks::{HookAction, Interceptor, ToolEvent};

use super::hazards::REDIRECTED_SHELL;
use super::workplace::Workplace;
use crate::run::Stop;

/// `eval`, `env` and their like nest without bound. The rest of the stack is for the innermost command.
const MAX_NESTING: usize = 16 << 20;
const TOO_DEEP: &str = "the command reached a limit of the virtual backend: commands may nest 16MiB of stack deep";
/// These programs recurse once for each operator.
const MAX_OPERATORS: usize = 2000;
const TOO_MANY_OPERATORS: &str = "the command reached a limit of the virtual backend: 2000 operators in one expression";
/// Each of these copies all its arguments for the command that it runs.
const WRAPPERS: &[&str] = &[
    "builtin", "busybox", "command", "env", "eval", "exec", "flock", "nice", "nohup", "timeout",
];
const MAX_WRAPPERS: usize = 16;
const TOO_MANY_WRAPPERS: &str = "the command reached a limit of the virtual backend: 16 commands that run one another";

pub(super) fn before_each_command(place: &Arc<Workplace>) -> Interceptor<ToolEvent> {
    let (place, base) = (Arc::clone(place), stack_position());
    Box::new(move |call| {
        let stop = if stack_position().abs_diff(base) > MAX_NESTING {
            Some(Stop::Refused(TOO_DEEP))
        } else {
            objection(&place, &call)
        };
        if let Some(stop) = stop {
            place.run.stop(stop);
            return HookAction::Cancel(String::new());
        }
        match call.name.as_str() {
            "eval" | "sh" | "bash" | "trap" | "alias" => place.note_text(call.args.join(" ").as_bytes()),
            // Past the limit, this stops the command.
            "printf" => drop(call.args.iter().try_for_each(|word| place.hold(word.as_bytes()))),
            _ => {}
        }
        HookAction::Continue(call)
    })
}

fn stack_position() -> usize {
    let local = 0_u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

fn objection(place: &Workplace, ToolEvent { name, args }: &ToolEvent) -> Option<Stop> {
    let operators = || {
        args.iter()
            .filter(|word| word.starts_with(['(', '!', '-', ',']))
            .count()
    };
    let wrappers = || args.iter().filter(|word| WRAPPERS.contains(&word.as_str())).count();
    match name.as_str() {
        _ if args.len() as u64 > place.shares.words => Some(Stop::TooManyWords),
        "exec" if args.is_empty() && place.may_redirect_itself.load(Ordering::Relaxed) => {
            Some(Stop::Refused(REDIRECTED_SHELL))
        }
        "find" | "test" | "[" | "expr" if operators() > MAX_OPERATORS => Some(Stop::Refused(TOO_MANY_OPERATORS)),
        name if WRAPPERS.contains(&name) && wrappers() >= MAX_WRAPPERS => Some(Stop::Refused(TOO_MANY_WRAPPERS)),
        _ => None,
    }
}
