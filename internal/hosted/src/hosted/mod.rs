//! A whole backend, for a service that has machines with labels and an end, and can start programs in them.
//!
//! A vendor's crate only translates: see [`Vendor`] and [`Programs`].

mod backend;
mod policy;
mod remote;
mod sandbox;
mod spawn;
mod stamp;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub use backend::{describe, open};
use bytes::Bytes;
pub use policy::Policy;
use sandkit_core::driver::{Settings, async_trait};
use sandkit_core::{Limits, Result, Streamed};

use crate::settings::{Images, deadline, lease, max_lifetime};
use crate::{Launch, Printed, Saved};

/// The settings that [`Terms::read`] takes.
pub const SETTINGS: &[&str] = &["image", "images", "lease", "max_lifetime", "request_timeout"];
/// Stands for the image that a service uses when none is named.
const OWN_IMAGE: &str = "default";

/// Keys and values.
pub type Labels = BTreeMap<String, String>;

/// What does not change about a service, and the settings that every one has.
#[derive(Debug)]
pub struct Terms {
    /// The backend's.
    pub name: &'static str,
    /// The deadline for an ordinary call.
    pub deadline: Duration,
    /// Whether output that is not UTF-8 would be mangled.
    pub is_text_only: bool,
    /// Facts for people.
    pub details: BTreeMap<String, String>,
    images: Images,
    lease: Duration,
    max_lifetime: Duration,
}

impl Terms {
    /// For the service at `url`, whose smallest plan lets a machine live `plan_allows` seconds.
    pub fn read(name: &'static str, url: &str, plan_allows: u64, settings: &Settings) -> Result<Self> {
        let images = Images::read(settings, "image", OWN_IMAGE)?;
        let details = [
            ("service".into(), crate::settings::origin(url)),
            ("image".into(), images.usual.clone()),
        ]
        .into();
        let (deadline, lease, max_lifetime) = (
            deadline(settings)?,
            lease(settings)?,
            max_lifetime(settings, plan_allows)?,
        );
        Ok(Self {
            name,
            deadline,
            is_text_only: false,
            details,
            images,
            lease,
            max_lifetime,
        })
    }
}

/// How long starting, saving or deleting a machine may take, where an ordinary call has `deadline`.
pub fn long(deadline: Duration) -> Duration {
    deadline * 10
}

/// A machine to start.
#[derive(Debug)]
pub struct Order {
    /// No other has it, so the order can be sent twice.
    pub name: String,
    /// What it starts from.
    pub base: Base,
    /// Its labels.
    pub labels: Labels,
    /// In force before it is handed over.
    pub policy: Policy,
    /// How long it runs at least. Where an end cannot be brought forward, no longer.
    pub lasts: Duration,
}

/// What a machine starts from.
#[derive(Debug)]
pub enum Base {
    /// One of the service's images, or its default.
    Image(Option<String>),
    /// A snapshot's handle.
    Snapshot(String),
}

/// A running machine.
#[derive(Debug, Clone)]
pub struct Machine {
    /// Becomes the local part of the sandbox's id.
    pub id: String,
    /// Where its programs are reached, in the vendor's own terms.
    pub door: String,
    /// Its labels.
    pub labels: Labels,
    /// When the service ends it, by this machine's clock.
    pub ends_at: SystemTime,
    /// Names the very image that it runs, if the service says.
    pub image: Option<String>,
    /// Its size.
    pub limits: Limits,
}

/// A machine in a list.
#[derive(Debug)]
pub struct Listed {
    /// As in [`Machine`].
    pub id: String,
    /// Its labels.
    pub labels: Labels,
    /// Whether it has stopped, and is not yet deleted.
    pub is_left_over: bool,
}

/// A service's control plane.
#[async_trait]
pub trait Vendor: Send + Sync + 'static {
    /// Starts one machine, never two, and returns once it runs. After a failure none is left.
    async fn create(&self, order: Order) -> Result<Machine>;

    /// `None` unless it runs.
    async fn get(&self, id: &str) -> Result<Option<Machine>>;

    /// Anyone's machines.
    fn list(&self) -> Streamed<Listed>;

    /// Has it end at `end`, or as near as the service can.
    async fn set_end(&self, machine: &Machine, end: SystemTime) -> Result<()>;

    /// Gives it the labels that `machine` now has.
    async fn set_labels(&self, machine: &Machine) -> Result<()>;

    /// What it may contact, if the service says.
    async fn policy(&self, machine: &Machine) -> Result<Option<Policy>>;

    /// Returns once `policy` is in force.
    async fn set_policy(&self, machine: &Machine, policy: &Policy) -> Result<()>;

    /// Ends and deletes it. One that is not there is a success.
    async fn delete(&self, id: &str) -> Result<()>;

    /// The way into it.
    fn programs(&self, machine: &Machine) -> Arc<dyn Programs>;

    /// Turns an idle machine into a snapshot, under the `name` that it was ordered with. It does not run afterwards.
    async fn save(&self, machine: &Machine, name: &str) -> Result<()>;

    /// See [`Shelf::saved`](crate::Shelf::saved).
    fn saved(&self, name: Option<String>) -> Streamed<Saved>;

    /// See [`Shelf::discard`](crate::Shelf::discard).
    async fn discard(&self, saved: &Saved) -> Result<bool>;
}

/// The programs in one machine. Each has an id that is never used again.
#[async_trait]
pub trait Programs: Send + Sync + 'static {
    /// As [`Service::launch`](crate::Service::launch), with its id.
    async fn start(&self, launch: Launch) -> Result<(String, Streamed<Printed>)>;

    /// The id of the one with this tag that still runs.
    async fn find(&self, tag: &str) -> Result<Option<String>>;

    /// Writes to its input, or with nothing to write, closes it.
    async fn write(&self, id: &str, data: Bytes) -> Result<()>;

    /// Kills it.
    async fn kill(&self, id: &str) -> Result<()>;
}
