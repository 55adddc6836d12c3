//! `grep`, `egrep` and `fgrep`.

use std::collections::{HashSet, VecDeque};
use std::fmt::Display;
use std::ops::Range;

use super::call::{Call, Failure, Result, error, unsupported};
use super::files::{Entry, Input, base_name, lines};
use super::pattern::{Globs, Pattern, Syntax, boundary, translate};
use crate::shell::charset::{Charset, encode};
use crate::tree::{Content, LastLink};

// GNU's default colours, as parameters of the terminal's escape sequence.
const MATCH_COLOR: &str = "01;31";
const NAME_COLOR: &str = "35";
const NUMBER_COLOR: &str = "32";
const SEPARATOR_COLOR: &str = "36";

struct Search {
    /// `None` if there are no patterns, so that nothing matches.
    pattern: Option<Pattern>,
    shows_names: bool,
    before: usize,
    after: usize,
    max_count: u64,
    /// The line between groups of lines that are not adjacent.
    separator: Option<String>,
    has_printed: bool,
    has_color: bool,
}

/// A line of the input, without its end.
struct Line {
    number: u64,
    offset: usize,
    data: Vec<u8>,
}

pub(super) async fn grep(call: &mut Call<'_>) -> Result {
    call.error_code = 2;
    for (key, value) in call.values(&["color", "d", "binary-files"]) {
        match (key, value.as_str()) {
            ("color", "always") if call.context.env.keys().any(|name| name.starts_with("GREP_COLOR")) => {
                return unsupported("GREP_COLORS");
            }
            ("color", "auto" | "never" | "always") | ("d", "skip" | "read") | ("binary-files", "binary") => {}
            ("d", "recurse") => call.options.set("r", value),
            ("binary-files", "text") => call.options.set("a", value),
            ("binary-files", "without-match") => call.options.set("I", value),
            _ => return unsupported(format!("the value '{value}' for the option {key}")),
        }
    }
    let pattern = compile(call).await?;
    let context = call.number("C")?;
    let has_context = call.has("A") || call.has("B") || call.has("C");
    let is_recursive = call.has("r") || call.has("R");
    let operands = call.operands_or(if is_recursive { "." } else { "-" });
    let has_several = operands.len() > 1 || (is_recursive && call.is_folder(&operands[0]));
    let mut search = Search {
        pattern,
        shows_names: call.last_of(&["H", "h"]).map_or(has_several, |key| key == "H"),
        before: call.number("B")?.or(context).unwrap_or(0),
        after: call.number("A")?.or(context).unwrap_or(0),
        max_count: call.number("m")?.unwrap_or(u64::MAX),
        separator: (has_context && !call.has("no-group-separator"))
            .then(|| call.value("group-separator").unwrap_or("--".into())),
        has_printed: false,
        has_color: call.value("color").is_some_and(|when| when == "always"),
    };
    let mut has_match = false;
    for name in files_to_search(call, operands, is_recursive)? {
        let input = call.open(&name).await;
        if matches!(input, Err(Failure::Error(_))) && call.has("s") {
            call.exit_code = 2;
            continue;
        }
        let label = match name.as_str() {
            "-" => call.value("label").unwrap_or("(standard input)".into()),
            name if call.operands.is_empty() => name.strip_prefix("./").unwrap_or(name).into(),
            name => name.into(),
        };
        match call.recover(input)? {
            Some(input) => has_match |= search.file(call, input, &label).await?,
            None if call.is_folder(&name) => search.summarize(call, &label, 0)?,
            None => {}
        }
        if has_match && call.has("q") {
            call.exit_code = 0;
            return Ok(());
        }
    }
    call.exit_code = call.exit_code.max((!has_match).into());
    Ok(())
}

