//! Sandboxes and snapshots on E2B's control plane. E2B keeps a snapshot as a template.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use futures_util::{StreamExt, TryStreamExt, future, stream};
use reqwest::{Method, RequestBuilder};
use sandkit_core::driver::async_trait;
use sandkit_core::{Caveat, Error, ErrorKind, Result, SnapshotKind, Spec, Streamed};
use sandkit_e2b_protocol::control::{ActionRequest, MIN_RETENTION_SECONDS, Retention, Snapshot, escape};
use sandkit_remote::http::RetryPolicy;
use sandkit_remote::lease::seconds_until;
use sandkit_remote::snapshots::StoredSnapshot;
use sandkit_remote::vendor::{FirewallPolicy, Labels, NewVm, ProcessApi, Vendor, Vm, VmSummary};

use crate::api::{Api, is_missing_route};
use crate::envd::Envd;
use crate::image_env::ImageEnv;
use crate::metadata::{is_overdue, to_vm};
use crate::{create, network, phrases};

/// The longest timeout that every plan allows. E2B refuses to resume with more than the plan's.
const MAX_RESUME_SECONDS: u64 = 3600;

pub(crate) struct ControlPlane {
    pub(crate) api: Arc<Api>,
    /// `None` for a server that applies an image's variables itself.
    pub(crate) image_env: Option<ImageEnv>,
}

impl ControlPlane {
    fn action(&self, method: Method, vm: &Vm, action: &str) -> RequestBuilder {
        self.api.request(method, &format!("/sandboxes/{}/{action}", vm.id))
    }

    /// Sets a running sandbox's deadline. E2B shortens it to what the plan allows.
    async fn set_timeout(&self, vm: &Vm, deadline: SystemTime) -> Result<()> {
        let request = self.action(Method::POST, vm, "timeout");
        let body = with_timeout(seconds_until(deadline));
        self.api.send_action(request.json(&body), self.api.timeout).await
    }

    /// Has E2B delete the sandbox `seconds` and an hour after it stops running. `metadata` subtracts the hour again.
    async fn set_retention(&self, vm: &Vm, seconds: u64) -> Result<()> {
        let request = self.action(Method::PUT, vm, "paused-retention");
        let body = Retention {
            paused_retention_seconds: Some(seconds + MIN_RETENTION_SECONDS),
        };
        self.api.send_action(request.json(&body), self.api.timeout).await
    }

    async fn send_pause(&self, vm: &Vm, keeps_memory: bool) -> Result<()> {
        let body = ActionRequest {
            memory: Some(keeps_memory),
            ..ActionRequest::default()
        };
        let request = self.action(Method::POST, vm, "pause").json(&body);
        self.api.send_action(request, self.api.long_timeout()).await
    }

