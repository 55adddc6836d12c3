//! Plans a `RUN`.

use std::collections::BTreeMap;

use bytes::Bytes;
use sandkit_core::{ByteSize, Error, ErrorKind, Result};
use serde_json::json;

use super::stage::StagePlanner;
use crate::BuildEvent;
use crate::dockerfile::expand::Variables;
use crate::dockerfile::{CommandForm, Heredoc, MountFlag, excerpt, invalid};
use crate::pattern::absolute_in;
use crate::run::SCRIPT_PATH;

const SECRETS_FOLDER: &str = "/run/secrets";
const MAX_ENV_SIZE: ByteSize = ByteSize::kib(512);
const PROXY_ARGUMENTS: [&str; 5] = ["http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"];

#[derive(Default)]
pub(crate) struct RunStep {
    pub(crate) argv: Vec<String>,
    /// A heredoc that starts with `#!`, which the command runs as a file.
    pub(crate) script: Option<String>,
    pub(crate) env: Variables,
    /// Variables that are no part of the cache key: secrets, and the proxy's settings.
    pub(crate) unkeyed_env: Variables,
    pub(crate) user: Option<String>,
    pub(crate) workdir: String,
    pub(crate) caches: Vec<CacheMount>,
    pub(crate) secrets: Vec<SecretMount>,
}

pub(crate) struct CacheMount {
    pub(crate) id: String,
    pub(crate) target: String,
    pub(crate) owner: MountOwner,
    pub(crate) is_read_only: bool,
    /// Whether only one build at a time may use the cache.
    pub(crate) is_exclusive: bool,
}

pub(crate) struct SecretMount {
    pub(crate) target: String,
    pub(crate) owner: MountOwner,
    pub(crate) content: Bytes,
}

/// The owner and the permission bits of what is mounted.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct MountOwner {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) mode: u32,
}

impl RunStep {
    /// As in Docker, a secret's value does not count. Whether the secret was given does.
    pub(super) fn fingerprint(&self) -> String {
        let caches = self
            .caches
            .iter()
            .map(|cache| json!([cache.target, cache.is_read_only]));
        let secrets = self
            .secrets
            .iter()
            .map(|secret| json!([secret.target, secret.owner.uid, secret.owner.gid, secret.owner.mode]));
        let secret_names = self.unkeyed_env.keys().filter(|name| !is_proxy_argument(name));
        let mounts: Vec<_> = caches
            .chain(secrets)
            .chain(secret_names.map(|name| json!(name)))
            .collect();
        json!(["run", self.argv, self.script, self.env, self.user, self.workdir, mounts]).to_string()
    }
}

/// Whether Docker passes the argument `name` to every `RUN`, with no `ARG`.
pub(super) fn is_proxy_argument(name: &str) -> bool {
    PROXY_ARGUMENTS.iter().any(|known| known.eq_ignore_ascii_case(name))
}

