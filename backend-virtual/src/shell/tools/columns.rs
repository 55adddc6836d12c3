//! Tools that take lines apart into fields, or put lines side by side.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use super::call::{Call, Result, error, unsupported};
use super::files::lines;
use crate::shell::charset::Charset;
use crate::shell::names::to_bytes;

fn parse_ranges(list: &str) -> Result<Vec<RangeInclusive<usize>>> {
    let parse = |item: &str| {
        let (first, last) = item.split_once('-').unwrap_or((item, item));
        let bound = |text: &str, default| {
            if text.is_empty() {
                Some(default)
            } else {
                text.parse().ok()
            }
        };
        let range = bound(first, 1)?..=bound(last, usize::MAX)?;
        (*range.start() > 0 && !range.is_empty() && !matches!(item, "" | "-")).then_some(range)
    };
    list.split([',', ' '])
        .map(parse)
        .collect::<Option<_>>()
        .map_or_else(|| error(format!("invalid list '{list}'")), Ok)
}

pub(super) async fn cut(call: &mut Call<'_>) -> Result {
    let [(unit, list)] = &call.values(&["b", "f"])[..] else {
        return error("you must specify one list of bytes, characters, or fields");
    };
    let ranges = parse_ranges(list)?;
    let is_complement = call.has("complement");
    let is_selected = |index: usize| ranges.iter().any(|range| range.contains(&(index + 1))) != is_complement;
    if *unit == "b" && (call.has("d") || call.has("s")) {
        return error("-d and -s make sense only when operating on fields");
    }
    if *unit == "b" && call.has("output-delimiter") {
        return unsupported("--output-delimiter with -b or -c");
    }
    let end = call.line_end();
    let delimiter = match to_bytes(&call.value("d").unwrap_or("\t".into()))[..] {
        [] => 0,
        [byte] if byte == end => return unsupported("the end of a line as the delimiter"),
        [byte] => byte,
        _ => return error("the delimiter must be a single character"),
    };
    let joiner = call
        .value("output-delimiter")
        .map_or(vec![delimiter], |text| to_bytes(&text));
    for name in call.operands_or("-") {
        let Some(mut input) = call.try_open(&name).await? else {
            continue;
        };
        while let Some(mut line) = call.read_line(&mut input, end).await? {
            line.pop_if(|last| *last == end);
            if *unit == "b" {
                line = line
                    .into_iter()
                    .enumerate()
                    .filter(|(index, _)| is_selected(*index))
                    .map(|(_, byte)| byte)
                    .collect();
            } else if line.contains(&delimiter) {
                let fields = line
                    .split(|byte| *byte == delimiter)
                    .enumerate()
                    .filter(|(index, _)| is_selected(*index));
                let fields: Vec<_> = fields.map(|(_, field)| field).collect();
                call.require_room(fields.len() * joiner.len())?;
                line = fields.join(&joiner[..]);
            } else if call.has("s") {
                continue;
            }
            line.push(end);
            call.write(&line)?;
        }
    }
    Ok(())
}

pub(super) async fn paste(call: &mut Call<'_>) -> Result {
    let mut delimiters = Vec::new();
    let mut bytes = to_bytes(&call.value("d").unwrap_or("\t".into())).into_iter();
    while let Some(byte) = bytes.next() {
        delimiters.push(match (byte, if byte == b'\\' { bytes.next() } else { None }) {
            (_, Some(b'0')) => None,
            (_, Some(b'n')) => Some(b'\n'),
            (_, Some(b't')) => Some(b'\t'),
            (_, Some(b'r')) => Some(b'\r'),
            (b'\\', None | Some(b'b' | b'f' | b'v')) => return unsupported("this escape in -d"),
            (byte, escaped) => Some(escaped.unwrap_or(byte)),
        });
    }
    let end = call.line_end();
    let joined = |cells: Vec<&[u8]>| {
        let mut row = Vec::new();
        for (index, cell) in cells.into_iter().enumerate() {
            row.extend(
                index
                    .checked_sub(1)
                    .and_then(|gap| *delimiters.get(gap % delimiters.len().max(1))?),
            );
            row.extend_from_slice(cell);
        }
        row.push(end);
        row
    };
    let names = call.operands_or("-");
    if call.has("s") {
        for name in names {
            if let Some(data) = call.try_read(&name).await? {
                call.write(&joined(lines(&data, end).collect()))?;
            }
        }
        return Ok(());
    }
    let mut inputs = Vec::new();
    for name in &names {
        inputs.push(call.open(name).await?);
    }
    loop {
        let mut cells = Vec::new();
        for (index, name) in names.iter().enumerate() {
            // Every `-` takes the next line of the one stdin.
            let shared = names.iter().position(|other| other == name).filter(|_| name == "-");
            cells.push(
                call.read_line(&mut inputs[shared.unwrap_or(index)], end)
                    .await?
                    .unwrap_or_default(),
            );
        }
        if cells.iter().all(Vec::is_empty) {
            return Ok(());
        }
        call.write(&joined(
            cells
                .iter()
                .map(|cell| cell.strip_suffix(&[end]).unwrap_or(cell))
                .collect(),
        ))?;
    }
}

