//! The ways in which a kubeconfig reaches its cluster and logs in.

use std::sync::{Arc, OnceLock};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::http::{Request, serve};
use crate::{failure, open, version};

/// Set for the second run of the test of OIDC, to the file that its process trusts.
const TRUSTED_FILE_VARIABLE: &str = "SANDKIT_TEST_TRUSTED_FILE";

#[tokio::test]
async fn a_socks_proxy_is_used() {
    let server = serve(None, |_: &Request| version()).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let (mut client, _) = listener.accept().await.unwrap();
        // The greeting offers one method, which is no login. The request names an IPv4 address and a port.
        client.read_exact(&mut [0; 3]).await.unwrap();
        client.write_all(&[5, 0]).await.unwrap();
        let mut request = [0; 10];
        client.read_exact(&mut request).await.unwrap();
        assert_eq!(request, [5, 1, 0, 1, 127, 0, 0, 1, 0, 1]);
        client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.unwrap();
        let mut server = TcpStream::connect(server).await.unwrap();
        tokio::io::copy_bidirectional(&mut client, &mut server).await.ok();
    });
    // Nothing listens on this port, so only the proxy leads to the server.
    let cluster = json!({"server": "http://127.0.0.1:1", "proxy-url": format!("socks5://{proxy}")});
    let backend = open(cluster, json!({}), "").await.unwrap();
    assert!(backend.details()["cluster"].contains("v1.34.0"));
}

fn token_expiring_at(seconds: u64) -> String {
    let claims = BASE64_URL_SAFE_NO_PAD.encode(json!({"exp": seconds}).to_string());
    format!("header.{claims}.signature")
}

/// Makes a certificate for the loopback, and writes it to the file `trusted`.
fn tls_acceptor(trusted: &str) -> TlsAcceptor {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(trusted, identity.cert.pem()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into());
    Arc::new(config.unwrap()).into()
}

#[tokio::test]
async fn an_expired_oidc_token_is_refreshed() {
    let Ok(trusted) = std::env::var(TRUSTED_FILE_VARIABLE) else {
        // The identity provider is checked against the system's certificates, which only the environment can replace.
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut again = tokio::process::Command::new(std::env::current_exe().unwrap());
        again.arg("an_expired_oidc_token_is_refreshed");
        again
            .env(TRUSTED_FILE_VARIABLE, file.path())
            .env("SSL_CERT_FILE", file.path());
        let output = again.output().await.unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    };
    let fresh_token = || token_expiring_at(u32::MAX.into());
    let issuer = Arc::new(OnceLock::<String>::new());
    let own_url = Arc::clone(&issuer);
    let provider = serve(Some(tls_acceptor(&trusted)), move |request: &Request| {
        if request.body.contains("refresh_token=lasting") {
            return (200, json!({"id_token": fresh_token()}));
        }
        (
            200,
            json!({"token_endpoint": format!("{}/token", own_url.get().unwrap())}),
        )
    });
    issuer.set(format!("https://{}", provider.await)).unwrap();
    let server = serve(None, move |request: &Request| {
        if request.head.contains(&fresh_token()) {
            version()
        } else {
            failure(401, "Unauthorized")
        }
    });

    let config = json!({
        "idp-issuer-url": issuer.get(),
        "client-id": "client",
        "client-secret": "secret",
        "id-token": token_expiring_at(1),
        "refresh-token": "lasting",
    });
    let cluster = json!({"server": format!("http://{}", server.await)});
    let backend = open(
        cluster,
        json!({"auth-provider": {"name": "oidc", "config": config}}),
        "",
    )
    .await
    .unwrap();
    assert!(backend.details()["cluster"].contains("v1.34.0"));
}
