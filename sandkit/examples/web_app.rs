//! Installs Bottle from one allowed index, goes offline, serves a page, and prints the record:
//! `cargo run --example web_app -- IMAGE INDEX_URL RULE…`
//!
//! The image needs Python and pip. The rules allow the index, and any host that it keeps its files on.

use std::process::ExitCode;

use sandkit::{Command, Network, Ready, Records, Spec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const APP: &str = "import bottle
bottle.route('/')(lambda: f'Hello from Bottle {bottle.__version__}')
bottle.run(port=8000)";

#[tokio::main]
async fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [image, index, rules @ ..] = &args[..] else {
        return Err("give an image, an index's URL and its hosts".into());
    };
    let records = Records::from_env()?;
    let backend = sandkit::open("auto").await?.with_records(&records);
    let sandbox = backend.spawn(Spec::image(image).network(Network::allow(rules))).await?;

    let pip = Command::shell(r#"python3 -m pip install -q --no-cache-dir --no-compile --target . -i "$1" $2 bottle"#);
    // pip ignores an index in plain HTTP unless it is told to trust it.
    let host = index.strip_prefix("http://").and_then(|rest| rest.split('/').next());
    let installed =
        sandbox.exec(pip.arg(index).arg(host.map(|host| format!("--trusted-host={host}")).unwrap_or_default())).await?;
    if installed.success() {
        sandbox.set_network(Network::None).await?;
        sandbox.files().write("app.py", APP).await?;
        let server = sandbox.start(Command::shell("python3 -B app.py")).await?;
        server.wait_ready(Ready::http(8000, "/", 200)).await?;

        let (preview, mut page) = (sandbox.expose(8000).await?, String::new());
        let mut browser = tokio::net::TcpStream::connect(preview.address()).await?;
        browser.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        browser.read_to_string(&mut page).await?;
        println!("{} says: {}\n", preview.url(), page.lines().last().unwrap_or_default().escape_debug());
    } else {
        eprintln!("{}", installed.stderr_text());
    }

    sandbox.teardown().await?;
    for entry in records.read(sandbox.id()).await? {
        println!("{entry}");
    }
    Ok(if installed.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
