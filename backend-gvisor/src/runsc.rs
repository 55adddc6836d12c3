//! The installed `runsc`: finding it, learning its flags, and explaining its failures.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sandkit_core::driver::Settings;
use sandkit_core::internal::Home;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_protocol::wire::{Raw, Saves};
use serde::{Deserialize, Serialize};

const INSTALL: &str = "install it (`apt install runsc`), or name it: gvisor?program=PATH";
/// Without these there is no keeping it off the host's cgroups and its own overlay. They date from late 2022.
const NEEDED_FLAGS: [&str; 2] = ["ignore-cgroups", "overlay2"];
/// The dates from which it is known to do what no flag tells of.
const SAVES_POLLED_TCP: u32 = 20_240_729;
const HAS_WHOLE_TERMINALS: u32 = 20_241_007;
const SAVES_DELETED_FILES: u32 = 20_250_721;
/// Its state, in the sandbox's folder.
pub(crate) const STATE: &str = "runsc";

#[derive(Debug)]
pub(crate) struct Runsc {
    pub(crate) path: PathBuf,
    pub(crate) platform: String,
    pub(crate) is_root: bool,
    /// Whether the user will take a terminal that is not whole.
    pub(crate) accepts_basic_terminals: bool,
    build: Build,
}

/// What one `runsc` says about itself.
#[derive(Debug, Serialize, Deserialize)]
struct Build {
    version: String,
    flags: BTreeSet<String>,
    has_systrap: bool,
}

impl Build {
    fn parse(version: &str, help: &str) -> Option<Self> {
        let names = help
            .lines()
            .filter_map(|line| line.strip_prefix("  -")?.split_whitespace().next());
        let platforms = help.split_once("\n  -platform ")?.1.lines().take(2);
        Some(Self {
            version: version
                .lines()
                .next()
                .filter(|line| line.starts_with("runsc version "))?
                .to_owned(),
            flags: names.map(str::to_owned).collect(),
            has_systrap: platforms.into_iter().any(|line| line.contains("systrap")),
        })
    }

    /// Asking takes longer than most calls, so the answer is kept until the program changes.
    fn of(path: &Path, home: &Home) -> Result<Self> {
        let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message).with_fix(INSTALL);
        let cannot_run = |cause| unavailable(format!("cannot run {}: {cause}", path.display()));
        let (found, folder) = (path.metadata().map_err(cannot_run)?, home.cache_folder("runsc-v1")?);
        let cached = folder.join(format!(
            "{}-{}-{}.{}.json",
            found.dev(),
            found.ino(),
            found.ctime(),
            found.ctime_nsec()
        ));
        if let Some(build) = std::fs::read(&cached)
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
        {
            return Ok(build);
        }
        let ask = |question| {
            let output = Command::new(path).arg(question).output().map_err(cannot_run)?;
            Ok::<_, Error>(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
        };
        let build = Self::parse(&ask("--version")?, &ask("flags")?)
            .ok_or_else(|| unavailable(format!("{} does not report a version of runsc", path.display())))?;
        // A script may stand for another program tomorrow.
        let is_script = found.len() < 1 << 20;
        if let Some(scratch) = tempfile::NamedTempFile::new_in(folder).ok().filter(|_| !is_script) {
            serde_json::to_writer(&scratch, &build)
                .map(|()| scratch.persist(cached))
                .ok();
        }
        Ok(build)
    }

    /// One that names no date is taken to be old.
    fn is_from(&self, earliest: u32) -> bool {
        let date = self
            .version
            .split(|c: char| !c.is_ascii_digit())
            .find(|digits| digits.len() == 8 && digits.starts_with("20"));
        date.is_some_and(|date| date.parse().is_ok_and(|date: u32| date >= earliest))
    }
}

