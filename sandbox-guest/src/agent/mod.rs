//! The agent: the first process in a sandbox, which runs its commands and serves its files.

mod confine;
mod files;
pub(crate) mod kept;
mod memory;
mod process;
pub(crate) mod resident;
mod setup;
mod users;

use std::fs::File;
use std::io;
use std::rc::Rc;

use process::{OomWatch, Processes};
use resident::Lease;
use setup::Environment;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio::task::spawn_local;

use crate::boot::Boot;
use crate::os::context;
use crate::wire::{Connection, Failure, FailureKind, Incoming, Key, Message, Receiver, Request, Sender};

/// The last message of a reply.
type Reply = Result<Message, Failure>;

struct Agent {
    key: Key,
    environment: Result<Environment, Failure>,
    processes: Rc<Processes>,
    /// `None` when a keeper decides the sandbox's end.
    lease: Option<Rc<Lease>>,
    answered: Rc<Notify>,
}

impl Agent {
    fn start(boot: Boot, oom_counter: Option<File>, lease: Option<Rc<Lease>>) -> io::Result<Rc<Self>> {
        let oom = OomWatch::new(oom_counter);
        confine::apply(boot.confinement.as_ref()).map_err(context("cannot confine the sandbox"))?;
        let (key, processes) = (boot.key, Processes::start(oom)?);
        Ok(Rc::new(Self {
            key,
            environment: Environment::prepare(boot),
            processes,
            lease,
            answered: memory::return_after_use(),
        }))
    }

    /// Serves one client until it leaves or breaks the protocol.
    async fn serve(self: Rc<Self>, reader: impl AsyncRead + Unpin, writer: impl AsyncWrite + Unpin) {
        let accept = |incoming| drop(spawn_local(Rc::clone(&self).answer(incoming)));
        Connection::serve(reader, writer, self.key, accept).await.ok();
    }

    async fn answer(self: Rc<Self>, Incoming { request, sender, mut receiver }: Incoming) {
        let reply = match request {
            // When the caller leaves, the work is dropped, which undoes what it had half done.
            Ok(request) => tokio::select! {
                biased;
                reply = self.perform(request, &sender, &mut receiver) => reply,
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

    async fn perform(&self, request: Request, sender: &Sender, receiver: &mut Receiver) -> Reply {
        let environment = self.environment.as_ref().map_err(Clone::clone)?;
        let lease = || {
            self.lease
                .as_ref()
                .ok_or_else(|| Failure::new(FailureKind::Unsupported, "a keeper holds this sandbox's lease"))
        };
        match request {
            Request::Check => Ok(Message::Done),
            Request::Extend(remaining) => lease().map(|lease| lease.deadline.extend(remaining)).map(|()| Message::Done),
            Request::Detach => lease().map(|lease| lease.detached.set(true)).map(|()| Message::Done),
            Request::Exec(exec) => self.processes.exec(exec, environment, sender).await,
            Request::Process { id, call } => self.processes.find(id)?.perform(call, sender, receiver).await,
            Request::Processes => self.processes.list(sender).await,
            Request::File { path, user, call } => {
                files::perform(path.as_path(), &environment.user(user.as_deref())?, call, sender, receiver).await
            }
        }
    }
}
