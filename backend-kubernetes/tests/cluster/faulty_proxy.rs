//! Stands between a client and the lab's API server, to cut and stall their connections.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::broadcast;

#[derive(Clone, Copy)]
pub(crate) enum Fault {
    Cut,
    /// Neither side hears anything more.
    Stall,
}

pub(crate) struct FaultyProxy {
    kubeconfig: tempfile::NamedTempFile,
    faults: broadcast::Sender<Fault>,
    pub(crate) is_shut: AtomicBool,
    pub(crate) connections: AtomicUsize,
}

impl FaultyProxy {
    pub(crate) async fn open() -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (kubeconfig, usual) = (
            tempfile::NamedTempFile::new().unwrap(),
            std::env::var("KUBECONFIG").unwrap(),
        );
        let address = listener.local_addr().unwrap().to_string();
        std::fs::write(
            &kubeconfig,
            std::fs::read_to_string(usual)
                .unwrap()
                .replace("127.0.0.1:6443", &address),
        )
        .unwrap();
        let proxy = Arc::new(Self {
            kubeconfig,
            faults: broadcast::Sender::new(4),
            is_shut: false.into(),
            connections: 0.into(),
        });
        let shared = Arc::clone(&proxy);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                if !shared.is_shut.load(SeqCst) {
                    shared.connections.fetch_add(1, SeqCst);
                    tokio::spawn(carry(client, shared.faults.subscribe()));
                }
            }
        });
        proxy
    }

    pub(crate) fn setting(&self) -> String {
        format!("kubeconfig={}", self.kubeconfig.path().display())
    }

    /// On every connection that is open.
    pub(crate) fn inject(&self, fault: Fault) {
        self.faults.send(fault).ok();
    }
}

async fn carry(mut client: TcpStream, mut faults: broadcast::Receiver<Fault>) {
    let mut server = TcpStream::connect("127.0.0.1:6443").await.unwrap();
    let fault = tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
        fault = faults.recv() => fault,
    };
    if let Ok(Fault::Stall) = fault {
        std::future::pending().await
    }
}
