//! Runs the interpreter's bundled tools, each in a nested interpreter.
//!
//! Most of them decode their input as UTF-8 and replace what is not. So they get their arguments, stdin and files
//! through a [`Charset`], which loses nothing, and what they write is encoded again.

use std::sync::{Arc, LazyLock};

use bashkit::{ExecOptions, ExecResult};
use fancy_regex::{Captures, Regex};

use super::call::{Call, Context, Result, Stream, error, unsupported};
use super::paths::real_path;
use crate::shell::charset::{Charset, char_of, encode};
use crate::shell::file_system::TreeFileSystem;
use crate::shell::interpreter::nested_interpreter;
use crate::tree::LastLink;

/// What a bundled tool reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Input {
    None,
    /// Its operands, or else stdin.
    Words,
    /// Files or stdin, as text.
    Text,
    /// Files or stdin, as bytes.
    Binary,
}

/// How the bundled tools word that they lack something, or have reached a cap of their own.
const GAPS: &[&str] = &[
    "invalid option",
    "unrecognized option",
    "unknown option",
    "unexpected argument",
    "unknown predicate",
    "not yet implemented",
    "not implemented",
    "not supported",
    "exceed",
];

/// Runs the tool with the checked options.
pub(super) async fn run(call: &mut Call<'_>, input: Input) -> Result {
    let reads_stdin =
        input != Input::None && (call.operands.is_empty() || call.operands.iter().any(|name| is_stdin(name)));
    if matches!(input, Input::Text | Input::Binary) && !drop_unreadable(call).await? {
        return Ok(());
    }
    let charset = (input == Input::Text).then_some(call.charset);
    let arguments = call.to_arguments();
    run_with(call, arguments, charset, reads_stdin).await
}

fn is_stdin(name: &str) -> bool {
    matches!(name, "-" | "/dev/stdin")
}

/// Reports and drops each file that cannot be read, at which a bundled tool would stop. Returns whether any input is
/// left.
async fn drop_unreadable(call: &mut Call<'_>) -> Result<bool> {
    let names = std::mem::take(&mut call.options.operands);
    for name in &names {
        if name.starts_with("/dev/fd/") || call.try_open(name).await?.is_some() {
            call.options.operands.push(name.clone());
        }
    }
    Ok(names.is_empty() || !call.operands.is_empty())
}

pub(super) async fn run_with(
    call: &mut Call<'_>,
    arguments: Vec<String>,
    charset: Option<Charset>,
    reads_stdin: bool,
) -> Result {
    let stdin = if reads_stdin { Some(call.read("-").await?) } else { None };
    let result = execute(call, arguments, charset, stdin).await?;
    forward(call, &result, charset.is_some())
}

async fn execute(
    call: &mut Call<'_>,
    mut arguments: Vec<String>,
    charset: Option<Charset>,
    stdin: Option<Arc<Vec<u8>>>,
) -> Result<ExecResult> {
    let mut files = TreeFileSystem::new(call.shell);
    files.charset = charset;
    files.is_for_tool = call.context.name != "find";
    // The nested interpreter does not know the outer one's process substitutions, and keeps `/dev/fd` for its own.
    for argument in arguments.iter_mut().filter(|argument| argument.starts_with("/dev/fd/")) {
        let data = call.read(argument).await?;
        *argument = argument.replace("/dev/fd/", SUBSTITUTIONS);
        files.extra_files.insert(argument.clone().into_bytes(), data);
    }
    let mut options = ExecOptions::new().positional(match charset {
        Some(charset) => arguments
            .iter()
            .map(|argument| charset.decode_argument(argument))
            .collect(),
        None => arguments,
    });
    if let Some(stdin) = stdin {
        options =
            options.stdin(charset.map_or_else(|| stdin.to_vec(), |charset| charset.decode(&stdin).into_owned().into()));
    }
    let name = call.context.name;
    let mut bash = nested_interpreter(files, &real_path(call, ".")?, call.context.env, Some(name));
    let line = format!("umask {:o}; {name} \"$@\"", call.umask);
    Ok(bash.exec_with_options(&line, options).await?)
}

const SUBSTITUTIONS: &str = "/dev/.fd/";

fn forward(call: &mut Call<'_>, result: &ExecResult, is_text: bool) -> Result {
    let stderr = result.stderr.text_lossy();
    let own_message = format!("{}: ", call.context.name);
    let mut messages = stderr.lines().filter_map(|line| line.strip_prefix(&own_message));
    if let Some(gap) = messages.find(|message| result.exit_code != 0 && GAPS.iter().any(|gap| message.contains(gap))) {
        return unsupported(format!("this call ({gap})"));
    }
    // The interpreter's copy of the input is gone.
    call.release_input();
    let mut stdout = if is_text {
        encode(result.stdout.as_bytes())
    } else {
        result.stdout.as_bytes().into()
    };
    if call
        .context
        .args
        .iter()
        .any(|argument| argument.starts_with("/dev/fd/"))
        && let Ok(text) = std::str::from_utf8(&stdout)
    {
        stdout = text.replace(SUBSTITUTIONS, "/dev/fd/").into_bytes().into();
    }
    call.write(&stdout)?;
    call.emit(Stream::Stderr, &encode(result.stderr.as_bytes()))?;
    call.exit_code = call.exit_code.max(result.exit_code);
    Ok(())
}

