//! Parses a Dockerfile, as BuildKit does. Variables are left for the plan to expand.
//!
//! `lines` joins the text into statements, `instruction` parses each, and `words` splits its arguments.

pub(crate) mod expand;
mod instruction;
mod lines;
pub(crate) mod words;

use std::path::PathBuf;

use sandkit_core::internal::{escaped, read_lines};
use sandkit_core::{ByteSize, Error, ErrorKind, Result};

pub(crate) use self::instruction::{Argument, CommandForm, CopyInstruction, FromInstruction, Instruction, MountFlag};
pub(crate) use self::lines::Heredoc;

const MAX_FILE_SIZE: ByteSize = ByteSize::mib(1);
const MAX_INSTRUCTIONS: usize = 1000;
const MAX_QUOTED_CHARS: usize = 100;

pub(crate) struct Dockerfile {
    pub(crate) path: PathBuf,
    /// The character that continues a line and escapes another.
    pub(crate) escape: char,
    /// The `ARG` instructions before the first `FROM`.
    pub(crate) preamble: Vec<(Origin, Vec<Argument>)>,
    pub(crate) stages: Vec<Stage>,
}

pub(crate) struct Stage {
    pub(crate) origin: Origin,
    pub(crate) from: FromInstruction,
    pub(crate) instructions: Vec<(Origin, Instruction)>,
}

/// Where an instruction stands, and how it starts.
#[derive(Debug, Clone)]
pub(crate) struct Origin {
    /// `FILE:LINE`.
    place: String,
    pub(crate) line: usize,
    pub(crate) text: String,
}

impl Origin {
    /// Puts the file and the line in front of `error`.
    pub(crate) fn blame(&self, error: Error) -> Error {
        error.with_context(&self.place)
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

pub(crate) fn unsupported(what: &str, fix: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{} is not supported", escaped(what))).with_fix(fix)
}

/// The start of `text` on one line, safe to print.
pub(crate) fn excerpt(text: &str) -> String {
    let words = text
        .split_whitespace()
        .flat_map(|word| std::iter::once(' ').chain(word.chars()));
    let mut chars = words.skip(1);
    let start: String = chars.by_ref().take(MAX_QUOTED_CHARS).collect();
    format!("{}{}", escaped(&start), if chars.next().is_some() { "…" } else { "" })
}

impl Dockerfile {
    /// Blocks.
    pub(crate) fn read(path: PathBuf) -> Result<Self> {
        let text = read_lines(&path, MAX_FILE_SIZE)?;
        Self::parse(path, &text)
    }

    pub(crate) fn parse(path: PathBuf, text: &str) -> Result<Self> {
        let file_name = path.strip_prefix(".").unwrap_or(&path).display().to_string();
        let origin_at = |line, text: &str| Origin {
            place: format!("{file_name}:{line}"),
            line,
            text: excerpt(text),
        };
        let mut reader = lines::Reader::new(text);
        let escape = reader
            .read_directives()
            .map_err(|error| origin_at(reader.line, "").blame(error))?;
        let mut dockerfile = Self {
            path,
            escape,
            preamble: Vec::new(),
            stages: Vec::new(),
        };
        let mut count = 0;
        while let Some((line, text)) = reader.next_statement(escape) {
            let origin = origin_at(line, &text);
            count += 1;
            if count > MAX_INSTRUCTIONS {
                let message = format!("a Dockerfile can have at most {MAX_INSTRUCTIONS} instructions");
                return Err(origin.blame(Error::new(ErrorKind::LimitExceeded, message)));
            }
            instruction::parse(&text, escape, &mut reader)
                .and_then(|instruction| dockerfile.add(origin.clone(), instruction))
                .map_err(|error| origin.blame(error))?;
        }
        if dockerfile.stages.is_empty() {
            return Err(invalid(format!("{file_name} has no FROM")));
        }
        Ok(dockerfile)
    }

    fn add(&mut self, origin: Origin, instruction: Instruction) -> Result<()> {
        match (instruction, self.stages.last_mut()) {
            (Instruction::From(from), _) => self.stages.push(Stage {
                origin,
                from,
                instructions: Vec::new(),
            }),
            (instruction, Some(stage)) => stage.instructions.push((origin, instruction)),
            (Instruction::Arg(arguments), None) => self.preamble.push((origin, arguments)),
            (_, None) => return Err(invalid("only ARG can come before the first FROM")),
        }
        Ok(())
    }
}