async fn compile(call: &mut Call<'_>) -> Result<Option<Pattern>> {
    let charset = call.charset;
    let mut patterns = Vec::new();
    if !call.has("e") && !call.has("f") {
        call.required_operands()?;
        let pattern = call.options.operands.remove(0);
        call.options.set("e", pattern);
    }
    for (key, value) in call.values(&["e", "f"]) {
        if key == "e" {
            patterns.extend(charset.decode_argument(&value).split('\n').map(str::to_owned));
        } else {
            patterns.extend(lines(&call.read(&value).await?, b'\n').map(|line| charset.decode(line).into_owned()));
        }
    }
    if ["E", "F", "G", "P"].iter().filter(|key| call.has(key)).count() > 1 {
        return error("conflicting matchers specified");
    }
    let syntax = match (call.last_of(&["E", "F", "G", "P"]), call.context.name) {
        (Some("E"), _) | (None, "egrep") => Syntax::Extended,
        (Some("F"), _) | (None, "fgrep") => Syntax::Fixed,
        (Some("P"), _) => Syntax::Perl,
        _ => Syntax::Basic,
    };
    let translations = patterns
        .iter()
        .map(|pattern| translate(pattern, syntax, charset))
        .collect::<Result<Vec<_>>>()?;
    let backtracks = translations.iter().any(|translation| translation.backtracks);
    match translations.len() {
        0 => return Ok(None),
        2.. if backtracks => return unsupported("several patterns together with -P or a back-reference"),
        _ => {}
    }
    let mut source = translations
        .into_iter()
        .map(|translation| translation.source)
        .collect::<Vec<_>>()
        .join("|");
    if call.has("x") {
        source = format!("^(?:{source})$");
    } else if call.has("w") && backtracks {
        source = format!(r"(?<!\w)(?:{source})(?!\w)");
    } else if call.has("w") {
        source = format!(
            "{}(?:{source}){}",
            boundary(r"\b{start-half}", charset),
            boundary(r"\b{end-half}", charset)
        );
    }
    if call.last_of(&["i", "no-ignore-case"]) == Some("i") {
        source.insert_str(0, "(?i)");
    }
    if call.has("z") && syntax != Syntax::Perl {
        source.insert_str(0, "(?s)");
    }
    Pattern::new(&source, backtracks).map(Some)
}

fn files_to_search(call: &mut Call<'_>, operands: Vec<String>, is_recursive: bool) -> Result<Vec<String>> {
    let folders = call
        .values(&["exclude-dir"])
        .into_iter()
        .map(|(_, glob)| glob.trim_end_matches('/').to_owned());
    let excluded_folders = Globs::new(folders)?;
    let mut filters = Vec::new();
    for (key, glob) in call.values(&["include", "exclude"]) {
        filters.push((key == "include", Globs::new([glob])?));
    }
    let implicit_root = call.operands.is_empty().then_some(".");
    let named: HashSet<_> = operands.iter().collect();
    let is_wanted = |entry: &Entry| {
        let is_operand = named.contains(&entry.path);
        let matches = |globs: &Globs| {
            if is_operand {
                globs.matches_suffix(&entry.path)
            } else {
                globs.matches(base_name(&entry.path))
            }
        };
        if entry.node.is_folder() {
            return implicit_root == Some(&entry.path) || !matches(&excluded_folders);
        }
        // The last filter that matches decides. If none does, the file is searched unless the first is `--include`.
        let decisive = filters.iter().rev().find(|(_, globs)| matches(globs));
        decisive.map_or(
            filters.first().is_none_or(|(includes, _)| !includes),
            |(includes, _)| *includes,
        )
    };
    let mut files = Vec::new();
    for name in &operands {
        match call.entry(name, LastLink::Follow) {
            Ok(entry) if entry.node.is_folder() && is_recursive => {
                let links = if call.has("R") {
                    LastLink::Follow
                } else {
                    LastLink::Keep
                };
                let entries = call.walk(entry, links, is_wanted)?.into_iter();
                files.extend(
                    entries
                        .filter(|entry| matches!(entry.node.content, Content::File(_)))
                        .map(|entry| entry.path),
                );
            }
            Ok(entry) if entry.node.is_folder() && call.value("d").is_some_and(|action| action == "skip") => {}
            Ok(entry) if !is_wanted(&entry) => {}
            _ => files.push(name.clone()),
        }
    }
    Ok(files)
}

