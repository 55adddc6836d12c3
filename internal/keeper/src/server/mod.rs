//! The keeper: a host process that makes one sandbox, outlives its clients and removes it.

mod cord;
mod footprint;
mod link;
mod machine;
mod memory;
mod monitor;
mod root;
mod runtime;
mod straggler;
mod supervisor;

use std::cell::RefCell;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as StdStream;
use std::pin::Pin;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use footprint::Footprint;
pub use footprint::sweep;
pub use root::prepare_root_and_exec;
use supervisor::{Supervisor, View};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};

use sandkit_linux::{self as os, Deadline};
use sandkit_protocol::parcel;
use sandkit_protocol::plan::{Answer, Call, Ending, Plan, Status, to_line};

/// Fits the longest allow-list.
const MAX_CALL: usize = 1 << 20;

pub fn run() -> io::Result<()> {
    // The owner reaps this first process at once, and so never has a zombie to mind.
    if os::fork()?.is_some() {
        return Ok(());
    }
    // SAFETY: nothing has been opened yet. What the owner leaked must not reach the sandbox.
    unsafe { os::close_inherited() }?;
    rustix::process::setsid()?;
    os::adopt_orphans()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    rustix::thread::set_name(c"sandkit-keeper")?;
    std::env::set_current_dir("/")?;

    let mut lifeline = StdStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut parcel = parcel::receive(&lifeline)?.ok_or(io::ErrorKind::UnexpectedEof)?;
    let plan: Plan = serde_json::from_slice(&parcel.body)?;

    let watchers = Rc::new(RefCell::new(Vec::new()));
    let mut footprint = None;
    let kept = os::block_on(async {
        let footprint = footprint.insert(Footprint::claim(plan.folder.as_path())?);
        keep(
            &plan,
            parcel.descriptors.pop(),
            footprint,
            &lifeline,
            Rc::clone(&watchers),
        )
        .await
    });
    let ending = kept.unwrap_or_else(|cause| Ending::Failed {
        report: cause.to_string(),
    });
    let notice = to_line(&Answer::Ended(ending))?;
    for watcher in watchers.borrow_mut().iter_mut().chain([&mut lifeline]) {
        watcher.write_all(&notice).ok();
    }
    runtime::kill_all();
    footprint.map_or(Ok(()), Footprint::remove)
}

struct Keeper {
    record: RefCell<Option<String>>,
    network: RefCell<Option<String>>,
    deadline: Deadline,
    runtime: Rc<View>,
    checkpoints: mpsc::UnboundedSender<UnixStream>,
    /// Connections that are told the ending, and close when the keeper exits.
    watchers: Rc<RefCell<Vec<StdStream>>>,
    teardown: Notify,
}

async fn keep(
    plan: &Plan,
    layer: Option<OwnedFd>,
    footprint: &Footprint,
    lifeline: &StdStream,
    watchers: Rc<RefCell<Vec<StdStream>>>,
) -> io::Result<Ending> {
    let mut terminate = signal(SignalKind::terminate())?;
    let _image = plan.image.as_ref().map(|image| hold(image.as_path())).transpose()?;
    footprint.build(plan)?;
    let listener = footprint.listen()?;
    let (checkpoints, requests) = mpsc::unbounded_channel();
    let (view, run): (_, Pin<Box<dyn Future<Output = io::Result<Ending>>>>) = match &plan.machine {
        Some(machine) => machine::Driver::new(plan, machine)
            .map(|driver| (Rc::clone(&driver.view), Box::pin(driver.run(layer, requests)) as _))?,
        None => Supervisor::start(plan, layer)
            .map(|supervisor| (Rc::clone(&supervisor.view), Box::pin(supervisor.run(requests)) as _))?,
    };
    let keeper = Rc::new(Keeper {
        record: RefCell::default(),
        network: RefCell::default(),
        deadline: Deadline::new(SystemTime::now() + plan.lifetime),
        runtime: view,
        checkpoints,
        watchers,
        teardown: Notify::new(),
    });
    lifeline.set_nonblocking(true)?;
    let lifeline = UnixStream::from_std(lifeline.try_clone()?)?;
    Ok(tokio::select! {
        biased;
        ending = run => ending?,
        () = keeper.owner_gone(lifeline) => Ending::OwnerGone,
        () = keeper.deadline.passed() => Ending::Expired,
        () = keeper.teardown.notified() => Ending::TornDown,
        _ = terminate.recv() => Ending::TornDown,
        ending = Rc::clone(&keeper).accept(listener) => ending,
    })
}

fn hold(image: &std::path::Path) -> io::Result<std::fs::File> {
    let folder = std::fs::File::open(image)?;
    folder.lock_shared().map(|()| folder)
}

impl Keeper {
    /// Ends when the owner does, and never once the sandbox is detached.
    async fn owner_gone(&self, lifeline: UnixStream) {
        let mut lifeline = BufReader::new(lifeline);
        loop {
            // The answer may not be deliverable while a last call is still there to read.
            self.send_status(lifeline.get_mut()).await.ok();
            let mut line = Vec::new();
            lifeline.read_until(b'\n', &mut line).await.ok();
            match serde_json::from_slice(&line) {
                Ok(Call::Publish(record)) => *self.record.borrow_mut() = Some(record),
                Ok(Call::Detach) => std::future::pending().await,
                _ => return,
            }
        }
    }

    async fn accept(self: Rc<Self>, listener: UnixListener) -> Ending {
        loop {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::task::spawn_local(Rc::clone(&self).answer(client))),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn answer(self: Rc<Self>, mut client: UnixStream) -> io::Result<()> {
        // A byte at a time: what follows the line may belong to the agent.
        let mut line = Vec::new();
        while line.last() != Some(&b'\n') && line.len() < MAX_CALL {
            line.push(client.read_u8().await?);
        }
        match serde_json::from_slice(&line)? {
            Call::Channel => {
                let link = self.runtime.link.borrow().clone();
                return link.serve(client).await;
            }
            Call::Checkpoint => {
                return self
                    .checkpoints
                    .send(client)
                    .map_err(|_| io::ErrorKind::BrokenPipe.into());
            }
            Call::MarkPaused(paused) => {
                self.runtime.paused.set(paused);
                return self.send_status(&mut client).await;
            }
            Call::SetNetwork(network) => {
                self.network.replace(Some(network));
                return self.send_status(&mut client).await;
            }
            Call::Status => return self.send_status(&mut client).await,
            Call::Extend(remaining) => {
                self.deadline.extend(remaining);
                return self.send_status(&mut client).await;
            }
            Call::Watch => self.send_status(&mut client).await?,
            Call::Teardown => self.teardown.notify_one(),
            Call::Publish(_) | Call::Detach => return Ok(()),
        }
        let mut watchers = self.watchers.borrow_mut();
        watchers.retain(|watcher| {
            io::Read::read(&mut &*watcher, &mut [0]).is_err_and(|cause| cause.kind() == io::ErrorKind::WouldBlock)
        });
        watchers.push(client.into_std()?);
        Ok(())
    }

    async fn send_status(&self, client: &mut UnixStream) -> io::Result<()> {
        let status = Status {
            record: self.record.borrow().clone(),
            expires_at: self.deadline.at(),
            paused: self.runtime.paused.get(),
            halted: self.runtime.halted.get(),
            network: self.network.borrow().clone(),
        };
        client.write_all(&to_line(&Answer::Status(status))?).await
    }
}
