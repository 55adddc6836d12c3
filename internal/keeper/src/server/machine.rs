//! Runs a virtual machine to its end, and saves it for each checkpoint.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::link::Link;
use super::monitor::Monitor;
use super::root::Section;
use super::runtime::{Running, report};
use super::straggler;
use super::supervisor::View;
use sandkit_linux::content::link_or_copy;
use sandkit_linux::sparse;
use sandkit_protocol::machine::{Arrival, Booted, IMAGE_DISK, MEMORY, Machine, OWN_DISK, STATE};
use sandkit_protocol::parcel;
use sandkit_protocol::plan::{Answer, CHECKPOINT, Ending, Plan, Transport, to_line};
use sandkit_protocol::wire::{MAX_DATA, carry_leg};

const CONSOLE_LINES: usize = 12;
/// How long after its connection breaks a machine may take to say why, and end.
const LAST_WORDS: Duration = Duration::from_secs(3);

pub(super) struct Driver<'a> {
    plan: &'a Plan,
    machine: &'a Machine,
    folder: PathBuf,
    monitor: Monitor,
    pub(super) view: Rc<View>,
    /// The far end of the link.
    stream: DuplexStream,
    has_answered: bool,
}

impl<'a> Driver<'a> {
    pub(super) fn new(plan: &'a Plan, machine: &'a Machine) -> io::Result<Self> {
        let ((near, stream), folder) = (
            tokio::io::duplex(MAX_DATA),
            plan.folder.as_path().join(machine.folder.as_path()),
        );
        let view = View::new(Link::over(near, plan.boot.key));
        view.halted.set(true);
        Ok(Self {
            plan,
            machine,
            monitor: Monitor::at(&folder)?,
            folder,
            view,
            stream,
            has_answered: false,
        })
    }

    /// Each of `checkpoints` is a client that asked for one.
    pub(super) async fn run(
        mut self,
        layer: Option<OwnedFd>,
        checkpoints: mpsc::UnboundedReceiver<UnixStream>,
    ) -> io::Result<Ending> {
        self.prepare_disk().await?;
        // Out of the monitor's reach.
        link_or_copy(
            &self.folder.join(IMAGE_DISK),
            &self.plan.folder.as_path().join(IMAGE_DISK),
        )?;
        let mut monitor = Running::monitor(self.plan, &self.folder)?;
        straggler::note(self.plan.folder.as_path(), monitor.pid())?;
        let cause = tokio::select! {
            (status, _) = monitor.ended() => format!("the machine ended ({status})"),
            Err(cause) = self.drive(layer, checkpoints) => {
                timeout(LAST_WORDS, monitor.ended()).await.ok();
                cause.to_string()
            }
        };
        // It may be damaged, and the next start can boot afresh.
        if let Some(Booted::Load(booted)) = self.machine.booted.as_ref().filter(|_| !self.has_answered) {
            fs::remove_dir_all(booted.as_path()).ok();
        }
        let console = monitor.said();
        let lines: Vec<_> = console.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let end = lines[lines.len().saturating_sub(CONSOLE_LINES)..].join(" | ");
        Ok(Ending::Failed {
            report: format!("{cause}; its console ends: {end}"),
        })
    }

    async fn prepare_disk(&self) -> io::Result<()> {
        if let Some(format) = &self.machine.format {
            let end = Running::control(self.plan, format)?.ended().await;
            if !end.0.success() {
                return Err(io::Error::other(report("formatting the disk", &end)));
            }
        }
        self.machine
            .owner
            .map_or(Ok(()), |id| chown(self.folder.join(OWN_DISK), Some(id), Some(id)))
    }

    async fn drive(
        &mut self,
        layer: Option<OwnedFd>,
        mut checkpoints: mpsc::UnboundedReceiver<UnixStream>,
    ) -> io::Result<()> {
        let mut guest = self.start().await?;
        self.has_answered = true;
        self.greet(&mut guest, layer).await?;
        let checkpoint = self.plan.folder.as_path().join(CHECKPOINT);
        let mut last: Option<(UnixStream, io::Result<()>)> = None;
        loop {
            self.view.halted.set(false);
            let mut client = None;
            // A client has the agent pack the files before it lets go of the checkpoint, so this runs beside the leg.
            let asked = async {
                if let Some((mut client, saved)) = last.take() {
                    hand_over(&mut client, saved).await.ok();
                    fs::remove_dir_all(&checkpoint).ok();
                }
                client = checkpoints.recv().await;
            };
            carry_leg(&mut self.stream, guest.into_split(), asked)
                .await
                .map_err(sandkit_linux::context("the guest hung up"))?;
            let client = client.ok_or_else(|| io::Error::other("the guest left unasked"))?;
            self.view.halted.set(true);
            last = Some((client, self.save(&checkpoint, true).await?));
            guest = self.reach_guest().await?;
            guest.write_all(&parcel::wrap(&[])?).await?;
        }
    }

