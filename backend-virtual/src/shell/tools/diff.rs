//! `diff` and `cmp`.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::ops::Range;
use std::time::UNIX_EPOCH;

use super::call::{Call, Result, error, unsupported};
use super::date;
use super::edits::{self, Change};
use super::files::{base_name, join};
use super::pattern::Globs;
use super::stat::FULL_TIME;
use crate::tree::LastLink;

const MAX_HEADING_BYTES: usize = 40;

pub(super) async fn diff(call: &mut Call<'_>) -> Result {
    call.error_code = 2;
    let [old, new] = &call.operands.clone()[..] else {
        return error("expected two operands");
    };
    if call.value("color").is_some_and(|when| when == "always") {
        return unsupported("--color=always");
    }
    match (call.is_folder(old), call.is_folder(new)) {
        (true, true) => compare_folders(call, [old, new], &Globs::of_option(call, "x")?).await,
        (true, false) => compare_files(call, [&join(old, base_name(new)), new], false).await,
        (false, true) => compare_files(call, [old, &join(new, base_name(old))], false).await,
        (false, false) => compare_files(call, [old, new], false).await,
    }
}

fn report(call: &mut Call<'_>, difference: String) -> Result {
    call.exit_code = call.exit_code.max(1);
    call.print(difference)
}

async fn compare_folders(call: &mut Call<'_>, folders: [&str; 2], excluded: &Globs) -> Result {
    let mut names = BTreeSet::new();
    for folder in folders {
        if let Ok(folder) = call.entry(folder, LastLink::Follow) {
            names.extend(
                call.children(&folder)?
                    .iter()
                    .map(|entry| base_name(&entry.path).to_owned()),
            );
        }
    }
    for name in names.iter().filter(|name| !excluded.matches(name)) {
        let [old, new] = &folders.map(|folder| join(folder, name));
        let exists = [old, new].map(|path| call.exists(path));
        let is_folder = [old, new].map(|path| call.is_folder(path));
        let kind = |side: usize| if is_folder[side] { "directory" } else { "regular file" };
        let result = if exists != [true, true] && !call.has("N") {
            report(call, format!("Only in {}: {name}\n", folders[usize::from(exists[1])]))
        } else if is_folder == [false, false] {
            compare_files(call, [old, new], true).await
        } else if exists == [true, true] && is_folder != [true, true] {
            report(
                call,
                format!("File {old} is a {} while file {new} is a {}\n", kind(0), kind(1)),
            )
        } else if call.has("r") {
            Box::pin(compare_folders(call, [old, new], excluded)).await
        } else {
            call.print(format!("Common subdirectories: {old} and {new}\n"))
        };
        call.recover(result)?;
    }
    Ok(())
}

async fn compare_files(call: &mut Call<'_>, names: [&str; 2], is_in_folder: bool) -> Result {
    let mut data = Vec::new();
    for (name, other) in [(names[0], names[1]), (names[1], names[0])] {
        let counts_as_empty =
            call.has("N") && name != "-" && !name.starts_with("/dev/") && !call.exists(name) && call.exists(other);
        data.push(if counts_as_empty {
            Default::default()
        } else {
            call.read(name).await?
        });
    }
    let given_labels = call.values(&["L"]);
    let [old, new] = [0, 1].map(|side| given_labels.get(side).map_or(names[side], |(_, label)| label));
    let is_binary = !call.has("a") && data.iter().any(|data| data[..data.len().min(4096)].contains(&0));
    let files = [0, 1].map(|side| data[side].split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>());
    let keys = files
        .each_ref()
        .map(|lines| lines.iter().map(|line| comparable(call, line)).collect::<Vec<_>>());
    if keys[0] == keys[1] {
        return if call.has("s") {
            call.print(format!("Files {old} and {new} are identical\n"))
        } else {
            Ok(())
        };
    } else if call.has("q") {
        return report(call, format!("Files {old} and {new} differ\n"));
    } else if is_binary {
        return report(call, format!("Binary files {old} and {new} differ\n"));
    }
    let is_unified = call.last_of(&["u", "U", "unified"]).is_some();
    if call.has("p") && !is_unified {
        return unsupported("-p without -u");
    }
    let context: usize = call
        .number("U")?
        .or(call.number("unified")?)
        .unwrap_or(if is_unified { 3 } else { 0 });
    let changes = edits::changes(call, &keys, context)?;
    let options = call.context.args.iter().filter(|word| !call.operands.contains(word));
    let options: String = options
        .map(|word| {
            if word.contains(['*', '=', ' ', '?']) {
                format!("'{word}' ")
            } else {
                format!("{word} ")
            }
        })
        .collect();
    report(
        call,
        if is_in_folder {
            format!("diff {options}{old} {new}\n")
        } else {
            String::new()
        },
    )?;
    if !is_unified {
        return changes.iter().try_for_each(|change| print_normal(call, &files, change));
    }
    for (side, mark) in ["---", "+++"].into_iter().enumerate() {
        let absent_time = if names[side] == "-" || names[side].starts_with("/dev/") {
            std::time::SystemTime::now()
        } else {
            UNIX_EPOCH
        };
        let time = call
            .entry(names[side], LastLink::Follow)
            .map_or(absent_time, |entry| entry.node.modified);
        let name = if names[side].contains(' ') {
            format!("\"{}\"", names[side])
        } else {
            names[side].into()
        };
        let label = format!("{name}\t{}", date::in_zone(call, time.into())?.format(FULL_TIME));
        call.print(format!(
            "{mark} {}\n",
            given_labels.get(side).map_or(&label, |(_, label)| label)
        ))?;
    }
    let mut hunks = changes.chunk_by(|first, second| second[0].start - first[0].end <= context.saturating_mul(2));
    // For `-p`, each hunk's heading is the last line before it that starts like a definition.
    let mut heading: &[u8] = b"";
    let mut searched = 0;
    hunks.try_for_each(|hunk| {
        if call.has("p") {
            let start = hunk[0][0].start.saturating_sub(context);
            let is_definition = |line: &&&[u8]| line[0].is_ascii_alphabetic() || b"$_".contains(&line[0]);
            heading = files[0][searched..start]
                .iter()
                .rfind(is_definition)
                .unwrap_or(&heading);
            searched = start;
        }
        let heading = heading[..heading.len().min(MAX_HEADING_BYTES)].trim_ascii_end();
        print_unified(call, &files, hunk, context, heading)
    })
}

