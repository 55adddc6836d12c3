//! How the backend `modal` reaches its server: a list of servers, a proxy, and TLS.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustls::pki_types::PrivatePkcs8KeyDer;
use sandkit::{ErrorKind, Filter};
use sandkit_stand_ins::calls::failure;
use sandkit_stand_ins::hosted::ModalMock;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsAcceptor;

/// Copies between `client` and the mock server at `url`, until either closes.
async fn relay(mut client: impl AsyncRead + AsyncWrite + Unpin, url: &str) {
    let mut server = TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
    tokio::io::copy_bidirectional(&mut client, &mut server).await.ok();
}

#[tokio::test]
async fn a_server_that_cannot_be_reached_is_named_or_passed_over() {
    let mock = ModalMock::start().await;
    let not_listening = TcpSocket::new_v4().unwrap();
    not_listening.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let closed_url = format!("http://{}", not_listening.local_addr().unwrap());

    let backend = mock
        .client_with("", &[("MODAL_SERVER_URL", &closed_url)])
        .await
        .unwrap();
    let error = failure(backend.list(Filter::all())).await;
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.message().contains(&closed_url), "{error}");

    let both = format!("{closed_url},{}", mock.url);
    let backend = mock.client_with("", &[("MODAL_SERVER_URL", &both)]).await.unwrap();
    assert!(backend.list(Filter::all()).await.unwrap().is_empty());
}

#[tokio::test]
async fn a_proxy_is_used_unless_modals_setting_turns_it_off() {
    let mock = ModalMock::start().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy_url = format!("http://{}", listener.local_addr().unwrap());
    let tunnels = Arc::new(AtomicUsize::new(0));
    let proxy = async {
        let mut client = BufReader::new(listener.accept().await.unwrap().0);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(client.read_line(&mut head).await.unwrap(), 0);
        }
        assert!(head.starts_with(&mock.url.replace("http://", "CONNECT ")), "{head}");
        tunnels.fetch_add(1, Ordering::Relaxed);
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        relay(client, &mock.url).await;
    };
    let calls = async {
        for (is_disabled, expected_tunnels) in [("1", 0), ("0", 1)] {
            let variables = [("http_proxy", &*proxy_url), ("MODAL_DISABLE_API_PROXY", is_disabled)];
            let backend = mock.client_with("", &variables).await.unwrap();
            backend.list(Filter::all()).await.unwrap();
            assert_eq!(tunnels.load(Ordering::Relaxed), expected_tunnels);
        }
    };
    tokio::join!(proxy, calls);
}

#[tokio::test]
async fn tls_needs_a_certificate_that_the_system_or_modals_settings_trust() {
    let mock = ModalMock::start().await;
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = rustls::ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.unwrap().with_no_client_auth();
    let mut config = builder
        .with_single_cert(vec![identity.cert.der().clone()], key.into())
        .unwrap();
    config.alpn_protocols = vec![b"h2".into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let mock_url = mock.url.clone();
    tokio::spawn(async move {
        while let Ok((connection, _)) = listener.accept().await {
            let Ok(client) = acceptor.accept(connection).await else {
                continue;
            };
            assert_eq!(client.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
            let mock_url = mock_url.clone();
            tokio::spawn(async move { relay(client, &mock_url).await });
        }
    });

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ca.pem");
    let server = ("MODAL_SERVER_URL", &*url);
    let in_file = ("MODAL_EXTRA_CA_CERT_FILE", file.to_str().unwrap());
    let in_folder = ("MODAL_EXTRA_CA_CERT_DIR", folder.path().to_str().unwrap());
    for (trust, key) in [(in_file, "extra_ca_cert_file"), (in_folder, "extra_ca_cert_dir")] {
        let error = failure(mock.client_with("", &[server, trust])).await;
        assert!(
            error.kind() == ErrorKind::Unavailable && error.message().contains(key),
            "{error}"
        );
    }
    let distrustful = mock.client_with("", &[server]).await.unwrap();
    let error = failure(distrustful.list(Filter::all())).await;
    assert!(error.message().contains("certificate"), "{error}");
    assert!(mock.take_calls().is_empty());

    std::fs::write(&file, identity.cert.pem()).unwrap();
    for trust in [in_file, in_folder] {
        let backend = mock.client_with("", &[server, trust]).await.unwrap();
        assert!(backend.list(Filter::all()).await.unwrap().is_empty());
    }
}
