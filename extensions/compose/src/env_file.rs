//! Reads a `.env` file, as Compose does. The crates for this expand the host's variables, which the file must not see.

use std::collections::BTreeMap;
use std::path::Path;

use sandkit_core::internal::read_lines;
use sandkit_core::{ByteSize, Result};

use crate::variables::Variables;
use crate::yaml::{Place, invalid};

const MAX_FILE_SIZE: ByteSize = ByteSize::mib(1);

/// Returns the file's variables. A value can use those of `outer`, and else the file's earlier ones. Blocks.
pub(crate) fn read(file: &Path, outer: &Variables) -> Result<BTreeMap<String, String>> {
    let text = read_lines(file, MAX_FILE_SIZE)?;
    outer.spend(text.len())?;
    parse(file, &text, outer)
}

fn parse(file: &Path, text: &str, outer: &Variables) -> Result<BTreeMap<String, String>> {
    let mut visible = outer.clone();
    let mut values = BTreeMap::new();
    let mut lines = text.lines().zip(1..);
    while let Some((line, number)) = lines.next() {
        let mut following = lines.by_ref().map(|(line, _)| line);
        let parsed =
            parse_line(line, &mut following, &visible).map_err(|error| Place::new(file, number).blame(error))?;
        if let Some((name, value)) = parsed {
            if outer.get(name).is_none() {
                visible.set(name, &value);
            }
            values.insert(name.to_owned(), value);
        }
    }
    Ok(values)
}

/// A quoted value may go on in the `following` lines. No error quotes the line, which may hold a password.
fn parse_line<'a>(
    line: &'a str,
    following: &mut impl Iterator<Item = &'a str>,
    variables: &Variables,
) -> Result<Option<(&'a str, String)>> {
    let line = line.trim_start();
    if line.is_empty() || line.starts_with('#') {
        return Ok(None);
    }
    let line = line
        .strip_prefix("export")
        .filter(|rest| rest.starts_with([' ', '\t']))
        .unwrap_or(line);
    let (name, value) = line
        .split_once(['=', ':'])
        .map_or((line, None), |(name, value)| (name, Some(value)));
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c)) {
        return Err(invalid("the line is not of the form NAME=VALUE"));
    }
    let Some(value) = value else {
        return Ok(variables.get(name).map(|inherited| (name, inherited.to_owned())));
    };
    let value = match value.trim_start().split_at_checked(1) {
        Some(("'", rest)) => read_quoted('\'', rest, following)?,
        Some(("\"", rest)) => variables.interpolate(&read_quoted('"', rest, following)?)?,
        _ => {
            let before_comment = value.split(" #").next().unwrap_or_default().split("\t#").next();
            variables.interpolate(before_comment.unwrap_or_default().trim())?
        }
    };
    Ok(Some((name, value)))
}

fn read_quoted<'a>(quote: char, mut line: &'a str, following: &mut impl Iterator<Item = &'a str>) -> Result<String> {
    let mut value = String::new();
    loop {
        let mut chars = line.chars();
        while let Some(c) = chars.next() {
            if c == quote {
                let rest = chars.as_str().trim_start();
                let is_line_over = rest.is_empty() || rest.starts_with('#');
                return if is_line_over {
                    Ok(value)
                } else {
                    Err(invalid("there is text after the closing quote"))
                };
            }
            let escaped = match (c, chars.clone().next(), quote) {
                ('\\', Some('\''), '\'') => "'",
                ('\\', Some('"'), '"') => "\"",
                ('\\', Some('n'), '"') => "\n",
                ('\\', Some('r'), '"') => "\r",
                ('\\', Some('t'), '"') => "\t",
                ('\\', Some('\\'), '"') => "\\",
                // The interpolation turns this into one dollar sign.
                ('\\', Some('$'), '"') => "$$",
                _ => {
                    value.push(c);
                    continue;
                }
            };
            value += escaped;
            chars.next();
        }
        value.push('\n');
        line = following
            .next()
            .ok_or_else(|| invalid(format!("a {quote} is never closed")))?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_compose_reads_them() {
        let mut outer = Variables::default();
        outer.set("GIVEN", "outer");
        let text = "# note\r\nexport A = one # note\r\nB=a#b\nGIVEN=inner\nC='$A\r\n\\n' # note\nD=\"$A\\n\\$A $GIVEN\"\nE=\nPATH\n";
        let values = parse(Path::new(".env"), text, &outer).unwrap();
        let expected = [
            ("A", "one"),
            ("B", "a#b"),
            ("C", "$A\n\\n"),
            ("D", "one\n$A outer"),
            ("E", ""),
            ("GIVEN", "inner"),
        ];
        assert!(
            values
                .iter()
                .map(|(name, value)| (name.as_str(), value.as_str()))
                .eq(expected),
            "{values:?}"
        );
    }

    #[test]
    fn an_error_has_the_line_and_not_the_value() {
        let error = parse(Path::new(".env"), "A=1\nB=\"hunter2\nC=3", &Variables::default()).unwrap_err();
        assert_eq!(error.message(), ".env:2: a \" is never closed");
    }
}
