//! A command's recent output, and the readers that follow it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use tokio::sync::Notify;

use crate::Reply;
use sandkit_protocol::wire::{Exit, Message, Sender};

/// The least that is kept for readers who come later.
const KEPT: u64 = 512 * 1024;
/// How far the command may run ahead of its first reader.
const LEAD: u64 = 256 * 1024;
/// Small writes are merged up to this size, so that bookkeeping does not dwarf them.
const MERGE_BELOW: usize = 1024;
/// Bounds the bookkeeping of a command that switches streams at every byte.
const MAX_CHUNKS: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Stdout,
    Stderr,
}

struct Chunk {
    offset: u64,
    source: Source,
    data: Bytes,
}

impl Chunk {
    fn end(&self) -> u64 {
        self.offset + self.data.len() as u64
    }
}

/// Offsets count the bytes of both streams, in the order that they were read.
#[derive(Default)]
pub(super) struct Log {
    chunks: RefCell<VecDeque<Chunk>>,
    end: Cell<u64>,
    /// The exit, and where the log ended then. Background children may write more.
    exit: Cell<Option<(Exit, u64)>>,
    /// Each reader's offset, oldest reader first. Only the first holds the command back.
    cursors: RefCell<Vec<Rc<Cell<u64>>>>,
    changed: Notify,
}

impl Log {
    pub(super) fn end(&self) -> u64 {
        self.end.get()
    }

    pub(super) fn exit(&self) -> Option<Exit> {
        self.exit.get().map(|(exit, _)| exit)
    }

    pub(super) fn push(&self, source: Source, data: Bytes) {
        let offset = self.end.replace(self.end() + data.len() as u64);
        let mut chunks = self.chunks.borrow_mut();
        match chunks.back_mut() {
            Some(last) if last.source == source && last.data.len() + data.len() < MERGE_BELOW => {
                last.data = [&last.data[..], &data].concat().into();
            }
            _ => chunks.push_back(Chunk { offset, source, data }),
        }
        drop(chunks);
        self.trim(KEPT);
        self.changed.notify_waiters();
    }

    /// Drops all that no reader still needs.
    pub(super) fn release(&self) {
        self.trim(0);
    }

    fn trim(&self, kept: u64) {
        let (needed_from, mut chunks) = (self.first_cursor(), self.chunks.borrow_mut());
        while let Some(end) = chunks.front().map(Chunk::end) {
            if end > needed_from || (end + kept > self.end() && chunks.len() <= MAX_CHUNKS) {
                break;
            }
            chunks.pop_front();
        }
    }

    fn first_cursor(&self) -> u64 {
        self.cursors.borrow().first().map_or(self.end(), |cursor| cursor.get())
    }

    /// Waits until the first reader is close enough for more output to be taken.
    pub(super) async fn has_room(&self) {
        while self.end() - self.first_cursor() >= LEAD {
            self.changed.notified().await;
        }
    }

    pub(super) fn finish(&self, exit: Exit) {
        self.exit.set(Some((exit, self.end())));
        self.changed.notify_waiters();
    }

    pub(super) async fn exited(&self) -> Exit {
        loop {
            if let Some(exit) = self.exit() {
                return exit;
            }
            self.changed.notified().await;
        }
    }

    pub(super) fn follow(self: &Rc<Self>, offset: u64) -> Reader {
        let cursor = Rc::new(Cell::new(offset));
        self.cursors.borrow_mut().push(Rc::clone(&cursor));
        Reader {
            log: Rc::clone(self),
            cursor,
            end_on_arrival: self.end(),
        }
    }

    /// What follows `offset`: data, or else the number of bytes that are no longer kept.
    fn read(&self, offset: u64) -> Result<(Source, Bytes), u64> {
        let chunks = self.chunks.borrow();
        match chunks.get(chunks.partition_point(|chunk| chunk.end() <= offset)) {
            Some(chunk) if chunk.offset <= offset => Ok((
                chunk.source,
                chunk.data.slice(usize::try_from(offset - chunk.offset).unwrap_or(0)..),
            )),
            later => Err(later.map_or(self.end(), |chunk| chunk.offset) - offset),
        }
    }
}

pub(super) struct Reader {
    log: Rc<Log>,
    cursor: Rc<Cell<u64>>,
    end_on_arrival: u64,
}

impl Reader {
    /// Sends the output, and returns the exit.
    pub(super) async fn send_to(self, sender: &Sender) -> Reply {
        loop {
            let offset = self.cursor.get();
            match self.log.exit.get() {
                Some((exit, end)) if offset >= end.max(self.end_on_arrival) => return Ok(Message::Exit(exit)),
                _ if offset == self.log.end() => {
                    self.log.changed.notified().await;
                    continue;
                }
                _ => {}
            }
            let next = self.log.read(offset);
            self.cursor
                .set(offset + next.as_ref().map_or_else(|lost| *lost, |(_, data)| data.len() as u64));
            self.log.changed.notify_waiters();
            match next {
                Ok((Source::Stdout, data)) => sender.data(data).await?,
                Ok((Source::Stderr, data)) => sender.stderr(data).await?,
                Err(lost) => sender.message(&Message::Skipped(lost)).await?,
            }
        }
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.log
            .cursors
            .borrow_mut()
            .retain(|cursor| !Rc::ptr_eq(cursor, &self.cursor));
        self.log.changed.notify_waiters();
    }
}
