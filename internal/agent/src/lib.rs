//! The agent: the first process in a sandbox, which runs its commands and serves its files.

#![cfg(all(feature = "program", target_os = "linux"))]

mod authorities;
mod confine;
pub mod describe_image;
mod files;
mod gate;
mod halt;
pub mod kept;
mod lease;
pub mod machine;
mod memory;
mod ports;
mod preload;
mod process;
pub mod resident;
mod restorable;
mod saving;
mod setup;
pub mod tethered;
pub mod tunnelled;
mod unsavable;
mod usage;
mod users;

use std::fs::File;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::time::SystemTime;

use gate::{Client, Gate};
use halt::Halt;
use lease::Lease;
use process::{OomWatch, Pens, Processes};
use rustix::thread::CapabilitySet;
use setup::Environment;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio::task::spawn_local;

use sandkit_linux::context;
use sandkit_protocol::boot::Boot;
use sandkit_protocol::layer::Disk;
use sandkit_protocol::wire::{
    Connection, Failure, FailureKind, Incoming, Key, Message, ProcessCall, Receiver, Request, Sender,
};

/// The last message of a reply.
type Reply = Result<Message, Failure>;

struct Agent {
    key: Key,
    environment: Result<Environment, Failure>,
    processes: Rc<Processes>,
    halt: Rc<Halt>,
    gate: Rc<Gate>,
    /// `None` when a keeper decides the sandbox's end.
    lease: Option<Rc<Lease>>,
    answered: Rc<Notify>,
    started_at: SystemTime,
    own_disk: Option<Disk>,
}

/// What differs between the places where the agent runs.
struct Surroundings {
    oom_counter: Option<File>,
    lease: Option<Rc<Lease>>,
    /// The sandbox's overlay, where only the agent can read it.
    own_disk: Option<Disk>,
    /// Capabilities that the agent keeps, and no command gets.
    retained: CapabilitySet,
}

impl Default for Surroundings {
    fn default() -> Self {
        Self {
            oom_counter: None,
            lease: None,
            own_disk: None,
            retained: CapabilitySet::empty(),
        }
    }
}

impl Agent {
    /// `restored` is how applying the sandbox's layer went.
    fn start(
        boot: Boot,
        Surroundings {
            oom_counter,
            lease,
            own_disk,
            retained,
        }: Surroundings,
        restored: Result<(), Failure>,
    ) -> io::Result<Rc<Self>> {
        let (oom, pens) = (OomWatch::new(oom_counter), Pens::if_needed()?);
        let stops_by_tracing = boot
            .confinement
            .as_ref()
            .is_some_and(|confinement| confinement.stops_by_tracing);
        let retained = if stops_by_tracing {
            retained | CapabilitySet::SYS_PTRACE
        } else {
            retained
        };
        confine::apply(boot.confinement.as_ref(), retained).map_err(context("cannot confine the sandbox"))?;
        let limit = boot
            .confinement
            .as_ref()
            .and_then(|confinement| confinement.process_limit);
        let (key, processes) = (boot.key, Processes::start(oom, pens, limit)?);
        let environment = restored.and_then(|()| Environment::prepare(boot));
        // An image with no `/etc` to write in has no program that needs it.
        preload::settle().ok();
        Ok(Rc::new(Self {
            key,
            environment,
            halt: Halt::start(Rc::clone(&processes), stops_by_tracing),
            gate: Gate::new(),
            processes,
            lease,
            answered: memory::return_after_use(),
            started_at: SystemTime::now(),
            own_disk,
        }))
    }

    /// The agent of a clone, which has this one's processes and its own settings.
    async fn cloned(&self, boot: Boot) -> Rc<Self> {
        self.gate.close_proxy().await;
        self.halt.resume();
        Rc::new(Self {
            key: boot.key,
            environment: Environment::prepare(boot),
            processes: Rc::clone(&self.processes),
            halt: Rc::clone(&self.halt),
            gate: Rc::clone(&self.gate),
            lease: None,
            answered: Rc::clone(&self.answered),
            started_at: self.started_at,
            own_disk: self.own_disk.clone(),
        })
    }

    /// Serves one client until it leaves or breaks the protocol.
    async fn serve(self: Rc<Self>, reader: impl AsyncRead + Unpin, writer: impl AsyncWrite + Unpin) {
        let client = self.gate.admit();
        let accept = |incoming| drop(spawn_local(Rc::clone(&self).answer(client, incoming)));
        Connection::serve(reader, writer, self.key, accept).await.ok();
    }

