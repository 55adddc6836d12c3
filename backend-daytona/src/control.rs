//! Sandboxes and snapshots on the control plane.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use futures_util::{StreamExt, TryStreamExt};
use reqwest::Method;
use sandkit_core::driver::async_trait;
use sandkit_core::{ByteSize, Error, ErrorKind, Limits, Result, Streamed};
use sandkit_remote::hosted::{Base, Labels, Listed, Machine, Order, Policy, Programs, Vendor, long};
use sandkit_remote::http::{Repeat, poll, segment, unless_missing};
use sandkit_remote::{Saved, seconds_until};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::api::Api;
use crate::network;
use crate::toolbox::Toolbox;

/// The label that Daytona keeps for itself.
const NAME_LABEL: &str = "name";
/// The least time that a sandbox gets to start and become usable.
const TO_PREPARE: Duration = Duration::from_secs(60);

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
    fn is_left_over(&self) -> bool {
        matches!(self.status.as_str(), "stopped" | "failed" | "lost")
    }

    fn is_deleted(&self) -> bool {
        matches!(self.status.as_str(), "deleting" | "deleted")
    }

    fn into_machine(self) -> Machine {
        let (mut labels, mut limits) = (self.labels.unwrap_or_default(), Limits::default());
        labels.remove(NAME_LABEL);
        let size = |mebibytes: u64| ByteSize::bytes(mebibytes.saturating_mul(1 << 20));
        // A core is two virtual CPUs.
        limits.cpus = self.cores_max.map(|cores| cores * 2.0);
        (limits.memory, limits.disk) = (self.memory_max_mib.map(size), self.disk_max_mib.map(size));
        let image = self.image["id"].as_str().map(Into::into);
        // Its end is set outright, so the present one is never needed.
        Machine {
            id: self.id,
            door: self.toolbox_proxy_url.unwrap_or_default(),
            labels,
            ends_at: UNIX_EPOCH,
            image,
            limits,
        }
    }
}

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
    async fn sandbox(&self, id: &str) -> Result<Option<Sandbox>> {
        match self.ask(self.request(Method::GET, &format!("/sandboxes/{id}"))).await {
            // An id that Daytona would never give.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(None),
            found => unless_missing(found),
        }
    }

    async fn running(&self, id: &str) -> Result<Option<Machine>> {
        let failed = |why: &str| {
            Error::new(
                ErrorKind::Other,
                format!("the sandbox did not start: {}", self.http.printable(why)),
            )
        };
        match self.sandbox(id).await?.ok_or_else(|| failed("it was deleted"))? {
            found if found.is_left_over() || found.is_deleted() => Err(failed(&found.error.unwrap_or(found.status))),
            found => Ok((found.status == "running").then(|| found.into_machine())),
        }
    }
}

#[async_trait]
impl Vendor for Api {
    async fn create(
        &self,
        Order {
            name,
            base,
            labels,
            policy,
            lasts,
        }: Order,
    ) -> Result<Machine> {
        if labels.contains_key(NAME_LABEL) {
            return Err(Error::new(ErrorKind::InvalidInput, "the label `name` is Daytona's own"));
        }
        let mut body = json!({
            "labels": labels,
            // A project's defaults could else stop it when idle, or keep it after its end.
            "lifecycle_policy": {"timeout_seconds": lasts.max(TO_PREPARE).as_secs(), "on_timeout": "delete", "idle_expiry_seconds": -1},
            "create_timeout_seconds": long(self.deadline).as_secs(),
            "wait_seconds": self.deadline.as_secs() / 2,
        });
        let path = match base {
            Base::Image(image) => {
                body["network_policy"] = network::rules(&policy);
                image.into_iter().for_each(|image| body["image"] = image.into());
                "/sandboxes"
            }
            Base::Snapshot(snapshot) => {
                body["snapshot"] = snapshot.into();
                "/sandboxes/from-snapshot"
            }
        };
        let request = || {
            self.request(Method::POST, path)
                .header("idempotency-key", &name)
                .json(&body)
        };
        let Created { id } = match self
            .http
            .json(self.send(request(), Repeat::Always).await?, self.deadline)
            .await
        {
            // The same key gets the same sandbox.
            Err(_) => self.ask(request()).await?,
            Ok(created) => created,
        };
        let id = segment(&id)?;
        let ready = async {
            let machine = poll("the sandbox to start", long(self.deadline), || self.running(id)).await?;
            // A snapshot is started with no say in its network. Nothing runs in one until this is done.
            network::set(self, id, &policy).await.map(|()| machine)
        };
        let ready = ready.await;
        if ready.is_err() {
            self.delete(id).await.ok();
        }
        ready
    }

