//! Starts machines, for sandboxes and for snapshots.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use sandkit_core::driver::{Opened, Origin};
use sandkit_core::{Error, ErrorKind, Network, Result, Spec};

use super::backend::Host;
use super::remote::Remote;
use super::sandbox::Driver;
use super::stamp::Stamp;
use super::{Base, OWN_IMAGE, Order, Policy};
use crate::settings::within_lifetime;
use crate::{Catalog, Lease, Leased, Preparation, Record, Service, random_name, to_the_end};

pub(super) async fn spawn(host: &Arc<Host>, catalog: &Arc<Catalog>, spec: Spec) -> Result<Opened> {
    let spec = within_lifetime(spec, host.terms.max_lifetime)?;
    let image = spec.get_image().unwrap_or(&host.terms.images.usual);
    let base = match spec.get_origin() {
        None => base_for(host, image)?,
        Some(Origin::Snapshot { id, .. }) => Base::Snapshot(catalog.find_on(id, image).await?.0),
        Some(_) => {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "a service starts only from an image or a snapshot",
            ));
        }
    };
    let record = Record::new(&spec, image.into(), host.terms.lease);
    let preparation = Preparation {
        note: record.to_json()?.into(),
        has_processes: false,
        flatten_owners: spec.get_origin().is_some() && spec.flattens_owners(),
    };
    let (remote, mut lease) = start(host, format!("sk{}", random_name()?), base, &spec, record, false).await?;
    let ready = async {
        remote.supervised().prepare(preparation).await?;
        let info = remote.info().await?;
        let is_open = |network: &Network| matches!(network, Network::Public | Network::Direct);
        if is_open(&info.network) && !is_open(&spec.get_network()) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the service left the sandbox's network open",
            ));
        }
        let mut end = info.expires_at.min(SystemTime::now() + host.terms.lease);
        if info.detached {
            lease.stop_renewing().await;
            end = info.expires_at;
        }
        remote.explained(remote.move_end(&|_| end).await).await.map(|()| info)
    };
    match ready.await {
        Ok(info) if info.detached => {
            lease.release();
            Ok(Driver::opened(remote, Arc::clone(catalog), None, info))
        }
        Ok(info) => Ok(Driver::opened(remote, Arc::clone(catalog), Some(lease), info)),
        Err(error) => {
            lease.end().await;
            Err(error)
        }
    }
}

pub(super) fn base_for(host: &Host, image: &str) -> Result<Base> {
    let name = host.terms.images.find(host.terms.name, image)?;
    Ok(Base::Image((name != OWN_IMAGE).then(|| name.into())))
}

/// An offline machine that is nobody's sandbox.
pub(super) async fn helper(host: &Arc<Host>, name: String, base: Base) -> Result<(Arc<Remote>, Lease)> {
    let spec = Spec::new().lifetime(Duration::from_secs(3600));
    start(
        host,
        name,
        base,
        &spec,
        Record::new(&spec, String::new(), host.terms.lease),
        true,
    )
    .await
}

/// It has a lease from the start, so that it ends soon if this process dies or the caller leaves.
async fn start(
    host: &Arc<Host>,
    name: String,
    base: Base,
    spec: &Spec,
    record: Record,
    is_helper: bool,
) -> Result<(Arc<Remote>, Lease)> {
    let stamp = Stamp {
        is_detached: spec.is_detached(),
        may_escalate: record.privilege_escalation,
        is_direct: record.network == Network::Direct,
        is_helper,
        created_at: record.created_at,
        expires_at: record.expires_at,
    };
    let (host, mut labels, length) = (Arc::clone(host), spec.get_labels().clone(), host.terms.lease);
    stamp.put_on(&mut labels);
    let order = Order {
        name,
        base,
        labels,
        policy: Policy::of(&record.network)?,
        lasts: length.min(spec.get_lifetime()),
    };
    to_the_end(async move {
        let remote = Remote::new(&host, &host.vendor.create(order).await?, stamp)?;
        remote.record.get_or_init(|| record);
        let lease = Lease::hold(Arc::<Remote>::clone(&remote), length, remote.expires_at.clone());
        Ok((remote, lease))
    })
    .await
}
