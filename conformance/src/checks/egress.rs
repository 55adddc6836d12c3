//! What a sandbox can reach through the egress proxy. Every server here is on the host's loopback.

use sandkit_core::{Capability, Command, ErrorKind, Fork, Network, Outcome, Process, Sandbox, SnapshotKind, Spec};

use crate::assertions::{ensure, ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};
use crate::probes::external_routes;
use crate::test_server::{HOST, TestServer};
use crate::workload::{
    fetch, fetch_command, fetch_without_proxy, python, read_until, run_shell, serve_page, shell_succeeds,
};

checks! {
    only_what_is_allowed_is_reached [ProxiedEgress],
    a_client_that_ignores_the_proxy_reaches_only_what_is_allowed [ProxiedEgress],
    a_private_address_needs_its_own_rule [ProxiedEgress, PublicNetwork],
    tls_passes_untouched [ProxiedEgress],
    bodies_and_upgrades_cross_whole [ProxiedEgress],
    unusual_http_crosses_unchanged [ProxiedEgress],
    its_own_names_stay_inside [ProxiedEgress, Processes],
    the_policy_changes_on_a_live_sandbox [ProxiedEgress],
    tightening_ends_only_what_it_forbids [ProxiedEgress, Processes],
    another_clients_change_holds_for_all [ProxiedEgress, Processes, Detach],
    any_client_carries_a_detached_one [ProxiedEgress, Processes, Detach],
    a_port_is_forwarded_to_an_allowed_address [ProxiedEgress],
    copies_inherit_the_policy_as_it_is_now [ProxiedEgress, FilesSnapshot],
    running_processes_keep_it_across_a_memory_fork [ProxiedEgress, MemorySnapshot],
}

/// Fails unless `response` is the proxy's 403, and names `host`.
#[track_caller]
fn expect_refusal(response: &str, host: &str) -> Checked {
    ensure(
        response.contains("403") && response.contains(&format!("refused {host}")),
        format!("{host} was not refused: {response}"),
    )
}

/// Fails if a command in the sandbox has any variable that mentions a proxy.
async fn expect_no_proxy_variables(sandbox: &Sandbox) -> Checked {
    let variables = run_shell(sandbox, "env").await?;
    ensure(variables.contains("PATH="), "`env` does not print the variables")?;
    let proxy_variables: Vec<_> = variables
        .lines()
        .filter(|line| line.to_lowercase().contains("proxy"))
        .collect();
    ensure_eq(proxy_variables, [""; 0])
}

async fn two_servers() -> Checked<(TestServer, TestServer)> {
    Ok((TestServer::http().await?, TestServer::http().await?))
}

async fn only_what_is_allowed_is_reached(cx: Context) -> Checked {
    let (allowed, other) = two_servers().await?;
    let sandbox = cx
        .spawn(
            cx.spec()
                .allow(allowed.allow_rule())
                .allow(format!("localhost:{}", allowed.port)),
        )
        .await?;
    for host in [HOST, "127.0.0.1", "localhost"] {
        ensure_eq(
            fetch(&sandbox, &format!("http://{host}:{}", allowed.port)).await?,
            "hello",
        )?;
        let other_address = format!("{host}:{}", other.port);
        for url in [
            format!("http://{other_address}"),
            format!("https://{other_address}"),
            format!("{}/to/http://{other_address}", allowed.url()),
        ] {
            expect_refusal(&fetch(&sandbox, &url).await?, &other_address)?;
        }
    }
    // The URL decides where a request goes. A `Host` header is the server's business, as it is without a proxy.
    let with_other_host = fetch_command(&allowed.url()).arg(format!("Host: {}", other.address()));
    ensure_eq(expect_success(sandbox.exec(with_other_host).await?)?, "hello")?;
    ensure_eq(other.traffic().opened, 0)
}

async fn a_client_that_ignores_the_proxy_reaches_only_what_is_allowed(cx: Context) -> Checked {
    let (allowed, other) = two_servers().await?;
    let sandbox = cx.spawn(cx.spec().allow(allowed.allow_rule())).await?;
    // The sandbox's loopback is not the host's.
    let on_loopback = fetch_without_proxy(&sandbox, &[&allowed.allow_rule(), &other.allow_rule()]).await?;
    ensure_eq(on_loopback, ["refused", "refused"])?;
    ensure_eq(allowed.traffic().opened, 0)?;
    if sandbox.capabilities().supports(Capability::TransparentEgress) {
        let by_name = fetch_without_proxy(&sandbox, &[&allowed.address(), &other.address()]).await?;
        ensure_eq(by_name, ["hello", "refused"])?;
    } else {
        // The positive control: the server is up, and a client that does use the proxy reaches it.
        ensure_eq(fetch(&sandbox, &allowed.url()).await?, "hello")?;
        ensure_eq(external_routes(&sandbox).await?, [""; 0])?;
    }
    ensure_eq(other.traffic().opened, 0)
}

