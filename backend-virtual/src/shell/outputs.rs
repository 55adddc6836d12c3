//! Makes a loop, a group or a function open its output file before it runs, as bash does.
//!
//! The interpreter opens the file afterwards, in whichever folder is current by then. But it expands a target that may
//! split into several words beforehand. So each such target becomes a call of [`OPEN_OUTPUT`], which opens the file and
//! prints its absolute path. As in `rewrite`, a trial parse with markers tells code from strings.

use std::collections::HashSet;
use std::sync::LazyLock;

use bashkit::parser::{Command, Word, WordPart};
use regex_automata::meta::Regex;

use super::builtins::{CHECK_OUTPUT, OPEN_OUTPUT};
use super::rewrite::unset_checks;
use super::syntax::{self, descendants};

const MARKER: &str = "__sandkit_output";

/// An operator that redirects to a file, and its target.
static CANDIDATES: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let substitution = r"\$\((?:[^()\n]|\([^()\n]*\))*\)";
    let quoted = format!(r#""(?:{substitution}|[^"\\\n]|\\.)*"|'[^'\n]*'"#);
    Regex::new(&format!(
        r#"(>>?)[ \t]*((?:{quoted}|{substitution}|\$\{{[^}}\n]*\}}|\\.|[^ \t\n"'`\\()&|;<>])+)"#
    ))
    .ok()
});

pub(super) fn open_first(text: &mut String) {
    // Compiling the expression takes longer than most scripts run.
    if !text.contains('>') || !has_redirected_body(text) {
        return;
    }
    let targets: Vec<_> = CANDIDATES
        .iter()
        .flat_map(|regex| regex.captures_iter(&**text))
        .filter_map(|found| Some((found.get_group(1)?.range(), found.get_group(2)?.range())))
        .filter(|(_, target)| {
            let word = &text[target.clone()];
            // The call runs in a subshell, which would lose what `$((n++))` or `${name:=x}` assigns.
            let has_effect = word.contains("$((") || (word.contains("${") && word.contains(['=', '?']));
            !(has_effect || word.starts_with('#') || word.starts_with("/dev/") || word.contains(OPEN_OUTPUT))
        })
        .collect();
    let replace_targets = |replacement: &dyn Fn(usize, &str, &str) -> String| {
        let mut result = String::new();
        let mut copied = 0;
        for (number, (operator, target)) in targets.iter().enumerate() {
            result += &text[copied..target.start];
            result += &replacement(number, &text[operator.clone()], &text[target.clone()]);
            copied = target.end;
        }
        result + &text[copied..]
    };
    let trial = syntax::parse(&replace_targets(&|number, _, word| format!("{MARKER}{number}%{word}%")));
    let confirmed: HashSet<_> = body_targets(&trial).into_iter().filter_map(marker_number).collect();
    *text = replace_targets(&|number, operator, word| {
        if confirmed.contains(&number) {
            let checks = unset_checks(word);
            format!("\"$({OPEN_OUTPUT} $? '{operator}' {word} && :)\"$({CHECK_OUTPUT} $? && :){checks}")
        } else {
            word.into()
        }
    });
}

fn has_redirected_body(text: &str) -> bool {
    let is_file = |target: &&Word| !syntax::literal(target).is_some_and(|path| path.starts_with("/dev/"));
    body_targets(&syntax::parse(text)).iter().any(is_file)
}

/// The targets of the redirections on compound commands, and on calls of the functions that `script` defines.
fn body_targets(script: &[Command]) -> Vec<&Word> {
    let commands = descendants(script);
    let functions: HashSet<_> = commands
        .iter()
        .filter_map(|command| match command {
            Command::Function(function) => Some(function.name.as_str()),
            _ => None,
        })
        .collect();
    let has_body = |command: &&Command| {
        matches!(command, Command::Compound(..)) || syntax::name(command).is_some_and(|name| functions.contains(name))
    };
    let redirects = commands.into_iter().filter(has_body).flat_map(syntax::redirects);
    redirects.map(|redirect| &redirect.target).collect()
}

/// The number in a target's marker, if the candidate was the whole word.
fn marker_number(target: &Word) -> Option<usize> {
    let (WordPart::Literal(first), WordPart::Literal(last)) = (target.parts.first()?, target.parts.last()?) else {
        return None;
    };
    let (number, _) = first.strip_prefix(MARKER)?.split_once('%')?;
    number.parse().ok().filter(|_| last.ends_with('%'))
}
