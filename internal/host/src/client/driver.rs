//! Each call of the contract as a request to the agent.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use sandkit_core::driver::{
    AttachRequest, Attributes, AttributesRequest, Control, ControlRequest, DialRequest, Dialled, DiffRequest, Done,
    DownloadRequest, ExecMode, ExecRequest, Execution, ExtendRequest, Extended, ForwardRequest, Forwarding,
    InfoRequest, LayerItem, LayerRequest, Listing, Location, MkdirRequest, NetworkRequest, ObserveRequest,
    PauseRequest, ProcessesRequest, ReadDirRequest, ReadRequest, RemoveRequest, RenameRequest, ResumeRequest,
    SandboxDriver, SecretRequest, SetAttributeRequest, SnapshotRequest, StatRequest, Stdin, TeardownRequest, TreeItem,
    UploadRequest, UsageRequest, WaitRequest, WatchRequest, WriteRequest, async_trait,
};
use sandkit_core::{
    Difference, Entry, Exit, Metadata, Network, ProcessId, ProcessInfo, Result, SandboxInfo, SnapshotInfo, Usage,
    WatchEvent,
};
use sandkit_protocol::wire::{Exec, FileCall, Item, Message, ProcessCall, Raw, Request};

use super::{AgentSandbox, Call, convert};

impl AgentSandbox {
    async fn file(&self, at: Location, call: FileCall) -> Result<Call> {
        self.call(&Request::File {
            path: convert::raw(&at.path),
            user: at.user,
            call,
        })
        .await
    }

    async fn process(&self, id: &ProcessId, call: ProcessCall) -> Result<Call> {
        self.call(&Request::Process {
            id: convert::process_number(id)?,
            call,
        })
        .await
    }
}