    async fn get(&self, id: &str) -> Result<Option<Machine>> {
        Ok(self
            .sandbox(id)
            .await?
            .filter(|found| found.status == "running")
            .map(Sandbox::into_machine))
    }

    fn list(&self) -> Streamed<Listed> {
        let listed = |found: Sandbox| Listed {
            is_left_over: found.is_left_over(),
            labels: found.labels.unwrap_or_default(),
            id: found.id,
        };
        self.all("/sandboxes", None, |found: &Sandbox| found.id.clone())
            .map_ok(listed)
            .boxed()
    }

    async fn set_end(&self, machine: &Machine, end: SystemTime) -> Result<()> {
        let request = self.request(Method::PATCH, &format!("/sandboxes/{}/lifecycle-policy", machine.id));
        self.ask::<IgnoredAny>(request.json(&json!({"timeout_seconds": seconds_until(end), "on_timeout": "delete"})))
            .await
            .map(drop)
    }

    async fn set_labels(&self, machine: &Machine) -> Result<()> {
        let request = self.request(Method::PUT, &format!("/sandboxes/{}/labels", machine.id));
        self.ask::<IgnoredAny>(request.json(&json!({"labels": machine.labels})))
            .await
            .map(drop)
    }

    async fn policy(&self, machine: &Machine) -> Result<Option<Policy>> {
        network::get(self, &machine.id).await.map(Some)
    }

    async fn set_policy(&self, machine: &Machine, policy: &Policy) -> Result<()> {
        network::set(self, &machine.id, policy).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        let request = || self.request(Method::DELETE, &format!("/sandboxes/{id}"));
        let attempt = || async {
            match self.send(request(), Repeat::Always).await {
                // It is on its way to another state, which may be this one.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(self
                    .sandbox(id)
                    .await?
                    .is_none_or(|found| found.is_deleted())
                    .then_some(())),
                deleted => unless_missing(deleted).map(|_| Some(())),
            }
        };
        poll("the sandbox to be deleted", long(self.deadline), attempt).await
    }

    fn programs(&self, machine: &Machine) -> Arc<dyn Programs> {
        Arc::new(Toolbox::new(self.clone(), machine))
    }

    async fn save(&self, machine: &Machine, name: &str) -> Result<()> {
        let request = self
            .request(Method::POST, &format!("/sandboxes/{}/snapshots", machine.id))
            .json(&json!({"name": name}));
        let Created { id } = self
            .http
            .json(self.send(request, Repeat::IfRefused).await?, self.deadline)
            .await?;
        let path = format!("/snapshots/{}", segment(&id)?);
        let is_ready = || async {
            match self.ask(self.request(Method::GET, &path)).await? {
                Snapshot { status, error, .. } if status == "failed" => {
                    let why = self.http.printable(&error.unwrap_or_default());
                    Err(Error::new(ErrorKind::Other, format!("the snapshot failed: {why}")))
                }
                Snapshot { status, .. } => Ok((status == "ready").then_some(())),
            }
        };
        poll("the snapshot", long(self.deadline), is_ready).await?;
        self.delete(&machine.id).await
    }

    fn saved(&self, name: Option<String>) -> Streamed<Saved> {
        let listed = self.all("/snapshots", name.clone(), |found: &Snapshot| found.id.clone());
        // One that is not ready is found by its name, so that it can be deleted.
        let saved = move |found: Snapshot| {
            let is_wanted = name
                .as_ref()
                .map_or(found.status == "ready", |name| *name == found.name);
            std::future::ready(Ok(is_wanted.then_some(Saved {
                name: found.name,
                handle: found.id,
            })))
        };
        listed.try_filter_map(saved).boxed()
    }

    async fn discard(&self, saved: &Saved) -> Result<bool> {
        let request = self.request(Method::DELETE, &format!("/snapshots/{}", segment(&saved.handle)?));
        match unless_missing(self.send(request, Repeat::Always).await) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::new(ErrorKind::Unsupported, error.message())
                    .with_fix("tear down the sandboxes that started from it, and try again"))
            }
            deleted => deleted.map(|found| found.is_some()),
        }
    }
}
