//! Modal as a `Vendor`. What the framework calls a VM is a sandbox here, and its labels are tags.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, future};
use sandkit_core::driver::async_trait;
use sandkit_core::internal::settings::past_max_lifetime;
use sandkit_core::{Caveat, Error, ErrorKind, Result, SnapshotKind, Spec, Streamed};
use sandkit_modal_protocol::network::{NetworkAccess, NetworkAccessType};
use sandkit_modal_protocol::sandboxes::{Sandbox, SandboxCreateV2Request};
use sandkit_remote::snapshots::StoredSnapshot;
use sandkit_remote::vendor::{FirewallPolicy, Labels, NewVm, ProcessApi, Vendor, Vm, VmSource, VmSummary, expiry_in};
use sandkit_remote::weak_map::WeakMap;
use sandkit_support::LogFailure;

use crate::control::Control;
use crate::processes::Processes;
use crate::router::Router;
use crate::snapshots::OwnClones;
use crate::tags::{self, Record, Tags};
use crate::{SERVICE, images, network, sandboxes, snapshots, specs, watchdog};

/// How long after its expiry a sandbox that still runs is taken to have a watchdog that was stopped.
const OVERDUE_AFTER: Duration = Duration::from_secs(60);

pub(crate) struct ModalVendor {
    control: Arc<Control>,
    /// Modal's own timeout for each sandbox.
    max_lifetime: Duration,
    /// The clients that sandboxes' handles hold, by the sandbox's id, so that a renewal reuses the router's token.
    process_clients: WeakMap<Processes>,
    /// Held while tags are read and written back, since a request replaces all of a sandbox's tags.
    tags_lock: tokio::sync::Mutex<()>,
    clones: OwnClones,
}

impl ModalVendor {
    pub(crate) fn new(control: Control, max_lifetime: Duration) -> Self {
        Self {
            control: Arc::new(control),
            max_lifetime,
            process_clients: WeakMap::default(),
            tags_lock: tokio::sync::Mutex::default(),
            clones: OwnClones::default(),
        }
    }

    fn processes(&self, id: &str) -> Arc<Processes> {
        let create = || Processes::new(Router::new(Arc::clone(&self.control), id.into()));
        self.process_clients.get_or_create(id, create)
    }

    async fn image_id_for(&self, app_id: &str, source: &VmSource) -> Result<String> {
        match source {
            VmSource::DefaultImage => images::pull(&self.control, app_id, SERVICE.default_image).await,
            VmSource::Image(name) => images::pull(&self.control, app_id, name).await,
            VmSource::Snapshot(image_id) => Ok(image_id.clone()),
        }
    }

    async fn stored_firewall(&self, id: &str) -> Result<FirewallPolicy> {
        Ok(sandboxes::get_tags(&self.control, id).await?.record()?.firewall())
    }

    async fn store_firewall(&self, id: &str, firewall: &FirewallPolicy) -> Result<()> {
        let _guard = self.tags_lock.lock().await;
        let current = sandboxes::get_tags(&self.control, id).await?;
        let record = current.record()?.with_firewall(firewall);
        sandboxes::set_tags(&self.control, id, tags::encode(&current.labels, &record)?).await
    }
}

#[async_trait]
impl Vendor for ModalVendor {
    async fn pull(&self, source: &VmSource) -> Result<()> {
        let app_id = self.control.ensure_app().await?;
        self.image_id_for(&app_id, source).await.map(drop)
    }

    async fn create_vm(&self, new_vm: NewVm) -> Result<Vm> {
        let control = &self.control;
        let resources = specs::resources_for(new_vm.size)?;
        let app_id = control.ensure_app().await?;
        let image_id = self.image_id_for(&app_id, &new_vm.source).await?;
        let record = Record::new(self.max_lifetime, &image_id, &resources, &new_vm.firewall);
        let tags = tags::encode(&new_vm.labels, &record)?;
        let definition = Sandbox {
            entrypoint_args: watchdog::command(new_vm.time_to_live),
            image_id,
            resources: Some(resources),
            timeout_secs: self.max_lifetime.as_secs().try_into().unwrap_or(u32::MAX),
            workdir: Some("/".into()),
            name: Some(new_vm.name.clone()),
            // Modal's client sends this beside a policy, which then decides what is allowed.
            network_access: Some(NetworkAccess {
                network_access_type: NetworkAccessType::Open.into(),
            }),
            outbound_policy: Some(network::outbound_policy(&new_vm.firewall)),
        };
        let request = SandboxCreateV2Request {
            app_id,
            definition: Some(definition),
            tags,
        };
        // If Modal creates the sandbox and no reply says so, the watchdog ends it.
        let id = sandboxes::create(control, &new_vm.name, request).await?;
        if let VmSource::Snapshot(image_id) = &new_vm.source {
            self.clones.add(&id, image_id);
        }
        if let Err(error) = sandboxes::wait_until_started(control, &id).await {
            let deleted = self.delete_vm(&id).await;
            deleted.log_failure("delete the sandbox that did not start");
            return Err(error);
        }
        Ok(running_vm(id, new_vm.labels, Some(record)))
    }

    async fn get_vm(&self, id: &str) -> Result<Option<Vm>> {
        let (status, tags) = tokio::join!(
            sandboxes::get_status(&self.control, id),
            sandboxes::get_tags(&self.control, id)
        );
        if status?.is_none_or(|status| sandboxes::is_ending(&status)) {
            return Ok(None);
        }
        Ok(Some(vm_from_tags(id.into(), tags?)))
    }

