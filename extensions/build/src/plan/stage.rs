//! Applies a stage's instructions, one by one, to its configuration and its variables.

use std::collections::BTreeMap;
use std::sync::Arc;

use sandkit_core::{ImageConfig, Result, Signal};

use super::{Base, Outline, Step};
use crate::Build;
use crate::context::Context;
use crate::dockerfile::expand::Variables;
use crate::dockerfile::{Argument, CommandForm, Instruction, excerpt, invalid};
use crate::pattern::absolute_in;

/// What BuildKit gives an image that sets no `PATH`.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub(super) struct StagePlanner<'a> {
    pub(super) build: &'a Build,
    pub(super) outline: &'a mut Outline,
    pub(super) config: ImageConfig,
    /// What `ENV` and `ARG` have set. The later of the two wins.
    pub(super) variables: Variables,
    /// Where each variable stands in the configuration's list.
    env_positions: BTreeMap<String, usize>,
    has_own_command: bool,
}

impl<'a> StagePlanner<'a> {
    pub(super) fn new(build: &'a Build, outline: &'a mut Outline, config: ImageConfig, variables: Variables) -> Self {
        let mut planner = Self {
            build,
            outline,
            env_positions: config.env.iter().map(|(name, _)| name.clone()).zip(0..).collect(),
            config,
            variables,
            has_own_command: false,
        };
        if !planner.variables.contains_key("PATH") {
            planner.set_variable("PATH".into(), DEFAULT_PATH.into());
        }
        planner
    }

    /// Returns the step, if the instruction changes files. `source` is what a `COPY --from` names.
    pub(super) async fn apply(
        &mut self,
        instruction: &Instruction,
        source: Option<Base>,
        context: &Arc<Context>,
    ) -> Result<Option<Step>> {
        match instruction {
            Instruction::Run {
                command,
                heredocs,
                mounts,
            } => {
                return Ok(Some(Step::Run(self.plan_run(command, heredocs, mounts)?)));
            }
            Instruction::Copy(copy) => return Ok(Some(Step::Copy(self.plan_copy(copy, source, context).await?))),
            Instruction::Workdir(path) => {
                self.config.workdir = self.expand_path(path)?;
                let path = self.config.workdir.clone();
                return Ok(Some(Step::Workdir {
                    path,
                    user: self.user(),
                }));
            }
            Instruction::Arg(arguments) => arguments.iter().try_for_each(|argument| self.declare(argument))?,
            Instruction::Env(pairs) => {
                for (name, value) in self.expand_pairs(pairs)? {
                    self.set_variable(name, value);
                }
            }
            Instruction::Label(pairs) => {
                let labels = self.expand_pairs(pairs)?;
                self.config.labels.extend(labels);
            }
            Instruction::User(user) => self.config.user = self.expand(user)?,
            Instruction::StopSignal(name) => {
                self.config.stop_signal = self.expand(name)?;
                if Signal::from_name(&self.config.stop_signal).is_none() && !self.config.stop_signal.contains("RTM") {
                    return Err(invalid(format!("`{}` is no signal", excerpt(&self.config.stop_signal))));
                }
            }
            Instruction::Expose(words) => {
                for word in words {
                    for ports in self.expand(word)?.split_whitespace() {
                        for port in parse_ports(ports)? {
                            self.outline.expander.spend(port.len())?;
                            self.config.exposed_ports.insert(port);
                        }
                    }
                }
            }
            Instruction::Volume(paths) => {
                for path in paths {
                    let path = Some(self.expand(path)?).filter(|path| !path.is_empty());
                    self.config
                        .volumes
                        .insert(path.ok_or_else(|| invalid("a VOLUME's path is empty"))?);
                }
            }
            Instruction::Shell(argv) => self.config.shell = argv.clone(),
            Instruction::Cmd(command) => {
                self.config.command = self.argv_of(command);
                self.has_own_command = true;
            }
            Instruction::Entrypoint(command) => {
                self.config.entrypoint = self.argv_of(command);
                // The base's CMD was meant for the base's entry point.
                if !self.has_own_command {
                    self.config.command.clear();
                }
            }
            Instruction::HealthCheck(check) => self.config.health_check = Some(check.clone()),
            // The parser starts a stage at the one, and the outline refuses the other.
            Instruction::From(_) | Instruction::Unsupported { .. } => {}
        }
        Ok(None)
    }

    pub(super) fn expand(&mut self, word: &str) -> Result<String> {
        self.outline.expander.word(word, &self.variables)
    }

    /// Expands a path, which may be relative to the work folder.
    pub(super) fn expand_path(&mut self, word: &str) -> Result<String> {
        let path = self.expand(word)?;
        Ok(absolute_in(&self.config.workdir, &path))
    }

    /// Every pair sees the variables as they were before the instruction.
    fn expand_pairs(&mut self, pairs: &[(String, String)]) -> Result<Vec<(String, String)>> {
        pairs
            .iter()
            .map(|(name, value)| Ok((self.expand(name)?, self.expand(value)?)))
            .collect()
    }

    pub(super) fn user(&self) -> Option<String> {
        Some(self.config.user.clone()).filter(|user| !user.is_empty())
    }

    pub(super) fn argv_of(&self, command: &CommandForm) -> Vec<String> {
        match command {
            CommandForm::Program(argv) => argv.clone(),
            CommandForm::ShellLine(line) => self.config.shell_argv(line),
        }
    }

    fn set_variable(&mut self, name: String, value: String) {
        self.variables.insert(name.clone(), value.clone());
        let env = &mut self.config.env;
        let position = *self.env_positions.entry(name.clone()).or_insert(env.len());
        match env.get_mut(position) {
            Some((_, earlier_value)) => *earlier_value = value,
            None => env.push((name, value)),
        }
    }

    fn declare(&mut self, argument: &Argument) -> Result<()> {
        let value = match (self.build.args.get(&argument.name), &argument.default) {
            (Some(given), _) => Some(given.clone()),
            (None, Some(default)) => Some(self.expand(default)?),
            (None, None) => self.outline.global_arguments.get(&argument.name).cloned(),
        };
        self.variables.extend(value.map(|value| (argument.name.clone(), value)));
        Ok(())
    }
}

/// Parses `PORT[-PORT][/PROTOCOL]`. Docker also takes, and drops, a host's port in front.
fn parse_ports(text: &str) -> Result<impl Iterator<Item = String>> {
    let (range, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let range = range.rsplit(':').next().unwrap_or_default();
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let protocol = protocol.to_lowercase();
    match (first.parse::<u16>(), last.parse::<u16>(), protocol.as_str()) {
        (Ok(first), Ok(last), "tcp" | "udp" | "sctp") if first <= last => {
            Ok((first..=last).map(move |port| format!("{port}/{protocol}")))
        }
        _ => Err(invalid(format!("`{}` is not a port", excerpt(text)))),
    }
}
