//! Sandboxes and snapshots. A sandbox of sandkit's has one session, and is never resumed.
//!
//! A snapshot has no name on Vercel. So the sandbox that it was taken of stays, stopped, and has its id in a tag.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, TryStreamExt, future};
use reqwest::Method;
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_remote::hosted::{Base, Listed, Machine, Order, Policy, Programs, Vendor, long};
use sandkit_remote::http::{Repeat, local_clock, poll, segment, unless_missing};
use sandkit_remote::{Catalog, Saved, pages};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::api::Api;
use crate::commands::Commands;
use crate::wire::{self, Found, Sandbox};

const SNAPSHOT_TAG: &str = "sandkit-snapshot";
/// Less is not worth a request.
const LEAST_EXTENSION: Duration = Duration::from_secs(1);

impl Api {
    async fn find(&self, name: &str) -> Result<Option<(Found, impl Fn(SystemTime) -> SystemTime + use<>)>> {
        let request = self.on_sandbox(Method::GET, name).query(&[("resume", "false")]);
        let Some(reply) = unless_missing(self.send(request, self.deadline, Repeat::Always).await)? else {
            return Ok(None);
        };
        let local = local_clock(&reply);
        Ok(Some((self.http.json(reply, self.deadline).await?, local)))
    }

    async fn started(&self, name: &str) -> Result<Option<Machine>> {
        match self.find(name).await? {
            Some((found, local)) if !found.sandbox.has_stopped() => found.into_machine(local),
            _ => Err(Error::new(ErrorKind::Other, "the sandbox stopped before it was ready")),
        }
    }

