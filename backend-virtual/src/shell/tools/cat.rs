//! Tools that pass their input on in another order, with marks added, or to other files.

use super::call::{Call, Result, error, unsupported};
use super::files::{Source, lines};
use super::options::parse_count;
use crate::shell::charset::Charset;
use crate::tree::{Content, LastLink};

pub(super) async fn cat(call: &mut Call<'_>) -> Result {
    let shows_ends = call.last_of(&["A", "e", "E"]).is_some();
    let shows_tabs = call.last_of(&["A", "t", "T"]).is_some();
    let shows_others = call.last_of(&["A", "e", "t", "v"]).is_some();
    let is_plain = !shows_ends && !shows_tabs && !shows_others && call.last_of(&["b", "n", "s"]).is_none();
    let mut number = 0;
    let mut is_at_line_start = true;
    let mut follows_blank = false;
    for name in call.operands_or("-") {
        let Some(mut input) = call.try_open(&name).await? else {
            continue;
        };
        while is_plain && let Some(block) = call.read_block(&mut input).await? {
            match input.source {
                Source::Endless(_) => call.stream(&block).await?,
                _ => call.write(&block)?,
            }
        }
        while !is_plain && let Some(line) = call.read_line(&mut input, b'\n').await? {
            let is_blank = is_at_line_start && line == b"\n";
            if std::mem::replace(&mut follows_blank, is_blank) && is_blank && call.has("s") {
                continue;
            }
            if is_at_line_start && if call.has("b") { !is_blank } else { call.has("n") } {
                number += 1;
                call.print(format!("{number:6}\t"))?;
            }
            is_at_line_start = line.ends_with(b"\n");
            let mut shown = Vec::new();
            for (index, byte) in line.iter().copied().enumerate() {
                match byte {
                    b'\n' if shows_ends => shown.extend(b"$\n"),
                    b'\r' if shows_ends && line[index..] == *b"\r\n" => shown.extend(b"^M"),
                    b'\t' if shows_tabs => shown.extend(b"^I"),
                    _ if !shows_others || matches!(byte, b'\n' | b'\t') => shown.push(byte),
                    _ => {
                        shown.extend(if byte.is_ascii() { &b""[..] } else { b"M-" });
                        match byte & 0x7f {
                            control @ (0..32 | 127) => shown.extend([b'^', control ^ 0x40]),
                            printable => shown.push(printable),
                        }
                    }
                }
            }
            call.write(&shown)?;
        }
    }
    Ok(())
}

pub(super) async fn tac(call: &mut Call<'_>) -> Result {
    let separator = call.value("s").unwrap_or("\n".into());
    if separator.is_empty() {
        return unsupported("an empty separator");
    }
    for name in call.operands_or("-") {
        let Some(data) = call.try_read(&name).await? else {
            continue;
        };
        let mut end = data.len();
        for start in memchr::memmem::rfind_iter(&data, &separator)
            .map(|index| index + separator.len())
            .chain([0])
        {
            call.write(&data[start..end])?;
            end = start;
        }
    }
    Ok(())
}

pub(super) async fn rev(call: &mut Call<'_>) -> Result {
    for name in call.operands_or("-") {
        let Some(mut input) = call.try_open(&name).await? else {
            continue;
        };
        while let Some(line) = call.read_line(&mut input, b'\n').await? {
            let text = str::from_utf8(&line)
                .ok()
                .filter(|text| text.is_ascii() || call.charset == Charset::Utf8);
            let Some(text) = text else {
                return unsupported("input that is not text in the current locale");
            };
            let content = text.strip_suffix('\n').unwrap_or(text);
            call.write((content.chars().rev().collect::<String>() + &text[content.len()..]).as_bytes())?;
        }
    }
    Ok(())
}

