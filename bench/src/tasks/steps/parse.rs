//! Parses and validates a task's TOML file.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandkit_core::{Error, Result, parse_duration};
use serde::Deserialize;
use tempfile::TempDir;

use crate::invalid_input;
use crate::report::Phase;

const MAX_FILE_SIZE: sandkit_core::ByteSize = sandkit_core::ByteSize::mib(1);
const MAX_CLONES: usize = 1024;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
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

/// A task that a TOML file gives as steps, with the results that they must give.
#[derive(Debug, Clone)]
pub(crate) struct StepTask {
    pub(crate) name: String,
    /// The steps that a warm sandbox has done before its run is timed.
    pub(super) setup: Vec<Step>,
    pub(super) steps: Vec<Step>,
    /// Holds the files that a built-in task uploads.
    pub(super) temp_folder: Option<Arc<TempDir>>,
}

#[derive(Debug, Clone)]
pub(super) struct Step {
    /// Names the step in errors, as in `step 2`.
    pub(super) label: String,
    /// Where the step starts in the TOML file.
    line: usize,
    pub(super) action: Action,
    pub(super) phase: Phase,
    pub(super) cwd: Option<String>,
    pub(super) timeout: Duration,
    /// Texts that the step's output must hold.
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

impl Action {
    /// The phase that the action's time counts towards, unless its step sets `phase`.
    fn default_phase(&self) -> Phase {
        match self {
            Self::Upload { .. } | Self::Write { .. } => Phase::Upload,
            Self::Run { .. } | Self::Serve { .. } | Self::Kill => Phase::Run,
            Self::Get(_) => Phase::HealthCheck,
            Self::Download(_) => Phase::Download,
            Self::Fork(_) => Phase::Start,
        }
    }
}

/// The outcome that a `run` step must have.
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
struct TaskFile {
    name: Option<String>,
    #[serde(default)]
    setup: Vec<toml::Spanned<toml::Table>>,
    #[serde(default)]
    step: Vec<toml::Spanned<toml::Table>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a string or a list of strings")]
enum StringOrList {
    One(String),
    Many(Vec<String>),
}

impl StepTask {
    pub(crate) fn from_file(file: &Path) -> Result<Self> {
        let text = sandkit_core::internal::read_text(file, MAX_FILE_SIZE)?;
        let name = file.file_stem().unwrap_or_default().to_string_lossy();
        let folder = std::path::absolute(file).map_err(|cause| Error::io("cannot find the current folder", cause))?;
        Self::parse(&text, &name, folder.parent().unwrap_or(&folder))
            .map_err(|reason| invalid_input(format!("{}: {}", file.display(), reason.trim_end())))
    }

    pub(super) fn parse(text: &str, default_name: &str, folder: &Path) -> Result<Self, String> {
        // The parser keeps a CR inside a string of several lines, where a shell would take it for part of a word.
        let text = text.replace("\r\n", "\n");
        let TaskFile { name, setup, step } = toml::from_str(&text).map_err(|cause| cause.to_string())?;
        let parse_steps = |list_name: &str, tables: Vec<toml::Spanned<toml::Table>>| -> Result<Vec<Step>, String> {
            let mut steps = Vec::new();
            for (index, table) in tables.into_iter().enumerate() {
                let label = format!("{list_name} {}", index + 1);
                let line = text[..table.span().start].split('\n').count();
                let step = StepTable(table.into_inner()).into_step(&label, line, folder);
                steps.push(step.map_err(|reason| format!("line {line}, {label}: {reason}"))?);
            }
            Ok(steps)
        };
        let name = name.unwrap_or_else(|| default_name.into());
        let task = Self {
            name,
            setup: parse_steps("setup", setup)?,
            steps: parse_steps("step", step)?,
            temp_folder: None,
        };
        task.validate()?;
        Ok(task)
    }

