//! Runs a task's project with `docker` commands.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use futures_util::future::try_join_all;
use sandkit_compose::harness::{Condition, ServiceDescription};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, HealthTest, ImageConfig, Mount, Network, Result};
use tokio::sync::watch;

use super::arguments::{build_options, run_options};
use super::leftovers::{Kind, Leftovers};
use super::program::{docker, output_within, stdout_of};
use super::vetting::vet;
use super::{DockerCli, read_image_config};
use crate::report::Phase;
use crate::tasks::PhaseClock;
use crate::tasks::folder::definition::Script;
use crate::tasks::folder::project::Project;
use crate::tasks::folder::runner::{Runner, ScriptOutput, wait_until_healthy};
use crate::{check_failed, temp_folder_error};

/// Without the second option, the host would have an address on the network, and answer there.
const CLOSED_NETWORK_OPTIONS: [&str; 2] = ["--internal", "--opt=com.docker.network.bridge.inhibit_ipv4=true"];
const DEFAULT_HEALTH_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct DockerRunner<'a> {
    client: &'a DockerCli,
    /// Starts the name of each container, network, volume and image.
    prefix: String,
    services: Vec<ServiceDescription>,
    main_container: String,
    /// Each service's image, and that image's configuration under the service's keys. Read once, at the first start.
    images: BTreeMap<String, (String, ImageConfig)>,
    leftovers: Leftovers,
    caveats: Vec<String>,
}

impl<'a> DockerRunner<'a> {
    pub(super) fn new(client: &'a DockerCli, project: &Project<'_>, services: Vec<ServiceDescription>) -> Self {
        Self {
            client,
            prefix: project.name.clone(),
            services,
            main_container: format!("{}-{}", project.name, project.task.environment.main_service),
            images: BTreeMap::new(),
            leftovers: Leftovers::new(),
            caveats: Vec::new(),
        }
    }

    /// A task's own names never reach the engine, where they could name something of the user's.
    fn private_name(&self, name: &str) -> String {
        format!("{}-{name}", self.prefix)
    }

    fn built_image_name(&self, service: &ServiceDescription) -> String {
        format!("localhost/{}:{}", self.prefix, service.name())
    }

    /// The image that `service` runs, which another service may have built.
    fn image_of(&self, service: &ServiceDescription) -> String {
        let builds_it = |other: &&ServiceDescription| other.build().is_some() && other.image() == service.image();
        match service.build() {
            Some(_) => self.built_image_name(service),
            None => match self.services.iter().find(builds_it) {
                Some(builder) => self.built_image_name(builder),
                None => service.image().unwrap_or_default().to_owned(),
            },
        }
    }

    async fn build(&self, service: &ServiceDescription, network: &Network, is_cold: bool) -> Result<()> {
        let Some(build) = service.build() else { return Ok(()) };
        let name = self.built_image_name(service);
        let own_cache_mounts = format!("--build-arg=BUILDKIT_CACHE_MOUNT_NS={}", self.prefix);
        self.leftovers.add(Kind::Image, &name);
        let mut command = docker([
            "build",
            "--quiet",
            "--force-rm",
            "--tag",
            &name,
            &own_cache_mounts,
            "--file",
        ]);
        command
            .arg(&build.dockerfile)
            .args(build_options(build, network, is_cold))
            .arg(&build.context);
        stdout_of(command.env("DOCKER_BUILDKIT", if self.client.has_buildkit { "1" } else { "0" })).await?;
        Ok(())
    }

    async fn read_images(&mut self) -> Result<()> {
        for service in &self.services {
            if !self.images.contains_key(service.name()) {
                let image = self.image_of(service);
                let mut config = read_image_config(&image).await?;
                service.apply_to(&mut config);
                self.images.insert(service.name().into(), (image, config));
            }
        }
        Ok(())
    }

    /// A lone service does without a network of its own, which takes Docker long to make.
    async fn create_networks(&self) -> Result<()> {
        if self.services.len() == 1 {
            return Ok(());
        }
        let mut created = BTreeSet::new();
        for service in &self.services {
            for network in service.networks.iter().filter(|network| created.insert(&network.name)) {
                let name = self.private_name(&network.name);
                let is_closed = network.is_internal || service.spec.get_network() == Network::None;
                let options = if is_closed { &CLOSED_NETWORK_OPTIONS[..] } else { &[] };
                self.leftovers.add(Kind::Network, &name);
                stdout_of(docker(["network", "create"]).args(options).arg(&name)).await?;
            }
        }
        Ok(())
    }

    fn network_options(&self, service: &ServiceDescription) -> Vec<String> {
        let is_closed = service.spec.get_network() == Network::None;
        let Some(first) = service.networks.first().filter(|_| self.services.len() > 1) else {
            let own_names = service.networks.iter().flat_map(|network| &network.aliases);
            let own_hosts = own_names.map(|name| format!("--add-host={name}:127.0.0.1"));
            return own_hosts.chain(is_closed.then(|| "--network=none".into())).collect();
        };
        let mut options = vec![format!("--network={}", self.private_name(&first.name))];
        options.extend(first.aliases.iter().map(|alias| format!("--network-alias={alias}")));
        // An older engine passes DNS queries on even from an internal network.
        options.extend(is_closed.then(|| "--dns=127.0.0.1".into()));
        options
    }

