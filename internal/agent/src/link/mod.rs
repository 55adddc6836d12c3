//! The *link*: a network interface whose other end is the agent, for programs that know no proxy.
//!
//! No packet leaves the sandbox. The agent turns a DNS query into a question to the host, and a TCP connection into a
//! stream of the channel. The host decides both, so nothing here has to be trusted.
//!
//! | Module | Job |
//! |---|---|
//! | `device`, `interface` | Read the packets, and ask the host |
//! | [`packet`], [`dns`] | Parse and build IP packets and DNS messages |
//! | [`flows`] | Redirects TCP connections to the agent's listener |
//! | `names` | Remembers which name each made-up address stands for |
//! | `time_wait` | Delays a gVisor checkpoint until closed connections are gone |

mod device;
pub mod dns;
pub mod flows;
mod interface;
mod names;
pub mod packet;
mod time_wait;

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::time::Duration;

use sandkit_linux::link::OWN_ADDRESS;
use sandkit_protocol::wire::{Failure, FailureKind, Receiver, Sender};
use tokio::sync::Notify;

use self::interface::Interface;
use self::names::NameTable;
use self::time_wait::TimeWait;
use crate::egress::{Egress, OnDrop};
use crate::{ports, resolver_file};

/// gVisor handles resets in the background, so a suspension looks this often for sockets that are still open.
const RESET_CHECKS: u32 = 100;
const RESET_CHECK_INTERVAL: Duration = Duration::from_millis(10);

pub(crate) struct Link {
    egress: Rc<Egress>,
    /// Outlives the interface, since the workload keeps the addresses that it has looked up.
    names: Rc<RefCell<NameTable>>,
    time_wait: Rc<TimeWait>,
    interface: RefCell<Option<Rc<Interface>>>,
    /// Whether a client has opened the link. The interface is still missing during a suspension.
    is_wanted: Cell<bool>,
    has_written_resolver_file: Cell<bool>,
    suspension_count: Cell<usize>,
    on_suspension: Notify,
}

impl Link {
    pub(crate) fn new(egress: Rc<Egress>) -> Rc<Self> {
        Rc::new(Self {
            egress,
            names: Rc::default(),
            time_wait: Rc::default(),
            interface: RefCell::default(),
            is_wanted: Cell::new(false),
            has_written_resolver_file: Cell::default(),
            suspension_count: Cell::new(0),
            on_suspension: Notify::new(),
        })
    }

    /// Opens the link for good. When the network is turned off again, the host refuses everything.
    pub(crate) fn open(&self, may_write_resolver_file: bool) -> Result<(), Failure> {
        self.open_interface()?;
        if !self.is_wanted.get() && may_write_resolver_file {
            resolver_file::add_nameserver().map_err(|cause| {
                let failure = Failure::from(cause);
                Failure::new(
                    failure.kind,
                    format!("cannot write /etc/resolv.conf: {}", failure.message),
                )
            })?;
            self.has_written_resolver_file.set(true);
        }
        self.is_wanted.set(true);
        Ok(())
    }

    /// Adds the DNS server to the resolver's file again, after that file may have been replaced.
    pub(crate) fn rewrite_resolver_file(&self) -> std::io::Result<()> {
        if self.has_written_resolver_file.get() {
            resolver_file::add_nameserver()?;
        }
        Ok(())
    }

    fn open_interface(&self) -> Result<(), Failure> {
        let mut interface = self.interface.borrow_mut();
        if interface.is_none() && self.suspension_count.get() == 0 {
            *interface = Some(Interface::open(
                Rc::clone(&self.egress),
                Rc::clone(&self.names),
                Rc::clone(&self.time_wait),
            )?);
        }
        Ok(())
    }

    /// Connects another member of the group to a server, and forwards the connection over this stream.
    pub(crate) async fn dial_for_member(
        &self,
        port: u16,
        sender: &Sender,
        receiver: &mut Receiver,
    ) -> Result<(), Failure> {
        let _note_end = OnDrop(|| self.time_wait.start());
        tokio::select! {
            forwarded = ports::dial_for_member(port, sender, receiver) => forwarded,
            () = self.on_suspension.notified() => Err(Failure::new(FailureKind::Other, "a snapshot cut it")),
        }
    }

    /// Removes the interface until the result is dropped, because gVisor cannot save a TUN device.
    ///
    /// Fails if a socket still has the link's address, for which a restore would find no interface.
    pub(crate) async fn suspend(&self) -> Result<OnDrop<impl FnMut()>, Failure> {
        self.suspension_count.update(|count| count + 1);
        let resume = OnDrop(|| {
            self.suspension_count.update(|count| count - 1);
            if self.is_wanted.get()
                && let Err(failure) = self.open_interface()
            {
                eprintln!("sandkit: cannot open the link again: {}", failure.message);
            }
        });
        let Some(interface) = self.interface.take() else {
            return Ok(resume);
        };
        self.on_suspension.notify_waiters();
        interface.close().await;
        // The interface's own listener has the address too.
        drop(interface);
        for _ in 0..RESET_CHECKS {
            if !ports::is_address_in_use(IpAddr::V4(OWN_ADDRESS)) {
                self.time_wait.wait().await;
                return Ok(resume);
            }
            tokio::time::sleep(RESET_CHECK_INTERVAL).await;
        }
        let message = format!("a process has a socket on the address {OWN_ADDRESS}, which this runtime cannot save");
        Err(Failure::new(FailureKind::Unsupported, message))
    }
}
