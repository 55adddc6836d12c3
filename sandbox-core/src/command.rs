//! Describes a command, and turns it into a driver's request.

mod inspect;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use bytes::Bytes;
pub(crate) use inspect::join_words;

use crate::driver::{ExecMode, ExecRequest, Stdin};
use crate::redact::{Redacted, VariableNames};
use crate::shell::MAX_ARGUMENT_BYTES;
use crate::{ByteSize, Capability, Error, ErrorKind, GuestPath, Result, Sandbox, Shell};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const DEFAULT_OUTPUT_CAP: ByteSize = ByteSize::mib(8);
/// Linux's default `ARG_MAX`.
const MAX_COMMAND_BYTES: usize = 2 << 20;
/// The pointer and the terminator that each argument costs in `execve`.
const ARGUMENT_OVERHEAD_BYTES: usize = 9;
/// What each variable costs besides its name and value: the same as an argument, and the `=`.
pub(crate) const VARIABLE_OVERHEAD_BYTES: usize = ARGUMENT_OVERHEAD_BYTES + 1;

/// A program with its arguments, or a shell line.
///
/// ```
/// # use sandkit_core::Command;
/// # use std::time::Duration;
/// let tests = Command::new("python3").args(["-m", "unittest"]).timeout(Duration::from_secs(60));
/// let count = Command::shell("grep -c TEXT | tee count").stdin("some TEXT\n");
/// ```
///
/// `Debug` shows the program's name and the variables' names, but no argument, shell line, value or input.
#[derive(Clone)]
pub struct Command {
    pub(crate) program: Program,
    pub(crate) args: Vec<Vec<u8>>,
    pub(crate) shell: Option<Shell>,
    pub(crate) cwd: Option<GuestPath>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) user: Option<String>,
    stdin: Stdin,
    timeout: Timeout,
    terminal: Option<TerminalSize>,
    pub(crate) output_cap: Option<ByteSize>,
}

#[derive(Clone)]
pub(crate) enum Program {
    Named(Vec<u8>),
    ShellLine(Vec<u8>),
}

#[derive(Debug, Clone, Copy)]
enum Timeout {
    Default,
    After(Duration),
    Never,
}

impl Timeout {
    /// The time limit of a command that runs in `mode`.
    fn resolve(self, mode: ExecMode) -> Result<Option<Duration>> {
        match self {
            Self::After(limit) if limit.is_zero() => Err(Error::invalid("a timeout of zero would let nothing run")
                .with_fix("for no limit, say so: `no_timeout`, or `--timeout none`")),
            Self::After(limit) => Ok(Some(limit)),
            Self::Default if mode != ExecMode::Start => Ok(Some(DEFAULT_TIMEOUT)),
            Self::Default | Self::Never => Ok(None),
        }
    }
}

impl Command {
    /// Runs `program` with no shell. A name without a slash is looked up in the command's `PATH`.
    pub fn new(program: impl AsRef<[u8]>) -> Self {
        Self::with_program(Program::Named(program.as_ref().to_vec()))
    }

    /// Runs `line` in the sandbox's shell. Any [`arg`](Self::arg) becomes `$1`, `$2` and so on.
    pub fn shell(line: impl AsRef<[u8]>) -> Self {
        Self::with_program(Program::ShellLine(line.as_ref().to_vec()))
    }

    fn with_program(program: Program) -> Self {
        Self {
            program,
            args: Vec::new(),
            shell: None,
            cwd: None,
            env: BTreeMap::new(),
            user: None,
            stdin: Stdin::Closed,
            timeout: Timeout::Default,
            terminal: None,
            output_cap: None,
        }
    }

    /// Adds an argument.
    #[must_use]
    pub fn arg(self, arg: impl AsRef<[u8]>) -> Self {
        self.args([arg])
    }

