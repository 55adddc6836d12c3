//! Gives each of three sub-agents its own fork, with tools, and a narrower network than their parent's:
//! `cargo run --example sub_agents [BACKEND [IMAGE]]`
//!
//! Three servers on this machine's loopback stand in for a documentation site, a package index and an issue tracker.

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

async fn serve(name: &'static str) -> Result<u16> {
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

fn only(ports: &[u16]) -> Network {
    if ports.is_empty() {
        Network::None
    } else {
        Network::allow(ports.iter().map(|port| format!("127.0.0.1:{port}")))
    }
}

/// Stands in for a model, which would be offered `tools.definitions()`. It tries every site, and notes what it reached.
async fn agent(name: &str, sandbox: &Sandbox, [docs, index, tracker]: [u16; 3]) -> Result<()> {
    let tools = Tools::new(sandbox).await?;
    let command = format!("python3 survey.py {docs} {index} {tracker} >>{name}.txt");
    let output = tools.call("run", json!({ "command": command })).await;
    if output.is_error || !output.text.starts_with("The command succeeded") {
        return Err(output.text.into());
    }
    let reached = sandbox.files().read_text(format!("{name}.txt")).await?;
    let files: Vec<_> = sandbox
        .files()
        .list(".")
        .await?
        .iter()
        .map(|entry| entry.path.to_string())
        .collect();
    println!(
        "{name} reached {:?} and has {files:?}",
        reached.lines().collect::<Vec<_>>()
    );
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let backend = sandkit::open(&args.next().unwrap_or_else(|| "auto".into())).await?;
    let sites @ [docs, index, _] = [serve("docs").await?, serve("index").await?, serve("tracker").await?];
    let spec = Spec::image(args.next().unwrap_or_else(|| "host".into())).network(only(&sites));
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
        ("researcher", only(&[docs])),
        ("builder", only(&[index])),
        ("reviewer", only(&[])),
    ];
    try_join_all(roles.map(|(name, network)| sub_agent(name, network))).await?;
    parent.teardown().await?;
    Ok(())
}
