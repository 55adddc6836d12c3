//! Parses one statement into an instruction.

use std::collections::BTreeSet;
use std::time::Duration;

use sandkit_core::{Error, ErrorKind, HealthCheck, HealthTest, Result};

use super::lines::{Heredoc, Reader};
use super::{excerpt, invalid, unsupported, words};

const URL_PREFIXES: [&str; 5] = ["http://", "https://", "git@", "git://", "ssh://"];

pub(crate) enum Instruction {
    From(FromInstruction),
    Arg(Vec<Argument>),
    Env(Vec<(String, String)>),
    Label(Vec<(String, String)>),
    Workdir(String),
    User(String),
    StopSignal(String),
    Expose(Vec<String>),
    Volume(Vec<String>),
    Shell(Vec<String>),
    Cmd(CommandForm),
    Entrypoint(CommandForm),
    HealthCheck(HealthCheck),
    Run {
        command: CommandForm,
        heredocs: Vec<Heredoc>,
        mounts: Vec<MountFlag>,
    },
    Copy(CopyInstruction),
    /// Docker takes this, and sandkit does not. It is refused only if its stage is needed.
    Unsupported {
        message: String,
        fix: String,
    },
}

pub(crate) struct FromInstruction {
    pub(crate) image: String,
    pub(crate) platform: Option<String>,
    /// The name after `AS`, in lower case.
    pub(crate) name: Option<String>,
}

pub(crate) struct Argument {
    pub(crate) name: String,
    pub(crate) default: Option<String>,
}

pub(crate) enum CommandForm {
    /// A JSON array.
    Program(Vec<String>),
    ShellLine(String),
}

/// A `--mount` of a supported type.
pub(crate) struct MountFlag {
    pub(crate) is_secret: bool,
    /// Each key under its main name. A key without a value has `true`.
    pub(crate) options: Vec<(&'static str, String)>,
}

/// A `COPY` or an `ADD`.
#[derive(Default)]
pub(crate) struct CopyInstruction {
    pub(crate) unpacks_archives: bool,
    pub(crate) from: Option<String>,
    pub(crate) chown: Option<String>,
    pub(crate) chmod: Option<String>,
    pub(crate) sources: Vec<String>,
    pub(crate) heredocs: Vec<Heredoc>,
    pub(crate) destination: String,
}

impl CopyInstruction {
    pub(crate) fn refuse_url(source: &str) -> Result<()> {
        if URL_PREFIXES.iter().any(|prefix| source.starts_with(prefix)) {
            return Err(unsupported(
                "a URL as a source",
                "download it in a RUN, or into the context",
            ));
        }
        Ok(())
    }
}

/// A statement, split into its keyword, its flags and the rest.
struct Statement<'a> {
    keyword: String,
    flags: Vec<(&'a str, &'a str)>,
    arguments: &'a str,
    escape: char,
}

/// Parses `text`, and takes the lines of its heredocs from `reader`.
pub(super) fn parse(text: &str, escape: char, reader: &mut Reader) -> Result<Instruction> {
    let (keyword, mut arguments) = words::split_first(text, escape);
    let mut flags = Vec::new();
    while arguments.starts_with("--") {
        let (flag, rest) = words::split_first(arguments, escape);
        arguments = rest;
        if flag == "--" {
            break;
        }
        flags.push(flag.split_once('=').unwrap_or((flag, "")));
    }
    let keyword = keyword.to_uppercase();
    let takes_heredocs = matches!(keyword.as_str(), "RUN" | "COPY" | "ADD" | "ONBUILD");
    let heredocs = if takes_heredocs && words::json_array(arguments)?.is_none() {
        reader.read_heredocs(arguments)?
    } else {
        Vec::new()
    };
    let statement = Statement {
        keyword,
        flags,
        arguments,
        escape,
    };
    match statement.into_instruction(heredocs) {
        Err(error) if error.kind() == ErrorKind::Unsupported && !text.to_uppercase().starts_with("FROM") => {
            Ok(Instruction::Unsupported {
                message: error.message().to_owned(),
                fix: error.fix().unwrap_or_default().to_owned(),
            })
        }
        parsed => parsed,
    }
}

