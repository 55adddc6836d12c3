//! The agent as the first process of a virtual machine.

pub(super) mod setup;
mod vsock;

use std::fs::File;
use std::io;
use std::rc::Rc;

use rustix::process::{WaitOptions, waitpid};
use rustix::system::{RebootCommand, reboot};
use rustix::thread::{CapabilitySet, UnshareFlags};
use tokio::task::spawn_local;
use vsock::Listener;

use super::{Agent, Surroundings};
use sandkit_linux as os;
use sandkit_protocol::machine::Arrival;
use sandkit_protocol::wire::{MAX_DATA, carry_leg};

/// Held back from the workload, for setting a clone's clock and seed.
const RETAINED: CapabilitySet = CapabilitySet::SYS_TIME.union(CapabilitySet::SYS_ADMIN);

/// The machine ends with it, and the console has the reason.
pub fn run() -> io::Result<()> {
    if !rustix::process::getpid().is_init() {
        return Err(io::Error::other("it is not a machine's first process"));
    }
    let served = serve();
    served.iter().for_each(|()| eprintln!("sandkit: the agent has ended"));
    served.err().iter().for_each(|cause| eprintln!("sandkit: {cause}"));
    rustix::termios::tcdrain(io::stderr()).ok();
    // Only a restart ends the monitor.
    Ok(reboot(RebootCommand::Restart)?)
}

fn serve() -> io::Result<()> {
    setup::load_drivers()?;
    let listener = Listener::bind()?;
    // A booted machine is kept for others at this point, so all that is particular comes after it.
    let (keeper, arrival) = listener.accept_keeper()?;
    let arrival = arrival.ok_or(io::ErrorKind::InvalidData)?;
    listener.wait_without_limit()?;
    setup::catch_up(&arrival)?;
    // So that the workload sees no thread of the kernel's.
    // SAFETY: only `CLONE_FILES` can make this unsound.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWPID) }?;
    match os::fork()? {
        Some(agent) => Ok(waitpid(Some(agent), WaitOptions::empty()).map(drop)?),
        None => {
            run_agent(&listener, keeper, arrival).unwrap_or_else(|cause| eprintln!("sandkit: {cause}"));
            std::process::exit(1)
        }
    }
}

fn run_agent(listener: &Listener, mut keeper: File, arrival: Arrival) -> io::Result<()> {
    let (own_disk, oom_counter) = setup::furnish(&arrival.furnishing)?;
    let restored = arrival
        .furnishing
        .restore
        .map_or(Ok(()), |restore| super::saving::apply_from(&keeper, &restore, &[]));
    os::block_on(async {
        let surroundings = Surroundings {
            oom_counter,
            own_disk: Some(own_disk),
            retained: RETAINED,
            ..Surroundings::default()
        };
        let mut agent = Agent::start(arrival.boot, surroundings, restored)?;
        loop {
            let (mut stream, agents_end) = tokio::io::duplex(MAX_DATA);
            let (reader, writer) = tokio::io::split(agents_end);
            let serving = spawn_local(Rc::clone(&agent).serve(reader, writer));
            let arrival = loop {
                // Without a keeper nothing enforces the lifetime, so a leg that breaks ends the sandbox.
                carry_leg(&mut stream, os::streams(&keeper, &keeper)?, std::future::pending()).await?;
                drop(keeper);
                let next;
                (keeper, next) = listener.accept_keeper()?;
                if let Some(arrival) = next {
                    break arrival;
                }
            };
            // First, since the workload goes on as soon as the old keeper's stream ends.
            setup::catch_up(&arrival)?;
            drop(stream);
            serving.await?;
            agent = agent.cloned(arrival.boot).await;
        }
    })
}
