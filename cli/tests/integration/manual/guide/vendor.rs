use sandkit::{Capability, Command, Mount, Spec, Tmpfs};

#[tokio::main]
async fn main() -> sandkit::Result<()> {
    let backend_name = std::env::var("BACKEND").unwrap_or_else(|_| "bubblewrap".into());
    let image = std::env::var("IMAGE").unwrap_or_else(|_| "host".into());
    let portable_spec = Spec::image(image).env("CI", "1");
    let full_spec = portable_spec.clone().mount(Mount::tmpfs("/scratch", Tmpfs::new()));

    // Ask each backend about the spec. This starts nothing, and needs no account.
    for name in ["bubblewrap", "e2b"] {
        let report = sandkit::registry().check(name, &full_spec).await?;
        println!("{name} refuses {} of the options", report.refusals.len());
        for refusal in &report.refusals {
            println!("  {}", refusal.message());
        }
    }

    // Branch on a capability, never on a backend's name.
    let backend = sandkit::open(&backend_name).await?;
    let has_tmpfs = backend.capabilities().supports(Capability::Tmpfs);
    let sandbox = backend.spawn(if has_tmpfs { full_spec } else { portable_spec }).await?;
    let output = sandbox.exec(Command::shell("echo CI=$CI")).await?.check()?;
    print!("{}", output.stdout_text());
    sandbox.teardown().await
}
