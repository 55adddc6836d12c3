//! One service, and the keys that need no module of their own.

use std::collections::BTreeMap;
use std::time::Duration;

use sandkit_core::internal::{checked_image_reference, require_own_platform};
use sandkit_core::{Capability, Error, ErrorKind, ImageConfig, Limits, Restart, Result, Signal};

use super::build::BuildSettings;
use super::dependencies::Dependency;
use super::health::HealthSettings;
use super::mounts::{MountSource, ServiceMount};
use super::networks::{ExtraHost, Membership};
use super::ports::Port;
use crate::env_file;
use crate::load::require_regular_file;
use crate::yaml::{Field, Place};

/// The Linux capabilities that root has in every sandbox, so that `cap_add` has nothing to add.
const USUAL_CAPABILITIES: [&str; 11] = [
    "chown",
    "dac_override",
    "fowner",
    "fsetid",
    "kill",
    "setgid",
    "setuid",
    "net_bind_service",
    "sys_chroot",
    "setfcap",
    "setpcap",
];
const NO_PRIVILEGE_FIX: &str = "no sandbox gives that privilege: remove the key";

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PullPolicy {
    #[default]
    Missing,
    Always,
    Never,
}

pub(crate) struct Service {
    pub(crate) name: String,
    pub(crate) place: Place,
    /// The extension `x-default`, by which an Inspect task names the service that takes its commands.
    pub(crate) is_default: bool,
    /// A reference with a tag or a digest.
    pub(crate) image: Option<(Place, String)>,
    pub(crate) build: Option<(Place, BuildSettings)>,
    pub(crate) pull_policy: PullPolicy,

    pub(crate) entrypoint: Option<Vec<String>>,
    pub(crate) command: Option<Vec<String>>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) user: Option<String>,
    pub(crate) workdir: Option<String>,
    pub(crate) has_terminal: bool,
    pub(crate) has_open_stdin: bool,
    pub(crate) restart: Restart,
    pub(crate) health: HealthSettings,
    pub(crate) stop_signal: Option<String>,
    pub(crate) stop_grace_period: Option<Duration>,
    pub(crate) forbids_escalation: bool,
    pub(crate) labels: BTreeMap<String, String>,

    pub(crate) limits: Limits,
    pub(crate) mounts: Vec<ServiceMount>,
    /// The keys that need a capability, so that a backend's refusal can be given its key and its line.
    pub(crate) needs: Vec<(Capability, Place, String)>,

    pub(crate) hostname: Option<(Place, String)>,
    pub(crate) container_name: Option<String>,
    /// Empty with `network_mode: none`.
    pub(crate) networks: BTreeMap<String, Membership>,
    pub(super) has_no_network: bool,
    /// Other names for services, which only this one uses: each alias, and its service.
    pub(crate) links: BTreeMap<String, String>,
    pub(crate) extra_hosts: Vec<(String, ExtraHost)>,
    pub(crate) ports: Vec<Port>,

    pub(crate) dependencies: BTreeMap<String, Dependency>,
    /// The length of the longest chain of services on which this one depends.
    pub(crate) level: usize,
}

impl Service {
    /// Applies the service's entry point, command and health check over its image's.
    pub(crate) fn apply_to(&self, config: &mut ImageConfig) {
        if let Some(entrypoint) = &self.entrypoint {
            // The image's CMD was meant for the image's entry point.
            config.entrypoint.clone_from(entrypoint);
            config.command.clear();
        }
        if let Some(command) = &self.command {
            config.command.clone_from(command);
        }
        self.health.apply_to(config);
    }

    fn new(name: String, place: Place) -> Self {
        Self {
            name,
            place,
            is_default: false,
            image: None,
            build: None,
            pull_policy: PullPolicy::default(),
            entrypoint: None,
            command: None,
            env: BTreeMap::new(),
            user: None,
            workdir: None,
            has_terminal: false,
            has_open_stdin: false,
            restart: Restart::Never,
            health: HealthSettings::default(),
            stop_signal: None,
            stop_grace_period: None,
            forbids_escalation: false,
            labels: BTreeMap::new(),
            limits: Limits::default(),
            mounts: Vec::new(),
            needs: Vec::new(),
            hostname: None,
            container_name: None,
            networks: BTreeMap::new(),
            has_no_network: false,
            links: BTreeMap::new(),
            extra_hosts: Vec::new(),
            ports: Vec::new(),
            dependencies: BTreeMap::new(),
            level: 0,
        }
    }

