//! A user's Python session, which outlives the service in front of it. Each call is a new process:
//!
//! ```sh
//! id=$(cargo run --example long_session open [BACKEND [IMAGE]])
//! cargo run --example long_session ask "$id" 'total = 40'
//! cargo run --example long_session ask "$id" 'print(total + 2)'
//! cargo run --example long_session close "$id"
//! ```

use std::time::Duration;

use sandkit::{Command, Event, Spec};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Runs each line of stdin as Python, and ends each answer with a NUL byte.
const REPL: &str = "import sys
for line in sys.stdin:
    try: exec(line, globals())
    except Exception as error: print(repr(error))
    print(end='\\0', flush=True)";
const IDLE_LIFETIME: Duration = Duration::from_secs(24 * 3600);
/// Holds how many bytes of the REPL's output have been read. A real service would store that with the sandbox's id.
const OFFSET_FILE: &str = "/tmp/offset";

async fn open(backend: &str, image: &str) -> Result<()> {
    let spec = Spec::image(image)
        .label("service", "repl")
        .lifetime(IDLE_LIFETIME)
        .detached();
    let sandbox = sandkit::open(backend).await?.spawn(spec).await?;
    sandbox
        .start(Command::new("python3").args(["-c", REPL]).open_stdin())
        .await?
        .release_output();
    sandbox.files().write(OFFSET_FILE, "0").await?;
    sandbox.pause().await?;
    println!("{}", sandbox.id());
    Ok(())
}

async fn ask(id: &str, line: &str) -> Result<()> {
    let sandbox = sandkit::connect(&id.parse()?).await?;
    sandbox.resume().await?;
    sandbox.extend_lifetime(IDLE_LIFETIME).await?;
    let running = sandbox
        .processes()
        .await?
        .into_iter()
        .find(|process| process.exit.is_none());
    let repl = sandbox.process(running.ok_or("the session's Python has ended")?.id);

    let offset = sandbox.files().read_text(OFFSET_FILE).await?.parse()?;
    let mut output = repl.output_from(offset);
    let mut answer = Vec::new();
    repl.write(format!("{line}\n")).await?;
    while answer.pop_if(|last| *last == 0).is_none() {
        match output.next().await.transpose()? {
            Some(Event::Stdout(data) | Event::Stderr(data)) => answer.extend(data),
            other => return Err(format!("the answer is cut short: {other:?}").into()),
        }
    }
    print!("{}", String::from_utf8_lossy(&answer));
    sandbox.files().write(OFFSET_FILE, output.offset().to_string()).await?;
    Ok(sandbox.pause().await?)
}

#[tokio::main]
async fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["open", ref rest @ ..] => open(rest.first().unwrap_or(&"auto"), rest.get(1).unwrap_or(&"host")).await,
        ["ask", id, line] => ask(id, line).await,
        ["close", id] => Ok(sandkit::connect(&id.parse()?).await?.teardown().await?),
        _ => Err("give `open`, `ask ID LINE` or `close ID`".into()),
    }
}
