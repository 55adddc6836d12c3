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

use super::builtins::{CHECK_REPLACEMENT, TRANSLATE_REGEX};
use super::regex_operand::{self, is_in_name};
use super::syntax::{self, descendants};

/// A built-in that does nothing. Before any such command, the interpreter buffers the rest of a pipe.
pub(super) const BUFFER_STDIN: &str = "__sandkit_buffer";
/// Starts an argument of `eval` that has the script in hexadecimal digits, and so needs no quotes.
pub(super) const HEX_SCRIPT: &str = "__sandkit_hex_";
/// The environment variable that has the definitions of the exported functions. A session would not keep one whose
/// name starts with `__sandkit`.
pub(super) const EXPORTED_FUNCTIONS: &str = "SANDKIT_EXPORTED_FUNCTIONS";
/// Lets `.` match a line break, as it does in POSIX.
const REGEX_FLAGS: &str = "(?s)";

// The markers. Each is followed by the number of its rewrite.
const COMMAND: &str = "__sandkit_command";
const REGEX: &str = "__sandkit_match";
const EXPANDED: &str = "__sandkit_expanded";
const QUOTED: &str = "__sandkit_quoted";
const ELEMENT: &str = "__sandkit_element";
const OPERAND: &str = "__sandkit_operand";

const QUOTES_IN_PATTERN: &str =
    "the virtual backend does not support this quoting in a pattern of `\"${…}\"`. Put the pattern in a variable";

/// The commands that leave a pipe alone. Any other may discard what `read` has not yet taken from it.
const HARMLESS_TO_PIPES: &[&str] = &[
    "", ":", "[", "break", "cd", "continue", "declare", "echo", "exit", "export", "false", "local", "printf", "read",
    "return", "set", "shift", "sleep", "test", "true", "unset",
];

/// A word, roughly: the trial parse rejects a candidate in which this went wrong.
const WORD: &str = r#"(?:"(?:[^"\\]|\\.)*"|'[^']*'|\$\{[^}]*\}|\$\([^()]*\)|[^\s"'()&|;])+"#;

const SUBSTITUTION: &str = r"\$\((?:[^()]|\([^()]*\))*\)";

#[derive(Clone, Copy)]
enum Kind {
    /// A compound command that reads a pipe. A command in it would discard the rest of the pipe.
    PipedCompound,
    /// A test of a file in `[[`, which takes an empty path for the current folder, and every file for executable.
    FileTest,
    FileComparison,
    /// An array that is assigned `"${other[@]%suffix}"` or the like, which would become one element, or
    /// `${name:+-v "$name"}`, which would be split inside its quotes.
    ArrayAssignment,
    /// An expansion with a pattern. See [`pattern_edit`].
    Pattern,
    /// `${name:-$(… "…")}`, in which each quote would become a private-use character.
    QuotesInDefault,
    /// The right side of `=~`, which the interpreter reads in the syntax of the `regex` crate.
    RegexMatch,
    /// `export -f`, whose functions would not reach a new shell.
    FunctionExport,
}

const KINDS: [Kind; 8] = [
    Kind::PipedCompound,
    Kind::FileTest,
    Kind::FileComparison,
    Kind::ArrayAssignment,
    Kind::Pattern,
    Kind::QuotesInDefault,
    Kind::RegexMatch,
    Kind::FunctionExport,
];

