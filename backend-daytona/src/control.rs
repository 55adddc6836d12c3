//! Sandboxes and snapshots on Daytona's control plane.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, future};
use reqwest::Method;
use sandkit_core::driver::async_trait;
use sandkit_core::internal::none_if_not_found;
use sandkit_core::{ByteSize, Error, ErrorKind, Limits, Result, SnapshotKind, Spec, Streamed};
use sandkit_remote::http::{RetryPolicy, path_segment, poll_until};
use sandkit_remote::lease::seconds_until;
use sandkit_remote::settings::long_timeout;
use sandkit_remote::snapshots::StoredSnapshot;
use sandkit_remote::vendor::{FirewallPolicy, Labels, NewVm, ProcessApi, Vendor, Vm, VmSource, VmSummary};
use sandkit_support::LogFailure;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::api::Api;
use crate::network;
use crate::toolbox::Toolbox;

/// The label that Daytona keeps for itself.
const RESERVED_LABEL: &str = "name";
/// The least time that a new sandbox gets to start and become usable.
const MIN_TIME_TO_LIVE: Duration = Duration::from_secs(60);
const VCPUS_PER_CORE: f64 = 2.0;
const MEBIBYTE: u64 = 1 << 20;

#[derive(Deserialize)]
struct Sandbox {
    id: String,
    status: String,
    error: Option<String>,
    labels: Option<Labels>,
    toolbox_proxy_url: Option<String>,
    #[serde(default)]
    image: Value,
    cores_max: Option<f64>,
    memory_max_mib: Option<u64>,
    disk_max_mib: Option<u64>,
}

impl Sandbox {
    fn has_stopped(&self) -> bool {
        matches!(self.status.as_str(), "stopped" | "failed" | "lost")
    }

    fn is_deleted(&self) -> bool {
        matches!(self.status.as_str(), "deleting" | "deleted")
    }

    /// `None` unless the sandbox runs.
    fn into_running_vm(self) -> Option<Vm> {
        if self.status != "running" {
            return None;
        }
        let mut labels = self.labels.unwrap_or_default();
        labels.remove(RESERVED_LABEL);
        let from_mebibytes = |size: u64| ByteSize::bytes(size.saturating_mul(MEBIBYTE));
        let mut limits = Limits::default();
        limits.cpus = self.cores_max.map(|cores| cores * VCPUS_PER_CORE);
        limits.memory = self.memory_max_mib.map(from_mebibytes);
        limits.disk = self.disk_max_mib.map(from_mebibytes);
        Some(Vm {
            id: self.id,
            endpoint: self.toolbox_proxy_url.unwrap_or_default(),
            labels,
            image: self.image["id"].as_str().map(Into::into),
            limits,
            ..Vm::default()
        })
    }
}

/// The response to a request that creates a sandbox or a snapshot.
#[derive(Deserialize)]
struct Created {
    id: String,
}

#[derive(Deserialize)]
struct Snapshot {
    id: String,
    name: String,
    status: String,
    error: Option<String>,
}

impl Api {
    /// The sandbox `id` in any state.
    async fn get_sandbox(&self, id: &str) -> Result<Option<Sandbox>> {
        match self.fetch(self.request(Method::GET, &format!("/sandboxes/{id}"))).await {
            // Daytona refuses an id that does not have the form of its own.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(None),
            sandbox => none_if_not_found(sandbox),
        }
    }

    /// Asks for a sandbox, and returns its id. The idempotency key makes every attempt return the same sandbox.
    async fn request_sandbox(&self, new_vm: &NewVm) -> Result<String> {
        let (path, body) = create_request(new_vm, self.timeout);
        let request = || {
            self.request(Method::POST, path)
                .header("idempotency-key", new_vm.idempotency_key())
                .json(&body)
        };
        let mut creating = self.clone();
        creating.http = self.http.without_rate_limit_retries();
        let response = creating.send(request(), RetryPolicy::Idempotent).await?;
        let Created { id } = match self.read_json(response).await {
            Ok(created) => created,
            Err(_) => {
                tracing::debug!(
                    cause = "the response's body was unreadable",
                    "asking again for the new sandbox"
                );
                self.fetch(request()).await?
            }
        };
        Ok(id)
    }

    /// Waits until a new sandbox runs with `firewall` in force.
    async fn wait_until_ready(&self, id: &str, firewall: &FirewallPolicy) -> Result<Vm> {
        let vm = poll_until("the sandbox to start", self.long_timeout(), || self.check_started(id)).await?;
        // The request that starts from a snapshot cannot carry a policy. No command runs in the sandbox before this.
        network::set_firewall(self, id, firewall).await?;
        Ok(vm)
    }

    /// The new VM if it runs, `None` while it starts, and an error if it will never run.
    async fn check_started(&self, id: &str) -> Result<Option<Vm>> {
        let cause = match self.get_sandbox(id).await? {
            None => "it was deleted".into(),
            Some(sandbox) if sandbox.has_stopped() || sandbox.is_deleted() => sandbox.error.unwrap_or(sandbox.status),
            Some(sandbox) => return Ok(sandbox.into_running_vm()),
        };
        let message = format!("the sandbox did not start: {}", self.http.sanitize(&cause));
        Err(Error::new(ErrorKind::Other, message))
    }

