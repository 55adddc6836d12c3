//! The keeper process, from its start to its exit.
//!
//! [`run`] reads a launch plan from the owner socket, creates the sandbox's folder and cgroups
//! (`host_resources`), and starts the runtime: bwrap or runsc under `supervisor`, Firecracker under
//! `vm`. `service` then answers clients, and `agent_link` connects them to the agent. When the sandbox
//! ends, the keeper tells the clients why, kills every descendant, and removes what it created.
//! On Docker the engine starts the runtime, and the keeper only holds the socket to the agent.
//!
//! [`sweep`] and [`prepare_root_and_exec`] are two other roles of the static program that run on the host.

mod agent_link;
mod host_resources;
mod layer_reader;
mod log;
mod memory_watch;
mod owner_exit;
mod prepare_root;
mod process;
mod restorable_stream;
mod runtime_state;
mod service;
mod supervisor;
mod vm;
mod vmm;
mod vmm_pid_file;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::Path;
use std::pin::Pin;
use std::rc::Rc;
use std::time::SystemTime;

use sandkit_linux::UserNamespace;
use sandkit_protocol::fd_message;
use sandkit_protocol::plan::{EndReason, KeeperResponse, LaunchPlan, Persistence, Transport, to_line};
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use self::agent_link::AgentLink;
use self::host_resources::HostResources;
pub use self::host_resources::sweep;
use self::log::log;
pub use self::prepare_root::prepare_root_and_exec;
use self::runtime_state::{CheckpointRequests, RuntimeState};
use self::service::{Service, Watchers};
use self::supervisor::Supervisor;
use self::vm::VmSupervisor;
use crate::log_tail;

/// Runs the keeper until its sandbox has ended and has been removed. Stdin is the owner socket.
pub fn run() -> io::Result<()> {
    // The parent exits at once. The owner reaps the parent, and so never has a zombie keeper.
    if sandkit_linux::fork()?.is_some() {
        return Ok(());
    }
    become_daemon()?;
    log::capture_panics();

    let mut owner_socket = StdUnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut plan_message = fd_message::receive(&owner_socket)?.ok_or(io::ErrorKind::UnexpectedEof)?;
    let plan: LaunchPlan = serde_json::from_slice(&plan_message.body)?;
    let attached_fd = plan_message.fds.pop();

    let watchers = Watchers::default();
    let mut resources = None;
    let outcome = sandkit_linux::block_on(async {
        let resources = match plan.persistence {
            Some(Persistence::Restart) => {
                let resources = resources.insert(HostResources::reopen(plan.folder.as_path())?);
                // After a crash, the folder still has what the last runtime left.
                resources.remove()?;
                resources
            }
            _ => resources.insert(HostResources::create_folder(plan.folder.as_path())?),
        };
        run_sandbox(&plan, attached_fd, resources, &owner_socket, Rc::clone(&watchers)).await
    });

    let reason = end_reason(outcome);
    if let Some(resources) = &resources
        && (!resources.is_persistent() || ends_persistent_sandbox(&reason, &plan))
    {
        resources.mark_as_ended(&reason);
    }
    let announcement = to_line(&KeeperResponse::Ended(reason))?;
    for watcher in watchers.borrow_mut().iter_mut().chain([&mut owner_socket]) {
        // The client may have exited.
        watcher.write_all(&announcement).ok();
    }
    process::kill_descendants();
    let removed = resources.map_or(Ok(()), |resources| resources.remove());
    log::log_failure("clean up", removed.as_ref());
    removed
}

/// Any other reason leaves a persistent sandbox stopped.
fn ends_persistent_sandbox(reason: &EndReason, plan: &LaunchPlan) -> bool {
    match reason {
        EndReason::TornDown | EndReason::Expired => true,
        // The spawn was cancelled, so nobody knows the sandbox's id.
        EndReason::OwnerGone => plan.persistence == Some(Persistence::FirstStart),
        _ => false,
    }
}

/// Leaves the owner's session, file descriptors and working directory, and becomes a subreaper.
fn become_daemon() -> io::Result<()> {
    // SAFETY: nothing has been opened yet. File descriptors that the owner leaked must not reach the sandbox.
    unsafe { sandkit_linux::close_inherited() }?;
    rustix::process::setsid()?;
    sandkit_linux::become_subreaper()?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    rustix::thread::set_name(c"sandkit-keeper")?;
    std::env::set_current_dir("/")
}