impl Kind {
    fn expression(self) -> String {
        let in_test = r"(?:\[\[|&&|\|\||!|\()(?:\s|\\\n)+";
        match self {
            Self::PipedCompound => {
                r"(?:^|[^|])\|&?(?:\s|\\\n)*(?:while|until|if|\{|\(|for\s[^;\n]*[;\n]\s*do)\s|\|\s+\((?-u:\b)".into()
            }
            Self::FileTest => format!("{in_test}(-[a-hkpr-suwxGLOS]) +({WORD})"),
            Self::FileComparison => format!("{in_test}({WORD}) +(-nt|-ot|-ef) +({WORD})"),
            Self::ArrayAssignment => {
                let start = r"(?:^|[;&|({\n]|then|do|else)\s*((?:(?:local|declare|readonly)(?: +-\w+)* +)?\w+\+?=)";
                let element = r#""?\$\{(?:!\w+\[@\]|\w+:?\+|(?:\w+\[@\]|@)[/#%^,@+])(?:[^{}]|\{[^}]*\})*\}"?"#;
                format!(r"{start}\(\s*((?:{WORD} +)*{element}(?: +{WORD})*)\s*\)")
            }
            Self::Pattern => {
                let piece = format!(r#"[^\\{{}}]|\\.|\$\{{[^{{}}]*\}}|{SUBSTITUTION}|"[^"$]*""#);
                format!(r"\$\{{\w+(?:\[[^\]]*\])?([/#%](?:{piece})*)\}}")
            }
            Self::RegexMatch => " =~ +".into(),
            Self::FunctionExport => r#"export +-f((?: +(?:\w(?:\w|[:.-])*|"?\$\w+"?|"\$\{\w+(?:\[@\])?\}"))+)"#.into(),
            Self::QuotesInDefault => {
                let plain = r"(?:[^\\'{}]|\$\{\w+\})*?";
                format!(r"\$\{{\w+:?[-=+]{plain}({SUBSTITUTION}){plain}\}}")
            }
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
    // `set -u` must end the shell itself, so a plain variable is also expanded outside the subshell.
    let is_variable = |word: &&str| {
        word.strip_prefix('$')
            .is_some_and(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || "_{}".contains(c)))
    };
    let variable = group(2)
        .map(|word| word.trim_matches('"'))
        .filter(is_variable)
        .unwrap_or_default();
    let condition = |assignments, test| {
        format!("\"{variable}$({assignments}; builtin test {test} && builtin echo y)\" != \"{variable}\"")
    };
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
        Kind::QuotesInDefault => {
            let substitution = group(1).filter(|text| text.contains('"') && !text.starts_with("$(("))?;
            let digits = hex::encode(&substitution[2..substitution.len() - 1]);
            let replacement = Some(group(0)?.replacen(substitution, &format!("$(eval {HEX_SCRIPT}{digits})"), 1));
            return Some(Edit {
                number,
                range: whole.range(),
                trial: format!("${{{EXPANDED}{number}}}"),
                replacement,
            });
        }
        Kind::Pattern => {
            let mended = pattern_edit(group(0)?, group(1)?, whole.range(), number);
            let variables = bare_replacement_variables(group(1)?);
            // The check adds an empty string, which would be an element where an array has none.
            let is_checked = text[whole.end()..].starts_with(&format!("$({CHECK_REPLACEMENT}"));
            if variables.is_empty() || is_checked || group(0)?.contains("[@]") {
                return mended;
            }
            let expansion = mended.map_or(group(0).map(str::to_owned), |mended| mended.replacement);
            return Some(Edit {
                number,
                range: whole.range(),
                trial: format!("${{{EXPANDED}{number}}}"),
                replacement: expansion.map(|text| format!("{text}$({CHECK_REPLACEMENT} $? {variables}&& :)")),
            });
        }
        Kind::RegexMatch => return regex_edit(text, whole.end(), number),
        Kind::FunctionExport => {
            let next = text[whole.end()..].trim_start_matches(' ').chars().next();
            let names = group(1).filter(|_| next.is_none_or(|c| ";&|)#\n".contains(c)))?;
            // With `--`, this is no candidate when a session reads the text again.
            let definitions = format!("\"${{{EXPORTED_FUNCTIONS}-}}$(declare -f{names})\"$'\\n'");
            return Some(Edit {
                number,
                range: whole.range(),
                trial: format!("{COMMAND}{number}"),
                replacement: Some(format!(
                    "{{ export -f --{names} && export {EXPORTED_FUNCTIONS}={definitions}; }}"
                )),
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

/// Mends the right side of a `=~`, which starts at `start`.
fn regex_edit(text: &str, start: usize, number: usize) -> Option<Edit> {
    let rest = &text[start..];
    if rest.starts_with(REGEX_FLAGS) || rest.starts_with(['~', '*', '+', '?']) {
        return None;
    }
    let operand = regex_operand::split(rest)?;
    let word = &rest[..operand.length];
    // What is not followed by more of a test is not in one, and the trial must not upset its quotes.
    let next = rest[word.len()..].trim_start_matches([' ', '\t', '\n', '\\']);
    if !["]]", "&&", "||", ")"].iter().any(|end| next.starts_with(end)) || word.contains('`') {
        return None;
    }
    let replacement = if word.trim_end_matches('$').contains('$') {
        // The interpreter allows no quotes here.
        let call = hex::encode(format!("{TRANSLATE_REGEX} $?{} && :", operand.arguments));
        format!("{REGEX_FLAGS}$(eval {HEX_SCRIPT}{call} && :){}", unset_checks(word))
    } else {
        format!("{REGEX_FLAGS}{word}")
    };
    Some(Edit {
        number,
        range: start..start + word.len(),
        trial: format!("${{{REGEX}{number}}}"),
        replacement: Some(replacement),
    })
}

/// Empty expansions of the variables in `word`. They follow a `$(…)` that the word was moved into, so that `set -u`
/// ends the shell itself. The search ends where a variable may be quoted, nested or optional.
pub(super) fn unset_checks(word: &str) -> String {
    let mut checks = String::new();
    let plain = word.split(['\'', '\\']).next().unwrap_or_default();
    for expansion in plain.split('$').skip(1) {
        let start = expansion.trim_start_matches("{#").trim_start_matches('{');
        let (name, rest) = start.split_at(start.find(|c| !is_in_name(c)).unwrap_or(start.len()));
        let is_optional = expansion.starts_with('{') && rest.trim_start_matches(':').starts_with(['-', '+', '=', '[']);
        if name.is_empty() || is_optional {
            break;
        }
        checks += &format!("${{{name}%%*}}");
    }
    checks
}

/// The unquoted variables in the replacement of `/pattern/replacement`, as arguments that each end with a space.
fn bare_replacement_variables(operation: &str) -> String {
    let mut arguments = String::new();
    let Some(operands) = operation.strip_prefix("//").or(operation.strip_prefix('/')) else {
        return arguments;
    };
    let mut quote = None;
    let mut is_in_replacement = false;
    let mut chars = operands.char_indices();
    while let Some((index, c)) = chars.next() {
        match (c, quote) {
            ('\\', None | Some('"')) => drop(chars.next()),
            ('"' | '\'', None) => quote = Some(c),
            (_, Some(open)) if c == open => quote = None,
            ('/', None) => is_in_replacement = true,
            ('$', None) if is_in_replacement => {
                let rest = operands[index + 1..].trim_start_matches('{');
                let name = rest.split(|c| !is_in_name(c)).next();
                arguments.extend(
                    name.filter(|name| !name.is_empty())
                        .map(|name| format!("\"${{{name}-}}\" ")),
                );
            }
            _ => {}
        }
    }
    arguments
}

/// Mends an expansion such as `${name/pattern/replacement}`. `operation` is what follows the name.
///
/// The interpreter runs no `$(…)` in a pattern, and ends a replacement at the brace of an inner `${name}`. Inside
/// double quotes it also drops `\\`, and misreads `'"'`.
fn pattern_edit(expansion: &str, operation: &str, range: Range<usize>, number: usize) -> Option<Edit> {
    static INNER: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new_many(&[r"\$\{[0-9A-Za-z_]+\}", SUBSTITUTION]).ok());
    let head = &expansion[..expansion.len() - operation.len() - 1];
    let is_replacement = operation.starts_with('/');
    let harmless_quotes = [r"\\", r"\'", r"$'\n'", r"$'\t'", r"$'\r'"];
    let has_quotes = harmless_quotes
        .iter()
        .fold(operation.to_owned(), |text, harmless| text.replace(harmless, ""))
        .contains('\'');
    let mut assignments = String::new();
    let mut mended = String::new();
    let mut copied = 0;
    for inner in INNER
        .as_ref()?
        .find_iter(operation)
        .filter(|inner| !has_quotes && !operation[..inner.start()].ends_with('\\'))
    {
        let text = &operation[inner.range()];
        let name = match text.strip_prefix("${") {
            Some(name) if is_replacement && (name.len() == 2 || !name.starts_with(|c: char| c.is_ascii_digit())) => {
                name.trim_end_matches('}').into()
            }
            // The subshell below would drop the final line breaks of a whole text, and join the elements of an array.
            None if !is_replacement && !head.contains('@') => {
                assignments += &format!("{OPERAND}_{}={text}; ", inner.start());
                format!("{OPERAND}_{}", inner.start())
            }
            _ => continue,
        };
        // Where the name would run into the next character, empty quotes end it.
        let runs_on = operation[inner.end()..].starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
        mended += &format!(
            "{}${name}{}",
            &operation[copied..inner.start()],
            if runs_on { "\"\"" } else { "" }
        );
        copied = inner.end();
    }
    let has_inner = copied > 0;
    let step = if has_quotes { 2 } else { 1 };
    let has_bare_backslashes = operation
        .split('\'')
        .step_by(step)
        .any(|unquoted| unquoted.contains(r"\\"));
    let has_quoted_quote = ["'\"'", r"$'\x22", r"$'\x5c"]
        .iter()
        .any(|quote| operation.contains(quote));
    if !has_inner && !has_bare_backslashes && !has_quoted_quote {
        return None;
    }
    let mut mended = format!("{head}{}}}", (mended + &operation[copied..]).replace(r"\\", r"'\'"));
    if !assignments.is_empty() {
        mended = format!("$({assignments}builtin printf %s \"{mended}\")");
    }
    let trial = format!("${{{}{number}}}", if has_inner { EXPANDED } else { QUOTED });
    Some(Edit {
        number,
        range,
        trial,
        replacement: (!has_quotes).then_some(mended),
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
    let has_nested_expansion =
        text.contains("${") && (text.matches('$').count() > 1 || has_any(&["=(", r"\\", "'\"'"]));
    if !(pipes_to_compound || has_nested_expansion || has_any(&["[[", "export -f"])) {
        return Ok(());
    }
    let candidates = CANDIDATES
        .iter()
        .flat_map(|regex| regex.captures_iter(&**text))
        .enumerate();
    let mut edits: Vec<_> = candidates
        .filter_map(|(number, found)| edit(text, &found, number))
        .collect();
    // The operand of `=~` reaches past its candidate, and may contain others.
    edits.dedup_by(|later, earlier| later.range.start < earlier.range.end);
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
            let regexes = words.windows(2).filter(|pair| syntax::literal(&pair[0]) == Some("=~"));
            let regex_numbers = regexes.flat_map(|pair| &pair[1].parts).filter_map(|part| match part {
                WordPart::Variable(name) => number_in(name, REGEX),
                _ => None,
            });
            descendants(words.iter().flat_map(syntax::substituted))
                .into_iter()
                .filter_map(number_of)
                .chain(regex_numbers)
                .collect()
        }
        Command::Simple(_) => Vec::from_iter(syntax::name(command).and_then(|name| number_in(name, COMMAND))),
        _ => Vec::new(),
    };
    for word in syntax::words(command) {
        let is_quoted = word.quoted || word.part_quoted.contains(&true);
        numbers.extend(word.parts.iter().filter_map(|part| match part {
            WordPart::Variable(name) => number_in(name, EXPANDED).or(number_in(name, QUOTED).filter(|_| is_quoted)),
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
