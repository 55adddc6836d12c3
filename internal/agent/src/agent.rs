//! The agent's state, and how it is set up. `dispatch` has the methods that serve clients.

use std::fs::File;
use std::io;
use std::rc::Rc;
use std::time::SystemTime;

use rustix::thread::CapabilitySet;
use sandkit_linux::{FreezeMethod, context};
use sandkit_protocol::config::{AgentConfig, DEFAULT_HOSTNAME};
use sandkit_protocol::layer::LayerFolders;
use sandkit_protocol::wire::{Failure, Key};
use tokio::sync::Notify;

use crate::compat::{CgroupTracker, preload};
use crate::egress::Egress;
use crate::environment::Environment;
use crate::exit_conditions::ExitConditions;
use crate::files::WatchedTrees;
use crate::freeze::FreezeControl;
use crate::idle::IdleWatch;
use crate::link::Link;
use crate::process::{OomWatch, Processes};
use crate::users::User;
use crate::volumes::Volumes;
use crate::{confine, memory, system};

pub(crate) struct Agent {
    pub(crate) key: Key,
    /// An error if the sandbox could not be set up. The agent still serves, so that its client learns the reason.
    pub(crate) environment: Result<Environment, Failure>,
    pub(crate) processes: Rc<Processes>,
    pub(crate) freeze: Rc<FreezeControl>,
    pub(crate) idle: Rc<IdleWatch>,
    pub(crate) egress: Rc<Egress>,
    pub(crate) link: Rc<Link>,
    pub(crate) watched_trees: WatchedTrees,
    /// `None` when a keeper decides the sandbox's end.
    pub(crate) exit_conditions: Option<Rc<ExitConditions>>,
    /// Notified after each request, to have the agent's free memory returned to the kernel.
    pub(crate) trim_memory: Rc<Notify>,
    pub(crate) started_at: SystemTime,
    /// See [`RuntimeOptions::layer_folders`].
    pub(crate) layer_folders: Option<LayerFolders>,
    /// See [`RuntimeOptions::volumes`].
    pub(crate) volumes: Rc<Volumes>,
}

/// What differs between the runtimes in which the agent runs.
pub(crate) struct RuntimeOptions {
    /// The cgroup file that counts this sandbox's OOM kills.
    pub(crate) oom_counter: Option<File>,
    pub(crate) exit_conditions: Option<Rc<ExitConditions>>,
    /// The sandbox's overlay, where only the agent can read it.
    pub(crate) layer_folders: Option<LayerFolders>,
    /// The image's `VOLUME` folders, where the runtime mounts something on them.
    pub(crate) volumes: Volumes,
    /// Capabilities that the agent keeps, and no command gets.
    pub(crate) agent_capabilities: CapabilitySet,
}

impl Default for RuntimeOptions {
    fn default() -> Self {
        Self {
            oom_counter: None,
            exit_conditions: None,
            layer_folders: None,
            volumes: Volumes::default(),
            agent_capabilities: CapabilitySet::empty(),
        }
    }
}

impl Agent {
    /// Confines this process and sets the sandbox up.
    ///
    /// `earlier_setup` is the result of the entry module's own steps, such as applying a layer.
    pub(crate) fn start(
        config: AgentConfig,
        options: RuntimeOptions,
        earlier_setup: Result<(), Failure>,
    ) -> io::Result<Rc<Self>> {
        let confinement = config.confinement.as_ref();
        if let Some(setup) = config.system_setup() {
            system::set_up(setup)?;
        }
        if confinement.is_some_and(|confinement| confinement.protect_proc_and_devices) {
            confine::protect_proc_and_devices(config.has_single_user())
                .map_err(context("cannot protect the host's files"))?;
        }
        let earlier_setup = earlier_setup.and_then(|()| set_hostname(&config));
        // The OOM watch and the cgroup tracker need privileges that `confine::apply` takes away.
        let oom = OomWatch::new(options.oom_counter);
        let tracker = CgroupTracker::if_needed()?;

        let mut agent_capabilities = options.agent_capabilities;
        let mut freeze_method = FreezeMethod::Signal;
        if confinement.is_some_and(|confinement| confinement.freezes_with_ptrace) {
            agent_capabilities |= CapabilitySet::SYS_PTRACE;
            freeze_method = FreezeMethod::Ptrace;
        }
        confine::apply(confinement, agent_capabilities).map_err(context("cannot confine the sandbox"))?;

        User::join_own_groups();
        let process_limit = confinement.and_then(|confinement| confinement.process_limit);
        if process_limit.is_some() {
            // `RLIMIT_NPROC` does not hold for a process on which this capability is in effect.
            confine::suspend_capability(CapabilitySet::SYS_ADMIN)?;
        }
        let processes = Processes::start(oom, tracker, process_limit)?;
        let freeze = FreezeControl::start(Rc::clone(&processes), freeze_method);
        let idle = IdleWatch::new();
        idle.set_timeout(config.idle_timeout, &processes, &freeze);
        let key = config.key;
        let environment = earlier_setup.and_then(|()| Environment::prepare(config));
        // A failure is ignored: an image with no writable `/etc` has no program that needs the preloaded library.
        preload::install_if_needed().ok();
        let egress = Rc::<Egress>::default();
        Ok(Rc::new(Self {
            key,
            environment,
            freeze,
            idle,
            link: Link::new(Rc::clone(&egress)),
            egress,
            watched_trees: WatchedTrees::default(),
            processes,
            exit_conditions: options.exit_conditions,
            trim_memory: memory::start_trimmer(),
            started_at: SystemTime::now(),
            layer_folders: options.layer_folders,
            volumes: Rc::new(options.volumes),
        }))
    }

    /// The agent for a clone, which is a sandbox restored from this one's memory. It keeps this agent's processes,
    /// and takes new settings.
    pub(crate) async fn for_clone(&self, config: AgentConfig) -> Rc<Self> {
        self.egress.close_proxy().await;
        if let Some(setup) = config.system_setup() {
            // The clone may have another CPU limit. This fails if the source had no limits, and so has no such files.
            system::write_cgroup_values(&setup.cgroups).ok();
        }
        self.freeze.resume();
        self.idle
            .set_timeout(config.idle_timeout, &self.processes, &self.freeze);
        Rc::new(Self {
            key: config.key,
            environment: set_hostname(&config).and_then(|()| Environment::prepare(config)),
            processes: Rc::clone(&self.processes),
            freeze: Rc::clone(&self.freeze),
            idle: Rc::clone(&self.idle),
            egress: Rc::clone(&self.egress),
            link: Rc::clone(&self.link),
            watched_trees: WatchedTrees::default(),
            exit_conditions: None,
            trim_memory: Rc::clone(&self.trim_memory),
            started_at: self.started_at,
            layer_folders: self.layer_folders.clone(),
            volumes: Rc::clone(&self.volumes),
        })
    }
}

/// bwrap and container engines have set the name already. On gVisor and in a VM the agent does, for each clone too.
fn set_hostname(config: &AgentConfig) -> Result<(), Failure> {
    let name = config.hostname.as_deref().unwrap_or(DEFAULT_HOSTNAME).as_bytes();
    if config.confinement.is_some() && rustix::system::uname().nodename().to_bytes() != name {
        confine::with_capability(CapabilitySet::SYS_ADMIN, || Ok(rustix::system::sethostname(name)?))
            .map_err(context("cannot set the host name"))?;
    }
    Ok(())
}