    fn validate(&self) -> Result<(), String> {
        if self.name.trim().is_empty() || self.name.contains(char::is_control) {
            return Err("its `name` must be one line of text".into());
        }
        if self.steps.is_empty() {
            return Err("it has no `[[step]]`".into());
        }
        let suits_setup = |step: &&Step| {
            matches!(
                step.action,
                Action::Upload { .. } | Action::Write { .. } | Action::Run { .. }
            )
        };
        if let Some(step) = self.setup.iter().find(|step| !suits_setup(step)) {
            return Err(format!(
                "line {}, {}: a setup can only `upload`, `write` and `run`",
                step.line, step.label
            ));
        }
        let mut is_serving = false;
        let mut has_forked = false;
        for Step {
            label, line, action, ..
        } in &self.steps
        {
            match action {
                Action::Get(_) | Action::Kill if !is_serving => {
                    return Err(format!("line {line}, {label}: no server runs: `serve` one first"));
                }
                Action::Fork(_) if has_forked => {
                    return Err(format!("line {line}, {label}: a task can `fork` only once"));
                }
                Action::Serve { .. } => is_serving = true,
                Action::Kill => is_serving = false,
                Action::Fork(_) => {
                    // A clone has its source's files, but not its processes.
                    is_serving = false;
                    has_forked = true;
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// The TOML table of one step. Reading a key removes that key.
struct StepTable(toml::Table);

impl StepTable {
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
        let [(action, action_keys)] = given[..] else {
            return Err(format!(
                "it needs exactly one of `{}`",
                ACTIONS.map(|(action, _)| action).join("`, `")
            ));
        };
        let known = [action_keys, &["phase"]].concat();
        match self
            .0
            .keys()
            .find(|key| *key != action && !known.contains(&key.as_str()))
        {
            Some(key) => Err(format!("`{action}` takes `{}`, and no {key:?}", known.join("`, `"))),
            None => Ok(action),
        }
    }

    /// `folder` is where the relative path of an upload starts.
    fn action(&mut self, folder: &Path) -> Result<Action, String> {
        Ok(match self.action_name()? {
            "upload" => {
                let from = folder.join(self.required::<String>("upload")?);
                let metadata = from
                    .metadata()
                    .map_err(|cause| format!("cannot read {}: {cause}", from.display()))?;
                Action::Upload {
                    from,
                    is_folder: metadata.is_dir(),
                    to: self.required("to")?,
                }
            }
            "write" => Action::Write {
                path: self.required("write")?,
                text: self.required("text")?,
            },
            "run" => Action::Run {
                line: self.required("run")?,
                expect: self.optional("expect")?.unwrap_or_default(),
            },
            "serve" => {
                let port = self.required::<std::num::NonZeroU16>("port")?.get();
                Action::Serve {
                    line: self.required("serve")?,
                    port,
                }
            }
            "get" => {
                let path: String = self.required("get")?;
                if !path.starts_with('/') {
                    return Err("`get` is a path that starts with `/`".into());
                }
                Action::Get(path)
            }
            "kill" if self.required("kill")? => Action::Kill,
            "kill" => return Err("`kill` can only be `true`".into()),
            "download" => Action::Download(self.required("download")?),
            _ => {
                let count = self.required("fork")?;
                if !(1..=MAX_CLONES).contains(&count) {
                    return Err(format!("`fork` is from 1 to {MAX_CLONES}"));
                }
                Action::Fork(count)
            }
        })
    }

    fn into_step(mut self, label: &str, line: usize, folder: &Path) -> Result<Step, String> {
        let action = self.action(folder)?;
        let default_phase = action.default_phase();
        let timeout = self
            .optional::<String>("timeout")?
            .map(|text| parse_duration(&text))
            .transpose();
        if timeout.as_ref().is_ok_and(|limit| *limit == Some(Duration::ZERO)) {
            return Err("`timeout` must be more than zero".into());
        }
        Ok(Step {
            label: label.into(),
            line,
            action,
            phase: self.optional("phase")?.unwrap_or(default_phase),
            cwd: self.optional("cwd")?,
            timeout: timeout
                .map_err(|error| format!("`timeout`: {}", error.message()))?
                .unwrap_or(DEFAULT_TIMEOUT),
            contains: match self.optional("contains")? {
                Some(StringOrList::One(text)) => vec![text],
                Some(StringOrList::Many(texts)) => texts,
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
        let parsed = |text: &str| format!("{:?}", StepTask::parse(text, "task", Path::new("/nowhere")).unwrap());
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
            let reason = StepTask::parse(text, "task", Path::new("/nowhere")).unwrap_err();
            assert!(reason.contains(expected), "{text}: {reason}");
        }
    }
}
