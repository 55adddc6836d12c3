//! Reads a command's parts, and recovers the command behind a driver's request.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Command, Program, TerminalSize, Timeout, with_positional_parameters};
use crate::driver::{ExecRequest, Stdin};
use crate::shell::quote;
use crate::{GuestPath, Shell};

impl Command {
    /// The command as one line of text: the shell line, or else the program and its arguments, quoted where a shell
    /// would need it. A shell line's arguments come first, in a `set --`. Bytes that are not UTF-8 become U+FFFD.
    ///
    /// ```
    /// # use sandkit_core::Command;
    /// assert_eq!(Command::new("git").args(["commit", "-m", "Fix it"]).line(), "git commit -m 'Fix it'");
    /// assert_eq!(Command::shell("ls | wc -l").line(), "ls | wc -l");
    /// ```
    pub fn line(&self) -> String {
        String::from_utf8_lossy(&self.line_bytes()).into_owned()
    }

    pub(crate) fn line_bytes(&self) -> Vec<u8> {
        match &self.program {
            Program::ShellLine(line) => with_positional_parameters(line.clone(), &self.args),
            Program::Named(name) => join_words([name].into_iter().chain(&self.args)),
        }
    }

    /// The program of a [`Command::new`].
    pub fn get_program(&self) -> Option<&[u8]> {
        match &self.program {
            Program::Named(name) => Some(name),
            Program::ShellLine(_) => None,
        }
    }

    /// The line of a [`Command::shell`].
    pub fn get_shell_line(&self) -> Option<&[u8]> {
        match &self.program {
            Program::ShellLine(line) => Some(line),
            Program::Named(_) => None,
        }
    }

    /// The arguments, without the program.
    pub fn get_args(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.args.iter().map(Vec::as_slice)
    }

    /// The shell that replaces the sandbox's.
    pub fn get_shell(&self) -> Option<&Shell> {
        self.shell.as_ref()
    }

    /// The folder to run in, if one is set.
    pub fn get_cwd(&self) -> Option<&GuestPath> {
        self.cwd.as_ref()
    }

    /// The variables that the command sets, without the sandbox's and the image's.
    pub fn get_env(&self) -> &BTreeMap<String, String> {
        &self.env
    }

    /// The user to run as, if one is set.
    pub fn get_user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The input given to [`stdin`](Self::stdin).
    pub fn get_stdin(&self) -> Option<&[u8]> {
        match &self.stdin {
            Stdin::Data(data) => Some(data),
            Stdin::Closed | Stdin::Open => None,
        }
    }

    /// The limit given to [`timeout`](Self::timeout).
    pub fn get_timeout(&self) -> Option<Duration> {
        match self.timeout {
            Timeout::After(limit) => Some(limit),
            Timeout::Default | Timeout::Never => None,
        }
    }

    /// The size of the command's terminal, if it has one.
    pub fn get_terminal(&self) -> Option<TerminalSize> {
        self.terminal
    }

    /// The command that `request` runs, with its defaults resolved. For a session's call, that is the caller's line,
    /// with no shell, and with a folder only if middleware has chosen one.
    pub(crate) fn from_request(request: &ExecRequest) -> Self {
        let command = match (&request.session, shell_and_line(request)) {
            (Some(call), _) => Self {
                cwd: call.cwd.clone(),
                ..Self::shell(call.line())
            },
            (None, Some((shell, line))) => Self::shell(line).with_shell(shell).cwd(&request.cwd),
            (None, None) => Self::new(request.argv.first().map_or(&[][..], Vec::as_slice))
                .args(request.argv.iter().skip(1))
                .cwd(&request.cwd),
        };
        Self {
            env: request.env.clone(),
            user: request.user.clone(),
            stdin: request.stdin.clone(),
            timeout: request.timeout.map_or(Timeout::Never, Timeout::After),
            terminal: request.terminal,
            ..command
        }
    }

    /// The same options, with `line` in place of the program and its arguments.
    pub(crate) fn with_line(mut self, line: Vec<u8>) -> Self {
        self.program = Program::ShellLine(line);
        self.args.clear();
        self
    }
}

/// `None` for a program, and for a request whose `argv` a wrapper has changed so that it no longer runs `shell_line`.
fn shell_and_line(request: &ExecRequest) -> Option<(Shell, &[u8])> {
    let line = request.shell_line.as_deref()?;
    let line_arguments = Shell::new([""; 0]).argv_for_line(line);
    let shell = request.argv.strip_suffix(line_arguments.as_slice())?;
    Some((Shell::new(shell.iter().map(|word| String::from_utf8_lossy(word))), line))
}

/// A shell line that runs the program and the arguments in `words`.
pub(crate) fn join_words<'a>(words: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<u8> {
    let as_literal = |(index, word): (usize, &Vec<u8>)| {
        // In the first word, `=` would make an assignment.
        let punctuation: &[u8] = if index == 0 { b"%+,-./:@_" } else { b"%+,-./:@_=" };
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii() || punctuation.contains(byte);
        if !word.is_empty() && word.iter().all(is_plain) {
            word.clone()
        } else {
            quote(word)
        }
    };
    let literals: Vec<_> = words.into_iter().enumerate().map(as_literal).collect();
    literals.join(&b' ')
}
