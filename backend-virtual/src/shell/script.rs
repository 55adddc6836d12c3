//! Turns a request into shell text, or refuses it.

use sandkit_core::driver::ExecRequest;
use sandkit_core::{Error, ErrorKind, GuestPath, NotStarted, Result, Shell};

use super::{hazards, interpreter};
use crate::NO_NATIVE_PROGRAMS;
use crate::tree::{Content, LastLink, Node, Tree};

/// One simple command, and the values of its `"$@"`.
pub(super) struct Script {
    pub(super) command: String,
    pub(super) name: String,
    pub(super) parameters: Vec<String>,
    /// The paths in it that the interpreter would take for shell scripts, and that are none.
    pub(super) native_programs: Vec<String>,
}

impl Script {
    pub(super) fn of(request: &ExecRequest) -> Result<Self> {
        let Some(line) = &request.shell_line else {
            let mut parameters = request.argv.iter().map(|word| text(word)).collect::<Result<Vec<_>>>()?;
            let name = if parameters.is_empty() {
                String::new()
            } else {
                parameters.remove(0)
            };
            if is_shell(&name) {
                parameters.iter().try_for_each(|word| refuse_large_braces(word))?;
            }
            return Ok(Self {
                command: format!("{} \"$@\"", quote(&name)),
                name: "sh".into(),
                parameters,
                native_programs: Vec::new(),
            });
        };
        let line = text(line)?;
        refuse_large_braces(&line)?;
        // A line too long for one argument comes in parts, after two words that join them.
        let is_whole = request.argv.last().is_some_and(|last| last == line.as_bytes());
        let joiner = request.argv.iter().position(|word| word.starts_with(b"eval "));
        let length = if is_whole {
            request.argv.len() - 1
        } else {
            joiner.unwrap_or(0)
        };
        let shell = request.argv[..length]
            .iter()
            .map(|word| text(word))
            .collect::<Result<Vec<_>>>()?;
        let command = format!("eval {}", quote(&format!("{}{line}", options_of(&shell)?)));
        Ok(Self {
            command,
            name: shell[0].clone(),
            parameters: Vec::new(),
            native_programs: Vec::new(),
        })
    }
}

fn text(bytes: &[u8]) -> Result<String> {
    String::from_utf8(bytes.to_vec()).map_err(|_| {
        let message = "a command that is not UTF-8 needs the capability `native_programs`, which is absent here";
        Error::new(ErrorKind::Unsupported, message).with_fix("pass other bytes through stdin or a file")
    })
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

fn refuse_large_braces(line: &str) -> Result<()> {
    let Some(word) = hazards::large_braces(line) else {
        return Ok(());
    };
    let message = format!(
        "the brace expansion {word:.80} is over this backend's limit of {} words",
        hazards::MAX_WORDS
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

/// Refuses a shell that the interpreter cannot stand in for.
pub(crate) fn check(shell: &Shell) -> Result<()> {
    options_of(shell.argv()).map(drop)
}

/// The `set` command that has the effect of the shell's flags.
fn options_of(shell: &[String]) -> Result<String> {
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
    let last = last
        .strip_suffix('c')
        .filter(|last| is_shell(program) && last.starts_with('-'))
        .ok_or_else(refusal)?;
    let flags: Vec<_> = flags
        .iter()
        .map(String::as_str)
        .chain((last != "-").then_some(last))
        .collect();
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

/// Why the command cannot start.
pub(super) fn obstacle(tree: &Tree, request: &ExecRequest) -> Option<NotStarted> {
    let get = |path: GuestPath| tree.get(path.as_bytes(), LastLink::Follow).ok();
    if !get(request.cwd.clone()).is_some_and(Node::is_folder) {
        return Some(NotStarted::NoSuchCwd);
    }
    let program = request
        .argv
        .first()
        .filter(|_| request.shell_line.is_none())?
        .as_slice();
    let search = if program.contains(&b'/') {
        ""
    } else {
        request.env.get("PATH").map_or("", String::as_str)
    };
    let found: Vec<_> = search
        .split(':')
        .filter_map(|folder| get(request.cwd.join(folder).join(program)))
        .collect();
    let runnable = found.iter().find_map(|node| match &node.content {
        Content::File(content) if node.mode & 0o111 != 0 => Some(content),
        _ => None,
    });
    match runnable {
        Some(content) => is_native(content).then_some(NotStarted::NoSuchProgram),
        None if found.is_empty() || program.is_empty() => Some(NotStarted::NoSuchProgram),
        None => Some(NotStarted::NotExecutable),
    }
}

pub(super) fn native_programs(tree: &Tree, request: &ExecRequest) -> Vec<String> {
    let is_one = |path: &&str| {
        let found = tree.get(request.cwd.join(*path).as_bytes(), LastLink::Follow);
        found.is_ok_and(|node| matches!(&node.content, Content::File(content) if is_native(content)))
    };
    let texts = request
        .argv
        .iter()
        .skip(1)
        .filter_map(|word| std::str::from_utf8(word).ok());
    texts
        .flat_map(hazards::words)
        .filter(|word| word.contains('/'))
        .filter(is_one)
        .map(str::to_owned)
        .collect()
}

/// Whether it is a binary, or a script for an interpreter that is not here.
fn is_native(content: &[u8]) -> bool {
    let first_line = content[..content.len().min(256)]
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
        .is_some_and(|name| !interpreter::programs().any(|known| known == name))
}
