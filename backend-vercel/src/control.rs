//! Sandboxes and snapshots on Vercel's control plane. A sandbox of sandkit's has one session, and is never resumed.
//!
//! A snapshot has no name on Vercel. sandkit takes each snapshot of a *scratch VM*: an idle VM with a copy of the
//! sandbox's files. That VM is kept as a stopped sandbox, which has the snapshot's name and holds the snapshot's id in
//! a tag.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, future};
use reqwest::Method;
use sandkit_core::driver::async_trait;
use sandkit_core::internal::{none_if_not_found, pages};
use sandkit_core::{Caveat, Error, ErrorKind, Result, SnapshotKind, Spec, Streamed};
use sandkit_remote::http::{RetryPolicy, ServerClock, path_segment, poll_until};
use sandkit_remote::snapshots::{self, StoredSnapshot};
use sandkit_remote::vendor::{FirewallPolicy, Labels, NewVm, ProcessApi, Vendor, Vm, VmSource, VmSummary};
use sandkit_support::LogFailure;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::api::{Api, vendor_error};
use crate::commands::Commands;
use crate::wire::{Sandbox, SandboxDetail, encode_firewall, encode_tags};

/// The tag in which a stopped scratch VM holds its snapshot's id.
const SNAPSHOT_TAG: &str = "sandkit-snapshot";
/// What the names of sandkit's VMs have in common: a random name starts with `sk`, and a snapshot's with `sandkit`.
const VM_NAME_PREFIX: &str = "s";
/// The shortest time that sandkit asks for. A shorter extension is not worth a request.
const MIN_DURATION: Duration = Duration::from_secs(1);

impl Api {
    /// The sandbox `name` in any state, with the clock by which its times are given.
    async fn get_sandbox(&self, name: &str) -> Result<Option<(SandboxDetail, ServerClock)>> {
        let request = self.sandbox_request(Method::GET, name).query(&[("resume", "false")]);
        let sent = self.send(request, self.timeout, RetryPolicy::Idempotent).await;
        let Some(response) = none_if_not_found(sent)? else {
            return Ok(None);
        };
        let clock = ServerClock::of(&response);
        let detail = self.http.read_json(response, self.timeout).await?;
        Ok(Some((detail, clock)))
    }

    /// The new VM if it runs, `None` while it starts, and an error if it will never run.
    async fn check_started(&self, name: &str) -> Result<Option<Vm>> {
        match self.get_sandbox(name).await? {
            Some((detail, clock)) if !detail.sandbox.has_stopped() => detail.into_running_vm(clock),
            _ => Err(Error::new(ErrorKind::Other, "the sandbox stopped before it was ready")),
        }
    }

    fn list_sandboxes(&self, name_prefix: String) -> Streamed<Sandbox> {
        #[derive(Deserialize)]
        struct Page {
            sandboxes: Vec<Sandbox>,
            pagination: Option<Pagination>,
        }
        #[derive(Deserialize)]
        struct Pagination {
            next: Option<String>,
        }
        let api = self.clone();
        pages(move |cursor| {
            let query = [
                ("project", &*api.credentials.project),
                ("sortBy", "name"),
                ("namePrefix", &name_prefix),
            ];
            let request = api
                .request(Method::GET, "/v2/sandboxes")
                .query(&query)
                .query(&[("cursor", cursor)]);
            let api = api.clone();
            async move {
                let page: Page = api.fetch(request, RetryPolicy::Idempotent).await?;
                Ok((page.sandboxes, page.pagination.and_then(|pagination| pagination.next)))
            }
        })
    }

    fn create_body(&self, new_vm: &NewVm) -> Value {
        let mut body = json!({
            "projectId": self.credentials.project,
            "name": new_vm.name,
            "timeout": new_vm.time_to_live.max(MIN_DURATION).as_millis(),
            "tags": encode_tags(&new_vm.labels),
            "networkPolicy": encode_firewall(&new_vm.firewall),
            // A persistent sandbox is saved when it stops, and could be resumed after its end.
            "persistent": false,
        });
        if let Some(region) = &self.region {
            body["region"] = json!(region);
        }
        if let Some(cpus) = new_vm.size.whole_cpus() {
            body["resources"] = json!({"vcpus": cpus});
        }
        match &new_vm.source {
            VmSource::DefaultImage => {}
            VmSource::Image(image) => body["image"] = json!(image),
            VmSource::Snapshot(id) => body["source"] = json!({"type": "snapshot", "snapshotId": id}),
        }
        body
    }

    async fn replace_tags(&self, name: &str, labels: &Labels) -> Result<()> {
        let body = json!({"tags": encode_tags(labels)});
        let request = self.sandbox_request(Method::PATCH, name).json(&body);
        self.fetch::<IgnoredAny>(request, RetryPolicy::Idempotent).await?;
        Ok(())
    }
}

#[async_trait]
impl Vendor for Api {
    async fn adapt_spec(&self, spec: Spec) -> (Spec, Vec<Caveat>) {
        let caveat = self.credentials.caveat_for(spec.get_lifetime());
        (spec, Vec::from_iter(caveat))
    }

