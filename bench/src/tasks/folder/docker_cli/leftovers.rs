//! Removes what the baseline has made in the engine, also when the benchmark is interrupted.

use std::sync::{Arc, Mutex};

use sandkit_core::Result;
use sandkit_support::{CleanupGuard, lock};

use super::program::{docker, stdout_of};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Container,
    Network,
    Volume,
    Image,
}

type Objects = Arc<Mutex<Vec<(Kind, String)>>>;

pub(super) struct Leftovers {
    objects: Objects,
    _guard: CleanupGuard,
}

impl Leftovers {
    pub(super) fn new() -> Self {
        let objects = Objects::default();
        let shared_objects = Arc::clone(&objects);
        let remove_all = async move {
            remove(
                &shared_objects,
                &[Kind::Container, Kind::Network, Kind::Volume, Kind::Image],
            )
            .await
        };
        Self {
            objects,
            _guard: CleanupGuard::new("remove the baseline's containers", remove_all),
        }
    }

    /// Comes before the command that makes the object, since an interrupt may come during that command.
    pub(super) fn add(&self, kind: Kind, name: &str) {
        let mut objects = lock(&self.objects);
        let object = (kind, name.to_owned());
        if !objects.contains(&object) {
            objects.push(object);
        }
    }

    pub(super) async fn remove(&self, kinds: &[Kind]) -> Result<()> {
        remove(&self.objects, kinds).await
    }
}

/// Makes one call for each kind, in the order of `kinds`, since a container must go before what it uses.
async fn remove(objects: &Objects, kinds: &[Kind]) -> Result<()> {
    let mut outcome = Ok(());
    for &kind in kinds {
        let names = Vec::from_iter(
            lock(objects)
                .iter()
                .filter(|(other, _)| *other == kind)
                .map(|(_, name)| name.clone()),
        );
        if names.is_empty() {
            continue;
        }
        let arguments: &[&str] = match kind {
            Kind::Container => &["rm", "--force", "--volumes"],
            Kind::Network => &["network", "rm"],
            Kind::Volume => &["volume", "rm", "--force"],
            Kind::Image => &["rmi", "--force"],
        };
        outcome = outcome.and(stdout_of(docker(arguments).args(names)).await.map(drop));
        lock(objects).retain(|(other, _)| *other != kind);
    }
    outcome
}
