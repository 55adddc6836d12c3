//! What a sandbox can contact through the proxy. Every address here is on the host's loopback.

use sandkit_core::{Capability, Command, ErrorKind, Fork, Network, Outcome, Process, Sandbox, SnapshotKind, Spec};

use crate::context::{Checked, Context, ensure, equal, holds, read_until, refused, run, succeeded};
use crate::fixture::{Fixture, HOST, fetch, fetching, python};

checks! {
    only_what_is_allowed_is_reached [ProxiedEgress],
    a_client_that_ignores_the_proxy_reaches_nothing [ProxiedEgress],
    a_private_address_needs_its_own_rule [ProxiedEgress, PublicNetwork],
    tls_passes_untouched [ProxiedEgress],
    bodies_and_upgrades_cross_whole [ProxiedEgress],
    the_policy_changes_on_a_live_sandbox [ProxiedEgress],
    tightening_ends_only_what_it_forbids [ProxiedEgress, Processes],
    another_clients_change_holds_for_all [ProxiedEgress, Processes, Detach],
    any_client_carries_a_detached_one [ProxiedEgress, Processes, Detach],
    a_port_is_forwarded_to_an_allowed_address [ProxiedEgress],
    copies_inherit_the_policy_as_it_is_now [ProxiedEgress, FilesSnapshot],
    running_processes_keep_it_across_a_memory_fork [ProxiedEgress, MemorySnapshot],
}

/// A refusal by the proxy that names `host`.
#[track_caller]
fn expect_refusal(said: &str, host: &str) -> Checked {
    ensure(
        said.contains("403") && said.contains(&format!("refused {host}")),
        format!("{host} was not refused: {said}"),
    )
}

async fn two_fixtures() -> Checked<(Fixture, Fixture)> {
    Ok((Fixture::http().await?, Fixture::http().await?))
}

async fn only_what_is_allowed_is_reached(cx: Context) -> Checked {
    let (allowed, other) = two_fixtures().await?;
    let sandbox = cx
        .spawn(
            cx.spec()
                .allow(allowed.rule())
                .allow(format!("localhost:{}", allowed.port)),
        )
        .await?;
    for host in [HOST, "127.0.0.1", "localhost"] {
        equal(
            fetch(&sandbox, &format!("http://{host}:{}", allowed.port)).await?,
            "hello",
        )?;
        let named = format!("{host}:{}", other.port);
        for url in [
            format!("http://{named}"),
            format!("https://{named}"),
            format!("{}/to/http://{named}", allowed.url()),
        ] {
            expect_refusal(&fetch(&sandbox, &url).await?, &named)?;
        }
    }
    succeeded(
        sandbox
            .exec(fetching(&allowed.url()).arg("Host: other.invalid"))
            .await?,
    )?;
    ensure(
        !allowed.seen().requests.concat().contains("other.invalid"),
        "a request could name another host",
    )?;
    equal(other.seen().opened, 0)
}

async fn a_client_that_ignores_the_proxy_reaches_nothing(cx: Context) -> Checked {
    let (allowed, other) = two_fixtures().await?;
    let sandbox = cx.spawn(cx.spec().allow(allowed.rule())).await?;
    let connect = "import socket, sys
for port in sys.argv[1:]: print(socket.socket().connect_ex(('127.0.0.1', int(port))) == 0)";
    let ports = [allowed.port, other.port].map(|port| port.to_string());
    equal(
        succeeded(sandbox.exec(python(connect).args(ports)).await?)?,
        "False\nFalse\n",
    )?;
    equal(
        holds(
            &sandbox,
            "cat /proc/net/route /proc/net/ipv6_route | grep -vw -e Iface -e lo",
        )
        .await?,
        false,
    )?;
    equal((allowed.seen().opened, other.seen().opened), (0, 0))
}

async fn a_private_address_needs_its_own_rule(cx: Context) -> Checked {
    let (fixture, sandbox) = (Fixture::http().await?, cx.sandbox().await?);
    for network in [Network::Public, Network::allow(["localhost", "0.0.0.0/0", "::/0"])] {
        sandbox.set_network(network).await?;
        for host in [HOST, "localhost", "127.0.0.1"] {
            expect_refusal(
                &fetch(&sandbox, &format!("http://{host}:{}", fixture.port)).await?,
                host,
            )?;
        }
        expect_refusal(
            &fetch(&sandbox, &format!("http://[::ffff:127.0.0.1]:{}", fixture.port)).await?,
            "127.0.0.1",
        )?;
    }
    equal(fixture.seen().opened, 0)
}