pub(super) async fn nl(call: &mut Call<'_>) -> Result {
    let style = call.value("b").unwrap_or("t".into());
    let format = call.value("n").unwrap_or("rn".into());
    if !matches!(&*style, "a" | "t" | "n") || !matches!(&*format, "rn" | "ln" | "rz") {
        return unsupported(format!("-b {style} with -n {format}"));
    }
    let separator = call.value("s").unwrap_or("\t".into());
    let width = usize::from(call.number::<u8>("w")?.unwrap_or(6));
    let step: i64 = call.number("i")?.unwrap_or(1);
    let mut number: i64 = call.number("v")?.unwrap_or(1);
    for name in call.operands_or("-") {
        let Some(data) = call.try_read(&name).await? else {
            continue;
        };
        for line in lines(&data, b'\n') {
            if matches!(line, br"\:" | br"\:\:" | br"\:\:\:") {
                return unsupported("section delimiters in the input");
            }
            let is_numbered = style == "a" || (style == "t" && !line.is_empty());
            call.print(match &*format {
                _ if !is_numbered => " ".repeat(width + separator.len()),
                "ln" => format!("{number:<width$}{separator}"),
                "rz" => format!("{number:0width$}{separator}"),
                _ => format!("{number:width$}{separator}"),
            })?;
            call.write(&[line, b"\n"].concat())?;
            number = number.saturating_add(if is_numbered { step } else { 0 });
        }
    }
    Ok(())
}

pub(super) async fn tee(call: &mut Call<'_>) -> Result {
    let mut files = Vec::new();
    for name in call.operands.clone() {
        let opened = call.store(&name, &[], call.has("a")).await;
        files.extend(call.recover(opened)?.map(|()| name));
    }
    let mut input = call.open("-").await?;
    while let Some(block) = call.read_block(&mut input).await? {
        call.stream(&block).await?;
        for name in &files {
            call.append(name, &block).await?;
        }
    }
    Ok(())
}

pub(super) async fn split(call: &mut Call<'_>) -> Result {
    let operands = call.operands_or("-");
    let ways = call.values(&["l", "b", "n"]);
    if operands.len() > 2 || ways.len() > 1 {
        return error("extra operand, or more than one way to split");
    }
    let (way, value) = ways.into_iter().next().unwrap_or(("l", "1000".into()));
    let Some(count) = parse_count(&value)
        .and_then(|count| usize::try_from(count).ok())
        .filter(|count| *count > 0)
    else {
        return unsupported(format!("the value '{value}' for -{way}"));
    };
    if way == "n"
        && !call
            .entry(&operands[0], LastLink::Follow)
            .is_ok_and(|file| matches!(file.node.content, Content::File(_)))
    {
        return error("cannot determine file size");
    }
    let data = call.read(&operands[0]).await?;
    let ends: Box<dyn Iterator<Item = usize> + Send> = match way {
        "l" => Box::new(
            memchr::memchr_iter(b'\n', &data)
                .skip(count - 1)
                .step_by(count)
                .map(|index| index + 1),
        ),
        "b" => Box::new((count..data.len()).step_by(count)),
        _ if count > data.len() => return unsupported("more chunks than bytes"),
        _ => Box::new((1..count).map(|chunk| chunk * (data.len() / count))),
    };
    let alphabet: &[u8] = if call.has("d") {
        b"0123456789"
    } else {
        b"abcdefghijklmnopqrstuvwxyz"
    };
    let length = call.number::<u8>("a")?;
    let mut start = 0;
    for (index, end) in ends.chain([data.len()]).enumerate() {
        if end == start {
            break;
        }
        let suffix = split_suffix(index, alphabet, length)?;
        let prefix = operands.get(1).map_or("x", String::as_str);
        let name = format!(
            "{prefix}{suffix}{}",
            call.value("additional-suffix").unwrap_or_default()
        );
        call.store(&name, &data[start..end], false).await?;
        start = end;
    }
    Ok(())
}

/// The suffix of a part. Without a fixed length, suffixes grow so that they stay in order: `yz` precedes `zaaa`.
fn split_suffix(mut index: usize, alphabet: &[u8], fixed_length: Option<u8>) -> Result<String> {
    let base = alphabet.len();
    let mut suffix = String::new();
    let mut length = u32::from(fixed_length.unwrap_or(2));
    while fixed_length.is_none() && index >= (base - 1) * base.pow(length - 1) {
        index -= (base - 1) * base.pow(length - 1);
        suffix.push(alphabet[base - 1].into());
        length += 1;
    }
    if index >= base.saturating_pow(length) {
        return error("output file suffixes exhausted");
    }
    suffix.extend(
        (0..length)
            .rev()
            .map(|place| char::from(alphabet[index / base.saturating_pow(place) % base])),
    );
    Ok(suffix)
}
