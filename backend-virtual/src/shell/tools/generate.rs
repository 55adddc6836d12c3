//! `seq` and `yes`, with output of any length. The interpreter's bundled versions stop at about 1 MiB.

use std::fmt::Write;

use super::call::{Call, Result, unsupported};
use super::files::BLOCK_SIZE;
use super::{Options, bundled};

pub(super) async fn yes(call: &mut Call<'_>) -> Result {
    let line = call.operands_or("y").join(" ") + "\n";
    let block = line.repeat(BLOCK_SIZE.div_ceil(line.len()));
    loop {
        call.stream(block.as_bytes()).await?;
    }
}

pub(super) async fn seq(call: &mut Call<'_>) -> Result {
    let mut arguments = call.context.args.to_vec();
    let is_negative = |word: &String| word.starts_with('-') && word.parse::<f64>().is_ok();
    if let Some(first_number) = arguments
        .iter()
        .position(|word| word.parse::<f64>().is_ok())
        .filter(|index| is_negative(&arguments[*index]) && !arguments.contains(&"--".into()))
    {
        arguments.insert(first_number, "--".into());
    }
    call.options = Options::parse("+ s|separator= w|equal-width f|format=", &arguments).or_else(unsupported)?;
    let as_integer = |operand: &String| {
        operand
            .parse::<i64>()
            .ok()
            .filter(|number| number.to_string() == *operand)
    };
    let numbers = call
        .operands
        .iter()
        .map(as_integer)
        .collect::<Option<Vec<_>>>()
        .filter(|_| !call.has("f"));
    let (first, step, last) = match numbers.as_deref() {
        Some(&[last]) => (1, 1, last),
        Some(&[first, last]) => (first, 1, last),
        Some(&[first, step, last]) if step != 0 => (first, step, last),
        _ => return bundled::run_with(call, call.to_arguments(), None, false).await,
    };
    let width = if call.has("w") {
        first.to_string().len().max(last.to_string().len())
    } else {
        0
    };
    let separator = call.value("s").unwrap_or("\n".into());
    let is_in_range = |number: &i64| if step > 0 { *number <= last } else { *number >= last };
    let mut numbers = std::iter::successors(Some(first), |number| number.checked_add(step))
        .take_while(is_in_range)
        .peekable();
    let mut block = String::new();
    while let Some(number) = numbers.next() {
        write!(
            block,
            "{number:0width$}{}",
            if numbers.peek().is_some() { &separator } else { "\n" }
        )
        .ok();
        if block.len() >= BLOCK_SIZE {
            call.stream(std::mem::take(&mut block).as_bytes()).await?;
        }
    }
    call.stream(block.as_bytes()).await
}
