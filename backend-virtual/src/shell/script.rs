//! Turns an exec request into shell text for the interpreter, and detects requests that cannot run.

use sandkit_core::driver::ExecRequest;
use sandkit_core::{Error, ErrorKind, GuestPath, NotStarted, Result, Shell};

use super::hazards;
use crate::NO_NATIVE_PROGRAMS;
use crate::tree::{Content, LastLink, Node, Tree};

/// How much of a file Linux reads to find its `#!` line.
const MAX_SHEBANG_BYTES: usize = 256;

/// One simple command for the interpreter, with its `$0` and `"$@"`.
pub(super) struct Script {
    pub(super) command: String,
    /// The value of `$0`.
    pub(super) name: String,
    pub(super) parameters: Vec<String>,
}

impl Script {
    pub(super) fn of(request: &ExecRequest) -> Result<Self> {
        match &request.shell_line {
            Some(line) => Self::of_shell_line(line, &request.argv),
            None => Self::of_program(&request.argv),
        }
    }

    /// The script for a program with arguments, which become `"$@"` and so need no quoting.
    fn of_program(argv: &[Vec<u8>]) -> Result<Self> {
        let mut parameters = argv.iter().map(|word| require_utf8(word)).collect::<Result<Vec<_>>>()?;
        let name = if parameters.is_empty() {
            String::new()
        } else {
            parameters.remove(0)
        };
        if is_shell(&name) {
            for parameter in &parameters {
                refuse_large_braces(parameter)?;
            }
        }
        Ok(Self {
            command: format!("{} \"$@\"", quote(&name)),
            name: "sh".into(),
            parameters,
        })
    }

    /// The script for a shell line. `argv` is how a real shell would get the line, and tells the shell's flags.
    fn of_shell_line(line: &[u8], argv: &[Vec<u8>]) -> Result<Self> {
        let line = require_utf8(line)?;
        refuse_large_braces(&line)?;
        // Normally the line is the last argument, and the shell's own words precede it. The core splits a line that is
        // too long for one argument: the shell's words are then followed by an `eval …` that joins the parts.
        let is_line_last = argv.last().is_some_and(|last| last == line.as_bytes());
        let shell_word_count = if is_line_last {
            argv.len() - 1
        } else {
            argv.iter().position(|word| word.starts_with(b"eval ")).unwrap_or(0)
        };
        let shell = argv[..shell_word_count]
            .iter()
            .map(|word| require_utf8(word))
            .collect::<Result<Vec<_>>>()?;
        let command = format!("eval {}", quote(&format!("{}{line}", set_command_for(&shell)?)));
        Ok(Self {
            command,
            name: shell[0].clone(),
            parameters: Vec::new(),
        })
    }
}

fn require_utf8(bytes: &[u8]) -> Result<String> {
    String::from_utf8(bytes.to_vec()).map_err(|_| {
        let message = "a command that is not UTF-8 needs the capability `native_programs`, which is absent here";
        Error::new(ErrorKind::Unsupported, message).with_fix("pass other bytes through stdin or a file")
    })
}

pub(super) fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn refuse_large_braces(line: &str) -> Result<()> {
    let Some(word) = hazards::large_braces(line) else {
        return Ok(());
    };
    let message = format!(
        "the brace expansion {word:.80} is over this backend's limit of {} words",
        hazards::MAX_BRACE_WORDS
    );
    Err(Error::new(ErrorKind::LimitExceeded, message).with_fix("use `seq`, or a `for ((…))` loop"))
}

fn is_shell(program: &str) -> bool {
    let name = ["/bin/", "/usr/bin/"]
        .iter()
        .find_map(|folder| program.strip_prefix(folder))
        .unwrap_or(program);
    matches!(name, "sh" | "bash")
}

/// Refuses a shell, or a shell's flag, that the interpreter cannot emulate.
pub(crate) fn check_shell(shell: &Shell) -> Result<()> {
    set_command_for(shell.argv()).map(drop)
}

/// The `set …; ` command that has the effect of the shell's flags, or an empty string if there are none.
fn set_command_for(shell: &[String]) -> Result<String> {
    let refusal = || {
        Error::new(
            ErrorKind::Unsupported,
            format!("the `shell` {shell:?} is not one that this backend has: {NO_NATIVE_PROGRAMS}"),
        )
        .with_fix("use `sh` or `bash` with `-c`, after any of -a, -e, -f, -u, -x, -C and -o pipefail")
    };
    let [program, flags @ .., last] = shell else {
        return Err(refusal());
    };
    // The last word must end in the flag `c`, and may hold other flags before that, as `-ec` does.
    let last = last
        .strip_suffix('c')
        .filter(|last| is_shell(program) && last.starts_with('-'))
        .ok_or_else(refusal)?;
    let mut flags: Vec<_> = flags.iter().map(String::as_str).collect();
    if last != "-" {
        flags.push(last);
    }
    let mut words = flags.iter();
    while let Some(word) = words.next() {
        let letters = word
            .strip_prefix('-')
            .filter(|letters| !letters.is_empty())
            .ok_or_else(refusal)?;
        let letters = match letters.strip_suffix('o') {
            Some(rest) if words.next() == Some(&"pipefail") => rest,
            _ => letters,
        };
        if !letters.chars().all(|letter| "aefuxC".contains(letter)) {
            return Err(refusal());
        }
    }
    Ok(if flags.is_empty() {
        String::new()
    } else {
        format!("set {}; ", flags.join(" "))
    })
}

/// Why the command cannot start, if it cannot: its folder is missing, or its program is missing, native or not
/// executable.
pub(super) fn why_not_startable(tree: &Tree, request: &ExecRequest) -> Option<NotStarted> {
    let get = |path: GuestPath| tree.get(path.as_bytes(), LastLink::Follow).ok();
    if !get(request.cwd.clone()).is_some_and(Node::is_folder) {
        return Some(NotStarted::NoSuchCwd);
    }
    if request.shell_line.is_some() {
        return None;
    }
    let program = request.argv.first()?.as_slice();
    let search_path = if program.contains(&b'/') {
        ""
    } else {
        request.env.get("PATH").map_or("", String::as_str)
    };
    let candidates: Vec<_> = search_path
        .split(':')
        .filter_map(|folder| get(request.cwd.join(folder).join(program)))
        .collect();
    let runnable = candidates.iter().find_map(|node| match &node.content {
        Content::File(content) if node.mode & 0o111 != 0 => Some(content),
        _ => None,
    });
    match runnable {
        Some(content) => is_native(content).then_some(NotStarted::NoSuchProgram),
        None if candidates.is_empty() || program.is_empty() => Some(NotStarted::NoSuchProgram),
        None => Some(NotStarted::NotExecutable),
    }
}

/// Whether a file's content is a binary, or a script whose `#!` line names a program that this backend lacks.
pub(super) fn is_native(content: &[u8]) -> bool {
    let first_line = content[..content.len().min(MAX_SHEBANG_BYTES)]
        .split(|byte| *byte == b'\n')
        .next()
        .unwrap_or_default();
    let Some(interpreter) = first_line.strip_prefix(b"#!") else {
        return first_line.contains(&0);
    };
    let words = String::from_utf8_lossy(interpreter);
    let mut names = words
        .split_whitespace()
        .filter(|word| !word.starts_with('-'))
        .filter_map(|word| word.rsplit('/').next());
    names
        .find(|name| *name != "env")
        .is_some_and(|name| !super::programs().any(|known| known == name))
}
