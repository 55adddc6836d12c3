//! Answers what the agent's link asks: whether a name exists, and for a connection.

use hyper::StatusCode;
use sandkit_protocol::wire::{Failure, FailureKind, Item, Message, Receiver, Sender};

use crate::byte_stream::ByteStream;
use crate::guest_connection::{CONNECT_TIMEOUT, GuestConnection, Refusal};
use crate::route::Traffic;
use crate::target::Target;
use crate::tunnel;

const INVALID_HOST: &str = "it is no valid host name";
const NO_SLOT: &str = "the sandbox has too many connections open";

/// Serves one request. A failed send means that the workload no longer waits.
pub(crate) async fn serve(connection: &GuestConnection, sender: Sender, mut receiver: Receiver) {
    match receiver.next().await {
        Ok(Item::Message(Message::Lookup(name))) => {
            let answer = look_up(connection, &name)
                .await
                .map_or_else(failure, |()| Message::Ready);
            sender.message(&answer).await.ok();
        }
        Ok(Item::Message(Message::Connect { host, port })) => {
            let Some(target) = Target::new(&host, port) else {
                connection.refuse(&Target::invalid(&host, port), StatusCode::BAD_REQUEST, INVALID_HOST);
                return;
            };
            let Ok(_slot) = tokio::time::timeout(CONNECT_TIMEOUT, connection.proxy.reserve_slot()).await else {
                connection.refuse(&target, StatusCode::SERVICE_UNAVAILABLE, NO_SLOT);
                return;
            };
            match connection.connect(&target, Traffic::Tunnel).await {
                Ok(server) => {
                    sender.message(&Message::Ready).await.ok();
                    tunnel::copy_or_intercept(connection, ByteStream::new(sender, receiver), server, target).await;
                }
                Err(refusal) => drop(sender.message(&failure(refusal)).await),
            }
        }
        _ => {}
    }
}

async fn look_up(connection: &GuestConnection, name: &str) -> Result<(), Refusal> {
    match Target::for_lookup(name) {
        Some(target) => connection.look_up(&target).await,
        None => Err(connection.refuse(&Target::invalid(name, 0), StatusCode::BAD_REQUEST, INVALID_HOST)),
    }
}

/// For a lookup, `NotFound` says that the name does not exist, and any other kind that a retry may succeed.
fn failure(refusal: Refusal) -> Message {
    let kind = match refusal.status {
        StatusCode::GATEWAY_TIMEOUT | StatusCode::SERVICE_UNAVAILABLE => FailureKind::Other,
        _ => FailureKind::NotFound,
    };
    Message::Failed(Failure::new(kind, refusal.message))
}
