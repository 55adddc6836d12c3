//! `patch`, for unified diffs. If any hunk does not apply, the call is refused and no file changes.

use std::collections::HashMap;
use std::iter::Peekable;

use super::call::{Call, Context, Result, error, unsupported};
use super::files::{base_name, folder_name};
use crate::shell::names::to_text;
use crate::tree::{LastLink, Node, Tree};

const NO_FILE: &str = "/dev/null";
/// How many lines of context at each end of a hunk may be ignored.
const MAX_FUZZ: usize = 2;

struct Hunk {
    /// The number of the first line, in the old file and in the new one.
    starts: [usize; 2],
    /// The old lines and the new lines, each with the context.
    sides: [Vec<Vec<u8>>; 2],
    context_before: usize,
    context_after: usize,
}

struct FilePatch {
    names: [String; 2],
    hunks: Vec<Hunk>,
}

pub(super) async fn patch(call: &mut Call<'_>) -> Result {
    call.error_code = 2;
    let source = call.value("i").or(call.operands.get(1).cloned()).unwrap_or("-".into());
    let text = call.read(&source).await?;
    let patches = parse(&text, call.has("R"))?;
    if patches.is_empty() && !text.is_empty() {
        return unsupported("input that is not a unified diff");
    }
    // The new content of each file. `None` removes the file.
    let mut results: HashMap<String, Option<Vec<u8>>> = HashMap::new();
    let mut backups = Vec::new();
    let mut log = String::new();
    for patch in &patches {
        let name = file_to_patch(call, patch)?;
        let old = match results.remove(&name) {
            Some(content) => content.unwrap_or_default(),
            None if call.exists(&name) => call.read(&name).await?.to_vec(),
            None => Vec::new(),
        };
        if patch.names[0] == NO_FILE && !old.is_empty() {
            return unsupported(format!("a patch that creates '{name}', which exists"));
        }
        let shown = if name.contains(' ') {
            format!("'{name}'")
        } else {
            name.clone()
        };
        log += &format!(
            "{} file {shown}\n",
            if call.has("dry-run") { "checking" } else { "patching" }
        );
        let exact_length = log.len();
        let new = apply(call, &old, &patch.hunks, &name, &mut log)?;
        if call.has("b") || (log.len() > exact_length && !call.has("no-backup-if-mismatch")) {
            backups.push((name.clone(), old));
        }
        results.insert(
            name,
            Some(new).filter(|new| !new.is_empty() || patch.names[1] != NO_FILE),
        );
    }
    call.print(if call.has("s") { "" } else { &log })?;
    if call.has("dry-run") {
        return Ok(());
    }
    let backups = backups
        .into_iter()
        .map(|(name, old)| (format!("{name}.orig"), name, Some(old)));
    for (name, model, content) in backups.chain(results.into_iter().map(|(name, new)| (name.clone(), name, new))) {
        let Some(content) = content else {
            call.at(&name, Tree::remove).about(&name)?;
            // The folders that are left empty go too.
            for (end, _) in name.rmatch_indices('/') {
                call.at(&name[..end], |tree, path| {
                    tree.get(path, LastLink::Keep)?
                        .names()
                        .map(drop)
                        .and_then(|()| tree.remove(path))
                })
                .ok();
            }
            continue;
        };
        let mode = call
            .entry(&model, LastLink::Follow)
            .map_or(0o666 & !call.umask, |entry| entry.node.mode);
        call.make_folders(folder_name(&name))?;
        call.at(&name, |tree, path| tree.replace(path, Node::file(content, mode)))
            .about(&name)?;
    }
    Ok(())
}

fn file_to_patch(call: &Call<'_>, patch: &FilePatch) -> Result<String> {
    if let Some(name) = call.operands.first() {
        return Ok(name.clone());
    }
    let stripped: Option<usize> = call.number("p")?;
    let strip = |name: &'_ String| match stripped {
        Some(count) => name.splitn(count.saturating_add(1), '/').nth(count).map(str::to_owned),
        None => Some(base_name(name).to_owned()),
    };
    let mut names: Vec<_> = patch
        .names
        .iter()
        .filter(|name| *name != NO_FILE)
        .filter_map(strip)
        .collect();
    let creates = patch.hunks.iter().all(|hunk| hunk.starts[0] == 0);
    names.retain(|name| !name.starts_with('/') && !name.contains("../") && (creates || call.exists(name)));
    let best = names
        .into_iter()
        .min_by_key(|name| (name.matches('/').count(), base_name(name).len(), name.len()));
    best.map_or_else(
        || {
            unsupported(format!(
                "a patch for '{}', which is not found: check -p",
                patch.names[1]
            ))
        },
        Ok,
    )
}

fn parse(text: &[u8], is_reversed: bool) -> Result<Vec<FilePatch>> {
    let name_of = |header: &[u8]| {
        to_text(
            header
                .split(|byte| *byte == b'\t')
                .next()
                .unwrap_or_default()
                .trim_ascii(),
        )
        .replace('"', "")
    };
    let mut patches: Vec<FilePatch> = Vec::new();
    let mut lines = text.split_inclusive(|byte| *byte == b'\n').peekable();
    while let Some(line) = lines.next() {
        if [
            "rename from ",
            "copy from ",
            "old mode ",
            "new file mode 100755",
            "new file mode 120",
            "GIT binary",
        ]
        .iter()
        .any(|start| line.starts_with(start.as_bytes()))
        {
            return unsupported(format!("the line '{}' of a Git diff", to_text(line.trim_ascii())));
        } else if let Some(old) = line.strip_prefix(b"--- ")
            && let Some(new) = lines.next_if(|next| next.starts_with(b"+++ "))
        {
            // `diff -N` marks a missing file by the time 0.
            let mut names = [old, &new[4..]].map(|header| {
                if memchr::memmem::find(header, b"\t1970-01-01 00:00:00").is_some() {
                    NO_FILE.into()
                } else {
                    name_of(header)
                }
            });
            names.rotate_left(is_reversed.into());
            patches.push(FilePatch {
                names,
                hunks: Vec::new(),
            });
        } else if line.starts_with(b"@@ -")
            && let Some(patch) = patches.last_mut()
        {
            let Some(mut hunk) = parse_hunk(line, &mut lines) else {
                return error("malformed patch");
            };
            hunk.starts.rotate_left(is_reversed.into());
            hunk.sides.rotate_left(is_reversed.into());
            patch.hunks.push(hunk);
        }
    }
    patches.retain(|patch| !patch.hunks.is_empty());
    Ok(patches)
}

