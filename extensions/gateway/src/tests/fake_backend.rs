//! A backend whose sandboxes run nothing, and which notes the calls that the gateway makes.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use sandkit_core::driver::{
    BackendDriver, Description, DialRequest, Dialled, Done, ExecRequest, Execution, ExtendRequest, Extended,
    InfoRequest, Opened, PauseRequest, ResumeRequest, SandboxDriver, SpawnRequest, TeardownRequest, async_trait,
};
use sandkit_core::{Backend, Capability, Error, ErrorKind, Isolation, Result, SandboxId, SandboxInfo};
use sandkit_support::lock;

#[derive(Clone, Default)]
pub(super) struct FakeBackend(Arc<Mutex<Calls>>);

#[derive(Clone, Default)]
pub(super) struct Calls {
    pub(super) dialled_ports: Vec<u16>,
    /// The lifetime that the last `extend` asked for.
    pub(super) lifetime: Duration,
    /// How many sandboxes were spawned and not torn down.
    pub(super) sandboxes: usize,
}

impl FakeBackend {
    pub(super) fn handle(&self) -> Backend {
        Backend::new(Arc::new(self.clone()))
    }

    pub(super) fn calls(&self) -> Calls {
        lock(&self.0).clone()
    }
}

#[async_trait]
impl BackendDriver for FakeBackend {
    fn describe(&self) -> Description {
        let capabilities = [
            Capability::Processes,
            Capability::Attach,
            Capability::Detach,
            Capability::Lifetime,
            Capability::Pause,
            Capability::Ports,
        ];
        Description::new("fake", Isolation::InProcess, capabilities.into_iter().collect())
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        lock(&self.0).sandboxes += 1;
        let id = SandboxId::new("fake", &crate::keys::random::<4>()?)?;
        let info = SandboxInfo::new(id, &request.spec);
        let sandbox = FakeSandbox {
            calls: Arc::clone(&self.0),
            info: info.clone(),
        };
        Ok(Opened::new(Arc::new(sandbox), info))
    }
}

struct FakeSandbox {
    calls: Arc<Mutex<Calls>>,
    info: SandboxInfo,
}

#[async_trait]
impl SandboxDriver for FakeSandbox {
    async fn exec(&self, _: ExecRequest) -> Result<Execution> {
        Err(Error::new(ErrorKind::Unsupported, "the fake backend runs nothing"))
    }

    async fn teardown(&self, _: TeardownRequest) -> Result<Done> {
        lock(&self.calls).sandboxes -= 1;
        Ok(Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        Ok(self.info.clone())
    }

    async fn extend(&self, request: ExtendRequest) -> Result<Extended> {
        lock(&self.calls).lifetime = request.remaining;
        Ok(Extended::new(SystemTime::now() + request.remaining))
    }

    async fn pause(&self, _: PauseRequest) -> Result<Done> {
        Ok(Done::new())
    }

    async fn resume(&self, _: ResumeRequest) -> Result<Done> {
        Ok(Done::new())
    }

    async fn dial(&self, request: DialRequest) -> Result<Dialled> {
        lock(&self.calls).dialled_ports.push(request.port);
        Err(Error::new(ErrorKind::PortClosed, "nothing listens"))
    }
}