#[async_trait]
impl SandboxDriver for AgentSandbox {
    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        let (open_stdin, input) = match request.stdin {
            Stdin::Closed => (false, None),
            Stdin::Data(data) => (true, Some(data)),
            Stdin::Open => (true, None),
            _ => return Err(convert::unknown("this kind of stdin")),
        };
        let id = u64::from_ne_bytes(sandkit_core::internal::random()?);
        let started = request.mode == ExecMode::Start;
        let exec = Exec {
            id,
            argv: request.argv.into_iter().map(Raw).collect(),
            cwd: convert::raw(&request.cwd),
            env: request.env,
            user: request.user,
            open_stdin,
            timeout: request.timeout,
            terminal: request.terminal.map(convert::window),
            tied: !started,
        };
        let mut call = self.call(&Request::Exec(exec)).await?;
        let id = convert::process_id(id);
        if let Some(input) = input {
            // A command may end without reading it all, so the answer does not matter.
            tokio::spawn(self.process(&id, ProcessCall::Supply).await?.submit_bytes(input));
        }
        let pid = if started {
            call.expect(|message| {
                if let Message::Started(pid) = message {
                    Some(pid)
                } else {
                    None
                }
            })
            .await?
        } else {
            None
        };
        let mut execution = Execution::new(id, call.listing(convert::event).items);
        execution.pid = pid;
        Ok(execution)
    }

    async fn teardown(&self, _: TeardownRequest) -> Result<Done> {
        // First, so that whoever observes the connections sees them close before this returns.
        if let Ok(egress) = self.egress() {
            egress.proxy.enforce(&Network::None).await?;
        }
        self.0.launched.teardown(self).await.map(|()| Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        self.0.launched.info().await
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        self.0.launched.extend(self, request.remaining).await.map(Extended::new)
    }

    async fn pause(&self, _: PauseRequest) -> Result<Done> {
        self.call(&Request::Pause).await?.done().await?;
        self.0.launched.mark_paused(true).await.map(|()| Done::new())
    }

    async fn resume(&self, _: ResumeRequest) -> Result<Done> {
        self.call(&Request::Resume).await?.done().await?;
        self.0.launched.mark_paused(false).await.map(|()| Done::new())
    }

    async fn snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        self.take_snapshot(request).await
    }

    async fn layer(&self, _: LayerRequest) -> Result<Listing<LayerItem>> {
        Ok(Listing::new(self.saver()?.changes(self).await?.items))
    }

    async fn diff(&self, request: DiffRequest) -> Result<Listing<Difference>> {
        self.differences(request.since).await.map(Listing::of)
    }

    async fn control(&self, request: ControlRequest) -> Result<Done> {
        let (call, input) = match request.action {
            Control::Write(data) => (ProcessCall::Write { close: false }, Some(data)),
            Control::CloseStdin => (ProcessCall::Write { close: true }, Some(Bytes::new())),
            Control::Resize(size) => (ProcessCall::Resize(convert::window(size)), None),
            Control::Signal(signal) => (ProcessCall::Signal(signal.number()), None),
            Control::Kill => (ProcessCall::Kill, None),
            _ => return Err(convert::unknown("this action")),
        };
        let call = self.process(&request.id, call).await?;
        match input {
            Some(data) => call.submit_bytes(data).await,
            None => call.done().await,
        }
    }

    async fn wait(&self, request: WaitRequest) -> Result<Exit> {
        let mut call = self.process(&request.id, ProcessCall::Wait).await?;
        call.expect(|message| {
            if let Message::Exit(exit) = message {
                Some(convert::exit(exit))
            } else {
                None
            }
        })
        .await
    }

    async fn attach(&self, request: AttachRequest) -> Result<Execution> {
        let call = self
            .process(&request.id, ProcessCall::Attach { offset: request.offset })
            .await?;
        Ok(Execution::new(
            request.id,
            call.ready().await?.listing(convert::event).items,
        ))
    }

    async fn processes(&self, _: ProcessesRequest) -> Result<Listing<ProcessInfo>> {
        Ok(self.call(&Request::Processes).await?.listing(convert::process))
    }

    async fn watch(&self, request: WatchRequest) -> Result<Listing<WatchEvent>> {
        Ok(self
            .file(request.at, FileCall::Watch)
            .await?
            .ready()
            .await?
            .listing(convert::change))
    }

    async fn attributes(&self, request: AttributesRequest) -> Result<Attributes> {
        self.file(request.at, FileCall::Attributes)
            .await?
            .ready()
            .await?
            .attributes()
            .await
    }

    async fn set_attribute(&self, request: SetAttributeRequest) -> Result<Done> {
        let call = FileCall::SetAttribute {
            name: request.name,
            value: request.value.map(Raw),
        };
        self.file(request.at, call).await?.done().await
    }

    async fn dial(&self, request: DialRequest) -> Result<Dialled> {
        Ok(Dialled::new(
            self.call(&Request::Dial(request.port))
                .await?
                .ready()
                .await?
                .into_port_stream(),
        ))
    }

    async fn set_network(&self, request: NetworkRequest) -> Result<Done> {
        self.change_network(request.network).await.map(|()| Done::new())
    }

    async fn forward(&self, request: ForwardRequest) -> Result<Forwarding> {
        self.forward_port(request).await
    }

    async fn supply_secret(&self, request: SecretRequest) -> Result<Done> {
        self.egress()?.proxy.keep(request.secret)?;
        self.open_proxy().await.map(|()| Done::new())
    }

    async fn observe(&self, request: ObserveRequest) -> Result<Done> {
        self.egress()?.proxy.observe(request.observer);
        Ok(Done::new())
    }

    async fn usage(&self, _: UsageRequest) -> Result<Usage> {
        self.call(&Request::Usage).await?.usage().await
    }

    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        Ok(self
            .file(request.at, FileCall::Read)
            .await?
            .ready()
            .await?
            .listing(convert::data))
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        let call = self.file(request.at, FileCall::Write { mode: request.mode }).await?;
        call.submit(request.content.map_ok(TreeItem::Data).boxed()).await
    }

    async fn stat(&self, request: StatRequest) -> Result<Metadata> {
        let mut call = self.file(request.at, FileCall::Stat).await?;
        Ok(call
            .expect(|message| convert::entry(Item::Message(message)))
            .await?
            .metadata)
    }

    async fn read_dir(&self, request: ReadDirRequest) -> Result<Listing<Entry>> {
        Ok(self
            .file(request.at, FileCall::List)
            .await?
            .ready()
            .await?
            .listing(convert::entry))
    }

    async fn mkdir(&self, request: MkdirRequest) -> Result<Done> {
        self.file(request.at, FileCall::Mkdir).await?.done().await
    }

    async fn rename(&self, request: RenameRequest) -> Result<Done> {
        self.file(
            request.at,
            FileCall::Rename {
                to: convert::raw(&request.to),
            },
        )
        .await?
        .done()
        .await
    }

    async fn remove(&self, request: RemoveRequest) -> Result<Done> {
        self.file(
            request.at,
            FileCall::Remove {
                recursive: request.recursive,
            },
        )
        .await?
        .done()
        .await
    }

    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        self.file(
            request.at,
            FileCall::Upload {
                keep_owners: request.keep_owners,
            },
        )
        .await?
        .submit(request.items)
        .await
    }

    async fn download(&self, request: DownloadRequest) -> Result<Listing<TreeItem>> {
        Ok(self
            .file(request.at, FileCall::Download)
            .await?
            .ready()
            .await?
            .listing(convert::tree_item))
    }
}
