//! Prepares each script before the interpreter runs it, whether it comes from an argument, stdin or a file.

use std::sync::atomic::Ordering;

use sandkit_support::lock;

use super::context::{DEFAULT_UMASK, ShellContext};
use super::interpreter::MAX_SCRIPT_BYTES;
use super::script::{is_native, quote};
use super::script_reads::ScriptUse;
use super::{builtins, constructs, outputs, rewrite};
use crate::command::StopReason;

/// Refuses or rewrites what the interpreter would get wrong in `text`.
fn prepare(shell: &ShellContext, text: &mut String) {
    shell.scan_for_hazards(text.as_bytes());
    // The interpreter names both of these limits by itself, and the parser is not safe beyond them.
    if shell.command.stop_reason().is_some() || text.len() > MAX_SCRIPT_BYTES {
        return;
    }
    if let Err(reason) = rewrite::rewrite(text).and_then(|()| constructs::first_unsupported(text).map_or(Ok(()), Err)) {
        return shell.command.stop(StopReason::Refused(reason));
    }
    outputs::open_first(text);
    if text.contains(rewrite::EXPORTED_FUNCTIONS) {
        shell.may_export_functions.store(true, Ordering::Relaxed);
    }
}

/// Prepares the script in a command's arguments, or notes the file that the command will read as one. On failure,
/// returns the words that name what is not supported.
pub(super) fn prepare_call(shell: &ShellContext, name: &str, arguments: &mut Vec<String>) -> Result<(), String> {
    match name {
        "eval" => {
            let text = arguments.join(" ");
            let decoded = text
                .strip_prefix(rewrite::HEX_SCRIPT)
                .and_then(|digits| String::from_utf8(hex::decode(digits).ok()?).ok());
            *arguments = vec![decoded.unwrap_or(text)];
            prepare(shell, &mut arguments[0]);
        }
        "trap" | "alias" => shell.scan_for_hazards(arguments.join(" ").as_bytes()),
        "source" | "." if !arguments.is_empty() => lock(&shell.script_reads).on_named_script(&arguments[0]),
        "sh" | "bash" => return prepare_shell(shell, arguments),
        _ => {}
    }
    if name == "trap" && arguments.len() > 1 {
        prepare(shell, &mut arguments[0]);
        // Many scripts set such a trap and never spring it, so the refusal waits until then.
        if arguments[0].contains("BASH_COMMAND") {
            arguments[0].insert_str(0, &format!("{} $? '$BASH_COMMAND' && :; ", builtins::REFUSE));
        }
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
        Some(script) if letters.contains('c') => {
            prepare(shell, script);
            let prologue = prologue(shell, script);
            script.insert_str(0, &prologue);
        }
        Some(file) if !letters.contains('s') => lock(&shell.script_reads).on_named_script(file),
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
    let mut prologue = prologue(shell, &text);
    let Some((index, end)) = shell_word.zip(text.find('\n')) else {
        return (prologue + &text).into();
    };
    // The interpreter drops the `#!` line, with its flags and its place in the numbering of lines.
    let flags = words[index + 1..].join(" ");
    if flags.starts_with('-') && !matches!(&*flags, "-" | "--" | "-l") {
        prologue += &format!("set {flags}");
    }
    text.insert_str(end, &format!("\n{prologue}"));
    text.into()
}

/// The commands that give a new shell what the interpreter does not: its parent's umask and exported functions,
/// and `BASH_VERSINFO`.
fn prologue(shell: &ShellContext, script: &str) -> String {
    let mut prologue = String::new();
    if shell.umask() != DEFAULT_UMASK {
        prologue += &format!("umask {:o}; ", shell.umask());
    }
    if shell.may_export_functions.load(Ordering::Relaxed) {
        prologue += &format!("eval \"${{{}-}}\" </dev/null; ", rewrite::EXPORTED_FUNCTIONS);
    }
    if script.contains("BASH_VERSINFO") {
        prologue += "[[ -v BASH_VERSINFO ]] || IFS='.()-' read -ra BASH_VERSINFO <<<\"${BASH_VERSION/)}\"; ";
    }
    prologue
}
