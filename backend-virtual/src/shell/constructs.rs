//! Finds the shell constructs that the interpreter would silently get wrong, and that no rewrite mends.

use std::collections::HashSet;

use bashkit::parser::{Command, CompoundCommand, ListOperator, ParameterOp, RedirectKind, Word, WordPart};

use super::syntax::{self, children, descendants, redirects};
use super::{hazards, tools};

const SHARED_STDIN: &str = "the virtual backend does not support reading stdin after a tool has read it: only `read` \
    leaves the rest for the next command. Save the input to a file first";
const GROUP_DESCRIPTOR: &str =
    "the virtual backend does not support `3<FILE` or `3>&1` on a loop or a group. Use `exec 3<FILE` before it";
const READS_OWN_OUTPUT: &str = "the virtual backend does not support reading a file that a redirection of the \
    same command writes. Write to another file";
const LOST_PIPE: &str = "the virtual backend does not support reading a pipe in `case`, or in the `$(…)` of an \
    argument. \
    Use `| { COMMANDS; }`";
const CAPTURED_DESCRIPTOR: &str = "the virtual backend does not support writing to `>&3` inside `$(…)` after \
    `exec 3>&1`. Use `>&2`";
const STDERR_TO_PROCESS: &str = "the virtual backend does not support `2> >(… >&2)` on a loop or a group. \
    Redirect stderr to a file";
const JOINED_ELEMENTS: &str = "the virtual backend does not support this expansion of `[@]` in an array assignment. \
    Assign it in a statement of its own";
