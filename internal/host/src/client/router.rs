//! A client's use of a detached sandbox's router: starts it when it is needed, and passes on what this client knows.

use std::sync::Mutex;
use std::time::Duration;

use sandkit_core::driver::ObserveRequest;
use sandkit_core::internal::{Home, RecordTarget, blocking};
use sandkit_core::{Network, Result, SandboxInfo, Secret};
use sandkit_egress::Observer;
use sandkit_protocol::wire::ByteString;
use sandkit_router::{RouterHandle, RouterRequest, RouterSetup, RouterWatch, SecretValue};
use sandkit_support::{LogFailure, lock};
use tokio::task::JoinSet;

use super::KeeperLocation;
use crate::{SandboxDescriptor, StaticProgram};

const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Router {
    handle: RouterHandle,
    home: Home,
    /// The router process that has been given all of this client's secrets and subscriptions.
    informed: tokio::sync::Mutex<Option<RouterWatch>>,
    /// What this client wants to be told, or to have recorded. A router that starts later must learn of it.
    subscriptions: Mutex<Vec<Subscription>>,
    /// Has a task for each observer. Aborted when the client is dropped.
    observing: Mutex<JoinSet<()>>,
}

#[derive(Clone)]
enum Subscription {
    Record(RecordTarget),
    Observer(Observer),
}

impl Router {
    pub(super) fn new(keeper: KeeperLocation, descriptor: &SandboxDescriptor, info: &SandboxInfo) -> Option<Self> {
        let setup = RouterSetup {
            keeper_folder: ByteString::from_os_str(keeper.folder),
            key: descriptor.key(),
            network: info.network.clone(),
            group: info.group.clone(),
            peers: info.peers.clone(),
            secrets: info.secrets.clone(),
            authority: descriptor.ca.clone(),
        };
        descriptor.has_router.then(|| Self {
            handle: RouterHandle::new(setup),
            home: keeper.home,
            informed: tokio::sync::Mutex::default(),
            subscriptions: Mutex::default(),
            observing: Mutex::default(),
        })
    }

    /// Starts the router unless it runs, and informs it.
    pub(super) async fn ensure_running(&self, secrets: &[Secret]) -> Result<()> {
        if self.inform(secrets).await? {
            return Ok(());
        }
        let home = self.home.clone();
        let program = blocking(move || StaticProgram::ROUTER.install(&home)).await?;
        self.handle.start(&program).await?;
        tracing::debug!("started the sandbox's router");
        self.inform(secrets).await.map(drop)
    }

    /// Gives a router that is new to this client the subscriptions, and the values in `secrets`.
    ///
    /// Returns false if no router runs.
    pub(super) async fn inform(&self, secrets: &[Secret]) -> Result<bool> {
        let mut informed = self.informed.lock().await;
        if informed.as_ref().is_some_and(RouterWatch::is_running) {
            return Ok(true);
        }
        let Some(watch) = self.handle.watch().await? else {
            return Ok(false);
        };
        for secret in secrets {
            self.supply(secret).await?;
        }
        lock(&self.observing).abort_all();
        let subscriptions = lock(&self.subscriptions).clone();
        for subscription in subscriptions {
            self.subscribe(subscription).await?;
        }
        *informed = Some(watch);
        Ok(true)
    }

    pub(super) async fn supply(&self, secret: &Secret) -> Result<()> {
        if let Some(value) = SecretValue::of(secret) {
            self.handle.request(&RouterRequest::Supply(value)).await?;
        }
        Ok(())
    }

    pub(super) async fn enforce(&self, network: &Network) -> Result<()> {
        self.handle
            .request(&RouterRequest::Enforce(network.clone()))
            .await
            .map(drop)
    }

    pub(super) async fn observe(&self, request: ObserveRequest, secrets: &[Secret]) -> Result<()> {
        let subscription = match request.record {
            Some(target) => Subscription::Record(target),
            None => Subscription::Observer(request.observer),
        };
        self.inform(secrets).await?;
        // The lock keeps `inform` from subscribing a second time.
        let _informed = self.informed.lock().await;
        lock(&self.subscriptions).push(subscription.clone());
        self.subscribe(subscription).await
    }

    async fn subscribe(&self, subscription: Subscription) -> Result<()> {
        match subscription {
            Subscription::Record(target) => drop(self.handle.request(&RouterRequest::Record(target)).await?),
            Subscription::Observer(observer) => {
                if let Some(mut activities) = self.handle.observe().await? {
                    lock(&self.observing).spawn(async move {
                        while let Some(activity) = activities.next().await {
                            observer(activity);
                        }
                    });
                }
            }
        }
        Ok(())
    }

    /// A router that does not answer must not hold up a teardown, after which it exits by itself.
    pub(super) async fn stop(&self) {
        if let Ok(stopped) = tokio::time::timeout(STOP_TIMEOUT, self.handle.request(&RouterRequest::Stop)).await {
            stopped.log_failure("stop the sandbox's router");
        }
    }
}