    /// One attempt to delete a sandbox. `None` asks for another attempt.
    async fn try_delete(&self, id: &str) -> Result<Option<()>> {
        let request = self.request(Method::DELETE, &format!("/sandboxes/{id}"));
        match none_if_not_found(self.send(request, RetryPolicy::Idempotent).await) {
            Ok(_) => Ok(Some(())),
            // Status 409: the sandbox is changing state, possibly because it is already being deleted.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => match self.get_sandbox(id).await? {
                Some(sandbox) if !sandbox.is_deleted() => Ok(None),
                _ => Ok(Some(())),
            },
            Err(error) => Err(error),
        }
    }

    /// `None` while the snapshot is still being saved.
    async fn check_snapshot_ready(&self, id: &str) -> Result<Option<()>> {
        let snapshot: Snapshot = self
            .fetch(self.request(Method::GET, &format!("/snapshots/{id}")))
            .await?;
        match snapshot.status.as_str() {
            "ready" => Ok(Some(())),
            "failed" => {
                let cause = self.http.sanitize(&snapshot.error.unwrap_or_default());
                Err(Error::new(ErrorKind::Other, format!("the snapshot failed: {cause}")))
            }
            _ => Ok(None),
        }
    }
}

/// What only Daytona refuses in a spec.
pub(crate) fn refusals(spec: &Spec) -> Vec<Error> {
    if !spec.get_labels().contains_key(RESERVED_LABEL) {
        return Vec::new();
    }
    vec![Error::new(ErrorKind::InvalidInput, "the label `name` is Daytona's own")]
}

/// The path and body of the request that creates `new_vm`.
fn create_request(new_vm: &NewVm, request_timeout: Duration) -> (&'static str, Value) {
    // The countdown starts at the creation, and nothing renews it while the sandbox waits for a machine.
    let first_timeout = long_timeout(request_timeout) + new_vm.time_to_live.max(MIN_TIME_TO_LIVE);
    let mut body = json!({
        "labels": new_vm.labels,
        // Spelled out, since a project's defaults could stop an idle sandbox, or keep it after its deadline.
        "lifecycle_policy": {
            "timeout_seconds": first_timeout.as_secs(),
            "on_timeout": "delete",
            "idle_expiry_seconds": -1,
        },
        "create_timeout_seconds": long_timeout(request_timeout).as_secs(),
        "wait_seconds": request_timeout.as_secs() / 2,
    });
    if let VmSource::Snapshot(id) = &new_vm.source {
        body["snapshot"] = json!(id);
        return ("/sandboxes/from-snapshot", body);
    }
    body["network_policy"] = network::encode_firewall(&new_vm.firewall);
    if let VmSource::Image(image) = &new_vm.source {
        body["image"] = json!(image);
    }
    // Daytona has a reserved amount and a maximum. Only a reserved amount is sure to be there.
    if let Some(cpus) = new_vm.size.cpus {
        body["cpu"] = json!(cpus / VCPUS_PER_CORE);
        body["cores_max"] = json!(cpus / VCPUS_PER_CORE);
    }
    if let Some(memory_mib) = new_vm.size.memory_mib() {
        body["memory_mib"] = json!(memory_mib);
        body["memory_max_mib"] = json!(memory_mib);
    }
    ("/sandboxes", body)
}

#[async_trait]
impl Vendor for Api {
    async fn create_vm(&self, new_vm: NewVm) -> Result<Vm> {
        let id = self.request_sandbox(&new_vm).await?;
        let id = path_segment(&id)?;
        let ready = self.wait_until_ready(id, &new_vm.firewall).await;
        if ready.is_err() {
            self.delete_vm(id)
                .await
                .log_failure("delete the sandbox that did not start");
        }
        ready
    }

    async fn get_vm(&self, id: &str) -> Result<Option<Vm>> {
        Ok(self.get_sandbox(id).await?.and_then(Sandbox::into_running_vm))
    }

    fn list_vms(&self, _: &Labels) -> Streamed<VmSummary> {
        let summarise = |sandbox: Sandbox| VmSummary {
            has_stopped: sandbox.has_stopped(),
            labels: sandbox.labels.unwrap_or_default(),
            id: sandbox.id,
            vm: None,
        };
        let sandboxes = self.list_all("/sandboxes", None, |sandbox: &Sandbox| &sandbox.id);
        sandboxes.map_ok(summarise).boxed()
    }

    async fn set_deadline(&self, vm: &Vm, deadline: SystemTime) -> Result<()> {
        let request = self
            .request(Method::PATCH, &format!("/sandboxes/{}/lifecycle-policy", vm.id))
            .json(&json!({"timeout_seconds": seconds_until(deadline), "on_timeout": "delete"}));
        self.fetch::<IgnoredAny>(request).await?;
        Ok(())
    }