    /// E2B's request to resume a sandbox is named `connect`.
    async fn send_resume(&self, vm: &Vm, deadline: SystemTime) -> Result<()> {
        let api = &self.api;
        let seconds = seconds_until(deadline);
        let body = with_timeout(seconds.min(MAX_RESUME_SECONDS));
        let connect = |prefix: &str| {
            let request = api.request(Method::POST, &format!("{prefix}/sandboxes/{}/connect", vm.id));
            api.send_action(request.json(&body), api.long_timeout())
        };
        match connect("/v2").await {
            Err(error) if is_missing_route(&error) => connect("").await?,
            connected => connected?,
        }
        if seconds > MAX_RESUME_SECONDS {
            self.set_timeout(vm, deadline).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Vendor for ControlPlane {
    async fn adapt_spec(&self, spec: Spec) -> (Spec, Vec<Caveat>) {
        match &self.image_env {
            Some(image_env) => image_env.add_to(spec).await,
            None => (spec, Vec::new()),
        }
    }

    async fn create_vm(&self, new_vm: NewVm) -> Result<Vm> {
        create::create_vm(&self.api, new_vm).await
    }

    /// Deletes a paused sandbox that is past its deadline, which E2B would keep for another hour.
    async fn get_vm(&self, id: &str) -> Result<Option<Vm>> {
        let Some(detail) = self.api.get_sandbox(id).await? else {
            return Ok(None);
        };
        let vm = to_vm(&self.api.server, detail)?;
        if is_overdue(&vm) {
            self.delete_vm(id).await?;
            return Ok(None);
        }
        Ok(Some(vm))
    }

    fn list_vms(&self, labels: &Labels) -> Streamed<VmSummary> {
        let api = Arc::clone(&self.api);
        let pairs = labels.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let summaries = self.api.list_sandboxes(pairs).try_filter_map(move |detail| {
            // A sandbox whose descriptor is unreadable must not fail the whole list.
            let summary = to_vm(&api.server, detail).ok().map(|vm| VmSummary {
                id: vm.id.clone(),
                labels: vm.labels.clone(),
                has_stopped: is_overdue(&vm),
                vm: Some(vm),
            });
            future::ok(summary)
        });
        summaries.boxed()
    }

    /// E2B keeps one deadline for a running sandbox, and another for a paused one.
    async fn set_deadline(&self, vm: &Vm, deadline: SystemTime) -> Result<()> {
        if vm.is_paused {
            self.set_retention(vm, seconds_until(deadline)).await
        } else {
            self.set_timeout(vm, deadline).await
        }
    }

    async fn set_firewall(&self, vm: &Vm, policy: &FirewallPolicy) -> Result<()> {
        let request = self.action(Method::PUT, vm, "network").json(&network::encode(policy));
        self.api.send_action(request, self.api.timeout).await
    }

    async fn delete_vm(&self, id: &str) -> Result<()> {
        self.api.delete(&format!("/sandboxes/{id}")).await?;
        Ok(())
    }

    fn process_api(&self, vm: &Vm) -> Arc<dyn ProcessApi> {
        Arc::new(Envd::new(Arc::clone(&self.api), vm))
    }

    async fn pause(&self, vm: &Vm, deadline: SystemTime) -> Result<()> {
        match self.set_retention(vm, seconds_until(deadline)).await {
            Err(error) if is_missing_route(&error) => {
                let message = "this server cannot give a paused sandbox an end, so `pause` would keep it for ever";
                Err(Error::new(ErrorKind::Unsupported, message).with_fix("upgrade the server, or take a snapshot"))
            }
            Err(error) => Err(error),
            Ok(()) => self.send_pause(vm, true).await,
        }
    }

    async fn resume(&self, vm: &Vm, deadline: SystemTime) -> Result<()> {
        self.send_resume(vm, deadline).await?;
        if vm.is_foreign {
            return Ok(());
        }
        // The pause's retention would otherwise apply again when the sandbox expires: see `create`.
        match self.set_retention(vm, 0).await {
            Err(error) if is_missing_route(&error) => Ok(()),
            reset => reset,
        }
    }

    /// E2B can discard a sandbox's memory only as part of a pause.
    async fn reboot(&self, vm: &Vm, deadline: SystemTime) -> Result<()> {
        match self.set_retention(vm, seconds_until(deadline)).await {
            // This pause ends at once.
            Err(error) if is_missing_route(&error) => {}
            retained => retained?,
        }
        self.send_pause(vm, false).await?;
        self.resume(vm, deadline).await
    }

    /// An older server may ignore the request for a snapshot without memory.
    fn restores_processes(&self, kind: SnapshotKind) -> bool {
        kind == SnapshotKind::Memory || self.api.is_older_server.load(Ordering::Relaxed)
    }

    async fn save_snapshot(&self, vm: &Vm, name: &str, kind: SnapshotKind) -> Result<()> {
        let api = &self.api;
        let body = ActionRequest {
            name: Some(name.into()),
            memory: Some(kind == SnapshotKind::Memory),
            ..ActionRequest::default()
        };
        let request = self.action(Method::POST, vm, "snapshots").json(&body);
        let response = api
            .send(request, api.long_timeout(), RetryPolicy::IfUnavailable)
            .await?;
        api.http.read_json::<Snapshot>(response, api.timeout).await?;
        Ok(())
    }

    fn list_snapshots(&self, name_hint: Option<String>) -> Streamed<StoredSnapshot> {
        let one_per_name = |Snapshot { snapshot_id, names }| {
            stream::iter(names).map(move |full_name| {
                Ok(StoredSnapshot {
                    name: bare_name(&full_name).into(),
                    service_id: snapshot_id.clone(),
                })
            })
        };
        let snapshots = self.api.list_snapshots(name_hint);
        snapshots.map_ok(one_per_name).try_flatten().boxed()
    }

    async fn delete_snapshot(&self, snapshot: &StoredSnapshot) -> Result<bool> {
        let path = format!("/templates/{}", escape(&snapshot.service_id));
        match self.api.delete(&path).await {
            Err(error)
                if error.kind() == ErrorKind::InvalidInput && phrases::error_has(&error, phrases::SNAPSHOT_IN_USE) =>
            {
                let message = "E2B deletes no snapshot while a sandbox that started from it lasts";
                Err(Error::new(ErrorKind::Unsupported, message).with_fix("tear those down first"))
            }
            deleted => deleted,
        }
    }
}

fn with_timeout(seconds: u64) -> ActionRequest {
    ActionRequest {
        timeout: Some(seconds),
        ..ActionRequest::default()
    }
}

/// The `NAME` in `TEAM/NAME:TAG`.
fn bare_name(full_name: &str) -> &str {
    let without_team = full_name.rsplit_once('/').map_or(full_name, |(_, rest)| rest);
    without_team.split_once(':').map_or(without_team, |(name, _)| name)
}
