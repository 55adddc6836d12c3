//! `-e` and `--env-file`, with the format and the precedence of `docker run`.
//!
//! Compose's `.env` is another format: Compose removes quotes and expands `$NAME`, and `docker run` does neither.
//! No message here quotes a line, which may hold a password.

use std::collections::BTreeMap;
use std::env::VarError;
use std::path::Path;

use sandkit::internal::read_lines;
use sandkit::{ByteSize, Error, ErrorKind, Result};

use crate::args::EnvArgs;
use crate::{features, print};

const MAX_FILE_SIZE: ByteSize = ByteSize::mib(1);

type Variables = BTreeMap<String, String>;

/// The variables of each file in turn, and then of each `-e`. A later value replaces an earlier one.
pub(crate) fn collect(args: &EnvArgs) -> Result<Variables> {
    let mut variables = Variables::new();
    for file in &args.env_file {
        read_file(file, &mut variables)?;
    }
    for assignment in &args.env {
        match assignment.split_once('=') {
            Some((name, value)) if !name.is_empty() => {
                variables.insert(name.to_owned(), value.to_owned());
            }
            None if !assignment.is_empty() => match host_value(assignment)? {
                Some(value) => drop(variables.insert(assignment.clone(), value)),
                None => drop(variables.remove(assignment)),
            },
            _ => {
                let error = Error::new(ErrorKind::InvalidInput, "--env has no variable's name");
                return Err(error.with_fix("write it as NAME=VALUE, or as NAME for this shell's value"));
            }
        }
    }
    Ok(variables)
}

fn host_value(name: &str) -> Result<Option<String>> {
    match std::env::var(name) {
        Ok(value) => Ok(Some(value)),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => {
            let message = format!("the value of {} is not UTF-8 text", name.escape_debug());
            Err(Error::new(ErrorKind::InvalidInput, message))
        }
    }
}

fn read_file(file: &Path, variables: &mut Variables) -> Result<()> {
    features::fall_back_before_reading(file)?;
    let text = read_lines(file, MAX_FILE_SIZE)?;
    let mut noted_surprises = Vec::new();
    for (line, number) in text.lines().map(str::trim_start).zip(1_usize..) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let place = format_args!("{}: line {number}", file.display());
        let (name, value) = split_line(line)
            .map_err(|(fault, fix)| Error::new(ErrorKind::InvalidInput, format!("{place} {fault}")).with_fix(fix))?;
        if let Some(surprise) = value.and_then(surprise_in)
            && !noted_surprises.contains(&surprise)
        {
            noted_surprises.push(surprise);
            print::note(format_args!("{place}: as in Docker, the value includes {surprise}"));
        }
        let value = match value {
            Some(value) => Some(value.to_owned()),
            None => host_value(name)?,
        };
        variables.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(())
}

/// Returns the name, and the value if the line has one. An error is the line's fault and the fix.
fn split_line(line: &str) -> Result<(&str, Option<&str>), (&'static str, &'static str)> {
    if line.contains('\0') {
        return Err((
            "has a NUL byte, as UTF-16 with no byte order mark does",
            "save the file as UTF-8",
        ));
    }
    let Some((name, value)) = line.split_once('=') else {
        let name = line.trim_end();
        // Otherwise a file in another format would pass for a list of variables that are not set.
        if !name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c)) {
            return Err((
                "is neither NAME=VALUE nor NAME",
                "write each variable on one line, as NAME=VALUE",
            ));
        }
        return Ok((name, None));
    };
    if name.is_empty() {
        Err(("has no name before the `=`", "write it as NAME=VALUE"))
    } else if name.starts_with("export ") {
        Err((
            "starts with `export`",
            "leave that word out: the file is not a shell script",
        ))
    } else if name.contains(char::is_whitespace) {
        Err((
            "has a blank in the variable's name",
            "write it as NAME=VALUE, with no blank before the `=`",
        ))
    } else {
        Ok((name, Some(value)))
    }
}

/// What a shell or Compose would have removed from `value`.
fn surprise_in(value: &str) -> Option<&'static str> {
    if ['"', '\'']
        .into_iter()
        .any(|quote| value.starts_with(quote) && value.ends_with(quote))
    {
        Some("the quotes")
    } else if value.trim() != value {
        Some("the blanks at its start or end")
    } else if value.contains(" #") {
        Some("the `#` and what follows")
    } else {
        None
    }
}
