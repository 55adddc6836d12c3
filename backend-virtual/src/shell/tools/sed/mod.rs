//! `sed`.

mod script;
mod substitute;

use std::collections::{HashMap, HashSet, VecDeque};

use self::script::{Action, Address, Command, Parser};
use super::call::{Call, Context, Result, error};
use super::files::{Input, base_name, folder_name, join};
use super::pattern::{Pattern, Syntax};
use crate::shell::charset::encode;
use crate::tree::{Content, LastLink, Node};

pub(super) async fn sed(call: &mut Call<'_>) -> Result {
    let mut parts = Vec::new();
    for (key, value) in call.values(&["e", "f"]) {
        let text = if key == "e" {
            encode(value.as_bytes()).into_owned()
        } else {
            call.read(&value).await?.to_vec()
        };
        parts.push(call.charset.decode(&text).into_owned());
    }
    if parts.is_empty() {
        call.required_operands()?;
        parts.push(call.charset.decode_argument(&call.options.operands.remove(0)));
    }
    let text = parts.join("\n");
    let syntax = if call.has("E") { Syntax::Extended } else { Syntax::Basic };
    let commands = Parser {
        rest: &text,
        syntax,
        charset: call.charset,
    }
    .commands()?;
    let mut editor = Editor::new(call, &commands).await?;
    editor.is_quiet = call.has("n") || text.starts_with("#n\n");
    call.error_code = 2;
    if call.has("i") && call.operands.is_empty() {
        return error("no input files");
    }
    let files = call.operands_or("-");
    let is_separate = call.has("i") || call.has("s");
    for files in files.chunks(if is_separate { 1 } else { files.len() }) {
        editor.files = files.iter().cloned().collect();
        editor.line_number = 0;
        editor.begun.clear();
        editor.ranges = commands
            .iter()
            .map(|command| matches!(command.from, Some(Address::Line(0))).then_some(0))
            .collect();
        let quits = if call.has("i") {
            edit_in_place(call, &mut editor, &files[0]).await?
        } else {
            editor.run(call).await?
        };
        if quits {
            break;
        }
    }
    Ok(())
}

async fn edit_in_place(call: &mut Call<'_>, editor: &mut Editor<'_>, name: &str) -> Result<bool> {
    let entry = call.entry(name, LastLink::Follow).about(format!("can't read {name}"));
    let Some(entry) = call.recover(entry)? else {
        return Ok(false);
    };
    if !matches!(entry.node.content, Content::File(_)) {
        call.exit_code = 4;
        return call
            .warn(format!("couldn't edit {name}: not a regular file"))
            .map(|()| false);
    }
    editor.edited = Some(Vec::new());
    editor.owes_line_end = false;
    let quits = editor.run(call).await?;
    let name = if call.has("follow-symlinks") {
        &super::paths::real_path(call, name)?
    } else {
        name
    };
    if let Some(suffix) = call.value("i") {
        let backup = if suffix.contains('*') {
            join(folder_name(name), &suffix.replace('*', base_name(name)))
        } else {
            format!("{name}{suffix}")
        };
        call.at(name, |tree, path| tree.rename(path, &call.path(&backup)))
            .about(format!("cannot rename {name}"))?;
    }
    let edited = Node::file(editor.edited.take().unwrap_or_default(), entry.node.mode);
    call.at(name, |tree, path| tree.replace(path, edited)).about(name)?;
    Ok(quits)
}

/// How a cycle of the script ends.
#[derive(PartialEq, Eq)]
enum Ending {
    Next,
    /// The script starts again, without a new line.
    Restart,
    Quit,
}

