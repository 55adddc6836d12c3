//! Programs that know no proxy resolve and reach what is allowed. Every server here is on the host's loopback.

use sandkit_core::record::Activity;
use sandkit_core::{Fork, Network, Outcome, Records, SnapshotKind, Spec};

use crate::assertions::{ensure, ensure_eq, expect_success};
use crate::context::{Checked, Context, Stop};
use crate::probes::external_routes;
use crate::test_server::{HOST, TestServer};
use crate::workload::{fetch_without_proxy, hold_connection, python, run_shell};

checks! {
    each_lookup_and_connection_is_decided_and_recorded [TransparentEgress],
    bytes_cross_whole_and_each_side_ends_alone [TransparentEgress],
    a_tighter_policy_cuts_connections_and_hides_names [TransparentEgress, Processes],
    it_can_be_turned_on_later [TransparentEgress],
    datagrams_fail_at_once_and_no_command_can_change_the_network [TransparentEgress],
    it_leaves_no_trace_in_files [TransparentEgress, Diff, FilesSnapshot],
    a_memory_fork_keeps_its_addresses_and_has_its_own_policy [TransparentEgress, MemorySnapshot, Processes],
}

async fn each_lookup_and_connection_is_decided_and_recorded(cx: Context) -> Checked {
    let allowed = TestServer::http().await?;
    let other = TestServer::http().await?;
    let folder = tempfile::tempdir()?;
    let records = Records::at(folder.path());
    let backend = cx.backend().with_records(&records);
    let sandbox = cx.track(backend.spawn(cx.spec().allow(allowed.allow_rule())).await?);
    let addresses = [&*allowed.address(), &other.address(), "Other.Invalid.:80"];
    ensure_eq(
        fetch_without_proxy(&sandbox, &addresses).await?,
        ["hello", "refused", "no such name"],
    )?;
    sandbox.teardown().await?;

    let mut decisions = Vec::new();
    for entry in records.read(sandbox.id()).await? {
        match entry.activity {
            Activity::Allowed { host, port, .. } => decisions.push(format!("allowed {host}:{port}")),
            Activity::Refused { host, port, .. } => decisions.push(format!("refused {host}:{port}")),
            _ => {}
        }
    }
    let expected = [
        format!("allowed {}", allowed.address()),
        format!("refused {}", other.address()),
        "refused other.invalid:0".into(),
    ];
    ensure_eq(decisions, expected)?;
    ensure_eq(other.traffic().opened, 0)
}

async fn bytes_cross_whole_and_each_side_ends_alone(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn(cx.spec().allow(server.allow_rule())).await?;
    // The script has stopped sending before it reads, and is still behind when the server has finished.
    let script = r"import os, socket, sys, time
from concurrent.futures import ThreadPoolExecutor
def echo(size):
    data = os.urandom(size)
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as server:
        server.sendall(b'POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n' % size + data); server.shutdown(socket.SHUT_WR)
        time.sleep(0.3 * (size > 1))
        return server.makefile('rb').read().partition(b'\r\n\r\n')[2] == data
print(all(ThreadPoolExecutor(8).map(echo, [70_000, int(sys.argv[3])] * 4 + [1] * int(sys.argv[4]))))";
    let size = cx.scaled_amount(8 << 20, 2 << 20).to_string();
    let small_count = cx.scaled_amount(600, 8).to_string();
    let command = python(script).args([HOST, &server.port.to_string(), &size, &small_count]);
    ensure_eq(expect_success(sandbox.exec(command).await?)?, "True\n")
}

async fn a_tighter_policy_cuts_connections_and_hides_names(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn(cx.spec().allow(server.allow_rule())).await?;
    let download = hold_connection(&sandbox, &server.address()).await?;
    sandbox.set_network(Network::None).await?;
    let exit = cx.with_timeout("the download to fail", download.wait()).await??;
    ensure_eq(exit.outcome, Outcome::Exited(1))?;
    ensure_eq(
        fetch_without_proxy(&sandbox, &[&server.address()]).await?,
        ["no such name"],
    )?;
    ensure_eq(server.traffic().opened, 1)
}