    async fn start(&self) -> io::Result<UnixStream> {
        for call in &self.machine.start {
            self.patiently("the monitor", self.monitor.call(call)).await??;
        }
        // They stay mapped, and the names are needed for saving.
        self.clear_saved();
        let guest = self.reach_guest().await?;
        let Some(Booted::KeepAs(kept)) = &self.machine.booted else {
            return Ok(guest);
        };
        drop(guest);
        let scratch = self.plan.folder.as_path().join("booted");
        // Only a saving for later starts. Another keeper may have been quicker, or the disk be full.
        let publish = |()| {
            [STATE, MEMORY]
                .into_iter()
                .try_for_each(|name| File::open(scratch.join(name))?.sync_all())?;
            fs::rename(&scratch, kept.as_path())
        };
        if self.save(&scratch, false).await?.and_then(publish).is_err() {
            fs::remove_dir_all(scratch).ok();
        }
        self.reach_guest().await
    }

    async fn patiently<T>(&self, what: &str, work: impl Future<Output = T>) -> io::Result<T> {
        let patience = self.machine.patience;
        timeout(patience, work)
            .await
            .map_err(|_| io::Error::other(format!("{what} did not answer in {patience:?}")))
    }

    async fn reach_guest(&self) -> io::Result<UnixStream> {
        self.patiently("the guest", self.monitor.reach_guest()).await
    }

    async fn greet(&self, guest: &mut UnixStream, layer: Option<OwnedFd>) -> io::Result<()> {
        let (mut seed, furnishing) = ([0; 32], self.machine.furnishing.clone());
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
        let section = layer.zip(furnishing.restore.as_ref());
        let mut section = section.map(|(file, restore)| Section(File::from(file), restore.offset).take(restore.length));
        let arrival = Arrival {
            boot: self.plan.boot.clone(),
            now: SystemTime::now(),
            seed,
            furnishing,
        };
        let mut chunk = parcel::wrap(&serde_json::to_vec(&arrival)?)?;
        while !chunk.is_empty() {
            self.patiently("the guest", guest.write_all(&chunk)).await??;
            chunk.clear();
            section
                .as_mut()
                .map(|rest| rest.take(MAX_DATA as u64).read_to_end(&mut chunk))
                .transpose()?;
        }
        Ok(())
    }

    /// Saves the machine in the new folder `target`, and resumes it. Only failing at that is the outer error.
    async fn save(&self, target: &Path, with_disks: bool) -> io::Result<io::Result<()>> {
        if let Err(cause) = fs::create_dir(target) {
            return Ok(Err(cause));
        }
        let while_paused = async {
            for call in &self.machine.save {
                self.monitor.call(call).await?;
            }
            if with_disks {
                self.keep(OWN_DISK, target).await?;
                // Its memory holds parts of this very disk, which may be made again in another order.
                link_or_copy(&self.plan.folder.as_path().join(IMAGE_DISK), &target.join(IMAGE_DISK))?;
            }
            Ok(())
        };
        let mut saved = while_paused.await;
        self.patiently("the monitor", self.monitor.call(&self.machine.resume))
            .await??;
        for name in [STATE, MEMORY] {
            if saved.is_ok() {
                saved = self.keep(name, target).await;
            }
        }
        self.clear_saved();
        Ok(saved)
    }

    async fn keep(&self, name: &str, folder: &Path) -> io::Result<()> {
        for step in sparse::copy(&self.monitor.file(name)?, &folder.join(name))? {
            step?;
            tokio::task::yield_now().await;
        }
        // Each clone's monitor may be another user. The folders above keep everyone else out.
        fs::set_permissions(folder.join(name), Permissions::from_mode(0o444))
    }

    fn clear_saved(&self) {
        for name in [STATE, MEMORY] {
            fs::remove_file(self.folder.join(name)).ok();
        }
    }
}

async fn hand_over(client: &mut UnixStream, saved: io::Result<()>) -> io::Result<()> {
    if let Err(cause) = saved {
        return client
            .write_all(&to_line(&Answer::Trouble {
                report: cause.to_string(),
                restarted: false,
            })?)
            .await;
    }
    client.write_all(&to_line(&Answer::Saved(Transport::Vsock))?).await?;
    client.read_u8().await?;
    client.write_all(&to_line(&Answer::Restored)?).await
}