async fn a_private_address_needs_its_own_rule(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn_default().await?;
    for network in [Network::Public, Network::allow(["localhost", "0.0.0.0/0", "::/0"])] {
        sandbox.set_network(network).await?;
        for host in [HOST, "localhost", "127.0.0.1"] {
            expect_refusal(&fetch(&sandbox, &format!("http://{host}:{}", server.port)).await?, host)?;
        }
        expect_refusal(
            &fetch(&sandbox, &format!("http://[::ffff:127.0.0.1]:{}", server.port)).await?,
            "127.0.0.1",
        )?;
    }
    ensure_eq(server.traffic().opened, 0)
}

async fn tls_passes_untouched(cx: Context) -> Checked {
    let server = TestServer::https(&[HOST]).await?;
    let sandbox = cx.spawn(cx.spec().allow(server.allow_rule())).await?;
    sandbox
        .files()
        .write("/tmp/ca.pem", server.ca_certificate.clone())
        .await?;
    ensure_eq(
        expect_success(
            sandbox
                .exec(fetch_command(&server.url()).env("SSL_CERT_FILE", "/tmp/ca.pem"))
                .await?,
        )?,
        "hello",
    )
}

async fn bodies_and_upgrades_cross_whole(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn(cx.spec().allow(server.allow_rule())).await?;
    // The script sleeps before it reads, so that it is still behind when the server has finished sending.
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
    let size = cx.scaled_amount(8 << 20, 2 << 20).to_string();
    ensure_eq(
        expect_success(sandbox.exec(python(script).args([server.url(), size])).await?)?,
        "True\nhello again\n",
    )
}

async fn unusual_http_crosses_unchanged(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn(cx.spec().allow(server.allow_rule())).await?;
    // The first two requests are pipelined. After the third, the server closes the connection.
    let script = r#"import os, socket, sys, urllib.parse
proxy = urllib.parse.urlparse(os.environ['http_proxy'])
stream = socket.create_connection((proxy.hostname, proxy.port)).makefile('rwb', 0)
def send(path, headers=''): stream.write(f'GET {sys.argv[1]}{path} HTTP/1.1\r\nhOsT: other.invalid\r\n{headers}\r\n'.encode())
def receive():
    lines = 0
    while stream.readline().strip(): lines += 1
    print(lines, b''.join(stream.read(1) for _ in range(5)).decode())
send('/?q="a"<b>é', 'X-Many: 1\r\n' * 300); send('/cookies'); receive(); receive()
send('/', 'Connection: close\r\n'); receive()
print(stream.read())"#;
    let client = sandbox.exec(python(script).arg(server.url()));
    let output = cx.with_timeout("the connection's end", client).await??;
    ensure_eq(expect_success(output)?, "2 hello\n302 hello\n2 hello\nb''\n")?;
    let expected = format!(
        "GET /?q=\"a\"<b>é HTTP/1.1\r\nhOsT: other.invalid\r\n{}\r\n",
        "X-Many: 1\r\n".repeat(300)
    );
    ensure_eq(&server.traffic().requests[0], &expected)
}

async fn its_own_names_stay_inside(cx: Context) -> Checked {
    let sandbox = cx.spawn(cx.spec().allow("other.invalid")).await?;
    serve_page(&sandbox, "own", &["0.0.0.0:3000"]).await?;
    let hostname = run_shell(&sandbox, "echo 127.0.0.1 site.test >>/etc/hosts; uname -n").await?;
    for host in [hostname.trim(), "localhost", "127.0.0.2", "site.test"] {
        ensure_eq(
            (host, &*fetch(&sandbox, &format!("http://{host}:3000")).await?),
            (host, "own"),
        )?;
    }
    // Without a proxy, a closed port gives no HTTP response either.
    let closed = fetch(&sandbox, "http://site.test:3001").await?;
    ensure(closed.starts_with("error:") && !closed.contains("HTTP Error"), closed)
}

