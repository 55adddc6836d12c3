//! Creating a sandbox exactly once, and making it usable.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use sandkit_core::driver::{Opened, Origin};
use sandkit_core::{Error, ErrorKind, Network, Result, SnapshotKind, Spec};
use sandkit_e2b_protocol::control::{Access, NewSandbox, State};
use sandkit_remote::{Catalog, CleanupGuard, Lease, Preparation, random_name, seconds_until, to_the_end};
use sandkit_support::Backoff;

use crate::api::Api;
use crate::network;
use crate::record::{NONCE_KEY, RECORD_KEY, Record};
use crate::remote::Remote;
use crate::sandbox::Driver;

const TRIES: u32 = 4;
/// The least time that a sandbox gets to become usable.
const TO_PREPARE: Duration = Duration::from_secs(60);

pub(crate) async fn spawn(api: &Arc<Api>, snapshots: &Arc<Catalog>, spec: Spec) -> Result<Opened> {
    let image = spec.get_image().unwrap_or(&api.config.templates.usual).to_owned();
    let (template, saved, wanted) = match spec.get_origin() {
        None => (api.config.templates.find(crate::NAME, &image)?.to_owned(), None, None),
        Some(Origin::Snapshot { id, kind: wanted, .. }) => {
            let (template, snapshot) = snapshots.find_on(id, &image).await?;
            (template, Some(snapshot.kind), Some(*wanted))
        }
        Some(_) => {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "E2B starts only from a template or a snapshot",
            ));
        }
    };
    let record = Record::new(&spec, image, api.config.lease);
    let (remote, unless_claimed) = create(api, template, record, spec.get_labels().clone()).await?;
    let mut driver = Driver::new(Arc::clone(&remote), Arc::clone(snapshots));
    let preparation = Preparation {
        note: remote.record.to_json()?.into(),
        has_processes: wanted == Some(SnapshotKind::Memory),
        flatten_owners: saved.is_some() && spec.flattens_owners(),
    };
    let ready = async {
        if saved != wanted {
            remote.reboot(SystemTime::now() + TO_PREPARE).await?;
        }
        driver.supervised.prepare(preparation).await?;
        remote.set_end(remote.next_end(), State::Running).await?;
        remote.info().await
    };
    match ready.await {
        Ok(info) => {
            let hold = |length| Lease::hold(Arc::<Remote>::clone(&remote), length, remote.expires_at.clone());
            driver.lease = remote.record.lease.map(hold);
            unless_claimed.disarm();
            Ok(driver.opened(info))
        }
        Err(error) => {
            unless_claimed.run().await;
            Err(error)
        }
    }
}

/// It is killed when the [`CleanupGuard`] is dropped, and ends soon by itself if this process dies first.
pub(crate) async fn create(
    api: &Arc<Api>,
    template: String,
    record: Record,
    mut metadata: BTreeMap<String, String>,
) -> Result<(Arc<Remote>, CleanupGuard)> {
    let (api, nonce, mut network) = (Arc::clone(api), random_name()?, network::config(&record.network)?);
    metadata.extend([
        (RECORD_KEY.into(), record.to_json()?),
        (NONCE_KEY.into(), nonce.clone()),
    ]);
    network.allow_public_traffic = Some(api.config.has_public_ports);
    if record.network == Network::None {
        network.deny_out = None;
    }
    let body = NewSandbox {
        template_id: template,
        timeout: Some(seconds_until(SystemTime::now() + TO_PREPARE)),
        metadata: Some(metadata),
        env_vars: Some(BTreeMap::new()),
        allow_internet_access: network.allow_internet_access.take(),
        network: Some(network),
        ..NewSandbox::default()
    };
    to_the_end(async move {
        let remote = Remote::new(Arc::clone(&api), create_once(&api, &body, &nonce).await?, record)?;
        let id = remote.id.clone();
        Ok((
            remote,
            CleanupGuard::new("clean up", async move { api.kill(id.local()).await }),
        ))
    })
    .await
}

/// After an unclear answer it looks for the sandbox. It asks again only if the service said it was busy.
async fn create_once(api: &Arc<Api>, body: &NewSandbox, nonce: &str) -> Result<Access> {
    for tried in 1..=TRIES {
        let (error, pause) = match api.create(body, nonce).await {
            Ok(access) => return Ok(access),
            Err(failure) => failure,
        };
        match error.kind() {
            ErrorKind::NotFound => {
                let message = format!("there is no template `{}`: {}", body.template_id, error.message());
                return Err(Error::new(ErrorKind::ImageNotFound, message));
            }
            ErrorKind::OutcomeUnknown | ErrorKind::Protocol | ErrorKind::Other => {}
            ErrorKind::Unreachable if pause.is_some() || !error.is_retry_safe() => {}
            _ => return Err(error),
        }
        let pause = pause.filter(|pause| tried < TRIES && *pause <= api.config.deadline);
        tokio::time::sleep(pause.unwrap_or_default().max(Backoff::REMOTE_CALL.delay_after(tried))).await;
        let is_ours = |metadata: &BTreeMap<String, String>| metadata.get(NONCE_KEY).is_some_and(|found| found == nonce);
        match api.sandboxes([(NONCE_KEY, nonce)].into_iter()).try_next().await {
            Ok(Some(found)) if found.metadata.as_ref().is_some_and(is_ours) => {
                return Ok(api
                    .detail(crate::record::sandbox_id(&found.access.sandbox_id)?.local())
                    .await?
                    .access);
            }
            Ok(None) if pause.is_some() => {}
            Ok(None) if error.kind() == ErrorKind::Unreachable => return Err(error.with_retry_safe(true)),
            _ => return Err(error),
        }
    }
    Err(Error::new(ErrorKind::Unreachable, "the service is busy"))
}
