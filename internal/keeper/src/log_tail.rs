//! The end of a keeper's log, as an error quotes it.
//!
//! The log is removed with the sandbox's folder, so a keeper appends the tail to its failure report.
//! A keeper that was killed leaves the file, and the client reads the tail from there.

/// The keeper's log, in the sandbox's folder.
pub const LOG_FILE: &str = "keeper.log";

const MAX_LINES: usize = 8;
const MAX_BYTES: usize = 1024;
/// Divides a failure report from the tail. Clients of every release show a control character as a space.
const SEPARATOR: char = '\x1e';

/// The newest lines of `log`, joined into one line of bounded length.
pub fn tail_of(log: &[u8]) -> String {
    let mut newest_first = Vec::new();
    let mut length = 0;
    for line in log.trim_ascii().rsplit(|byte| *byte == b'\n').take(MAX_LINES) {
        length += line.len();
        if length > MAX_BYTES {
            break;
        }
        newest_first.push(String::from_utf8_lossy(line));
    }
    newest_first.reverse();
    newest_first.join(" | ")
}

/// Appends `tail` to a failure report, so that [`split_report`] can separate the two again.
pub fn append_to_report(report: &str, tail: &str) -> String {
    format!("{}{SEPARATOR}{tail}", report.replace(SEPARATOR, " "))
}

/// Separates a failure report from the log's tail. The tail is empty if the keeper's release has no log.
pub fn split_report(report: &str) -> (&str, &str) {
    report.split_once(SEPARATOR).unwrap_or((report, ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tail_is_the_newest_lines_within_both_limits() {
        let short_lines: String = (0..20).map(|number| format!("{number}\n")).collect();
        assert_eq!(tail_of(short_lines.as_bytes()), "12 | 13 | 14 | 15 | 16 | 17 | 18 | 19");

        let long_line = "x".repeat(600);
        let long_lines = format!("first\n{long_line}\n{long_line}\nlast\n");
        assert_eq!(tail_of(long_lines.as_bytes()), format!("{long_line} | last"));
        assert_eq!(tail_of(b""), "");
    }

    #[test]
    fn a_report_splits_where_the_tail_was_appended() {
        let report = append_to_report("the runtime printed \x1e itself", "a | b");
        assert_eq!(split_report(&report), ("the runtime printed   itself", "a | b"));
        assert_eq!(split_report("no log"), ("no log", ""));
    }
}
