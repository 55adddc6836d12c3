//! A task, as its TOML file describes it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandkit_core::{Error, Result, parse_duration};
use serde::Deserialize;
use tempfile::TempDir;

use crate::invalid;
use crate::report::Phase;

const MAX_SIZE: sandkit_core::ByteSize = sandkit_core::ByteSize::mib(1);
const MAX_CLONES: usize = 1024;
const USUAL_TIMEOUT: Duration = Duration::from_secs(600);
/// Each action, with the other keys that it takes.
const ACTIONS: [(&str, &[&str]); 8] = [
    ("upload", &["to"]),
    ("write", &["text"]),
    ("run", &["cwd", "timeout", "expect", "contains"]),
    ("serve", &["cwd", "timeout", "port"]),
    ("get", &["contains"]),
    ("kill", &[]),
    ("download", &["contains"]),
    ("fork", &[]),
];

/// Work in a sandbox, and the results that it must give.
#[derive(Debug, Clone)]
pub struct Task {
    pub(super) name: String,
    /// What a warm sandbox has done already.
    pub(super) setup: Vec<Step>,
    pub(super) steps: Vec<Step>,
    /// The files of one that is built in.
    pub(super) scratch: Option<Arc<TempDir>>,
}

#[derive(Debug, Clone)]
pub(super) struct Step {
    /// Such as `step 2`.
    pub(super) place: String,
    line: usize,
    pub(super) action: Action,
    pub(super) phase: Phase,
    pub(super) cwd: Option<String>,
    pub(super) timeout: Duration,
    pub(super) contains: Vec<String>,
}

#[derive(Debug, Clone)]
pub(super) enum Action {
    Upload { from: PathBuf, is_folder: bool, to: String },
    Write { path: String, text: String },
    Run { line: String, expect: Expect },
    Serve { line: String, port: u16 },
    Get(String),
    Kill,
    Download(String),
    Fork(usize),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Expect {
    #[default]
    Success,
    Failure,
    Timeout,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    name: Option<String>,
    #[serde(default)]
    setup: Vec<toml::Spanned<toml::Table>>,
    #[serde(default)]
    step: Vec<toml::Spanned<toml::Table>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string or a list of strings")]
enum Texts {
    One(String),
    Many(Vec<String>),
}

impl Task {
    /// Reads a task's TOML file. Its uploads are relative to that file's folder.
    pub fn from_file(file: impl AsRef<Path>) -> Result<Self> {
        let file = file.as_ref();
        let text = sandkit_core::internal::read_text(file, MAX_SIZE)?;
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        let folder = std::path::absolute(file).map_err(|cause| Error::io("cannot find the current folder", cause))?;
        Self::parse(&text, &name, folder.parent().unwrap_or(&folder))
            .map_err(|reason| invalid(format!("{}: {}", file.display(), reason.trim_end())))
    }

    /// Its name in reports.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(super) fn parse(text: &str, usual_name: &str, folder: &Path) -> Result<Self, String> {
        // The parser keeps a CR inside a string of several lines, where a shell would take it for part of a word.
        let text = text.replace("\r\n", "\n");
        let Written { name, setup, step } = toml::from_str(&text).map_err(|cause| cause.to_string())?;
        let read_all = |list: &str, tables: Vec<toml::Spanned<toml::Table>>| {
            let read = |(number, table): (usize, toml::Spanned<toml::Table>)| {
                let (place, line) = (
                    format!("{list} {number}"),
                    text[..table.span().start].split('\n').count(),
                );
                let step = Keys(table.into_inner()).into_step(&place, line, folder);
                step.map_err(|reason| format!("line {line}, {place}: {reason}"))
            };
            (1..).zip(tables).map(read).collect::<Result<Vec<_>, _>>()
        };
        let name = name.unwrap_or_else(|| usual_name.into());
        let task = Self {
            name,
            setup: read_all("setup", setup)?,
            steps: read_all("step", step)?,
            scratch: None,
        };
        task.validate().map(|()| task)
    }

    fn validate(&self) -> Result<(), String> {
        if self.name.trim().is_empty() || self.name.contains(char::is_control) {
            return Err("its `name` must be one line of text".into());
        }
        if self.steps.is_empty() {
            return Err("it has no `[[step]]`".into());
        }
        let is_plain = |step: &&Step| {
            matches!(
                step.action,
                Action::Upload { .. } | Action::Write { .. } | Action::Run { .. }
            )
        };
        if let Some(step) = self.setup.iter().find(|step| !is_plain(step)) {
            return Err(format!(
                "line {}, {}: a setup can only `upload`, `write` and `run`",
                step.line, step.place
            ));
        }
        let (mut is_serving, mut has_forked) = (false, false);
        for Step {
            place, line, action, ..
        } in &self.steps
        {
            (is_serving, has_forked) = match action {
                Action::Get(_) | Action::Kill if !is_serving => {
                    return Err(format!("line {line}, {place}: no server runs: `serve` one first"));
                }
                Action::Fork(_) if has_forked => {
                    return Err(format!("line {line}, {place}: a task can `fork` only once"));
                }
                Action::Serve { .. } => (true, has_forked),
                Action::Kill => (false, has_forked),
                Action::Fork(_) => (false, true),
                _ => (is_serving, has_forked),
            };
        }
        Ok(())
    }
}

struct Keys(toml::Table);

impl Keys {
    fn optional<T: serde::de::DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, String> {
        let value = self.0.remove(key).map(toml::Value::try_into).transpose();
        value.map_err(|cause| format!("`{key}`: {}", cause.message()))
    }

