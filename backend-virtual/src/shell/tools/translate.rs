//! Tools that replace characters or variables: `tr`, `iconv` and `envsubst`.

use super::call::{Call, Result, error, unsupported};
use crate::shell::names::to_bytes;

fn class_test(name: &[u8]) -> Option<fn(&u8) -> bool> {
    Some(match name {
        b"alnum" => u8::is_ascii_alphanumeric,
        b"alpha" => u8::is_ascii_alphabetic,
        b"blank" => |byte| b" \t".contains(byte),
        b"cntrl" => u8::is_ascii_control,
        b"digit" => u8::is_ascii_digit,
        b"graph" => u8::is_ascii_graphic,
        b"lower" => u8::is_ascii_lowercase,
        b"print" => |byte| (b' '..=b'~').contains(byte),
        b"punct" => u8::is_ascii_punctuation,
        b"space" => |byte| matches!(byte, b' ' | b'\t'..=b'\r'),
        b"upper" => u8::is_ascii_uppercase,
        b"xdigit" => u8::is_ascii_hexdigit,
        _ => return None,
    })
}

/// Takes one byte of a set, or the escape for one.
fn take_byte(rest: &mut &[u8]) -> Option<u8> {
    let byte = *rest.split_off_first()?;
    if byte != b'\\' || rest.is_empty() {
        return Some(byte);
    }
    let digits = rest
        .iter()
        .take(3)
        .take_while(|digit| matches!(digit, b'0'..=b'7'))
        .count();
    if digits > 0 {
        return Some(
            rest.split_off(..digits)?
                .iter()
                .fold(0_u8, |value, digit| value.wrapping_mul(8) | (digit - b'0')),
        );
    }
    let letter = *rest.split_off_first()?;
    Some(
        b"abfnrtv"
            .iter()
            .position(|known| *known == letter)
            .map_or(letter, |index| b"\x07\x08\x0c\n\r\t\x0b"[index]),
    )
}

fn expand_set(text: &str) -> Result<Vec<u8>> {
    let bytes = to_bytes(text);
    let mut rest = &bytes[..];
    let mut set = Vec::new();
    loop {
        if let Some(length) = rest
            .strip_prefix(b"[:")
            .and_then(|name| memchr::memmem::find(name, b":]"))
        {
            let Some(is_member) = class_test(&rest[2..2 + length]) else {
                return error("invalid character class");
            };
            set.extend((0..=255).filter(is_member));
            rest = &rest[length + 4..];
            continue;
        }
        if let Some(mut repeat) = rest.strip_prefix(b"[") {
            let byte = take_byte(&mut repeat);
            match repeat {
                // The last byte of the second set is repeated anyway.
                b"*]" => return Ok(set.into_iter().chain(byte).collect()),
                [b'*', after @ ..] | [_, b'=', after @ ..]
                    if after.contains(&b']') && (repeat[0] == b'*' || byte == Some(b'=')) =>
                {
                    return unsupported(format!("the set '{text}'"));
                }
                _ => {}
            }
        }
        let Some(first) = take_byte(&mut rest) else {
            return Ok(set);
        };
        let mut last = first;
        if rest.len() > 1 && rest[0] == b'-' {
            rest = &rest[1..];
            last = take_byte(&mut rest).unwrap_or(first);
        }
        if last < first {
            return error(format!(
                "range-endpoints in '{text}' are in reverse collating sequence order"
            ));
        }
        set.extend(first..=last);
    }
}

