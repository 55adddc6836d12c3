//! Rewrites shell constructs that the interpreter gets wrong into equivalent ones that it gets right.
//!
//! The syntax tree has no usable positions, so a regular expression finds the candidates, and each rewrite carries a
//! numbered marker. The text is parsed with every candidate rewritten. A rewrite is kept only if its marker shows up as
//! code, which leaves strings, comments and here-documents as they were.

use std::collections::HashSet;
use std::sync::LazyLock;

use bashkit::parser::{Command, CompoundCommand};
use regex_automata::meta::Regex;
use regex_automata::util::captures::Captures;

use super::syntax::{self, descendants};

/// A built-in that does nothing. Before any such command, the interpreter buffers the rest of a pipe.
pub(super) const BUFFER_STDIN: &str = "__sandkit_buffer";
const OPERAND: &str = "__sandkit_operand";

/// The commands that leave a pipe alone. Any other may discard what `read` has not yet taken from it.
const HARMLESS_TO_PIPES: &[&str] = &[
    "", ":", "[", "break", "cd", "continue", "declare", "echo", "exit", "export", "false", "local", "printf", "read",
    "return", "set", "shift", "sleep", "test", "true", "unset",
];

static CANDIDATES: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let word = r#"((?:"(?:[^"\\]|\\.)*"|'[^']*'|\$\{[^}]*\}|\$\([^()]*\)|[^\s"'()&|;])+)"#;
    let patterns = [
        // A compound command that reads a pipe.
        r"(?:^|[^|])\|&?(?:\s|\\\n)*(?:while|until|if|\{|\(|for\s[^;\n]*[;\n]\s*do)\s|\|\s+\((?-u:\b)".to_owned(),
        // A test of a file. `[[` takes an empty path for the current folder, and every file for executable.
        format!(r"(?:\[\[|&&|\|\||!|\()(?:\s|\\\n)+(-[a-hkpr-suwxGLOS]) +{word}"),
        format!(r"(?:\[\[|&&|\|\||!|\()\s+{word} +(-nt|-ot|-ef) +{word}"),
    ];
    Regex::new_many(&patterns).ok()
});

/// The part of `text` that one rewrite replaces, and what replaces it.
fn edit(text: &str, found: &Captures, number: usize) -> Option<(std::ops::Range<usize>, String)> {
    let whole = found.get_match()?;
    let group = |index| Some(&text[found.get_group(index)?]);
    // An assignment expands a word as `[[` does, without splitting it.
    let variable = format!("{OPERAND}{number}");
    let test = match whole.pattern().as_usize() {
        0 if text[whole.end()..].starts_with(BUFFER_STDIN) => return None,
        0 => return Some((whole.end()..whole.end(), format!("{BUFFER_STDIN} {number}; "))),
        1 => format!("{variable}={}; builtin test {} \"${variable}\"", group(2)?, group(1)?),
        _ => format!(
            "{variable}={}; {OPERAND}={}; builtin test \"${variable}\" {} \"${OPERAND}\"",
            group(1)?,
            group(3)?,
            group(2)?
        ),
    };
    Some((
        found.get_group(1)?.start..whole.end(),
        format!("-n \"$({test} && builtin echo y)\""),
    ))
}

/// The rewritten script, or `None` if there is nothing to rewrite.
pub(super) fn rewrite(text: &str) -> Option<String> {
    if !text.contains("[[")
        && !(text.contains('|')
            && ["while", "until", "if", "for", "{", "("]
                .iter()
                .any(|word| text.contains(word)))
    {
        return None;
    }
    let candidates = CANDIDATES.as_ref()?.captures_iter(text).enumerate();
    let mut edits: Vec<_> = candidates
        .filter_map(|(number, found)| Some((number, edit(text, &found, number)?)))
        .collect();
    let apply = |edits: &[(usize, (std::ops::Range<usize>, String))]| {
        let mut result = String::new();
        let mut copied = 0;
        for (_, (range, replacement)) in edits {
            result.extend([&text[copied..range.start], replacement]);
            copied = range.end;
        }
        (!edits.is_empty()).then(|| result + &text[copied..])
    };
    let trial = syntax::parse(&apply(&edits)?);
    let confirmed: HashSet<_> = descendants(&trial).into_iter().flat_map(markers).collect();
    edits.retain(|(number, _)| confirmed.contains(number));
    apply(&edits)
}

/// The numbers of the rewrites that are right for `command`.
fn markers(command: &Command) -> Vec<usize> {
    match command {
        Command::Pipeline(pipeline) => pipeline.commands.iter().skip(1).filter_map(buffer_marker).collect(),
        Command::Compound(CompoundCommand::Conditional(words), _) => {
            let commands = descendants(words.iter().flat_map(syntax::substituted));
            let number_of = |command: &Command| match command {
                Command::Simple(simple) => simple.assignments.first()?.name.strip_prefix(OPERAND)?.parse().ok(),
                _ => None,
            };
            commands.into_iter().filter_map(number_of).collect()
        }
        _ => Vec::new(),
    }
}

/// The marker at the start of a pipeline's stage, if the stage would lose input without it. Other stages go on
/// streaming, which an endless writer needs.
fn buffer_marker(stage: &Command) -> Option<usize> {
    let mut commands = descendants([stage]);
    commands.retain(|command| matches!(command, Command::Simple(_)));
    let [first @ Command::Simple(marker), others @ ..] = &commands[..] else {
        return None;
    };
    let is_harmless = |command: &&Command| syntax::name(command).is_some_and(|name| HARMLESS_TO_PIPES.contains(&name));
    if syntax::name(first) != Some(BUFFER_STDIN) || others.len() < 2 || others.iter().all(is_harmless) {
        return None;
    }
    syntax::literal(marker.args.first()?)?.parse().ok()
}
