//! Reads a Dockerfile's lines: its directives, its statements with their continuations, and their heredocs.

use sandkit_core::Result;

use super::{excerpt, invalid, unsupported, words};

/// The frontends whose language this parser reads, with or without a registry in front.
const STANDARD_FRONTENDS: [&str; 2] = ["docker/dockerfile", "docker/dockerfile-upstream"];

/// The lines between `<<NAME` and `NAME`.
#[derive(Debug, Clone)]
pub(crate) struct Heredoc {
    /// The word that opened it, such as `<<'EOF'`.
    pub(crate) opener: String,
    pub(crate) name: String,
    /// The lines as they were written.
    pub(crate) raw_content: String,
    /// Whether it was opened with `<<-`, which drops leading tabs.
    drops_tabs: bool,
    /// Whether variables are expanded, which they are unless the name was quoted.
    pub(crate) expands: bool,
}

impl Heredoc {
    pub(crate) fn content(&self) -> String {
        if !self.drops_tabs {
            return self.raw_content.clone();
        }
        let lines = self.raw_content.split_inclusive('\n');
        lines.map(|line| line.trim_start_matches('\t')).collect()
    }

    /// The heredoc that `word` opens, with no content yet.
    fn opened_by(word: &str) -> Option<Self> {
        let after_arrows = word
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .strip_prefix("<<")?;
        let quoted_name = after_arrows.strip_prefix('-').unwrap_or(after_arrows).trim_start();
        let name = quoted_name.replace(['"', '\'', '\\'], "");
        (!name.is_empty() && !name.contains('<')).then(|| Self {
            opener: word.to_owned(),
            raw_content: String::new(),
            drops_tabs: after_arrows.starts_with('-'),
            expands: name == quoted_name,
            name,
        })
    }

    fn is_ended_by(&self, line: &str) -> bool {
        self.name
            == if self.drops_tabs {
                line.trim_start_matches('\t')
            } else {
                line
            }
    }
}

pub(super) struct Reader<'a> {
    lines: std::iter::Peekable<std::str::Lines<'a>>,
    /// The number of the line that was read last.
    pub(super) line: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            lines: text.lines().peekable(),
            line: 0,
        }
    }

    fn next_line(&mut self) -> Option<&'a str> {
        self.line += 1;
        self.lines.next()
    }

    /// Reads the `# name=value` lines at the very top, and returns the escape character.
    pub(super) fn read_directives(&mut self) -> Result<char> {
        let mut escape = '\\';
        while let Some((name, value)) = self.lines.peek().and_then(|line| directive(line)) {
            self.next_line();
            match (name.as_str(), value) {
                ("escape", "\\") => escape = '\\',
                ("escape", "`") => escape = '`',
                ("escape", _) => return Err(invalid("the escape character must be \\ or `")),
                ("syntax", frontend) if !is_standard_frontend(frontend) => {
                    let what = format!("the syntax `{}`", excerpt(frontend));
                    return Err(unsupported(&what, "use docker/dockerfile:1"));
                }
                // `check` only sets up BuildKit's linter.
                _ => {}
            }
        }
        Ok(escape)
    }

    /// Returns the next statement with its continued lines joined, and the number of its first line.
    pub(super) fn next_statement(&mut self, escape: char) -> Option<(usize, String)> {
        let mut statement = String::new();
        let mut first_line = None;
        while let Some(line) = self.next_line() {
            if line.trim().is_empty() || line.trim_start().starts_with('#') {
                continue;
            }
            first_line.get_or_insert(self.line);
            let continued = line.trim_end_matches([' ', '\t']).strip_suffix(escape);
            match continued.filter(|start| !start.ends_with(escape)) {
                Some(start) => statement += start,
                None => {
                    statement += line;
                    break;
                }
            }
        }
        Some((first_line?, statement.trim().to_owned())).filter(|(_, statement)| !statement.is_empty())
    }

    /// Reads the content of each heredoc that `arguments` opens.
    pub(super) fn read_heredocs(&mut self, arguments: &str) -> Result<Vec<Heredoc>> {
        let mut heredocs = Vec::new();
        let mut words = words::split(arguments, '\\').into_iter();
        while let Some(word) = words.next() {
            if matches!(word, "<<" | "<<-") {
                // A shift, as in `$((1 << 4))`, opens no heredoc.
                let name = words
                    .next()
                    .filter(|name| !name.contains(')') && !name.starts_with(|c: char| c.is_ascii_digit() || c == '$'));
                let opened = name.and_then(|name| Heredoc::opened_by(&format!("{word} {name}")));
                heredocs.extend(opened.map(|heredoc| self.fill(heredoc)).transpose()?);
            } else if let Some(heredoc) = Heredoc::opened_by(word) {
                heredocs.push(self.fill(heredoc)?);
            }
        }
        Ok(heredocs)
    }

    fn fill(&mut self, mut heredoc: Heredoc) -> Result<Heredoc> {
        while let Some(line) = self.next_line() {
            if heredoc.is_ended_by(line) {
                return Ok(heredoc);
            }
            heredoc.raw_content.extend([line, "\n"]);
        }
        let error = invalid(format!("no line ends the heredoc `{}`", excerpt(&heredoc.name)));
        Err(error.with_fix("write the name on a line of its own, with no space before or after it"))
    }
}

fn directive(line: &str) -> Option<(String, &str)> {
    let (name, value) = line.trim_start().strip_prefix('#')?.split_once('=')?;
    let name = name.trim().to_lowercase();
    matches!(name.as_str(), "escape" | "syntax" | "check").then(|| (name, value.trim()))
}

fn is_standard_frontend(reference: &str) -> bool {
    let repository = reference.split([':', '@']).next().unwrap_or_default();
    STANDARD_FRONTENDS
        .iter()
        .any(|known| repository == *known || repository.ends_with(&format!("/{known}")))
}
