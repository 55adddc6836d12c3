//! A real registry on loopback, with a password, and a relay that injects faults in front of it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use base64::Engine;

use super::Machine;

pub(crate) const PASSWORD: &str = "opensesame";
const HTPASSWD: &str = "tester:$2b$04$vZEedNK49Tm7o0Zgsz2NueU41caaun.sPraRhcQUocHGqv.ZRYHs6";

pub(crate) struct Registry {
    server: Child,
    pub(crate) address: String,
    pub(crate) files: Machine,
}

impl Registry {
    pub(crate) fn start() -> Self {
        let files = Machine::new();
        files.write("htpasswd", HTPASSWD);
        let auth = serde_json::json!({ "htpasswd": { "realm": "test", "path": files.path("htpasswd") } });
        Self::start_with_auth(files, auth)
    }

    /// `auth` is that section of the registry's configuration.
    pub(crate) fn start_with_auth(files: Machine, auth: serde_json::Value) -> Self {
        let free_port = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = free_port.local_addr().unwrap().to_string();
        drop(free_port);
        let config = serde_json::json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": files.path("data") } },
            "auth": auth,
            "http": { "addr": address },
        });
        files.write("config.yml", config.to_string());
        let program = std::env::var("SANDKIT_TEST_REGISTRY").expect("run scripts/test");
        let log = std::fs::File::create(files.path("access.log")).unwrap();
        let server = Command::new(program)
            .arg("serve")
            .arg(files.path("config.yml"))
            .stdout(log)
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let listening = |_| {
            TcpStream::connect(&address)
                .inspect_err(|_| std::thread::sleep(std::time::Duration::from_millis(50)))
                .is_ok()
        };
        assert!((0..600).any(listening), "the registry did not start");
        Self { server, address, files }
    }

    /// How many times a blob has been sent.
    pub(crate) fn blob_downloads(&self) -> usize {
        self.files
            .read("access.log")
            .lines()
            .filter(|line| line.contains("\"GET ") && line.contains("/blobs/") && line.contains("\" 200 "))
            .count()
    }

    /// The address of a relay. It answers 429 to the first `busy` requests for a manifest, and
    /// passes at most `cut_after` bytes back on each connection.
    pub(crate) fn faulty(&self, mut busy: usize, cut_after: u64) -> String {
        let (listener, real) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.address.clone());
        let address = listener.local_addr().unwrap().to_string();
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let mut reader = BufReader::new(client.try_clone().unwrap());
                // Anything else is a TLS greeting.
                if !reader
                    .fill_buf()
                    .is_ok_and(|start| start.starts_with(b"GET") || start.starts_with(b"HEAD"))
                {
                    continue;
                }
                let head: Vec<_> = reader
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .collect();
                if busy > 0 && head[0].contains("/manifests/") {
                    busy -= 1;
                    let body = r#"{"errors": [{"code": "TOOMANYREQUESTS", "message": "slow down"}]}"#;
                    write!(
                        client,
                        "HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                        body.len()
                    )
                    .ok();
                    continue;
                }
                let mut registry = TcpStream::connect(&real).unwrap();
                write!(registry, "{}\r\nConnection: close\r\n\r\n", head.join("\r\n")).unwrap();
                std::io::copy(&mut registry.take(cut_after), &mut client).ok();
                client.shutdown(Shutdown::Both).ok();
            }
        });
        address
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.server.kill().unwrap();
        self.server.wait().unwrap();
    }
}

/// What `docker login` would leave.
pub(crate) fn log_in(machine: &Machine, address: &str, password: &str) {
    let auth = base64::prelude::BASE64_STANDARD.encode(format!("tester:{password}"));
    machine.write(
        "docker/config.json",
        serde_json::json!({ "auths": { address: { "auth": auth } } }).to_string(),
    );
}
