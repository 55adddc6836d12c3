//! Finds sandkit's containers among the engine's.
//!
//! Labels cannot change, so the container's name keeps the end of the lifetime, whether it is paused,
//! and a network policy that has changed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine as _};
use bollard::models::{ContainerSummary, ContainerSummaryStateEnum as State};
use bollard::query_parameters::ListContainersOptions;
use sandkit_core::driver::Opened;
use sandkit_core::{Result, SandboxId, SandboxInfo};
use sandkit_host::{AgentSandbox, Record, no_such_sandbox};

use crate::container::{self, Container};
use crate::engine::{Engine, SLOW, with_any_state};
use crate::{Host, owner};

const ID: &str = "sandkit.id";
const OWNER: &str = "sandkit.owner";
const RECORD: &str = "sandkit.record";
const PAUSED: &str = "-paused";

/// Allows for clients whose clocks differ.
const EXPIRY_GRACE: Duration = Duration::from_secs(120);

pub(crate) fn labels(id: &SandboxId, record: Option<String>) -> HashMap<String, String> {
    let always = [(ID, id.to_string()), (OWNER, owner::this_process())];
    always
        .into_iter()
        .chain(record.map(|record| (RECORD, record)))
        .map(|(key, value)| (key.to_owned(), value))
        .collect()
}

/// The name of a new container.
pub(crate) fn name(id: &SandboxId, expires_at: SystemTime) -> String {
    Name {
        expires_at,
        paused: false,
        network: None,
    }
    .of(id)
}

/// What a container's name says.
#[derive(Clone, PartialEq)]
pub(crate) struct Name {
    pub(crate) expires_at: SystemTime,
    pub(crate) paused: bool,
    /// As JSON.
    pub(crate) network: Option<String>,
}

impl Name {
    pub(crate) fn of(&self, id: &SandboxId) -> String {
        let millis = self
            .expires_at
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_millis();
        let network = self
            .network
            .as_ref()
            .map(|json| format!(".{}", BASE64_URL_SAFE_NO_PAD.encode(json)));
        format!(
            "sandkit-{}-{millis}{}{}",
            id.local(),
            if self.paused { PAUSED } else { "" },
            network.unwrap_or_default()
        )
    }

    /// `None` unless `name` is one that sandkit gave the container of `id`.
    pub(crate) fn parse(id: &SandboxId, name: &str) -> Option<Self> {
        let rest = name
            .trim_start_matches('/')
            .strip_prefix(&format!("sandkit-{}-", id.local()))?;
        let (rest, network) = match rest.split_once('.') {
            Some((rest, network)) => (
                rest,
                Some(String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(network).ok()?).ok()?),
            ),
            None => (rest, None),
        };
        let millis = rest.strip_suffix(PAUSED).unwrap_or(rest).parse().ok()?;
        let expires_at = UNIX_EPOCH.checked_add(Duration::from_millis(millis))?;
        Some(Self {
            expires_at,
            paused: rest.ends_with(PAUSED),
            network,
        })
    }

    pub(crate) fn info(&self, record: &Record) -> SandboxInfo {
        record.info(self.expires_at, self.paused, self.network.as_deref())
    }
}

struct Found {
    id: SandboxId,
    container: String,
    name: Name,
    created_at: SystemTime,
    state: State,
    labels: HashMap<String, String>,
}

impl Found {
    /// The name must fit too: a container made from a commit of a sandbox inherits its labels.
    fn ours(summary: ContainerSummary) -> Option<Self> {
        let labels = summary.labels?;
        let id = labels.get(ID)?.parse().ok()?;
        let name = summary.names?.iter().find_map(|name| Name::parse(&id, name))?;
        let created_at = UNIX_EPOCH.checked_add(Duration::from_secs(summary.created?.try_into().ok()?))?;
        Some(Self {
            id,
            container: summary.id?,
            name,
            created_at,
            state: summary.state?,
            labels,
        })
    }

    fn record(&self) -> Option<Result<Record>> {
        self.labels
            .get(RECORD)
            .filter(|_| self.state == State::RUNNING)
            .map(|record| Record::decode(record))
    }

    /// A running agent ends by itself, so this is what never started, or failed to go.
    fn is_abandoned(&self) -> bool {
        let past = |moment: SystemTime, margin| moment.elapsed().is_ok_and(|since| since > margin);
        match self.state {
            State::EXITED | State::DEAD | State::REMOVING => true,
            State::CREATED => {
                self.labels.get(OWNER).is_some_and(|owner| owner::is_dead(owner)) || past(self.created_at, 3 * SLOW)
            }
            _ => past(self.name.expires_at, EXPIRY_GRACE),
        }
    }
}

async fn find(engine: &Engine, label: String) -> Result<Vec<Found>> {
    let options = ListContainersOptions {
        all: true,
        filters: Some(HashMap::from([("label".to_owned(), vec![label])])),
        ..Default::default()
    };
    Ok(engine
        .call(SLOW, with_any_state(engine.api.list_containers(Some(options))))
        .await?
        .into_iter()
        .filter_map(Found::ours)
        .collect())
}

pub(crate) async fn connect(host: &Arc<Host>, id: &SandboxId) -> Result<Opened> {
    let found = find(&host.engine, format!("{ID}={id}"))
        .await?
        .pop()
        .ok_or_else(|| no_such_sandbox(id))?;
    let record = found.record().ok_or_else(|| no_such_sandbox(id))??;
    let container = Container::new(Arc::clone(host), found.container, record.clone());
    AgentSandbox::found(Arc::new(container), &record, found.name.info(&record))
}

pub(crate) async fn list(engine: &Engine) -> Result<Vec<SandboxInfo>> {
    let found = find(engine, ID.to_owned()).await?;
    found
        .iter()
        .filter_map(|found| Some(found.record()?.map(|record| found.name.info(&record))))
        .collect()
}

pub(crate) async fn gc(engine: &Engine) -> Result<Vec<SandboxId>> {
    let mut removed = Vec::new();
    for abandoned in find(engine, ID.to_owned())
        .await?
        .into_iter()
        .filter(Found::is_abandoned)
    {
        container::remove(engine, &abandoned.container).await?;
        removed.push(abandoned.id);
    }
    Ok(removed)
}
