//! `head` and `tail`.

use std::sync::atomic::Ordering;

use sandkit_core::ByteSize;

use super::call::{Call, Result, error, unsupported};
use super::files::{BLOCK_SIZE, Input, Source};
use super::options::parse_count;
use crate::shell::file_system::DEVICE_READ_SIZE;

/// A number of lines or of bytes.
#[derive(Clone, Copy)]
struct Count {
    number: usize,
    /// The byte that ends a line, or `None` to count bytes.
    line_end: Option<u8>,
}

impl Count {
    /// The count that the options ask for, and the sign that it was given with.
    fn of(call: &Call<'_>) -> Result<(Self, Option<char>)> {
        let (key, value) = call.values(&["n", "c"]).pop().unwrap_or(("n", "10".into()));
        let sign = value.chars().next().filter(|sign| matches!(sign, '+' | '-'));
        let Some(number) = parse_count(&value[sign.map_or(0, char::len_utf8)..]) else {
            if value.starts_with(|c: char| c.is_ascii_digit()) && value.ends_with(['b', 'c', 'l', 'f', 'q', 'v']) {
                return unsupported(format!("the count '{value}'"));
            }
            return error(format!("invalid number: '{value}'"));
        };
        let line_end = (key == "n").then_some(call.line_end());
        Ok((
            Self {
                number: number.try_into().unwrap_or(usize::MAX),
                line_end,
            },
            sign,
        ))
    }

    /// The length of the start of `block` that the count covers. That part is subtracted from the count.
    fn take(&mut self, block: &[u8]) -> usize {
        let Some(line_end) = self.line_end.filter(|_| self.number > 0) else {
            let length = block.len().min(self.number);
            self.number -= length;
            return length;
        };
        let last = memchr::memchr_iter(line_end, block).find(|_| {
            self.number -= 1;
            self.number == 0
        });
        last.map_or(block.len(), |index| index + 1)
    }

    /// Where the end of `data` that the count covers starts.
    fn start_of_last(self, data: &[u8]) -> usize {
        let Some(line_end) = self.line_end.filter(|_| self.number > 0) else {
            return data.len().saturating_sub(self.number);
        };
        let before_last_byte = &data[..data.len().saturating_sub(1)];
        memchr::memrchr_iter(line_end, before_last_byte)
            .nth(self.number - 1)
            .map_or(0, |index| index + 1)
    }
}

/// Opens a file and prints its header, if there should be one.
async fn open_with_header(call: &mut Call<'_>, name: &str, is_first: &mut bool) -> Result<Option<Input>> {
    let input = call.try_open(name).await?;
    let has_headers = call
        .last_of(&["q", "v"])
        .map_or(call.operands.len() > 1, |key| key == "v");
    if has_headers && (input.is_some() || call.is_folder(name)) {
        let gap = if std::mem::take(is_first) { "" } else { "\n" };
        call.print(format!(
            "{gap}==> {} <==\n",
            if name == "-" { "standard input" } else { name }
        ))?;
    }
    Ok(input)
}

pub(super) async fn head(call: &mut Call<'_>) -> Result {
    let (count, sign) = Count::of(call)?;
    let mut is_first = true;
    for name in call.operands_or("-") {
        let Some(mut input) = open_with_header(call, &name, &mut is_first).await? else {
            continue;
        };
        if sign == Some('-') {
            let data = call.read(&name).await?;
            call.write(&data[..count.start_of_last(&data)])?;
            continue;
        }
        let mut remaining = count;
        while remaining.number > 0 {
            let Some(block) = call.read_block(&mut input).await? else {
                // The input may have ended only because an earlier read of a device was truncated.
                if matches!(input.source, Source::Stdin)
                    && call.shell.has_truncated_a_device.swap(false, Ordering::Relaxed)
                {
                    let limit = ByteSize::bytes(DEVICE_READ_SIZE as u64);
                    return error(format!(
                        "the input ended early: a device gives {limit}, except to `head` and `cat`"
                    ));
                }
                break;
            };
            call.stream(&block[..remaining.take(&block)]).await?;
        }
    }
    Ok(())
}

pub(super) async fn tail(call: &mut Call<'_>) -> Result {
    let is_old_count = |word: &String| {
        word.strip_prefix('+')
            .is_some_and(|number| number.parse::<u64>().is_ok())
    };
    if call.context.args.len() <= 2 && call.context.args.first().is_some_and(is_old_count) {
        let count = call.options.operands.remove(0);
        call.options.set("n", count);
    }
    let (count, sign) = Count::of(call)?;
    let mut is_first = true;
    for name in call.operands_or("-") {
        let Some(mut input) = open_with_header(call, &name, &mut is_first).await? else {
            continue;
        };
        let mut to_skip = Count {
            number: count.number.saturating_sub(1),
            ..count
        };
        let mut kept = Vec::new();
        let mut next_trim = BLOCK_SIZE;
        while let Some(block) = call.read_block(&mut input).await? {
            if sign == Some('+') {
                call.write(&block[to_skip.take(&block)..])?;
                continue;
            }
            kept.extend(block);
            if kept.len() >= next_trim {
                kept.drain(..count.start_of_last(&kept));
                call.require_room(kept.len())?;
                next_trim = BLOCK_SIZE + 2 * kept.len();
            }
        }
        call.write(&kept[count.start_of_last(&kept)..])?;
    }
    Ok(())
}
