//! `xxd` and `hexdump`.

use super::Options;
use super::call::{Call, Result, error, unsupported};
use super::files::lines;

fn number(call: &Call<'_>, key: &str) -> Result<Option<usize>> {
    match call.value(key).as_deref().and_then(|value| value.strip_prefix("0x")) {
        Some(digits) => usize::from_str_radix(digits, 16).map(Some).or_else(error),
        None => call.number(key),
    }
}

/// Reads the part of a file that starts at `start` and has at most `length` bytes. The file may be an endless device.
async fn read_part(call: &mut Call<'_>, name: &str, start: usize, length: Option<usize>) -> Result<Vec<u8>> {
    let end = length.map_or(usize::MAX, |length| start.saturating_add(length));
    let mut input = call.open(name).await?;
    let mut data = Vec::new();
    while data.len() < end
        && let Some(block) = call.read_block(&mut input).await?
    {
        call.hold(&block)?;
        data.extend(block);
    }
    data.truncate(end);
    Ok(data.split_off(start.min(data.len())))
}

fn printable(row: &[u8]) -> String {
    row.iter()
        .map(|byte| {
            if (b' '..=b'~').contains(byte) {
                char::from(*byte)
            } else {
                '.'
            }
        })
        .collect()
}

pub(super) async fn xxd(call: &mut Call<'_>) -> Result {
    // The long options of `xxd` have one dash, and it reads only the first letter of `-rp`.
    let mut arguments = Vec::new();
    for word in call.context.args {
        arguments.push(match word.as_str() {
            "-ps" | "-plain" | "-revert" | "-len" | "-cols" => word[..2].into(),
            _ if word.starts_with('-') && word.chars().nth(2).is_some_and(char::is_alphabetic) => {
                return unsupported(format!("the option {word}"));
            }
            _ => word.clone(),
        });
    }
    call.options = Options::parse("+ p r u b c= g= l= s=", &arguments).or_else(unsupported)?;
    call.error_code = 2;
    let names = call.operands_or("-");
    let output = names.get(1).map_or("/dev/stdout", String::as_str);
    let start = number(call, "s")?.unwrap_or(0);
    let data = read_part(call, &names[0], start, number(call, "l")?).await?;
    if call.has("r") {
        if call.last_of(&["s", "l", "b"]).is_some() || (names.len() > 1 && call.exists(output)) {
            return unsupported("-r with -s, -l, -b or an existing output file");
        }
        return call.store(output, &revert(&data, call.has("p"))?, false).await;
    }
    let is_binary = call.has("b");
    let columns = match number(call, "c")? {
        Some(0) if call.has("p") => data.len().max(1),
        Some(columns @ 1..=256) => columns,
        Some(columns) if call.has("p") => columns,
        Some(columns) => return unsupported(format!("-c {columns}")),
        None if call.has("p") => 30,
        None => {
            if is_binary {
                6
            } else {
                16
            }
        }
    };
    let group = number(call, "g")?.unwrap_or(if is_binary { 1 } else { 2 });
    let group = if group == 0 { columns } else { group };
    let is_upper = call.has("u");
    let digits = |bytes: &[u8]| -> String {
        let shown = |byte: &u8| {
            if is_binary {
                format!("{byte:08b}")
            } else if is_upper {
                format!("{byte:02X}")
            } else {
                format!("{byte:02x}")
            }
        };
        bytes.iter().map(shown).collect()
    };
    call.create(output).await?;
    for (index, row) in data.chunks(columns).enumerate() {
        let line = if call.has("p") {
            digits(row) + "\n"
        } else {
            let width = columns * if is_binary { 8 } else { 2 } + columns.div_ceil(group);
            let groups = row.chunks(group).map(digits).collect::<Vec<_>>().join(" ");
            format!("{:08x}: {groups:width$} {}\n", start + index * columns, printable(row))
        };
        call.append(output, line.as_bytes()).await?;
    }
    Ok(())
}

fn revert(dump: &[u8], is_plain: bool) -> Result<Vec<u8>> {
    let mut digits = Vec::new();
    for line in lines(dump, b'\n').map(String::from_utf8_lossy) {
        let hex = match line.split_once(": ") {
            _ if is_plain => &line,
            Some((offset, rest)) if usize::from_str_radix(offset, 16) == Ok(digits.len() / 2) => {
                rest.split("  ").next().unwrap_or(rest)
            }
            _ => return unsupported("a dump whose offsets are missing or have gaps"),
        };
        for c in hex.chars().filter(|c| !c.is_whitespace()) {
            let digit = c.to_digit(16).and_then(|digit| u8::try_from(digit).ok());
            digits.push(digit.map_or_else(|| unsupported(format!("the character '{c}' in a dump")), Ok)?);
        }
    }
    Ok(digits.chunks_exact(2).map(|pair| pair[0] << 4 | pair[1]).collect())
}

pub(super) async fn hexdump(call: &mut Call<'_>) -> Result {
    let [name] = &call.operands_or("-")[..] else {
        return unsupported("several files");
    };
    let start = number(call, "s")?.unwrap_or(0);
    let data = read_part(call, name, start, number(call, "n")?).await?;
    let width = if call.has("C") { 8 } else { 7 };
    let mut previous = None;
    let mut is_squeezing = false;
    for (index, row) in data.chunks(16).enumerate() {
        let repeats = previous.replace(row) == Some(row) && !call.has("v");
        let offset = start + index * 16;
        if repeats {
            call.print(if is_squeezing { "" } else { "*\n" })?;
        } else if call.has("C") {
            let halves: Vec<String> = row
                .chunks(8)
                .map(|half| half.iter().map(|byte| format!("{byte:02x} ")).collect())
                .collect();
            call.print(format!("{offset:08x}  {:49} |{}|\n", halves.join(" "), printable(row)))?;
        } else {
            let words: String = row
                .chunks(2)
                .map(|pair| format!(" {:02x}{:02x}", pair.get(1).unwrap_or(&0), pair[0]))
                .collect();
            call.print(format!("{offset:07x}{words:40}\n"))?;
        }
        is_squeezing = repeats;
    }
    if data.is_empty() {
        Ok(())
    } else {
        call.print(format!("{:0width$x}\n", start + data.len()))
    }
}