async fn tls_passes_untouched(cx: Context) -> Checked {
    let fixture = Fixture::https(&[HOST]).await?;
    let sandbox = cx.spawn(cx.spec().allow(fixture.rule())).await?;
    sandbox
        .files()
        .write("/tmp/fixture.pem", fixture.authority.clone())
        .await?;
    equal(
        succeeded(
            sandbox
                .exec(fetching(&fixture.url()).env("SSL_CERT_FILE", "/tmp/fixture.pem"))
                .await?,
        )?,
        "hello",
    )
}

async fn bodies_and_upgrades_cross_whole(cx: Context) -> Checked {
    let fixture = Fixture::http().await?;
    let sandbox = cx.spawn(cx.spec().allow(fixture.rule())).await?;
    // The slow reader is still behind when the host has finished.
    let script = r"import os, socket, sys, time, urllib.parse, urllib.request as u
from concurrent.futures import ThreadPoolExecutor
def echo(size):
    data = os.urandom(size); answer = u.urlopen(sys.argv[1], data); time.sleep(0.3)
    return answer.read() == data
print(all(ThreadPoolExecutor(8).map(echo, [1, 70_000, int(sys.argv[2])] * 4)))
proxy = urllib.parse.urlparse(os.environ['http_proxy'])
stream = socket.create_connection((proxy.hostname, proxy.port)).makefile('rwb', 0)
stream.write(f'GET {sys.argv[1]}/upgrade HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n'.encode())
while stream.readline().strip(): pass
stream.write(b' again\n'); print(stream.readline().decode(), end='')";
    let size = cx.fewer(8 << 20, 2 << 20).to_string();
    equal(
        succeeded(sandbox.exec(python(script).args([fixture.url(), size])).await?)?,
        "True\nhello again\n",
    )
}

async fn the_policy_changes_on_a_live_sandbox(cx: Context) -> Checked {
    let (fixture, sandbox) = (Fixture::http().await?, cx.sandbox().await?);
    equal(run(&sandbox, "env | grep -i proxy; true").await?, "")?;
    let open = Network::allow(
        (0..300)
            .map(|number| format!("host-{number}.invalid"))
            .chain([fixture.rule()]),
    );
    sandbox.set_network(open.clone()).await?;
    refused(
        sandbox.set_network(Network::allow(["not a host"])).await,
        ErrorKind::InvalidInput,
    )?;
    equal(
        (fetch(&sandbox, &fixture.url()).await?, sandbox.info().await?.network),
        ("hello".into(), open.clone()),
    )?;
    if cx.supports(Capability::Labels) {
        equal(&cx.listed().await?[0].network, &open)?;
    }
    sandbox.set_network(Network::None).await?;
    expect_refusal(&fetch(&sandbox, &fixture.url()).await?, &fixture.address())?;
    equal(
        (sandbox.info().await?.network, fixture.seen().opened),
        (Network::None, 1),
    )
}

/// A download that has begun, and whose process fails if it is cut.
async fn hold(sandbox: &Sandbox, fixture: &Fixture) -> Checked<Process> {
    let script = "import sys, urllib.request as u
answer = u.urlopen(sys.argv[1] + '/hold'); print(answer.read(5).decode(), flush=True); answer.read()";
    let process = sandbox.start(python(script).arg(fixture.url())).await?;
    read_until(&mut process.output(), "hello\n").await.map(|_| process)
}

async fn expect_cut(cx: &Context, download: &Process, fixture: &Fixture) -> Checked {
    equal(
        cx.soon("the download to fail", download.wait()).await??.outcome,
        Outcome::Exited(1),
    )?;
    cx.until("the server to see it close", || async {
        Ok(fixture.seen().closed == fixture.seen().opened)
    })
    .await
}

async fn tightening_ends_only_what_it_forbids(cx: Context) -> Checked {
    let (kept, cut) = two_fixtures().await?;
    let sandbox = cx.spawn(cx.spec().allow(kept.rule()).allow(cut.rule())).await?;
    let (_kept, download) = (hold(&sandbox, &kept).await?, hold(&sandbox, &cut).await?);
    sandbox.set_network(Network::allow([kept.rule()])).await?;
    expect_cut(&cx, &download, &cut).await?;
    equal(kept.seen().closed, 0)
}

async fn another_clients_change_holds_for_all(cx: Context) -> Checked {
    let (fixture, sandbox) = (Fixture::http().await?, cx.sandbox().await?);
    cx.backend()
        .connect(sandbox.id())
        .await?
        .set_network(Network::allow([fixture.rule()]))
        .await?;
    let download = hold(&sandbox, &fixture).await?;
    cx.backend()
        .connect(sandbox.id())
        .await?
        .set_network(Network::None)
        .await?;
    expect_refusal(&fetch(&sandbox, &fixture.url()).await?, &fixture.address())?;
    expect_cut(&cx, &download, &fixture).await
}