    /// Reads the service from each file that mentions it. A later file replaces single values, and adds to the others.
    pub(crate) fn read(fields: &[Field], notices: &mut Vec<String>) -> Result<Self> {
        let first = &fields[0];
        if first.key.is_empty()
            || !first
                .key
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        {
            return Err(first
                .invalid("cannot be a service's name")
                .with_fix("use letters, digits, `.`, `_` and `-`"));
        }
        let mut service = Self::new(first.key.to_string(), first.place.clone());
        let options = fields
            .iter()
            .map(|field| field.as_top().options())
            .collect::<Result<Vec<_>>>()?
            .concat();
        // `environment` wins over `env_file`, whichever comes first.
        let (env_files, others): (Vec<_>, Vec<_>) = options.into_iter().partition(|(key, _)| key == "env_file");
        for (key, field) in env_files.iter().chain(&others) {
            service.apply(key, field, notices)?;
        }
        for field in fields {
            let marks = field.entries()?.into_iter().filter(|entry| &*entry.key == "x-default");
            service.is_default = marks.fold(service.is_default, |_, mark| mark.boolean().unwrap_or(false));
        }
        if service.image.is_none() && service.build.is_none() {
            return Err(first.invalid("needs an `image` or a `build`"));
        }
        if let Some((place, settings)) = &mut service.build {
            if service.pull_policy == PullPolicy::Always {
                let error = Error::new(
                    ErrorKind::Unsupported,
                    "`build` with `pull_policy: always` is not supported",
                );
                return Err(place.blame(error.with_fix("keep one of the two")));
            }
            settings
                .locate(&first.scope)
                .map_err(|error| place.blame(error.with_context("`build`")))?;
        }
        service.settle_networks()?;
        Ok(service)
    }

    fn apply(&mut self, key: &str, field: &Field, notices: &mut Vec<String>) -> Result<()> {
        match key {
            "image" => self.read_image(field)?,
            "build" => self
                .build
                .get_or_insert_with(|| (field.place.clone(), BuildSettings::default()))
                .1
                .read(field)?,
            "pull_policy" => self.read_pull_policy(field)?,
            "platform" => require_own_platform(&field.text()?).map_err(|error| field.blame(error))?,

            "entrypoint" => self.entrypoint = Some(field.argv()?),
            "command" => self.command = Some(field.argv()?),
            "environment" => self.env.extend(pairs_with_inherited_values(field)?),
            "env_file" => field.items().iter().try_for_each(|item| self.read_env_file(item))?,
            "user" => self.user = field.text_if_any()?,
            "working_dir" => self.workdir = field.text_if_any()?,
            "tty" => self.has_terminal = field.boolean()?,
            "stdin_open" => self.has_open_stdin = field.boolean()?,
            "restart" => self.restart = read_restart(field)?,
            "healthcheck" => self.health.read(field)?,
            "stop_signal" => {
                let name = Some(field.text()?).filter(|name| Signal::from_name(name).is_some());
                self.stop_signal = Some(name.ok_or_else(|| field.invalid("must be a signal, such as SIGINT"))?);
            }
            "stop_grace_period" => self.stop_grace_period = Some(field.duration()?),
            "labels" => self.labels.extend(read_labels(field)?),
            "depends_on" => self.read_dependencies(field)?,

            "mem_limit" | "mem_reservation" | "cpus" | "pids_limit" | "shm_size" => {
                self.read_limit(key, field, notices)?
            }
            "deploy" => self.read_deploy(field, notices)?,
            "volumes" => field.items().iter().try_for_each(|item| self.read_volume(item))?,
            "tmpfs" => field.items().iter().try_for_each(|item| self.read_tmpfs(item))?,

            "hostname" => self.read_hostname(field)?,
            "container_name" => self.container_name = field.text_if_any()?,
            "networks" => self.read_networks(field)?,
            "network_mode" => self.read_network_mode(field)?,
            "links" => field.items().iter().try_for_each(|item| self.read_link(item))?,
            "extra_hosts" => self.read_extra_hosts(field)?,
            "ports" => field.items().iter().try_for_each(|item| self.read_port(item))?,

            // sandkit's agent is always the init process.
            "init" => drop(field.boolean()?),
            // As in Docker, a service on the same network reaches every port, exposed or not.
            "expose" => drop(field.texts()?),
            // The loader has chosen the services by this.
            "profiles" => {}
            _ => self.read_privilege(key, field)?,
        }
        Ok(())
    }

