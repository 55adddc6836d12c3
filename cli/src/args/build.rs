//! The arguments of `build`, `up`, `down` and `volumes`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use sandkit::{ByteSize, Network};

use super::Format;
use crate::values;

#[derive(Args)]
pub(crate) struct BuildArgs {
    /// The context, outside which COPY and ADD reach nothing
    pub(crate) folder: PathBuf,
    /// The image's name, as REPOSITORY[:TAG]; required, and may be repeated
    #[arg(short, long, value_name = "NAME", required_unless_present = "check")]
    pub(crate) tag: Vec<String>,
    /// The Dockerfile [default: FOLDER/Dockerfile]
    #[arg(short, long)]
    pub(crate) file: Option<PathBuf>,
    /// Set an ARG; with no value, to that of the variable K
    #[arg(long, value_name = "K[=V]")]
    pub(crate) build_arg: Vec<String>,
    /// Build this stage, and not the last
    #[arg(long, value_name = "STAGE")]
    pub(crate) target: Option<String>,
    /// Run every step again
    #[arg(long)]
    pub(crate) no_cache: bool,
    /// Add a label to the image
    #[arg(long, value_name = "K=V", value_parser = values::key_and_value)]
    pub(crate) label: Vec<(String, String)>,
    /// What each RUN may contact [default: none]
    #[arg(long, value_name = "none|public|direct")]
    pub(crate) network: Option<Network>,
    /// Let each RUN contact only this host, *.DOMAIN, address or CIDR block; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "network")]
    pub(crate) allow: Vec<String>,
    /// id=ID,src=FILE or id=ID,env=NAME for a secret mount, or NAME@HOST for a placeholder as in `run`
    #[arg(long)]
    pub(crate) secret: Vec<String>,
    /// Limit each step's memory
    #[arg(long, value_name = "512MiB")]
    pub(crate) memory: Option<ByteSize>,
    /// Limit each step's CPU time, in cores
    #[arg(long, value_name = "1.5")]
    pub(crate) cpus: Option<f64>,
    /// Limit the bytes that each stage writes
    #[arg(long, value_name = "1GiB")]
    pub(crate) disk: Option<ByteSize>,
    /// Only say whether sandkit takes the Dockerfile
    #[arg(long, conflicts_with = "json")]
    pub(crate) check: bool,
    /// Show no steps and no output, except in an error
    #[arg(short, long)]
    pub(crate) quiet: bool,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
pub(crate) struct UpArgs {
    /// A compose file or its folder; a later file overrides an earlier one [default: the current folder]
    #[arg(short, long)]
    pub(crate) file: Vec<PathBuf>,
    /// The group [default: the file's `name`, or its folder's]
    #[arg(long, value_name = "NAME")]
    pub(crate) group: Option<String>,
    /// Set a variable for ${K}; with no value, pass the host's on
    #[arg(long, value_name = "K[=V]")]
    pub(crate) env: Vec<String>,
    /// Read variables from this file, and not from .env
    #[arg(long, value_name = "FILE")]
    pub(crate) env_file: Vec<PathBuf>,
    /// Also start the services that have this profile
    #[arg(long, value_name = "NAME")]
    pub(crate) profile: Vec<String>,
    /// End the services after this long [default: 1h]
    #[arg(long, value_name = "10m", value_parser = sandkit::parse_duration)]
    pub(crate) lifetime: Option<Duration>,
    /// Publish none of the file's ports
    #[arg(long)]
    pub(crate) no_ports: bool,
    /// Only say whether sandkit takes the file, and list its services
    #[arg(long, conflicts_with = "json")]
    pub(crate) check: bool,
    #[command(flatten)]
    pub(crate) format: Format,
    /// Accepted out of habit: the services are always detached
    #[arg(short = 'd', long = "detach", hide = true)]
    _detach: bool,
    /// Stay after the start, for as long as the services need this process
    #[arg(long, hide = true)]
    pub(crate) hold: bool,
    #[command(flatten)]
    pub(crate) grants: GrantArgs,
}

#[derive(Args)]
#[command(next_help_heading = "What the file may use")]
pub(crate) struct GrantArgs {
    /// What builds and services may contact [default: none]
    #[arg(long, value_name = "none|public")]
    pub(crate) network: Option<Network>,
    /// Let them contact only this host, *.DOMAIN, address or CIDR block; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "network")]
    pub(crate) allow: Vec<String>,
    /// Let the file reach this path outside its folder
    #[arg(long, value_name = "PATH")]
    pub(crate) allow_path: Vec<PathBuf>,
    /// Let the file mount this volume, which it did not make
    #[arg(long, value_name = "NAME")]
    pub(crate) allow_volume: Vec<String>,
    /// Let setuid programs such as sudo gain privileges
    #[arg(long)]
    pub(crate) allow_privilege_escalation: bool,
    /// Store each built image under its service's `image`, in place of any image of that name
    #[arg(long)]
    pub(crate) tag_images: bool,
}

#[derive(Args)]
pub(crate) struct DownArgs {
    /// The group
    pub(crate) group: String,
    /// Also delete the volumes that `up` made for the group
    #[arg(long)]
    pub(crate) volumes: bool,
}

#[derive(Args)]
pub(crate) struct VolumesArgs {
    #[command(subcommand)]
    pub(crate) action: Option<VolumesAction>,
    /// Print JSON
    #[arg(long, global = true)]
    pub(crate) json: bool,
}

#[derive(Subcommand)]
pub(crate) enum VolumesAction {
    /// List the volumes (the default)
    Ls,
    /// Make an empty volume, as the first --volume that names it would
    Create {
        /// The name
        name: String,
    },
    /// Delete volumes, with their files
    Rm {
        /// The names
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}
