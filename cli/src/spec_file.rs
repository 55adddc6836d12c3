//! Reads a spec file in TOML, JSON or YAML, and names the format of a file that is none of those.

use std::path::Path;

use sandkit::{ByteSize, Error, ErrorKind, Result, Spec};

use crate::features;

const MAX_FILE_SIZE: ByteSize = ByteSize::mib(1);
const FORMATS_FIX: &str = "write the spec in TOML, JSON or YAML";

/// Leaves the secrets without their values.
pub(crate) fn read(path: &Path) -> Result<Spec> {
    features::fall_back_before_reading(path)?;
    let invalid = |reason: &str| Error::new(ErrorKind::InvalidInput, format!("{}: {reason}", path.display()));
    let foreign = |(format, fix): Foreign| invalid(&format!("it is {format}, and not a spec")).with_fix(fix);
    let extension = extension_of(path);
    let text =
        sandkit::internal::read_text(path, MAX_FILE_SIZE).map_err(|error| match foreign_by_extension(&extension) {
            Some(format) if error.kind() == ErrorKind::InvalidInput => foreign(format),
            _ => error,
        })?;
    // A valid spec is taken whatever its file is called, so other formats are looked for only after a failure.
    parse(&text, &extension).map_err(|reason| {
        let format = foreign_by_content(&text, &extension).or_else(|| foreign_by_extension(&extension));
        format.map_or_else(|| invalid(reason.trim_end()), foreign)
    })
}

/// The lower-case text after the last dot of the file's name, which for `.env` is `env`.
fn extension_of(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    name.rsplit_once('.').map_or("", |(_, extension)| extension).to_owned()
}

/// The lines that are neither blank nor a `#` comment.
fn significant_lines(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.split(['\n', '\r']).map(str::trim);
    lines.filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// The content decides the format, since a pipe has no extension.
fn parse(text: &str, extension: &str) -> Result<Spec, String> {
    // Whatever wrote an empty file has probably failed, and running without its limits is worse than stopping.
    if text.trim().is_empty() {
        return Err("it is empty".into());
    }
    if text.contains('\0') {
        return Err("it has NUL bytes, as binary data and UTF-16 with no byte order mark do; save it as UTF-8".into());
    }
    let has_yaml_extension = matches!(extension, "yaml" | "yml");
    let first_line = significant_lines(text).next().unwrap_or_default();
    let separator = first_line.chars().find(|c| ":=[".contains(*c));
    let starts_as_yaml = first_line.starts_with(['-', '%']) || separator == Some(':');
    if first_line.starts_with('{') {
        match parse_json(text) {
            Err(_) if has_yaml_extension => parse_yaml(text),
            parsed => parsed,
        }
    } else if starts_as_yaml || (has_yaml_extension && separator.is_none() && !first_line.is_empty()) {
        parse_yaml(text)
    } else {
        toml::from_str(text).map_err(|cause| cause.to_string())
    }
}

fn parse_json(text: &str) -> Result<Spec, String> {
    serde_json::from_str(text).map_err(on_one_line)
}

fn parse_yaml(text: &str) -> Result<Spec, String> {
    // A variable's value such as `no`, `007` or `1_000` must arrive as it was written.
    let options = serde_saphyr::options! {
        strict_booleans: true,
        leading_zero_numbers_as_strings: true,
        underscored_numbers_as_strings: true,
        reject_unsupported_tags: true,
        with_snippet: false,
    };
    let spec: Option<Spec> = serde_saphyr::from_str_with_options(text, options)
        .map_err(|cause| on_one_line(cause.render_with_formatter(&serde_saphyr::UserMessageFormatter)))?;
    spec.ok_or_else(|| "it is empty".into())
}

/// The parsers append the line and column, which would read as part of a fix that had a line of its own.
fn on_one_line(cause: impl ToString) -> String {
    cause.to_string().replace("\n  fix: ", "; ")
}

/// The name of a format that is not a spec, and what to do with such a file.
type Foreign = (&'static str, &'static str);

fn foreign_by_content(text: &str, extension: &str) -> Option<Foreign> {
    let first_line = significant_lines(text).next()?;
    let first_word = first_line.split([' ', '\t']).next().unwrap_or_default();
    let has_top_key = |key: &str| text.lines().any(|line| line.starts_with(key));
    let is_variable = |name: &str| !name.is_empty() && name.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'));
    let is_section = |line: &str| line.starts_with('[') && line.ends_with(']');
    if first_line.starts_with('<') {
        Some(("XML", FORMATS_FIX))
    } else if first_line.starts_with("//") || first_line.starts_with("/*") || stops_at_json_comment(text) {
        Some((
            "JSON with comments",
            "remove the comments, or write the spec in TOML or YAML",
        ))
    } else if matches!(first_word, "FROM" | "from" | "ARG") && !first_line.contains(" = ") {
        Some(("a Dockerfile", "pass it to --image"))
    } else if has_top_key("services:") {
        Some(("a compose file", "start it with `sandkit up -f FILE`"))
    } else if has_top_key("apiVersion:") {
        Some(("a Kubernetes manifest", FORMATS_FIX))
    } else if extension == "toml" {
        None
    } else if first_word == "export" || first_line.split_once('=').is_some_and(|(name, _)| is_variable(name)) {
        Some(("a file of variables", "pass it to --env-file"))
    } else if first_line.starts_with('[') && serde_json::from_str::<serde_json::Value>(text).is_ok() {
        Some(("a JSON array", "write one object"))
    } else if first_line.starts_with(';') || (is_section(first_line) && text.parse::<toml::Table>().is_err()) {
        Some(("INI", FORMATS_FIX))
    } else {
        None
    }
}

/// Whether `text` is a JSON object as far as a `/` outside any string.
fn stops_at_json_comment(text: &str) -> bool {
    let Err(cause) = serde_json::from_str::<serde_json::Value>(text) else {
        return false;
    };
    let line = text.lines().nth(cause.line().saturating_sub(1)).unwrap_or_default();
    text.trim_start().starts_with('{') && line.as_bytes().get(cause.column().saturating_sub(1)) == Some(&b'/')
}

fn foreign_by_extension(extension: &str) -> Option<Foreign> {
    let format = match extension {
        "ini" | "cfg" => "INI",
        "properties" => "a Java properties file",
        "json5" => "JSON5",
        "hcl" | "tf" => "HCL",
        "csv" | "tsv" => "a table of values",
        "xlsx" | "xls" | "ods" => "a spreadsheet",
        "docx" | "doc" | "odt" | "rtf" => "a word processor's document",
        "pdf" => "a PDF",
        "zip" | "tar" | "tgz" | "gz" | "zst" | "xz" | "bz2" => "an archive or a compressed file",
        _ => return None,
    };
    Some((format, FORMATS_FIX))
}
