//! Walks the interpreter's syntax tree.

use bashkit::parser::{AssignmentValue, Command, CompoundCommand, ParseOptions, Parser, Redirect, Word, WordPart};

use super::interpreter::{MAX_PARSER_STEPS, MAX_SYNTAX_DEPTH};

/// The commands of `text`, up to its first syntax error.
pub(super) fn parse(text: &str) -> Vec<Command> {
    let options = ParseOptions {
        extglob: true,
        ..ParseOptions::default()
    };
    Parser::with_limits(text, MAX_SYNTAX_DEPTH, MAX_PARSER_STEPS)
        .with_options(options)
        .parse_recovering()
        .0
        .commands
}

/// `roots` and every command inside them, in substitutions too, each before those that it contains.
pub(super) fn descendants<'a>(roots: impl IntoIterator<Item = &'a Command>) -> Vec<&'a Command> {
    let mut stack: Vec<_> = roots.into_iter().collect();
    stack.reverse();
    let mut commands = Vec::new();
    while let Some(command) = stack.pop() {
        commands.push(command);
        let substitutions = words(command).into_iter().flat_map(substituted);
        stack.extend(
            substitutions
                .chain(children(command))
                .collect::<Vec<_>>()
                .into_iter()
                .rev(),
        );
    }
    commands
}

/// The commands in a word's substitutions.
pub(super) fn substituted(word: &Word) -> impl Iterator<Item = &Command> {
    word.parts.iter().flat_map(|part| match part {
        WordPart::CommandSubstitution(commands) | WordPart::ProcessSubstitution { commands, .. } => &commands[..],
        _ => &[],
    })
}

/// The commands that are direct parts of `command`.
pub(super) fn children(command: &Command) -> Vec<&Command> {
    let compound = match command {
        Command::Simple(_) => return Vec::new(),
        Command::Pipeline(pipeline) => return pipeline.commands.iter().collect(),
        Command::List(list) => {
            return [&*list.first]
                .into_iter()
                .chain(list.rest.iter().map(|(_, next)| next))
                .collect();
        }
        Command::Function(function) => return vec![&function.body],
        Command::Compound(compound, _) => compound,
    };
    let lists: Vec<&Vec<Command>> = match compound {
        CompoundCommand::If(choice) => {
            let others = choice
                .elif_branches
                .iter()
                .flat_map(|(condition, body)| [condition, body]);
            [&choice.condition, &choice.then_branch]
                .into_iter()
                .chain(others)
                .chain(&choice.else_branch)
                .collect()
        }
        CompoundCommand::Case(choice) => choice.cases.iter().map(|case| &case.commands).collect(),
        CompoundCommand::While(repeat) => vec![&repeat.condition, &repeat.body],
        CompoundCommand::Until(repeat) => vec![&repeat.condition, &repeat.body],
        CompoundCommand::For(repeat) => vec![&repeat.body],
        CompoundCommand::ArithmeticFor(repeat) => vec![&repeat.body],
        CompoundCommand::Select(menu) => vec![&menu.body],
        CompoundCommand::Subshell(commands) | CompoundCommand::BraceGroup(commands) => vec![commands],
        CompoundCommand::Time(timed) => return timed.command.as_deref().into_iter().collect(),
        CompoundCommand::Coproc(job) => return vec![&job.body],
        CompoundCommand::Arithmetic(_) | CompoundCommand::Conditional(_) => Vec::new(),
    };
    lists.into_iter().flatten().collect()
}

pub(super) fn redirects(command: &Command) -> &[Redirect] {
    match command {
        Command::Simple(simple) => &simple.redirects,
        Command::Compound(_, redirects) => redirects,
        _ => &[],
    }
}

/// The words that belong to `command` itself.
pub(super) fn words(command: &Command) -> Vec<&Word> {
    let mut words: Vec<&Word> = match command {
        Command::Simple(simple) => {
            let values = simple
                .assignments
                .iter()
                .filter_map(|assignment| match &assignment.value {
                    AssignmentValue::Scalar(word) => Some(word),
                    AssignmentValue::Array(_) => None,
                });
            values.chain([&simple.name]).chain(&simple.args).collect()
        }
        Command::Compound(CompoundCommand::For(repeat), _) => repeat.words.iter().flatten().collect(),
        Command::Compound(CompoundCommand::Case(choice), _) => vec![&choice.word],
        Command::Compound(CompoundCommand::Conditional(words), _) => words.iter().collect(),
        _ => Vec::new(),
    };
    words.extend(redirects(command).iter().map(|redirect| &redirect.target));
    words.extend(array_elements(command));
    words
}

/// The words in the array assignments of `command`.
pub(super) fn array_elements(command: &Command) -> Vec<&Word> {
    let Command::Simple(simple) = command else {
        return Vec::new();
    };
    let assigned = simple
        .assignments
        .iter()
        .flat_map(|assignment| match &assignment.value {
            AssignmentValue::Array(words) => &words[..],
            AssignmentValue::Scalar(_) => &[],
        });
    let declared = simple
        .args
        .iter()
        .flat_map(|word| &word.parts)
        .flat_map(|part| match part {
            WordPart::CompoundAssignment { elements, .. } => &elements[..],
            _ => &[],
        });
    assigned.chain(declared).collect()
}

/// The text of a word that has no expansion.
pub(super) fn literal(word: &Word) -> Option<&str> {
    match &word.parts[..] {
        [] => Some(""),
        [WordPart::Literal(text)] => Some(text),
        _ => None,
    }
}

/// The name of a simple command, if it has no expansion.
pub(super) fn name(command: &Command) -> Option<&str> {
    if let Command::Simple(simple) = command {
        literal(&simple.name)
    } else {
        None
    }
}
