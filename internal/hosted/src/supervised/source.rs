//! Which files of `scripts/` make each Perl script, and the text that is sent.
//!
//! `scripts/lint` compiles this file alone to run its tests, so it uses only the standard library.

use std::sync::LazyLock;

/// Declares [`Script`] from a list of each script's files, which are joined in order after the three that all share.
macro_rules! scripts {
    ($($(#[$doc:meta])* $script:ident = [$($file:literal),+ $(,)?],)+) => {
        /// A script. The service starts the first four directly, as root. The rest run as commands, under a supervisor.
        #[derive(Debug, Clone, Copy)]
        pub(crate) enum Script {
            $($(#[$doc])* $script,)+
        }

        impl Script {
            #[cfg(test)]
            const ALL: &[Self] = &[$(Self::$script),+];

            /// The script's source, minified because it travels with each request.
            pub(crate) fn source(self) -> &'static str {
                match self {
                    $(Self::$script => {
                        static SOURCE: LazyLock<String> =
                            LazyLock::new(|| minify(join_files!("linux", "frames", "paths", $($file),+)));
                        &SOURCE
                    })+
                }
            }
        }
    };
}

macro_rules! join_files {
    ($($file:literal),+) => {
        concat!($(include_str!(concat!("scripts/", $file, ".pl"))),+)
    };
}

scripts! {
    /// Runs one command, and reports its output and exit.
    Supervise = [
        "payload", "state", "accounts", "processes", "log", "rendezvous", "pipes", "launch", "supervisor_state",
        "supervisor_files", "supervisor_stdio", "supervisor_command", "supervisor_clients", "supervise",
    ],
    /// Relays a request to a command's supervisor, or lists the commands.
    Control = ["payload", "state", "log", "rendezvous", "control"],
    /// Makes a new sandbox usable, or prints its descriptor.
    Prepare = ["payload", "state", "accounts", "metadata", "prepare"],
    /// Copies stdin to a payload's file, or removes that file.
    Stage = ["payload", "state", "pipes", "stage"],
    /// Replaces one file's content.
    Write = ["metadata", "scratch", "receive", "write"],
    /// Merges a tree of files into a folder.
    Upload = ["metadata", "scratch", "receive", "upload"],
    /// Reports the changes under a folder.
    Watch = ["metadata", "scratch", "watch"],
    /// Lists a tree, with the content of the files that have changed.
    Scan = ["metadata", "scan"],
    /// Connects stdin and stdout to a TCP port.
    Dial = ["dial"],
    /// Lists every file with its metadata.
    Survey = ["state", "metadata", "walk", "survey"],
    /// Reads another sandbox's `Survey`, and prints the changes that would make its files the same as this sandbox's.
    Pack = ["state", "metadata", "processes", "walk", "changes", "pack"],
    /// Makes the changes that `Pack` printed, and prints the mounts that `Pack` left out, each ending in a NUL.
    Apply = ["metadata", "scratch", "receive", "changes", "apply"],
}

impl Script {
    /// The script's source, behind a wrapper that prints its stdout as lines of base64.
    pub(crate) fn source_with_base64_output(self) -> String {
        static WRAPPER: LazyLock<String> = LazyLock::new(|| minify(join_files!("base64_output")));
        format!("{}{}", *WRAPPER, self.source())
    }
}

/// Removes comment lines, and the white space that plainly means nothing. No string or pattern may span lines.
fn minify(source: &str) -> String {
    let mut minified = String::new();
    for line in source.lines().map(str::trim) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        // From the first quote or slash on, a space may be part of a string or a pattern.
        let (code, rest) = line.split_at(line.find(['\'', '"', '/']).unwrap_or(line.len()));
        minified.push_str(&remove_spaces_around_punctuation(code));
        minified.push_str(rest);
        let may_end_in_comment = line.contains('#');
        if may_end_in_comment || !line.ends_with([';', '{', '}']) {
            minified.push('\n');
        }
    }
    minified
}

fn remove_spaces_around_punctuation(code: &str) -> String {
    let mut code = code.to_owned();
    for operator in ["=", "=>", "==", "||", "&&"] {
        code = code.replace(&format!(" {operator} "), operator);
    }
    for mark in [",", "{", "}"] {
        code = code.replace(&format!("{mark} "), mark);
        code = code.replace(&format!(" {mark}"), mark);
    }
    code
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A request carries the supervisor and at most one other script, and Modal allows 64 KiB for all arguments.
    const MAX_SCRIPT_BYTES: usize = 28 * 1024;

    #[test]
    fn every_script_is_small_enough_to_send() {
        for script in Script::ALL {
            let bytes = script.source_with_base64_output().len();
            assert!(bytes < MAX_SCRIPT_BYTES, "{script:?} has {bytes} bytes");
        }
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn every_script_compiles_with_no_warning() {
        for script in Script::ALL {
            for source in [script.source(), &script.source_with_base64_output()] {
                let mut perl = std::process::Command::new("perl");
                perl.env("LC_ALL", "C").args(["-w", "-c", "-e", source]);
                let stderr = String::from_utf8(perl.output().unwrap().stderr).unwrap();
                assert!(stderr == "-e syntax OK\n", "{script:?}: {stderr}");
            }
        }
    }

    #[test]
    fn minifying_keeps_strings_patterns_and_the_end_of_a_comment() {
        let source = "# Gone.\nsub f {\n    my $a = 'b = c, d';\n\n    g($a, / = /); # h;\n    i\n}\n";
        assert_eq!(minify(source), "sub f{my $a='b = c, d';g($a,/ = /); # h;\ni\n}");
    }
}
