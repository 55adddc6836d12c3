//! `chmod`, and the modes that it, `mkdir -m` and `install -m` take.

use super::Options;
use super::call::{Call, Context, Result, error, unsupported};
use super::stat::permissions;
use crate::tree::{Content, LastLink};

/// The mode that `text`, such as `644` or `u+x,go-w`, makes of the mode `old`.
pub(super) fn apply(text: &str, old: u32, is_folder: bool, umask: u32) -> Result<u32> {
    let invalid = || error(format!("invalid mode: '{text}'"));
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        // A folder keeps its setuid and setgid bits unless the number has five digits.
        let kept = if is_folder && text.len() < 5 { old & 0o6000 } else { 0 };
        return u32::from_str_radix(text, 8)
            .ok()
            .filter(|mode| *mode <= 0o7777)
            .map_or_else(invalid, |mode| Ok(mode | kept));
    }
    let mut mode = old;
    for clause in text.split(',') {
        let mut actions = clause.trim_start_matches(['u', 'g', 'o', 'a']);
        let who = clause[..clause.len() - actions.len()]
            .chars()
            .fold(0, |bits, letter| match letter {
                'u' => bits | 0o4700,
                'g' => bits | 0o2070,
                'o' => bits | 0o1007,
                _ => 0o7777,
            });
        if !actions.starts_with(['+', '-', '=']) {
            return invalid();
        }
        while let Some((operator, rest)) = actions.split_at_checked(1) {
            let letters;
            (letters, actions) = rest.split_at(rest.find(['+', '-', '=']).unwrap_or(rest.len()));
            let mut bits = 0;
            for letter in letters.chars() {
                bits |= match letter {
                    'r' => 0o444,
                    'w' => 0o222,
                    'X' if !is_folder && mode & 0o111 == 0 => 0,
                    'x' | 'X' => 0o111,
                    's' => 0o6000,
                    't' => 0o1000,
                    'u' => (mode >> 6 & 7) * 0o111,
                    'g' => (mode >> 3 & 7) * 0o111,
                    'o' => (mode & 7) * 0o111,
                    '0'..='7' => return unsupported(format!("the mode '{text}'")),
                    _ => return invalid(),
                };
            }
            bits &= if who == 0 { !umask } else { who };
            let replaced = (if who == 0 { 0o7777 } else { who }) & !(if is_folder { 0o6000 } else { 0 });
            mode = match operator {
                "+" => mode | bits,
                "-" => mode & !bits,
                _ => mode & !replaced | bits,
            };
        }
    }
    Ok(mode)
}

pub(super) async fn chmod(call: &mut Call<'_>) -> Result {
    // A mode such as `-x` looks like an option.
    let mut arguments = call.context.args.to_vec();
    let is_mode = |word: &String| {
        word.strip_prefix('-')
            .is_some_and(|rest| rest.starts_with(['r', 'w', 'x', 'X', 's', 't']))
    };
    let dashed_mode = arguments
        .iter()
        .take_while(|word| *word != "--")
        .position(is_mode)
        .map(|index| arguments.remove(index));
    call.options = Options::parse("R|recursive v|verbose c|changes reference=", &arguments).or_else(unsupported)?;
    let text = match (call.value("reference"), dashed_mode) {
        (Some(file), _) => format!("{:05o}", call.entry(&file, LastLink::Follow).about(&file)?.node.mode),
        (None, Some(text)) => text,
        (None, None) => call.required_operands().map(|_| call.options.operands.remove(0))?,
    };
    apply(&text, 0, false, 0)?;
    call.for_each(call.required_operands()?, |call, name| {
        let root = call
            .entry(name, LastLink::Follow)
            .about(format!("cannot access '{name}'"))?;
        let entries = if call.has("R") {
            call.walk(root, LastLink::Keep, |entry| {
                !matches!(entry.node.content, Content::Link(_))
            })?
        } else {
            vec![root]
        };
        for entry in entries {
            let old = entry.node.mode;
            let new = apply(&text, old, entry.node.is_folder(), call.umask)?;
            call.at(&entry.path, |tree, path| tree.set_mode(path, new))?;
            let shown = |mode| format!("{mode:04o} ({})", permissions(mode).collect::<String>());
            match call.last_of(&["v", "c"]) {
                Some(_) if new != old => call.print(format!(
                    "mode of '{}' changed from {} to {}\n",
                    entry.path,
                    shown(old),
                    shown(new)
                ))?,
                Some("v") => call.print(format!("mode of '{}' retained as {}\n", entry.path, shown(old)))?,
                _ => {}
            }
        }
        Ok(())
    })
}
