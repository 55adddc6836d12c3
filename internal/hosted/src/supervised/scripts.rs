//! The Perl scripts that run in the sandbox, and how to run one as a supervised command.

use futures_util::StreamExt;
use sandkit_core::driver::{ExecMode, ExecRequest};
use sandkit_core::internal::script_failure;
use sandkit_core::{Event, Streamed};

use super::frames::malformed;
use super::transport::ProgramEvent;

/// Joins `common.pl` and the named files of `scripts/` into one source text.
macro_rules! join_files {
    ($($name:literal),+) => {
        concat!(include_str!("scripts/common.pl"), $(include_str!(concat!("scripts/", $name, ".pl"))),+)
    };
}

pub(super) const PERL: &str = "perl";
/// Where the scripts keep their files. Only root can enter this folder.
pub(super) const STATE_FOLDER: &str = "/var/lib/sandkit";
const MAX_STDERR_BYTES: usize = 4096;

/// A script. The service starts the first four directly, as root. The rest run [as commands](Script::as_command).
#[derive(Clone, Copy)]
pub(super) enum Script {
    /// Runs one command, and reports its output and exit.
    Supervise,
    /// Relays a request to a command's supervisor, or lists the commands.
    Control,
    /// Makes a new sandbox usable, or prints its descriptor.
    Prepare,
    /// Copies stdin to a payload's file, or removes that file.
    Stage,
    /// Replaces one file's content.
    Write,
    /// Merges a tree of files into a folder.
    Upload,
    /// Reports the changes under a folder.
    Watch,
    /// Lists a tree, with the content of the files that have changed.
    Scan,
    /// Connects stdin and stdout to a TCP port.
    Dial,
    /// Lists every file with its metadata.
    Survey,
    /// Reads another sandbox's `Survey`, and prints the changes that would make its files the same as this sandbox's.
    Pack,
    /// Makes the changes that `Pack` printed, and prints the mounts that `Pack` left out, each ending in a NUL.
    Apply,
}

impl Script {
    /// The script's source, minified because it travels with each request.
    pub(super) fn source(self) -> String {
        minify(match self {
            Self::Supervise => join_files!("job", "log", "launch", "supervise"),
            Self::Control => join_files!("job", "log", "control"),
            Self::Prepare => join_files!("job", "prepare"),
            Self::Stage => join_files!("job", "stage"),
            Self::Write => join_files!("files", "write"),
            Self::Upload => join_files!("files", "upload"),
            Self::Watch => join_files!("watch"),
            Self::Scan => join_files!("scan"),
            Self::Dial => join_files!("dial"),
            Self::Survey => join_files!("walk", "survey"),
            Self::Pack => join_files!("walk", "pack"),
            Self::Apply => join_files!("files", "apply"),
        })
    }

    /// The script's source, behind a wrapper that prints its stdout as lines of base64.
    pub(super) fn source_with_base64_output(self) -> String {
        format!("{}\n{}", minify(include_str!("scripts/text.pl")), self.source())
    }

    /// A request that runs the script as `user`, or as the sandbox's user. Read its output with [`script_events`].
    pub(super) fn as_command(self, args: &[&[u8]], user: Option<String>) -> ExecRequest {
        let mut argv = vec![PERL.into(), "-e".into(), self.source().into_bytes(), "--".into()];
        argv.extend(args.iter().map(|arg| arg.to_vec()));
        let mut request = ExecRequest::new(argv, "/".into());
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

/// Removes indentation, blank lines and comment lines.
fn minify(source: &str) -> String {
    let lines = source.lines().map(str::trim);
    let code: Vec<_> = lines
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .collect();
    code.join("\n")
}
