//! What a task's folder asks for, in one form for both layouts.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandkit_core::internal::{escaped, read_text};
use sandkit_core::{ByteSize, Error, ErrorKind, HealthCheck, Network, Result, Spec};

use super::find::{Layout, TaskFolder};
use super::{harbor, terminal_bench};
use crate::invalid_input;

const MAX_SETTINGS_SIZE: ByteSize = ByteSize::mib(1);
const QUERY_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 3600);
/// How much of a script is searched for the end of its first line.
const SCRIPT_HEAD_BYTES: u64 = 4096;
/// How much of the end of a script's output is kept.
pub(super) const MAX_OUTPUT: ByteSize = ByteSize::mib(4);
pub(super) const COMPOSE_FILES: [&str; 4] = [
    "docker-compose.yaml",
    "docker-compose.yml",
    "compose.yaml",
    "compose.yml",
];
/// The command of a main service that has no other.
pub(super) const IDLE_COMMAND: [&str; 3] = ["sh", "-c", "sleep infinity"];

pub(super) struct Definition {
    pub(super) folder: TaskFolder,
    pub(super) environment: Environment,
    /// What the main service gets once it is up, with or without the solution.
    pub(super) setup: Vec<Upload>,
    pub(super) health_check: Option<(Script, HealthCheck)>,
    pub(super) solution: Stage,
    pub(super) tests: Stage,
}

/// The task's services, as a compose project.
pub(super) struct Environment {
    /// Where the compose files' relative paths start.
    pub(super) project_folder: PathBuf,
    /// The services that the layout's own harness would supply. The task's compose file applies over them.
    pub(super) default_services: serde_json::Value,
    pub(super) compose_file: Option<PathBuf>,
    pub(super) variables: Vec<(String, String)>,
    /// The variables that each name an empty folder for logs, which the compose file may mount.
    pub(super) log_variables: &'static [&'static str],
    /// The service in which the solution and the tests run.
    pub(super) main_service: String,
    /// What the running services may contact.
    pub(super) network: Network,
    /// How long the builds and the start may take together.
    pub(super) start_timeout: Duration,
}

/// The solution or the tests.
pub(super) struct Stage {
    pub(super) uploads: Vec<Upload>,
    pub(super) script: Script,
    /// The guest file that has the output while the script runs.
    pub(super) log: String,
}

/// Each guest path is absolute.
pub(super) enum Upload {
    /// A file, or a folder's content.
    Copy { from: PathBuf, to: &'static str },
    /// A file that is made executable.
    Program { from: PathBuf, to: &'static str },
    /// A folder in which every user can write.
    OpenFolder(&'static str),
    /// A folder's content, for the main service's work folder.
    IntoWorkdir(PathBuf),
}

/// A line for `sh` in the main service.
pub(super) struct Script {
    pub(super) line: String,
    /// `None` is the service's own user.
    pub(super) user: Option<String>,
    pub(super) env: BTreeMap<String, String>,
    pub(super) timeout: Duration,
}

impl Definition {
    /// `spec` has the variables and the network that the user grants. Blocks.
    pub(super) fn read(folder: TaskFolder, spec: &Spec) -> Result<Self> {
        let file = folder.require_file("", folder.layout.settings_files())?;
        let text = read_text(&file, MAX_SETTINGS_SIZE)?.replace("\r\n", "\n");
        let definition = match folder.layout {
            Layout::Harbor => harbor::read(folder, &text, spec),
            Layout::TerminalBench => terminal_bench::read(folder, &text, spec),
        };
        let mut definition = definition.map_err(|error| error.with_context(escaped(&file.to_string_lossy())))?;
        // What the user has set for every service wins over the task's settings.
        for script in [&mut definition.solution.script, &mut definition.tests.script] {
            script.env.retain(|name, _| !spec.get_env().contains_key(name));
            script.user.take_if(|_| spec.get_user().is_some());
        }
        Ok(definition)
    }
}

impl Script {
    /// A line that ends at once, as the service's own user.
    pub(super) fn query(line: String) -> Self {
        Self {
            line,
            user: None,
            env: BTreeMap::new(),
            timeout: QUERY_TIMEOUT,
        }
    }
}

/// A shell line that runs `command`, prints the end of its output, and leaves its exit code in `$code`.
///
/// The output goes through the file `log`, so that a server which the command leaves running holds no pipe open.
pub(super) fn logged(command: &str, log: &str) -> String {
    format!("{command} >{log} 2>&1; code=$?; {}", print_log(log))
}

pub(super) fn print_log(log: &str) -> String {
    format!("tail -c {} {log}", MAX_OUTPUT.as_u64())
}

/// The start of a script. Refuses a script that no shell would read as its author meant.
pub(super) fn read_script_head(script: &Path) -> Result<Vec<u8>> {
    let shown = escaped(&script.to_string_lossy());
    if !script.is_file() {
        return Err(invalid_input(format!("{shown} is not a regular file")));
    }
    let mut head = Vec::new();
    std::fs::File::open(script)
        .and_then(|file| file.take(SCRIPT_HEAD_BYTES).read_to_end(&mut head))
        .map_err(|cause| Error::io(format_args!("cannot read {shown}"), cause))?;
    let first_line = head.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let fault = match first_line {
        [0xef, 0xbb, 0xbf, ..] => "starts with a byte order mark",
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [_, 0, _, 0, ..] => "is in UTF-16",
        line if line.contains(&b'\r') => "ends its lines with a carriage return (CRLF)",
        _ => return Ok(head),
    };
    let error = invalid_input(format!("{shown} {fault}, which a shell misreads"));
    Err(error.with_fix("save it as plain UTF-8 with LF line ends, as `dos2unix` does"))
}

pub(super) fn seconds(key: &str, value: f64) -> Result<Duration> {
    let time = Duration::try_from_secs_f64(value).ok();
    let time = time.filter(|time| !time.is_zero() && *time <= MAX_TIMEOUT);
    time.ok_or_else(|| {
        invalid_input(format!(
            "`{key}` must be above 0, and at most {}",
            MAX_TIMEOUT.as_secs()
        ))
    })
}

pub(super) fn unsupported(feature: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{feature} is not supported"))
}
