//! Finds sandkit's containers among the engine's, to connect to, list or garbage-collect them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State};
use bollard::query_parameters::ListContainersOptions;
use sandkit_core::driver::Opened;
use sandkit_core::{Error, ErrorKind, Filter, Result, SandboxId, SandboxInfo};
use sandkit_host::{AgentDriver, ContainerKeeper, SandboxDescriptor, ended_or_unknown};
use sandkit_protocol::plan::EndReason;

use crate::container::Container;
use crate::container_config::{DESCRIPTOR_LABEL, ID_LABEL, MEMBER_LABEL, OWNER_LABEL, member_label_value};
use crate::container_name::NameState;
use crate::end_reason::Ending;
use crate::engine::{Engine, OPERATION_TIMEOUT, accept_podman_states};
use crate::state::BackendState;
use crate::{end_reason, layers, owner};

/// How long `gc` leaves an expired container alone, because clients' clocks differ.
const EXPIRY_GRACE: Duration = Duration::from_secs(120);
/// How long `gc` leaves alone a container that has not started: the time to create, attach to and start it.
const START_GRACE: Duration = OPERATION_TIMEOUT.saturating_mul(3);

/// One of sandkit's containers in the engine's list: a sandbox, or a helper container.
pub(crate) struct ListedContainer {
    sandbox_id: SandboxId,
    pub(crate) container_id: String,
    pub(crate) name_state: NameState,
    created_at: SystemTime,
    state: State,
    labels: HashMap<String, String>,
}

impl ListedContainer {
    /// Returns `None` for a container that is not sandkit's.
    ///
    /// Both the name and the labels must be sandkit's, because a container made from a `docker commit` of a sandbox
    /// inherits the labels.
    fn from_summary(summary: ContainerSummary) -> Option<Self> {
        let labels = summary.labels?;
        let sandbox_id = labels.get(ID_LABEL)?.parse().ok()?;
        let name_state = summary
            .names?
            .iter()
            .find_map(|name| NameState::decode(&sandbox_id, name))?;
        let created_seconds = summary.created?.try_into().ok()?;
        Some(Self {
            sandbox_id,
            container_id: summary.id?,
            name_state,
            created_at: UNIX_EPOCH.checked_add(Duration::from_secs(created_seconds))?,
            state: summary.state?,
            labels,
        })
    }

    /// Returns `None` for a helper container, and for a container that is not running.
    fn descriptor(&self) -> Result<Option<SandboxDescriptor>> {
        match self.labels.get(DESCRIPTOR_LABEL) {
            Some(encoded) if self.state == State::RUNNING => SandboxDescriptor::decode(encoded).map(Some),
            _ => Ok(None),
        }
    }

    /// The descriptor of a persistent sandbox whose container does not run, even if its lifetime has ended.
    fn stopped_descriptor(&self) -> Option<SandboxDescriptor> {
        let encoded = self
            .labels
            .get(DESCRIPTOR_LABEL)
            .filter(|_| self.state == State::EXITED)?;
        SandboxDescriptor::decode(encoded)
            .ok()
            .filter(SandboxDescriptor::is_persistent)
    }

    /// Such a container may be a persistent sandbox of a later release.
    fn has_unknown_descriptor(&self) -> bool {
        let encoded = self.labels.get(DESCRIPTOR_LABEL);
        encoded.is_some_and(|encoded| SandboxDescriptor::decode(encoded).is_err())
    }

    fn has_expired(&self) -> bool {
        self.name_state.expires_at <= SystemTime::now()
    }

    /// The descriptor and the info of a sandbox that runs, or is stopped and can be started.
    fn sandbox(&self) -> Result<Option<(SandboxDescriptor, SandboxInfo)>> {
        let descriptor = self
            .descriptor()?
            .or_else(|| self.stopped_descriptor().filter(|_| !self.has_expired()));
        Ok(descriptor.map(|descriptor| {
            let info = self.name_state.sandbox_info(&descriptor, self.state != State::RUNNING);
            (descriptor, info)
        }))
    }

    /// A running agent ends by itself, so only a container that never started or failed to go away is abandoned.
    fn is_abandoned(&self) -> bool {
        let is_overdue = |time: SystemTime, grace| time.elapsed().is_ok_and(|elapsed| elapsed > grace);
        match self.state {
            State::EXITED if self.stopped_descriptor().is_some() || self.has_unknown_descriptor() => self.has_expired(),
            State::EXITED | State::DEAD | State::REMOVING => true,
            State::CREATED => {
                let is_owner_dead = self.labels.get(OWNER_LABEL).is_some_and(|owner| owner::is_dead(owner));
                is_owner_dead || is_overdue(self.created_at, START_GRACE)
            }
            _ => is_overdue(self.name_state.expires_at, EXPIRY_GRACE),
        }
    }
}

/// `label_filter` is `KEY` or `KEY=VALUE`.
async fn find_containers(engine: &Engine, label_filter: String) -> Result<Vec<ListedContainer>> {
    let options = ListContainersOptions {
        all: true,
        filters: Some(HashMap::from([("label".to_owned(), vec![label_filter])])),
        ..Default::default()
    };
    let list = accept_podman_states(engine.api.list_containers(Some(options)));
    let summaries = engine.call(OPERATION_TIMEOUT, list).await?;
    Ok(summaries
        .into_iter()
        .filter_map(ListedContainer::from_summary)
        .collect())
}

