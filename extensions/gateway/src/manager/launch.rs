//! The steps of starting a sandbox on the backend that clients' sandboxes, pools and trials share.

use std::sync::Arc;
use std::time::Duration;

use sandkit_core::{Capability, Error, ErrorKind, Limits, Result, Sandbox, Spec};
use sandkit_support::LogFailure;

use super::sandbox::LIFETIME_MARGIN;
use super::{BackendSandbox, SandboxManager};
use crate::envd::CommandDescriptor;
use crate::templates::{DEFAULT_USER, StartCommand, Template, TemplateTraits, kept_alive};
use crate::{Gateway, interpreter};

/// The label that holds the id that clients know, for `sandkit ls`.
const ID_LABEL: &str = "sandkit-gateway";

impl SandboxManager {
    /// The spec of a sandbox of `template` whose client has asked for nothing. As on E2B, `sudo` is allowed.
    pub(super) fn template_spec(&self, template: &Template) -> Spec {
        let settings = &self.settings;
        let mut spec = template.image.as_ref().map_or_else(Spec::new, Spec::image);
        for (name, value) in &settings.env {
            spec = spec.env(name, value);
        }
        if settings.supports(Capability::PrivilegeEscalation) {
            spec = spec.allow_privilege_escalation();
        }
        with_limits(spec, &template.traits.size.within(&settings.limits)).network(settings.default_network())
    }

    /// Adds the operator's mounts, which no snapshot passes on, and the label `label`.
    pub(super) fn with_mounts_and_label(&self, spec: Spec, label: &str) -> Spec {
        let spec = self.settings.mounts.iter().cloned().fold(spec, Spec::mount);
        if self.settings.supports(Capability::Labels) {
            spec.label(ID_LABEL, label)
        } else {
            spec
        }
    }

    /// Makes the sandbox of the client's `id` outlive this process, and last a margin past `timeout` seconds.
    pub(super) fn with_gateway_options(&self, spec: Spec, id: &str, timeout: u32) -> Spec {
        let lifetime = Duration::from_secs(timeout.into()) + LIFETIME_MARGIN;
        self.with_mounts_and_label(spec, id).detached().lifetime(lifetime)
    }

    /// Makes a spawned sandbox ready for the client that knows it as `id`. A failure tears the sandbox down, since
    /// nothing else knows of it.
    pub(super) async fn finish_start(
        &self,
        sandbox: Sandbox,
        id: &str,
        start: Option<&StartCommand>,
        commands: Vec<CommandDescriptor>,
    ) -> Result<Arc<BackendSandbox>> {
        let finished = async {
            if let Some(records) = &self.settings.records {
                records.add_alias(id, sandbox.id()).await?;
            }
            if let Some(start) = start {
                start.run(&sandbox).await?;
            }
            BackendSandbox::of(sandbox.clone(), commands).await
        };
        let finished = finished.await;
        if finished.is_err() {
            let torn_down = sandbox.teardown().await;
            torn_down.log_failure("tear down a sandbox that failed to start");
        }
        finished
    }

    /// Starts a sandbox of `template` and its services, and tears the sandbox down.
    pub(crate) async fn try_template(&self, template: &Template) -> Result<()> {
        let spec = self.with_mounts_and_label(self.template_spec(template), "trial");
        let sandbox = with_e2b_user(&self.settings, template, spec, |spec| self.settings.backend.spawn(spec)).await?;
        let started = start_services(sandbox.clone(), template.traits.clone()).await;
        started.and(sandbox.teardown().await)
    }

    /// Tries each of the operator's templates, so that a bad one fails the gateway's start and no client waits for a
    /// download.
    pub(super) async fn check_templates(&self) -> Result<()> {
        for template in self.settings.operator_templates() {
            self.try_template(&template).await?;
        }
        Ok(())
    }
}

/// Runs the template's start command, and starts its interpreter's kernel.
pub(super) async fn start_services(sandbox: Sandbox, traits: TemplateTraits) -> Result<()> {
    if let Some(start) = &traits.start {
        start.run(&sandbox).await?;
    }
    if traits.has_interpreter {
        let backend_sandbox = BackendSandbox::of(sandbox.clone(), Vec::new()).await?;
        let started = kept_alive(&sandbox, interpreter::start_kernel(&backend_sandbox)).await;
        started.map_err(|failure| Error::new(ErrorKind::NotReady, failure.into_message()))?;
    }
    Ok(())
}

/// Calls `start` with `spec`, set to run as E2B's user if the backend and the image allow. A template that a client
/// has built has chosen its own user.
pub(super) async fn with_e2b_user<T, F: Future<Output = Result<T>>>(
    settings: &Gateway,
    template: &Template,
    spec: Spec,
    start: impl Fn(Spec) -> F,
) -> Result<T> {
    if template.builder.is_none() && settings.supports(Capability::User) {
        match start(spec.clone().user(DEFAULT_USER)).await {
            // The image has no such user.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {}
            started => return started,
        }
    }
    start(spec).await
}

pub(super) fn with_limits(spec: Spec, limits: &Limits) -> Spec {
    let spec = limits.memory.into_iter().fold(spec, Spec::memory);
    let spec = limits.cpus.into_iter().fold(spec, Spec::cpus);
    let spec = limits.pids.into_iter().fold(spec, Spec::pids);
    limits.disk.into_iter().fold(spec, Spec::disk)
}
