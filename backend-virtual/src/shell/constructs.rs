//! Finds the shell constructs that the interpreter would silently get wrong, and that no rewrite mends.

use bashkit::parser::{Command, CompoundCommand, ListOperator, ParameterOp, RedirectKind, Word, WordPart};

use super::syntax::{self, children, descendants, redirects};
use super::{hazards, tools};

const SHARED_STDIN: &str = "the virtual backend does not support reading stdin after a tool has read it: only `read` \
    leaves the rest for the next command. Save the input to a file first";
const GROUP_DESCRIPTOR: &str =
    "the virtual backend does not support `3<FILE` on a loop or a group. Use `exec 3<FILE` before it";
const TWO_OUTPUTS: &str = "the virtual backend does not support redirecting one descriptor to two files, as in `>a >b`";
const BYTE_IN_WORD: &str = "the virtual backend does not support `$'…'` with bytes that are not UTF-8. Use `printf`";
const MATCH_IN_REPLACEMENT: &str =
    "the virtual backend does not support `&` for the match in `${name/pattern/replacement}`. Use `sed`, or `\\&`";
const LARGE_BRACES: &str = "the command reached a limit of the virtual backend: a brace expansion may give 10000 words";

/// Why `text` must not run, if there is a reason.
pub(super) fn first_unsupported(text: &str) -> Option<&'static str> {
    let script = syntax::parse(text);
    if shares_stdin(script.iter()) {
        return Some(SHARED_STDIN);
    }
    let stray_bytes = hazards::quoted_stray_bytes(text);
    descendants(&script).into_iter().find_map(|command| {
        let words = syntax::words(command);
        check_command(command).or_else(|| words.into_iter().find_map(|word| check_word(word, &stray_bytes)))
    })
}

fn check_command(command: &Command) -> Option<&'static str> {
    let redirects = redirects(command);
    let is_to_file = |kind| {
        matches!(
            kind,
            RedirectKind::Output | RedirectKind::Append | RedirectKind::Clobber
        )
    };
    let stdout_files = redirects
        .iter()
        .filter(|to| is_to_file(to.kind) && to.fd.unwrap_or(1) == 1 && to.fd_var.is_none());
    let has_copies = redirects
        .iter()
        .any(|to| to.kind == RedirectKind::DupOutput && to.fd.is_some_and(|fd| fd > 2));
    if stdout_files.count() > 1 && !has_copies {
        return Some(TWO_OUTPUTS);
    }
    let Command::Compound(compound, _) = command else {
        return None;
    };
    if redirects.iter().any(|from| {
        from.fd.is_some_and(|fd| fd > 2) && matches!(from.kind, RedirectKind::Input | RedirectKind::HereString)
    }) {
        return Some(GROUP_DESCRIPTOR);
    }
    let is_shared = match compound {
        // A loop runs its commands more than once.
        CompoundCommand::While(_) | CompoundCommand::Until(_) | CompoundCommand::For(_) => {
            shares_stdin(children(command).repeat(2).into_iter())
        }
        CompoundCommand::BraceGroup(_) | CompoundCommand::Subshell(_) => shares_stdin(children(command).into_iter()),
        _ => false,
    };
    is_shared.then_some(SHARED_STDIN)
}

fn check_word(word: &Word, stray_bytes: &[u8]) -> Option<&'static str> {
    let raw = word.raw.as_deref().unwrap_or_default();
    let has_substitution = syntax::substituted(word).next().is_some();
    if !has_substitution && !raw.contains(['\'', '"', '\n']) && hazards::large_braces(raw).is_some() {
        return Some(LARGE_BRACES);
    }
    let has_stray_byte = |part: &WordPart| matches!(part, WordPart::Literal(text) if stray_bytes.iter().any(|byte| text.contains(char::from(*byte))));
    if word.parts.iter().any(has_stray_byte) {
        return Some(BYTE_IN_WORD);
    }
    let names_the_match = |part: &WordPart| match part {
        WordPart::ParameterExpansion {
            operator:
                ParameterOp::ReplaceFirst { pattern, replacement } | ParameterOp::ReplaceAll { pattern, replacement },
            ..
        } => {
            replacement.contains('&')
                && pattern != "&"
                && !raw.contains(r"\&")
                && !raw.contains("'&")
                && !raw.contains("\"&")
        }
        _ => false,
    };
    word.parts.iter().any(names_the_match).then_some(MATCH_IN_REPLACEMENT)
}

/// Whether one of `commands`, which run in turn, reads stdin after a tool has. It would get the same data again.
fn shares_stdin<'a>(commands: impl Iterator<Item = &'a Command>) -> bool {
    let mut readers = commands.flat_map(stdin_readers).skip_while(|name| *name == "read");
    readers.nth(1).is_some()
}

/// The names of the commands that are sure to read the stdin of `command`, in order.
fn stdin_readers(command: &Command) -> Vec<&str> {
    let is_input = |kind| {
        !matches!(
            kind,
            RedirectKind::Output
                | RedirectKind::Append
                | RedirectKind::Clobber
                | RedirectKind::OutputBoth
                | RedirectKind::DupOutput
        )
    };
    if redirects(command).iter().any(|from| is_input(from.kind)) {
        return Vec::new();
    }
    match command {
        Command::Simple(simple) => {
            let arguments: Vec<_> = simple
                .args
                .iter()
                .map(|word| syntax::literal(word).unwrap_or("1").to_owned())
                .collect();
            let reads = |name: &&str| {
                if *name == "read" {
                    !arguments.iter().any(|word| word.starts_with('-') && word.contains('u'))
                } else {
                    tools::reads_stdin(name, &arguments)
                }
            };
            syntax::name(command).filter(reads).into_iter().collect()
        }
        Command::Pipeline(pipeline) => pipeline.commands.iter().take(1).flat_map(stdin_readers).collect(),
        Command::List(list) => {
            let sure = list
                .rest
                .iter()
                .filter(|(operator, _)| *operator != ListOperator::Or)
                .map(|(_, next)| next);
            [&*list.first].into_iter().chain(sure).flat_map(stdin_readers).collect()
        }
        Command::Compound(CompoundCommand::BraceGroup(commands) | CompoundCommand::Subshell(commands), _) => {
            commands.iter().flat_map(stdin_readers).collect()
        }
        _ => Vec::new(),
    }
}