/// The running or stopped sandbox `id`. Fails with `Gone`, and the cause, if there is none.
pub(crate) async fn find(
    backend: &BackendState,
    id: &SandboxId,
) -> Result<(ListedContainer, SandboxDescriptor, SandboxInfo)> {
    let listed = find_containers(&backend.engine, format!("{ID_LABEL}={id}"))
        .await?
        .pop();
    let reason = match listed
        .map(|listed| Ok::<_, Error>((listed.sandbox()?, listed)))
        .transpose()?
    {
        Some((Some((descriptor, info)), listed)) => return Ok((listed, descriptor, info)),
        Some((None, listed)) if listed.has_expired() => Some(EndReason::Expired),
        Some((None, _)) => end_reason::find(backend, id, Ending::JustNow, Vec::new()).await,
        None => end_reason::find(backend, id, Ending::Earlier, Vec::new()).await,
    };
    Err(ended_or_unknown(id, reason.as_ref()))
}

pub(crate) async fn connect(backend: &Arc<BackendState>, id: &SandboxId) -> Result<Opened> {
    let (listed, descriptor, info) = find(backend, id).await?;
    let mut container = Container::new(Arc::clone(backend), listed.container_id, descriptor.clone());
    if backend.is_on_this_machine {
        container.keeper = ContainerKeeper::connect(&backend.home, &descriptor).await?;
    }
    AgentDriver::open_existing(Arc::new(container), &descriptor, info)
}

/// The running container that has the name `hostname` in `group`.
pub(crate) async fn find_member(backend: &Arc<BackendState>, group: &str, hostname: &str) -> Result<Option<Container>> {
    let filter = format!("{MEMBER_LABEL}={}", member_label_value(group, hostname));
    for listed in find_containers(&backend.engine, filter).await? {
        if let Some(descriptor) = listed.descriptor()?
            && descriptor.member_name() == Some((group, hostname))
            && shares_groups(backend, &descriptor)
        {
            return Ok(Some(Container::new(
                Arc::clone(backend),
                listed.container_id,
                descriptor,
            )));
        }
    }
    Ok(None)
}

/// Whether the sandbox's group name means what it means to this client. With a keeper, a group lies within one home.
fn shares_groups(backend: &BackendState, descriptor: &SandboxDescriptor) -> bool {
    descriptor.keeper_folder.as_ref().is_none_or(|folder| {
        // The home may be spelt in another way.
        let folder_here = backend.home.state_path(crate::NAME).join(descriptor.id().as_str());
        folder.as_path() == folder_here || folder_here.exists()
    })
}

/// Fails if `group` has members that would not find a new one: those with a keeper and those without look in different places.
pub(crate) async fn require_same_kind_of_members(backend: &BackendState, group: &str) -> Result<()> {
    for listed in find_containers(&backend.engine, ID_LABEL.to_owned()).await? {
        if let Some(descriptor) = listed.descriptor()?
            && listed.name_state.sandbox_info(&descriptor, false).group.as_deref() == Some(group)
            && shares_groups(backend, &descriptor)
            && descriptor.keeper_folder.is_some() != backend.has_keepers()
        {
            let message = format!("the group `{group}` has members that reach the engine in another way");
            let fix = "spawn every member from the same machine, with the same `channel` setting";
            return Err(Error::new(ErrorKind::Unsupported, message).with_fix(fix));
        }
    }
    Ok(())
}

pub(crate) async fn list(backend: &BackendState, filter: &Filter) -> Result<Vec<SandboxInfo>> {
    let mut sandboxes = Vec::new();
    for listed in find_containers(&backend.engine, ID_LABEL.to_owned()).await? {
        let Some((descriptor, mut info)) = listed.sandbox()? else {
            continue;
        };
        if !shares_groups(backend, &descriptor) {
            if filter.get_group().is_some() {
                continue;
            }
            let explanation = "its keeper is in another SANDKIT_HOME";
            info.details.insert("other_home".into(), explanation.into());
        }
        sandboxes.push(info);
    }
    Ok(sandboxes)
}

/// Removes the abandoned containers, and returns their sandbox ids.
pub(crate) async fn gc(backend: &Arc<BackendState>) -> Result<Vec<SandboxId>> {
    // A sandbox gets its folder after its container, so the folders are listed first.
    let mut ended = layers::sandboxes_with_layers(backend).await?;
    let mut removed = Vec::new();
    for listed in find_containers(&backend.engine, ID_LABEL.to_owned()).await? {
        if !listed.is_abandoned() {
            ended.remove(&listed.sandbox_id);
            continue;
        }
        if listed.has_expired() {
            end_reason::note(backend, &listed.sandbox_id, EndReason::Expired).await;
        }
        backend.engine.remove_container(&listed.container_id).await?;
        tracing::debug!(sandbox = %listed.sandbox_id, "removed an abandoned container");
        removed.push(listed.sandbox_id);
    }
    for id in ended {
        layers::release(backend, &id).await?;
    }
    Ok(removed)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A container that was created, and that expired, `age` ago.
    fn container(state: State, age: Duration) -> ListedContainer {
        let time = SystemTime::now() - age;
        ListedContainer {
            sandbox_id: SandboxId::random(crate::NAME).unwrap(),
            container_id: String::new(),
            name_state: NameState::new(time),
            created_at: time,
            state,
            labels: HashMap::new(),
        }
    }

    #[test]
    fn a_container_is_abandoned_once_it_has_ended_or_its_grace_has_passed() {
        assert!(container(State::EXITED, Duration::ZERO).is_abandoned());
        for (state, grace) in [(State::RUNNING, EXPIRY_GRACE), (State::CREATED, START_GRACE)] {
            assert!(!container(state, grace / 2).is_abandoned());
            assert!(container(state, grace * 2).is_abandoned());
        }
    }
}
