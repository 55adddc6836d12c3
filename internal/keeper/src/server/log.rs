//! Writes `keeper.log`: the keeper's events, and the stderr of the runtime and the agent.
//!
//! The newest lines are always in memory, and the file mirrors them as far as the disk allows. No
//! failure to write the file affects the sandbox.
//!
//! Never log the launch plan, a client's request or the sandbox's descriptor: they hold the sandbox's key
//! and the values of variables.

use std::cell::RefCell;
use std::fmt::{Display, Write};
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::log_tail::{LOG_FILE, tail_of};

const MAX_LOG_BYTES: usize = 64 << 10;
/// A longer message is cut, so that one message cannot push out all the others.
const MAX_MESSAGE_BYTES: usize = 512;

thread_local! {
    /// The keeper has a single thread.
    static LOG: RefCell<BoundedLog> = RefCell::default();
}

/// Logs one line, with the arguments of `format!`.
macro_rules! log {
    ($($argument:tt)+) => {
        $crate::server::log::write_line(&format!($($argument)+))
    };
}
pub(super) use log;

pub(super) fn write_line(message: &str) {
    write_lines([message]);
}

/// Logs the messages with one write to the file.
fn write_lines(messages: impl IntoIterator<Item = impl AsRef<str>>) {
    LOG.with(|log| {
        // The log is already borrowed if the panic hook runs during a write.
        if let Ok(mut log) = log.try_borrow_mut() {
            log.append(SystemTime::now(), messages);
        }
    });
}

/// Logs an error as "cannot `action`", and discards the result.
pub(super) fn log_failure<T>(action: &str, result: Result<T, impl Display>) {
    if let Err(cause) = result {
        log!("cannot {action}: {cause}");
    }
}

/// Creates the log's file in `folder`, with the lines that were logged so far.
pub(super) fn create_file(folder: &Path) {
    LOG.with_borrow_mut(|log| log.create_file(folder));
}

/// The newest lines, for a failure report.
pub(super) fn tail() -> String {
    LOG.with_borrow(|log| tail_of(&log.text))
}

/// Logs the message of any later panic, which would otherwise go to `/dev/null`.
pub(super) fn capture_panics() {
    std::panic::set_hook(Box::new(|panic| log!("the keeper {panic}")));
}

#[derive(Default)]
struct BoundedLog {
    /// Whole lines, oldest first.
    text: Vec<u8>,
    file: Option<File>,
    /// How much of `text` the file holds.
    written: usize,
}

impl BoundedLog {
    fn create_file(&mut self, folder: &Path) {
        let mut options = File::options();
        options.write(true).create_new(true).mode(0o600);
        self.file = options.open(folder.join(LOG_FILE)).ok();
        self.flush();
    }

    fn append(&mut self, time: SystemTime, messages: impl IntoIterator<Item = impl AsRef<str>>) {
        for message in messages {
            self.append_in_memory(time, message.as_ref());
        }
        self.flush();
    }

    fn append_in_memory(&mut self, time: SystemTime, message: &str) {
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        // A guest's output must not forge a line, or send escape sequences to the reader's terminal.
        let message = message.replace(char::is_control, " ");
        let timestamp = humantime::format_rfc3339_millis(time.max(UNIX_EPOCH));
        let mut line = String::new();
        if writeln!(line, "{timestamp} {message}").is_err() {
            return;
        }
        if self.text.len() + line.len() > MAX_LOG_BYTES {
            self.drop_older_half();
        }
        self.text.extend_from_slice(line.as_bytes());
    }

    /// Dropping half at a time keeps rewrites of the file rare.
    fn drop_older_half(&mut self) {
        let middle = self.text.len() / 2;
        let rest_of_line = self.text[middle..].iter().take_while(|byte| **byte != b'\n').count();
        self.text.drain(..=middle + rest_of_line);
        self.written = 0;
        if let Some(file) = &self.file {
            file.set_len(self.text.len() as u64).ok();
        }
    }

