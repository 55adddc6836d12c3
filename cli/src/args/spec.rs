//! The flags that describe a new sandbox, which several commands share.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};
use sandkit::{ByteSize, Isolation, Mount, Network};

use super::WorkspaceArgs;
use crate::names;
use crate::values::{self, SnapshotOrArchive};

#[derive(Args)]
pub(crate) struct StartArgs {
    /// Start from a snapshot, or from a file that `export` wrote
    #[arg(long, value_name = "SNAPSHOT_OR_ARCHIVE", value_parser = OsStringValueParser::new().try_map(values::snapshot_or_archive))]
    pub(crate) from: Option<SnapshotOrArchive>,
    #[command(flatten)]
    pub(crate) name: NameArgs,
    /// Show no progress while an image is pulled or unpacked
    #[arg(short, long)]
    pub(crate) quiet: bool,
    #[command(flatten)]
    pub(crate) workspace: WorkspaceArgs,
}

#[derive(Args)]
pub(crate) struct NameArgs {
    /// Give the new sandbox a name, which commands take in place of its id
    #[arg(long, value_parser = names::parse)]
    pub(crate) name: Option<String>,
}

// Clap does not parse `--env`, because clap's error would quote the value.
#[derive(Args)]
pub(crate) struct EnvArgs {
    /// Set a variable; NAME alone takes this shell's value
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub(crate) env: Vec<String>,
    /// Set the variables in a file of NAME=VALUE lines, as `docker run` reads it; --env wins
    #[arg(long, value_name = "FILE")]
    pub(crate) env_file: Vec<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "Sandbox")]
pub(crate) struct SpecArgs {
    /// An image's name, `host`, or the path of a Dockerfile or its folder, a root file system, a `docker save` archive or an OCI layout
    #[arg(long)]
    pub(crate) image: Option<String>,
    // These repeat `EnvArgs`. With a flattened field, clap would leave the group `SpecArgs` empty, and `bench --from`
    // would conflict with none of these flags.
    /// Set a variable; NAME alone takes this shell's value
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    pub(crate) env: Vec<String>,
    /// Set the variables in a file of NAME=VALUE lines, as `docker run` reads it; --env wins
    #[arg(long, value_name = "FILE")]
    pub(crate) env_file: Vec<PathBuf>,
    /// The work folder [default: the image's, or /workspace]
    #[arg(short, long, value_name = "DIR")]
    pub(crate) workdir: Option<String>,
    /// Who runs commands: a name or a uid, with an optional :GROUP
    #[arg(short, long)]
    pub(crate) user: Option<String>,
    /// Limit memory
    #[arg(short, long, value_name = "512MiB")]
    pub(crate) memory: Option<ByteSize>,
    /// Limit CPU time, in cores
    #[arg(long, value_name = "1.5")]
    pub(crate) cpus: Option<f64>,
    /// Limit processes and threads
    #[arg(long, value_name = "N")]
    pub(crate) pids: Option<u32>,
    /// Limit the bytes written
    #[arg(long, value_name = "1GiB")]
    pub(crate) disk: Option<ByteSize>,
    /// End the sandbox after this long [default: 1h, or 366 days if it is persistent]
    #[arg(long, value_name = "10m", value_parser = sandkit::parse_duration)]
    pub(crate) lifetime: Option<Duration>,
    /// Keep its files through `stop`, a crash and a reboot, until `rm` or its lifetime's end
    #[arg(long)]
    pub(crate) persistent: bool,
    /// Stop a persistent sandbox after this long with no call and no running command
    #[arg(long, value_name = "10m", value_parser = sandkit::parse_duration)]
    pub(crate) stop_when_idle: Option<Duration>,
    /// Add a label
    #[arg(short, long, value_name = "K[=V]", value_parser = values::label)]
    pub(crate) label: Vec<(String, String)>,
    /// Show a host folder or file, read-only unless :rw follows
    #[arg(long, value_name = "HOST:GUEST[:rw]", value_parser = values::mount)]
    pub(crate) mount: Vec<Mount>,
    /// Mount a named volume, which is made if missing, or a host path that starts with / or .; writable unless :ro follows
    #[arg(short, long, value_name = "SOURCE:PATH[:ro]", value_parser = values::volume)]
    pub(crate) volume: Vec<Mount>,
    /// Mount an empty file system in memory
    #[arg(long, value_name = "PATH[:SIZE]", value_parser = values::tmpfs)]
    pub(crate) tmpfs: Vec<Mount>,
    /// Start the image's ENTRYPOINT and CMD in the background; `log --entrypoint` shows the output
    #[arg(long)]
    pub(crate) run_entrypoint: bool,
    /// Do that, and wait until the image's HEALTHCHECK succeeds
    #[arg(long)]
    pub(crate) wait_healthy: bool,
    /// What the sandbox may contact [default: none]
    #[arg(long, value_name = "none|public|direct")]
    pub(crate) network: Option<Network>,
    /// Let it contact only this host, *.DOMAIN, address or CIDR block; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "network")]
    pub(crate) allow: Vec<String>,
    /// Show it a placeholder for the variable NAME, and send the value only to HOST, over HTTPS
    #[arg(long, value_name = "NAME@HOST")]
    pub(crate) secret: Vec<String>,
    /// Join a group, whose members reach each other by host name
    #[arg(long, value_name = "NAME")]
    pub(crate) group: Option<String>,
    /// The name by which the group's other members reach it
    #[arg(long, value_name = "NAME")]
    pub(crate) hostname: Option<String>,
    /// Refuse a weaker backend: in-process, shared-kernel, user-space-kernel or virtual-machine
    #[arg(long, value_name = "LEVEL")]
    pub(crate) min_isolation: Option<Isolation>,
    /// Let setuid programs such as sudo gain privileges
    #[arg(long)]
    pub(crate) allow_privilege_escalation: bool,
    /// Run this shell line first in each sandbox that is restored or forked, as to reseed a process
    #[arg(long, value_name = "LINE")]
    pub(crate) after_restore: Option<String>,
    /// Give every restored file to the sandbox's user
    #[arg(long)]
    pub(crate) flatten_owners: bool,
    /// Restore the files of a memory snapshot, and not its processes
    #[arg(long)]
    pub(crate) files_only: bool,
    /// Read the spec from a TOML, JSON or YAML file; flags win over it
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
}
