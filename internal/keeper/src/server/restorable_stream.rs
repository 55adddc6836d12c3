//! One unbroken byte stream to a gVisor agent, over a new socket for each restore.
//!
//! runsc shuts its socket down as it exits. The bytes that it had not read are still in the socket's
//! buffer, so the keeper reads them back and sends them again on the next socket.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::pin::pin;

use sandkit_protocol::wire::MAX_DATA;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::watch;
use tokio::task::spawn_local;

/// Controls the task that copies the stream's bytes. Dropping this value ends the stream.
pub(super) struct RestorableStream {
    readers: UnboundedSender<OwnedReadHalf>,
    writers: UnboundedSender<SocketWriter>,
    /// The agent's end of the current socket.
    agent_end: Option<StdUnixStream>,
    is_suspended: watch::Sender<bool>,
}

struct SocketWriter {
    keeper_end: OwnedWriteHalf,
    /// For reading back what the agent left unread.
    agent_end: StdUnixStream,
}

impl RestorableStream {
    /// Also returns the keeper's end of the stream.
    pub(super) fn new() -> (Self, DuplexStream) {
        let (keeper_end, task_end) = tokio::io::duplex(MAX_DATA);
        let (from_keeper, to_keeper) = tokio::io::split(task_end);
        let (readers, next_readers) = unbounded_channel();
        let (writers, next_writers) = unbounded_channel();
        let (is_suspended, suspension) = watch::channel(false);
        let copy_both_ways = async {
            tokio::join!(
                copy_from_agent(next_readers, to_keeper),
                copy_to_agent(from_keeper, next_writers)
            );
        };
        spawn_local(run_unless_suspended(copy_both_ways, suspension));
        let stream = Self {
            readers,
            writers,
            agent_end: None,
            is_suspended,
        };
        (stream, keeper_end)
    }

    pub(super) fn suspend(&self) {
        self.is_suspended.send_replace(true);
    }

    pub(super) fn resume(&self) {
        self.is_suspended.send_replace(false);
    }

    /// The socket for the next runtime. Any earlier runtime must have exited.
    pub(super) fn next_socket(&mut self) -> io::Result<StdUnixStream> {
        let (keeper_end, agent_end) = StdUnixStream::pair()?;
        keeper_end.set_nonblocking(true)?;
        sandkit_linux::enlarge_send_buffer(&agent_end);
        let (reader, writer) = UnixStream::from_std(keeper_end)?.into_split();
        if let Some(previous) = self.agent_end.replace(agent_end.try_clone()?) {
            previous.shutdown(Shutdown::Both).ok();
        }
        let writer = SocketWriter {
            keeper_end: writer,
            agent_end: agent_end.try_clone()?,
        };
        // The copying task is gone only if the keeper has closed its end of the stream.
        self.readers.send(reader).ok();
        self.writers.send(writer).ok();
        Ok(agent_end)
    }
}

/// Polls `work` only while `suspension` is false, and drops `work` when the sender is dropped.
async fn run_unless_suspended(work: impl Future<Output = ()>, mut suspension: watch::Receiver<bool>) {
    let mut work = pin!(work);
    loop {
        let is_suspended = *suspension.borrow_and_update();
        tokio::select! {
            biased;
            changed = suspension.changed() => if changed.is_err() { return },
            () = &mut work, if !is_suspended => return,
        }
    }
}

async fn copy_from_agent(mut sockets: UnboundedReceiver<OwnedReadHalf>, mut keeper: impl AsyncWrite + Unpin) {
    while let Some(socket) = sockets.recv().await {
        let mut socket = BufReader::with_capacity(MAX_DATA, socket);
        // A socket ends with its runtime, sometimes with ECONNRESET.
        tokio::io::copy_buf(&mut socket, &mut keeper).await.ok();
    }
}

/// Moves on to the next socket at the first write that fails. Returns `None` when the stream ends.
async fn copy_to_agent(mut keeper: impl AsyncRead + Unpin, mut sockets: UnboundedReceiver<SocketWriter>) -> Option<()> {
    let mut unsent = Vec::with_capacity(MAX_DATA);
    let mut socket = sockets.recv().await?;
    loop {
        if unsent.is_empty() && keeper.read_buf(&mut unsent).await.ok()? == 0 {
            return None;
        }
        match socket.keeper_end.write(&unsent).await {
            Ok(length) => {
                unsent.drain(..length);
            }
            Err(_) => {
                let next_socket = sockets.recv().await?;
                let mut unread = Vec::new();
                socket.agent_end.read_to_end(&mut unread).ok()?;
                unsent.splice(..0, unread);
                socket = next_socket;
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
            let (mut stream, mut keeper) = RestorableStream::new();
            let mut read_by_first = [0; 2];
            let mut read_by_second = [0; 4];
            let mut read_by_keeper = [0; 3];

            let mut first = stream.next_socket()?;
            keeper.write_all(b"abcd").await?;
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            first.read_exact(&mut read_by_first)?;
            first.write_all(b"12")?;

            let second = stream.next_socket()?;
            second.set_nonblocking(true)?;
            let mut second = UnixStream::from_std(second)?;
            keeper.write_all(b"ef").await?;
            second.write_all(b"3").await?;
            tokio::try_join!(
                second.read_exact(&mut read_by_second),
                keeper.read_exact(&mut read_by_keeper)
            )?;
            assert_eq!(
                (&read_by_first, &read_by_second, &read_by_keeper),
                (b"ab", b"cdef", b"123")
            );

            drop(stream);
            keeper.read(&mut read_by_keeper).await
        };
        assert_eq!(sandkit_linux::block_on(exchange).unwrap(), 0);
    }
}