    /// Adds arguments.
    #[must_use]
    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        self.args.extend(args.into_iter().map(|arg| arg.as_ref().to_vec()));
        self
    }

    /// Runs this shell line in `shell` instead of the sandbox's.
    #[must_use]
    pub fn with_shell(mut self, shell: Shell) -> Self {
        self.shell = Some(shell);
        self
    }

    /// Runs the command in `folder`. A relative path starts at the work folder.
    #[must_use]
    pub fn cwd(mut self, folder: impl Into<GuestPath>) -> Self {
        self.cwd = Some(folder.into());
        self
    }

    /// Sets an environment variable, which overrides the sandbox's and the image's.
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets several environment variables, as [`env`](Self::env) does.
    ///
    /// ```
    /// # use sandkit_core::Command;
    /// let tests = Command::shell("make test").envs([("CI", "1"), ("TZ", "UTC")]);
    /// assert_eq!(tests.get_env()["TZ"], "UTC");
    /// ```
    #[must_use]
    pub fn envs(self, variables: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        variables
            .into_iter()
            .fold(self, |command, (name, value)| command.env(name, value))
    }

    /// Runs as another user: a name or a uid, with an optional `:GROUP`.
    #[must_use]
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Supplies the whole of standard input, which is otherwise empty.
    #[must_use]
    pub fn stdin(mut self, data: impl Into<Bytes>) -> Self {
        self.stdin = Stdin::Data(data.into());
        self
    }

    /// Keeps standard input open for [`Process::write`](crate::Process::write).
    #[must_use]
    pub fn open_stdin(mut self) -> Self {
        self.stdin = Stdin::Open;
        self
    }

    /// Kills the command's whole process tree after `limit`. The default is 10 minutes, and none for
    /// [`Sandbox::start`].
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.timeout = Timeout::After(limit);
        self
    }

    /// Lets the command run as long as its sandbox.
    #[must_use]
    pub fn no_timeout(mut self) -> Self {
        self.timeout = Timeout::Never;
        self
    }

    /// Runs on a terminal, where stderr arrives as part of stdout.
    #[must_use]
    pub fn terminal(mut self, size: TerminalSize) -> Self {
        self.terminal = Some(size);
        self
    }

    /// Keeps at most `cap` of each stream, half from its head and half from its tail. The default
    /// is 8 MiB. Only [`Sandbox::exec`] collects output, so the other calls refuse this.
    #[must_use]
    pub fn output_cap(mut self, cap: ByteSize) -> Self {
        self.output_cap = Some(cap);
        self
    }

    pub(crate) fn effective_output_cap(&self) -> ByteSize {
        self.output_cap.unwrap_or(DEFAULT_OUTPUT_CAP)
    }

    /// Checks every option against `sandbox`, and resolves the defaults.
    pub(crate) fn into_request(self, sandbox: &Sandbox, mode: ExecMode) -> Result<ExecRequest> {
        // This pattern has no `..`, so a new option does not compile until it is handled here.
        let Self {
            program,
            args,
            shell,
            cwd,
            env,
            user,
            stdin,
            timeout,
            terminal,
            output_cap,
        } = self;
        let capabilities = sandbox.capabilities();
        if terminal.is_some() {
            capabilities.require(Capability::Terminal, "`terminal`")?;
        }
        if !matches!(stdin, Stdin::Closed) {
            capabilities.require(Capability::Stdin, "`stdin`")?;
        }
        let collects_output = mode == ExecMode::Collect;
        if collects_output && matches!(stdin, Stdin::Open) {
            return Err(
                Error::invalid("`exec` gives no handle through which to write to `open_stdin`")
                    .with_fix("supply the input with `stdin`, or use `start`"),
            );
        }
        if !collects_output && output_cap.is_some() {
            return Err(Error::invalid("streamed output has no `output_cap`").with_fix("leave it out, or use `exec`"));
        }
        let timeout = timeout.resolve(mode)?;
        let (argv, shell_line) = match (program, shell) {
            (Program::Named(_), Some(_)) => {
                return Err(Error::invalid("`with_shell` applies only to `Command::shell`"));
            }
            (Program::Named(name), None) => ([vec![name], args].concat(), None),
            (Program::ShellLine(line), shell) => {
                let shell = shell.as_ref().unwrap_or(&sandbox.initial_info().shell);
                shell.validate()?;
                let line = with_positional_parameters(line, &args);
                (shell.argv_for_line(&line), Some(line))
            }
        };
        validate_env(&env)?;
        validate_argv(&argv, &env)?;
        let cwd = sandbox.resolve(cwd.unwrap_or_else(|| sandbox.workdir().clone()))?;
        let mut request = ExecRequest::new(argv, cwd);
        request.shell_line = shell_line;
        request.env = env;
        request.user = sandbox.user_override(user)?;
        request.stdin = stdin;
        request.timeout = timeout;
        request.terminal = terminal;
        request.mode = mode;
        Ok(request)
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Command");
        match &self.program {
            Program::Named(name) => fields.field("program", &String::from_utf8_lossy(name)),
            Program::ShellLine(line) => fields.field("shell_line", &Redacted::new(line)),
        };
        fields
            .field("args", &self.args.iter().map(Redacted::new).collect::<Vec<_>>())
            .field("shell", &self.shell)
            .field("cwd", &self.cwd)
            .field("env", &VariableNames(&self.env))
            .field("user", &self.user)
            .field("stdin", &self.stdin)
            .field("timeout", &self.timeout)
            .field("terminal", &self.terminal)
            .field("output_cap", &self.output_cap)
            .finish()
    }
}