/// The expanded options of one `--mount`.
struct MountOptions(BTreeMap<&'static str, String>);

impl MountOptions {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    fn switch(&self, key: &str) -> Result<Option<bool>> {
        let value = self.get(key).map(|text| text.to_lowercase().parse()).transpose();
        value.map_err(|_| invalid(format!("a mount's `{key}` is true or false")))
    }

    fn owner(&self, default_mode: u32) -> Result<MountOwner> {
        let number = |key, radix, default| match self.get(key) {
            Some(text) => {
                u32::from_str_radix(text, radix).map_err(|_| invalid(format!("a mount's `{key}` is a number")))
            }
            None => Ok(default),
        };
        Ok(MountOwner {
            uid: number("uid", 10, 0)?,
            gid: number("gid", 10, 0)?,
            mode: number("mode", 8, default_mode)? & 0o7777,
        })
    }
}

impl StagePlanner<'_> {
    pub(super) fn plan_run(
        &mut self,
        command: &CommandForm,
        heredocs: &[Heredoc],
        mounts: &[MountFlag],
    ) -> Result<RunStep> {
        let env_bytes: usize = self
            .variables
            .iter()
            .map(|(name, value)| name.len() + value.len())
            .sum();
        if env_bytes as u64 > MAX_ENV_SIZE.as_u64() {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                format!("the variables have over {MAX_ENV_SIZE} in all"),
            ));
        }
        let mut step = RunStep {
            env: self.variables.clone(),
            user: self.user(),
            workdir: absolute_in("/", &self.config.workdir),
            ..RunStep::default()
        };
        step.argv = match (command, heredocs) {
            (CommandForm::ShellLine(line), [only]) if *line == only.opener && only.content().starts_with("#!") => {
                step.script = Some(only.content());
                self.config.shell_argv(SCRIPT_PATH)
            }
            (CommandForm::ShellLine(line), [only]) if *line == only.opener => self.config.shell_argv(&only.content()),
            (CommandForm::ShellLine(line), [_, ..]) => {
                let bodies = heredocs
                    .iter()
                    .map(|heredoc| format!("\n{}{}", heredoc.raw_content, heredoc.name));
                self.config.shell_argv(&format!("{line}{}", String::from_iter(bodies)))
            }
            _ => self.argv_of(command),
        };
        if step.argv.is_empty() {
            return Err(invalid("RUN needs a command"));
        }
        let proxy_settings = self
            .build
            .args
            .iter()
            .filter(|(name, _)| is_proxy_argument(name) && !step.env.contains_key(*name));
        step.unkeyed_env = proxy_settings
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        for mount in mounts {
            let options = mount.options.iter().map(|(key, value)| Ok((*key, self.expand(value)?)));
            let options = MountOptions(options.collect::<Result<_>>()?);
            if mount.is_secret {
                self.add_secret(&options, &mut step)?;
            } else {
                step.caches.push(cache_mount(&options, &step.workdir)?);
            }
        }
        Ok(step)
    }

    fn add_secret(&self, options: &MountOptions, step: &mut RunStep) -> Result<()> {
        let target = options.get("target");
        let id = options
            .get("id")
            .or(target.and_then(|target| target.rsplit('/').next()));
        let id = id.ok_or_else(|| invalid("a secret mount needs an `id` or a `target`"))?;
        let owner = options.owner(0o400)?;
        let Some(content) = self.build.mounted_secrets.get(id) else {
            if options.switch("required")? == Some(true) {
                let error = invalid(format!("the secret `{}` is required", excerpt(id)));
                return Err(error.with_fix("give it with --secret id=ID,src=FILE"));
            }
            let notice = format!(
                "the secret `{}` was not given, so nothing is mounted for it",
                excerpt(id)
            );
            self.build.report(BuildEvent::Notice(&notice));
            return Ok(());
        };
        if let Some(name) = options.get("env") {
            let value = String::from_utf8(content.to_vec()).map_err(|_| invalid("a secret for `env` must be UTF-8"))?;
            step.unkeyed_env.insert(name.to_owned(), value);
        }
        if target.is_some() || options.get("env").is_none() {
            step.secrets.push(SecretMount {
                target: target.map_or_else(
                    || absolute_in(SECRETS_FOLDER, id),
                    |target| absolute_in(&step.workdir, target),
                ),
                owner,
                content: content.clone(),
            });
        }
        Ok(())
    }
}

fn cache_mount(options: &MountOptions, workdir: &str) -> Result<CacheMount> {
    let target = options
        .get("target")
        .ok_or_else(|| invalid("a cache mount needs a `target`"))?;
    let target = absolute_in(workdir, target);
    Ok(CacheMount {
        id: options.get("id").unwrap_or(&target).to_owned(),
        owner: options.owner(0o755)?,
        is_read_only: options.switch("readonly")? == Some(true) || options.switch("readwrite")? == Some(false),
        is_exclusive: match options.get("sharing").map(str::to_lowercase).as_deref() {
            None | Some("shared") => false,
            Some("locked" | "private") => true,
            Some(_) => return Err(invalid("a cache mount's `sharing` is shared, locked or private")),
        },
        target,
    })
}
