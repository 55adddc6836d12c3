//! `head`, `seq` and `yes`, with output of any length. The interpreter's own stop at about 1 MiB.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bashkit::{CommandContext, Result};
use futures_util::FutureExt;
use sandkit_core::ByteSize;

use super::{bundled, fail};
use crate::shell::interpreter::plain;
use crate::shell::mount::{DEVICE_READ, read_device};
use crate::shell::names;
use crate::shell::workplace::{Workplace, give_way};
use crate::tree::{Content, LastLink};

/// More than a pipe holds.
const BLOCK: usize = 64 * 1024;

/// Writes to stdout. What has to wait goes into a pipe, whose reader may keep it all, so that is counted.
pub(super) async fn write(place: &Workplace, call: &CommandContext<'_>, data: &[u8]) -> Result<()> {
    place.hold(data)?;
    let mut writing = std::pin::pin!(call.stdout.write_all(data));
    match writing.as_mut().now_or_never() {
        Some(written) => {
            place.release(data);
            give_way().await;
            written
        }
        None => writing.await,
    }
}

pub(super) async fn yes(place: &Arc<Workplace>, call: CommandContext<'_>) -> Result<i32> {
    let line = if call.args.is_empty() {
        "y\n".into()
    } else {
        call.args.join(" ") + "\n"
    };
    let block = line.repeat(BLOCK.div_ceil(line.len()));
    loop {
        write(place, &call, block.as_bytes()).await?;
    }
}

pub(super) async fn seq(place: &Arc<Workplace>, call: CommandContext<'_>) -> Result<i32> {
    let is_plain = |argument: &str, number: &i64| number.to_string() == argument;
    let numbers = call
        .args
        .iter()
        .map(|argument| argument.parse().ok().filter(|number| is_plain(argument, number)));
    let (first, step, last): (i64, i64, i64) = match numbers.collect::<Option<Vec<_>>>().as_deref() {
        Some(&[last]) => (1, 1, last),
        Some(&[first, last]) => (first, 1, last),
        Some(&[first, step, last]) if step != 0 => (first, step, last),
        _ => return bundled(plain(place), place, &call, Vec::new()).await,
    };
    let numbers = std::iter::successors(Some(first), |number| number.checked_add(step));
    let mut block = String::new();
    for number in numbers.take_while(|number| if step > 0 { *number <= last } else { *number >= last }) {
        writeln!(block, "{number}").ok();
        if block.len() >= BLOCK {
            write(place, &call, std::mem::take(&mut block).as_bytes()).await?;
        }
    }
    write(place, &call, block.as_bytes()).await.map(|()| 0)
}

/// How much more `head` is to pass on.
#[derive(Clone, Copy)]
enum Wanted {
    Bytes(u64),
    Lines(u64),
}

impl Wanted {
    fn is_met(self) -> bool {
        matches!(self, Self::Bytes(0) | Self::Lines(0))
    }

    /// Counts off the part of `block` that is wanted.
    fn take<'a>(&mut self, block: &'a [u8]) -> &'a [u8] {
        let length = match self {
            Self::Bytes(count) => {
                let length = block.len().min((*count).try_into().unwrap_or(usize::MAX));
                *count -= length as u64;
                length
            }
            Self::Lines(count) => {
                let is_last = |byte: &u8| {
                    *count -= u64::from(*byte == b'\n');
                    *count == 0
                };
                block.iter().position(is_last).map_or(block.len(), |index| index + 1)
            }
        };
        &block[..length]
    }
}