pub(super) async fn column(call: &mut Call<'_>) -> Result {
    if !call.has("t") {
        return unsupported("a call without -t");
    }
    let separators = call.value("s");
    let mut rows: Vec<Vec<String>> = Vec::new();
    let mut widths = Vec::new();
    for name in call.operands_or("-") {
        let Some(data) = call.try_read(&name).await? else {
            continue;
        };
        // The width of other characters depends on tables that this backend lacks.
        let is_narrow = |c: char| c.is_ascii() || (call.charset == Charset::Utf8 && c < '\u{300}');
        let Some(text) = str::from_utf8(&data).ok().filter(|text| text.chars().all(is_narrow)) else {
            return unsupported("input that is not ASCII");
        };
        for line in text.split('\n').filter(|line| !line.trim().is_empty()) {
            let cells: Vec<_> = match &separators {
                Some(separators) => line.split(|c| separators.contains(c)).map(str::to_owned).collect(),
                None => line
                    .split([' ', '\t'])
                    .filter(|cell| !cell.is_empty())
                    .map(str::to_owned)
                    .collect(),
            };
            widths.resize(widths.len().max(cells.len()), 0);
            for (width, cell) in widths.iter_mut().zip(&cells) {
                *width = cell.chars().count().max(*width);
            }
            rows.push(cells);
        }
    }
    let gap = call.value("o").unwrap_or("  ".into());
    for row in rows {
        for (index, width) in widths.iter().enumerate() {
            let cell = row.get(index).map_or("", String::as_str);
            let padding = " ".repeat(width - cell.chars().count());
            call.print(if index + 1 == widths.len() {
                format!("{cell}\n")
            } else {
                format!("{cell}{padding}{gap}")
            })?;
        }
    }
    Ok(())
}

/// Reports a file whose keys are out of order, as GNU's tools do once some line has been left without a partner.
fn check_order<K: Ord>(call: &mut Call<'_>, keys: &[K], read: usize, has_unpaired: bool) -> Result {
    if has_unpaired
        && call.exit_code == 0
        && read < keys.len()
        && keys[read] < keys[read - 1]
        && !call.has("nocheck-order")
    {
        call.recover(error::<()>("input is not in sorted order"))?;
    }
    Ok(())
}

/// How the next keys of two inputs compare. An input that has ended sorts last.
fn compare<K: Ord>(keys: &[Vec<K>; 2], next: [usize; 2]) -> Option<Ordering> {
    match (keys[0].get(next[0]), keys[1].get(next[1])) {
        (Some(first), Some(second)) => Some(first.cmp(second)),
        (Some(_), None) => Some(Ordering::Less),
        (None, second) => second.map(|_| Ordering::Greater),
    }
}

async fn read_both(call: &mut Call<'_>) -> Result<[std::sync::Arc<Vec<u8>>; 2]> {
    let [first, second] = &call.operands.clone()[..] else {
        return error("expected two files");
    };
    Ok([call.read(first).await?, call.read(second).await?])
}

pub(super) async fn comm(call: &mut Call<'_>) -> Result {
    let data = read_both(call).await?;
    let end = call.line_end();
    let files = data.each_ref().map(|data| lines(data, end).collect::<Vec<_>>());
    let is_shown = ["1", "2", "3"].map(|key| !call.has(key));
    let tab = call.value("output-delimiter").unwrap_or("\t".into());
    let mut next = [0, 0];
    let mut has_unpaired = false;
    while let Some(order) = compare(&files, next) {
        let (column, sides): (usize, &[usize]) = match order {
            Ordering::Less => (0, &[0]),
            Ordering::Greater => (1, &[1]),
            Ordering::Equal => (2, &[0, 1]),
        };
        has_unpaired |= order.is_ne();
        if is_shown[column] {
            let indent = tab.repeat(is_shown[..column].iter().filter(|is_shown| **is_shown).count());
            call.write(&[indent.as_bytes(), files[sides[0]][next[sides[0]]], &[end]].concat())?;
        }
        for side in sides.iter().copied() {
            next[side] += 1;
            check_order(call, &files[side], next[side], has_unpaired)?;
        }
    }
    Ok(())
}

type Row<'a> = Vec<&'a [u8]>;

/// How `join` makes a line of output from a row of each file, of which one may be missing.
struct JoinFormat {
    key_fields: [usize; 2],
    /// The file and field of each column. `None` is the key.
    columns: Option<Vec<Option<(usize, usize)>>>,
    filler: Vec<u8>,
    separator: u8,
}