    fn named(&self, prefix: String) -> Streamed<Sandbox> {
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
                ("namePrefix", &prefix),
            ];
            let request = api
                .request(Method::GET, "/v2/sandboxes")
                .query(&query)
                .query(&[("cursor", cursor)]);
            let api = api.clone();
            async move {
                let page: Page = api.ask(request, Repeat::Always).await?;
                Ok((page.sandboxes, page.pagination.and_then(|rest| rest.next)))
            }
        })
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
        let mut body = json!({
            "projectId": self.credentials.project,
            "name": name,
            "timeout": lasts.max(LEAST_EXTENSION).as_millis(),
            "tags": wire::tags(&labels)?,
            "networkPolicy": wire::rules(&policy),
            // Or it would be saved as it stops, and could be woken.
            "persistent": false,
        });
        self.region.iter().for_each(|region| body["region"] = json!(region));
        let has_image = matches!(base, Base::Image(Some(_)));
        match base {
            Base::Image(image) => image.into_iter().for_each(|image| body["image"] = image.into()),
            Base::Snapshot(id) => body["source"] = json!({"type": "snapshot", "snapshotId": id}),
        }
        let request = self.request(Method::POST, "/v3/sandboxes").json(&body);
        // Its name is taken after the first try that arrives, so there are never two.
        if let Err(error) = self.send(request, long(self.deadline), Repeat::Always).await
            && !matches!(self.find(&name).await, Ok(Some(_)))
        {
            let is_unknown_image = has_image && error.kind() == ErrorKind::NotFound;
            return Err(if is_unknown_image {
                Error::new(ErrorKind::ImageNotFound, error.message())
            } else {
                error
            });
        }
        let started = poll("the sandbox to start", long(self.deadline), || self.started(&name)).await;
        if started.is_err() {
            self.delete(&name).await.ok();
        }
        started
    }

    async fn get(&self, id: &str) -> Result<Option<Machine>> {
        self.find(id)
            .await?
            .map_or(Ok(None), |(found, local)| found.into_machine(local))
    }

    fn list(&self) -> Streamed<Listed> {
        let listed = |found: Sandbox| Listed {
            labels: found.labels(),
            is_left_over: found.has_stopped(),
            id: found.name,
        };
        // Both kinds of name start so.
        self.named("s".into()).map_ok(listed).boxed()
    }

    /// An end can only be put off, and each request adds to it.
    async fn set_end(&self, machine: &Machine, end: SystemTime) -> Result<()> {
        let Some(more) = end
            .duration_since(machine.ends_at)
            .ok()
            .filter(|more| *more >= LEAST_EXTENSION)
        else {
            return Ok(());
        };
        let request = self.on_session(Method::POST, &machine.door, "extend-timeout");
        self.ask::<IgnoredAny>(request.json(&json!({"duration": more.as_millis()})), Repeat::Never)
            .await
            .map(drop)
    }

    async fn set_labels(&self, machine: &Machine) -> Result<()> {
        let request = self
            .on_sandbox(Method::PATCH, &machine.id)
            .json(&json!({"tags": wire::tags(&machine.labels)?}));
        self.ask::<IgnoredAny>(request, Repeat::Always).await.map(drop)
    }

    async fn policy(&self, machine: &Machine) -> Result<Option<Policy>> {
        let (found, _) = self
            .find(&machine.id)
            .await?
            .ok_or_else(|| Error::new(ErrorKind::NotFound, "it was deleted"))?;
        let rules = found
            .session
            .and_then(|session| session.network_policy)
            .or(found.sandbox.network_policy);
        Ok(rules.as_ref().map(wire::policy))
    }

    async fn set_policy(&self, machine: &Machine, policy: &Policy) -> Result<()> {
        let request = self
            .on_session(Method::POST, &machine.door, "network-policy")
            .json(&wire::rules(policy));
        self.ask::<IgnoredAny>(request, Repeat::Always).await.map(drop)
    }

    async fn delete(&self, id: &str) -> Result<()> {
        let orphans = id.starts_with(Catalog::PREFIX).then_some("true");
        let request = self
            .on_sandbox(Method::DELETE, id)
            .query(&[("deleteOrphanSnapshots", orphans)]);
        unless_missing(self.send(request, long(self.deadline), Repeat::Always).await).map(drop)
    }

    fn programs(&self, machine: &Machine) -> Arc<dyn Programs> {
        Arc::new(Commands::new(self.clone(), machine.door.clone()))
    }

    async fn save(&self, machine: &Machine, _: &str) -> Result<()> {
        #[derive(Deserialize)]
        struct Taken {
            snapshot: Snapshot,
        }
        #[derive(Deserialize)]
        struct Snapshot {
            id: String,
            status: String,
        }
        let request = self
            .on_session(Method::POST, &machine.door, "snapshot")
            .json(&json!({"expiration": 0}));
        let reply = self.send(request, long(self.deadline), Repeat::IfRefused).await?;
        let Taken { snapshot } = self.http.json(reply, self.deadline).await?;
        if snapshot.status != "created" {
            return Err(Error::new(
                ErrorKind::Other,
                format!("the snapshot is {}", self.http.printable(&snapshot.status)),
            ));
        }
        self.set_labels(&Machine {
            labels: [(SNAPSHOT_TAG.into(), snapshot.id)].into(),
            ..machine.clone()
        })
        .await
    }

    fn saved(&self, name: Option<String>) -> Streamed<Saved> {
        let saved = |found: Sandbox| {
            future::ok(found.labels().remove(SNAPSHOT_TAG).map(|handle| Saved {
                name: found.name,
                handle,
            }))
        };
        self.named(name.unwrap_or_else(|| Catalog::PREFIX.into()))
            .try_filter_map(saved)
            .boxed()
    }

    async fn discard(&self, saved: &Saved) -> Result<bool> {
        let request = self.request(
            Method::DELETE,
            &format!("/v2/sandboxes/snapshots/{}", segment(&saved.handle)?),
        );
        unless_missing(self.send(request, self.deadline, Repeat::Always).await)?;
        self.delete(segment(&saved.name)?).await.map(|()| true)
    }
}