const NESTED_EXPANSION: &str =
    "the virtual backend does not support this `$(…)` or `${…}` inside another `${…}`. Put its value in a variable";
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
    if captures_saved_stdout(&descendants(&script)) {
        return Some(CAPTURED_DESCRIPTOR);
    }
    let stray_bytes = hazards::quoted_stray_bytes(text);
    let has_maps = text.contains(" -A ");
    descendants(&script).into_iter().find_map(|command| {
        let words = syntax::words(command);
        check_command(command).or_else(|| {
            words
                .into_iter()
                .find_map(|word| check_word(word, &stray_bytes, has_maps))
        })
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
    if let Command::Pipeline(pipeline) = command
        && pipeline.commands.iter().skip(1).any(loses_pipe)
    {
        return Some(LOST_PIPE);
    }
    if reads_own_output(command) {
        return Some(READS_OWN_OUTPUT);
    }
    if syntax::array_elements(command).into_iter().any(joins_elements) {
        return Some(JOINED_ELEMENTS);
    }
    let Command::Compound(compound, _) = command else {
        return None;
    };
    if redirects.iter().any(|from| {
        from.fd.is_some_and(|fd| fd > 2)
            && matches!(
                from.kind,
                RedirectKind::Input | RedirectKind::HereString | RedirectKind::DupOutput
            )
    }) {
        return Some(GROUP_DESCRIPTOR);
    }
    // The interpreter would give what such a process writes to stderr to the caller's stdout.
    let stderr_readers = redirects
        .iter()
        .filter(|to| to.fd == Some(2))
        .flat_map(|to| syntax::substituted(&to.target));
    if descendants(stderr_readers)
        .into_iter()
        .flat_map(syntax::redirects)
        .any(|to| to.kind == RedirectKind::DupOutput && syntax::literal(&to.target) == Some("2"))
    {
        return Some(STDERR_TO_PROCESS);
    }
    let is_shared = match compound {
        // A loop runs its commands more than once.
        CompoundCommand::While(_) | CompoundCommand::Until(_) | CompoundCommand::For(_) => {
            shares_stdin(children(command).repeat(2).into_iter())
        }
        CompoundCommand::BraceGroup(_) | CompoundCommand::Subshell(_) => shares_stdin(children(command).into_iter()),
        CompoundCommand::If(choice) => {
            shares_stdin(choice.condition.iter().chain(&choice.then_branch))
                || shares_stdin(choice.condition.iter().chain(choice.else_branch.iter().flatten()))
        }
        _ => false,
    };
    is_shared.then_some(SHARED_STDIN)
}

/// Whether a `$(…)` writes to a descriptor that `exec` made a copy of stdout. The interpreter would capture that.
fn captures_saved_stdout(commands: &[&Command]) -> bool {
    let copies = |command| {
        redirects(command)
            .iter()
            .filter(|to| to.kind == RedirectKind::DupOutput)
    };
    let saved: HashSet<_> = commands
        .iter()
        .copied()
        .filter(|command| syntax::name(command) == Some("exec"))
        .flat_map(copies)
        .filter(|to| syntax::literal(&to.target) == Some("1"))
        .filter_map(|to| Some(to.fd.filter(|fd| *fd > 2)?.to_string()))
        .collect();
    let substitutions = commands
        .iter()
        .copied()
        .flat_map(syntax::words)
        .flat_map(syntax::substituted);
    !saved.is_empty()
        && descendants(substitutions)
            .into_iter()
            .flat_map(copies)
            .any(|to| syntax::literal(&to.target).is_some_and(|fd| saved.contains(fd)))
}

/// Whether a stage of a pipeline reads the pipe at a place that the interpreter does not connect to it.
fn loses_pipe(stage: &Command) -> bool {
    let readers = match stage {
        Command::Simple(_) => {
            let parts = syntax::words(stage).into_iter().flat_map(|word| &word.parts);
            parts
                .flat_map(|part| {
                    if let WordPart::CommandSubstitution(commands) = part {
                        &commands[..]
                    } else {
                        &[]
                    }
                })
                .collect()
        }
        Command::Compound(CompoundCommand::Case(_), _) => children(stage),
        _ => Vec::new(),
    };
    readers.into_iter().any(|reader| !stdin_readers(reader).is_empty())
}

/// Whether `command` reads a file that it writes. Bash empties the file first, and the interpreter may do so last.
fn reads_own_output(command: &Command) -> bool {
    fn targets(command: &Command, kind: RedirectKind) -> impl Iterator<Item = &str> {
        redirects(command)
            .iter()
            .filter(move |redirect| redirect.kind == kind)
            .filter_map(|redirect| syntax::literal(&redirect.target))
    }
    let reads = |reader: &Command, file: &str| {
        let is_in_group = !std::ptr::eq(reader, command);
        let is_operand = matches!(
            syntax::name(reader),
            Some("cat" | "sort" | "sed" | "awk" | "head" | "tail" | "wc" | "cut")
        ) && syntax::words(reader)
            .into_iter()
            .any(|word| syntax::literal(word) == Some(file));
        (is_in_group && is_operand) || targets(reader, RedirectKind::Input).any(|input| input == file)
    };
    // GNU's `cat` fails rather than append a file to itself.
    if let Command::Simple(simple) = command
        && syntax::name(command) == Some("cat")
        && targets(command, RedirectKind::Append).any(|file| {
            !file.starts_with("/dev/") && simple.args.iter().any(|word| syntax::literal(word) == Some(file))
        })
    {
        return true;
    }
    let mut files = targets(command, RedirectKind::Output).filter(|file| !file.starts_with("/dev/"));
    files.any(|file| match command {
        Command::Simple(_) => reads(command, file),
        _ => descendants([command]).into_iter().any(|reader| reads(reader, file)),
    })
}

/// Whether the interpreter makes one element of a word that bash makes several of.
fn joins_elements(word: &Word) -> bool {
    let is_list = |name: &str| name == "@" || name.ends_with("[@]");
    word.parts.iter().any(|part| match part {
        WordPart::ParameterExpansion {
            name,
            operator: ParameterOp::UseReplacement,
            ..
        } => is_list(name),
        WordPart::ParameterExpansion { name, operator, .. } => {
            word.quoted && is_list(name) && *operator != ParameterOp::UseDefault
        }
        WordPart::Transformation { name, .. } => word.quoted && is_list(name),
        WordPart::ArrayIndices { star, .. } => word.quoted && !star,
        _ => false,
    })
}

/// Whether a pattern has `part` where no backslash, single quote or NUL, which is the parser's mark, comes before it.
fn has_unquoted(pattern: &str, part: &str) -> bool {
    pattern
        .match_indices(part)
        .any(|(index, _)| !pattern[..index].ends_with(['\\', '\'', '\0']))
}

fn runs_command(pattern: &str) -> bool {
    has_unquoted(pattern, "$(") || has_unquoted(pattern, "`")
}

fn check_word(word: &Word, stray_bytes: &[u8], has_maps: bool) -> Option<&'static str> {
    word.parts.iter().find_map(|part| match part {
        WordPart::Literal(text) if stray_bytes.iter().any(|byte| text.contains(char::from(*byte))) => {
            Some(BYTE_IN_WORD)
        }
        WordPart::ArrayAccess { index, .. } if has_maps && runs_command(&index.replace("$((", "")) => {
            Some(NESTED_EXPANSION)
        }
        WordPart::Literal(text) if !word.quoted && !text.contains('\n') => {
            hazards::large_braces(text).map(|_| LARGE_BRACES)
        }
        WordPart::ParameterExpansion {
            operator:
                ParameterOp::ReplaceFirst { pattern, replacement } | ParameterOp::ReplaceAll { pattern, replacement },
            ..
        } => {
            // The parser marks a quoted character with a NUL.
            let is_bare = |index: usize| {
                !replacement[..index].ends_with(['\\', '\0'])
                    && replacement[..index].matches(['\'', '"']).count() % 2 == 0
            };

            if replacement.match_indices('&').any(|(index, _)| is_bare(index)) && pattern != "&" {
                return Some(MATCH_IN_REPLACEMENT);
            }
            let has_nested = runs_command(replacement) || has_unquoted(replacement, "${");
            (has_nested || runs_command(pattern) || has_unquoted(pattern, "${")).then_some(NESTED_EXPANSION)
        }
        WordPart::ParameterExpansion {
            operator:
                ParameterOp::RemovePrefixShort
                | ParameterOp::RemovePrefixLong
                | ParameterOp::RemoveSuffixShort
                | ParameterOp::RemoveSuffixLong,
            operand,
            ..
        } => runs_command(operand).then_some(NESTED_EXPANSION),
        WordPart::ParameterExpansion { operand, .. } => {
            let quotes_in_command = |(index, _)| {
                operand[index..]
                    .split(')')
                    .next()
                    .is_some_and(|command| command.contains(['"', '\u{e000}']))
            };
            (has_unquoted(operand, "`") || operand.match_indices("$(").any(quotes_in_command))
                .then_some(NESTED_EXPANSION)
        }
        _ => None,
    })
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
        Command::Simple(_) if syntax::name(command) == Some("") => {
            let substitutions = syntax::words(command).into_iter().flat_map(syntax::substituted);
            substitutions.flat_map(stdin_readers).collect()
        }
        Command::Simple(simple) => {
            // An expansion in quotes is one argument, whose value is taken to be harmless. Any other may be several.
            let is_one_word = |word: &Word| {
                word.quoted
                    && word.parts.iter().all(|part| {
                        matches!(part, WordPart::Literal(_)) || matches!(part, WordPart::Variable(name) if name != "@")
                    })
            };
            let argument = |word| {
                syntax::literal(word)
                    .or(is_one_word(word).then_some("1"))
                    .map(str::to_owned)
            };
            let Some(arguments) = simple.args.iter().map(argument).collect::<Option<Vec<_>>>() else {
                return Vec::new();
            };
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
