//! A command's recent output, and the readers that follow it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use sandkit_protocol::wire::{Exit, Message, Sender};
use tokio::sync::Notify;

use crate::Reply;

/// At least this many of the latest bytes are kept for readers that attach later.
const MIN_RETAINED: u64 = 512 * 1024;
/// How many bytes the command may write ahead of the reader that attached first.
const MAX_READER_LAG: u64 = 256 * 1024;
/// Small writes are merged up to this size, so that bookkeeping does not dwarf them.
const MERGE_BELOW: usize = 1024;
/// Bounds the bookkeeping of a command that switches streams at every byte.
const MAX_CHUNKS: usize = 16 * 1024;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Stdout,
    Stderr,
}

/// The end of a command's main process.
#[derive(Clone, Copy)]
struct ExitMark {
    exit: Exit,
    /// Where the log ended at that moment. Background processes may write more.
    offset: u64,
}

/// What a reader finds at its offset.
enum Segment {
    Data(Source, Bytes),
    /// This many bytes are no longer kept.
    Skipped(u64),
}

impl Segment {
    fn length(&self) -> u64 {
        match self {
            Self::Data(_, data) => data.len() as u64,
            Self::Skipped(length) => *length,
        }
    }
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

/// A command's output and exit. Offsets count the bytes of both stdout and stderr, in the order that they were read.
#[derive(Default)]
pub(super) struct OutputLog {
    chunks: RefCell<VecDeque<Chunk>>,
    end: Cell<u64>,
    exit: Cell<Option<ExitMark>>,
    /// Each reader's offset, in the order in which the readers attached. Only the first holds the command back.
    cursors: RefCell<Vec<Rc<Cell<u64>>>>,
    changed: Notify,
}

impl OutputLog {
    pub(super) fn end(&self) -> u64 {
        self.end.get()
    }

    pub(super) fn exit(&self) -> Option<Exit> {
        self.exit.get().map(|mark| mark.exit)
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
        self.trim(MIN_RETAINED);
        self.changed.notify_waiters();
    }

    /// Drops all output that no current reader still needs.
    pub(super) fn release(&self) {
        self.trim(0);
    }

    /// Drops the oldest chunks that the first reader has passed, keeping the last `min_retained` bytes.
    fn trim(&self, min_retained: u64) {
        let needed_from = self.first_cursor();
        let mut chunks = self.chunks.borrow_mut();
        while let Some(chunk_end) = chunks.front().map(Chunk::end) {
            let is_unread = chunk_end > needed_from;
            let is_retained = chunk_end + min_retained > self.end() && chunks.len() <= MAX_CHUNKS;
            if is_unread || is_retained {
                break;
            }
            chunks.pop_front();
        }
    }

    fn first_cursor(&self) -> u64 {
        self.cursors.borrow().first().map_or(self.end(), |cursor| cursor.get())
    }

    /// Waits until the first reader is close enough for more output to be taken.
    pub(super) async fn wait_for_room(&self) {
        while self.end() - self.first_cursor() >= MAX_READER_LAG {
            self.changed.notified().await;
        }
    }

    pub(super) fn finish(&self, exit: Exit) {
        self.exit.set(Some(ExitMark {
            exit,
            offset: self.end(),
        }));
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

    /// Registers a reader that starts at `offset`.
    pub(super) fn follow(self: &Rc<Self>, offset: u64) -> Reader {
        let cursor = Rc::new(Cell::new(offset));
        self.cursors.borrow_mut().push(Rc::clone(&cursor));
        Reader {
            log: Rc::clone(self),
            cursor,
            end_when_attached: self.end(),
        }
    }

    fn segment_at(&self, offset: u64) -> Segment {
        let chunks = self.chunks.borrow();
        match chunks.get(chunks.partition_point(|chunk| chunk.end() <= offset)) {
            Some(chunk) if chunk.offset <= offset => {
                let start = usize::try_from(offset - chunk.offset).unwrap_or(0);
                Segment::Data(chunk.source, chunk.data.slice(start..))
            }
            Some(later_chunk) => Segment::Skipped(later_chunk.offset - offset),
            None => Segment::Skipped(self.end() - offset),
        }
    }
}

pub(super) struct Reader {
    log: Rc<OutputLog>,
    cursor: Rc<Cell<u64>>,
    /// Where the log ended when this reader attached. The reader gets at least that much before the exit.
    end_when_attached: u64,
}

impl Reader {
    /// Sends the output, and returns the exit.
    pub(super) async fn send_to(self, sender: &Sender) -> Reply {
        loop {
            let offset = self.cursor.get();
            if let Some(mark) = self.log.exit.get()
                && offset >= mark.offset.max(self.end_when_attached)
            {
                return Ok(Message::Exit(mark.exit));
            }
            if offset == self.log.end() {
                self.log.changed.notified().await;
                continue;
            }
            let segment = self.log.segment_at(offset);
            self.cursor.set(offset + segment.length());
            self.log.changed.notify_waiters();
            match segment {
                Segment::Data(Source::Stdout, data) => sender.data(data).await?,
                Segment::Data(Source::Stderr, data) => sender.stderr(data).await?,
                Segment::Skipped(length) => sender.message(&Message::Skipped(length)).await?,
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
