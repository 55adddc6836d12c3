//! The arguments of `serve` and `mcp`.

use std::path::PathBuf;

use clap::Args;
use sandkit::{ByteSize, Mount};

use super::{Format, SpecArgs, StartArgs};
use crate::values;

#[derive(Args)]
pub(crate) struct ServeArgs {
    /// Where to listen; it speaks plain HTTP, so put TLS in front of any other address
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:49982")]
    pub(crate) listen: String,
    /// Offer an image, in any form that --image takes, as a template; may be repeated [default: base, the backend's default image]
    #[arg(long, value_name = "NAME=IMAGE", value_parser = values::key_and_value)]
    pub(crate) template: Vec<(String, String)>,
    /// Serve E2B's code interpreter for this template; may be repeated, and the first also answers to code-interpreter-v1
    #[arg(long, value_name = "TEMPLATE")]
    pub(crate) interpreter: Vec<String>,
    /// Refuse clients' template builds, which may start from any image that the backend can find or pull
    #[arg(long)]
    pub(crate) no_builds: bool,
    /// Keep this many sandboxes of each template started
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub(crate) pool: usize,
    /// Where the backend has no memory snapshots, take a files snapshot when a client asks for one or for a fork
    #[arg(long)]
    pub(crate) memory_snapshots_as_files: bool,
    /// Let web pages of this origin call the server; may be repeated, and * is every origin
    #[arg(long, value_name = "ORIGIN")]
    pub(crate) cors: Vec<String>,
    /// Accept this key; may be repeated, and each sees only its own sandboxes [default: one that it makes and keeps]
    #[arg(
        long,
        value_name = "KEY",
        env = "SANDKIT_API_KEY",
        hide_env_values = true,
        value_delimiter = ','
    )]
    pub(crate) api_key: Vec<String>,
    /// Where to keep its state [default: a folder for each backend under SANDKIT_HOME]
    #[arg(long, value_name = "DIR")]
    pub(crate) state: Option<PathBuf>,
    /// Clients reach a sandbox's port at PORT-ID.DOMAIN [default: localhost, with the port that it listens on]
    #[arg(long)]
    pub(crate) domain: Option<String>,
    /// Limit each key's sandboxes, running or paused [default: 100]
    #[arg(long, value_name = "N")]
    pub(crate) max_sandboxes: Option<usize>,
    /// Limit one upload [default: 10GiB]
    #[arg(long, value_name = "SIZE")]
    pub(crate) max_upload: Option<ByteSize>,
    /// Give sandboxes the public internet, unless their client asks for less
    #[arg(long)]
    pub(crate) internet: bool,
    /// Let sandboxes and builds contact only this host, *.DOMAIN, address or CIDR block; may be repeated
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with = "internet")]
    pub(crate) allow: Vec<String>,
    /// Set a variable in every sandbox
    #[arg(long, value_name = "K=V", value_parser = values::key_and_value)]
    pub(crate) env: Vec<(String, String)>,
    /// Show a host folder or file to every sandbox of every key, read-only unless :rw follows
    #[arg(long, value_name = "HOST:GUEST[:rw]", value_parser = values::mount)]
    pub(crate) mount: Vec<Mount>,
    /// Limit each sandbox's memory
    #[arg(long, value_name = "512MiB")]
    pub(crate) memory: Option<ByteSize>,
    /// Limit each sandbox's CPU time, in cores
    #[arg(long, value_name = "1.5")]
    pub(crate) cpus: Option<f64>,
    /// Limit each sandbox's processes and threads
    #[arg(long, value_name = "N")]
    pub(crate) pids: Option<u32>,
    /// Limit the bytes that each sandbox writes
    #[arg(long, value_name = "1GiB")]
    pub(crate) disk: Option<ByteSize>,
    #[command(flatten)]
    pub(crate) format: Format,
}

#[derive(Args)]
#[command(
    after_help = "The flags fix the sandbox, and no tool can widen it. Without --lifetime, it lasts while the client stays."
)]
pub(crate) struct McpArgs {
    /// The most bytes in a tool's result, from 4KiB to 8MiB
    #[arg(long, value_name = "32KiB")]
    pub(crate) output_cap: Option<ByteSize>,
    #[command(flatten)]
    pub(crate) start: StartArgs,
    #[command(flatten)]
    pub(crate) spec: SpecArgs,
}
