//! How this process was started, so that it can start itself again.

use std::ffi::OsString;
use std::io;
use std::process::Command;
use std::sync::OnceLock;

struct Invocation {
    interpreter: OsString,
    interpreter_arguments: Vec<OsString>,
    arguments: Vec<OsString>,
}

static INTERPRETED: OnceLock<Invocation> = OnceLock::new();

/// Says that an interpreter runs this program, as under Python, where the process's own arguments are the interpreter's.
///
/// `interpreter` with `interpreter_arguments` starts the program, and `arguments` are those that the user has typed.
pub fn set_interpreted(interpreter: OsString, interpreter_arguments: Vec<OsString>, arguments: Vec<OsString>) {
    INTERPRETED.get_or_init(|| Invocation {
        interpreter,
        interpreter_arguments,
        arguments,
    });
}

/// The program's name, and then its arguments.
pub fn command_line() -> Vec<OsString> {
    match INTERPRETED.get() {
        Some(invocation) => [&["sandkit".into()], &invocation.arguments[..]].concat(),
        None => std::env::args_os().collect(),
    }
}

/// The program's arguments.
pub fn arguments() -> impl Iterator<Item = OsString> {
    command_line().into_iter().skip(1)
}

/// A command that starts this program again, with the same arguments.
pub fn rerun_command() -> io::Result<Command> {
    let mut command = match INTERPRETED.get() {
        Some(invocation) => {
            let mut command = Command::new(&invocation.interpreter);
            command.args(&invocation.interpreter_arguments);
            command
        }
        None => Command::new(std::env::current_exe()?),
    };
    command.args(arguments());
    Ok(command)
}
