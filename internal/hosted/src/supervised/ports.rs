//! A TCP connection into the sandbox, carried by a hidden command. It needs no public URL, and carries any protocol.

use std::time::Duration;

use futures_util::{StreamExt, stream};
use sandkit_core::driver::Stdin;
use sandkit_core::{PortStream, Result};

use super::SupervisedDriver;
use super::exec::{OnDrop, RunOptions};
use super::frames::FrameReader;
use super::scripts::{script_events, script_request};
use super::source::Script;

/// Gives data that was written just before the connection was dropped time to reach the server.
const KILL_GRACE: Duration = Duration::from_secs(1);

pub(super) async fn dial(driver: &SupervisedDriver, port: u16) -> Result<PortStream> {
    let mut command = script_request(&[port.to_string().as_bytes()], None);
    command.stdin = Stdin::Open;
    let options = RunOptions {
        stdin: None,
        script: Some(Script::Dial),
        on_drop: OnDrop::KillAfter(KILL_GRACE),
    };
    let execution = driver.run_command(command, options).await?;
    let mut frames = FrameReader::new(script_events(execution.events));
    frames.next_reply().await?;

    // Every later frame has the kind `d`, and holds bytes from the server. An empty frame is the server's end of file.
    let incoming = stream::try_unfold(frames, async |mut frames| {
        let frame = frames.next().await?;
        Ok(frame.map(|frame| (frame.data, frames)))
    });
    let driver = driver.clone();
    let id = execution.id;
    let send = move |data| {
        let driver = driver.clone();
        let id = id.clone();
        async move { driver.write_stdin(&id, data).await }
    };
    Ok(PortStream::new(incoming.boxed(), send))
}
