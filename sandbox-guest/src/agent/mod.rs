//! The agent: the first process in a sandbox, which runs its commands and serves its files.

mod confine;
mod files;
mod memory;
mod process;
mod setup;
mod users;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as StdStream;
use std::rc::Rc;

use process::{OomWatch, Processes};
use setup::Environment;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::task::spawn_local;

use crate::boot::Boot;
use crate::os::{self, context, parcel};
use crate::wire::{Connection, Failure, FailureKind, Incoming, Key, Message, Receiver, Request, Sender};

/// The last message of a reply.
type Reply = Result<Message, Failure>;

/// Serves the keeper on stdin, which sends the settings and then each client's connection.
pub(crate) fn run() -> io::Result<()> {
    let keeper = StdStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut greeting = parcel::receive(&keeper)?.ok_or(io::ErrorKind::UnexpectedEof)?;
    let boot: Boot = serde_json::from_slice(&greeting.body)?;
    let oom = OomWatch::new(greeting.descriptors.pop().map(File::from));
    confine::apply(boot.confinement.as_ref()).map_err(context("cannot confine the sandbox"))?;
    os::block_on(async {
        let agent = Rc::new(Agent {
            key: boot.key,
            environment: Environment::prepare(boot),
            processes: Processes::start(oom)?,
            answered: memory::return_after_use(),
        });
        let readiness = os::watched(keeper.try_clone()?.into(), Interest::READABLE)?;
        while let Some(parcel) = readiness.async_io(Interest::READABLE, |_| parcel::receive(&keeper)).await? {
            for channel in parcel.descriptors {
                spawn_local(Rc::clone(&agent).serve(channel));
            }
        }
        // Without a keeper nothing enforces the lifetime. The sandbox ends with its first process.
        std::process::exit(0)
    })
}

struct Agent {
    key: Key,
    environment: Result<Environment, Failure>,
    processes: Rc<Processes>,
    answered: Rc<tokio::sync::Notify>,
}

impl Agent {
    async fn serve(self: Rc<Self>, channel: OwnedFd) -> io::Result<()> {
        let channel = StdStream::from(channel);
        channel.set_nonblocking(true)?;
        let mut channel = UnixStream::from_std(channel)?;
        let (reader, writer) = channel.split();
        let accept = |incoming| drop(spawn_local(Rc::clone(&self).answer(incoming)));
        Connection::serve(reader, writer, self.key, accept).await.map_err(io::Error::other)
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
        match request {
            Request::Check => Ok(Message::Done),
            Request::Exec(exec) => self.processes.exec(exec, environment, sender).await,
            Request::Process { id, call } => self.processes.find(id)?.perform(call, sender, receiver).await,
            Request::Processes => self.processes.list(sender).await,
            Request::File { path, user, call } => {
                files::perform(path.as_path(), &environment.user(user.as_deref())?, call, sender, receiver).await
            }
        }
    }
}