/// A line without what the options say to ignore.
fn comparable<'a>(call: &Call<'_>, line: &'a [u8]) -> Cow<'a, [u8]> {
    let mut key = Cow::from(line);
    if call.has("strip-trailing-cr")
        && let Some(content) = line.strip_suffix(b"\r\n")
    {
        key = [content, b"\n"].concat().into();
    }
    if call.last_of(&["w", "b", "Z"]).is_some() {
        let mut content = key.trim_ascii_end().to_vec();
        if call.has("w") {
            content.retain(|byte| !byte.is_ascii_whitespace());
        } else if call.has("b") {
            content
                .iter_mut()
                .filter(|byte| byte.is_ascii_whitespace())
                .for_each(|byte| *byte = b' ');
            content.dedup_by(|first, second| *first == b' ' && *second == b' ');
        }
        key = content.into();
    }
    if call.has("i") {
        key.to_ascii_lowercase().into()
    } else {
        key
    }
}

fn print_lines(call: &mut Call<'_>, mark: &str, lines: &[&[u8]]) -> Result {
    for line in lines {
        let note: &[u8] = if line.ends_with(b"\n") {
            b""
        } else {
            b"\n\\ No newline at end of file\n"
        };
        call.write(&[mark.as_bytes(), line, note].concat())?;
    }
    Ok(())
}

fn print_normal(call: &mut Call<'_>, files: &[Vec<&[u8]>; 2], [old, new]: &Change) -> Result {
    let shown = |range: &Range<usize>| {
        if range.len() > 1 {
            format!("{},{}", range.start + 1, range.end)
        } else {
            range.end.to_string()
        }
    };
    let letter = if old.is_empty() {
        'a'
    } else if new.is_empty() {
        'd'
    } else {
        'c'
    };
    call.print(format!("{}{letter}{}\n", shown(old), shown(new)))?;
    print_lines(call, "< ", &files[0][old.clone()])?;
    call.print(if letter == 'c' { "---\n" } else { "" })?;
    print_lines(call, "> ", &files[1][new.clone()])
}

fn print_unified(
    call: &mut Call<'_>,
    files: &[Vec<&[u8]>; 2],
    hunk: &[Change],
    context: usize,
    heading: &[u8],
) -> Result {
    let [old, new] = [0, 1].map(|side| {
        hunk[0][side].start.saturating_sub(context)
            ..files[side]
                .len()
                .min(hunk[hunk.len() - 1][side].end.saturating_add(context))
    });
    let shown = |range: &Range<usize>| match range.len() {
        0 => format!("{},0", range.start),
        1 => range.end.to_string(),
        length => format!("{},{length}", range.start + 1),
    };
    call.print(format!("@@ -{} +{} @@", shown(&old), shown(&new)))?;
    let space: &[u8] = if heading.is_empty() { b"" } else { b" " };
    call.write(&[space, heading, b"\n"].concat())?;
    let mut next = old.start;
    for [removed, added] in hunk {
        print_lines(call, " ", &files[0][next..removed.start])?;
        print_lines(call, "-", &files[0][removed.clone()])?;
        print_lines(call, "+", &files[1][added.clone()])?;
        next = removed.end;
    }
    print_lines(call, " ", &files[0][next..old.end])
}

pub(super) async fn cmp(call: &mut Call<'_>) -> Result {
    call.error_code = 2;
    let names = match &call.required_operands()?[..] {
        [first] => [first.clone(), "-".into()],
        [first, second] => [first.clone(), second.clone()],
        _ => return unsupported("numbers of bytes to skip"),
    };
    if call.has("s")
        && names
            .iter()
            .any(|name| name != "-" && !name.starts_with("/dev/") && !call.exists(name))
    {
        call.exit_code = 2;
        return Ok(());
    }
    let limit = call.number("n")?.unwrap_or(usize::MAX);
    let data = [call.read(&names[0]).await?, call.read(&names[1]).await?];
    let [first, second] = data.each_ref().map(|data| &data[..data.len().min(limit)]);
    call.exit_code = (first != second).into();
    if call.has("s") || first == second {
        return Ok(());
    }
    let shared = first.len().min(second.len());
    let width = shared.to_string().len();
    for index in (0..shared).filter(|index| first[*index] != second[*index]) {
        if !call.has("l") {
            let line = 1 + memchr::memchr_iter(b'\n', &first[..index]).count();
            let unit = if call.charset == crate::shell::charset::Charset::Bytes {
                "char"
            } else {
                "byte"
            };
            return call.print(format!(
                "{} {} differ: {unit} {}, line {line}\n",
                names[0],
                names[1],
                index + 1
            ));
        }
        call.print(format!(
            "{:width$} {:3o} {:3o}\n",
            index + 1,
            first[index],
            second[index]
        ))?;
    }
    if first.len() == second.len() {
        Ok(())
    } else {
        call.warn(format!(
            "EOF on {} after byte {shared}",
            names[usize::from(second.len() == shared)]
        ))
    }
}