/// Carries out `plan`, and serves clients until something ends the sandbox.
async fn run_sandbox(
    plan: &LaunchPlan,
    attached_fd: Option<OwnedFd>,
    resources: &HostResources,
    owner_socket: &StdUnixStream,
    watchers: Watchers,
) -> io::Result<EndReason> {
    let mut sigterm = signal(SignalKind::terminate())?;
    let in_use = plan.image.iter().chain(&plan.layer_locks);
    let _locks = in_use
        .map(|folder| lock_against_pruning(folder.as_path()))
        .collect::<io::Result<Vec<_>>>()?;
    let namespace = plan.id_map.as_ref().map(UserNamespace::create).transpose()?;
    resources.create_contents(plan, namespace.as_ref())?;
    resources.create_cgroups(plan)?;
    if plan.persistence == Some(Persistence::Restart) {
        resources.discard_kept_memory()?;
    }
    let listener = resources.listen()?;
    log!("the keeper has pid {}", std::process::id());
    log!("created the sandbox's files and {} cgroups", plan.cgroups.len());

    let (checkpoint_sender, checkpoint_requests) = mpsc::unbounded_channel();
    let (runtime_state, supervision) = match plan.transport {
        Transport::AgentSocket => adopt_agent(plan, attached_fd).await?,
        _ => start_runtime(plan, namespace, attached_fd, checkpoint_requests)?,
    };
    // The log file is created last, so that on a nearly full disk the space goes to the plan's files.
    log::create_file(plan.folder.as_path());

    let service = Service::new(plan, runtime_state, checkpoint_sender, watchers);
    owner_socket.set_nonblocking(true)?;
    tokio::task::spawn_local(owner_exit::end_input_at_exit(owner_socket.try_clone()?));
    let owner_socket = UnixStream::from_std(owner_socket.try_clone()?)?;
    // A container's agent ends the sandbox itself. There the deadline only tells an expiry from a crash.
    let is_container = plan.transport == Transport::AgentSocket;
    Ok(tokio::select! {
        biased;
        reason = supervision => match reason? {
            _ if is_container && service.deadline.at() <= SystemTime::now() => EndReason::Expired,
            reason => reason,
        },
        reason = service.serve_owner(owner_socket) => reason?,
        () = service.deadline.expired(), if !is_container => EndReason::Expired,
        () = service.teardown_requested.notified() => EndReason::TornDown,
        () = service.stop_requested.notified() => EndReason::Stopped,
        _ = sigterm.recv() => {
            log!("received SIGTERM");
            // This is how a host that shuts down ends its processes.
            if plan.persistence.is_some() { EndReason::Stopped } else { EndReason::TornDown }
        }
        never = Rc::clone(&service).accept_clients(listener) => never,
    })
}

/// Supervises the runtime while it is polled, and completes when the runtime has ended.
type Supervision<'a> = Pin<Box<dyn Future<Output = io::Result<EndReason>> + 'a>>;

fn start_runtime(
    plan: &LaunchPlan,
    namespace: Option<UserNamespace>,
    layer: Option<OwnedFd>,
    checkpoint_requests: CheckpointRequests,
) -> io::Result<(Rc<RuntimeState>, Supervision<'_>)> {
    if let Some(vm_plan) = &plan.vm {
        let supervisor = VmSupervisor::new(plan, vm_plan)?;
        let state = Rc::clone(&supervisor.state);
        Ok((state, Box::pin(supervisor.run(layer, checkpoint_requests))))
    } else {
        let supervisor = Supervisor::start(plan, namespace, layer)?;
        let state = Rc::clone(&supervisor.state);
        Ok((state, Box::pin(supervisor.run(checkpoint_requests))))
    }
}

/// Takes over the owner's socket to the agent in a container. The engine supervises that container, and knows why it ends.
async fn adopt_agent(plan: &LaunchPlan, socket: Option<OwnedFd>) -> io::Result<(Rc<RuntimeState>, Supervision<'_>)> {
    let socket = StdUnixStream::from(socket.ok_or(io::ErrorKind::InvalidInput)?);
    socket.set_nonblocking(true)?;
    sandkit_linux::enlarge_send_buffer(&socket);
    let (link, carrying) = AgentLink::over_socket(UnixStream::from_std(socket)?, plan.config.key).await?;
    let supervision = async {
        carrying.await;
        let report = "the sandbox's container has ended".into();
        Ok(EndReason::Failed { report })
    };
    Ok((RuntimeState::new(link), Box::pin(supervision)))
}

fn lock_against_pruning(image: &Path) -> io::Result<File> {
    let lock = File::open(image)?;
    lock.lock_shared()?;
    Ok(lock)
}

/// Logs why the sandbox ends, and returns the reason for clients. A failure's report quotes the log.
fn end_reason(outcome: io::Result<EndReason>) -> EndReason {
    let failure = match outcome {
        Ok(EndReason::Failed { report }) => report,
        Err(cause) => cause.to_string(),
        Ok(reason) => {
            log!("the sandbox ends: {reason:?}");
            return reason;
        }
    };
    let report = log_tail::append_to_report(&failure, &log::tail());
    log!("the sandbox ends: {failure}");
    EndReason::Failed { report }
}