    async fn set_labels(&self, vm: &Vm) -> Result<()> {
        let request = self
            .request(Method::PUT, &format!("/sandboxes/{}/labels", vm.id))
            .json(&json!({"labels": vm.labels}));
        self.fetch::<IgnoredAny>(request).await?;
        Ok(())
    }

    async fn get_firewall(&self, vm: &Vm) -> Result<Option<FirewallPolicy>> {
        network::get_firewall(self, &vm.id).await.map(Some)
    }

    async fn set_firewall(&self, vm: &Vm, policy: &FirewallPolicy) -> Result<()> {
        network::set_firewall(self, &vm.id, policy).await
    }

    async fn delete_vm(&self, id: &str) -> Result<()> {
        poll_until("the sandbox to be deleted", self.long_timeout(), || self.try_delete(id)).await
    }

    fn process_api(&self, vm: &Vm) -> Arc<dyn ProcessApi> {
        Arc::new(Toolbox::new(self.clone(), vm))
    }

    async fn save_snapshot(&self, vm: &Vm, name: &str, _: SnapshotKind) -> Result<()> {
        let request = self
            .request(Method::POST, &format!("/sandboxes/{}/snapshots", vm.id))
            .json(&json!({"name": name}));
        let response = self.send(request, RetryPolicy::IfUnavailable).await?;
        let Created { id } = self.read_json(response).await?;
        let id = path_segment(&id)?;
        poll_until("the snapshot", self.long_timeout(), || self.check_snapshot_ready(id)).await?;
        self.delete_vm(&vm.id).await
    }

    fn list_snapshots(&self, name_hint: Option<String>) -> Streamed<StoredSnapshot> {
        let snapshots = self.list_all("/snapshots", name_hint.clone(), |snapshot: &Snapshot| &snapshot.id);
        let is_wanted = move |snapshot: &Snapshot| match &name_hint {
            // A snapshot that is not ready can still be found by its name, so that it can be deleted.
            Some(name) => snapshot.name == *name,
            None => snapshot.status == "ready",
        };
        snapshots
            .try_filter(move |snapshot| future::ready(is_wanted(snapshot)))
            .map_ok(|Snapshot { id, name, .. }| StoredSnapshot { name, service_id: id })
            .boxed()
    }

    async fn delete_snapshot(&self, snapshot: &StoredSnapshot) -> Result<bool> {
        let path = format!("/snapshots/{}", path_segment(&snapshot.service_id)?);
        let request = self.request(Method::DELETE, &path);
        match none_if_not_found(self.send(request, RetryPolicy::Idempotent).await) {
            Ok(response) => Ok(response.is_some()),
            // Status 409: a sandbox uses the snapshot.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::new(ErrorKind::Unsupported, error.message())
                    .with_fix("tear down the sandboxes that started from it, and try again"))
            }
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use sandkit_remote::descriptor::SandboxDescriptor;
    use sandkit_remote::vendor::Size;

    use super::*;

    #[test]
    fn only_a_running_sandbox_is_a_vm_and_its_size_is_converted() {
        let sandbox = |status| {
            let labels = json!({"name": "reserved", "team": "a"});
            let json = json!({"id": "one", "status": status, "labels": labels, "cores_max": 1.5, "memory_max_mib": 2});
            Sandbox::deserialize(json).unwrap()
        };
        assert!(sandbox("starting").into_running_vm().is_none());
        let vm = sandbox("running").into_running_vm().unwrap();
        assert_eq!(vm.labels, Labels::from([("team".into(), "a".into())]));
        assert_eq!(vm.limits.cpus, Some(3.0));
        assert_eq!(vm.limits.memory, Some(ByteSize::bytes(2 << 20)));
        assert_eq!(vm.limits.disk, None);
    }

    #[test]
    fn a_new_sandbox_gets_time_to_start_and_a_policy_unless_it_is_from_a_snapshot() {
        let request = |source| {
            let new_vm = NewVm {
                name: "one".into(),
                source,
                labels: Labels::new(),
                descriptor: SandboxDescriptor::new(&Spec::new(), String::new(), Duration::ZERO),
                firewall: FirewallPolicy::AllowAll,
                size: Size::default(),
                time_to_live: Duration::from_secs(3),
            };
            create_request(&new_vm, Duration::from_secs(30))
        };
        let (path, body) = request(VmSource::Image("debian".into()));
        assert_eq!(path, "/sandboxes");
        assert_eq!(body["image"], "debian");
        assert_eq!(body["lifecycle_policy"]["timeout_seconds"], 360);
        assert_eq!(body["create_timeout_seconds"], 300);
        assert_eq!(body["network_policy"], json!({"block_all": false}));

        let (_, body) = request(VmSource::DefaultImage);
        assert_eq!(body.get("image"), None);

        let (path, body) = request(VmSource::Snapshot("saved".into()));
        assert_eq!(path, "/sandboxes/from-snapshot");
        assert_eq!(body["snapshot"], "saved");
        assert_eq!(body.get("network_policy"), None);
    }
}
