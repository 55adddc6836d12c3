//! A connection to a port, carried by a command. So it needs no public URL, and can be any protocol.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use sandkit_core::driver::Stdin;
use sandkit_core::{PortStream, Result};

use super::Supervised;
use super::driver::Errand;
use super::files::{command, frames_of};
use super::scripts::Script;

/// Lets what was written just before a drop reach the server.
const GRACE: Duration = Duration::from_secs(1);

pub(super) async fn dial(sandbox: &Supervised, port: u16) -> Result<PortStream> {
    let mut request = command(Script::Dial, &[port.to_string().as_bytes()], None);
    request.stdin = Stdin::Open;
    let execution = sandbox
        .run(
            request,
            Errand {
                input: None,
                is_hidden: true,
                grace: GRACE,
            },
        )
        .await?;
    let (mut frames, id, sandbox) = (frames_of(execution.events), execution.id, sandbox.clone());
    frames.expect(b'r').await?;
    let incoming = stream::try_unfold(frames, async |mut frames| {
        Ok(frames.next().await?.map(|(_, data)| (data, frames)))
    });
    Ok(PortStream::new(incoming.boxed(), move |data| {
        let (sandbox, id) = (sandbox.clone(), id.clone());
        async move { sandbox.feed(&id, data).await }
    }))
}
