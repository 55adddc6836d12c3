//! A service's `depends_on`, and the order that follows from it.

use std::collections::{BTreeMap, BTreeSet};

use sandkit_core::Result;
use sandkit_core::internal::escaped;

use super::Service;
use crate::yaml::{Field, Place, invalid};

/// How far a service has come. Each condition includes those before it that apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    /// Its entry point runs.
    Started,
    /// Its health check has succeeded.
    Healthy,
    /// It has exited with code 0.
    Completed,
}

pub(crate) struct Dependency {
    pub(crate) place: Place,
    pub(crate) condition: Condition,
    /// Whether it is an error if no such service starts.
    is_required: bool,
}

impl Dependency {
    pub(super) fn on_start(place: Place) -> Self {
        Self {
            place,
            condition: Condition::Started,
            is_required: true,
        }
    }

    fn read(entry: &Field) -> Result<Self> {
        let mut dependency = Self::on_start(entry.place.clone());
        for (key, field) in entry.options()? {
            match key.as_str() {
                "condition" => {
                    dependency.condition = match field.keyword()?.as_str() {
                        "service_started" => Condition::Started,
                        "service_healthy" => Condition::Healthy,
                        "service_completed_successfully" => Condition::Completed,
                        _ => {
                            return Err(field.invalid(
                                "must be service_started, service_healthy or service_completed_successfully",
                            ));
                        }
                    }
                }
                "required" => dependency.is_required = field.boolean()?,
                // This concerns only Compose's commands that update a running service, and sandkit has none.
                "restart" => drop(field.boolean()?),
                _ => return Err(field.unknown()),
            }
        }
        Ok(dependency)
    }
}

impl Service {
    pub(super) fn read_dependencies(&mut self, field: &Field) -> Result<()> {
        if field.is_map() {
            for entry in field.entries()? {
                self.dependencies
                    .insert(entry.key.to_string(), Dependency::read(&entry)?);
            }
        } else {
            for item in field.items() {
                self.dependencies.insert(item.text()?, Dependency::on_start(item.place));
            }
        }
        Ok(())
    }
}

/// Gives each service its level, and sorts by that. Fails for a missing dependency, or a cycle.
pub(super) fn sort(services: &mut [Service]) -> Result<()> {
    let names: BTreeSet<_> = services.iter().map(|service| service.name.clone()).collect();
    for service in services.iter_mut() {
        service
            .dependencies
            .retain(|name, dependency| dependency.is_required || names.contains(name));
        if let Some((name, dependency)) = service.dependencies.iter().find(|(name, _)| !names.contains(*name)) {
            let error = invalid(format!(
                "`{}` depends on `{}`, which is no service that starts",
                service.name,
                escaped(name)
            ));
            return Err(dependency
                .place
                .blame(error.with_fix("check the name, or turn its profile on")));
        }
    }
    let mut levels = BTreeMap::new();
    for level in 0..services.len() {
        let is_ready = |service: &&Service| {
            !levels.contains_key(&service.name) && service.dependencies.keys().all(|name| levels.contains_key(name))
        };
        let ready: Vec<_> = services
            .iter()
            .filter(is_ready)
            .map(|service| (service.name.clone(), level))
            .collect();
        levels.extend(ready);
    }
    let stuck: Vec<_> = services
        .iter()
        .filter(|service| !levels.contains_key(&service.name))
        .collect();
    if let Some(first) = stuck.first() {
        let names = Vec::from_iter(stuck.iter().map(|service| service.name.as_str())).join(", ");
        return Err(first.place.blame(invalid(format!(
            "`depends_on` has a cycle, so these can never start: {names}"
        ))));
    }
    for service in services.iter_mut() {
        service.level = levels[&service.name];
    }
    services.sort_by_key(|service| service.level);
    Ok(())
}