    fn required<T: serde::de::DeserializeOwned>(&mut self, key: &str) -> Result<T, String> {
        self.optional(key)?.ok_or_else(|| format!("it needs `{key}`"))
    }

    fn action_name(&self) -> Result<&'static str, String> {
        let given: Vec<_> = ACTIONS
            .into_iter()
            .filter(|(action, _)| self.0.contains_key(*action))
            .collect();
        let [(action, others)] = given[..] else {
            return Err(format!(
                "it needs exactly one of `{}`",
                ACTIONS.map(|(action, _)| action).join("`, `")
            ));
        };
        let known = [others, &["phase"]].concat();
        match self
            .0
            .keys()
            .find(|key| *key != action && !known.contains(&key.as_str()))
        {
            Some(key) => Err(format!("`{action}` takes `{}`, and no {key:?}", known.join("`, `"))),
            None => Ok(action),
        }
    }

    fn action(&mut self, folder: &Path) -> Result<(Action, Phase), String> {
        Ok(match self.action_name()? {
            "upload" => {
                let from = folder.join(self.required::<String>("upload")?);
                let found = from
                    .metadata()
                    .map_err(|cause| format!("cannot read {}: {cause}", from.display()))?;
                (
                    Action::Upload {
                        from,
                        is_folder: found.is_dir(),
                        to: self.required("to")?,
                    },
                    Phase::Upload,
                )
            }
            "write" => (
                Action::Write {
                    path: self.required("write")?,
                    text: self.required("text")?,
                },
                Phase::Upload,
            ),
            "run" => (
                Action::Run {
                    line: self.required("run")?,
                    expect: self.optional("expect")?.unwrap_or_default(),
                },
                Phase::Run,
            ),
            "serve" => {
                let port = self.required::<std::num::NonZeroU16>("port")?.get();
                (
                    Action::Serve {
                        line: self.required("serve")?,
                        port,
                    },
                    Phase::Run,
                )
            }
            "get" => {
                let path = Some(self.required::<String>("get")?).filter(|path| path.starts_with('/'));
                (
                    Action::Get(path.ok_or("`get` is a path that starts with `/`")?),
                    Phase::HealthCheck,
                )
            }
            "kill" if self.required("kill")? => (Action::Kill, Phase::Run),
            "kill" => return Err("`kill` can only be `true`".into()),
            "download" => (Action::Download(self.required("download")?), Phase::Download),
            _ => {
                let count = Some(self.required("fork")?).filter(|count| (1..=MAX_CLONES).contains(count));
                (
                    Action::Fork(count.ok_or(format!("`fork` is from 1 to {MAX_CLONES}"))?),
                    Phase::Start,
                )
            }
        })
    }

