//! How one of sandkit's scripts runs as a supervised command.

use futures_util::StreamExt;
use sandkit_core::driver::{ExecMode, ExecRequest};
use sandkit_core::internal::script_failure;
use sandkit_core::{Event, Streamed};

use super::frames::malformed;
use super::transport::ProgramEvent;

const MAX_STDERR_BYTES: usize = 4096;

/// A request to run a script as `user`, or as the sandbox's user. Its `argv` holds only the script's arguments:
/// [`RunOptions::script`](super::exec::RunOptions::script) names the script. Read its output with [`script_events`].
pub(super) fn script_request(args: &[&[u8]], user: Option<String>) -> ExecRequest {
    let args = args.iter().map(|arg| arg.to_vec()).collect();
    let mut request = ExecRequest::new(args, "/".into());
    // The sandbox's own values of these variables could hide Perl, change how it behaves, or translate its error
    // messages.
    let variables = [
        ("LC_ALL", "C"),
        ("PERL5OPT", ""),
        ("PATH", "/usr/local/bin:/usr/bin:/bin"),
    ];
    request.env = variables.map(|(name, value)| (name.into(), value.into())).into();
    request.user = user;
    request.mode = ExecMode::Stream;
    request
}

/// The events of a script that runs as a command. A failed exit becomes an error, whose kind comes from the stderr.
pub(super) fn script_events(events: Streamed<Event>) -> Streamed<ProgramEvent> {
    let mut stderr = Vec::new();
    let events = events.map(move |event| match event? {
        Event::Stdout(data) => Ok(ProgramEvent::Stdout(data)),
        Event::Stderr(data) => {
            let room = MAX_STDERR_BYTES - stderr.len();
            stderr.extend(data.iter().take(room));
            Ok(ProgramEvent::Stderr(data))
        }
        Event::Exit(exit) if exit.outcome.success() => Ok(ProgramEvent::Exit(Some(0))),
        Event::Exit(exit) => Err(script_failure(&String::from_utf8_lossy(&stderr), exit.outcome)),
        _ => Err(malformed()),
    });
    events.boxed()
}
