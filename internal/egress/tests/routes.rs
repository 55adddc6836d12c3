//! Names and the host's own proxy, with a resolver that stands in for DNS. All traffic is on the loopback.

#![allow(clippy::unwrap_used, reason = "a test's helpers may panic")]

use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use hyper_util::client::proxy::matcher::Matcher;
use sandkit_core::driver::async_trait;
use sandkit_core::{Network, Result};
use sandkit_egress::{Proxy, ProxyEnvironment};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

type Log = Arc<Mutex<Vec<String>>>;

struct Host {
    network: Network,
    upstream: String,
    looked_up: Log,
}

#[async_trait]
impl ProxyEnvironment for Host {
    async fn network(&self) -> Result<Network> {
        Ok(self.network.clone())
    }

    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        self.looked_up.lock().unwrap().push(name.into());
        let addresses = match name {
            "mixed.test" => &["127.0.0.2", "127.0.0.1"][..],
            "inner.test" => &["127.0.0.2"],
            // Only ever given to the stand-in for the host's proxy, as text.
            "outer.test" => &["1.2.3.4"],
            _ => return Err(io::ErrorKind::NotFound.into()),
        };
        Ok(addresses.iter().map(|address| address.parse().unwrap()).collect())
    }

    fn upstream(&self) -> Matcher {
        Matcher::builder().all(self.upstream.clone()).build()
    }
}

/// Listens on one port of two loopback addresses, and notes each request with the address that it came to.
async fn server() -> (u16, Log) {
    let (first, log) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Log::default());
    let port = first.local_addr().unwrap().port();
    for listener in [first, TcpListener::bind(("127.0.0.2", port)).await.unwrap()] {
        let log = Arc::clone(&log);
        tokio::spawn(async move {
            loop {
                let mut client = BufReader::new(listener.accept().await.unwrap().0);
                let mut head = format!("{} ", listener.local_addr().unwrap().ip());
                while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await.unwrap() > 0 {}
                log.lock().unwrap().push(head.to_lowercase());
                client
                    .write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nanswer")
                    .await
                    .unwrap();
            }
        });
    }
    (port, log)
}

async fn ask(network: Network, upstream: &str, start: &str) -> (String, Vec<String>) {
    let (looked_up, (mut near, far)) = (Log::default(), tokio::io::duplex(4096));
    let proxy = Proxy::new(
        Host {
            network,
            upstream: upstream.into(),
            looked_up: Arc::clone(&looked_up),
        },
        None,
    );
    tokio::spawn(async move { proxy.serve_http(far).await });
    near.write_all(format!("{start} HTTP/1.1\r\nProxy-Authorization: theirs\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut answer = String::new();
    near.read_to_string(&mut answer).await.unwrap();
    (answer, looked_up.lock().unwrap().clone())
}

#[tokio::test]
async fn a_name_is_looked_up_once_and_only_its_checked_address_is_used() {
    let (port, log) = server().await;
    let network = || Network::allow(["*.test", "127.0.0.1"]);
    let (answer, looked_up) = ask(network(), "", &format!("GET http://mixed.test:{port}/a?b")).await;
    assert!(
        answer.contains("answer") && looked_up == ["mixed.test"],
        "{answer} {looked_up:?}"
    );
    assert!(
        ask(network(), "", &format!("GET http://inner.test:{port}/"))
            .await
            .0
            .starts_with("HTTP/1.1 403")
    );
    assert_eq!(
        *log.lock().unwrap(),
        [format!(
            "127.0.0.1 get /a?b http/1.1\r\nhost: mixed.test:{port}\r\n\r\n"
        )]
    );
}

#[tokio::test]
async fn a_refused_name_is_never_looked_up() {
    let (answer, looked_up) = ask(Network::allow(["a.test", "127.0.0.0/8"]), "", "CONNECT data.b.test:443").await;
    assert!(
        answer.starts_with("HTTP/1.1 403 sandkit refused data.b.test:443") && looked_up.is_empty(),
        "{answer}"
    );
}

#[tokio::test]
async fn what_names_no_host_is_refused() {
    for start in [
        "GET /",
        "CONNECT a.test",
        "GET http://a.test:99999/",
        "GET ftp://a.test/",
        "GET http://127.1/",
    ] {
        let (answer, looked_up) = ask(Network::Public, "", start).await;
        assert!(
            answer.starts_with("HTTP/1.1 400") && looked_up.is_empty(),
            "{start}: {answer}"
        );
    }
}

#[tokio::test]
async fn the_hosts_proxy_gets_a_listed_name_or_else_the_checked_address() {
    let (port, log) = server().await;
    let (upstream, listed) = (format!("http://me:pw@127.0.0.1:{port}"), || {
        Network::allow(["*.test", "unknown.test", "outer.test"])
    });
    for (network, start, expected) in [
        (listed(), "CONNECT unknown.test:443", "connect unknown.test:443 "),
        (listed(), "GET http://outer.test/a", "get http://outer.test:80/a "),
        (Network::Public, "CONNECT outer.test:443", "connect 1.2.3.4:443 "),
        (
            Network::allow(["*.test"]),
            "CONNECT outer.test:443",
            "connect 1.2.3.4:443 ",
        ),
        (Network::Public, "GET http://outer.test/a", "get http://1.2.3.4:80/a "),
    ] {
        let (answer, _) = ask(network, &upstream, start).await;
        let request = log.lock().unwrap().pop().unwrap();
        assert!(
            answer.contains("answer") && request.contains(expected),
            "{answer} {request}"
        );
        assert!(
            request.contains("proxy-authorization: basic bwu6chc=") && !request.contains("theirs"),
            "{request}"
        );
    }
    for (network, start, status) in [
        (Network::Public, "CONNECT unknown.test:443", "502"),
        (listed(), "CONNECT other.test:443", "502"),
        (listed(), "CONNECT inner.test:443", "403"),
        (Network::allow(["a.test"]), "CONNECT outer.test:443", "403"),
    ] {
        assert_eq!(&ask(network, &upstream, start).await.0[9..12], status, "{start}");
    }
    assert!(log.lock().unwrap().is_empty());
}

#[tokio::test]
async fn one_connection_holds_one_server_at_a_time() {
    let (idle, (port, _)) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), server().await);
    let host = Host {
        network: Network::allow(["127.0.0.1"]),
        upstream: String::new(),
        looked_up: Log::default(),
    };
    let (proxy, (near, far), (closed, mut closings)) = (
        Proxy::new(host, None),
        tokio::io::duplex(4096),
        tokio::sync::mpsc::unbounded_channel(),
    );
    proxy.observe(Arc::new(move |activity| {
        if let sandkit_core::record::Activity::Closed { port, .. } = activity {
            closed.send(port).ok();
        }
    }));
    tokio::spawn(async move { proxy.serve_http(far).await });
    let (mut near, first) = (BufReader::new(near), idle.local_addr().unwrap());
    near.write_all(format!("GET http://{first}/ HTTP/1.1\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut held = BufReader::new(idle.accept().await.unwrap().0);
    held.read_line(&mut String::new()).await.unwrap();
    held.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    near.read_line(&mut String::new()).await.unwrap();
    near.write_all(format!("GET http://127.0.0.1:{port}/ HTTP/1.1\r\n\r\n").as_bytes())
        .await
        .unwrap();
    assert_eq!(closings.recv().await, Some(first.port()));
}