    fn into_step(mut self, place: &str, line: usize, folder: &Path) -> Result<Step, String> {
        let (action, usual_phase) = self.action(folder)?;
        let timeout = self
            .optional::<String>("timeout")?
            .map(|text| parse_duration(&text))
            .transpose();
        if timeout.as_ref().is_ok_and(|limit| *limit == Some(Duration::ZERO)) {
            return Err("`timeout` must be more than zero".into());
        }
        Ok(Step {
            place: place.into(),
            line,
            action,
            phase: self.optional("phase")?.unwrap_or(usual_phase),
            cwd: self.optional("cwd")?,
            timeout: timeout
                .map_err(|error| format!("`timeout`: {}", error.message()))?
                .unwrap_or(USUAL_TIMEOUT),
            contains: match self.optional("contains")? {
                Some(Texts::One(text)) => vec![text],
                Some(Texts::Many(texts)) => texts,
                None => Vec::new(),
            },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_from_windows_do_not_reach_a_command() {
        let parsed = |text: &str| format!("{:?}", Task::parse(text, "task", Path::new("/nowhere")).unwrap());
        let text = "[[step]]\nrun = '''\ncat a\ncat b\n'''\n";
        assert!(parsed(text).contains("cat b"));
        assert_eq!(parsed(&text.replace('\n', "\r\n")), parsed(text));
    }

    #[test]
    fn each_mistake_is_named_with_its_place() {
        for (text, expected) in [
            ("", "it has no `[[step]]`"),
            ("[[steps]]", "unknown field `steps`"),
            ("name = ''\n[[step]]\nrun = 'a'", "`name` must be"),
            (
                "[[step]]\nrun = 'a'\n[[step]]\ncwd = 'a'",
                "line 3, step 2: it needs exactly one of `upload`",
            ),
            ("[[step]]\nrun = 'a'\nget = '/'", "exactly one"),
            (
                "[[step]]\nwrite = 'a'\ntext = ''\ncontains = 'a'",
                "`write` takes `text`, `phase`, and no \"contains\"",
            ),
            ("[[step]]\nserve = 'a'", "step 1: it needs `port`"),
            ("[[step]]\nserve = 'a'\nport = 0", "`port`: invalid value"),
            ("[[step]]\nrun = 'a'\ntimeout = 5", "`timeout`: invalid type"),
            ("[[step]]\nrun = 'a'\ntimeout = 'soon'", "`timeout`:"),
            ("[[step]]\nrun = 'a'\ntimeout = '0s'", "more than zero"),
            ("[[step]]\nrun = 'a'\nexpect = 'fail'", "`failure`"),
            ("[[step]]\nrun = 'a'\nphase = 'test'", "`health_check`"),
            ("[[step]]\nrun = 'a'\ncontains = 1", "a string or a list"),
            ("[[step]]\nupload = 'absent'\nto = 'a'", "cannot read /nowhere/absent"),
            ("[[step]]\nget = '/'", "no server runs"),
            (
                "[[step]]\nserve = 'a'\nport = 1\n[[step]]\nfork = 2\n[[step]]\nkill = true",
                "line 6, step 3: no server runs",
            ),
            ("[[step]]\nfork = 0", "from 1 to 1024"),
            ("[[setup]]\nfork = 2\n[[step]]\nrun = 'a'", "setup 1: a setup can only"),
        ] {
            let reason = Task::parse(text, "task", Path::new("/nowhere")).unwrap_err();
            assert!(reason.contains(expected), "{text}: {reason}");
        }
    }
}
