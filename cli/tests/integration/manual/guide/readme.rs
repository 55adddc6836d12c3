use sandkit::{Command, Spec};

#[tokio::main]
async fn main() -> sandkit::Result<()> {
    let backend = sandkit::open("bubblewrap").await?;
    // The image `host` is this machine's programs, read-only, so nothing is downloaded.
    let sandbox = backend.spawn(Spec::image("host")).await?;
    sandbox.files().write("answer.sh", "echo $((6 * 7))").await?;
    let output = sandbox.exec(Command::shell("sh answer.sh")).await?.check()?;
    print!("{}", output.stdout_text());
    sandbox.teardown().await
}