    async fn create_vm(&self, new_vm: NewVm) -> Result<Vm> {
        let name = &new_vm.name;
        let request = self
            .request(Method::POST, "/v3/sandboxes")
            .json(&self.create_body(&new_vm));
        let http = self.http.without_rate_limit_retries();
        let sending = http.send_checked(request, self.long_timeout(), RetryPolicy::Idempotent, vendor_error);
        // The first attempt that arrives takes the name, so a retry cannot create a second sandbox. The retry fails
        // instead, which is why a failure counts only if no sandbox has the name.
        if let Err(error) = sending.await
            && !matches!(self.get_sandbox(name).await, Ok(Some(_)))
        {
            if matches!(new_vm.source, VmSource::Image(_)) && error.kind() == ErrorKind::NotFound {
                return Err(Error::new(ErrorKind::ImageNotFound, error.message()));
            }
            return Err(error);
        }
        let running_vm = poll_until("the sandbox to start", self.long_timeout(), || self.check_started(name)).await;
        if running_vm.is_err() {
            self.delete_vm(name)
                .await
                .log_failure("delete the sandbox that did not start");
        }
        running_vm
    }

    async fn get_vm(&self, id: &str) -> Result<Option<Vm>> {
        match self.get_sandbox(id).await? {
            Some((detail, clock)) => detail.into_running_vm(clock),
            None => Ok(None),
        }
    }

    fn list_vms(&self, _: &Labels) -> Streamed<VmSummary> {
        let summarise = |sandbox: Sandbox| VmSummary {
            labels: sandbox.labels(),
            has_stopped: sandbox.has_stopped(),
            id: sandbox.name,
            vm: None,
        };
        self.list_sandboxes(VM_NAME_PREFIX.into()).map_ok(summarise).boxed()
    }

    /// Vercel can only postpone a deadline, and each request adds a duration to the current deadline.
    async fn set_deadline(&self, vm: &Vm, deadline: SystemTime) -> Result<()> {
        let current_deadline = vm.deadline.unwrap_or_else(SystemTime::now);
        let extension = deadline.duration_since(current_deadline).unwrap_or_default();
        if extension < MIN_DURATION {
            return Ok(());
        }
        let request = self
            .session_request(Method::POST, &vm.endpoint, "extend-timeout")
            .json(&json!({"duration": extension.as_millis()}));
        self.fetch::<IgnoredAny>(request, RetryPolicy::NonIdempotent).await?;
        Ok(())
    }

    async fn set_labels(&self, vm: &Vm) -> Result<()> {
        self.replace_tags(&vm.id, &vm.labels).await
    }

    async fn set_firewall(&self, vm: &Vm, policy: &FirewallPolicy) -> Result<()> {
        let request = self
            .session_request(Method::POST, &vm.endpoint, "network-policy")
            .json(&encode_firewall(policy));
        self.fetch::<IgnoredAny>(request, RetryPolicy::Idempotent).await?;
        Ok(())
    }

    async fn delete_vm(&self, id: &str) -> Result<()> {
        let mut request = self.sandbox_request(Method::DELETE, id);
        // Without the scratch VM that names it, a snapshot could never be found again.
        if id.starts_with(snapshots::NAME_PREFIX) {
            request = request.query(&[("deleteOrphanSnapshots", "true")]);
        }
        none_if_not_found(self.send(request, self.long_timeout(), RetryPolicy::Idempotent).await)?;
        Ok(())
    }

    fn process_api(&self, vm: &Vm) -> Arc<dyn ProcessApi> {
        Arc::new(Commands::new(self.clone(), vm.endpoint.clone()))
    }

    async fn save_snapshot(&self, vm: &Vm, _name: &str, _: SnapshotKind) -> Result<()> {
        #[derive(Deserialize)]
        struct SnapshotResponse {
            snapshot: Snapshot,
        }
        #[derive(Deserialize)]
        struct Snapshot {
            id: String,
            status: String,
        }
        let never_expire = json!({"expiration": 0});
        let request = self
            .session_request(Method::POST, &vm.endpoint, "snapshot")
            .json(&never_expire);
        let response = self
            .send(request, self.long_timeout(), RetryPolicy::IfUnavailable)
            .await?;
        let SnapshotResponse { snapshot } = self.http.read_json(response, self.timeout).await?;
        if snapshot.status != "created" {
            let status = self.http.sanitize(&snapshot.status);
            return Err(Error::new(ErrorKind::Other, format!("the snapshot is {status}")));
        }
        // This also removes sandkit's own label, so that garbage collection leaves the stopped VM alone.
        let labels = Labels::from([(SNAPSHOT_TAG.into(), snapshot.id)]);
        self.replace_tags(&vm.id, &labels).await
    }

    fn list_snapshots(&self, name_hint: Option<String>) -> Streamed<StoredSnapshot> {
        let name_prefix = name_hint.unwrap_or_else(|| snapshots::NAME_PREFIX.into());
        let snapshot_of = |sandbox: Sandbox| {
            let service_id = sandbox.labels().remove(SNAPSHOT_TAG)?;
            Some(StoredSnapshot {
                name: sandbox.name,
                service_id,
            })
        };
        let sandboxes = self.list_sandboxes(name_prefix);
        sandboxes
            .try_filter_map(move |sandbox| future::ok(snapshot_of(sandbox)))
            .boxed()
    }

    async fn delete_snapshot(&self, snapshot: &StoredSnapshot) -> Result<bool> {
        let path = format!("/v2/sandboxes/snapshots/{}", path_segment(&snapshot.service_id)?);
        let request = self.request(Method::DELETE, &path);
        none_if_not_found(self.send(request, self.timeout, RetryPolicy::Idempotent).await)?;
        self.delete_vm(path_segment(&snapshot.name)?).await?;
        Ok(true)
    }
}
