//! Keeps the end of a command's output, and quotes it in an error.

use super::escaped;
use crate::Outcome;

/// How much of a command's latest output an error quotes.
const TAIL_BYTES: usize = 4096;

/// Appends `data` to `tail`, and drops all but the last 4 KiB.
pub fn append_to_tail(tail: &mut Vec<u8>, data: &[u8]) {
    tail.extend(&data[data.len().saturating_sub(TAIL_BYTES)..]);
    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
}

/// Each line of `output` after a line break and a bar, with its control characters escaped.
pub fn quote_output(output: &[u8]) -> String {
    let text = String::from_utf8_lossy(output);
    text.lines().map(|line| format!("\n  | {}", escaped(line))).collect()
}

/// `outcome` as the rest of a sentence whose subject is the command.
pub fn as_predicate(outcome: Outcome) -> String {
    match outcome {
        Outcome::NotStarted(_) | Outcome::Signalled(_) => format!("was {outcome}"),
        _ => outcome.to_string(),
    }
}