/// A count with an optional unit, as in `10`, `4K` or `1MB`.
fn count(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let Some(letter) = unit.get(..1) else {
        return digits.parse().ok().filter(|_| unit.is_empty());
    };
    let power = ["K", "M", "G", "T"]
        .iter()
        .zip(1..)
        .find(|(known, _)| **known == letter.replace('k', "K"))?
        .1;
    let base: u64 = match &unit[1..] {
        "" | "iB" => 1024,
        "B" => 1000,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(base.pow(power))
}

/// The forms that take the start of one input.
fn parse_head(arguments: &[String]) -> Option<(Wanted, Option<&str>)> {
    let (mut wanted, mut file, mut words) = (Wanted::Lines(10), None, arguments.iter().map(String::as_str));
    while let Some(word) = words.next() {
        let mut value = |short, long| match word.strip_prefix(short).or(word.strip_prefix(long))? {
            "" => words.next(),
            value => Some(value.strip_prefix('=').unwrap_or(value)),
        };
        if let Some(value) = value("-c", "--bytes") {
            wanted = Wanted::Bytes(count(value)?);
        } else if let Some(value) = value("-n", "--lines").or(word.strip_prefix('-')) {
            wanted = Wanted::Lines(count(value)?);
        } else if file.replace(word).is_some() {
            return None;
        }
    }
    Some((wanted, file))
}

pub(super) async fn head(place: &Arc<Workplace>, call: CommandContext<'_>) -> Result<i32> {
    let Some((mut wanted, file)) = parse_head(call.args) else {
        return head_of_any_form(place, &call).await;
    };
    let Some(file) = file.filter(|file| *file != "/dev/stdin") else {
        while !wanted.is_met() {
            let Some(block) = call.stdin.read_chunk().await? else {
                return end_of_input(place, &call).await;
            };
            call.stdout.write_all(wanted.take(&block)).await?;
        }
        return Ok(0);
    };
    let content = match place.with_tree(|tree| Ok(tree.get(&names::resolve(call.cwd, file), LastLink::Follow)?.clone()))
    {
        Ok(node) => Ok(node.content),
        // Only the interpreter knows the likes of `/dev/fd/63`.
        Err(_) => call
            .fs
            .read_file(&bashkit::vfs_join(call.cwd, file))
            .await
            .map(|data| Content::File(data.into())),
    };
    match content {
        Ok(Content::File(data)) => {
            let mut blocks = data.chunks(BLOCK);
            while let Some(block) = blocks.next().filter(|_| !wanted.is_met()) {
                write(place, &call, wanted.take(block)).await?;
            }
        }
        Ok(Content::Device(device)) => {
            while let Some(block) =
                Some(read_device(device, BLOCK)?).filter(|block| !block.is_empty() && !wanted.is_met())
            {
                write(place, &call, wanted.take(&block)).await?;
            }
        }
        Ok(_) => return fail(&call, format!("error reading '{file}': Is a directory")).await,
        Err(bashkit::Error::Io(cause)) => {
            return fail(&call, format!("cannot open '{file}' for reading: {cause}")).await;
        }
        Err(other) => return Err(other),
    }
    Ok(0)
}

/// Input that runs out after a device was read may have done so only because that was cut short.
async fn end_of_input(place: &Workplace, call: &CommandContext<'_>) -> Result<i32> {
    if !place.has_cut_a_device.swap(false, Ordering::Relaxed) {
        return Ok(0);
    }
    let limit = ByteSize::bytes(DEVICE_READ as u64);
    fail(
        call,
        format!("the input ended early: a device gives {limit}, except to `head -c N DEVICE`"),
    )
    .await
}

async fn head_of_any_form(place: &Arc<Workplace>, call: &CommandContext<'_>) -> Result<i32> {
    let names_a_file = |argument: &String| {
        place
            .with_tree(|tree| tree.inode(&names::resolve(call.cwd, argument), LastLink::Follow))
            .is_ok()
    };
    let mut stdin = Vec::new();
    if call.args.iter().any(|argument| argument == "-") || !call.args.iter().any(names_a_file) {
        while let Some(block) = call.stdin.read_chunk().await? {
            place.hold(&block)?;
            stdin.extend(block);
        }
    }
    bundled(plain(place), place, call, stdin).await
}
