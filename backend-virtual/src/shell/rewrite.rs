//! Rewrites shell constructs that the interpreter gets wrong into equivalent ones that it gets right.
//!
//! The syntax tree has no usable positions, so a regular expression finds the candidates, and each rewrite carries a
//! numbered marker. The text is parsed with every candidate rewritten. A rewrite is kept only if its marker shows up as
//! code, which leaves strings, comments and here-documents as they were.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::LazyLock;

use bashkit::parser::{Command, CompoundCommand, WordPart};
use regex_automata::meta::Regex;
use regex_automata::util::captures::Captures;

use super::syntax::{self, descendants};

/// A built-in that does nothing. Before any such command, the interpreter buffers the rest of a pipe.
pub(super) const BUFFER_STDIN: &str = "__sandkit_buffer";
const QUOTED: &str = "__sandkit_quoted";
const ELEMENT: &str = "__sandkit_element";
const QUOTES_IN_PATTERN: &str =
    "the virtual backend does not support this quoting in a pattern of `\"${…}\"`. Put the pattern in a variable";
const OPERAND: &str = "__sandkit_operand";

/// The commands that leave a pipe alone. Any other may discard what `read` has not yet taken from it.
const HARMLESS_TO_PIPES: &[&str] = &[
    "", ":", "[", "break", "cd", "continue", "declare", "echo", "exit", "export", "false", "local", "printf", "read",
    "return", "set", "shift", "sleep", "test", "true", "unset",
];

/// A word, roughly: the trial parse rejects a candidate in which this went wrong.
const WORD: &str = r#"(?:"(?:[^"\\]|\\.)*"|'[^']*'|\$\{[^}]*\}|\$\([^()]*\)|[^\s"'()&|;])+"#;

#[derive(Clone, Copy)]
enum Kind {
    /// A compound command that reads a pipe. A command in it would discard the rest of the pipe.
    PipedCompound,
    /// A test of a file in `[[`, which takes an empty path for the current folder, and every file for executable.
    FileTest,
    FileComparison,
    /// An array that is assigned `"${other[@]%suffix}"` or the like, which would become one element.
    ArrayAssignment,
    /// A pattern or replacement with `\\` or `'"'`, which would be dropped inside double quotes.
    QuotedPattern,
}

const KINDS: [Kind; 5] = [
    Kind::PipedCompound,
    Kind::FileTest,
    Kind::FileComparison,
    Kind::ArrayAssignment,
    Kind::QuotedPattern,
];

impl Kind {
    fn expression(self) -> String {
        let in_test = r"(?:\[\[|&&|\|\||!|\()(?:\s|\\\n)+";
        let in_braces = r"(?:[^\\}]|\\.|\$\{\w+\})*";
        match self {
            Self::PipedCompound => {
                r"(?:^|[^|])\|&?(?:\s|\\\n)*(?:while|until|if|\{|\(|for\s[^;\n]*[;\n]\s*do)\s|\|\s+\((?-u:\b)".into()
            }
            Self::FileTest => format!("{in_test}(-[a-hkpr-suwxGLOS]) +({WORD})"),
            Self::FileComparison => format!("{in_test}({WORD}) +(-nt|-ot|-ef) +({WORD})"),
            Self::ArrayAssignment => {
                let start = r"(?:^|[;&|({\n]|then|do|else)\s*((?:(?:local|declare|readonly)(?: +-\w+)* +)?\w+\+?=)";
                let element = r#""?\$\{(?:!\w+\[@\]|(?:\w+\[@\]|@)[/#%^,@+])(?:[^{}]|\{[^}]*\})*\}"?"#;
                format!(r"{start}\(\s*((?:{WORD} +)*{element}(?: +{WORD})*)\s*\)")
            }
            Self::QuotedPattern => format!(r#"\$\{{\w+(?:\[[^\]]*\])?[/#%]{in_braces}(?:\\\\|'"'){in_braces}\}}"#),
        }
    }
}

static CANDIDATES: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new_many(&KINDS.map(|kind| kind.expression().replace(r"\w", "[0-9A-Za-z_]"))).ok());

/// One candidate for a rewrite.
struct Edit {
    number: usize,
    range: Range<usize>,
    /// What replaces the range in the trial. It has the marker.
    trial: String,
    /// What replaces the range in the end. `None` refuses the script.
    replacement: Option<String>,
}