    /// Takes only what asks for no more than every sandbox has.
    fn read_privilege(&mut self, key: &str, field: &Field) -> Result<()> {
        match key {
            "privileged" if field.boolean()? => return Err(field.unsupported(NO_PRIVILEGE_FIX)),
            "read_only" if field.boolean()? => {
                return Err(field.unsupported("remove the key: the image itself never changes"));
            }
            "privileged" | "read_only" => {}
            "cap_add" => {
                for item in field.items() {
                    if !USUAL_CAPABILITIES.contains(&item.keyword()?.trim_start_matches("cap_")) {
                        return Err(item.unsupported_value(&item.text()?, NO_PRIVILEGE_FIX));
                    }
                }
            }
            "security_opt" => {
                for item in field.items() {
                    match item.keyword()?.replace('=', ":").as_str() {
                        "no-new-privileges" | "no-new-privileges:true" => self.forbids_escalation = true,
                        _ => return Err(item.unsupported_value(&item.text()?, NO_PRIVILEGE_FIX)),
                    }
                }
            }
            "runtime" if field.keyword()? == "runc" => {}
            "runtime" => {
                return Err(field.unsupported_value(&field.text()?, "remove the key, and choose with --backend"));
            }
            "devices" | "gpus" | "pid" | "ipc" | "userns_mode" | "cgroup" | "sysctls" => {
                return Err(field.unsupported(NO_PRIVILEGE_FIX));
            }
            "dns" | "dns_search" | "dns_opt" => {
                return Err(field.unsupported("sandkit answers every lookup itself: use `extra_hosts`"));
            }
            "ulimits" => return Err(field.unsupported("run `ulimit` in the service's command")),
            _ => return Err(field.unknown()),
        }
        Ok(())
    }

    fn read_image(&mut self, field: &Field) -> Result<()> {
        let name = field
            .text_if_any()?
            .map(|name| checked_image_reference(&name))
            .transpose();
        self.image = name
            .map_err(|error| field.blame(error))?
            .map(|name| (field.place.clone(), name));
        Ok(())
    }

    fn read_pull_policy(&mut self, field: &Field) -> Result<()> {
        self.pull_policy = match field.keyword()?.as_str() {
            "missing" | "if_not_present" | "build" => PullPolicy::Missing,
            "always" => PullPolicy::Always,
            "never" => PullPolicy::Never,
            other => return Err(field.unsupported_value(other, "use missing, always, never or build")),
        };
        Ok(())
    }

    fn read_env_file(&mut self, item: &Field) -> Result<()> {
        let (mut path, mut is_required) = (None, true);
        if item.is_map() {
            for (key, field) in item.options()? {
                match key.as_str() {
                    "path" => path = Some(field.text()?),
                    "required" => is_required = field.boolean()?,
                    _ => return Err(field.unknown()),
                }
            }
        } else {
            path = Some(item.text()?);
        }
        let file = item.host_path(&path.ok_or_else(|| item.invalid("needs a `path`"))?)?;
        if is_required || file.exists() {
            let values = require_regular_file(&file).and_then(|()| env_file::read(&file, &item.scope.variables));
            self.env.extend(values.map_err(|error| item.blame(error))?);
        }
        Ok(())
    }

    pub(super) fn note_need(&mut self, capability: Capability, field: &Field) {
        self.needs.push((capability, field.place.clone(), field.name()));
    }

    /// The top-level volumes that the service mounts.
    pub(crate) fn volume_names(&self) -> impl Iterator<Item = &str> {
        self.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Volume(name) => Some(name.as_str()),
            _ => None,
        })
    }
}

/// A name with no value takes that of the project's variable, and is left out if there is none.
pub(super) fn pairs_with_inherited_values(field: &Field) -> Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    for (name, value) in field.pairs()? {
        let value = match value {
            Some(value) => Some(value),
            None => field
                .scope
                .variables
                .pass_on(&name)
                .map_err(|error| field.blame(error))?,
        };
        pairs.extend(value.map(|value| (name, value)));
    }
    Ok(pairs)
}

pub(super) fn read_labels(field: &Field) -> Result<Vec<(String, String)>> {
    let labels = field.pairs()?;
    // sandkit finds caches, workspaces and owners by such labels.
    if labels.iter().any(|(key, _)| key.starts_with("sandkit.")) {
        return Err(field.invalid("cannot start with `sandkit.`"));
    }
    Ok(labels
        .into_iter()
        .map(|(key, value)| (key, value.unwrap_or_default()))
        .collect())
}

fn read_restart(field: &Field) -> Result<Restart> {
    let policy = field.keyword()?;
    let max_restarts = policy.strip_prefix("on-failure:").and_then(|count| count.parse().ok());
    Ok(match (policy.as_str(), max_restarts) {
        ("no" | "false" | "", _) => Restart::Never,
        ("always" | "unless-stopped", _) => Restart::Always,
        ("on-failure", _) | (_, Some(0)) => Restart::OnFailure(None),
        (_, Some(count)) => Restart::OnFailure(Some(count)),
        _ => return Err(field.invalid("must be no, always, unless-stopped or on-failure[:COUNT]")),
    })
}
