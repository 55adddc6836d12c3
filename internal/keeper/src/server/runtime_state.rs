//! What a runtime's supervisor shares with the part of the keeper that answers clients.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use tokio::net::UnixStream;
use tokio::sync::mpsc;

use super::agent_link::AgentLink;

/// The connections of the clients that have asked for a checkpoint.
pub(super) type CheckpointRequests = mpsc::UnboundedReceiver<UnixStream>;

pub(super) struct RuntimeState {
    link: RefCell<Rc<AgentLink>>,
    /// Whether the runtime is stopped for a checkpoint or is booting, so that a silent agent is no fault.
    pub(super) is_silence_expected: Cell<bool>,
    /// Whether a client has had the agent pause the workload.
    pub(super) is_paused: Cell<bool>,
}

impl RuntimeState {
    pub(super) fn new(link: AgentLink) -> Rc<Self> {
        Rc::new(Self {
            link: RefCell::new(Rc::new(link)),
            is_silence_expected: Cell::new(false),
            is_paused: Cell::new(false),
        })
    }

    /// The link to the current agent.
    pub(super) fn link(&self) -> Rc<AgentLink> {
        self.link.borrow().clone()
    }

    /// Switches to the agent of a restarted runtime, and returns the old link.
    pub(super) fn replace_link(&self, link: AgentLink) -> Rc<AgentLink> {
        self.link.replace(Rc::new(link))
    }
}
