//! Tools that count and show sizes: `wc`, `du` and `numfmt`.

use std::collections::HashSet;

use super::call::{Call, Context, Result, error, unsupported};
use super::files::Entry;
use super::pattern::Globs;
use super::stat::{disk_usage, shown_size};
use crate::shell::charset::Charset;
use crate::tree::{Content, Inode, LastLink};

const WC_KEYS: [&str; 5] = ["l", "w", "m", "c", "L"];

/// The counts of `wc`, in the order of [`WC_KEYS`].
fn count(call: &Call<'_>, data: &[u8]) -> Result<[usize; 5]> {
    let mut counts = [memchr::memchr_iter(b'\n', data).count(), 0, 0, data.len(), 0];
    if call.last_of(&["l", "c"]).is_some() && call.last_of(&["w", "m", "L"]).is_none() {
        return Ok(counts);
    }
    let is_utf8 = call.charset == Charset::Utf8;
    if is_utf8 && call.has("L") && !data.is_ascii() {
        return unsupported("-L on text that is not ASCII");
    }
    let mut is_in_word = false;
    let mut column = 0;
    for c in data
        .utf8_chunks()
        .flat_map(|chunk| chunk.valid().chars())
        .filter(|c| is_utf8 || c.is_ascii())
    {
        counts[2] += 1;
        match c {
            '\n' | '\r' | '\x0c' => column = 0,
            '\t' => column += 8 - column % 8,
            _ => column += usize::from(!c.is_control()),
        }
        counts[4] = counts[4].max(column);
        // A character that cannot be printed neither starts a word nor ends one.
        if c.is_whitespace() || !c.is_control() {
            counts[1] += usize::from(!is_in_word && !c.is_whitespace());
            is_in_word = !c.is_whitespace();
        }
    }
    if !is_utf8 {
        counts[2] = data.len();
    }
    Ok(counts)
}

pub(super) async fn wc(call: &mut Call<'_>) -> Result {
    let has_choice = call.last_of(&WC_KEYS).is_some();
    let shown: Vec<_> = (0..5)
        .filter(|index| {
            if has_choice {
                call.has(WC_KEYS[*index])
            } else {
                matches!(index, 0 | 1 | 3)
            }
        })
        .collect();
    let names = call.operands_or("-");
    // The columns are as wide as the total size of the files, or seven digits if an input has no size.
    let mut width = 1;
    let mut total_size = 0;
    for name in names.iter().filter(|_| shown.len() > 1 || names.len() > 1) {
        match call.entry(name, LastLink::Follow).map(|entry| entry.node.content) {
            Ok(Content::File(data)) => total_size += data.len(),
            Err(_) if name != "-" && !name.starts_with("/dev/") => {}
            _ => width = 7,
        }
    }
    let mut rows = Vec::new();
    let mut total = [0; 5];
    for name in &names {
        let data = call.try_read(name).await?;
        if data.is_some() || call.is_folder(name) {
            let counts = count(call, &data.unwrap_or_default())?;
            call.release_input();
            total = std::array::from_fn(|index| {
                if index == 4 {
                    total[4].max(counts[4])
                } else {
                    total[index] + counts[index]
                }
            });
            rows.push((counts, name.as_str()));
        }
    }
    if names == ["-"] && call.redirected_length == Some(total[3]) {
        (width, total_size) = (1, if shown.len() > 1 { total[3] } else { 0 });
    }
    let width = width.max(total_size.to_string().len());
    rows.extend((names.len() > 1).then_some((total, "total")));
    for (counts, name) in rows {
        let mut cells: Vec<_> = shown.iter().map(|index| format!("{:width$}", counts[*index])).collect();
        cells.extend((!call.operands.is_empty()).then(|| name.to_owned()));
        call.print(cells.join(" ") + "\n")?;
    }
    Ok(())
}

/// A size as `-h` shows it: rounded up, with one decimal below ten.
pub(super) fn human_size(size: u64, base: u128) -> String {
    let size = u128::from(size);
    if size < base {
        return size.to_string();
    }
    let mut unit = base;
    for letter in "KMGTP".chars() {
        let tenths = (size * 10).div_ceil(unit);
        if tenths < 100 {
            return format!("{}.{}{letter}", tenths / 10, tenths % 10);
        } else if size.div_ceil(unit) < base {
            return format!("{}{letter}", size.div_ceil(unit));
        }
        unit *= base;
    }
    format!("{}E", size.div_ceil(unit))
}

