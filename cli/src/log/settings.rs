//! Reads `SANDKIT_RECORD`, which says whether sandboxes get a record, and what more the record keeps.

use sandkit::internal::escaped;
use sandkit::{ByteSize, Error, ErrorKind, Records, Result};

const DEFAULT_OUTPUT_CAP: ByteSize = ByteSize::kib(16);

/// The folder of records with the user's settings, unless `SANDKIT_RECORD` is `off`.
pub(crate) fn records_from_env() -> Result<Option<Records>> {
    let value = std::env::var_os("SANDKIT_RECORD").unwrap_or_default();
    let value = value.to_string_lossy();
    if value.trim() == "off" {
        return Ok(None);
    }
    let mut records = Records::from_env()?;
    for word in value.split(',').map(str::trim) {
        records = match word {
            "" | "on" => records,
            "changes" => records.diff_after_commands(true),
            "output" => records.keep_output(DEFAULT_OUTPUT_CAP),
            _ => match word.strip_prefix("output=").map(str::parse) {
                Some(Ok(cap)) => records.keep_output(cap),
                _ => return Err(unknown_word_error(word)),
            },
        };
    }
    Ok(Some(records))
}

fn unknown_word_error(word: &str) -> Error {
    let message = format!("SANDKIT_RECORD cannot have `{}`", escaped(word));
    Error::new(ErrorKind::InvalidInput, message)
        .with_fix("use `on` or `off`, or any of `output`, `output=64KiB` and `changes` with commas between them")
}