async fn the_policy_changes_on_a_live_sandbox(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn_default().await?;
    expect_no_proxy_variables(&sandbox).await?;
    let long_allow_list = Network::allow(
        (0..300)
            .map(|number| format!("host-{number}.invalid"))
            .chain([server.allow_rule()]),
    );
    sandbox.set_network(long_allow_list.clone()).await?;
    expect_error(
        sandbox.set_network(Network::allow(["not a host"])).await,
        ErrorKind::InvalidInput,
    )?;
    ensure_eq(
        (fetch(&sandbox, &server.url()).await?, sandbox.info().await?.network),
        ("hello".into(), long_allow_list.clone()),
    )?;
    if cx.supports(Capability::Labels) {
        ensure_eq(&cx.list_sandboxes().await?[0].network, &long_allow_list)?;
    }
    sandbox.set_network(Network::None).await?;
    expect_refusal(&fetch(&sandbox, &server.url()).await?, &server.address())?;
    ensure_eq(
        (sandbox.info().await?.network, server.traffic().opened),
        (Network::None, 1),
    )
}

/// Starts a download that never finishes, and waits for its first bytes. The process exits with 1 if its connection is
/// cut.
async fn start_endless_download(sandbox: &Sandbox, server: &TestServer) -> Checked<Process> {
    let script = "import sys, urllib.request as u
answer = u.urlopen(sys.argv[1] + '/hold'); print(answer.read(5).decode(), flush=True); answer.read()";
    let process = sandbox.start(python(script).arg(server.url())).await?;
    read_until(&mut process.output(), "hello\n").await?;
    Ok(process)
}

/// Waits until both the downloading process and the server have seen their connection close.
async fn expect_download_cut(cx: &Context, download: &Process, server: &TestServer) -> Checked {
    ensure_eq(
        cx.with_timeout("the download to fail", download.wait()).await??.outcome,
        Outcome::Exited(1),
    )?;
    cx.wait_until("the server to see it close", || async {
        Ok(server.traffic().closed == server.traffic().opened)
    })
    .await
}

async fn tightening_ends_only_what_it_forbids(cx: Context) -> Checked {
    let (kept, cut) = two_servers().await?;
    let sandbox = cx
        .spawn(cx.spec().allow(kept.allow_rule()).allow(cut.allow_rule()))
        .await?;
    let _kept_download = start_endless_download(&sandbox, &kept).await?;
    let download = start_endless_download(&sandbox, &cut).await?;
    sandbox.set_network(Network::allow([kept.allow_rule()])).await?;
    expect_download_cut(&cx, &download, &cut).await?;
    ensure_eq(kept.traffic().closed, 0)
}

async fn another_clients_change_holds_for_all(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn_default().await?;
    cx.backend()
        .connect(sandbox.id())
        .await?
        .set_network(Network::allow([server.allow_rule()]))
        .await?;
    let download = start_endless_download(&sandbox, &server).await?;
    cx.backend()
        .connect(sandbox.id())
        .await?
        .set_network(Network::None)
        .await?;
    expect_refusal(&fetch(&sandbox, &server.url()).await?, &server.address())?;
    expect_download_cut(&cx, &download, &server).await
}

/// Fetches the URL in its argument whenever the file `go` appears, and saves the body as `got`.
const FETCH_ON_DEMAND_SCRIPT: &str = "import os, sys, time, urllib.request as u
while True:
    while not os.path.exists('go'): time.sleep(0.05)
    try: open('new', 'wb').write(u.urlopen(sys.argv[1]).read())
    except OSError: time.sleep(0.2); continue
    os.remove('go'); os.rename('new', 'got')";

/// Triggers a running [`FETCH_ON_DEMAND_SCRIPT`], and waits for the page to arrive.
async fn expect_fetch_on_demand(cx: &Context, sandbox: &Sandbox) -> Checked {
    run_shell(sandbox, "rm -f got; touch go").await?;
    cx.wait_until("the page", || shell_succeeds(sandbox, "grep -q hello got"))
        .await
}