pub(super) async fn du(call: &mut Call<'_>) -> Result {
    let max_depth = if call.has("s") {
        0
    } else {
        call.number("d")?.unwrap_or(usize::MAX)
    };
    let mut walk = UsageWalk {
        max_depth,
        excluded: Globs::of_option(call, "exclude")?,
        seen: HashSet::new(),
    };
    let mut total = 0;
    call.for_each(call.operands_or("."), |call, name| {
        let root = call
            .entry(name, LastLink::Keep)
            .about(format!("cannot access '{name}'"))?;
        total += measure(call, &root, 0, &mut walk)?;
        Ok(())
    })?;
    if call.has("c") {
        print_usage(call, total, "total")
    } else {
        Ok(())
    }
}

struct UsageWalk {
    max_depth: usize,
    excluded: Globs,
    /// A file with several names counts once.
    seen: HashSet<Inode>,
}

fn measure(call: &mut Call<'_>, entry: &Entry, depth: usize, walk: &mut UsageWalk) -> Result<u64> {
    if walk.excluded.matches_suffix(&entry.path) || !walk.seen.insert(entry.inode) {
        return Ok(0);
    }
    let is_apparent = call.has("b") || call.has("apparent-size");
    let mut size = if is_apparent {
        shown_size(&entry.node)
    } else {
        disk_usage(&entry.node)
    };
    for child in call.children(entry)? {
        size += measure(call, &child, depth + 1, walk)?;
    }
    if depth == 0 || (depth <= walk.max_depth && (entry.node.is_folder() || call.has("a"))) {
        print_usage(call, size, &entry.path)?;
    }
    Ok(size)
}

fn print_usage(call: &mut Call<'_>, size: u64, name: &str) -> Result {
    let size = match call.last_of(&["h", "b", "k", "m"]) {
        Some("h") => human_size(size, 1024),
        Some("b") => size.to_string(),
        Some("m") => size.div_ceil(1 << 20).to_string(),
        _ => size.div_ceil(1024).to_string(),
    };
    call.print(format!("{size}\t{name}\n"))
}

pub(super) async fn numfmt(call: &mut Call<'_>) -> Result {
    let base_of = |key| match call.value(key).as_deref() {
        None | Some("none") => Ok(None),
        Some("si") => Ok(Some(1000)),
        Some("iec" | "iec-i") => Ok(Some(1024)),
        Some(other) => unsupported(format!("--{key}={other}")),
    };
    let from: Option<u128> = base_of("from")?;
    let to = base_of("to")?;
    let marks_binary = ["from", "to"].map(|key| call.value(key).is_some_and(|unit| unit == "iec-i"));
    let suffix = call.value("suffix").unwrap_or_default();
    let padding: i8 = call.number("padding")?.unwrap_or(0);
    let mut words = call.operands.clone();
    if words.is_empty() {
        words = String::from_utf8_lossy(&call.read("-").await?)
            .lines()
            .map(str::to_owned)
            .collect();
    }
    call.error_code = 2;
    for word in words {
        let text = word.strip_suffix(&suffix).unwrap_or(&word);
        let (digits, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let power = (1..)
            .zip("KMGTP".chars())
            .find(|(_, letter)| unit == format!("{letter}{}", if marks_binary[0] { "i" } else { "" }));
        let scale = match (power, from) {
            _ if unit.is_empty() => 1,
            (Some((power, _)), Some(base)) => base.pow(power),
            _ => return error(format!("invalid number: '{word}'")),
        };
        let (whole, fraction) = digits.split_once('.').filter(|_| scale > 1).unwrap_or((digits, ""));
        let scaled = format!("{whole}{fraction}")
            .parse::<u64>()
            .ok()
            .zip(u32::try_from(fraction.len()).ok());
        let number = scaled.and_then(|(digits, places)| {
            u64::try_from((u128::from(digits) * scale).div_ceil(10_u128.checked_pow(places)?)).ok()
        });
        let Some(number) = number else {
            return unsupported(format!("the input '{word}'"));
        };
        let mut shown = to.map_or(number.to_string(), |base| human_size(number, base));
        if marks_binary[1] && shown.ends_with(char::is_alphabetic) {
            shown.push('i');
        }
        shown += &suffix;
        let width = usize::from(padding.unsigned_abs());
        call.print(if padding < 0 {
            format!("{shown:<width$}\n")
        } else {
            format!("{shown:>width$}\n")
        })?;
    }
    Ok(())
}
