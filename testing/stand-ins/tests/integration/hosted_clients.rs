//! Each vendor's own Python client against its stand-in, so that a stand-in is not only sandkit's reading of the protocol.

use std::collections::BTreeSet;
use std::time::Duration;

use sandkit::{Command, Filter, Network, SnapshotKind};
use sandkit_stand_ins::calls::{quiet_sandbox, run};
use sandkit_stand_ins::hosted::Service;
use sandkit_stand_ins::provided;
use sandkit_stand_ins::proxy::Proxy;

/// With `*` for each id. Daytona's client takes a search and its plain list as one.
fn routes(proxy: &Proxy) -> BTreeSet<String> {
    let general = |part: &str| {
        if part.len() > 2 && part.contains(|letter: char| letter.is_ascii_digit()) {
            "*".into()
        } else {
            part.to_owned()
        }
    };
    proxy
        .take()
        .iter()
        .map(|seen| {
            seen.route
                .trim_end_matches("/search")
                .split('/')
                .map(general)
                .collect::<Vec<_>>()
                .join("/")
        })
        .collect()
}

async fn the_client_uses_every_route_that_sandkit_does(service: Service) -> sandkit::Result<()> {
    let (url, fleet) = service.start().await;
    let proxy = Proxy::before(&url).await;
    let mut python = tokio::process::Command::new(provided("SANDKIT_TEST_CLIENTS") + "/bin/python");
    python.arg("-B").arg(format!(
        "{}/tests/sdk/{}_client.py",
        env!("CARGO_MANIFEST_DIR"),
        service.name()
    ));
    let output = python
        .env_clear()
        .envs(service.variables(&proxy.url))
        .output()
        .await
        .expect("its Python");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let theirs = routes(&proxy);

    let backend = service.client(&proxy.url, "").await;
    let sandbox = quiet_sandbox(&backend).await;
    let process = sandbox.start(Command::shell("cat").open_stdin()).await?;
    let other = backend.connect(sandbox.id()).await?.process(process.id().clone());
    other.write("a").await?;
    // A reader that leaves has its script killed.
    assert!(
        tokio::time::timeout(Duration::from_secs(3), other.wait())
            .await
            .is_err()
    );
    sandbox.extend_lifetime(Duration::from_secs(900)).await?;
    sandbox.set_network(Network::allow(["a.invalid"])).await?;
    assert_eq!(
        (
            backend.list(Filter::all()).await?.len(),
            &*run(&sandbox.fork(1).await?[0], "echo ok").await
        ),
        (1, "ok\n")
    );
    backend
        .delete_snapshot(&sandbox.snapshot(SnapshotKind::Files).await?.id)
        .await?;
    let ours = routes(&proxy);
    fleet.empty().await;
    assert_eq!(
        (ours.difference(&theirs).collect::<Vec<_>>(), ours.len() > 10),
        (vec![], true)
    );
    Ok(())
}

#[tokio::test]
async fn daytona() -> sandkit::Result<()> {
    the_client_uses_every_route_that_sandkit_does(Service::Daytona).await
}

#[tokio::test]
async fn vercel() -> sandkit::Result<()> {
    the_client_uses_every_route_that_sandkit_does(Service::Vercel).await
}
