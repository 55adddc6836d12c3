//! An AI coding agent on one repository, from the upload to the patch:
//! `cargo run --example coding_agent [BACKEND [IMAGE]]`
//!
//! The image needs Python and git. A fixed list of steps takes the place of the model.

use std::time::Duration;

use sandkit::{ByteSize, Capability, Command, Event, Spec};

const CODE: &str = "def mean(values):\n    return sum(values) // len(values)\n";
const TESTS: &str = "import unittest
from stats import mean

class Mean(unittest.TestCase):
    def test_halves(self):
        self.assertEqual(mean([1, 2]), 1.5)
";

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut args = std::env::args().skip(1);
    let backend_name = args.next().unwrap_or_else(|| "auto".into());
    let image = args.next().unwrap_or_else(|| "host".into());
    let backend = sandkit::open(&backend_name).await?;
    let mut spec = Spec::image(image).lifetime(Duration::from_secs(600));
    if backend.capabilities().supports(Capability::MemoryLimit) {
        spec = spec.memory(ByteSize::gib(1));
    }
    let sandbox = backend.spawn(spec).await?;

    let repository = tempfile::tempdir()?;
    std::fs::write(repository.path().join("stats.py"), CODE)?;
    std::fs::write(repository.path().join("test_stats.py"), TESTS)?;
    sandbox.files().upload_dir(&repository, "repo").await?;

    // A session keeps its folder and variables, as a terminal would.
    let session = sandbox.session().await?;
    for line in [
        "cd repo; export PYTHONDONTWRITEBYTECODE=1",
        "git init -q && git add .",
        "python3 -m unittest",
    ] {
        let command = Command::shell(line)
            .timeout(Duration::from_secs(60))
            .output_cap(ByteSize::kib(16));
        println!("$ {line}: {}", session.exec(command).await?.outcome);
    }

    // Output can be watched as it comes. Dropping the stream kills the command.
    let (_, mut output) = sandbox
        .stream(Command::shell("grep -n // stats.py; sleep 600").cwd("repo"))
        .await?;
    if let Some(Event::Stdout(found)) = output.next().await.transpose()? {
        print!("found {}", String::from_utf8_lossy(&found));
    }
    drop(output);

    let files = sandbox.files();
    let code = files.read_text("repo/stats.py").await?;
    files.write("repo/stats.py", code.replace("//", "/")).await?;
    sandbox.extend_lifetime(Duration::from_secs(1200)).await?;
    let tests = session.run("python3 -m unittest").await?;
    println!("$ python3 -m unittest: {}", tests.outcome);
    print!("{}", session.run("git diff").await?.stdout_text());
    Ok(sandbox.teardown().await?)
}
