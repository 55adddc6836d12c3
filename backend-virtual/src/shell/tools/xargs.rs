//! `xargs`. Its commands run one after another, which is one of the orders that `-P` allows.

use bashkit::ExecOptions;

use super::call::{Call, Result, Stream, error, unsupported};
use super::files::lines;
use crate::shell::charset::Charset;
use crate::shell::file_system::TreeFileSystem;
use crate::shell::interpreter::nested_interpreter;

/// The bytes of arguments that GNU's `xargs` gives to one command.
const MAX_COMMAND_BYTES: usize = 128 * 1024;

/// Splits a line at blanks, except in quotes and after a backslash. With `is_one_word`, only leading blanks
/// are dropped.
fn split_words(line: &str, is_one_word: bool) -> Result<Vec<String>> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut quote = None;
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match (c, quote) {
            (_, Some(open)) if c == open => quote = None,
            ('\'' | '"', None) => {
                quote = Some(c);
                word.get_or_insert_default();
            }
            (' ' | '\t', None) if !is_one_word || word.is_none() => words.extend(word.take()),
            ('\\', None) => word.get_or_insert_default().extend(chars.next()),
            _ => word.get_or_insert_default().push(c),
        }
    }
    if quote.is_some() {
        return error("unmatched quote; by default quotes are special to xargs unless you use the -0 option");
    }
    words.extend(word);
    Ok(words)
}

pub(super) async fn xargs(call: &mut Call<'_>) -> Result {
    let placeholder = call
        .value("I")
        .or(call.has("i").then(|| call.value("i").unwrap_or("{}".into())));
    let delimiter = match call.value("d").as_deref().map(str::as_bytes) {
        None => call.has("0").then_some(0),
        Some(&[byte]) => Some(byte),
        Some(br"\n") => Some(b'\n'),
        Some(br"\t") => Some(b'\t'),
        Some(br"\0") => Some(0),
        Some(_) => return unsupported("this value for -d"),
    };
    call.number::<u32>("P")?;
    let limit = call.number::<std::num::NonZeroUsize>(call.last_of(&["n", "L"]).unwrap_or("n"))?;
    let limit = if placeholder.is_some() {
        1
    } else {
        limit.map_or(usize::MAX, Into::into)
    };
    let data = call.read(&call.value("a").unwrap_or("-".into())).await?;
    // What `limit` counts: lines for `-L`, and else words.
    let mut units: Vec<Vec<String>> = Vec::new();
    let mut outcome = Ok(());
    for line in lines(&data, delimiter.unwrap_or(b'\n')) {
        let line = Charset::Utf8.decode(line);
        match if delimiter.is_some() {
            Ok(vec![line.into_owned()])
        } else {
            split_words(&line, placeholder.is_some())
        } {
            Ok(words) if call.last_of(&["n", "L"]) == Some("L") => units.extend((!words.is_empty()).then_some(words)),
            Ok(words) => units.extend(words.into_iter().map(|word| vec![word])),
            Err(failure) => {
                outcome = Err(failure);
                break;
            }
        }
    }
    if units.is_empty() && !call.has("r") && placeholder.is_none() && outcome.is_ok() {
        units.push(Vec::new());
    }
    let template = call.operands_or("echo");
    let size = |words: &[String]| words.iter().map(|word| word.len() + 1).sum::<usize>();
    let mut bash = nested_interpreter(
        TreeFileSystem::new(call.shell),
        &call.context.cwd.to_string_lossy(),
        call.context.env,
        None,
    );
    let mut units = units.into_iter().peekable();
    while let Some(mut words) = units.next() {
        let mut bytes = size(&template) + size(&words);
        for _ in 1..limit {
            let Some(unit) = units.next_if(|unit| bytes + size(unit) <= MAX_COMMAND_BYTES) else {
                break;
            };
            bytes += size(&unit);
            words.extend(unit);
        }
        let command = match &placeholder {
            Some(placeholder) => {
                call.require_room(template.concat().matches(placeholder).count() * bytes)?;
                template
                    .iter()
                    .map(|word| word.replace(placeholder, &words.concat()))
                    .collect()
            }
            None => [template.clone(), words].concat(),
        };
        if call.has("t") {
            call.emit(Stream::Stderr, (command.join(" ") + "\n").as_bytes())?;
        }
        // `env` runs only programs, and not the shell's built-ins.
        let line = format!("umask {:o}; env -- \"$@\"", call.umask);
        let result = bash
            .exec_with_options(&line, ExecOptions::new().positional(command).stdin(Vec::new()))
            .await?;
        call.shell.release_memory(result.stdout.as_bytes());
        call.write(result.stdout.as_bytes())?;
        call.emit(Stream::Stderr, result.stderr.as_bytes())?;
        call.flush().await?;
        match result.exit_code {
            0 => {}
            255 => {
                call.error_code = 124;
                return error(format!("{}: exited with status 255; aborting", template[0]));
            }
            code @ (126 | 127) if !matches!(template[0].as_str(), "sh" | "bash") => {
                call.exit_code = code;
                return Ok(());
            }
            _ => call.exit_code = 123,
        }
    }
    outcome
}
