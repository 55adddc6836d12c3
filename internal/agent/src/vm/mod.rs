//! The agent in a Firecracker VM.
//!
//! The VM's init process loads the drivers and waits for a keeper. It then forks the agent into a new pid
//! namespace, and stops the VM when the agent ends.

mod setup;
mod vsock;

use std::fs::File;
use std::io;
use std::rc::Rc;

use rustix::process::{WaitOptions, waitpid};
use rustix::system::{RebootCommand, reboot};
use rustix::thread::{CapabilitySet, UnshareFlags};
use sandkit_linux::{async_streams, block_on, fork};
use sandkit_protocol::vm::VmHello;
use sandkit_protocol::wire::{MAX_DATA, copy_chunked};
use tokio::task::spawn_local;
use vsock::Listener;

use crate::agent::{Agent, RuntimeOptions};
use crate::volumes::Volumes;
use crate::{confine, snapshot};

/// The agent needs these to set a clone's clock, random seed and host name. No command gets them.
const AGENT_CAPABILITIES: CapabilitySet = CapabilitySet::SYS_TIME.union(CapabilitySet::SYS_ADMIN);

/// Runs as the VM's init process. When the agent ends, writes the reason to the console and stops the VM.
pub fn run() -> io::Result<()> {
    if !rustix::process::getpid().is_init() {
        return Err(io::Error::other("it is not a machine's first process"));
    }
    match run_init() {
        Ok(()) => eprintln!("sandkit: the agent has ended"),
        Err(cause) => eprintln!("sandkit: {cause}"),
    }
    rustix::termios::tcdrain(io::stderr()).ok();
    // Firecracker exits on a reboot, and not on a power-off.
    Ok(reboot(RebootCommand::Restart)?)
}

fn run_init() -> io::Result<()> {
    setup::load_drivers()?;
    let listener = Listener::bind()?;
    // The boot snapshot is taken during this wait, so everything specific to one sandbox must come after it.
    let (keeper, hello) = listener.accept_keeper()?;
    let hello = hello.ok_or(io::ErrorKind::InvalidData)?;
    listener.clear_timeout()?;
    setup::set_clock_and_seed(&hello)?;
    // A new pid namespace hides the kernel's threads from the workload.
    // SAFETY: only `CLONE_FILES` can make `unshare` unsound.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWPID) }?;
    let Some(agent_pid) = fork()? else {
        if let Err(cause) = run_agent(&listener, keeper, hello) {
            eprintln!("sandkit: {cause}");
        }
        std::process::exit(1)
    };
    waitpid(Some(agent_pid), WaitOptions::empty())?;
    Ok(())
}

fn run_agent(listener: &Listener, keeper: File, hello: VmHello) -> io::Result<()> {
    let (layer_folders, oom_counter) = setup::enter_sandbox(&hello.setup)?;
    let restored = match &hello.setup.restore {
        Some(restore) => snapshot::apply_layer(&keeper, restore, &Volumes::default()),
        None => Ok(()),
    };
    let options = RuntimeOptions {
        oom_counter,
        layer_folders: Some(layer_folders),
        agent_capabilities: AGENT_CAPABILITIES,
        ..RuntimeOptions::default()
    };
    if hello
        .config
        .confinement
        .as_ref()
        .is_some_and(|confinement| !confinement.allow_escalation)
    {
        rustix::thread::set_no_new_privs(true)?;
    }
    confine::hide_audit_log()?;
    block_on(async {
        let agent = Agent::start(hello.config, options, restored)?;
        serve_each_keeper(agent, listener, keeper).await
    })
}

/// Serves one keeper, and in each clone of this VM the keeper that takes over. Returns only on an error.
async fn serve_each_keeper(mut agent: Rc<Agent>, listener: &Listener, mut keeper: File) -> io::Result<()> {
    loop {
        let (mut channel, agent_end) = tokio::io::duplex(MAX_DATA);
        let (reader, writer) = tokio::io::split(agent_end);
        let serving = spawn_local(Rc::clone(&agent).serve(reader, writer));
        // A keeper closes its connection around each save. The same keeper then reconnects without a hello.
        let new_hello = loop {
            // Without a keeper nothing enforces the lifetime, so a connection that breaks ends the sandbox.
            copy_chunked(&mut channel, async_streams(&keeper, &keeper)?, std::future::pending()).await?;
            drop(keeper);
            let (next_connection, hello) = listener.accept_keeper()?;
            keeper = next_connection;
            if let Some(hello) = hello {
                break hello;
            }
        };
        // The clock and the seed are set before `channel` is dropped, since the workload thaws as soon as the old
        // keeper's channel closes.
        setup::set_clock_and_seed(&new_hello)?;
        drop(channel);
        serving.await?;
        agent = agent.for_clone(new_hello.config).await;
    }
}
