//! A detached sandbox keeps its network while no client is connected.

use sandkit_core::record::Activity;
use sandkit_core::{Network, Outcome, Records, Sandbox, Secret};

use crate::assertions::{ensure, ensure_eq};
use crate::context::{Checked, Context};
use crate::test_server::{HOST, TestServer};
use crate::workload::{hold_connection, python};

checks! {
    connections_and_their_record_outlive_every_client [DetachedEgress, TransparentEgress, Processes],
    a_secret_outlives_its_client_and_can_be_rotated [DetachedEgress, Secrets, Processes],
    a_later_client_turns_it_on_and_off [DetachedEgress, TransparentEgress, Processes],
}

/// Requests the URL in its argument ten times a second, with the variable `TOKEN` in a header.
const POLL_SCRIPT: &str = "import os, sys, time, urllib.request as u
while True:
    try: u.urlopen(u.Request(sys.argv[1], headers={'Token': os.environ.get('TOKEN', '')})).read()
    except OSError: pass
    time.sleep(0.1)";
/// Enough requests for a client that was dropped to have closed its channel.
const REQUESTS_WITHOUT_CLIENT: usize = 8;

/// Drops the sandbox's only client, and waits until the sandbox has sent `server` several more requests.
///
/// Returns a new client.
async fn expect_requests_without_client(cx: &Context, sandbox: Sandbox, server: &TestServer) -> Checked<Sandbox> {
    let id = sandbox.id().clone();
    drop(sandbox);
    let wanted = server.traffic().requests.len() + REQUESTS_WITHOUT_CLIENT;
    let has_enough = || async { Ok(server.traffic().requests.len() >= wanted) };
    let waited = cx.wait_until("requests with no client connected", has_enough).await;
    let later = cx.track(cx.backend().connect(&id).await?);
    waited.map(|()| later)
}

async fn connections_and_their_record_outlive_every_client(cx: Context) -> Checked {
    let polled = TestServer::http().await?;
    let held = TestServer::http().await?;
    let folder = tempfile::tempdir()?;
    let records = Records::at(folder.path());
    let spec = cx.spec().allow(polled.allow_rule()).allow(held.allow_rule()).detached();
    let sandbox = cx.backend().with_records(&records).spawn(spec).await?;
    hold_connection(&sandbox, &held.address()).await?;
    sandbox.start(python(POLL_SCRIPT).arg(polled.url())).await?;
    let later = expect_requests_without_client(&cx, sandbox, &polled).await?;
    ensure_eq((held.traffic().opened, held.traffic().closed), (1, 0))?;

    later.teardown().await?;
    let entries = records.read(later.id()).await?;
    let count_closed = |server: &TestServer| {
        let is_of_server =
            |activity: &Activity| matches!(activity, Activity::Closed { port, .. } if *port == server.port);
        entries.iter().filter(|entry| is_of_server(&entry.activity)).count()
    };
    ensure_eq(count_closed(&held), 1)?;
    ensure(
        count_closed(&polled) >= REQUESTS_WITHOUT_CLIENT,
        "the record lacks connections",
    )
}

async fn a_secret_outlives_its_client_and_can_be_rotated(cx: Context) -> Checked {
    let server = TestServer::https(&[HOST]).await?;
    let secret = |value| Secret::new("TOKEN", server.address(), value).trusting(&server.ca_certificate);
    let last_request_has = |value: &str| server.traffic().requests.pop().is_some_and(|head| head.contains(value));
    let spec = cx
        .spec()
        .allow(server.allow_rule())
        .secret(secret("first-value"))
        .detached();
    let sandbox = cx.backend().spawn(spec).await?;
    sandbox.start(python(POLL_SCRIPT).arg(server.url())).await?;
    let later = expect_requests_without_client(&cx, sandbox, &server).await?;
    ensure(last_request_has("first-value"), "its host did not get the value")?;

    cx.backend()
        .connect(later.id())
        .await?
        .supply_secret(secret("second-value"))
        .await?;
    cx.wait_until("the new value", || async { Ok(last_request_has("second-value")) })
        .await
}

async fn a_later_client_turns_it_on_and_off(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let id = cx.backend().spawn(cx.spec().detached()).await?.id().clone();
    let second = cx.backend().connect(&id).await?;
    second.set_network(Network::allow([server.allow_rule()])).await?;
    let download_id = hold_connection(&second, &server.address()).await?.id().clone();
    second.start(python(POLL_SCRIPT).arg(server.url())).await?;
    let third = expect_requests_without_client(&cx, second, &server).await?;

    third.set_network(Network::None).await?;
    let exit = cx
        .with_timeout("the download to fail", third.process(download_id).wait())
        .await??;
    ensure_eq(exit.outcome, Outcome::Exited(1))
}