async fn any_client_carries_a_detached_one(cx: Context) -> Checked {
    let (server, endless_server) = two_servers().await?;
    let first = cx
        .backend()
        .spawn(
            cx.spec()
                .allow(server.allow_rule())
                .allow(endless_server.allow_rule())
                .detached(),
        )
        .await?;
    let second = cx.track(cx.backend().connect(first.id()).await?);
    first.start(python(FETCH_ON_DEMAND_SCRIPT).arg(server.url())).await?;
    let first_download_id = start_endless_download(&first, &endless_server).await?.id().clone();
    let _second_download = start_endless_download(&second, &endless_server).await?;
    drop(first);
    if second.capabilities().supports(Capability::DetachedEgress) {
        expect_fetch_on_demand(&cx, &second).await?;
        return ensure_eq(endless_server.traffic().closed, 0);
    }
    // Only the download that went through the first client's proxy ends with that client.
    ensure_eq(
        cx.with_timeout("its download to fail", second.process(first_download_id).wait())
            .await??
            .outcome,
        Outcome::Exited(1),
    )?;
    expect_fetch_on_demand(&cx, &second).await?;
    ensure_eq(endless_server.traffic().closed, 1)
}

async fn a_port_is_forwarded_to_an_allowed_address(cx: Context) -> Checked {
    let (allowed, other) = two_servers().await?;
    let sandbox = cx.spawn(cx.spec().allow(allowed.allow_rule())).await?;
    expect_error(sandbox.forward(5432, HOST).await, ErrorKind::InvalidInput)?;
    let refusal = expect_error(
        sandbox.forward(5432, &other.address()).await,
        ErrorKind::PermissionDenied,
    )?;
    ensure(
        refusal.message().contains(&other.address()),
        format!("it does not name the host: {refusal}"),
    )?;
    let forward = sandbox.forward(5432, &allowed.address()).await?;
    expect_error(
        sandbox.forward(5432, &allowed.address()).await,
        ErrorKind::AlreadyExists,
    )?;
    let reaches_server = async || {
        let script = r"import socket; s = socket.create_connection(('localhost', 5432))
s.sendall(b'GET / HTTP/1.1\r\n\r\n'); s.shutdown(socket.SHUT_WR); assert s.makefile('rb').read().endswith(b'hello')";
        Checked::Ok(sandbox.exec(python(script)).await?.success())
    };
    ensure_eq(reaches_server().await?, true)?;
    sandbox.set_network(Network::None).await?;
    ensure_eq((reaches_server().await?, allowed.traffic().opened), (false, 1))?;
    drop(forward);
    let bind = "python3 -c 'import socket; socket.create_server((\"127.0.0.1\", 5432))'";
    cx.wait_until("the port to be free", || shell_succeeds(&sandbox, bind))
        .await
}

async fn copies_inherit_the_policy_as_it_is_now(cx: Context) -> Checked {
    let (before, after) = two_servers().await?;
    let sandbox = cx.spawn(cx.spec().allow(before.allow_rule())).await?;
    sandbox.set_network(Network::allow([after.allow_rule()])).await?;
    let restored = cx.restore(&cx.snapshot(&sandbox, SnapshotKind::Files).await?).await?;
    ensure_eq(fetch(&restored, &after.url()).await?, "hello")?;
    expect_refusal(&fetch(&restored, &before.url()).await?, &before.address())?;
    let offline = cx
        .fork(&sandbox, 1, Fork::new().spec(Spec::new().network(Network::None)))
        .await?
        .remove(0);
    expect_no_proxy_variables(&offline).await?;
    ensure_eq(fetch(&sandbox, &after.url()).await?, "hello")
}

async fn running_processes_keep_it_across_a_memory_fork(cx: Context) -> Checked {
    let (server, endless_server) = two_servers().await?;
    let sandbox = cx
        .spawn(cx.spec().allow(server.allow_rule()).allow(endless_server.allow_rule()))
        .await?;
    sandbox
        .exec(Command::shell(r#"python3 -c "$1" "$2" &"#).args([FETCH_ON_DEMAND_SCRIPT, &server.url()]))
        .await?;
    let _download = start_endless_download(&sandbox, &endless_server).await?;
    let _forward = sandbox.forward(8080, &server.address()).await?;
    expect_fetch_on_demand(&cx, &sandbox).await?;
    let clone = cx
        .fork(&sandbox, 1, Fork::new().kind(SnapshotKind::Memory))
        .await?
        .remove(0);
    expect_fetch_on_demand(&cx, &clone).await?;
    expect_fetch_on_demand(&cx, &sandbox).await?;
    let forwarded = "python3 -c 'import urllib.request as u; u.urlopen(\"http://localhost:8080\")'";
    cx.wait_until("the source's port", || shell_succeeds(&sandbox, forwarded))
        .await?;
    ensure_eq(shell_succeeds(&clone, forwarded).await?, false)
}