async fn it_can_be_turned_on_later(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn_default().await?;
    sandbox.set_network(Network::allow([server.allow_rule()])).await?;
    let caveats = sandbox.info().await?.caveats;
    if let Some(caveat) = caveats.iter().find(|caveat| caveat.name() == "proxy_only") {
        return Err(Stop::Skipped(format!("the sandbox has the caveat {caveat}")));
    }
    ensure_eq(fetch_without_proxy(&sandbox, &[&server.address()]).await?, ["hello"])
}

async fn datagrams_fail_at_once_and_no_command_can_change_the_network(cx: Context) -> Checked {
    const NET_ADMIN: u64 = 1 << 12;

    let listener = std::net::UdpSocket::bind("127.0.0.1:0")?;
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    let sandbox = cx.spawn(cx.spec().allow(address.to_string())).await?;
    // gVisor reports an ICMP error to `poll`, and does not wake a blocking `recv` for it.
    let script = "import select, socket, sys
client = socket.socket(type=socket.SOCK_DGRAM); client.connect((sys.argv[1], int(sys.argv[2]))); client.send(b'x')
waiter = select.poll(); waiter.register(client, select.POLLIN); waiter.poll()
try: client.recv(1)
except ConnectionRefusedError: print('refused')";
    let send = sandbox.exec(python(script).args([HOST, &address.port().to_string()]));
    ensure_eq(
        expect_success(cx.with_timeout("the refusal", send).await??)?,
        "refused\n",
    )?;
    ensure(listener.recv(&mut [0]).is_err(), "a datagram reached the host")?;

    let sets = run_shell(&sandbox, "sed -n 's/^Cap[a-zA-Z]*:.//p' /proc/self/status").await?;
    ensure(sets.lines().count() >= 4, "/proc/self/status lists no capabilities")?;
    for set in sets.lines() {
        ensure(
            u64::from_str_radix(set, 16)? & NET_ADMIN == 0,
            "a command has NET_ADMIN",
        )?;
    }
    Ok(())
}

async fn it_leaves_no_trace_in_files(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn(cx.spec().allow(server.allow_rule())).await?;
    ensure_eq(fetch_without_proxy(&sandbox, &[&server.address()]).await?, ["hello"])?;
    ensure_eq(format!("{:?}", sandbox.diff().await?), "[]")?;
    let snapshot = cx.snapshot(&sandbox, SnapshotKind::Files).await?;
    ensure_eq(format!("{:?}", snapshot.left_out), "[]")?;

    let offline = Spec::snapshot(snapshot.id).network(Network::None);
    let restored = cx.spawn(cx.with_run_label(offline)).await?;
    let read_settings = "cat /etc/resolv.conf 2>/dev/null || true";
    let settings = run_shell(&restored, read_settings).await?;
    ensure(
        settings != run_shell(&sandbox, read_settings).await?,
        "the copy has the source's DNS server",
    )?;
    ensure_eq(external_routes(&restored).await?, [""; 0])
}

async fn a_memory_fork_keeps_its_addresses_and_has_its_own_policy(cx: Context) -> Checked {
    let server = TestServer::http().await?;
    let sandbox = cx.spawn(cx.spec().allow(server.allow_rule())).await?;
    let look_up = python("import socket, sys; print(socket.gethostbyname(sys.argv[1]))").arg(HOST);
    let by_address = format!(
        "{}:{}",
        expect_success(sandbox.exec(look_up).await?)?.trim(),
        server.port
    );
    ensure_eq(fetch_without_proxy(&sandbox, &[&by_address]).await?, ["hello"])?;
    let download = hold_connection(&sandbox, &server.address()).await?;

    let with_memory = Fork::new().kind(SnapshotKind::Memory);
    let clone = cx.fork(&sandbox, 1, with_memory.clone()).await?.remove(0);
    let cloned_download = clone.process(download.id().clone());
    let exit = cx
        .with_timeout("the clone's download to fail", cloned_download.wait())
        .await??;
    ensure_eq(exit.outcome, Outcome::Exited(1))?;
    let offline = with_memory.spec(Spec::new().network(Network::None));
    let offline_clone = cx.fork(&sandbox, 1, offline).await?.remove(0);
    for (copy, expected) in [(&clone, "hello"), (&offline_clone, "refused"), (&sandbox, "hello")] {
        ensure_eq(fetch_without_proxy(copy, &[&by_address]).await?, [expected])?;
    }
    Ok(())
}
