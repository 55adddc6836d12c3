//! The installed `runsc`: finding it, learning its flags, and explaining its failures.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sandkit_core::driver::Settings;
use sandkit_core::internal::Home;
use sandkit_core::{Error, ErrorKind, Result};
use sandkit_protocol::wire::{ByteString, CheckpointSupport};
use serde::{Deserialize, Serialize};

const INSTALL_FIX: &str = "install it (`apt install runsc`), or name it: gvisor?program=PATH";
/// These flags stop runsc from making its own cgroups and its own overlay. They date from late 2022.
const NEEDED_FLAGS: [&str; 2] = ["ignore-cgroups", "overlay2"];
// Features that no flag reveals, each with the date (YYYYMMDD) of the earliest release known to have it.
const SAVES_POLLED_TCP_SINCE: u32 = 20_240_729;
const HAS_JOB_CONTROL_SINCE: u32 = 20_240_729;
const HAS_WHOLE_TERMINALS_SINCE: u32 = 20_241_007;
const HAS_WORKING_LGETXATTR_SINCE: u32 = 20_241_021;
const SAVES_DELETED_FILES_SINCE: u32 = 20_250_721;
/// A smaller `runsc` is taken to be a wrapper script.
const MIN_BINARY_BYTES: u64 = 1 << 20;
/// The folder for runsc's own state, in the sandbox's folder.
pub(crate) const STATE_FOLDER: &str = "runsc";

#[derive(Debug)]
pub(crate) struct Runsc {
    pub(crate) path: PathBuf,
    pub(crate) platform: String,
    pub(crate) is_root: bool,
    /// Whether the user has set `terminal=basic`, and so accepts the terminals of an old runsc.
    pub(crate) accepts_basic_terminals: bool,
    build: BuildInfo,
}

/// What one `runsc` reports about itself.
#[derive(Debug, Serialize, Deserialize)]
struct BuildInfo {
    version: String,
    flags: BTreeSet<String>,
    has_systrap: bool,
}

impl BuildInfo {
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