fn parse_hunk<'a>(header: &[u8], lines: &mut Peekable<impl Iterator<Item = &'a [u8]>>) -> Option<Hunk> {
    let header = String::from_utf8_lossy(header);
    let mut ranges = header.split(' ').skip(1).map(|range| {
        let (start, length) = range.get(1..)?.split_once(',').unwrap_or((&range[1..], "1"));
        Some((start.parse::<u32>().ok()? as usize, length.parse::<usize>().ok()?))
    });
    let [old, new] = [ranges.next()??, ranges.next()??];
    let mut hunk = Hunk {
        starts: [old.0, new.0],
        sides: Default::default(),
        context_before: 0,
        context_after: 0,
    };
    let mut has_changed = false;
    while hunk.sides[0].len() < old.1 || hunk.sides[1].len() < new.1 {
        let line = lines.next()?;
        let (sides, mut content) = match line.split_first()? {
            (b' ', content) => (0..2, content),
            (b'\n', _) => (0..2, line),
            (b'-', content) => (0..1, content),
            (b'+', content) => (1..2, content),
            _ => return None,
        };
        if lines.next_if(|next| next.starts_with(b"\\")).is_some() {
            content = content.strip_suffix(b"\n")?;
        }
        has_changed |= sides.len() == 1;
        hunk.context_before += usize::from(!has_changed);
        hunk.context_after = if sides.len() == 1 { 0 } else { hunk.context_after + 1 };
        hunk.sides[sides]
            .iter_mut()
            .for_each(|side| side.push(content.to_vec()));
    }
    (has_changed && hunk.sides[0].len() == old.1 && hunk.sides[1].len() == new.1).then_some(hunk)
}

fn apply(call: &Call<'_>, old: &[u8], hunks: &[Hunk], name: &str, log: &mut String) -> Result<Vec<u8>> {
    let lines: Vec<_> = old.split_inclusive(|byte| *byte == b'\n').collect();
    let mut new: Vec<&[u8]> = Vec::new();
    let mut copied = 0;
    let mut offset = 0;
    for (number, hunk) in (1..).zip(hunks) {
        call.require_room(0)?;
        let stated = hunk.starts[0].saturating_sub((!hunk.sides[0].is_empty()).into());
        let expected = stated.saturating_add_signed(offset);
        let found = (0..=MAX_FUZZ).find_map(|fuzz| Some((locate(&lines, hunk, expected, copied, fuzz)?, fuzz)));
        let Some((start, fuzz)) = found else {
            return unsupported(format!("hunk #{number} for '{name}', which does not apply"));
        };
        offset = start.cast_signed() - stated.cast_signed();
        if offset != 0 || fuzz > 0 {
            let fuzz = if fuzz > 0 {
                format!(" with fuzz {fuzz}")
            } else {
                String::new()
            };
            let moved = if offset == 0 {
                String::new()
            } else {
                format!(" (offset {offset} line{})", if offset == 1 { "" } else { "s" })
            };
            *log += &format!(
                "Hunk #{number} succeeded at {}{fuzz}{moved}.\n",
                start + new.len() + 1 - copied
            );
        }
        new.extend(&lines[copied..start + hunk.context_before]);
        new.extend(
            hunk.sides[1][hunk.context_before..hunk.sides[1].len() - hunk.context_after]
                .iter()
                .map(Vec::as_slice),
        );
        copied = start + hunk.sides[0].len() - hunk.context_after;
    }
    new.extend(&lines[copied..]);
    Ok(new.concat())
}

/// The line nearest to `expected` at which the hunk's old lines start, if `fuzz` lines of context may differ.
fn locate(lines: &[&[u8]], hunk: &Hunk, expected: usize, earliest_change: usize, fuzz: usize) -> Option<usize> {
    let old = &hunk.sides[0];
    let context = hunk.context_before.max(hunk.context_after);
    if fuzz > context {
        return None;
    }
    // A hunk with less context at one end belongs at that end of the file.
    let [skip_before, skip_after] =
        [hunk.context_before, hunk.context_after].map(|own| (fuzz + own).checked_sub(context));
    let compared = skip_before.unwrap_or(0)..old.len() - skip_after.unwrap_or(0);
    let fits = |start: &usize| {
        start + hunk.context_before >= earliest_change
            && (skip_before.is_some() || hunk.starts[0] > 1 || *start == 0)
            && (skip_after.is_some() || start + old.len() == lines.len())
            && lines
                .get(start + compared.start..start + compared.end)
                .is_some_and(|found| found == &old[compared.clone()])
    };
    let expected = expected.min(lines.len());
    (0..=lines.len())
        .flat_map(|distance| [Some(expected + distance), expected.checked_sub(distance)])
        .flatten()
        .find(fits)
}