/// Runs a text tool that does nothing unless all of its files can be read.
async fn run_on_text(call: &mut Call<'_>, reads_stdin: bool) -> Result {
    let arguments = call.to_arguments();
    run_with(call, arguments, Some(call.charset), reads_stdin).await
}

pub(super) async fn sort(call: &mut Call<'_>) -> Result {
    // These only tune how GNU's `sort` uses the machine.
    for key in ["S", "T", "parallel"] {
        call.options.remove(key);
    }
    let reads_stdin = call.operands_or("-").iter().any(|name| is_stdin(name));
    // Both locales order by bytes.
    call.charset = Charset::Bytes;
    run_on_text(call, reads_stdin).await
}

pub(super) async fn uniq(call: &mut Call<'_>) -> Result {
    run_on_text(call, is_stdin(&call.operands_or("-")[0])).await
}

pub(super) async fn shuf(call: &mut Call<'_>) -> Result {
    run_on_text(
        call,
        !call.has("e") && !call.has("i") && is_stdin(&call.operands_or("-")[0]),
    )
    .await
}

pub(super) async fn checksum(call: &mut Call<'_>) -> Result {
    call.options.remove("t");
    run(call, Input::Binary).await
}

pub(super) async fn encode_base(call: &mut Call<'_>) -> Result {
    if call.has("d") || call.number::<u64>("w")? != Some(0) || call.operands.len() > 1 {
        return run(call, Input::Binary).await;
    }
    // With `-w 0`, the bundled tools still end their output with a line break.
    let data = call.read(&call.operands_or("-")[0]).await?;
    call.options.operands.clear();
    let mut result = execute(call, call.to_arguments(), None, Some(data)).await?;
    result.stdout = result.stdout.text_lossy().trim_end().into();
    forward(call, &result, false)
}

pub(super) async fn base64(call: &mut Call<'_>) -> Result {
    if !call.has("d") || call.has("i") || call.operands.len() > 1 {
        return run(call, Input::Binary).await;
    }
    // GNU's tool prints what it can decode before it fails, which scripts rely on for input without padding.
    let mut text = call.read(&call.operands_or("-")[0]).await?.to_vec();
    text.retain(|byte| *byte != b'\n');
    let given_length = text.len();
    let valid_length = text
        .iter()
        .take_while(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(byte))
        .count();
    text.truncate(valid_length - usize::from(valid_length % 4 == 1));
    text.resize(text.len().next_multiple_of(4), b'=');
    let result = execute(call, vec!["-d".into()], None, Some(text.into())).await?;
    forward(call, &result, false)?;
    if valid_length == given_length && given_length % 4 == 0 {
        Ok(())
    } else {
        error("invalid input")
    }
}

pub(super) async fn openssl(call: &mut Call<'_>) -> Result {
    match call.operands.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["rand", "-hex" | "-base64", _] => run_with(call, call.operands.clone(), None, false).await,
        _ => unsupported("anything but `openssl rand -hex N` and `openssl rand -base64 N`"),
    }
}

pub(super) async fn rg(call: &mut Call<'_>) -> Result {
    if let Some(when) = call.value("color").filter(|when| when != "never" && when != "auto") {
        return unsupported(format!("--color={when}"));
    }
    let has_pattern_operand = !(call.has("e") || call.has("f") || call.has("files"));
    let paths = call
        .operands
        .get(usize::from(has_pattern_operand)..)
        .unwrap_or_default();
    let may_read_stdin = !call.has("files") && (paths.is_empty() || paths.iter().any(|name| is_stdin(name)));
    let stdin = if may_read_stdin {
        Some(call.read("-").await?)
    } else {
        None
    };
    // Without a path, `rg` searches stdin if that is a pipe, and else the current folder. Only data shows a pipe here.
    let stdin = stdin.filter(|data| !data.is_empty());
    let result = execute(call, call.context.args.to_vec(), Some(Charset::Utf8), stdin).await?;
    forward(call, &result, true)
}