/// Prefixes `line` with a `set --` of `args`. No newline is added, so the shell's line numbers stay right.
fn with_positional_parameters(line: Vec<u8>, args: &[Vec<u8>]) -> Vec<u8> {
    if args.is_empty() {
        return line;
    }
    let quoted: Vec<_> = args.iter().map(|arg| crate::shell::quote(arg)).collect();
    [b"set -- ", quoted.join(&b' ').as_slice(), b"; ", &line].concat()
}

fn validate_argv(argv: &[Vec<u8>], env: &BTreeMap<String, String>) -> Result<()> {
    if argv.iter().any(|arg| arg.contains(&0)) {
        return Err(
            Error::invalid("a command cannot hold a NUL byte").with_fix("pass binary data through stdin or a file")
        );
    }
    if argv.iter().any(|arg| arg.len() > MAX_ARGUMENT_BYTES) {
        return Err(too_long("one argument", "128KiB"));
    }
    let arguments = argv.iter().map(|arg| arg.len() + ARGUMENT_OVERHEAD_BYTES);
    let variables = env
        .iter()
        .map(|(name, value)| name.len() + value.len() + VARIABLE_OVERHEAD_BYTES);
    if arguments.chain(variables).sum::<usize>() > MAX_COMMAND_BYTES {
        return Err(too_long("the command with its variables", "2MiB"));
    }
    Ok(())
}

/// Refuses a variable that no process could be given.
pub fn validate_env(env: &BTreeMap<String, String>) -> Result<()> {
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(Error::invalid(format!("{name:?} is not a valid variable"))
                .with_fix("a name is not empty and holds no `=`; neither it nor its value holds a NUL byte"));
        }
        if name.len() + value.len() >= MAX_ARGUMENT_BYTES {
            return Err(too_long(&format!("the variable {name}"), "128KiB"));
        }
    }
    Ok(())
}

fn too_long(what: &str, limit: &str) -> Error {
    Error::new(ErrorKind::LimitExceeded, format!("{what} is over the limit of {limit}"))
        .with_fix("pass large data through stdin or a file")
}

/// A terminal's size in characters. The default is 80 by 24.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct TerminalSize {
    /// The width.
    pub columns: u16,
    /// The height.
    pub rows: u16,
}

impl TerminalSize {
    /// `columns` wide and `rows` high.
    pub fn new(columns: u16, rows: u16) -> Self {
        Self { columns, rows }
    }
}

impl Default for TerminalSize {
    fn default() -> Self {
        Self::new(80, 24)
    }
}
