//! Serves a client's connection, and routes each request to the module that does the work.

use std::pin::Pin;
use std::rc::Rc;

use sandkit_linux::layer::Format;
use sandkit_protocol::wire::{
    CaptureSource, CheckpointSupport, Connection, EgressListener, Failure, FailureKind, Incoming, MAX_CHECKPOINT_HOLD,
    Message, ProcessCall, Receiver, Request, Sender,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::spawn_local;

use crate::agent::Agent;
use crate::egress::ClientId;
use crate::environment::Environment;
use crate::exit_conditions::ExitConditions;
use crate::{Reply, checkpoint, compat, files, ports, rollback, snapshot, usage};

impl Agent {
    /// Serves one client until it leaves or breaks the protocol.
    pub(crate) async fn serve(self: Rc<Self>, reader: impl AsyncRead + Unpin, writer: impl AsyncWrite + Unpin) {
        let client = self.egress.new_client_id();
        let accept = |incoming| {
            spawn_local(Rc::clone(&self).answer(client, incoming));
        };
        Connection::serve(reader, writer, self.key, accept).await.ok();
    }

    /// Serves the client whose connection a keeper tunnels through this stream.
    async fn serve_tunnelled(self: &Rc<Self>, sender: &Sender, receiver: &mut Receiver) {
        let client = self.egress.new_client_id();
        let accept = |incoming| {
            // Boxed because the future is recursive: `answer` can call this method.
            let answer: Pin<Box<dyn Future<Output = ()>>> = Box::pin(Rc::clone(self).answer(client, incoming));
            spawn_local(answer);
        };
        Connection::serve_tunnelled(sender, receiver, self.key, accept)
            .await
            .ok();
    }

    /// Runs one request, and sends the last message of its reply.
    async fn answer(self: Rc<Self>, client: ClientId, incoming: Incoming) {
        let Incoming {
            request,
            sender,
            mut receiver,
        } = incoming;
        let reply = match request {
            Ok(Request::Accept(EgressListener::Link)) => {
                return self.egress.give_stream_to_link(client, sender, receiver);
            }
            // These are not cancelled when the caller leaves: the data that the caller sent must still reach the
            // workload, and half a rollback cannot be undone.
            Ok(
                request @ (Request::Accept(_)
                | Request::Rollback(_)
                | Request::Tunnel
                | Request::DialMember(_)
                | Request::DialOwn { .. }),
            ) => self.dispatch(client, request, &sender, &mut receiver).await,
            // When the caller leaves, the work is dropped, which undoes what was half done.
            Ok(request) => tokio::select! {
                biased;
                reply = self.dispatch(client, request, &sender, &mut receiver) => reply,
                () = sender.closed() => return self.trim_memory.notify_one(),
            },
            Err(cause) => Err(Failure::new(
                FailureKind::Unsupported,
                format!("this sandbox's agent does not know the call: {cause}"),
            )),
        };
        sender.message(&reply.unwrap_or_else(Message::Failed)).await.ok();
        self.trim_memory.notify_one();
    }

    async fn dispatch(
        self: &Rc<Self>,
        client: ClientId,
        request: Request,
        sender: &Sender,
        receiver: &mut Receiver,
    ) -> Reply {
        let _activity = self.idle.begin(&request);
        self.wait_until_allowed(&request).await?;
        match request {
            Request::Check => self.environment().map(drop)?,
            Request::Extend(remaining) => self.exit_conditions()?.lifetime.extend(remaining),
            Request::Detach => self.exit_conditions()?.is_detached.set(true),
            Request::Renew(duration) => self.exit_conditions()?.lease.extend(duration),
            Request::End => self.exit_conditions()?.exit_now(),
            Request::Tunnel => self.serve_tunnelled(sender, receiver).await,
            Request::FreeMemory(bytes) => self.processes.kill_largest(bytes),
            Request::Pause => self.freeze.pause().await,
            Request::Resume => self.freeze.resume(),
            Request::Freeze { checkpoint } => self.freeze_until_released(checkpoint, sender, receiver).await?,
            Request::Pack => {
                return snapshot::capture(self, CaptureSource::Root, Format::Layer, sender, receiver).await;
            }
            Request::PackDisk(part) => {
                return snapshot::capture(self, CaptureSource::Disk(part), Format::Layer, sender, receiver).await;
            }
            Request::Capture { source, since } => {
                return snapshot::capture(self, source, Format::Capture(since), sender, receiver).await;
            }
            Request::Rollback(ownership) => return rollback::roll_back(self, &ownership, sender, receiver).await,
            Request::Exec(mut exec) => {
                self.egress.add_variables(client, &mut exec, self.environment()?);
                return self.processes.exec(exec, self.environment()?, sender).await;
            }
            Request::Listen(listener) => self.egress.listen(client, listener, sender).await?,
            Request::Accept(listener) => self.egress.forward_next(client, listener, sender, receiver).await?,
            Request::Proxy(settings) => self.egress.open_proxy(client, settings)?,
            Request::Usage => return usage::report(&self.processes.workload_roots(), sender).await,
            Request::Process { id, call } => return self.processes.find(id)?.perform(call, sender, receiver).await,
            Request::Processes => return self.processes.list(sender).await,
            Request::Dial(port) => ports::dial(port, sender, receiver).await?,
            Request::DialMember(port) => self.link.dial_for_member(port, sender, receiver).await?,
            Request::DialOwn { host, port } => ports::dial_own(&host, port, sender, receiver).await?,
            Request::OpenLink {
                may_write_resolver_file,
            } => self.link.open(may_write_resolver_file)?,
            Request::File { path, user, call } => {
                let user = self.environment()?.user(user.as_deref())?;
                return files::perform(path.as_path(), &user, call, &self.watched_trees, sender, receiver).await;
            }
        }
        Ok(Message::Done)
    }

    /// A request that touches the workload fails during a pause, and waits while a snapshot has the workload frozen.
    async fn wait_until_allowed(&self, request: &Request) -> Result<(), Failure> {
        match request {
            // A command that was accepted before the pause must still get its input.
            Request::Process {
                call: ProcessCall::StreamStdin,
                ..
            } => {}
            Request::Exec(_)
            | Request::Process { .. }
            | Request::Processes
            | Request::Dial(_)
            | Request::DialMember(_)
            | Request::Rollback(_)
            | Request::File { .. } => {
                self.freeze.refuse_if_paused()?;
            }
            _ => return Ok(()),
        }
        self.freeze.wait_for_snapshots().await;
        Ok(())
    }

    /// Keeps the workload frozen until the client sends anything, or closes the stream.
    async fn freeze_until_released(
        &self,
        checkpoint: Option<CheckpointSupport>,
        sender: &Sender,
        receiver: &mut Receiver,
    ) -> Result<(), Failure> {
        let _frozen = self.freeze.freeze().await;
        let _link_suspended = match checkpoint {
            Some(_) => tokio::select! {
                suspended = self.link.suspend() => Some(suspended?),
                () = sender.closed() => return Ok(()),
            },
            None => None,
        };
        let _egress_suspended = match checkpoint {
            Some(support) if !support.polled_tcp => Some(self.egress.suspend().await),
            _ => None,
        };
        if let Some(support) = checkpoint {
            // No clone could use these watches, since a cursor is valid in one sandbox only.
            self.watched_trees.clear();
            checkpoint::refuse_unsupported_state(support)?;
            compat::epoll::enable_rearming();
        }
        let frozen = Message::Frozen {
            home: self.environment()?.home(),
            mount_points: Vec::new(),
            mapped_files: None,
        };
        sender.message(&frozen).await?;
        // The keeper's own limit must come first, and starts only once the memory is saved.
        snapshot::await_client(MAX_CHECKPOINT_HOLD * 2, receiver.next()).await?;
        Ok(())
    }

    pub(crate) fn environment(&self) -> Result<&Environment, Failure> {
        self.environment.as_ref().map_err(Clone::clone)
    }

    fn exit_conditions(&self) -> Result<&ExitConditions, Failure> {
        self.exit_conditions
            .as_deref()
            .ok_or_else(|| Failure::new(FailureKind::Unsupported, "a keeper decides when this sandbox ends"))
    }
}