impl JoinFormat {
    fn line(&self, rows: [Option<&Row<'_>>; 2]) -> Vec<u8> {
        let field = |side: usize, index: usize| rows[side].and_then(|row| row.get(index).copied());
        let key = field(0, self.key_fields[0]).or(field(1, self.key_fields[1]));
        let others = |side: usize| {
            let indexes = (0..rows[side].map_or(0, Vec::len)).filter(move |index| *index != self.key_fields[side]);
            indexes.map(move |index| field(side, index))
        };
        let cells: Vec<_> = match &self.columns {
            Some(columns) => columns
                .iter()
                .map(|column| column.map_or(key, |(side, index)| field(side, index)))
                .collect(),
            None => [key].into_iter().chain(others(0)).chain(others(1)).collect(),
        };
        let cells: Vec<_> = cells
            .into_iter()
            .map(|cell| cell.filter(|cell| !cell.is_empty()).unwrap_or(&self.filler))
            .collect();
        [cells.join(&self.separator), vec![b'\n']].concat()
    }
}

pub(super) async fn join(call: &mut Call<'_>) -> Result {
    let separator = match call.value("t").map(String::into_bytes).as_deref() {
        None => None,
        Some(&[byte]) => Some(byte),
        Some(_) => return unsupported("a separator that is not one byte"),
    };
    let key_field = |key| {
        Result::Ok(
            call.number::<std::num::NonZeroUsize>(key)?
                .or(call.number("j")?)
                .map_or(0, |field| field.get() - 1),
        )
    };
    let parse_column = |text: &str| match text.split_once('.') {
        None => (text == "0").then_some(None),
        Some((file @ ("1" | "2"), field)) => Some(Some((
            usize::from(file == "2"),
            field.parse::<usize>().ok()?.checked_sub(1)?,
        ))),
        Some(_) => None,
    };
    let list = call
        .values(&["o"])
        .into_iter()
        .map(|(_, list)| list)
        .collect::<Vec<_>>()
        .join(",");
    let columns: Option<Vec<_>> = list.split([',', ' ']).map(parse_column).collect();
    if call.has("o") && columns.is_none() {
        return unsupported(format!("the value '{list}' for -o"));
    }
    let format = JoinFormat {
        key_fields: [key_field("1")?, key_field("2")?],
        columns,
        filler: call.value("e").unwrap_or_default().into(),
        separator: separator.unwrap_or(b' '),
    };
    let shows_unpaired = ["1", "2"].map(|file| call.values(&["a", "v"]).iter().any(|(_, value)| value == file));
    let data = read_both(call).await?;
    let files = data.each_ref().map(|data| {
        let rows = lines(data, b'\n').map(|line| match separator {
            Some(separator) => line.split(|byte| *byte == separator).collect(),
            None => line
                .split(|byte| b" \t".contains(byte))
                .filter(|field| !field.is_empty())
                .collect(),
        });
        rows.collect::<Vec<Row<'_>>>()
    });
    let ignores_case = call.has("i");
    let keys = [0, 1].map(|side| {
        let keys = files[side]
            .iter()
            .map(|row| row.get(format.key_fields[side]).copied().unwrap_or_default());
        keys.map(|key| {
            if ignores_case {
                key.to_ascii_uppercase()
            } else {
                key.to_vec()
            }
        })
        .collect::<Vec<_>>()
    });
    let mut next = [usize::from(call.has("header")); 2];
    if call.has("header") && files.iter().any(|rows| !rows.is_empty()) {
        call.write(&format.line([files[0].first(), files[1].first()]))?;
    }
    let mut has_unpaired = false;
    while let Some(order) = compare(&keys, next) {
        let mut counts = [usize::from(order.is_lt()), usize::from(order.is_gt())];
        if order.is_eq() {
            counts = [0, 1].map(|side| {
                keys[side][next[side]..]
                    .iter()
                    .take_while(|key| **key == keys[0][next[0]])
                    .count()
            });
            for first in files[0][next[0]..]
                .iter()
                .take(if call.has("v") { 0 } else { counts[0] })
            {
                for second in &files[1][next[1]..][..counts[1]] {
                    call.write(&format.line([Some(first), Some(second)]))?;
                }
            }
        } else if shows_unpaired[counts[1]] {
            call.write(&format.line([0, 1].map(|side| files[side].get(next[side]).filter(|_| counts[side] == 1))))?;
        }
        for side in [0, 1].into_iter().filter(|side| counts[*side] > 0) {
            next[side] += counts[side];
            check_order(call, &keys[side], next[side], has_unpaired)?;
        }
        has_unpaired |= order.is_ne();
    }
    Ok(())
}
