//! Runs a VM until it ends, and saves it for each checkpoint.
//!
//! Saving a VM cuts its vsock connections. So the keeper closes its connection to the agent in good
//! order before each save, and continues the same byte stream on a new connection afterwards.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use sandkit_linux::planned_entry::link_or_copy;
use sandkit_linux::{context, sparse};
use sandkit_protocol::fd_message;
use sandkit_protocol::plan::{CHECKPOINT_FOLDER, EndReason, KeeperResponse, LaunchPlan, Transport, to_line};
use sandkit_protocol::vm::{BootSnapshot, IMAGE_DISK, MEMORY_FILE, STATE_FILE, VmHello, VmPlan, WRITABLE_DISK};
use sandkit_protocol::wire::{MAX_DATA, copy_chunked};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::agent_link::AgentLink;
use super::layer_reader::LayerReader;
use super::log::{log, log_failure};
use super::process::ChildProcess;
use super::runtime_state::{CheckpointRequests, RuntimeState};
use super::vmm::VmmClient;
use super::vmm_pid_file;

/// How many of the console's last lines a failure report quotes.
const REPORTED_CONSOLE_LINES: usize = 12;
/// How long a VM gets, after its connection breaks, to print the cause on its console and exit.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// The files that the VMM writes when it saves a VM.
const SNAPSHOT_FILES: [&str; 2] = [STATE_FILE, MEMORY_FILE];

pub(super) struct VmSupervisor<'a> {
    plan: &'a LaunchPlan,
    vm_plan: &'a VmPlan,
    /// The VMM's working directory and chroot, inside the sandbox's folder.
    vmm_folder: PathBuf,
    vmm: VmmClient,
    pub(super) state: Rc<RuntimeState>,
    /// The far end of the agent link's tunnel, which this supervisor carries over vsock.
    tunnel: DuplexStream,
    has_agent_answered: bool,
}

/// What a save includes.
#[derive(Clone, Copy, PartialEq)]
enum SaveScope {
    /// For the cache of booted VMs, which have not mounted their disks yet.
    MemoryOnly,
    MemoryAndDisks,
}

/// Whether a save wrote its files. The VM runs on either way.
type SaveOutcome = io::Result<()>;

impl<'a> VmSupervisor<'a> {
    pub(super) fn new(plan: &'a LaunchPlan, vm_plan: &'a VmPlan) -> io::Result<Self> {
        let (link_end, tunnel) = tokio::io::duplex(MAX_DATA);
        let vmm_folder = plan.folder.as_path().join(vm_plan.folder.as_path());
        let state = RuntimeState::new(AgentLink::over_vsock(link_end, plan.config.key));
        state.is_silence_expected.set(true);
        Ok(Self {
            plan,
            vm_plan,
            vmm: VmmClient::new(&vmm_folder)?,
            vmm_folder,
            state,
            tunnel,
            has_agent_answered: false,
        })
    }

    /// Starts the VMM, and serves the VM. Returns only on a failure: a teardown drops this future instead.
    pub(super) async fn run(
        mut self,
        layer: Option<OwnedFd>,
        checkpoint_requests: CheckpointRequests,
    ) -> io::Result<EndReason> {
        self.prepare_writable_disk().await?;
        // Checkpoints take the image from this second link, which a compromised VMM cannot replace.
        link_or_copy(&self.vmm_folder.join(IMAGE_DISK), &self.in_sandbox_folder(IMAGE_DISK))?;
        let mut vmm_process = ChildProcess::start_vmm(self.plan, &self.vmm_folder)?;
        vmm_pid_file::write(self.plan.folder.as_path(), vmm_process.pid())?;

        let cause = tokio::select! {
            exit = vmm_process.wait() => format!("the machine ended ({})", exit.status),
            Err(cause) = self.serve(layer, checkpoint_requests) => {
                timeout(EXIT_TIMEOUT, vmm_process.wait()).await.ok();
                cause.to_string()
            }
        };
        if !self.has_agent_answered
            && let Some(BootSnapshot::LoadFrom(cached_vm)) = &self.vm_plan.boot_snapshot
        {
            // The cached VM may be damaged. Without it, the next spawn boots afresh.
            log_failure("remove the cached VM", fs::remove_dir_all(cached_vm.as_path()));
        }
        let console = last_console_lines(&vmm_process.stderr_so_far());
        Ok(EndReason::Failed {
            report: format!("{cause}; its console ends: {console}"),
        })
    }