    /// Modal keeps nothing of a sandbox that has ended, so such a sandbox is left out.
    fn list_vms(&self, _labels: &Labels) -> Streamed<VmSummary> {
        let running =
            sandboxes::list(&self.control).try_filter(|sandbox| future::ready(!sandboxes::has_ended(sandbox)));
        let summaries = running.map_ok(|sandbox| {
            let vm = vm_from_tags(sandbox.id, Tags::decode(sandbox.tags));
            VmSummary {
                id: vm.id.clone(),
                labels: vm.labels.clone(),
                has_stopped: false,
                vm: Some(vm),
            }
        });
        summaries.boxed()
    }

    async fn set_deadline(&self, vm: &Vm, deadline: SystemTime) -> Result<()> {
        // The client that created the sandbox may have had a lower `max_lifetime` than this one.
        if vm.deadline.is_some_and(|modals_timeout| deadline > modals_timeout) {
            return Err(past_max_lifetime());
        }
        watchdog::set_deadline(&self.processes(&vm.id), deadline).await
    }

    async fn set_labels(&self, vm: &Vm) -> Result<()> {
        let _guard = self.tags_lock.lock().await;
        let record = sandboxes::get_tags(&self.control, &vm.id).await?.record()?;
        sandboxes::set_tags(&self.control, &vm.id, tags::encode(&vm.labels, &record)?).await
    }

    /// Modal does not report a policy, so this is the one that sandkit last set.
    async fn get_firewall(&self, vm: &Vm) -> Result<Option<FirewallPolicy>> {
        match &vm.firewall {
            Some(firewall) => Ok(Some(firewall.clone())),
            // Reading the record again gives the error that says what is wrong with it.
            None => self.stored_firewall(&vm.id).await.map(Some),
        }
    }

    async fn set_firewall(&self, vm: &Vm, policy: &FirewallPolicy) -> Result<()> {
        let previous = self.stored_firewall(&vm.id).await?;
        let error = match network::apply(&self.control, &vm.id, policy).await {
            Ok(()) => match self.store_firewall(&vm.id, policy).await {
                Ok(()) => return Ok(()),
                Err(error) => error,
            },
            // With no answer, the policy may be in force.
            Err(error) if matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Protocol) => error,
            Err(refusal) => return Err(refusal),
        };
        // The tag still names the previous policy, so that one must be in force.
        if network::apply(&self.control, &vm.id, &previous).await.is_ok() {
            return Err(error);
        }
        let message = format!(
            "the network may have changed, and `info` still shows the old one: {}",
            error.message()
        );
        Err(Error::new(ErrorKind::OutcomeUnknown, message).with_fix("set the network again"))
    }

    async fn delete_vm(&self, id: &str) -> Result<()> {
        sandboxes::terminate(&self.control, id).await?;
        self.clones.forget(id);
        Ok(())
    }

    fn process_api(&self, vm: &Vm) -> Arc<dyn ProcessApi> {
        self.processes(&vm.id)
    }

    async fn save_snapshot(&self, vm: &Vm, name: &str, _kind: SnapshotKind) -> Result<()> {
        snapshots::save(&self.processes(&vm.id).router, name).await
    }

    fn list_snapshots(&self, name_hint: Option<String>) -> Streamed<StoredSnapshot> {
        snapshots::list(&self.control, name_hint)
    }

    async fn delete_snapshot(&self, snapshot: &StoredSnapshot) -> Result<bool> {
        snapshots::delete(&self.control, &self.clones, snapshot).await
    }

    async fn adapt_spec(&self, spec: Spec) -> (Spec, Vec<Caveat>) {
        let caveats = specs::caveats(&spec);
        (spec, caveats)
    }

    async fn why_ended(&self, id: &str) -> Option<String> {
        let status = sandboxes::get_status(&self.control, id).await.ok()??;
        Some(match status.termination_reason_str.as_str() {
            // The watchdog exits with code 0 at the deadline.
            "exited" => "its lease ran out".into(),
            _ => sandboxes::describe_end(&self.control, &status),
        })
    }

    async fn collect_garbage(&self) -> Result<Vec<String>> {
        let is_overdue = |expiry: SystemTime| expiry.elapsed().is_ok_and(|time| time > OVERDUE_AFTER);
        let running: Vec<_> = self.list_vms(&Labels::new()).try_collect().await?;
        let mut removed = Vec::new();
        for sandbox in running {
            if expiry_in(&sandbox.labels).is_some_and(is_overdue) {
                self.delete_vm(&sandbox.id).await?;
                removed.push(sandbox.id);
            }
        }
        snapshots::delete_unused_images(&self.control, &self.clones).await?;
        Ok(removed)
    }
}

/// A sandbox that sandkit did not create has no record.
fn running_vm(id: String, labels: Labels, record: Option<Record>) -> Vm {
    let mut vm = Vm {
        id,
        labels,
        ..Vm::default()
    };
    if let Some(record) = record {
        vm.deadline = Some(record.ends_by());
        vm.firewall = Some(record.firewall());
        vm.limits = record.limits();
    }
    vm
}

fn vm_from_tags(id: String, tags: Tags) -> Vm {
    let record = tags.record().ok();
    running_vm(id, tags.labels, record)
}
