//! `serve`.

use std::net::ToSocketAddrs;
use std::path::PathBuf;

use clap::Args;
use futures_util::FutureExt;
use sandkit::{ByteSize, Error, ErrorKind, Limits, Result};
use sandkit_gateway::Gateway;
use serde_json::Value;

use crate::args::Format;
use crate::lifecycle::Choice;
use crate::{print, signals, values};

#[derive(Debug, Args)]
pub(crate) struct ServeArgs {
    /// Where to listen; it speaks plain HTTP, so put TLS in front of any other address
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:49982")]
    listen: String,
    /// Offer an image as a template; may be repeated [default: base, the backend's default image]
    #[arg(long, value_name = "NAME=IMAGE", value_parser = values::pair)]
    template: Vec<(String, String)>,
    /// Accept this key; may be repeated, and each sees only its own sandboxes [default: one that it makes and keeps]
    #[arg(
        long,
        value_name = "KEY",
        env = "SANDKIT_API_KEY",
        hide_env_values = true,
        value_delimiter = ','
    )]
    api_key: Vec<String>,
    /// Where to keep its records [default: a folder for each backend under SANDKIT_HOME]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,
    /// Clients reach a sandbox's port at PORT-ID.DOMAIN [default: localhost, with the port that it listens on]
    #[arg(long)]
    domain: Option<String>,
    /// Limit each key's sandboxes, running or paused [default: 100]
    #[arg(long, value_name = "N")]
    max_sandboxes: Option<usize>,
    /// Limit one upload [default: 10GiB]
    #[arg(long, value_name = "SIZE")]
    max_upload: Option<ByteSize>,
    /// Give sandboxes the public internet, unless their client asks for less
    #[arg(long)]
    internet: bool,
    /// Limit each sandbox's memory
    #[arg(long, value_name = "512MiB")]
    memory: Option<ByteSize>,
    /// Limit each sandbox's CPU time, in cores
    #[arg(long, value_name = "1.5")]
    cpus: Option<f64>,
    /// Limit each sandbox's processes and threads
    #[arg(long, value_name = "N")]
    pids: Option<u32>,
    /// Limit the bytes that each sandbox writes
    #[arg(long, value_name = "1GiB")]
    disk: Option<ByteSize>,
    #[command(flatten)]
    format: Format,
}

pub(crate) async fn serve(choice: &Choice, args: ServeArgs) -> Result<u8> {
    let ServeArgs {
        listen,
        template,
        api_key,
        state,
        domain,
        max_sandboxes,
        max_upload,
        internet,
        memory,
        cpus,
        pids,
        disk,
        format,
    } = args;
    let address = listen
        .to_socket_addrs()
        .ok()
        .and_then(|addresses| addresses.min_by_key(|address| address.is_ipv6()));
    let address = address.ok_or_else(|| {
        Error::new(
            ErrorKind::InvalidInput,
            format!("`{listen}` is not an address to listen on"),
        )
        .with_fix("write 127.0.0.1:3000")
    })?;
    let (backend, mut limits) = (
        choice.open_one().await?.on_progress(crate::progress::listener()),
        Limits::default(),
    );
    (limits.memory, limits.cpus, limits.pids, limits.disk) = (memory, cpus, pids, disk);
    let mut gateway = Gateway::new(backend.clone()).limits(limits);
    gateway = template
        .into_iter()
        .fold(gateway, |gateway, (name, image)| gateway.template(name, image));
    gateway = api_key.into_iter().fold(gateway, Gateway::api_key);
    gateway = state.into_iter().fold(gateway, Gateway::state_folder);
    gateway = domain.into_iter().fold(gateway, Gateway::domain);
    gateway = max_sandboxes.into_iter().fold(gateway, Gateway::max_sandboxes);
    gateway = max_upload.into_iter().fold(gateway, Gateway::max_upload);
    if internet {
        gateway = gateway.internet();
    }
    let server = gateway.bind(address).await?;
    let interrupted = signals::interrupted()?;

    print::note(format_args!(
        "serving {} over E2B's protocol on {}",
        backend.name(),
        server.address()
    ));
    if !internet {
        print::note("its sandboxes have no internet, unlike E2B's: --internet gives it");
    }
    if !address.ip().is_loopback() {
        print::note("keys and files cross the network unencrypted, unless a proxy adds TLS");
    }
    let variables = server.client_variables().into_iter();
    if format.json {
        print::line(Value::from_iter(variables))?;
    } else {
        print::lines(variables.map(|(name, value)| format!("export {name}={}", quoted(&value))))?;
    }
    server.run(interrupted.map(drop)).await.map(|()| 0)
}

fn quoted(value: &str) -> String {
    let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(c));
    if is_plain {
        value.to_owned()
    } else {
        format!("'{}'", value.replace('\'', r"'\''"))
    }
}
