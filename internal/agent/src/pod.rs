//! The agent in a Kubernetes pod, where there is no keeper.
//!
//! Every client comes through a relay, whose connection the cluster may break at any time. So each client's channel
//! is a [`ResumableStream`], and the owner shows that it is alive by renewing a lease.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use sandkit_linux::{block_on, context, enlarge_send_buffer, interfaces, link};
use sandkit_protocol::plan::read_line;
use sandkit_protocol::pod::{OWNER_CONNECT_TIMEOUT, PodConfig, RECONNECT_TIMEOUT, RelayHello, UNKNOWN_STREAM};
use sandkit_protocol::wire::{Disconnect, Failure, FailureKind, ResumableStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::agent::{Agent, RuntimeOptions};
use crate::container::open_oom_counter;
use crate::exit_conditions::ExitConditions;
use crate::{confine, describe_image, relay};

const MAX_HELLO_SIZE: u64 = 8 << 20;

/// One relay's connection, which begins or resumes a client's stream.
struct RelayConnection {
    socket: UnixStream,
    stream_id: u64,
    /// How many bytes of the stream the client has received.
    client_received: u64,
}

/// Waits for the owner's settings, serves clients until the lease or the lifetime ends, and then exits.
pub fn run() -> io::Result<()> {
    if !describe_image::is_root() {
        // The container runs as the image's user. It stays, so that the owner can find that out and replace the pod.
        std::thread::sleep(OWNER_CONNECT_TIMEOUT);
        return Err(io::Error::other("the agent does not run as root"));
    }
    // A relay then has a capability that no command has, so no command can trace one, even as it starts.
    remove_capability_from_bounding_set(CapabilitySet::MKNOD).map_err(context("cannot give up MKNOD"))?;
    confine::hide_audit_log()?;
    let listener = relay::listen()?;
    block_on(async {
        let listener = UnixListener::from_std(listener)?;
        let (pod_config, owner) = timeout(OWNER_CONNECT_TIMEOUT, accept_owner(&listener))
            .await
            .map_err(|_| io::Error::other("no client came for this pod"))?;
        let exit_conditions = ExitConditions::new(pod_config.lifetime);
        exit_conditions.lease.extend(pod_config.lease);
        let clients = Rc::new(Clients {
            agent: start_agent(pod_config, &exit_conditions)?,
            streams: RefCell::default(),
        });
        clients.begin_or_resume(owner).await;
        spawn_local(async move {
            loop {
                let socket = relay::accept(&listener).await;
                spawn_local(Rc::clone(&clients).authenticate(socket));
            }
        });
        exit_conditions.exit_when_met(exit_conditions.lease.expired()).await
    })
}

/// No workload runs yet, so the first client that brings settings is the owner.
async fn accept_owner(listener: &UnixListener) -> (PodConfig, RelayConnection) {
    loop {
        let mut socket = relay::accept(listener).await;
        if let Some(hello) = read_hello(&mut socket).await
            && let Some(pod_config) = hello.pod_config
        {
            let connection = RelayConnection {
                socket,
                stream_id: hello.stream_id,
                client_received: 0,
            };
            return (pod_config, connection);
        }
    }
}

async fn read_hello(socket: &mut UnixStream) -> Option<RelayHello> {
    let mut limited = socket.take(MAX_HELLO_SIZE);
    match timeout(RECONNECT_TIMEOUT, read_line(&mut limited, &mut Vec::new())).await {
        Ok(Ok(hello)) => hello,
        _ => None,
    }
}

fn start_agent(pod_config: PodConfig, exit_conditions: &Rc<ExitConditions>) -> io::Result<Rc<Agent>> {
    let mut config = pod_config.config;
    config.env = image_variables().into_iter().chain(config.env).collect();
    let network_check = if pod_config.is_offline {
        require_offline()
    } else {
        Ok(())
    };
    let options = RuntimeOptions {
        oom_counter: if pod_config.memory_is_limited {
            open_oom_counter()
        } else {
            None
        },
        exit_conditions: Some(Rc::clone(exit_conditions)),
        ..RuntimeOptions::default()
    };
    Agent::start(config, options, network_check)
}

/// The container's environment variables, without those that the kubelet and the container runtime add.
fn image_variables() -> BTreeMap<String, String> {
    std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()))
        .filter(|(name, value)| match name.as_str() {
            "HOSTNAME" => false,
            "HOME" => !matches!(value.as_str(), "" | "/" | "/root"),
            name => !name.starts_with("KUBERNETES_SERVICE_") && !name.starts_with("KUBERNETES_PORT"),
        })
        .collect()
}