    async fn start_container(&self, service: &ServiceDescription) -> Result<()> {
        let name = self.private_name(service.name());
        let (image, config) = &self.images[service.name()];
        for mount in service.spec.get_mounts() {
            self.prepare_mount(mount)?;
        }
        // `docker run` takes only one network.
        let other_networks = service
            .networks
            .get(1..)
            .filter(|_| self.services.len() > 1)
            .unwrap_or_default();
        let subcommand: &[&str] = if other_networks.is_empty() {
            &["run", "--detach"]
        } else {
            &["create"]
        };
        let mut command = docker(subcommand);
        command.args(["--pull=never", "--no-healthcheck", "--name", &name]);
        command.args(self.network_options(service));
        command.args(run_options(service, |volume| self.private_name(volume)));
        let mut argv = config.entrypoint.iter().chain(&config.command);
        command.args(argv.next().map(|program| format!("--entrypoint={program}")));
        self.leftovers.add(Kind::Container, &name);
        stdout_of(command.arg(image).args(argv)).await?;
        for network in other_networks {
            let mut connect = docker(["network", "connect"]);
            connect.args(network.aliases.iter().map(|alias| format!("--alias={alias}")));
            stdout_of(connect.args([&self.private_name(&network.name), &name])).await?;
        }
        if !other_networks.is_empty() {
            stdout_of(&mut docker(["start", &name])).await?;
        }
        Ok(())
    }

    fn prepare_mount(&self, mount: &Mount) -> Result<()> {
        if let Some(volume) = mount.get_volume() {
            self.leftovers.add(Kind::Volume, &self.private_name(volume));
        } else if mount.is_host_path() && !mount.host().exists() {
            std::fs::create_dir_all(mount.host()).map_err(temp_folder_error)?;
        }
        Ok(())
    }

    /// Starts `service` once its dependencies allow. `progress` has each service's state, in the services' order.
    async fn bring_up(&self, index: usize, progress: &[watch::Sender<Option<Condition>>]) -> Result<()> {
        let service = &self.services[index];
        for (other, state) in self.services.iter().zip(progress) {
            if let Some(condition) = service.dependency_on(other.name()) {
                state
                    .subscribe()
                    .wait_for(|reached| *reached >= Some(condition))
                    .await
                    .ok();
            }
        }
        self.start_container(service).await?;
        progress[index].send_replace(Some(Condition::Started));
        let mut waits = self
            .services
            .iter()
            .filter_map(|other| other.dependency_on(service.name()));
        let reached = if waits.any(|condition| condition == Condition::Completed) {
            let code = stdout_of(&mut docker(["wait", &self.private_name(service.name())])).await?;
            if code != "0" {
                return Err(check_failed(format!("it exited with code {code}")));
            }
            Condition::Completed
        } else {
            self.wait_for_health(service).await?;
            Condition::Healthy
        };
        progress[index].send_replace(Some(reached));
        Ok(())
    }

    async fn wait_for_health(&self, service: &ServiceDescription) -> Result<()> {
        let (_, config) = &self.images[service.name()];
        let Some(check) = &config.health_check else {
            return Ok(());
        };
        let argv = match &check.test {
            HealthTest::Program(argv) => argv.clone(),
            HealthTest::ShellLine(line) => config.shell_argv(line),
            _ => return Ok(()),
        };
        let name = self.private_name(service.name());
        let timeout = check.timeout.unwrap_or(DEFAULT_HEALTH_TIMEOUT);
        wait_until_healthy(check, || async {
            output_within(docker(["exec", &name]).args(&argv), timeout).await
        })
        .await
    }
}

#[async_trait]
impl Runner for DockerRunner<'_> {
    async fn fetch_images(&mut self, _: &Project<'_>) -> Result<()> {
        for image in vet(&self.services).await? {
            self.caveats.extend(self.client.fetch_image(&image).await?);
        }
        Ok(())
    }

    async fn start(&mut self, project: &Project<'_>, is_cold: bool, clock: &mut PhaseClock) -> Result<()> {
        let network = &project.harness().build_network;
        try_join_all(
            self.services
                .iter()
                .map(|service| self.build(service, network, is_cold)),
        )
        .await?;
        self.read_images().await?;
        clock.end_phase(Phase::Build);

        self.create_networks().await?;
        let progress = Vec::from_iter(self.services.iter().map(|_| watch::Sender::new(None)));
        let (runner, progress) = (&*self, &progress);
        let bring_up = runner.services.iter().enumerate().map(|(index, service)| async move {
            let blame = |error: Error| error.with_context(format_args!("the service `{}`", service.name()));
            runner.bring_up(index, progress).await.map_err(blame)
        });
        try_join_all(bring_up).await.map(drop)
    }

    async fn upload(&self, folder: &Path, guest_folder: &str) -> Result<()> {
        let target = format!("{}:{guest_folder}", self.main_container);
        stdout_of(docker(["cp"]).arg(folder.join(".")).arg(target))
            .await
            .map(drop)
    }

    async fn run(&self, script: &Script) -> Result<ScriptOutput> {
        let mut command = docker(["exec"]);
        command.args(script.user.iter().map(|user| format!("--user={user}")));
        command.args(script.env.iter().map(|(name, value)| format!("--env={name}={value}")));
        output_within(
            command.args([&self.main_container, "sh", "-c", &script.line]),
            script.timeout,
        )
        .await
    }

    async fn tear_down(&mut self) -> Result<()> {
        self.leftovers
            .remove(&[Kind::Container, Kind::Network, Kind::Volume])
            .await
    }

    async fn remove_builds(&mut self) -> Result<()> {
        self.leftovers.remove(&[Kind::Image]).await
    }

    fn take_caveats(&mut self, _: bool) -> Vec<String> {
        std::mem::take(&mut self.caveats)
    }
}
