//! `expr`.

use super::call::{Call, Result, error, unsupported};
use super::pattern::{Pattern, Syntax, translate};
use crate::shell::charset::Charset;

/// The binary operators, from those that bind least to those that bind most.
const LEVELS: [&[&str]; 6] = [
    &["|"],
    &["&"],
    &["<", "<=", "=", "==", "!=", ">=", ">"],
    &["+", "-"],
    &["*", "/", "%"],
    &[":"],
];

pub(super) async fn expr(call: &mut Call<'_>) -> Result {
    call.error_code = 2;
    let words: Vec<_> = call
        .operands
        .iter()
        .map(|word| call.charset.decode_argument(word))
        .collect();
    if let [option] = &words[..]
        && matches!(option.as_str(), "--help" | "--version")
    {
        return unsupported(format!("the option {option}"));
    }
    let mut rest = words.strip_prefix(&["--".to_owned()]).unwrap_or(&words);
    let value = evaluate(&mut rest, 0, call.charset)?;
    if let Some(extra) = rest.first() {
        return error(format!("syntax error: unexpected argument '{extra}'"));
    }
    call.exit_code = is_null(&value).into();
    call.print(value + "\n")
}

fn integer(value: &str) -> Option<i128> {
    value.parse().ok().filter(|_| !value.starts_with('+'))
}

fn is_null(value: &str) -> bool {
    value.is_empty() || integer(value) == Some(0)
}

fn evaluate(words: &mut &[String], level: usize, charset: Charset) -> Result<String> {
    let Some(operators) = LEVELS.get(level) else {
        return primary(words, charset);
    };
    let mut left = evaluate(words, level + 1, charset)?;
    while let Some((operator, rest)) = words
        .split_first()
        .filter(|(word, _)| operators.contains(&word.as_str()))
    {
        *words = rest;
        left = apply(left, operator, evaluate(words, level + 1, charset)?, charset)?;
    }
    Ok(left)
}

fn primary(words: &mut &[String], charset: Charset) -> Result<String> {
    let Some(word) = words.split_off_first() else {
        return error("syntax error: missing argument");
    };
    let mut next = || primary(words, charset);
    Ok(match word.as_str() {
        "length" => next()?.chars().count().to_string(),
        "match" => apply(next()?, ":", next()?, charset)?,
        "index" => {
            let [text, set] = [next()?, next()?];
            text.chars()
                .position(|c| set.contains(c))
                .map_or(0, |index| index + 1)
                .to_string()
        }
        "substr" => {
            let text = next()?;
            let start = next()?.parse::<usize>().ok().and_then(|start| start.checked_sub(1));
            text.chars()
                .skip(start.unwrap_or(usize::MAX))
                .take(next()?.parse().unwrap_or(0))
                .collect()
        }
        "+" => words
            .split_off_first()
            .cloned()
            .map_or_else(|| error("syntax error: missing argument"), Ok)?,
        "(" => {
            let value = evaluate(words, 0, charset)?;
            if words.split_off_first().is_none_or(|word| word != ")") {
                return error("syntax error: expecting ')'");
            }
            value
        }
        _ => word.clone(),
    })
}

fn apply(left: String, operator: &str, right: String, charset: Charset) -> Result<String> {
    let numbers = integer(&left).zip(integer(&right));
    let order = numbers.map_or_else(|| left.cmp(&right), |(left, right)| left.cmp(&right));
    let truth = |holds| Ok(u8::from(holds).to_string());
    let arithmetic = match operator {
        "|" => {
            return Ok([left, right]
                .into_iter()
                .find(|value| !is_null(value))
                .unwrap_or("0".into()));
        }
        "&" => {
            return Ok(if is_null(&left) || is_null(&right) {
                "0".into()
            } else {
                left
            });
        }
        "<" => return truth(order.is_lt()),
        "<=" => return truth(order.is_le()),
        "=" | "==" => return truth(order.is_eq()),
        "!=" => return truth(order.is_ne()),
        ">=" => return truth(order.is_ge()),
        ">" => return truth(order.is_gt()),
        ":" => {
            let translation = translate(&right, Syntax::Basic, charset)?;
            let pattern = Pattern::new(&format!("(?s)^(?:{})", translation.source), translation.backtracks)?;
            let groups = pattern.find(&left, 0)?.map(|(_, groups)| groups).unwrap_or_default();
            let text = |group: usize| groups.get(group).cloned().flatten().map_or("", |range| &left[range]);
            return Ok(if pattern.group_count() > 1 {
                text(1).into()
            } else {
                text(0).chars().count().to_string()
            });
        }
        "+" => i128::checked_add,
        "-" => i128::checked_sub,
        "*" => i128::checked_mul,
        "/" => i128::checked_div,
        _ => i128::checked_rem,
    };
    let is_digits =
        |value: &str| !value.is_empty() && value.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    match numbers.and_then(|(left, right)| arithmetic(left, right)) {
        Some(value) => Ok(value.to_string()),
        None if !is_digits(&left) || !is_digits(&right) => error("non-integer argument"),
        None if is_null(&right) => error("division by zero"),
        None => unsupported("numbers of more than 127 bits"),
    }
}
