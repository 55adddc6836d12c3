//! Connections to a server inside the sandbox.

use sandkit_core::ErrorKind;
use sandkit_core::driver::{DialRequest, SandboxDriver};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::sandbox::{TestSandbox, binary_data, command, patiently, read_until};

/// Answers only after the client's end of file, with what it got.
const ECHO_SERVER: &str = r#"
    my $listener = IO::Socket::INET->new(LocalAddr => $ARGV[0], LocalPort => 8080, Listen => 1) or die $!;
    syswrite STDOUT, "ready";
    my $client = $listener->accept;
    local $/;
    print $client scalar <$client>;
"#;

#[tokio::test]
async fn a_connection_carries_any_bytes_and_a_half_close() {
    // The second address is found only through /proc/net/tcp.
    for address in ["127.0.0.1", "127.0.0.9"] {
        let sandbox = TestSandbox::new().await;
        let server = command(&["perl", "-MIO::Socket::INET", "-e", ECHO_SERVER, address]);
        let mut server = sandbox.start(server).await;
        read_until(&mut server.events, "ready").await;

        let mut connection = sandbox.driver.dial(DialRequest::new(8080)).await.unwrap().stream;
        patiently(connection.write_all(&binary_data(500_000))).await.unwrap();
        connection.shutdown().await.unwrap();
        let mut answer = Vec::new();
        patiently(connection.read_to_end(&mut answer)).await.unwrap();
        assert!(answer == binary_data(500_000), "{address}");
    }
}

#[tokio::test]
async fn a_port_with_no_server_is_closed() {
    let sandbox = TestSandbox::new().await;
    let dialled = sandbox.driver.dial(DialRequest::new(8080)).await;
    assert_eq!(dialled.unwrap_err().kind(), ErrorKind::PortClosed);
}