    async fn answer(
        self: Rc<Self>,
        client: Client,
        Incoming {
            request,
            sender,
            mut receiver,
        }: Incoming,
    ) {
        let reply = match request {
            // What its caller sent before leaving must still reach the workload.
            Ok(request @ (Request::Take(_) | Request::Tunnel)) => {
                self.perform(client, request, &sender, &mut receiver).await
            }
            // When the caller leaves, the work is dropped, which undoes what it had half done.
            Ok(request) => tokio::select! {
                biased;
                reply = self.perform(client, request, &sender, &mut receiver) => reply,
                () = sender.closed() => return self.answered.notify_one(),
            },
            Err(cause) => Err(Failure::new(
                FailureKind::Unsupported,
                format!("this sandbox's agent does not know the call: {cause}"),
            )),
        };
        sender.message(&reply.unwrap_or_else(Message::Failed)).await.ok();
        self.answered.notify_one();
    }

    async fn perform(
        self: &Rc<Self>,
        client: Client,
        request: Request,
        sender: &Sender,
        receiver: &mut Receiver,
    ) -> Reply {
        // Even an agent that could not set up must get its client the reason.
        let environment = || self.environment.as_ref().map_err(Clone::clone);
        let lease = || {
            self.lease
                .as_ref()
                .ok_or_else(|| Failure::new(FailureKind::Unsupported, "a keeper holds this sandbox's lease"))
        };
        if let Request::Exec(_)
        | Request::Process { .. }
        | Request::Processes
        | Request::Dial(_)
        | Request::File { .. } = request
        {
            // A command that was admitted must get its input.
            if !matches!(
                request,
                Request::Process {
                    call: ProcessCall::Supply,
                    ..
                }
            ) {
                self.halt.refuse_if_paused()?;
            }
            self.halt.released().await;
        }
        match request {
            Request::Check => environment().map(drop)?,
            Request::Extend(remaining) => lease()?.deadline.extend(remaining),
            Request::Detach => lease()?.detached.set(true),
            Request::Renew(length) => lease()?.owner_due.extend(length),
            Request::End => lease()?.end(),
            Request::Tunnel => self.serve_through(sender, receiver).await,
            Request::FreeMemory(bytes) => self.processes.kill_largest(bytes),
            Request::Pause => self.halt.pause().await,
            Request::Resume => self.halt.resume(),
            Request::Hold { checkpoint } => {
                let _hold = self.halt.hold().await;
                let _suspended = if checkpoint.is_some_and(|saves| !saves.polled_tcp) {
                    Some(self.gate.suspend().await)
                } else {
                    None
                };
                if let Some(saves) = checkpoint {
                    unsavable::refuse(saves)?;
                    restorable::note_checkpoint();
                }
                sender
                    .message(&Message::Held {
                        home: environment()?.home(),
                        mounted: Vec::new(),
                    })
                    .await?;
                receiver.next().await?;
            }
            Request::Pack => {
                let _hold = self.halt.hold().await;
                return saving::pack(environment()?.home(), self.started_at, sender, receiver).await;
            }
            Request::PackOwn(part) => {
                let disk = self
                    .own_disk
                    .as_ref()
                    .ok_or_else(|| Failure::new(FailureKind::Unsupported, "this agent has no disk of its own"))?;
                let _hold = self.halt.hold().await;
                return saving::pack_own(disk, part, environment()?.home(), sender, receiver).await;
            }
            Request::Exec(mut exec) => {
                exec.env = self.gate.variables(client).into_iter().chain(exec.env).collect();
                return self.processes.exec(exec, environment()?, sender).await;
            }
            Request::Listen(door) => self.gate.listen(client, door, sender).await?,
            Request::Take(door) => self.gate.take(client, door, sender, receiver).await?,
            Request::Proxy(settings) => self.gate.open_proxy(client, settings)?,
            Request::Usage => return usage::report(&self.processes.adopters(), sender).await,
            Request::Process { id, call } => return self.processes.find(id)?.perform(call, sender, receiver).await,
            Request::Processes => return self.processes.list(sender).await,
            Request::Dial(port) => ports::dial(port, sender, receiver).await?,
            Request::File { path, user, call } => {
                return files::perform(
                    path.as_path(),
                    &environment()?.user(user.as_deref())?,
                    call,
                    sender,
                    receiver,
                )
                .await;
            }
        }
        Ok(Message::Done)
    }

    /// Serves the client whose connection a keeper carries on this stream.
    async fn serve_through(self: &Rc<Self>, sender: &Sender, receiver: &mut Receiver) {
        let client = self.gate.admit();
        let accept = |incoming| {
            // Boxed, since an answer may come here again.
            let answer: Pin<Box<dyn Future<Output = ()>>> = Box::pin(Rc::clone(self).answer(client, incoming));
            spawn_local(answer);
        };
        Connection::serve_inside(sender, receiver, self.key, accept).await.ok();
    }
}
