//! The arguments of `serve` and `mcp`.

use std::path::PathBuf;

use clap::Args;
use sandkit::ByteSize;

use super::{Format, SpecArgs, StartArgs};
use crate::values;

#[derive(Args)]
pub(crate) struct ServeArgs {
    /// Where to listen; it speaks plain HTTP, so put TLS in front of any other address
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:49982")]
    pub(crate) listen: String,
    /// Offer an image as a template; may be repeated [default: base, the backend's default image]
    #[arg(long, value_name = "NAME=IMAGE", value_parser = values::key_and_value)]
    pub(crate) template: Vec<(String, String)>,
    /// Accept this key; may be repeated, and each sees only its own sandboxes [default: one that it makes and keeps]
    #[arg(
        long,
        value_name = "KEY",
        env = "SANDKIT_API_KEY",
        hide_env_values = true,
        value_delimiter = ','
    )]
    pub(crate) api_key: Vec<String>,
    /// Where to keep its records [default: a folder for each backend under SANDKIT_HOME]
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
