//! The agent in a pod. Every client comes through a relay, on a stream that the cluster may cut at any time.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::resident::{listen, next_relay, surroundings};
use super::{Agent, Lease};
use sandkit_linux::{self as os, interfaces};
use sandkit_protocol::plan::read_line;
use sandkit_protocol::pod::{Claim, FORGOTTEN, Greeting, KEPT_FOR, UNCLAIMED_FOR};
use sandkit_protocol::wire::{Failure, FailureKind, Parting, Tether};

const MAX_GREETING: u64 = 8 << 20;

/// A relay's stream, and how much its client has received.
type Leg = (UnixStream, u64);

pub fn run() -> io::Result<()> {
    // A relay then has a capability that no command has, so none can look into it, even as it starts.
    remove_capability_from_bounding_set(CapabilitySet::SETPCAP).map_err(os::context("cannot give up SETPCAP"))?;
    let listener = listen()?;
    os::block_on(async {
        let listener = UnixListener::from_std(listener)?;
        let unclaimed = |_| io::Error::other("no client came for this pod");
        let (claim, tether, stream) = timeout(UNCLAIMED_FOR, await_claim(&listener))
            .await
            .map_err(unclaimed)?;
        let Claim {
            mut boot,
            lifetime,
            lease: length,
            memory_is_limited,
            is_offline,
        } = claim;
        boot.env = image_variables().into_iter().chain(boot.env).collect();
        let lease = Lease::new(lifetime);
        lease.owner_due.extend(length);
        let fitness = if is_offline { require_offline() } else { Ok(()) };
        let agent = Agent::start(boot, surroundings(&lease, memory_is_limited), fitness)?;
        let clients = Rc::new(Clients {
            agent,
            tethers: RefCell::default(),
        });
        clients.admit(tether, (stream, 0)).await;
        spawn_local(async move {
            loop {
                spawn_local(Rc::clone(&clients).greet(next_relay(&listener).await));
            }
        });
        lease.exit_when_over(lease.owner_due.passed()).await
    })
}

/// Nothing else runs yet, so whoever comes first is the owner.
async fn await_claim(listener: &UnixListener) -> (Claim, u64, UnixStream) {
    loop {
        let mut stream = next_relay(listener).await;
        if let Some(Greeting {
            tether,
            claim: Some(claim),
            ..
        }) = read_greeting(&mut stream).await
        {
            return (claim, tether, stream);
        }
    }
}

async fn read_greeting(stream: &mut UnixStream) -> Option<Greeting> {
    timeout(KEPT_FOR, read_line(&mut stream.take(MAX_GREETING), &mut Vec::new()))
        .await
        .ok()?
        .ok()?
}

/// The container's, without those that the kubelet and the runtime add.
fn image_variables() -> BTreeMap<String, String> {
    let own = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    own.filter(|(name, value)| match name.as_str() {
        "HOSTNAME" => false,
        "HOME" => !matches!(value.as_str(), "" | "/" | "/root"),
        name => !name.starts_with("KUBERNETES_SERVICE_") && !name.starts_with("KUBERNETES_PORT"),
    })
    .collect()
}

/// A runtime may accept the call that takes an interface down, and do nothing.
fn require_offline() -> Result<(), Failure> {
    interfaces::raised()?.first().map_or(Ok(()), |name| {
        let message = format!("the network `none` cannot be enforced: this runtime keeps the interface {name} up");
        Err(Failure::new(FailureKind::Unsupported, message))
    })
}

struct Clients {
    agent: Rc<Agent>,
    tethers: RefCell<HashMap<u64, mpsc::UnboundedSender<Leg>>>,
}

impl Clients {
    async fn greet(self: Rc<Self>, mut stream: UnixStream) {
        let Some(Greeting {
            key, tether, received, ..
        }) = read_greeting(&mut stream).await
        else {
            return;
        };
        // One comparison of the whole key, so that its timing tells nothing.
        if u128::from_ne_bytes(key.0) == u128::from_ne_bytes(self.agent.key.0) {
            self.admit(tether, (stream, received)).await;
        }
    }

    async fn admit(self: &Rc<Self>, id: u64, (mut stream, received): Leg) {
        let known = self.tethers.borrow().get(&id).cloned();
        match known {
            Some(legs) => drop(legs.send((stream, received))),
            // A client sends no request before it has been answered, so none can run twice.
            None if received == 0 => {
                let (legs, later) = mpsc::unbounded_channel();
                self.tethers.borrow_mut().insert(id, legs);
                spawn_local(Rc::clone(self).serve(id, (stream, received), later));
            }
            None => drop(stream.write_u64(FORGOTTEN).await),
        }
    }

    async fn serve(self: Rc<Self>, id: u64, first: Leg, mut later: mpsc::UnboundedReceiver<Leg>) {
        let (mut tether, channel) = Tether::new();
        let (reader, writer) = tokio::io::split(channel);
        spawn_local(Rc::clone(&self.agent).serve(reader, writer));
        let mut next = Some(first);
        while let Some((mut stream, received)) = next {
            os::widen(&stream);
            let carried = async {
                stream.write_u64(tether.received()).await.ok();
                let (reader, writer) = stream.split();
                // A silent client may only be suspended.
                tether.carry(reader, writer, received, Duration::MAX).await
            };
            next = tokio::select! {
                newer = later.recv() => newer,
                parting = carried => match parting {
                    Parting::Cut => timeout(KEPT_FOR, later.recv()).await.ok().flatten(),
                    Parting::Ended => None,
                },
            };
        }
        self.tethers.borrow_mut().remove(&id);
    }
}
