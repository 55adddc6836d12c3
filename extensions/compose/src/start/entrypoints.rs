//! Starts each service's entry point once its dependencies allow, and waits until all are up.

use futures_util::future::{select_all, try_join_all};
use sandkit_core::internal::not_ready_with_log;
use sandkit_core::{Error, ErrorKind, ImageConfig, Restart, Result, Sandbox, TerminalSize};
use tokio::sync::watch;

use super::sandbox::{blame_service, complete};
use super::settle;
use crate::model::{Condition, Model, Service};
use crate::yaml::invalid;
use crate::{Compose, ComposeEvent};

/// A service on its way up.
struct Member<'a> {
    service: &'a Service,
    sandbox: &'a Sandbox,
    /// The image's configuration, with the service's keys over it.
    config: ImageConfig,
    /// Whether another service waits for this one to exit.
    must_complete: bool,
    /// Whether the project comes up even if this service fails.
    may_fail: bool,
    progress: watch::Sender<Option<Condition>>,
}

/// `sandboxes` are in the model's order.
pub(super) async fn start_all(compose: &Compose, model: &Model, sandboxes: &[Sandbox]) -> Result<()> {
    let members = model
        .services
        .iter()
        .zip(sandboxes)
        .map(|(service, sandbox)| async move {
            Member::new(compose, model, service, sandbox)
                .await
                .map_err(|error| blame_service(service, error))
        });
    let members = try_join_all(members).await?;
    for (name, dependency) in model.services.iter().flat_map(|service| &service.dependencies) {
        let lacks_check = |member: &Member| member.service.name == *name && member.config.health_command().is_none();
        if dependency.condition == Condition::Healthy && members.iter().any(lacks_check) {
            let error = invalid(format!("`service_healthy` needs a health check, and `{name}` has none"));
            return Err(dependency.place.blame(error));
        }
    }
    let bring_up = members.iter().map(|member| async {
        member
            .bring_up(compose, &members)
            .await
            .map_err(|error| blame_service(member.service, error))
    });
    // A service that fails is the cause, rather than another one that waits for it in vain.
    let failures = members
        .iter()
        .map(|member| Box::pin(async move { (member, member.wait_for_failure().await) }));
    let (member, reason) = tokio::select! {
        biased;
        ((member, reason), ..) = select_all(failures) => (member, reason),
        outcome = try_join_all(bring_up) => return outcome.map(drop),
    };
    let error = match reason {
        Ok(reason) => not_ready_with_log(member.sandbox, reason).await,
        Err(error) => error,
    };
    Err(blame_service(member.service, error))
}

impl<'a> Member<'a> {
    async fn new(compose: &Compose, model: &Model, service: &'a Service, sandbox: &'a Sandbox) -> Result<Self> {
        complete(service, sandbox).await?;
        let mut config = sandbox.image_config().await?;
        service.apply_to(&mut config);
        let mut waits = model
            .services
            .iter()
            .filter_map(|other| other.dependencies.get(&service.name));
        let must_complete = waits.any(|dependency| dependency.condition == Condition::Completed);
        let is_side_service = compose
            .harness
            .as_ref()
            .is_some_and(|harness| harness.main_service != service.name);
        Ok(Self {
            may_fail: is_side_service && !must_complete && config.health_command().is_none(),
            service,
            sandbox,
            config,
            must_complete,
            progress: watch::Sender::new(None),
        })
    }

    async fn wait_until(&self, condition: Condition) {
        self.progress
            .subscribe()
            .wait_for(|reached| *reached >= Some(condition))
            .await
            .ok();
    }

    async fn bring_up(&self, compose: &Compose, members: &[Member<'_>]) -> Result<()> {
        let name = &self.service.name;
        for other in members {
            if let Some(dependency) = self.service.dependencies.get(&other.service.name) {
                other.wait_until(dependency.condition).await;
            }
        }
        let has_entrypoint = self.start().await?;
        if !has_entrypoint {
            compose.report(ComposeEvent::Notice(&format!(
                "`{name}` has no command, so its sandbox only waits"
            )));
        }
        compose.report(ComposeEvent::Started(name));
        self.progress.send_replace(Some(Condition::Started));

        let is_awaited_healthy = |other: &Member| {
            other
                .service
                .dependencies
                .get(name)
                .is_some_and(|wait| wait.condition == Condition::Healthy)
        };
        let checks_health =
            self.config.health_command().is_some() && (!self.must_complete || members.iter().any(is_awaited_healthy));
        if checks_health {
            self.sandbox.wait_healthy(&self.config).await?;
            compose.report(ComposeEvent::Healthy(name));
            self.progress.send_replace(Some(Condition::Healthy));
        }
        if self.must_complete {
            if has_entrypoint && !self.sandbox.entrypoint().wait().await?.outcome.success() {
                // `wait_for_failure` reports this.
                return std::future::pending().await;
            }
            compose.report(ComposeEvent::Completed(name));
            self.progress.send_replace(Some(Condition::Completed));
        } else if has_entrypoint && !checks_health {
            match settle::wait(self.sandbox, &self.config).await {
                Err(error) if self.may_fail && error.kind() == ErrorKind::NotReady => {
                    compose.report(ComposeEvent::Notice(&format!(
                        "the service `{name}` has failed: {error}"
                    )));
                }
                settled => settled?,
            }
        }
        Ok(())
    }

    /// Returns false if neither the image nor the service has a command.
    async fn start(&self) -> Result<bool> {
        let Some(mut command) = self.config.start_command() else {
            return Ok(false);
        };
        if self.service.has_terminal {
            command = command.terminal(TerminalSize::default());
        }
        if self.service.has_open_stdin {
            command = command.open_stdin();
        }
        if self.must_complete && self.service.restart == Restart::Always {
            return Err(invalid(
                "it always restarts, so it can never complete as another service needs it to",
            ));
        }
        self.sandbox
            .start_entrypoint(command, self.service.restart)
            .await
            .map(|_| true)
    }

    /// Returns the reason once the entry point has ended with anything but the code 0.
    async fn wait_for_failure(&self) -> Result<String, Error> {
        self.wait_until(Condition::Started).await;
        if self.config.start_command().is_some() && !self.may_fail {
            let outcome = self.sandbox.entrypoint().wait().await?.outcome;
            if !outcome.success() {
                return Ok(format!("it {outcome}"));
            }
        }
        std::future::pending().await
    }
}