impl Statement<'_> {
    fn into_instruction(mut self, heredocs: Vec<Heredoc>) -> Result<Instruction> {
        let instruction = match self.keyword.as_str() {
            "FROM" => Instruction::From(self.parse_from()?),
            "ARG" => Instruction::Arg(self.parse_arguments()?),
            "ENV" => Instruction::Env(self.parse_pairs()?),
            "LABEL" => Instruction::Label(self.parse_pairs()?),
            "WORKDIR" => Instruction::Workdir(self.arguments.to_owned()),
            "USER" => Instruction::User(self.arguments.to_owned()),
            "STOPSIGNAL" => Instruction::StopSignal(self.arguments.to_owned()),
            "EXPOSE" => Instruction::Expose(self.parse_list()?),
            "VOLUME" => Instruction::Volume(self.parse_list()?),
            "SHELL" => match words::json_array(self.arguments)? {
                Some(argv) if !argv.is_empty() => Instruction::Shell(argv),
                _ => return Err(invalid(r#"SHELL needs a JSON array, such as ["/bin/bash", "-c"]"#)),
            },
            "CMD" => Instruction::Cmd(command_form(self.arguments)?),
            "ENTRYPOINT" => Instruction::Entrypoint(command_form(self.arguments)?),
            "HEALTHCHECK" => Instruction::HealthCheck(self.parse_health_check()?),
            "RUN" => Instruction::Run {
                command: command_form(self.arguments)?,
                mounts: self
                    .flags
                    .extract_if(.., |(name, _)| *name == "--mount")
                    .map(|(_, value)| parse_mount(value))
                    .collect::<Result<_>>()?,
                heredocs,
            },
            "COPY" | "ADD" => Instruction::Copy(self.parse_copy(heredocs)?),
            "ONBUILD" => {
                return Err(unsupported(
                    "ONBUILD",
                    "put the instruction in each Dockerfile that needs it",
                ));
            }
            "MAINTAINER" => return Err(unsupported("MAINTAINER", "use LABEL org.opencontainers.image.authors")),
            other => return Err(invalid(format!("`{}` is no instruction", excerpt(other)))),
        };
        if let Some((name, _)) = self.flags.first() {
            return Err(unsupported(
                &format!("`{} {}`", self.keyword, excerpt(name)),
                "leave the flag out",
            ));
        }
        if self.arguments.is_empty() {
            return Err(invalid(format!("{} needs an argument", self.keyword)));
        }
        Ok(instruction)
    }

    /// Removes the flag `name`, and returns its value.
    fn take_flag(&mut self, name: &str) -> Result<Option<String>> {
        let values: Vec<_> = self.flags.extract_if(.., |(given, _)| *given == name).collect();
        match values[..] {
            [] => Ok(None),
            [(_, value)] if !value.is_empty() => Ok(Some(value.to_owned())),
            _ => Err(invalid(format!("`{name}` takes one value, as in {name}=VALUE"))),
        }
    }

    fn parse_from(&mut self) -> Result<FromInstruction> {
        let (image, name) = match words::split(self.arguments, self.escape)[..] {
            [image] => (image, None),
            [image, keyword, name] if keyword.eq_ignore_ascii_case("as") => (image, Some(name.to_lowercase())),
            _ => return Err(invalid("FROM takes an image, which `AS NAME` may follow")),
        };
        Ok(FromInstruction {
            image: image.to_owned(),
            platform: self.take_flag("--platform")?,
            name,
        })
    }

    fn parse_arguments(&self) -> Result<Vec<Argument>> {
        let parse_one = |word: &str| match word.split_once('=') {
            Some(("", _)) => Err(invalid("an ARG has no name")),
            pair => Ok(Argument {
                name: pair.map_or(word, |(name, _)| name).to_owned(),
                default: pair.map(|(_, default)| default.to_owned()),
            }),
        };
        words::split(self.arguments, self.escape)
            .into_iter()
            .map(parse_one)
            .collect()
    }

    /// `NAME=VALUE…`, or the older `NAME VALUE`.
    fn parse_pairs(&self) -> Result<Vec<(String, String)>> {
        let malformed = |word| {
            invalid(format!(
                "{} takes NAME=VALUE, and not `{}`",
                self.keyword,
                excerpt(word)
            ))
        };
        let (first, rest) = words::split_first(self.arguments, self.escape);
        if !first.contains('=') {
            return if rest.is_empty() {
                Err(malformed(first))
            } else {
                Ok(vec![(first.into(), rest.into())])
            };
        }
        let parse_one = |word| match str::split_once(word, '=') {
            Some((name, value)) if !name.is_empty() => Ok((name.to_owned(), value.to_owned())),
            _ => Err(malformed(word)),
        };
        words::split(self.arguments, self.escape)
            .into_iter()
            .map(parse_one)
            .collect()
    }

    fn parse_list(&self) -> Result<Vec<String>> {
        let as_words = || {
            words::split(self.arguments, self.escape)
                .into_iter()
                .map(String::from)
                .collect()
        };
        Ok(words::json_array(self.arguments)?.unwrap_or_else(as_words))
    }

    fn parse_copy(&mut self, heredocs: Vec<Heredoc>) -> Result<CopyInstruction> {
        let mut sources = self.parse_list()?;
        let destination = sources.pop().filter(|_| !sources.is_empty());
        let destination =
            destination.ok_or_else(|| invalid(format!("{} needs a source and a destination", self.keyword)))?;
        let openers = BTreeSet::from_iter(heredocs.iter().flat_map(|heredoc| heredoc.opener.split(' ')));
        sources.retain(|source| !openers.contains(source.as_str()));
        sources
            .iter()
            .try_for_each(|source| CopyInstruction::refuse_url(source))?;
        let unpacks_archives = self.keyword == "ADD";
        Ok(CopyInstruction {
            unpacks_archives,
            from: if unpacks_archives {
                None
            } else {
                self.take_flag("--from")?
            },
            chown: self.take_flag("--chown")?,
            chmod: self.take_flag("--chmod")?,
            sources,
            heredocs,
            destination,
        })
    }

    fn parse_health_check(&mut self) -> Result<HealthCheck> {
        let mut check = HealthCheck::default();
        let (kind, command) = words::split_first(self.arguments, self.escape);
        check.test = match (kind.to_uppercase().as_str(), command_form(command)?) {
            ("NONE", _) if command.is_empty() => HealthTest::Disabled,
            ("CMD", CommandForm::Program(argv)) if !argv.is_empty() => HealthTest::Program(argv),
            ("CMD", CommandForm::ShellLine(line)) if !line.is_empty() => HealthTest::ShellLine(line),
            _ => return Err(invalid("HEALTHCHECK takes NONE, or CMD and a command")),
        };
        check.interval = self.take_duration("--interval")?;
        check.timeout = self.take_duration("--timeout")?;
        check.start_period = self.take_duration("--start-period")?;
        check.start_interval = self.take_duration("--start-interval")?;
        let retries = self.take_flag("--retries")?.map(|text| text.parse()).transpose();
        check.retries = retries
            .map_err(|_| invalid("`--retries` takes a number"))?
            .filter(|count| *count > 0);
        Ok(check)
    }

    /// To Docker, zero means the default.
    fn take_duration(&mut self, name: &str) -> Result<Option<Duration>> {
        let duration = self
            .take_flag(name)?
            .map(|text| humantime::parse_duration(&text))
            .transpose();
        let duration = duration.map_err(|_| invalid(format!("`{name}` takes a duration, such as 30s")))?;
        Ok(duration.filter(|duration| !duration.is_zero()))
    }
}

fn command_form(text: &str) -> Result<CommandForm> {
    Ok(words::json_array(text)?.map_or_else(|| CommandForm::ShellLine(text.to_owned()), CommandForm::Program))
}

fn parse_mount(text: &str) -> Result<MountFlag> {
    let text = text
        .strip_prefix('"')
        .and_then(|inner| inner.strip_suffix('"'))
        .unwrap_or(text);
    let fields = text
        .split(',')
        .map(|field| field.split_once('=').unwrap_or((field, "true")));
    let (types, fields): (Vec<_>, Vec<_>) = fields.partition(|(key, _)| key.eq_ignore_ascii_case("type"));
    let kind = types.last().map_or("bind".into(), |(_, kind)| kind.to_lowercase());
    let is_secret = match kind.as_str() {
        "secret" => true,
        "cache" => false,
        _ => {
            let what = format!("`RUN --mount=type={}`", excerpt(&kind));
            return Err(unsupported(&what, "use the type cache or secret, or COPY the files"));
        }
    };
    let parse_field = |(key, value): (&str, &str)| {
        let main_name = match (key.to_lowercase().as_str(), is_secret) {
            ("id", _) | ("source" | "src", true) => "id",
            ("target" | "dst" | "destination", _) => "target",
            ("uid", _) => "uid",
            ("gid", _) => "gid",
            ("mode", _) => "mode",
            ("required", true) => "required",
            ("env", true) => "env",
            ("sharing", false) => "sharing",
            ("readonly" | "ro", false) => "readonly",
            ("readwrite" | "rw", false) => "readwrite",
            _ => {
                return Err(unsupported(
                    &format!("`{}` in a {kind} mount", excerpt(key)),
                    "leave it out",
                ));
            }
        };
        Ok::<_, Error>((main_name, value.to_owned()))
    };
    let options = fields.into_iter().map(parse_field).collect::<Result<_>>()?;
    Ok(MountFlag { is_secret, options })
}
