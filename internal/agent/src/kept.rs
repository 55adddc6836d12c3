//! The agent under a keeper, which sends the settings and then each client's connection on stdin.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as StdStream;
use std::rc::Rc;

use tokio::io::Interest;
use tokio::net::UnixStream;

use super::{Agent, Surroundings};
use sandkit_linux::{self as os};
use sandkit_protocol::parcel;

pub fn run() -> io::Result<()> {
    let keeper = StdStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut greeting = parcel::receive(&keeper)?.ok_or(io::ErrorKind::UnexpectedEof)?;
    os::block_on(async {
        let agent = Agent::start(
            serde_json::from_slice(&greeting.body)?,
            Surroundings {
                oom_counter: greeting.descriptors.pop().map(File::from),
                ..Surroundings::default()
            },
            Ok(()),
        )?;
        let readiness = os::watched(keeper.try_clone()?.into(), Interest::READABLE)?;
        while let Some(parcel) = readiness
            .async_io(Interest::READABLE, |_| parcel::receive(&keeper))
            .await?
        {
            for channel in parcel.descriptors.into_iter().map(StdStream::from) {
                if let Ok(channel) = channel
                    .set_nonblocking(true)
                    .and_then(|()| UnixStream::from_std(channel))
                {
                    let (reader, writer) = channel.into_split();
                    tokio::task::spawn_local(Rc::clone(&agent).serve(reader, writer));
                }
            }
        }
        // Without a keeper nothing enforces the lifetime. The sandbox ends with its first process.
        std::process::exit(0)
    })
}
