//! Installs Bottle from one allowed index, goes offline, serves a page, edits it, restarts, and prints the record:
//! `cargo run --example web_app -- IMAGE INDEX_URL RULE…`
//!
//! The image needs Python and pip. The rules must allow the package index, and any host that serves the index's files.

use sandkit::{ByteSize, Command, Network, Preview, Ready, Records, Sandbox, Spec};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const APP: &str = "import bottle
bottle.route('/')(lambda: 'GREETING from Bottle')
bottle.run(port=8000)";

async fn install(sandbox: &Sandbox, index: &str) -> Result<()> {
    let pip = Command::shell(r#"python3 -m pip install -q --no-cache-dir --no-compile --target . -i "$1" $2 bottle"#);
    // pip ignores an index in plain HTTP unless it is told to trust it.
    let host = index.strip_prefix("http://").and_then(|rest| rest.split('/').next());
    let trust_flag = host.map(|host| format!("--trusted-host={host}")).unwrap_or_default();
    sandbox.exec(pip.arg(index).arg(trust_flag)).await?.check()?;
    Ok(())
}

async fn serve_and_fetch_page(sandbox: &Sandbox, preview: &Preview, greeting: &str) -> Result<()> {
    sandbox
        .files()
        .write("app.py", APP.replace("GREETING", greeting))
        .await?;
    let server = sandbox.start(Command::shell("python3 -B app.py")).await?;
    server.wait_ready(Ready::http(8000, "/", 200)).await?;

    let mut browser = tokio::net::TcpStream::connect(preview.address()).await?;
    let mut page = String::new();
    browser.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    browser.read_to_string(&mut page).await?;
    println!(
        "{} says: {}",
        preview.url(),
        page.lines().last().unwrap_or_default().escape_debug()
    );

    server.kill().await?;
    let log = server.output_from(0).into_output(ByteSize::kib(64)).await?;
    println!(
        "its log ends: {}\n",
        log.stderr_text().lines().last().unwrap_or_default().escape_debug()
    );
    Ok(())
}

#[tokio::main]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [image, index, rules @ ..] = &args[..] else {
        return Err("give an image, an index's URL and its hosts".into());
    };
    let records = Records::from_env()?;
    let backend = sandkit::open("auto").await?.with_records(&records);
    let sandbox = backend.spawn(Spec::image(image).network(Network::allow(rules))).await?;

    let build_app = async {
        install(&sandbox, index).await?;
        sandbox.set_network(Network::None).await?;
        // The URL stays the same while servers come and go.
        let preview = sandbox.expose(8000).await?;
        serve_and_fetch_page(&sandbox, &preview, "Hello").await?;
        serve_and_fetch_page(&sandbox, &preview, "Goodbye").await
    };
    let result = build_app.await;

    // The record (the audit log) names any host that was refused.
    sandbox.teardown().await?;
    for entry in records.read(sandbox.id()).await? {
        println!("{entry}");
    }
    result
}
