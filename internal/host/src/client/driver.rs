//! Implements each method of the contract as a request to the agent.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use sandkit_core::driver::{
    AttachRequest, Attributes, AttributesRequest, CommitRequest, Control, ControlRequest, DialRequest, Dialled,
    DiffRequest, Done, DownloadRequest, ExecMode, ExecRequest, Execution, ExtendRequest, Extended, ForwardRequest,
    Forwarding, ImageConfigRequest, InfoRequest, LayerItem, LayerRequest, Listing, Location, MkdirRequest,
    NetworkRequest, ObserveRequest, PauseRequest, ProcessesRequest, ReadDirRequest, ReadRequest, RemoveRequest,
    RenameRequest, RestoreRequest, ResumeRequest, SandboxDriver, SecretRequest, SetAttributeRequest, SnapshotRequest,
    StatRequest, Stdin, StopRequest, TeardownRequest, TreeItem, UploadRequest, UsageRequest, WaitRequest, WatchRequest,
    WriteRequest, async_trait,
};
use sandkit_core::internal::{FindRequest, ScanItem, ScanRequest};
use sandkit_core::{
    Difference, Entry, Exit, ImageConfig, ImageInfo, Metadata, ProcessId, ProcessInfo, Result, SandboxInfo,
    SnapshotInfo, Usage, WatchEvent,
};
use sandkit_protocol::wire::{ByteString, Exec, FileCall, Item, Message, ProcessCall, Request};

use super::{AgentDriver, Call, convert};

impl AgentDriver {
    async fn file_call(&self, at: Location, call: FileCall) -> Result<Call> {
        self.call(&Request::File {
            path: convert::path_to_wire(&at.path),
            user: at.user,
            call,
        })
        .await
    }

    async fn process_call(&self, id: &ProcessId, call: ProcessCall) -> Result<Call> {
        self.call(&Request::Process {
            id: convert::process_id_to_wire(id)?,
            call,
        })
        .await
    }
}