impl Search {
    /// Searches one input, and returns whether any line was selected.
    async fn file(&mut self, call: &mut Call<'_>, mut input: Input, label: &str) -> Result<bool> {
        let end = call.line_end();
        let is_inverted = call.has("v");
        let skips_binary = call.has("I");
        let detects_binary = !call.has("a") && end != 0;
        let stops_at_first = call.has("q") || call.has("l") || call.has("L");
        let prints_lines = !stops_at_first && !call.has("c");
        let mut earlier = VecDeque::new();
        let mut last_printed = None;
        let mut lines_after = 0;
        let mut count = 0;
        let mut hides_binary_match = false;
        let mut offset = 0;
        for number in 1.. {
            if count >= self.max_count && lines_after == 0 {
                break;
            }
            let Some(mut data) = call.read_line(&mut input, end).await? else {
                break;
            };
            let length = data.len();
            data.pop_if(|last| *last == end);
            let line = Line { number, offset, data };
            offset += length;
            let is_binary = detects_binary && input.has_nul;
            if is_binary && skips_binary {
                break;
            }
            let text = call.charset.decode(&line.data);
            let matches = self
                .pattern
                .as_ref()
                .map_or(Ok(false), |pattern| pattern.is_match(&text))?;
            if matches != is_inverted && count < self.max_count {
                count += 1;
                hides_binary_match |= prints_lines && is_binary;
                if stops_at_first || (prints_lines && is_binary) {
                    break;
                }
                if prints_lines
                    && detects_binary
                    && call.charset == Charset::Utf8
                    && str::from_utf8(&line.data).is_err()
                {
                    hides_binary_match = !skips_binary;
                } else if prints_lines {
                    let first = number - earlier.len() as u64;
                    if let Some(separator) = &self.separator
                        && self.has_printed
                        && last_printed != Some(first - 1)
                    {
                        call.print(self.paint(SEPARATOR_COLOR, separator) + "\n")?;
                    }
                    for line in earlier.drain(..) {
                        self.print(call, label, &line, '-')?;
                    }
                    self.print(call, label, &line, ':')?;
                    self.has_printed = true;
                    last_printed = Some(number);
                    lines_after = self.after;
                }
            } else if lines_after > 0 {
                self.print(call, label, &line, '-')?;
                last_printed = Some(number);
                lines_after -= 1;
            } else if self.before > 0 {
                call.require_room(earlier.front().map_or(0, |first: &Line| offset - first.offset))?;
                if earlier.len() == self.before {
                    earlier.pop_front();
                }
                earlier.push_back(line);
            }
        }
        if hides_binary_match {
            call.warn(format!("{label}: binary file matches"))?;
        }
        self.summarize(call, label, count)?;
        Ok(count > 0)
    }

    /// Prints what `-l`, `-L` and `-c` say of a file.
    fn summarize(&self, call: &mut Call<'_>, label: &str, count: u64) -> Result {
        match call.last_of(&["l", "L"]) {
            _ if call.has("q") => Ok(()),
            Some(key) if (key == "l") == (count > 0) => {
                call.print(self.paint(NAME_COLOR, label) + if call.has("Z") { "\0" } else { "\n" })
            }
            None if call.has("c") && self.shows_names => {
                call.print(format!("{}{count}\n", self.name_prefix(call, label, ':')))
            }
            None if call.has("c") => call.print(format!("{count}\n")),
            _ => Ok(()),
        }
    }

    /// Prints a line, or its matches. `mark` is `:` for a selected line and `-` for context.
    fn print(&self, call: &mut Call<'_>, label: &str, line: &Line, mark: char) -> Result {
        let text = call.charset.decode(&line.data);
        let parts = if call.has("o") {
            self.matches(&text)?
        } else {
            Vec::from_iter(Some(0..text.len()))
        };
        // Counting from the last match keeps the cost linear in the length of the line.
        let mut counted = 0;
        let mut offset = line.offset;
        for part in parts {
            let mut prefix = String::new();
            if self.shows_names {
                prefix += &self.name_prefix(call, label, mark);
            }
            if call.has("n") {
                prefix += &(self.paint(NUMBER_COLOR, line.number) + &self.paint(SEPARATOR_COLOR, mark));
            }
            if call.has("b") {
                offset += encode(&text.as_bytes()[counted..part.start]).len();
                counted = part.start;
                prefix += &(self.paint(NUMBER_COLOR, offset) + &self.paint(SEPARATOR_COLOR, mark));
            }
            call.print(prefix)?;
            let colored = if call.has("o") {
                vec![part.clone()]
            } else if self.has_color && (mark == ':') != call.has("v") {
                self.matches(&text)?
            } else {
                Vec::new()
            };
            let mut printed = part.start;
            for found in colored {
                call.print(&text[printed..found.start])?;
                printed = found.end;
                call.print(self.paint(MATCH_COLOR, &text[found]))?;
            }
            call.print(format!("{}{}", &text[printed..part.end], char::from(call.line_end())))?;
        }
        Ok(())
    }

    fn name_prefix(&self, call: &Call<'_>, label: &str, mark: char) -> String {
        let after = if call.has("Z") {
            "\0".into()
        } else {
            self.paint(SEPARATOR_COLOR, mark)
        };
        self.paint(NAME_COLOR, label) + &after
    }

    fn paint(&self, color: &str, text: impl Display) -> String {
        if self.has_color {
            format!("\x1b[{color}m\x1b[K{text}\x1b[m\x1b[K")
        } else {
            text.to_string()
        }
    }

    fn matches(&self, text: &str) -> Result<Vec<Range<usize>>> {
        let mut matches = Vec::new();
        let mut start = 0;
        while let Some(pattern) = self.pattern.as_ref().filter(|_| start < text.len())
            && let Some((found, _)) = pattern.find(text, start)?
        {
            start = found.end;
            if found.is_empty() {
                start += text[start..].chars().next().map_or(1, char::len_utf8);
            } else {
                matches.push(found);
            }
        }
        Ok(matches)
    }
}
