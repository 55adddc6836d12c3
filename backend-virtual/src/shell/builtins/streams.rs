//! `head`, `seq` and `yes`, with output of any length. The interpreter's bundled versions stop at about 1 MiB.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bashkit::{CommandContext, Result};
use futures_util::FutureExt;
use sandkit_core::ByteSize;

use super::{fail, run_bundled};
use crate::shell::context::{ShellContext, yield_turn};
use crate::shell::file_system::{DEVICE_READ_SIZE, read_device};
use crate::shell::interpreter::base_builder;
use crate::shell::names;
use crate::tree::{Content, LastLink};

/// The size of one write, which is more than the interpreter's pipes hold.
const BLOCK_SIZE: usize = 64 * 1024;

/// Writes to stdout. A write that blocks is going into a pipe, whose reader may keep all of it, so it stays charged to
/// the memory budget.
pub(super) async fn write(shell: &ShellContext, call: &CommandContext<'_>, data: &[u8]) -> Result<()> {
    shell.charge_memory(data)?;
    let mut writing = std::pin::pin!(call.stdout.write_all(data));
    match writing.as_mut().now_or_never() {
        Some(written) => {
            shell.release_memory(data);
            yield_turn().await;
            written
        }
        None => writing.await,
    }
}

pub(super) async fn yes(shell: &Arc<ShellContext>, call: CommandContext<'_>) -> Result<i32> {
    let line = if call.args.is_empty() {
        "y\n".into()
    } else {
        call.args.join(" ") + "\n"
    };
    let block = line.repeat(BLOCK_SIZE.div_ceil(line.len()));
    loop {
        write(shell, &call, block.as_bytes()).await?;
    }
}

pub(super) async fn seq(shell: &Arc<ShellContext>, call: CommandContext<'_>) -> Result<i32> {
    let is_canonical_integer = |argument: &str, number: &i64| number.to_string() == argument;
    let numbers = call.args.iter().map(|argument| {
        argument
            .parse()
            .ok()
            .filter(|number| is_canonical_integer(argument, number))
    });
    let (first, step, last): (i64, i64, i64) = match numbers.collect::<Option<Vec<_>>>().as_deref() {
        Some(&[last]) => (1, 1, last),
        Some(&[first, last]) => (first, 1, last),
        Some(&[first, step, last]) if step != 0 => (first, step, last),
        _ => return run_bundled(base_builder(shell), shell, &call, Vec::new()).await,
    };
    let numbers = std::iter::successors(Some(first), |number| number.checked_add(step));
    let mut block = String::new();
    for number in numbers.take_while(|number| if step > 0 { *number <= last } else { *number >= last }) {
        writeln!(block, "{number}").ok();
        if block.len() >= BLOCK_SIZE {
            write(shell, &call, std::mem::take(&mut block).as_bytes()).await?;
        }
    }
    write(shell, &call, block.as_bytes()).await.map(|()| 0)
}

/// How much more of its input `head` has to output.
#[derive(Clone, Copy)]
enum Remaining {
    Bytes(u64),
    Lines(u64),
}

impl Remaining {
    fn is_zero(self) -> bool {
        matches!(self, Self::Bytes(0) | Self::Lines(0))
    }

    /// Returns the part of `block` to output, and subtracts that part from the remaining count.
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
fn parse_count(text: &str) -> Option<u64> {
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    if unit.is_empty() {
        return digits.parse().ok();
    }
    let power = match unit.get(..1)? {
        "K" | "k" => 1,
        "M" => 2,
        "G" => 3,
        "T" => 4,
        _ => return None,
    };
    let base: u64 = match &unit[1..] {
        "" | "iB" => 1024,
        "B" => 1000,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(base.pow(power))
}

/// Parses the arguments of `head` into a count and a file. Returns `None` for a form that only the bundled `head` has,
/// such as several files or a negative count.
fn parse_head(arguments: &[String]) -> Option<(Remaining, Option<&str>)> {
    let mut remaining = Remaining::Lines(10);
    let mut file = None;
    let mut words = arguments.iter().map(String::as_str);
    while let Some(word) = words.next() {
        let mut value = |short, long| match word.strip_prefix(short).or(word.strip_prefix(long))? {
            "" => words.next(),
            value => Some(value.strip_prefix('=').unwrap_or(value)),
        };
        if let Some(value) = value("-c", "--bytes") {
            remaining = Remaining::Bytes(parse_count(value)?);
        } else if let Some(value) = value("-n", "--lines").or(word.strip_prefix('-')) {
            remaining = Remaining::Lines(parse_count(value)?);
        } else if file.replace(word).is_some() {
            return None;
        }
    }
    Some((remaining, file))
}

pub(super) async fn head(shell: &Arc<ShellContext>, call: CommandContext<'_>) -> Result<i32> {
    let Some((mut remaining, file)) = parse_head(call.args) else {
        return run_bundled_head(shell, &call).await;
    };
    let Some(file) = file.filter(|file| *file != "/dev/stdin") else {
        while !remaining.is_zero() {
            let Some(block) = call.stdin.read_chunk().await? else {
                return end_of_input(shell, &call).await;
            };
            call.stdout.write_all(remaining.take(&block)).await?;
        }
        return Ok(0);
    };
    let content = match shell.with_tree(|tree| Ok(tree.get(&names::resolve(call.cwd, file), LastLink::Follow)?.clone()))
    {
        Ok(node) => Ok(node.content),
        // The path may be one that only the interpreter knows, such as `/dev/fd/63` from a process substitution.
        Err(_) => call
            .fs
            .read_file(&bashkit::vfs_join(call.cwd, file))
            .await
            .map(|data| Content::File(data.into())),
    };
    match content {
        Ok(Content::File(data)) => {
            for block in data.chunks(BLOCK_SIZE) {
                if remaining.is_zero() {
                    break;
                }
                write(shell, &call, remaining.take(block)).await?;
            }
        }
        Ok(Content::Device(device)) => {
            while !remaining.is_zero() {
                let block = read_device(device, BLOCK_SIZE)?;
                if block.is_empty() {
                    break;
                }
                write(shell, &call, remaining.take(&block)).await?;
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

/// The exit code of a `head` whose stdin ran out. That is a failure if a device was read earlier, since the input may
/// have ended only because that read was truncated.
async fn end_of_input(shell: &ShellContext, call: &CommandContext<'_>) -> Result<i32> {
    if !shell.has_truncated_a_device.swap(false, Ordering::Relaxed) {
        return Ok(0);
    }
    let limit = ByteSize::bytes(DEVICE_READ_SIZE as u64);
    fail(
        call,
        format!("the input ended early: a device gives {limit}, except to `head -c N DEVICE`"),
    )
    .await
}

/// Runs the bundled `head`, after buffering stdin if the arguments call for it.
async fn run_bundled_head(shell: &Arc<ShellContext>, call: &CommandContext<'_>) -> Result<i32> {
    let names_a_file = |argument: &String| {
        shell
            .with_tree(|tree| tree.inode(&names::resolve(call.cwd, argument), LastLink::Follow))
            .is_ok()
    };
    let mut stdin = Vec::new();
    if call.args.iter().any(|argument| argument == "-") || !call.args.iter().any(names_a_file) {
        while let Some(block) = call.stdin.read_chunk().await? {
            shell.charge_memory(&block)?;
            stdin.extend(block);
        }
    }
    run_bundled(base_builder(shell), shell, call, stdin).await
}