pub(super) async fn tr(call: &mut Call<'_>) -> Result {
    let mut sets = call
        .operands
        .iter()
        .map(|set| expand_set(set))
        .collect::<Result<Vec<_>>>()?;
    let deletes = call.has("d");
    let squeezes = call.has("s");
    if !matches!(
        (sets.len(), deletes, squeezes),
        (2, false, _) | (2, true, true) | (1, true, false) | (1, false, true)
    ) {
        return error("missing or extra operand");
    }
    if call.has("c") {
        sets[0] = (0..=255).filter(|byte| !sets[0].contains(byte)).collect();
    }
    let mut table: Vec<Option<u8>> = (0..=255).map(Some).collect();
    for (index, byte) in sets[0].iter().enumerate() {
        table[usize::from(*byte)] = match sets.get(1) {
            _ if deletes => None,
            Some(to) if index >= to.len() && call.has("t") => break,
            Some(to) if to.is_empty() => return error("when not truncating set1, string2 must be non-empty"),
            Some(to) => to.get(index).or(to.last()).copied(),
            None => break,
        };
    }
    let is_squeezed: Vec<_> = (0..=255)
        .map(|byte| squeezes && sets[sets.len() - 1].contains(&byte))
        .collect();
    let mut previous = None;
    let mut input = call.open("-").await?;
    while let Some(block) = call.read_block(&mut input).await? {
        let translated = block.into_iter().filter_map(|byte| table[usize::from(byte)]);
        let kept: Vec<_> = translated
            .filter(|byte| previous.replace(*byte) != Some(*byte) || !is_squeezed[usize::from(*byte)])
            .collect();
        call.write(&kept)?;
    }
    Ok(())
}

/// The first code point that an encoding lacks. The encodings with one are those of one byte to a character.
fn encoding_limit(name: Option<String>) -> Result<Option<u32>> {
    let name = name.unwrap_or("the locale's".into());
    match name.to_uppercase().replace(['-', '_'], "").as_str() {
        "UTF8" => Ok(None),
        "ASCII" | "USASCII" => Ok(Some(0x80)),
        "LATIN1" | "ISO88591" => Ok(Some(0x100)),
        _ => unsupported(format!("the encoding {name}")),
    }
}

pub(super) async fn iconv(call: &mut Call<'_>) -> Result {
    let from = encoding_limit(call.value("f"))?;
    let to = encoding_limit(call.value("t"))?;
    let mut output = Vec::new();
    'files: for name in call.operands_or("-") {
        let data = call.read(&name).await?;
        let characters: Box<dyn Iterator<Item = Option<char>> + Send> = match from {
            Some(limit) => Box::new(
                data.iter()
                    .map(move |byte| (u32::from(*byte) < limit).then_some(char::from(*byte))),
            ),
            None => Box::new(data.utf8_chunks().flat_map(|chunk| {
                chunk
                    .valid()
                    .chars()
                    .map(Some)
                    .chain(chunk.invalid().iter().map(|_| None))
            })),
        };
        for c in characters {
            match c.filter(|c| to.is_none_or(|limit| u32::from(*c) < limit)) {
                Some(c) if to.is_some() => output.extend(u8::try_from(c)),
                Some(c) => output.extend(c.encode_utf8(&mut [0; 4]).bytes()),
                None if call.has("c") => {}
                None => {
                    call.recover(error::<()>("illegal input sequence"))?;
                    break 'files;
                }
            }
        }
    }
    call.store(&call.value("o").unwrap_or("/dev/stdout".into()), &output, false)
        .await
}

/// The name in the `$NAME` or `${NAME}` whose `$` precedes `text`, and the rest of the text.
fn take_variable(text: &str) -> Option<(&str, &str)> {
    let inner = text.strip_prefix('{').unwrap_or(text);
    let (name, rest) = inner.split_at(
        inner
            .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            .unwrap_or(inner.len()),
    );
    let rest = if text.starts_with('{') {
        rest.strip_prefix('}')?
    } else {
        rest
    };
    name.starts_with(|c: char| !c.is_ascii_digit()).then_some((name, rest))
}

pub(super) async fn envsubst(call: &mut Call<'_>) -> Result {
    if call.operands.len() > 1 {
        return error("too many arguments");
    }
    let format = call.operands.first().cloned();
    let wanted: Option<Vec<_>> = format.as_ref().map(|format| {
        format
            .split('$')
            .skip(1)
            .filter_map(take_variable)
            .map(|(name, _)| name)
            .collect()
    });
    let data = call.read("-").await?;
    let text = call.charset.decode(&data);
    let mut parts = text.split('$');
    call.print(parts.next().unwrap_or_default())?;
    for part in parts {
        call.print(
            match take_variable(part).filter(|(name, _)| wanted.as_ref().is_none_or(|wanted| wanted.contains(name))) {
                Some((name, rest)) => call.context.env.get(name).cloned().unwrap_or_default() + rest,
                None => format!("${part}"),
            },
        )?;
    }
    Ok(())
}