#[derive(Default)]
struct Editor<'a> {
    commands: &'a [Command],
    labels: HashMap<&'a str, usize>,
    is_quiet: bool,
    end: char,
    files: VecDeque<String>,
    input: Option<(String, Input)>,
    /// The next line and its file, if `$` has had to look ahead.
    next_line: Option<(String, Vec<u8>)>,
    file_name: String,
    line_number: u64,
    has_line_end: bool,
    space: String,
    hold: String,
    /// For each command whose range is open, the line on which the range began.
    ranges: Vec<Option<u64>>,
    /// The commands whose range has begun at least once.
    begun: HashSet<usize>,
    last_pattern: Option<&'a Pattern>,
    has_substituted: bool,
    appended: Vec<u8>,
    /// The files of `R` commands.
    line_sources: HashMap<&'a str, Input>,
    /// The new content of the file, for `-i`.
    edited: Option<Vec<u8>>,
    /// Whether the last output was a line that had no end. More output must start with one.
    owes_line_end: bool,
}

impl<'a> Editor<'a> {
    async fn new(call: &mut Call<'_>, commands: &'a [Command]) -> Result<Self> {
        let mut editor = Self {
            commands,
            end: call.line_end().into(),
            ..Self::default()
        };
        for (index, command) in commands.iter().enumerate() {
            match &command.action {
                Action::Simple(':', label) => drop(editor.labels.insert(label, index)),
                Action::Simple('R', file) => editor
                    .line_sources
                    .extend(call.open(file).await.map(|input| (file.as_str(), input))),
                Action::Simple('w' | 'W', file) | Action::Substitute(script::Substitution { file: Some(file), .. }) => {
                    call.create(file).await?;
                }
                _ => {}
            }
        }
        editor.labels.insert("", commands.len());
        for command in commands {
            if let Action::Simple('b' | 't' | 'T', label) = &command.action
                && !editor.labels.contains_key(label.as_str())
            {
                return error(format!("can't find label for jump to `{label}'"));
            }
        }
        Ok(editor)
    }

    /// Runs the script on every line of `files`, and returns whether the script quit.
    async fn run(&mut self, call: &mut Call<'_>) -> Result<bool> {
        let mut ending = Ending::Next;
        while ending != Ending::Quit {
            if ending == Ending::Next {
                let Some(line) = self.read(call).await? else {
                    return Ok(false);
                };
                self.space = line;
                self.has_substituted = false;
            }
            ending = self.cycle(call).await?;
            self.write_appended(call)?;
        }
        Ok(true)
    }

