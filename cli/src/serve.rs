//! `serve`: runs the gateway, which offers a backend over E2B's protocol.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use futures_util::FutureExt;
use sandkit::{Error, ErrorKind, Limits, Network, Result, Spec};
use sandkit_gateway::Gateway;
use serde_json::Value;

use crate::args::ServeArgs;
use crate::backends::BackendChoice;
use crate::config::set_if_some;
use crate::{build, log, print, progress, signals};

/// A client's `kill` waits for the diff in the sandbox's record.
const RECORD_DIFF_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) async fn serve(choice: &BackendChoice, args: ServeArgs) -> Result<u8> {
    // The pattern has no `..`, so a new flag does not compile until it is applied here.
    let ServeArgs {
        listen,
        template,
        interpreter,
        no_builds,
        pool,
        memory_snapshots_as_files,
        cors,
        api_key,
        state,
        domain,
        max_sandboxes,
        max_upload,
        internet,
        allow,
        env,
        mount,
        memory,
        cpus,
        pids,
        disk,
        format,
    } = args;
    let address = resolve_listen_address(&listen)?;
    let backend = choice.open_one().await?.on_progress(progress::listener());

    let mut limits = Limits::default();
    limits.memory = memory;
    limits.cpus = cpus;
    limits.pids = pids;
    limits.disk = disk;

    let network = match (internet, allow.is_empty()) {
        (true, _) => Network::Public,
        (false, true) => Network::None,
        (false, false) => Network::Allow(allow.clone()),
    };

    let mut gateway = Gateway::new(backend.clone()).limits(limits).pool(pool);
    for name in &interpreter {
        let is_offered = template.iter().any(|(offered, _)| offered == name) || (template.is_empty() && name == "base");
        if !is_offered {
            print::note(format_args!(
                "no --template is named `{name}`, so it has an interpreter once a client has built it"
            ));
        }
        gateway = gateway.interpreter(name);
    }
    for (name, image) in template {
        let spec = build::with_built_image(&backend, Spec::image(image).network(network.clone())).await?;
        gateway = gateway.template(name, spec.get_image().unwrap_or_default());
    }
    for (name, value) in env {
        gateway = gateway.env(name, value);
    }
    gateway = allow.into_iter().fold(gateway, Gateway::allow);
    gateway = mount.into_iter().fold(gateway, Gateway::mount);
    gateway = cors.into_iter().fold(gateway, Gateway::cors);
    let records = log::records_from_env()?.map(|records| records.diff_timeout(RECORD_DIFF_TIMEOUT));
    gateway = set_if_some(gateway, records, Gateway::records);
    if no_builds {
        gateway = gateway.no_builds();
    }
    if memory_snapshots_as_files {
        gateway = gateway.memory_snapshots_as_files();
    }
    for key in api_key {
        gateway = gateway.api_key(key);
    }
    gateway = set_if_some(gateway, state, Gateway::state_folder);
    gateway = set_if_some(gateway, domain, Gateway::domain);
    gateway = set_if_some(gateway, max_sandboxes, Gateway::max_sandboxes);
    gateway = set_if_some(gateway, max_upload, Gateway::max_upload);
    if internet {
        gateway = gateway.internet();
    }
    let server = gateway.bind(address).await?;
    let interrupt = signals::listen_for_interrupt()?;

    print::note(format_args!(
        "serving {} over E2B's protocol on {}",
        backend.name(),
        server.address()
    ));
    if network == Network::None {
        print::note("its sandboxes have no internet, unlike E2B's: --internet gives it");
    }
    if !address.ip().is_loopback() {
        print::note("keys and files cross the network unencrypted, unless a proxy adds TLS");
    }
    let variables = server.client_variables().into_iter();
    if format.json {
        print::line(Value::from_iter(variables))?;
    } else {
        print::lines(variables.map(|(name, value)| format!("export {name}={}", shell_quote(&value))))?;
    }
    server.run(interrupt.map(drop)).await?;
    Ok(0)
}

/// Resolves `HOST:PORT`, preferring IPv4.
fn resolve_listen_address(listen: &str) -> Result<SocketAddr> {
    let addresses = listen.to_socket_addrs().unwrap_or_default();
    addresses.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| {
        let message = format!("`{listen}` is not an address to listen on");
        Error::new(ErrorKind::InvalidInput, message).with_fix("write 127.0.0.1:3000")
    })
}

fn shell_quote(value: &str) -> String {
    let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(c));
    if is_plain {
        value.to_owned()
    } else {
        format!("'{}'", value.replace('\'', r"'\''"))
    }
}