/// Fails if an interface other than the link is up. A container runtime may accept the ioctl that takes one down, and do nothing.
fn require_offline() -> Result<(), Failure> {
    let enabled = interfaces::list_enabled()?;
    let Some(name) = enabled.iter().find(|name| !link::is_link_in_pod(name)) else {
        return Ok(());
    };
    let message = format!("the network `none` cannot be enforced: this runtime keeps the interface {name} up");
    Err(Failure::new(FailureKind::Unsupported, message))
}

struct Clients {
    agent: Rc<Agent>,
    /// For each stream id, passes a new connection to the task that serves that stream.
    streams: RefCell<HashMap<u64, mpsc::UnboundedSender<RelayConnection>>>,
}

impl Clients {
    /// Reads a relay's hello, and serves the relay if the hello has the key.
    async fn authenticate(self: Rc<Self>, mut socket: UnixStream) {
        let Some(hello) = read_hello(&mut socket).await else {
            return;
        };
        // The key is compared as one integer, so that the timing reveals nothing about it.
        if u128::from_ne_bytes(hello.key.0) == u128::from_ne_bytes(self.agent.key.0) {
            let connection = RelayConnection {
                socket,
                stream_id: hello.stream_id,
                client_received: hello.received,
            };
            self.begin_or_resume(connection).await;
        }
    }

    async fn begin_or_resume(self: &Rc<Self>, mut connection: RelayConnection) {
        let existing = self.streams.borrow().get(&connection.stream_id).cloned();
        if let Some(stream_task) = existing {
            stream_task.send(connection).ok();
        } else if connection.client_received == 0 {
            // A client sends no request before it has had an answer, so a new stream cannot repeat a request.
            let (stream_task, reconnections) = mpsc::unbounded_channel();
            self.streams.borrow_mut().insert(connection.stream_id, stream_task);
            spawn_local(Rc::clone(self).serve_stream(connection, reconnections));
        } else {
            connection.socket.write_u64(UNKNOWN_STREAM).await.ok();
        }
    }

    /// Serves one client over `first`, and then over each connection that replaces it.
    async fn serve_stream(
        self: Rc<Self>,
        first: RelayConnection,
        mut reconnections: mpsc::UnboundedReceiver<RelayConnection>,
    ) {
        let stream_id = first.stream_id;
        let (mut stream, channel) = ResumableStream::new();
        let (reader, writer) = tokio::io::split(channel);
        spawn_local(Rc::clone(&self.agent).serve(reader, writer));
        let mut next = Some(first);
        while let Some(RelayConnection {
            mut socket,
            client_received,
            ..
        }) = next
        {
            enlarge_send_buffer(&socket);
            let run_connection = async {
                socket.write_u64(stream.received()).await.ok();
                let (reader, writer) = socket.split();
                // There is no idle timeout, since a silent client may only be suspended.
                stream.run_over(reader, writer, client_received, Duration::MAX).await
            };
            next = tokio::select! {
                newer = reconnections.recv() => newer,
                disconnect = run_connection => match disconnect {
                    Disconnect::Interrupted => timeout(RECONNECT_TIMEOUT, reconnections.recv()).await.ok().flatten(),
                    Disconnect::Ended => None,
                },
            };
        }
        self.streams.borrow_mut().remove(&stream_id);
    }
}