    async fn is_at_last_line(&mut self, call: &mut Call<'_>) -> Result<bool> {
        while self.next_line.is_none() {
            if let Some((name, input)) = &mut self.input
                && let Some(line) = call.read_line(input, call.line_end()).await?
            {
                self.next_line = Some((name.clone(), line));
            } else if let Some(name) = self.files.pop_front() {
                self.input = call.try_open(&name).await?.map(|input| (name, input));
            } else {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn read(&mut self, call: &mut Call<'_>) -> Result<Option<String>> {
        self.is_at_last_line(call).await?;
        let Some((name, mut line)) = self.next_line.take() else {
            return Ok(None);
        };
        self.file_name = name;
        self.line_number += 1;
        self.has_line_end = line.pop_if(|last| *last == call.line_end()).is_some();
        Ok(Some(call.charset.decode(&line).into_owned()))
    }

    fn write(&mut self, call: &mut Call<'_>, data: &[u8]) -> Result {
        let owed = if std::mem::take(&mut self.owes_line_end) {
            &[call.line_end()][..]
        } else {
            &[]
        };
        let data = [owed, data].concat();
        let Some(edited) = &mut self.edited else {
            return call.write(&data);
        };
        edited.extend(data);
        call.require_room(edited.len())
    }

    fn print(&mut self, call: &mut Call<'_>, text: &str) -> Result {
        self.write(call, &encode(text.as_bytes()))
    }

    fn print_space(&mut self, call: &mut Call<'_>) -> Result {
        let mut line = self.space.clone();
        line.extend(self.has_line_end.then_some(self.end));
        self.print(call, &line)?;
        self.owes_line_end = !self.has_line_end;
        Ok(())
    }

    fn print_unless_quiet(&mut self, call: &mut Call<'_>) -> Result {
        if self.is_quiet { Ok(()) } else { self.print_space(call) }
    }

    fn write_appended(&mut self, call: &mut Call<'_>) -> Result {
        let appended = std::mem::take(&mut self.appended);
        if appended.is_empty() {
            Ok(())
        } else {
            self.write(call, &appended)
        }
    }

    fn pattern(&mut self, pattern: Option<&'a Pattern>) -> Result<&'a Pattern> {
        self.last_pattern = pattern.or(self.last_pattern);
        self.last_pattern
            .map_or_else(|| error("no previous regular expression"), Ok)
    }

    async fn matches(&mut self, call: &mut Call<'_>, address: &'a Address) -> Result<bool> {
        match address {
            Address::Line(line) => Ok(self.line_number == *line),
            Address::Last => self.is_at_last_line(call).await,
            Address::Step(first, step) => Ok(self
                .line_number
                .checked_sub(*first)
                .is_some_and(|past| past % step == 0)),
            Address::Match(pattern) => self.pattern(pattern.as_ref())?.is_match(&self.space),
            Address::Following(_) => error("invalid usage of +N as first address"),
        }
    }

    /// Whether the addresses of the command at `index` select the current line.
    async fn selects(&mut self, call: &mut Call<'_>, index: usize) -> Result<bool> {
        let command = &self.commands[index];
        let Some(from) = &command.from else { return Ok(true) };
        let Some(to) = &command.to else {
            return self.matches(call, from).await;
        };
        let last_line = |start: u64| match to {
            Address::Line(line) => Some(*line),
            Address::Following(count) => Some(start.saturating_add(*count)),
            _ => None,
        };
        // `n` and `N` can step over the line that ends a range.
        let start = self.ranges[index].filter(|start| last_line(*start).is_none_or(|last| self.line_number <= last));
        // A range also begins if an earlier command ended the cycle on its first line.
        let is_overdue = matches!(from, Address::Line(line @ 1..) if self.line_number > *line)
            && !self.begun.contains(&index)
            && !matches!(to, Address::Line(last) if self.line_number > *last);
        if start.is_none() && !is_overdue && !self.matches(call, from).await? {
            self.ranges[index] = None;
            return Ok(false);
        }
        self.begun.insert(index);
        let first_line = start.unwrap_or(self.line_number);
        let ends = match last_line(first_line) {
            Some(last) => self.line_number >= last,
            None if start.is_none() && matches!(to, Address::Match(_)) => false,
            None => self.matches(call, to).await?,
        };
        self.ranges[index] = (!ends).then_some(first_line);
        Ok(true)
    }

    async fn cycle(&mut self, call: &mut Call<'_>) -> Result<Ending> {
        let mut next = 0;
        while let Some(command) = self.commands.get(next) {
            call.require_room(self.space.len() + self.hold.len() + self.appended.len())?;
            let index = next;
            next += 1;
            let is_selected = self.selects(call, index).await? != command.is_negated;
            match &command.action {
                Action::Block(after) if !is_selected => next = *after,
                _ if !is_selected => {}
                Action::Block(_) => {}
                Action::Transliterate(map) => {
                    self.space = self.space.chars().map(|c| *map.get(&c).unwrap_or(&c)).collect()
                }
                Action::Substitute(substitution) => {
                    let pattern = self.pattern(substitution.pattern.as_ref())?;
                    let Some(replaced) = substitute::apply(call, substitution, pattern, &self.space)? else {
                        continue;
                    };
                    self.space = replaced;
                    self.has_substituted = true;
                    if substitution.prints {
                        self.print_space(call)?;
                    }
                    if let Some(file) = &substitution.file {
                        call.append(file, &encode(format!("{}{}", self.space, self.end).as_bytes()))
                            .await?;
                    }
                }
                Action::Simple(letter @ ('b' | 't' | 'T'), label) => {
                    if *letter == 'b' || std::mem::take(&mut self.has_substituted) == (*letter == 't') {
                        next = self.labels[label.as_str()];
                    }
                }
                Action::Simple('c', text) => {
                    if self.ranges[index].is_none() || command.is_negated {
                        self.print(call, text)?;
                    }
                    return Ok(Ending::Next);
                }
                Action::Simple(letter, argument) => {
                    if let Some(ending) = self.execute(call, *letter, argument).await? {
                        return Ok(ending);
                    }
                }
            }
        }
        self.print_unless_quiet(call).map(|()| Ending::Next)
    }

    /// Executes a command that does not jump. Returns how the cycle ends, if the command ends it.
    async fn execute(&mut self, call: &mut Call<'_>, letter: char, argument: &str) -> Result<Option<Ending>> {
        let end = self.end;
        let first_line = |space: &str| format!("{}{end}", space.split(end).next().unwrap_or_default());
        match letter {
            // `$a\` only adds a missing line break.
            'a' if argument.is_empty() => self.has_line_end = true,
            'a' => self.appended.extend_from_slice(&encode(argument.as_bytes())),
            'i' => self.print(call, argument)?,
            'd' => return Ok(Some(Ending::Next)),
            'D' => {
                let Some((_, rest)) = self.space.split_once(end) else {
                    return Ok(Some(Ending::Next));
                };
                self.space = rest.into();
                return Ok(Some(Ending::Restart));
            }
            'g' => self.space.clone_from(&self.hold),
            'G' => self.space.extend([end].into_iter().chain(self.hold.chars())),
            'h' => self.hold.clone_from(&self.space),
            'H' => self.hold.extend([end].into_iter().chain(self.space.chars())),
            'x' => std::mem::swap(&mut self.space, &mut self.hold),
            'z' => self.space.clear(),
            'n' | 'N' if self.is_at_last_line(call).await? => {
                return self.print_unless_quiet(call).map(|()| Some(Ending::Next));
            }
            'n' | 'N' => {
                if letter == 'n' {
                    self.print_unless_quiet(call)?;
                    self.space.clear();
                } else {
                    self.space.push(end);
                }
                self.write_appended(call)?;
                let line = self.read(call).await?;
                self.space.extend(line);
            }
            'p' => self.print_space(call)?,
            'P' => self.print(call, &first_line(&self.space))?,
            '=' => self.print(call, &format!("{}\n", self.line_number))?,
            'F' => self.print(call, &format!("{}\n", self.file_name))?,
            'l' => self.print(call, &unambiguous(&self.space, argument.parse().unwrap_or(70)))?,
            'q' | 'Q' => {
                call.exit_code = argument.parse().unwrap_or(call.exit_code);
                if letter == 'q' {
                    self.print_unless_quiet(call)?;
                }
                return Ok(Some(Ending::Quit));
            }
            // A file that cannot be read counts as empty.
            'r' => self
                .appended
                .extend_from_slice(&call.read(argument).await.unwrap_or_default()),
            'R' => {
                if let Some(input) = self.line_sources.get_mut(argument) {
                    self.appended
                        .extend(call.read_line(input, call.line_end()).await?.unwrap_or_default());
                }
            }
            'w' => {
                call.append(argument, &encode(format!("{}{end}", self.space).as_bytes()))
                    .await?
            }
            'W' => {
                call.append(argument, &encode(first_line(&self.space).as_bytes()))
                    .await?
            }
            _ => {}
        }
        Ok(None)
    }
}

/// The output of the command `l`, in lines of at most `width` characters.
fn unambiguous(space: &str, width: usize) -> String {
    let mut text = String::new();
    let mut column = 0;
    for byte in encode(space.as_bytes()).iter() {
        let shown = match b"\\\x07\x08\x0c\n\r\t\x0b".iter().position(|special| special == byte) {
            Some(index) => format!("\\{}", &r"\abfnrtv"[index..=index]),
            None if (b' '..=b'~').contains(byte) => char::from(*byte).into(),
            None => format!("\\{byte:03o}"),
        };
        if width > 1 && column + shown.len() >= width {
            text += "\\\n";
            column = 0;
        }
        column += shown.len();
        text += &shown;
    }
    text + "$\n"
}