pub(super) async fn awk(call: &mut Call<'_>) -> Result {
    /// An escape for a byte above 127, or an escaped backslash.
    static HIGH_BYTE: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"\\\\|\\([23][0-7]{2})|\\x([89a-fA-F][0-9a-fA-F])").ok());
    call.error_code = 2;
    let mut program = String::new();
    for (_, file) in call.values(&["f"]) {
        let text = call.read(&file).await?;
        program += &call.charset.decode(&text);
        program.push('\n');
    }
    if !call.has("f") {
        call.required_operands()?;
        program = call.options.operands.remove(0);
    }
    call.options.remove("f");
    let byte_of = |escape: &Captures<'_, str>| {
        let octal = escape
            .get(1)
            .and_then(|digits| u8::from_str_radix(digits.as_str(), 8).ok());
        let byte = octal.or_else(|| u8::from_str_radix(escape.get(2)?.as_str(), 16).ok());
        byte.map_or(r"\\".into(), |byte| char_of(byte).to_string())
    };
    if let Some(high_byte) = &*HIGH_BYTE {
        program = high_byte.replace_all(&program, byte_of).into_owned();
    }
    let files: Vec<_> = call.operands.iter().filter(|operand| !operand.contains('=')).collect();
    let reads_stdin = files.is_empty()
        || files.iter().any(|name| is_stdin(name))
        || program.contains("/dev/stdin")
        || (program.contains("getline") && program.contains("\"-\""));
    let prints_characters = call.charset == Charset::Bytes && program.contains("%c");
    call.options.operands.insert(0, program);
    let stdin = if reads_stdin { Some(call.read("-").await?) } else { None };
    let mut result = execute(call, call.to_arguments(), Some(call.charset), stdin).await?;
    if prints_characters {
        // The input has no characters above 127 but escapes, so any other came from `%c`.
        let as_byte = |c: char| u8::try_from(c).map_or(c, char_of);
        result.stdout = result
            .stdout
            .text_lossy()
            .chars()
            .map(as_byte)
            .collect::<String>()
            .into();
    }
    forward(call, &result, true)
}

pub(super) async fn find(call: &mut Call<'_>) -> Result {
    const WITH_VALUE: &str = "-name -iname -path -ipath -wholename -iwholename -lname -ilname -regex -iregex \
        -regextype \
        -type -xtype -size -perm -mtime -mmin -newer -newermt -maxdepth -mindepth -printf -user -group";
    const ALONE: &str = "-a -and -o -or -not -true -false -empty -executable -readable -writable -print -print0 -prune \
        -quit -delete -depth -daystart -follow -xdev -mount -noleaf -nouser -nogroup -H -L -P";
    let is_in = |list: &str, word: &str| list.split_whitespace().any(|known| known == word);
    let mut arguments = call.operands.clone();
    let mut words = arguments.iter_mut();
    while let Some(word) = words.next() {
        match word.as_str() {
            "-exec" | "-execdir" => drop(words.find(|word| matches!(word.as_str(), ";" | "+"))),
            "-printf" => check_find_format(words.next().map_or("", |format| format))?,
            "-newermt" => {
                let Some(date) = words.next() else {
                    return error("missing argument to `-newermt'");
                };
                *date = super::date::parse(call, date)?.format("%F %T").to_string();
            }
            word if is_in(WITH_VALUE, word) => drop(words.next()),
            word if word.len() > 1 && word.starts_with('-') && !is_in(ALONE, word) => {
                return unsupported(format!("the option {word}"));
            }
            "" => call.entry("", LastLink::Keep).map(drop).about("''")?,
            _ => {}
        }
    }
    // The bundled tool drops the final slash that makes a start follow a symlink, or fail on a file.
    for start in call
        .operands
        .iter()
        .take_while(|word| !word.starts_with(['-', '(', '!']))
        .filter(|start| start.ends_with('/'))
    {
        match call.entry(start.trim_end_matches('/'), LastLink::Keep) {
            Ok(entry) if !entry.node.is_folder() && call.is_folder(start) => arguments.insert(0, "-H".into()),
            Ok(entry) if !entry.node.is_folder() => {
                return unsupported(format!("the start '{start}', which is not a folder"));
            }
            _ => {}
        }
    }
    let result = execute(call, arguments, None, None).await?;
    // What `-exec` prints is not text, and only names that are not text have escapes.
    let runs_commands = call.operands.iter().any(|word| word.starts_with("-exec"));
    forward(call, &result, !runs_commands)
}

/// Refuses the directives of `-printf` for which the bundled `find` has no true value.
fn check_find_format(format: &str) -> Result {
    for directive in format.replace("%%", "").split('%').skip(1) {
        match directive
            .trim_start_matches(|c: char| c.is_ascii_digit() || "-.#".contains(c))
            .chars()
            .next()
        {
            Some('p' | 'P' | 'f' | 'h' | 'H' | 'l' | 'y' | 'Y' | 's' | 'm' | 'M' | 'd' | 'u' | 'g' | 't' | 'T')
            | None => {}
            Some(letter) => return unsupported(format!("%{letter} in -printf")),
        }
    }
    Ok(())
}