    fn in_sandbox_folder(&self, name: &str) -> PathBuf {
        self.plan.folder.as_path().join(name)
    }

    async fn prepare_writable_disk(&self) -> io::Result<()> {
        if let Some(argv) = &self.vm_plan.format_command {
            let exit = ChildProcess::start_tool("mke2fs", self.plan, argv)?.wait().await;
            if !exit.status.success() {
                return Err(io::Error::other(exit.report("formatting the disk")));
            }
        }
        if let Some(jail_uid) = self.vm_plan.jail_uid {
            chown(self.vmm_folder.join(WRITABLE_DISK), Some(jail_uid), Some(jail_uid))?;
        }
        Ok(())
    }

    /// Starts the VM, then alternates between carrying the tunnel and taking a checkpoint. Returns only to fail.
    async fn serve(&mut self, layer: Option<OwnedFd>, mut checkpoint_requests: CheckpointRequests) -> io::Result<()> {
        let mut vsock = self.start_vm().await?;
        self.has_agent_answered = true;
        log!("the VM's agent answered");
        self.send_config_and_layer(&mut vsock, layer).await?;

        let checkpoint_folder = self.in_sandbox_folder(CHECKPOINT_FOLDER);
        let mut undelivered: Option<(UnixStream, SaveOutcome)> = None;
        loop {
            self.state.is_silence_expected.set(false);
            let mut next_client = None;
            // The previous iteration's checkpoint is delivered here, while the tunnel runs, because the client asks the
            // agent to pack the files before the client releases the checkpoint.
            let next_request = async {
                if let Some((mut client, outcome)) = undelivered.take() {
                    // The client may have cancelled its snapshot, and a failed save may have made no folder.
                    deliver_checkpoint(&mut client, outcome).await.ok();
                    fs::remove_dir_all(&checkpoint_folder).ok();
                }
                next_client = checkpoint_requests.recv().await;
            };
            copy_chunked(&mut self.tunnel, vsock.into_split(), next_request)
                .await
                .map_err(context("the guest hung up"))?;
            let client = next_client.ok_or_else(|| io::Error::other("the guest left unasked"))?;

            log!("taking a checkpoint");
            self.state.is_silence_expected.set(true);
            let outcome = self
                .save_and_resume(&checkpoint_folder, SaveScope::MemoryAndDisks)
                .await?;
            log_failure("take the checkpoint", outcome.as_ref());
            undelivered = Some((client, outcome));
            vsock = self.connect_to_agent().await?;
            // An empty message tells the agent to continue the previous connection's stream.
            vsock.write_all(&fd_message::with_length_prefix(&[])?).await?;
            log!("resumed the VM");
        }
    }

    /// Boots or loads the VM, and returns a connection to its agent.
    async fn start_vm(&self) -> io::Result<UnixStream> {
        for call in &self.vm_plan.start {
            self.with_timeout("the monitor", self.vmm.call(call)).await??;
        }
        // The VMM keeps a loaded snapshot mapped, and the next save needs the files' names.
        self.unlink_snapshot_files();
        let vsock = self.connect_to_agent().await?;
        let Some(BootSnapshot::SaveTo(cache_entry)) = &self.vm_plan.boot_snapshot else {
            return Ok(vsock);
        };
        drop(vsock);
        self.cache_booted_vm(cache_entry.as_path()).await?;
        self.connect_to_agent().await
    }

    /// Saves the freshly booted VM as `cache_entry`, so that later spawns skip the boot.
    async fn cache_booted_vm(&self, cache_entry: &Path) -> io::Result<()> {
        let scratch = self.in_sandbox_folder("booted");
        let publish = || {
            for name in SNAPSHOT_FILES {
                File::open(scratch.join(name))?.sync_all()?;
            }
            fs::rename(&scratch, cache_entry)
        };
        let outcome = self.save_and_resume(&scratch, SaveScope::MemoryOnly).await?;
        // The cache is optional. Another keeper may have filled the entry first, or the disk may be full.
        if let Err(cause) = outcome.and_then(|()| publish()) {
            log!("the booted VM was not cached: {cause}");
            fs::remove_dir_all(scratch).ok();
        }
        Ok(())
    }

