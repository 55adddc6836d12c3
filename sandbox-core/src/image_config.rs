//! An image's configuration: what its Dockerfile says about running it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Command;

const DEFAULT_SHELL: [&str; 2] = ["/bin/sh", "-c"];

/// An image's configuration. An empty field is one that the image does not set. `Debug` hides variables and commands.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ImageConfig {
    /// `ENV`: each variable's name and value, in order.
    pub env: Vec<(String, String)>,
    /// `USER`.
    pub user: String,
    /// `WORKDIR`.
    pub workdir: String,
    /// `ENTRYPOINT`: a program and its arguments.
    pub entrypoint: Vec<String>,
    /// `CMD`: more arguments for the entry point, or else a program and its arguments.
    pub command: Vec<String>,
    /// `HEALTHCHECK`.
    pub health_check: Option<HealthCheck>,
    /// `SHELL`.
    pub shell: Vec<String>,
    /// `LABEL`.
    pub labels: BTreeMap<String, String>,
    /// `EXPOSE`, each as `PORT/PROTOCOL`.
    pub exposed_ports: BTreeSet<String>,
    /// `VOLUME`.
    pub volumes: BTreeSet<String>,
    /// `STOPSIGNAL`: a signal's name or number.
    pub stop_signal: String,
    /// `ONBUILD`: the instructions for a build that starts from the image.
    pub on_build: Vec<String>,
}

impl ImageConfig {
    /// The command with which the image starts: its entry point, followed by its command. `None` if it has neither.
    pub fn start_command(&self) -> Option<Command> {
        command_from_argv(&[&self.entrypoint[..], &self.command].concat())
    }

    /// The program and arguments that run `line` in the image's shell.
    pub fn shell_argv(&self, line: &str) -> Vec<String> {
        let mut argv = self.shell.clone();
        if argv.is_empty() {
            argv.extend(DEFAULT_SHELL.map(String::from));
        }
        argv.push(line.to_owned());
        argv
    }

    /// The command that succeeds while the image's service is healthy, if the image has a health check.
    pub fn health_command(&self) -> Option<Command> {
        match &self.health_check.as_ref()?.test {
            HealthTest::Disabled => None,
            HealthTest::Program(argv) => command_from_argv(argv),
            HealthTest::ShellLine(line) => command_from_argv(&self.shell_argv(line)),
        }
    }
}

fn command_from_argv(argv: &[String]) -> Option<Command> {
    let (program, arguments) = argv.split_first()?;
    Some(Command::new(program).args(arguments))
}

impl fmt::Debug for ImageConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageConfig")
            .field("env", &Vec::from_iter(self.env.iter().map(|(name, _)| name)))
            .field("user", &self.user)
            .field("workdir", &self.workdir)
            .finish_non_exhaustive()
    }
}

/// How to tell whether a service is healthy. A setting that is `None` has Docker's default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct HealthCheck {
    /// What to run.
    pub test: HealthTest,
    /// The time between two tests. The default is 30 s.
    pub interval: Option<Duration>,
    /// How long one test may take. The default is 30 s.
    pub timeout: Option<Duration>,
    /// How long after the start a failed test does not count. The default is none.
    pub start_period: Option<Duration>,
    /// The time between two tests in the start period.
    pub start_interval: Option<Duration>,
    /// How many failed tests make the service unhealthy. The default is 3.
    pub retries: Option<u32>,
}

/// The command of a [`HealthCheck`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HealthTest {
    /// There is no health check.
    #[default]
    Disabled,
    /// A program and its arguments.
    Program(Vec<String>),
    /// A line for the image's shell.
    ShellLine(String),
}

/// What [`Backend::inspect_image`](crate::Backend::inspect_image) finds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ImageDetails {
    /// The [`image_id`](crate::SandboxInfo::image_id) of the image's sandboxes.
    pub id: String,
    /// The image's configuration.
    pub config: ImageConfig,
}

impl ImageDetails {
    /// The image with this `id` and `config`.
    pub fn new(id: impl Into<String>, config: ImageConfig) -> Self {
        Self { id: id.into(), config }
    }
}
