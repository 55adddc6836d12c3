//! One unbroken byte stream to an agent, over a new socket for each time that it is restored.
//!
//! A runtime shuts its socket down as it ends. What it had not read by then is still in there.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream as StdStream;
use std::pin::pin;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::spawn_local;

use sandkit_protocol::wire::MAX_DATA;

/// Dropping it ends the stream.
pub(super) struct Cord {
    readers: UnboundedSender<OwnedReadHalf>,
    /// Each with the agent's end of it.
    writers: UnboundedSender<(OwnedWriteHalf, StdStream)>,
    agents_end: Option<StdStream>,
    is_still: watch::Sender<bool>,
}

impl Cord {
    /// Returns it with the keeper's end of the stream.
    pub(super) fn new() -> (Self, DuplexStream) {
        let (near, far) = tokio::io::duplex(MAX_DATA);
        let (from_keeper, to_keeper) = tokio::io::split(far);
        let ((readers, next_readers), (writers, next_writers)) = (unbounded_channel(), unbounded_channel());
        let (is_still, mut stillness) = watch::channel(false);
        spawn_local(async move {
            let mut carry =
                pin!(async { tokio::join!(carry_out(next_readers, to_keeper), carry_in(from_keeper, next_writers)) });
            loop {
                let moves = !*stillness.borrow_and_update();
                tokio::select! {
                    biased;
                    changed = stillness.changed() => if changed.is_err() { return },
                    _ = &mut carry, if moves => return,
                }
            }
        });
        (
            Self {
                readers,
                writers,
                agents_end: None,
                is_still,
            },
            near,
        )
    }

    /// Stops or restarts the traffic. Any during a save can leave the gVisor of 2022 deaf for good.
    pub(super) fn keep_still(&self, is_still: bool) {
        self.is_still.send_replace(is_still);
    }

    /// The socket for the next runtime. The last one must have ended.
    pub(super) fn plug(&mut self) -> io::Result<StdStream> {
        let (ours, theirs) = StdStream::pair()?;
        ours.set_nonblocking(true)?;
        sandkit_linux::widen(&theirs);
        let (reader, writer) = UnixStream::from_std(ours)?.into_split();
        if let Some(last) = self.agents_end.replace(theirs.try_clone()?) {
            last.shutdown(Shutdown::Both).ok();
        }
        self.readers.send(reader).ok();
        self.writers.send((writer, theirs.try_clone()?)).ok();
        Ok(theirs)
    }
}

async fn carry_out(mut sockets: UnboundedReceiver<OwnedReadHalf>, mut keeper: impl AsyncWrite + Unpin) {
    while let Some(socket) = sockets.recv().await {
        tokio::io::copy_buf(&mut BufReader::with_capacity(MAX_DATA, socket), &mut keeper)
            .await
            .ok();
    }
}

/// Moves on to the next socket at the first write that fails.
async fn carry_in(
    mut keeper: impl AsyncRead + Unpin,
    mut sockets: UnboundedReceiver<(OwnedWriteHalf, StdStream)>,
) -> Option<()> {
    let (mut unsent, (mut socket, mut agents_end)) = (Vec::with_capacity(MAX_DATA), sockets.recv().await?);
    loop {
        if unsent.is_empty() {
            keeper.read_buf(&mut unsent).await.ok().filter(|length| *length > 0)?;
        }
        match socket.write(&unsent).await {
            Ok(length) => drop(unsent.drain(..length)),
            Err(_) => {
                let (next, mut unread) = (sockets.recv().await?, Vec::new());
                agents_end.read_to_end(&mut unread).ok()?;
                unsent.splice(..0, unread);
                (socket, agents_end) = next;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn no_byte_is_lost_or_repeated_between_sockets() {
        let exchange = async {
            let (mut cord, mut keeper) = Cord::new();
            let (mut first, mut heard) = (cord.plug()?, [0; 2]);
            keeper.write_all(b"abcd").await?;
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            first.read_exact(&mut heard)?;
            first.write_all(b"12")?;
            let second = cord.plug()?;
            second.set_nonblocking(true)?;
            let (mut second, mut rest, mut said) = (UnixStream::from_std(second)?, [0; 4], [0; 3]);
            keeper.write_all(b"ef").await?;
            second.write_all(b"3").await?;
            tokio::try_join!(second.read_exact(&mut rest), keeper.read_exact(&mut said))?;
            assert_eq!((&heard, &rest, &said), (b"ab", b"cdef", b"123"));
            drop(cord);
            keeper.read(&mut said).await
        };
        assert_eq!(sandkit_linux::block_on(exchange).unwrap(), 0);
    }
}