    async fn with_timeout<T>(&self, peer: &str, work: impl Future<Output = T>) -> io::Result<T> {
        let limit = self.vm_plan.timeout;
        let result = timeout(limit, work).await;
        result.map_err(|_| io::Error::other(format!("{peer} did not answer in {limit:?}")))
    }

    async fn connect_to_agent(&self) -> io::Result<UnixStream> {
        self.with_timeout("the guest", self.vmm.connect_to_agent()).await
    }

    /// Sends the agent its configuration, the time, a random seed, and then any layer to apply.
    async fn send_config_and_layer(&self, vsock: &mut UnixStream, layer: Option<OwnedFd>) -> io::Result<()> {
        let mut seed = [0; 32];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
        let hello = VmHello {
            config: self.plan.config.clone(),
            now: SystemTime::now(),
            seed,
            setup: self.vm_plan.setup.clone(),
        };
        let mut chunk = fd_message::with_length_prefix(&serde_json::to_vec(&hello)?)?;
        self.with_timeout("the guest", vsock.write_all(&chunk)).await??;

        let Some((file, restore)) = layer.zip(self.vm_plan.setup.restore.as_ref()) else {
            return Ok(());
        };
        let mut layer = LayerReader::new(File::from(file), restore);
        loop {
            chunk.clear();
            if layer.by_ref().take(MAX_DATA as u64).read_to_end(&mut chunk)? == 0 {
                return Ok(());
            }
            self.with_timeout("the guest", vsock.write_all(&chunk)).await??;
        }
    }

    /// Saves the VM in the new folder `target`, and resumes the VM. Fails only if the VM cannot be resumed.
    async fn save_and_resume(&self, target: &Path, scope: SaveScope) -> io::Result<SaveOutcome> {
        if let Err(cause) = fs::create_dir(target) {
            return Ok(Err(cause));
        }
        let mut outcome = self.pause_and_save(target, scope).await;
        self.with_timeout("the monitor", self.vmm.call(&self.vm_plan.resume))
            .await??;
        for name in SNAPSHOT_FILES {
            if outcome.is_ok() {
                outcome = self.copy_from_vmm(name, target).await;
            }
        }
        self.unlink_snapshot_files();
        Ok(outcome)
    }

    async fn pause_and_save(&self, target: &Path, scope: SaveScope) -> SaveOutcome {
        for call in &self.vm_plan.save {
            self.vmm.call(call).await?;
        }
        if scope == SaveScope::MemoryAndDisks {
            self.copy_from_vmm(WRITABLE_DISK, target).await?;
            // The guest's page cache holds blocks of this exact disk. A rebuilt image may lay them out differently.
            link_or_copy(&self.in_sandbox_folder(IMAGE_DISK), &target.join(IMAGE_DISK))?;
        }
        Ok(())
    }

    /// Copies the VMM's file `name` into `folder`, with its holes, and lets other tasks run meanwhile.
    async fn copy_from_vmm(&self, name: &str, folder: &Path) -> io::Result<()> {
        for step in sparse::copy(&self.vmm.open_file(name)?, &folder.join(name))? {
            step?;
            tokio::task::yield_now().await;
        }
        // Each clone's VMM may run as a different user. The parent folders keep all other users out.
        fs::set_permissions(folder.join(name), Permissions::from_mode(0o444))
    }

    fn unlink_snapshot_files(&self) {
        for name in SNAPSHOT_FILES {
            // A VM that was booted has no such files.
            fs::remove_file(self.vmm_folder.join(name)).ok();
        }
    }
}

/// Tells `client` how the save went, and waits until the client has read the checkpoint.
async fn deliver_checkpoint(client: &mut UnixStream, outcome: SaveOutcome) -> io::Result<()> {
    if let Err(cause) = outcome {
        let answer = KeeperResponse::CheckpointFailed {
            report: cause.to_string(),
            restarted: false,
        };
        return client.write_all(&to_line(&answer)?).await;
    }
    client
        .write_all(&to_line(&KeeperResponse::CheckpointSaved(Transport::Vsock))?)
        .await?;
    tokio::time::timeout(sandkit_protocol::wire::MAX_CHECKPOINT_HOLD, client.read_u8()).await??;
    client.write_all(&to_line(&KeeperResponse::Restored)?).await
}

fn last_console_lines(console: &str) -> String {
    let lines: Vec<_> = console.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines[lines.len().saturating_sub(REPORTED_CONSOLE_LINES)..].join(" | ")
}
