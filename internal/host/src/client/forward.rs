//! Forwards a port of the sandbox's loopback to an allowed address, through this client's own proxy.

use sandkit_core::driver::{ForwardRequest, Forwarding};
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_egress::{Policy, Target};
use sandkit_protocol::wire::{Connection, EgressListener, Item, Message, Receiver, Request};
use tokio::task::JoinSet;
use tracing::{Instrument, debug};

use super::egress::RECONNECT_DELAY;
use super::{AgentDriver, HANDSHAKE_TIMEOUT, convert};

impl AgentDriver {
    pub(super) async fn forward_port(
        &self,
        ForwardRequest {
            port, host, host_port, ..
        }: ForwardRequest,
    ) -> Result<Forwarding> {
        let target = Target::new(&host, host_port).ok_or_else(|| convert::unsupported("this target"))?;
        if self.egress()?.is_direct {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the network `direct` has no proxy to forward through",
            )
            .with_fix(format!("connect to {target} itself")));
        }
        Policy::new(&self.0.instance.info().await?.network)?
            .admit(&target)
            .map_err(|reason| {
                Error::new(
                    ErrorKind::PermissionDenied,
                    format!("cannot forward to {target}: {reason}"),
                )
                .with_fix(format!("allow {target}"))
            })?;
        let sandbox = self.clone();
        let proxy = self.egress()?.proxy.clone();
        // Dropping the set aborts the task, which ends the forwarding.
        let mut task = JoinSet::new();
        let mut listening: Result<_> = Ok(self.listen(port).await?);
        let forwarding = async move {
            loop {
                match listening {
                    Ok((connection, announcements)) => {
                        proxy
                            .carry_forwarded(&connection, announcements, port, target.clone())
                            .await;
                    }
                    Err(error) if error.kind() == ErrorKind::Gone => return,
                    Err(error) => debug!(port, cause = ?error.message(), "cannot listen on a forwarded port"),
                }
                debug!(port, delay = ?RECONNECT_DELAY, "listening on a forwarded port again");
                tokio::time::sleep(RECONNECT_DELAY).await;
                listening = sandbox.listen(port).await;
            }
        };
        task.spawn(forwarding.instrument(self.egress()?.span.clone()));
        Ok(Forwarding::new(Box::new(task)))
    }

    async fn listen(&self, port: u16) -> Result<(Connection, Receiver)> {
        let connection = self.connection(HANDSHAKE_TIMEOUT).await?;
        let answered = async {
            let (_, mut announcements) = connection.open(&Request::Listen(EgressListener::Port(port)))?;
            Ok((announcements.next().await?, announcements))
        };
        match answered.await {
            Ok((Item::Message(Message::Failed(failure)), _)) => Err(convert::failure_to_error(failure)),
            Ok((_, announcements)) => Ok((connection, announcements)),
            Err(transport_error) => Err(self.explain_transport_error(transport_error).await),
        }
    }
}