/// Fetches a page whenever the file `go` appears, and leaves it in `got`.
const ON_DEMAND: &str = "import os, sys, time, urllib.request as u
while True:
    while not os.path.exists('go'): time.sleep(0.05)
    try: open('new', 'wb').write(u.urlopen(sys.argv[1]).read())
    except OSError: time.sleep(0.2); continue
    os.remove('go'); os.rename('new', 'got')";

async fn expect_fetch_on_demand(cx: &Context, sandbox: &Sandbox) -> Checked {
    run(sandbox, "rm -f got; touch go").await?;
    cx.until("the page", || holds(sandbox, "grep -q hello got")).await
}

async fn any_client_carries_a_detached_one(cx: Context) -> Checked {
    let (fixture, held) = two_fixtures().await?;
    let first = cx
        .backend()
        .spawn(cx.spec().allow(fixture.rule()).allow(held.rule()).detached())
        .await?;
    let second = cx.adopt(cx.backend().connect(first.id()).await?);
    first.start(python(ON_DEMAND).arg(fixture.url())).await?;
    let (firsts, _seconds) = (hold(&first, &held).await?.id().clone(), hold(&second, &held).await?);
    drop(first);
    // Only the download that the first had started goes with it.
    equal(
        cx.soon("its download to fail", second.process(firsts).wait())
            .await??
            .outcome,
        Outcome::Exited(1),
    )?;
    expect_fetch_on_demand(&cx, &second).await?;
    equal(held.seen().closed, 1)
}

async fn a_port_is_forwarded_to_an_allowed_address(cx: Context) -> Checked {
    let (allowed, other) = two_fixtures().await?;
    let sandbox = cx.spawn(cx.spec().allow(allowed.rule())).await?;
    refused(sandbox.forward(5432, HOST).await, ErrorKind::InvalidInput)?;
    let refusal = refused(
        sandbox.forward(5432, &other.address()).await,
        ErrorKind::PermissionDenied,
    )?;
    ensure(
        refusal.message().contains(&other.address()),
        format!("it does not name the host: {refusal}"),
    )?;
    let forward = sandbox.forward(5432, &allowed.address()).await?;
    refused(
        sandbox.forward(5432, &allowed.address()).await,
        ErrorKind::AlreadyExists,
    )?;
    let reaches = async || {
        let script = r"import socket; s = socket.create_connection(('localhost', 5432))
s.sendall(b'GET / HTTP/1.1\r\n\r\n'); s.shutdown(socket.SHUT_WR); assert s.makefile('rb').read().endswith(b'hello')";
        Checked::Ok(sandbox.exec(python(script)).await?.success())
    };
    equal(reaches().await?, true)?;
    sandbox.set_network(Network::None).await?;
    equal((reaches().await?, allowed.seen().opened), (false, 1))?;
    drop(forward);
    let bind = "python3 -c 'import socket; socket.create_server((\"127.0.0.1\", 5432))'";
    cx.until("the port to be free", || holds(&sandbox, bind)).await
}

async fn copies_inherit_the_policy_as_it_is_now(cx: Context) -> Checked {
    let (before, after) = two_fixtures().await?;
    let sandbox = cx.spawn(cx.spec().allow(before.rule())).await?;
    sandbox.set_network(Network::allow([after.rule()])).await?;
    let restored = cx.restore(&cx.snapshot(&sandbox, SnapshotKind::Files).await?).await?;
    equal(fetch(&restored, &after.url()).await?, "hello")?;
    expect_refusal(&fetch(&restored, &before.url()).await?, &before.address())?;
    let offline = cx
        .fork(&sandbox, 1, Fork::new().spec(Spec::new().network(Network::None)))
        .await?
        .remove(0);
    equal(run(&offline, "env | grep -i proxy; true").await?, "")?;
    equal(fetch(&sandbox, &after.url()).await?, "hello")
}

async fn running_processes_keep_it_across_a_memory_fork(cx: Context) -> Checked {
    let (fixture, held) = two_fixtures().await?;
    let sandbox = cx.spawn(cx.spec().allow(fixture.rule()).allow(held.rule())).await?;
    sandbox
        .exec(Command::shell(r#"python3 -c "$1" "$2" &"#).args([ON_DEMAND, &fixture.url()]))
        .await?;
    let (_download, _forward) = (
        hold(&sandbox, &held).await?,
        sandbox.forward(8080, &fixture.address()).await?,
    );
    expect_fetch_on_demand(&cx, &sandbox).await?;
    let clone = cx
        .fork(&sandbox, 1, Fork::new().kind(SnapshotKind::Memory))
        .await?
        .remove(0);
    expect_fetch_on_demand(&cx, &clone).await?;
    expect_fetch_on_demand(&cx, &sandbox).await?;
    let forwarded = "python3 -c 'import urllib.request as u; u.urlopen(\"http://localhost:8080\")'";
    cx.until("the source's port", || holds(&sandbox, forwarded)).await?;
    equal(holds(&clone, forwarded).await?, false)
}