fn edit(text: &str, found: &Captures, number: usize) -> Option<Edit> {
    let whole = found.get_match()?;
    let group = |index| Some(&text[found.get_group(index)?]);
    let from_first_group = || Some(found.get_group(1)?.start..whole.end());
    // An assignment expands a word as `[[` does, without splitting it.
    let operand = format!("{OPERAND}{number}");
    let condition = |assignments, test| format!("-n \"$({assignments}; builtin test {test} && builtin echo y)\"");
    let (range, replacement) = match KINDS[whole.pattern().as_usize()] {
        Kind::PipedCompound if text[whole.end()..].starts_with(BUFFER_STDIN) => return None,
        Kind::PipedCompound => (whole.end()..whole.end(), format!("{BUFFER_STDIN} {number}; ")),
        Kind::FileTest => (
            from_first_group()?,
            condition(
                format!("{operand}={}", group(2)?),
                format!("{} \"${operand}\"", group(1)?),
            ),
        ),
        Kind::FileComparison => {
            let assignments = format!("{operand}={}; {OPERAND}={}", group(1)?, group(3)?);
            (
                from_first_group()?,
                condition(assignments, format!("\"${operand}\" {} \"${OPERAND}\"", group(2)?)),
            )
        }
        Kind::ArrayAssignment => {
            let element = format!("{ELEMENT}{number}");
            let collect = format!(
                "{ELEMENT}s=(); for {element} in {}; do {ELEMENT}s+=(\"${element}\"); done",
                group(2)?
            );
            (
                from_first_group()?,
                format!("{{ {collect}; {}(\"${{{ELEMENT}s[@]}}\"); }}", group(1)?),
            )
        }
        Kind::QuotedPattern => {
            let expansion = group(0)?;
            let is_plain = !expansion
                .replace(r"\\", "")
                .replace(r"\'", "")
                .replace(r"$'\n'", "")
                .replace(r"$'\t'", "")
                .replace(r"$'\r'", "")
                .contains('\'');
            let replacement = is_plain.then(|| expansion.replace(r"\\", r"'\'"));
            return Some(Edit {
                number,
                range: whole.range(),
                trial: format!("${{{QUOTED}{number}}}"),
                replacement,
            });
        }
    };
    Some(Edit {
        number,
        range,
        trial: replacement.clone(),
        replacement: Some(replacement),
    })
}

/// `text` with each edit's range replaced, or `None` if `replacement` has nothing for one.
fn apply(text: &str, edits: &[Edit], replacement: fn(&Edit) -> Option<&String>) -> Option<String> {
    let mut result = String::new();
    let mut copied = 0;
    for edit in edits {
        result += &text[copied..edit.range.start];
        result += replacement(edit)?;
        copied = edit.range.end;
    }
    Some(result + &text[copied..])
}

/// Rewrites a script. On failure, returns why the script must not run.
pub(super) fn rewrite(text: &mut String) -> Result<(), &'static str> {
    // Most scripts have no candidate, and compiling the expressions takes longer than running those.
    let has_any = |parts: &[&str]| parts.iter().any(|part| text.contains(part));
    let pipes_to_compound = text.contains('|') && has_any(&["while", "until", "if", "for", "{", "("]);
    if !(pipes_to_compound || text.contains("[[") || (text.contains("${") && has_any(&["=(", r"\\", "'\"'"]))) {
        return Ok(());
    }
    let candidates = CANDIDATES
        .iter()
        .flat_map(|regex| regex.captures_iter(&**text))
        .enumerate();
    let mut edits: Vec<_> = candidates
        .filter_map(|(number, found)| edit(text, &found, number))
        .collect();
    if let Some(trial) = apply(text, &edits, |edit| Some(&edit.trial)).filter(|_| !edits.is_empty()) {
        let confirmed: HashSet<_> = descendants(&syntax::parse(&trial))
            .into_iter()
            .flat_map(markers)
            .collect();
        edits.retain(|edit| confirmed.contains(&edit.number));
        *text = apply(text, &edits, |edit| edit.replacement.as_ref()).ok_or(QUOTES_IN_PATTERN)?;
    }
    Ok(())
}

fn number_in(name: &str, marker: &str) -> Option<usize> {
    name.strip_prefix(marker)?.parse().ok()
}

/// The numbers of the rewrites that are right for `command`.
fn markers(command: &Command) -> Vec<usize> {
    let mut numbers: Vec<_> = match command {
        Command::Pipeline(pipeline) => pipeline.commands.iter().skip(1).filter_map(buffer_marker).collect(),
        Command::Compound(CompoundCommand::For(repeat), _) => {
            number_in(&repeat.variable, ELEMENT).into_iter().collect()
        }
        Command::Compound(CompoundCommand::Conditional(words), _) => {
            let number_of = |command: &Command| match command {
                Command::Simple(simple) => number_in(&simple.assignments.first()?.name, OPERAND),
                _ => None,
            };
            descendants(words.iter().flat_map(syntax::substituted))
                .into_iter()
                .filter_map(number_of)
                .collect()
        }
        _ => Vec::new(),
    };
    for word in syntax::words(command)
        .into_iter()
        .filter(|word| word.quoted || word.part_quoted.contains(&true))
    {
        numbers.extend(word.parts.iter().filter_map(|part| match part {
            WordPart::Variable(name) => number_in(name, QUOTED),
            _ => None,
        }));
    }
    numbers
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
