//! Prepares each script before the interpreter runs it, whether it comes from an argument, stdin or a file.
//!
//! The interpreter has no hook for a script file, so [`ScriptReads`] tells the read of one from a read of data.

use std::sync::Mutex;

use sandkit_support::lock;

use super::context::ShellContext;
use super::interpreter::MAX_SCRIPT_BYTES;
use super::script::{is_native, quote};
use super::{builtins, constructs, rewrite};
use crate::command::StopReason;

/// Refuses or rewrites what the interpreter would get wrong in `text`.
fn prepare(shell: &ShellContext, text: &mut String) {
    shell.scan_for_hazards(text.as_bytes());
    // The interpreter names both of these limits by itself, and the parser is not safe beyond them.
    if shell.command.stop_reason().is_some() || text.len() > MAX_SCRIPT_BYTES {
        return;
    }
    if let Some(reason) = constructs::first_unsupported(text) {
        shell.command.stop(StopReason::Refused(reason));
    } else if let Some(rewritten) = rewrite::rewrite(text) {
        *text = rewritten;
    }
}

/// Prepares the script in a command's arguments, or notes the file that the command will read as one. On failure,
/// returns the words that name what is not supported.
pub(super) fn prepare_call(shell: &ShellContext, name: &str, arguments: &mut Vec<String>) -> Result<(), String> {
    match name {
        "eval" => {
            *arguments = vec![arguments.join(" ")];
            prepare(shell, &mut arguments[0]);
        }
        "trap" | "alias" => shell.scan_for_hazards(arguments.join(" ").as_bytes()),
        "source" | "." => shell.script_reads.expect(arguments.first(), ScriptUse::Named),
        "sh" | "bash" => return prepare_shell(shell, arguments),
        _ => {}
    }
    if name == "trap" && arguments.len() > 1 {
        prepare(shell, &mut arguments[0]);
    }
    Ok(())
}

fn prepare_shell(shell: &ShellContext, arguments: &mut Vec<String>) -> Result<(), String> {
    let mut letters = String::new();
    let mut index = 0;
    while let Some(word) = arguments.get(index).filter(|word| word.starts_with(['-', '+'])) {
        index += 1;
        match word.as_str() {
            "-" | "--" => break,
            // A sandbox has no profile or rc file to read.
            "--login" | "--noprofile" | "--norc" | "--verbose" => {}
            _ if word[1..].chars().all(|letter| "abcefhlmnsuvxBCEOoPT".contains(letter)) => {
                letters += &word[1..];
                index += word.matches(['o', 'O']).count();
            }
            _ => return Err(format!("the option {word}")),
        }
    }
    shell.scan_for_hazards(arguments.join(" ").as_bytes());
    let length = arguments.len();
    match arguments.get_mut(index) {
        _ if letters.contains('n') => {}
        Some(script) if letters.contains('c') => prepare(shell, script),
        Some(file) if !letters.contains('s') => shell.script_reads.expect(Some(file), ScriptUse::Named),
        _ if letters.contains('c') || index > length => {}
        // Through `eval`, a script from stdin comes back here.
        _ => {
            let parameters = arguments.split_off(index);
            arguments.pop_if(|last| last == "-" || last == "--");
            arguments.extend(["-c", r#"eval "$(cat)" </dev/null"#, "bash"].map(str::to_owned));
            arguments.extend(parameters);
        }
    }
    Ok(())
}

/// What the interpreter gets in place of the content of a script file.
pub(super) fn prepare_file(shell: &ShellContext, name: &str, content: &[u8], usage: ScriptUse) -> Vec<u8> {
    if usage == ScriptUse::Executed && is_native(content) {
        return format!("{} {}", builtins::NOT_FOUND, quote(name)).into();
    }
    let Ok(mut text) = String::from_utf8(content.to_vec()) else {
        shell.command.stop(StopReason::Refused(
            "the virtual backend does not support a script that is not UTF-8",
        ));
        return Vec::new();
    };
    let first_line = text
        .lines()
        .next()
        .and_then(|line| line.strip_prefix("#!"))
        .filter(|_| usage == ScriptUse::Executed);
    let words: Vec<_> = first_line
        .unwrap_or_default()
        .split_whitespace()
        .map(str::to_owned)
        .collect();
    let shell_word = words
        .iter()
        .position(|word| matches!(word.rsplit('/').next(), Some("sh" | "bash")));
    if !words.is_empty() && shell_word.is_none() {
        return text.into();
    }
    prepare(shell, &mut text);
    // The interpreter drops the `#!` line, with its flags and its place in the numbering of lines.
    if let Some((index, end)) = shell_word.zip(text.find('\n')) {
        let flags = words[index + 1..].join(" ");
        text.insert_str(
            end,
            &if flags.starts_with('-') && !matches!(&*flags, "-" | "--" | "-l") {
                format!("\nset {flags}")
            } else {
                "\n".into()
            },
        );
    }
    text.into()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ScriptUse {
    /// As the argument of `bash` or `source`.
    Named,
    /// As a program.
    Executed,
}

/// Knows whether the next read of a file is that of a script.
///
/// That is so right after `bash FILE` and `source FILE`, and right after a `stat` of an executable file, which is how
/// the interpreter starts a program. Redirections read without a `stat`, and the tools read the tree directly.
#[derive(Default)]
pub(super) struct ScriptReads {
    /// The last component of the expected path.
    expected: Mutex<Option<(String, ScriptUse)>>,
    /// The arguments of the last command, if it is one that looks at programs without running them.
    inspected: Mutex<Vec<String>>,
}

fn last_component(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl ScriptReads {
    fn expect(&self, path: Option<&String>, usage: ScriptUse) {
        *lock(&self.expected) = path.map(|path| (last_component(path).into(), usage));
    }

    pub(super) fn on_command(&self, name: &str, arguments: &[String]) {
        self.expect(None, ScriptUse::Named);
        let inspects = matches!(name, "type" | "hash" | "dd")
            || (name == "command" && arguments.iter().any(|word| word.eq_ignore_ascii_case("-v")));
        *lock(&self.inspected) = if inspects { arguments.to_vec() } else { Vec::new() };
    }

    pub(super) fn on_stat(&self, path: &str, is_executable: bool) {
        let name = last_component(path);
        let mut expected = lock(&self.expected);
        if !matches!(*expected, Some((_, ScriptUse::Named))) {
            let is_inspected = lock(&self.inspected).iter().any(|word| word.ends_with(name));
            *expected = (is_executable && !is_inspected).then(|| (name.into(), ScriptUse::Executed));
        }
    }

    /// Call this on any other access to a file. Returns how the file is used, if it is a script.
    pub(super) fn take(&self, path: &str) -> Option<ScriptUse> {
        lock(&self.expected)
            .take()
            .filter(|(name, _)| name == last_component(path))
            .map(|(_, usage)| usage)
    }
}
