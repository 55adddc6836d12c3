//! Makes `printf` round as bash's does.
//!
//! Bash reads a number as an 80-bit float, so `printf %.2f 2.675` gives 2.67. The interpreter rounds the exact decimal.

/// Replaces each argument of a directive such as `%f` by the float that bash would read.
pub(super) fn round_printf_arguments(arguments: &mut [String]) {
    let mut format_index = 0;
    while let Some(option) = arguments.get(format_index).filter(|word| word.starts_with("-v")) {
        format_index += if option == "-v" { 2 } else { 1 };
    }
    format_index += usize::from(arguments.get(format_index).is_some_and(|word| word == "--"));
    let Some([format, values @ ..]) = arguments.get_mut(format_index..) else {
        return;
    };
    // The format is used again for as long as arguments are left.
    for (value, letter) in values.iter_mut().zip(directives(format).iter().cycle()) {
        if "eEfFgG".contains(*letter)
            && let Some(float) = nearest_float(value)
        {
            *value = float;
        }
    }
}

/// For each argument that `format` takes, the letter of its directive, or `*` for a width.
fn directives(format: &str) -> Vec<char> {
    let mut letters = Vec::new();
    let mut chars = format.chars();
    while chars.any(|c| c == '%') {
        while let Some(c) = chars.next() {
            match c {
                '%' => break,
                '*' => letters.push(c),
                '(' => drop(chars.find(|c| *c == ')')),
                '0'..='9' | '-' | '+' | ' ' | '#' | '\'' | '.' | 'l' | 'L' | 'h' => {}
                _ => {
                    letters.push(c);
                    break;
                }
            }
        }
    }
    letters
}

/// The float with a 64-bit mantissa that is nearest to a decimal such as `-2.675`, in hexadecimal notation.
fn nearest_float(decimal: &str) -> Option<String> {
    let (sign, magnitude) = decimal.strip_prefix('-').map_or(("", decimal), |rest| ("-", rest));
    let (whole, fraction) = magnitude.split_once('.')?;
    let numerator: u64 = format!("{whole}{fraction}").parse().ok().filter(|number| *number > 0)?;
    let denominator = u128::from(10_u64.checked_pow(fraction.len().try_into().ok()?)?);
    let mut scaled = u128::from(numerator);
    let mut exponent = 0;
    while scaled / denominator < 1 << 63 {
        scaled <<= 1;
        exponent += 1;
    }
    let mantissa = (scaled + denominator / 2) / denominator;
    Some(format!("{sign}0x{mantissa:x}p-{exponent}"))
}