    /// Runs runsc to learn its version and flags. That is slow, so the result is cached until the file changes.
    fn load(path: &Path, home: &Home) -> Result<Self> {
        let unavailable = |message: String| Error::new(ErrorKind::Unavailable, message).with_fix(INSTALL_FIX);
        let cannot_run = |cause| unavailable(format!("cannot run {}: {cause}", path.display()));
        let metadata = path.metadata().map_err(cannot_run)?;
        let folder = home.cache_folder("runsc-v1")?;
        let cache_file = folder.join(format!(
            "{}-{}-{}.{}.json",
            metadata.dev(),
            metadata.ino(),
            metadata.ctime(),
            metadata.ctime_nsec()
        ));
        if let Some(build) = std::fs::read(&cache_file)
            .ok()
            .and_then(|json| serde_json::from_slice(&json).ok())
        {
            return Ok(build);
        }
        let output_of = |argument| {
            let output = Command::new(path).arg(argument).output().map_err(cannot_run)?;
            Ok::<_, Error>(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
        };
        let build = Self::parse(&output_of("--version")?, &output_of("flags")?)
            .ok_or_else(|| unavailable(format!("{} does not report a version of runsc", path.display())))?;
        // A script is not cached, since it may run another runsc tomorrow. A failure to cache costs only time.
        let is_script = metadata.len() < MIN_BINARY_BYTES;
        if !is_script
            && let Ok(scratch) = tempfile::NamedTempFile::new_in(folder)
            && serde_json::to_writer(&scratch, &build).is_ok()
        {
            scratch.persist(cache_file).ok();
        }
        Ok(build)
    }

    /// Whether the version's date is `earliest` or later. A version that names no date is taken to be old.
    fn is_dated_from(&self, earliest: u32) -> bool {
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
            .with_fix(INSTALL_FIX)
        })?;
        let build = BuildInfo::load(&path, home)?;
        if let Some(flag) = NEEDED_FLAGS.into_iter().find(|flag| !build.flags.contains(*flag)) {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("{} is too old: it has no --{flag}", build.version),
            )
            .with_fix("upgrade to a release from December 2022 or later"));
        }
        // The first one is the default.
        let platforms: &[&str] = if build.has_systrap {
            &["systrap", "ptrace", "kvm"]
        } else {
            &["ptrace", "kvm"]
        };
        let platform = settings.get("platform").unwrap_or(platforms[0]);
        if !platforms.contains(&platform) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("{} has no platform `{platform}`", build.version),
            )
            .with_fix(format!("use one of {}", platforms.join(", "))));
        }
        tracing::debug!(?path, version = ?build.version, platform, "found runsc");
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

    /// Whether terminals work fully, as the setting `terminal=whole` requires. In older releases `/dev/tty` does not
    /// open, and in those of 2022 Ctrl-C and Ctrl-D do nothing either.
    pub(crate) fn has_whole_terminals(&self) -> bool {
        self.build.is_dated_from(HAS_WHOLE_TERMINALS_SINCE)
    }

    /// Whether a terminal sends signals, and hangs up when its other side closes.
    pub(crate) fn has_job_control(&self) -> bool {
        self.build.is_dated_from(HAS_JOB_CONTROL_SINCE)
    }

    pub(crate) fn has_working_lgetxattr(&self) -> bool {
        self.build.is_dated_from(HAS_WORKING_LGETXATTR_SINCE)
    }

    pub(crate) fn checkpoint_support(&self) -> CheckpointSupport {
        CheckpointSupport {
            deleted_files: self.build.is_dated_from(SAVES_DELETED_FILES_SINCE),
            polled_tcp: self.build.is_dated_from(SAVES_POLLED_TCP_SINCE),
        }
    }

    /// runsc and the global flags of every command. The command must run in the sandbox's folder.
    pub(crate) fn base_command(&self) -> Vec<ByteString> {
        let mut argv = vec![
            ByteString::from_os_str(&self.path),
            // The folder is named through `/proc`, because a socket's path may have only 107 bytes.
            ByteString::from_os_str(format!("--root=/proc/self/cwd/{STATE_FOLDER}")),
            ByteString::from_os_str(format!("--platform={}", self.platform)),
        ];
        argv.extend(["--network=none", "--ignore-cgroups", "--overlay2=none"].map(ByteString::from_os_str));
        let newer_flags = [
            // Files stay behind the gofer, so that gVisor's kernel needs no access to the host's files.
            ("directfs", "false"),
            ("host-settings", "ignore"),
            ("gofer-network-namespace", "new"),
        ];
        for (name, value) in newer_flags {
            if self.build.flags.contains(name) {
                argv.push(ByteString::from_os_str(format!("--{name}={value}")));
            }
        }
        if !self.is_root {
            argv.push(ByteString::from_os_str("--rootless"));
        }
        argv
    }
}

/// Turns the error of a sandbox that ended while starting into its cause and the narrowest fix.
pub(crate) fn diagnose(error: Error) -> Error {
    if error.kind() != ErrorKind::Gone || error.fix().is_some() {
        return error;
    }
    let report = sandkit_host::without_keeper_log(&error);
    let mentions = |phrases: &[&str]| phrases.iter().any(|phrase| report.contains(phrase));
    let message = format!("gVisor could not start the sandbox: {}", error.message());
    let fix = if mentions(&["user namespace"]) {
        "this user may not make user namespaces, as on stock Ubuntu 24.04: run sandkit as root"
    } else if mentions(&["new namespace"]) {
        "this process may not make namespaces: in a container, start it with `--privileged`"
    } else if mentions(&["overlay"]) {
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
        let build = BuildInfo::parse(&format!("runsc version {version}\nspec: 1.0\n"), &help).unwrap();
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
        let features = |runsc: &Runsc| {
            let has_directfs = runsc
                .base_command()
                .contains(&ByteString::from_os_str("--directfs=false"));
            [
                has_directfs,
                runsc.build.has_systrap,
                runsc.honours_setuid(),
                runsc.has_whole_terminals(),
                runsc.checkpoint_support().deleted_files,
            ]
        };
        assert_eq!((features(&old), features(&new)), ([false; 5], [true; 5]));
        assert!(!runsc("VERSION_MISSING", &[], "").checkpoint_support().deleted_files);
    }
}
