//! Implements sandkit-core's `SandboxDriver`.
//!
//! The file calls that are missing here, such as `stat`, use the core's defaults, which run `sh` through `exec`.

use futures_util::TryStreamExt;
use sandkit_core::driver::{
    AttachRequest, ControlRequest, DialRequest, Dialled, Done, ExecRequest, Execution, InfoRequest, Listing,
    ProcessesRequest, SandboxDriver, TeardownRequest, UploadRequest, WaitRequest, WatchRequest, WriteRequest,
    async_trait,
};
use sandkit_core::internal::{ScanItem, ScanRequest};
use sandkit_core::{Event, Exit, ProcessInfo, Result, SandboxInfo, WatchEvent};

use super::exec::RunOptions;
use super::frames::malformed;
use super::output::{OutputReader, ReadMode};
use super::{SupervisedDriver, files, ports, scan};

#[async_trait]
impl SandboxDriver for SupervisedDriver {
    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        self.run_command(request, RunOptions::USER_COMMAND).await
    }

    async fn teardown(&self, _: TeardownRequest) -> Result<Done> {
        self.transport.teardown().await?;
        Ok(Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        self.transport.info().await
    }

    async fn control(&self, request: ControlRequest) -> Result<Done> {
        self.control_command(&request.id, request.action).await?;
        Ok(Done::new())
    }

    async fn wait(&self, request: WaitRequest) -> Result<Exit> {
        let reader = OutputReader::new(self.clone(), request.id, ReadMode::ExitOnly);
        let mut events = reader.attach().await?.events;
        match events.try_next().await? {
            Some(Event::Exit(exit)) => Ok(exit),
            _ => Err(malformed()),
        }
    }

    async fn attach(&self, request: AttachRequest) -> Result<Execution> {
        let mode = ReadMode::FromOffset(request.offset);
        OutputReader::new(self.clone(), request.id, mode).attach().await
    }

    async fn processes(&self, _: ProcessesRequest) -> Result<Listing<ProcessInfo>> {
        self.list_commands().await
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        files::write(self, request).await
    }

    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        files::upload(self, request).await
    }

    async fn watch(&self, request: WatchRequest) -> Result<Listing<WatchEvent>> {
        files::watch(self, request.at).await
    }

    async fn scan(&self, request: ScanRequest) -> Result<Listing<ScanItem>> {
        scan::scan(self, request).await
    }

    async fn dial(&self, request: DialRequest) -> Result<Dialled> {
        ports::dial(self, request.port).await.map(Dialled::new)
    }
}