impl Runsc {
    pub(crate) fn find(settings: &Settings, home: &Home) -> Result<Self> {
        let accepts_basic_terminals = match settings.get("terminal") {
            None | Some("whole") => false,
            Some("basic") => true,
            Some(other) => {
                return Err(
                    Error::new(ErrorKind::InvalidInput, format!("`{other}` is no kind of terminal"))
                        .with_fix("use whole or basic"),
                );
            }
        };
        let path = sandkit_host::find_program(settings.get("program"), "runsc").ok_or_else(|| {
            Error::new(
                ErrorKind::Unavailable,
                "gVisor is not installed: there is no `runsc` on PATH",
            )
            .with_fix(INSTALL)
        })?;
        let build = Build::of(&path, home)?;
        if let Some(flag) = NEEDED_FLAGS.into_iter().find(|flag| !build.flags.contains(*flag)) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("{} is too old: it has no --{flag}", build.version),
            )
            .with_fix("upgrade to a release from December 2022 or later"));
        }
        let known = &["systrap", "ptrace", "kvm"][usize::from(!build.has_systrap)..];
        let platform = settings.get("platform").unwrap_or(known[0]);
        if !known.contains(&platform) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{} has no platform `{platform}`", build.version),
            )
            .with_fix(format!("use one of {}", known.join(", "))));
        }
        Ok(Self {
            path,
            platform: platform.to_owned(),
            is_root: rustix::process::geteuid().is_root(),
            accepts_basic_terminals,
            build,
        })
    }

    pub(crate) fn version(&self) -> &str {
        &self.build.version
    }

    pub(crate) fn honours_setuid(&self) -> bool {
        self.build.flags.contains("allow-suid")
    }

    /// Before, `/dev/tty` does not open. In 2022, Ctrl-C and Ctrl-D do nothing either.
    pub(crate) fn has_whole_terminals(&self) -> bool {
        self.build.is_from(HAS_WHOLE_TERMINALS)
    }

    pub(crate) fn saves(&self) -> Saves {
        Saves {
            deleted_files: self.build.is_from(SAVES_DELETED_FILES),
            polled_tcp: self.build.is_from(SAVES_POLLED_TCP),
        }
    }

    /// A command line, to run in the sandbox's folder.
    pub(crate) fn command(&self, allow_setuid: bool, words: &[&str]) -> Vec<Raw> {
        // Through the current folder, because a socket's path may have only 107 bytes.
        let (state, platform) = (
            format!("--root=/proc/self/cwd/{STATE}"),
            format!("--platform={}", self.platform),
        );
        let always = [
            &*state,
            &platform,
            "--network=none",
            "--ignore-cgroups",
            "--overlay2=none",
        ];
        let where_known = [
            // Files stay behind the gofer, so that the sandbox's kernel needs no access to the host's.
            ("directfs", "--directfs=false"),
            ("host-settings", "--host-settings=ignore"),
            ("gofer-network-namespace", "--gofer-network-namespace=new"),
        ];
        let where_known = where_known
            .into_iter()
            .filter(|(name, _)| self.build.flags.contains(*name))
            .map(|(_, flag)| flag);
        let chosen = [(!self.is_root, "--rootless"), (allow_setuid, "--allow-suid")]
            .into_iter()
            .filter(|(wanted, _)| *wanted);
        let words = always
            .into_iter()
            .chain(where_known)
            .chain(chosen.map(|(_, flag)| flag))
            .chain(words.iter().copied());
        [Raw::os(&self.path)].into_iter().chain(words.map(Raw::os)).collect()
    }
}

/// Turns a sandbox that ended while starting into the cause and the narrowest fix.
pub(crate) fn diagnose(error: Error) -> Error {
    if error.kind() != ErrorKind::Gone || error.fix().is_some() {
        return error;
    }
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| error.message().contains(phrase));
    let message = format!("gVisor could not start the sandbox: {}", error.message());
    let fix = if says(&["user namespace"]) {
        "this user may not make user namespaces, as on stock Ubuntu 24.04: run sandkit as root"
    } else if says(&["new namespace"]) {
        "this process may not make namespaces: in a container, start it with `--privileged`"
    } else if says(&["overlay"]) {
        "an image needs Linux 5.11 or later, and SANDKIT_HOME on a local file system that is not itself an overlay"
    } else {
        return Error::new(ErrorKind::Other, message);
    };
    Error::new(ErrorKind::Unavailable, message).with_fix(fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runsc(version: &str, flags: &[&str], platforms: &str) -> Runsc {
        let help: String = flags
            .iter()
            .map(|flag| format!("\n  -{flag} value\n    \tsystrap or not"))
            .collect();
        let help = format!("Usage:\n  -platform string\n    \tone of {platforms}{help}");
        let build = Build::parse(&format!("runsc version {version}\nspec: 1.0\n"), &help).unwrap();
        Runsc {
            path: "runsc".into(),
            platform: "p".into(),
            is_root: true,
            accepts_basic_terminals: false,
            build,
        }
    }

    #[test]
    fn only_the_flags_that_a_build_lists_are_passed() {
        let old = runsc("0.0~20221219.0", &["overlay2"], "ptrace (default), kvm");
        let new = runsc(
            "release-20260817.0",
            &["overlay2", "directfs", "allow-suid"],
            "systrap (default), ptrace, kvm",
        );
        let facts = |runsc: &Runsc| {
            let has_directfs = runsc.command(false, &[]).contains(&Raw::os("--directfs=false"));
            [
                has_directfs,
                runsc.build.has_systrap,
                runsc.honours_setuid(),
                runsc.has_whole_terminals(),
                runsc.saves().deleted_files,
            ]
        };
        assert_eq!((facts(&old), facts(&new)), ([false; 5], [true; 5]));
        assert!(!runsc("VERSION_MISSING", &[], "").saves().deleted_files);
    }
}
