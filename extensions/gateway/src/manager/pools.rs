//! A pool of started sandboxes for each template.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandkit_core::{ErrorKind, Pool, PoolOptions, Result, Sandbox};
use sandkit_support::{LogFailure, lock};
use tokio::sync::OnceCell;

use super::SandboxManager;
use super::launch::{start_services, with_e2b_user};
use crate::templates::Template;

/// A pool keeps renewing this lifetime, so it is how long waiting sandboxes outlive a gateway that has crashed.
const WAITING_LIFETIME: Duration = Duration::from_secs(180);
/// A tenant's pools do not count against its sandboxes, so their number has a limit of its own.
const MAX_POOLS_PER_TENANT: usize = 4;

/// The least recently used comes first.
#[derive(Default)]
pub(super) struct Pools(Mutex<Vec<Arc<TemplatePool>>>);

struct TemplatePool {
    template: Template,
    pool: OnceCell<Pool>,
}

impl Pools {
    /// The entry for `template`, which is added if missing. That may drop the same tenant's least recently used pool.
    fn entry(&self, template: &Template) -> Arc<TemplatePool> {
        let mut entries = lock(&self.0);
        let entry = match entries.iter().position(|entry| entry.template == *template) {
            Some(index) => entries.remove(index),
            None => Arc::new(TemplatePool {
                template: template.clone(),
                pool: OnceCell::new(),
            }),
        };
        let is_of_same_tenant =
            |other: &Arc<TemplatePool>| template.builder.is_some() && other.template.builder == template.builder;
        if entries.iter().filter(|other| is_of_same_tenant(other)).count() >= MAX_POOLS_PER_TENANT
            && let Some(oldest) = entries.iter().position(is_of_same_tenant)
        {
            entries.remove(oldest);
        }
        entries.push(Arc::clone(&entry));
        entry
    }

    /// Ends the pool of the template whose image is `image`.
    pub(super) async fn remove(&self, image: &str) {
        let is_of_image = |entry: &mut Arc<TemplatePool>| entry.template.image.as_deref() == Some(image);
        let removed = lock(&self.0).extract_if(.., is_of_image).collect();
        shut_down(removed).await;
    }

    pub(super) async fn shut_down(&self) {
        let all = std::mem::take(&mut *lock(&self.0));
        shut_down(all).await;
    }
}

async fn shut_down(entries: Vec<Arc<TemplatePool>>) {
    let pools = entries.iter().filter_map(|entry| entry.pool.get());
    for outcome in futures_util::future::join_all(pools.map(Pool::shutdown)).await {
        outcome.log_failure("shut a template's pool down");
    }
}

impl SandboxManager {
    /// Starts the pools of the operator's templates. A built template's pool starts with its first sandbox.
    pub(super) async fn start_pools(&self) -> Result<()> {
        for template in self.settings.operator_templates() {
            if let Err(error) = self.pool_of(&template).await {
                self.pools.shut_down().await;
                return Err(error);
            }
        }
        Ok(())
    }

    /// A sandbox whose services have started. `None` if the template has no pool.
    pub(super) async fn take_from_pool(&self, template: &Template) -> Result<Option<Sandbox>> {
        let Some(pool) = self.pool_of(template).await? else {
            return Ok(None);
        };
        match pool.take().await {
            // The pool has just been shut down.
            Err(error) if error.kind() == ErrorKind::Gone => Ok(None),
            taken => taken.map(Some),
        }
    }

    async fn pool_of(&self, template: &Template) -> Result<Option<Pool>> {
        if self.settings.pool_size == 0 {
            return Ok(None);
        }
        let start = |spec| {
            let traits = template.traits.clone();
            let mut options = PoolOptions::new(spec, self.settings.pool_size)
                .detached(WAITING_LIFETIME)
                .prepare(move |sandbox| start_services(sandbox, traits.clone()));
            if template.builder.is_none() {
                options = options.idle(Duration::MAX);
            }
            self.recorded_backend.pool(options)
        };
        let spec = self.with_mounts_and_label(self.template_spec(template), "pool");
        let entry = self.pools.entry(template);
        let pool = entry
            .pool
            .get_or_try_init(|| with_e2b_user(&self.settings, template, spec, start));
        Ok(Some(pool.await?.clone()))
    }
}
