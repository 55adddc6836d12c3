//! Spawns a sandbox: chooses its template, creates it, and makes it usable.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use sandkit_core::driver::{Opened, Origin};
use sandkit_core::{Error, ErrorKind, Result, SnapshotKind, Spec};
use sandkit_e2b_protocol::control::State;
use sandkit_remote::descriptor::SandboxDescriptor;
use sandkit_remote::lease::Lease;
use sandkit_remote::snapshots::SnapshotCatalog;
use sandkit_remote::supervised::PrepareOptions;

use crate::NAME;
use crate::api::Api;
use crate::create::{CreatedSandbox, TIME_TO_PREPARE, create_sandbox};
use crate::handle::SandboxHandle;
use crate::sandbox::E2bSandbox;

/// What a sandbox starts from.
struct Source {
    /// The name of a template, or the id of a snapshot.
    template: String,
    /// Whether the caller wants the processes of a memory snapshot.
    keeps_processes: bool,
    /// Whether the snapshot is not of the kind that the caller wants, so that its processes must be discarded.
    needs_reboot: bool,
}

pub(crate) async fn spawn(api: &Arc<Api>, catalog: &Arc<SnapshotCatalog>, spec: Spec) -> Result<Opened> {
    let started = Instant::now();
    let image = spec.get_image().unwrap_or(&api.config.templates.default_image);
    let source = choose_source(api, catalog, &spec, image).await?;
    tracing::debug!(template = ?source.template, elapsed = ?started.elapsed(), "chose the template");

    let descriptor = SandboxDescriptor::new(&spec, image.into(), api.config.lease);
    let CreatedSandbox { handle, delete_on_drop } =
        create_sandbox(api, source.template, descriptor, spec.get_labels().clone()).await?;
    let mut sandbox = E2bSandbox::new(Arc::clone(&handle), Arc::clone(catalog));
    let options = PrepareOptions {
        descriptor_json: handle.descriptor.to_json()?,
        has_processes: source.keeps_processes,
        flatten_owners: spec.get_origin().is_some() && spec.flattens_owners(),
    };
    let make_ready = async {
        if source.needs_reboot {
            handle.reboot(SystemTime::now() + TIME_TO_PREPARE).await?;
        }
        sandbox.supervised.prepare(options).await?;
        handle.set_deadline(handle.next_deadline(), State::Running).await?;
        handle.info().await
    };
    let info = match make_ready.await {
        Ok(info) => info,
        Err(error) => {
            delete_on_drop.run().await;
            return Err(error);
        }
    };
    if let Some(length) = handle.descriptor.lease {
        let expires_at = handle.expires_at.clone();
        sandbox.lease = Some(Lease::start(Arc::<SandboxHandle>::clone(&handle), length, expires_at));
    }
    delete_on_drop.disarm();
    tracing::debug!(sandbox = %info.id, elapsed = ?started.elapsed(), "the sandbox is ready");
    Ok(Opened::new(Arc::new(sandbox), info))
}

async fn choose_source(api: &Api, catalog: &SnapshotCatalog, spec: &Spec, image: &str) -> Result<Source> {
    match spec.get_origin() {
        None => Ok(Source {
            template: api.config.templates.resolve(NAME, image)?.into(),
            keeps_processes: false,
            needs_reboot: false,
        }),
        Some(Origin::Snapshot {
            id, kind: wanted_kind, ..
        }) => {
            let snapshot = catalog.find_for_image(id, image).await?;
            Ok(Source {
                template: snapshot.stored.service_id,
                keeps_processes: *wanted_kind == SnapshotKind::Memory,
                needs_reboot: *wanted_kind != snapshot.info.kind,
            })
        }
        Some(_) => Err(Error::new(
            ErrorKind::Unsupported,
            "E2B starts only from a template or a snapshot",
        )),
    }
}