    /// Writes what the file lacks. After a failure, such as ENOSPC, the next line tries again.
    fn flush(&mut self) {
        let Some(file) = &self.file else { return };
        if file
            .write_all_at(&self.text[self.written..], self.written as u64)
            .is_ok()
        {
            self.written = self.text.len();
        }
    }
}

/// Logs a process's output line by line, however the bytes arrive. A serial console sends them singly.
pub(super) struct OutputLogger {
    process_name: &'static str,
    partial_line: Vec<u8>,
}

impl OutputLogger {
    pub(super) fn new(process_name: &'static str) -> Self {
        Self {
            process_name,
            partial_line: Vec::new(),
        }
    }

    pub(super) fn push(&mut self, output: &[u8]) {
        let mut messages = Vec::new();
        for &byte in output {
            self.partial_line.push(byte);
            if byte == b'\n' || self.partial_line.len() >= MAX_MESSAGE_BYTES {
                messages.extend(self.take_message());
            }
        }
        write_lines(messages);
    }

    pub(super) fn finish_line(&mut self) {
        write_lines(self.take_message());
    }

    /// Turns the bytes so far into a message, unless they are blank.
    fn take_message(&mut self) -> Option<String> {
        let line = std::mem::take(&mut self.partial_line);
        let text = String::from_utf8_lossy(line.trim_ascii());
        (!text.is_empty()).then(|| format!("{} printed: {text}", self.process_name))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_file_gets_earlier_lines_with_timestamps_and_no_control_characters() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = BoundedLog::default();
        log.append(UNIX_EPOCH, ["before"]);
        log.create_file(folder.path());
        log.append(UNIX_EPOCH, ["one\nline\x1b[2J"]);
        assert_eq!(
            fs::read_to_string(folder.path().join(LOG_FILE)).unwrap(),
            "1970-01-01T00:00:00.000Z before\n1970-01-01T00:00:00.000Z one line [2J\n"
        );
    }

    #[test]
    fn the_file_stays_bounded_and_keeps_the_newest_whole_lines() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(LOG_FILE);
        let mut log = BoundedLog::default();
        log.create_file(folder.path());
        for number in 0..1000 {
            log.append(UNIX_EPOCH, [format!("{number} {}", "é".repeat(number))]);
            assert!(path.metadata().unwrap().len() <= MAX_LOG_BYTES as u64);
        }
        let text = fs::read_to_string(path).unwrap();
        let number_of = |line: &str| line.split(' ').nth(1).unwrap().parse().unwrap();
        let numbers: Vec<usize> = text.lines().map(number_of).collect();
        assert!(text.lines().all(|line| line.starts_with("1970-")));
        assert!(numbers.len() > 50);
        assert_eq!(numbers, Vec::from_iter(1000 - numbers.len()..1000));
    }

    #[test]
    fn a_full_disk_or_a_missing_folder_loses_only_the_file() {
        let mut log = BoundedLog::default();
        log.create_file(Path::new("/no/such/folder"));
        log.append(UNIX_EPOCH, ["first"]);
        log.file = Some(File::options().write(true).open("/dev/full").unwrap());
        log.append(UNIX_EPOCH, ["second"]);
        assert_eq!(
            tail_of(&log.text),
            "1970-01-01T00:00:00.000Z first | 1970-01-01T00:00:00.000Z second"
        );
    }

    #[test]
    fn output_is_logged_by_lines_whatever_its_chunks() {
        let mut logger = OutputLogger::new("the runtime");
        for chunk in ["o", "ne\r\n\ntw", "o"] {
            logger.push(chunk.as_bytes());
        }
        logger.finish_line();
        let tail = tail();
        let messages: Vec<_> = tail.split(" | ").map(|line| line.split_once(' ').unwrap().1).collect();
        assert_eq!(messages, ["the runtime printed: one", "the runtime printed: two"]);
    }
}
