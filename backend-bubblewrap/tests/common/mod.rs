//! Shared by the tests.

#![allow(dead_code, reason = "each test uses a part")]

use sandkit_bubblewrap::Bubblewrap;
use sandkit_conformance::Suite;
use sandkit_core::{Backend, Capability, Command, Registry, Result, Sandbox};

pub(crate) async fn open(settings: &str) -> Result<Backend> {
    let mut registry = Registry::new();
    registry.register(Bubblewrap::new())?;
    registry.open(&format!("bubblewrap?{settings}")).await
}

pub(crate) fn provided(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run scripts/test"))
}

/// The whole suite, with the capabilities that this backend must have.
pub(crate) async fn suite(settings: &str) -> Result<Suite> {
    use Capability::*;
    let always = [
        NativePrograms,
        Stdin,
        Processes,
        Attach,
        Terminal,
        Watch,
        Ports,
        Labels,
        Lifetime,
        Detach,
        User,
        Mounts,
        Images,
    ];
    let as_root = [MemoryLimit, CpuLimit, ProcessLimit]
        .into_iter()
        .filter(|_| rustix::process::getuid().is_root());
    Ok(Suite::new(open(settings).await?)
        .require(always)
        .require([FilesSnapshot, LayerArchives, Diff, Pause])
        .require([AllowList, PublicNetwork, ProxiedEgress, Secrets, Usage])
        .require(as_root))
}

pub(crate) async fn stdout(sandbox: &Sandbox, line: &str) -> String {
    let output = sandbox.exec(Command::shell(line)).await.expect("the call to work");
    assert!(output.success(), "{line}: {output:?}");
    output.stdout_text().into_owned()
}
