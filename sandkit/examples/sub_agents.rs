//! Gives each of three sub-agents its own fork, with tools, and a narrower network than their parent's:
//! `cargo run --example sub_agents [BACKEND [IMAGE]]`
//!
//! Three mock servers on loopback play a documentation site, a package index and an issue tracker.

use futures_util::future::try_join_all;
use sandkit::tools::Tools;
use sandkit::{Fork, Network, Sandbox, Spec};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Prints the name of each site that answers.
const SURVEY: &str = "import sys, urllib.error, urllib.request
for port in sys.argv[1:]:
    try: print(urllib.request.urlopen(f'http://host.sandkit.internal:{port}').read().decode())
    except urllib.error.URLError: pass
";

/// Starts an HTTP server that answers every request with `name`, and returns its port.
async fn start_mock_site(name: &'static str) -> Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            if client.read(&mut [0; 4096]).await.is_ok() {
                let reply = format!("HTTP/1.0 200 OK\r\nContent-Length: {}\r\n\r\n{name}", name.len());
                client.write_all(reply.as_bytes()).await.ok();
            }
        }
    });
    Ok(port)
}

fn allow_only(ports: &[u16]) -> Network {
    if ports.is_empty() {
        Network::None
    } else {
        Network::allow(ports.iter().map(|port| format!("127.0.0.1:{port}")))
    }
}

/// Tries every site, and prints those that it reached. A real model would choose its calls from `tools.definitions()`.
async fn agent(name: &str, sandbox: &Sandbox, [docs, index, tracker]: [u16; 3]) -> Result<()> {
    let tools = Tools::new(sandbox).await?;
    let command = format!("python3 survey.py {docs} {index} {tracker} >>{name}.txt");
    let output = tools.call("run", json!({ "command": command })).await;
    if output.is_error || !output.text.starts_with("The command succeeded") {
        return Err(output.text.into());
    }
    let reached = sandbox.files().read_text(format!("{name}.txt")).await?;
    let entries = sandbox.files().list(".").await?;
    let files: Vec<_> = entries.iter().map(|entry| entry.path.to_string()).collect();
    println!(
        "{name} reached {:?} and has {files:?}",
        reached.lines().collect::<Vec<_>>()
    );
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let backend_name = args.next().unwrap_or_else(|| "auto".into());
    let image = args.next().unwrap_or_else(|| "host".into());
    let backend = sandkit::open(&backend_name).await?;
    let docs = start_mock_site("docs").await?;
    let index = start_mock_site("index").await?;
    let tracker = start_mock_site("tracker").await?;
    let sites = [docs, index, tracker];
    let spec = Spec::image(image).network(allow_only(&sites));
    let parent = backend.spawn(spec).await?;
    parent.files().write("survey.py", SURVEY).await?;
    agent("parent", &parent, sites).await?;

    let sub_agent = async |name, network| {
        let forked = parent
            .fork_with(1, Fork::new().spec(Spec::new().network(network)))
            .await?;
        agent(name, &forked.sandboxes[0], sites).await?;
        Result::Ok(forked.sandboxes[0].teardown().await?)
    };
    let roles = [
        ("researcher", allow_only(&[docs])),
        ("builder", allow_only(&[index])),
        ("reviewer", allow_only(&[])),
    ];
    try_join_all(roles.map(|(name, network)| sub_agent(name, network))).await?;
    parent.teardown().await?;
    Ok(())
}