#[async_trait]
impl SandboxDriver for AgentDriver {
    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        let (open_stdin, input) = match request.stdin {
            Stdin::Closed => (false, None),
            Stdin::Data(data) => (true, Some(data)),
            Stdin::Open => (true, None),
            _ => return Err(convert::unsupported("this kind of stdin")),
        };
        let (id, restart) = match request.entrypoint {
            Some(options) => (Exec::ENTRYPOINT_ID, convert::restart_policy(options.restart)?),
            None => (u64::from_ne_bytes(sandkit_core::internal::random()?), None),
        };
        let is_background = request.mode == ExecMode::Start;
        let exec = Exec {
            id,
            argv: request.argv.into_iter().map(ByteString).collect(),
            cwd: convert::path_to_wire(&request.cwd),
            env: request.env,
            user: request.user,
            open_stdin,
            timeout: request.timeout,
            terminal: request.terminal.map(convert::window_size),
            kill_on_close: !is_background,
            restart,
        };
        if let Some(egress) = &self.0.egress {
            egress.refresh_router().await;
        }
        let mut call = self.call(&Request::Exec(exec)).await?;
        let id = convert::process_id(id);
        if let Some(input) = input {
            // A command may end without reading all its input, so the answer does not matter.
            tokio::spawn(
                self.process_call(&id, ProcessCall::StreamStdin)
                    .await?
                    .submit_bytes(input),
            );
        }
        let pid = if is_background {
            call.expect(|message| match message {
                Message::Started(pid) => Some(pid),
                _ => None,
            })
            .await?
        } else {
            None
        };
        let mut execution = Execution::new(id, call.into_reply_stream(convert::event).items);
        execution.pid = pid;
        Ok(execution)
    }

    async fn teardown(&self, _: TeardownRequest) -> Result<Done> {
        // The proxy closes its connections first, so that an observer has seen them close when teardown returns.
        if let Ok(egress) = self.egress() {
            egress.close_all().await;
        }
        self.0.instance.teardown(self).await.map(|()| Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        Ok(self.with_network_caveat(self.0.instance.info().await?))
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        self.0.instance.extend(self, request.remaining).await.map(Extended::new)
    }

    async fn pause(&self, _: PauseRequest) -> Result<Done> {
        self.call(&Request::Pause).await?.done().await?;
        self.0.instance.mark_paused(true).await.map(|()| Done::new())
    }

    async fn resume(&self, _: ResumeRequest) -> Result<Done> {
        self.call(&Request::Resume).await?.done().await?;
        self.0.instance.mark_paused(false).await.map(|()| Done::new())
    }

    async fn snapshot(&self, request: SnapshotRequest) -> Result<SnapshotInfo> {
        self.take_snapshot(request).await
    }

    async fn layer(&self, _: LayerRequest) -> Result<Listing<LayerItem>> {
        self.export_layer().await.map(Listing::new)
    }

    async fn restore(&self, request: RestoreRequest) -> Result<Done> {
        self.roll_back(request.id).await.map(|()| Done::new())
    }

    async fn commit(&self, request: CommitRequest) -> Result<ImageInfo> {
        self.commit_image(request).await
    }

    async fn image_config(&self, _: ImageConfigRequest) -> Result<ImageConfig> {
        Ok(self.0.instance.image_config().await?.unwrap_or_default().into())
    }

    async fn stop(&self, request: StopRequest) -> Result<Done> {
        self.0
            .instance
            .stop(self, request.keep_memory)
            .await
            .map(|()| Done::new())
    }

    async fn diff(&self, request: DiffRequest) -> Result<Listing<Difference>> {
        self.differences(request).await.map(Listing::of)
    }

    async fn control(&self, request: ControlRequest) -> Result<Done> {
        let (call, input) = match request.action {
            Control::Write(data) => (ProcessCall::Write { close: false }, Some(data)),
            Control::CloseStdin => (ProcessCall::Write { close: true }, Some(Bytes::new())),
            Control::Resize(size) => (ProcessCall::Resize(convert::window_size(size)), None),
            Control::Signal(signal) => (ProcessCall::Signal(signal.number()), None),
            Control::Kill => (ProcessCall::Kill, None),
            _ => return Err(convert::unsupported("this action")),
        };
        let call = self.process_call(&request.id, call).await?;
        match input {
            Some(data) => call.submit_bytes(data).await,
            None => call.done().await,
        }
    }

    async fn wait(&self, request: WaitRequest) -> Result<Exit> {
        let mut call = self.process_call(&request.id, ProcessCall::Wait).await?;
        call.expect(|message| match message {
            Message::Exit(exit) => Some(convert::exit(exit)),
            _ => None,
        })
        .await
    }

    async fn attach(&self, request: AttachRequest) -> Result<Execution> {
        let call = self
            .process_call(&request.id, ProcessCall::Attach { offset: request.offset })
            .await?;
        Ok(Execution::new(
            request.id,
            call.ready().await?.into_reply_stream(convert::event).items,
        ))
    }

    async fn processes(&self, _: ProcessesRequest) -> Result<Listing<ProcessInfo>> {
        Ok(self
            .call(&Request::Processes)
            .await?
            .into_reply_stream(convert::process_info))
    }

    async fn watch(&self, request: WatchRequest) -> Result<Listing<WatchEvent>> {
        let call = self.file_call(request.at, FileCall::Watch).await?;
        Ok(call.ready().await?.into_reply_stream(convert::watch_event))
    }

    async fn attributes(&self, request: AttributesRequest) -> Result<Attributes> {
        self.file_call(request.at, FileCall::Attributes)
            .await?
            .ready()
            .await?
            .attributes()
            .await
    }

    async fn set_attribute(&self, request: SetAttributeRequest) -> Result<Done> {
        let call = FileCall::SetAttribute {
            name: request.name,
            value: request.value.map(ByteString),
        };
        self.file_call(request.at, call).await?.done().await
    }

    async fn dial(&self, request: DialRequest) -> Result<Dialled> {
        let call = self.call(&Request::Dial(request.port)).await?;
        Ok(Dialled::new(call.ready().await?.into_port_stream()))
    }

    async fn set_network(&self, request: NetworkRequest) -> Result<Done> {
        self.change_network(request.network).await.map(|()| Done::new())
    }

    async fn forward(&self, request: ForwardRequest) -> Result<Forwarding> {
        self.forward_port(request).await
    }

    async fn supply_secret(&self, request: SecretRequest) -> Result<Done> {
        self.add_secret(request.secret).await.map(|()| Done::new())
    }

    async fn observe(&self, request: ObserveRequest) -> Result<Done> {
        self.egress()?.observe(request).await.map(|()| Done::new())
    }

    async fn usage(&self, _: UsageRequest) -> Result<Usage> {
        self.call(&Request::Usage).await?.usage().await
    }

    async fn read(&self, request: ReadRequest) -> Result<Listing<Bytes>> {
        let call = self.file_call(request.at, FileCall::Read).await?;
        Ok(call.ready().await?.into_reply_stream(convert::data))
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        let call = self
            .file_call(request.at, FileCall::Write { mode: request.mode })
            .await?;
        call.submit(request.content.map_ok(TreeItem::Data).boxed()).await
    }

    async fn stat(&self, request: StatRequest) -> Result<Metadata> {
        let mut call = self.file_call(request.at, FileCall::Stat).await?;
        Ok(call
            .expect(|message| convert::entry(Item::Message(message)))
            .await?
            .metadata)
    }

    async fn read_dir(&self, request: ReadDirRequest) -> Result<Listing<Entry>> {
        let call = self.file_call(request.at, FileCall::List).await?;
        Ok(call.ready().await?.into_reply_stream(convert::entry))
    }

    async fn mkdir(&self, request: MkdirRequest) -> Result<Done> {
        self.file_call(request.at, FileCall::Mkdir).await?.done().await
    }

    async fn rename(&self, request: RenameRequest) -> Result<Done> {
        let call = FileCall::Rename {
            to: convert::path_to_wire(&request.to),
        };
        self.file_call(request.at, call).await?.done().await
    }

    async fn remove(&self, request: RemoveRequest) -> Result<Done> {
        let call = FileCall::Remove {
            recursive: request.recursive,
        };
        self.file_call(request.at, call).await?.done().await
    }

    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        let call = FileCall::Upload {
            keep_owners: request.keep_owners,
        };
        self.file_call(request.at, call).await?.submit(request.items).await
    }

    async fn download(&self, request: DownloadRequest) -> Result<Listing<TreeItem>> {
        let call = self.file_call(request.at, FileCall::Download).await?;
        Ok(call.ready().await?.into_reply_stream(convert::tree_item))
    }

    async fn scan(&self, request: ScanRequest) -> Result<Listing<ScanItem>> {
        let scan = FileCall::Scan(convert::scan_to_wire(&request));
        let call = self.file_call(request.at, scan).await?;
        Ok(call.ready().await?.into_reply_stream(convert::scan_item))
    }

    async fn find(&self, request: FindRequest) -> Result<Listing<Bytes>> {
        let call = self.file_call(request.at, FileCall::Find(request.query)).await?;
        Ok(call.ready().await?.into_reply_stream(convert::data))
    }
}
