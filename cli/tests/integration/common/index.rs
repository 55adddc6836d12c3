//! A server on the host's loopback that is a git remote, a Python index and an apt repository.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use super::{Machine, test_image};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/egress");
pub(crate) const TOKEN: &str = "the-real-value";

pub(crate) struct Index {
    server: Child,
    pub(crate) port: u16,
}

impl Index {
    pub(crate) fn start(machine: &Machine, args: &[&str]) -> Self {
        let publish = format!(
            "run --image {} --copy-in {FOLDER}:/tmp --copy-out .:served -- sh /tmp/publish.sh",
            test_image()
        );
        machine.ok(&publish, None);
        let mut command = Command::new("/usr/bin/python3");
        command
            .arg(format!("{FOLDER}/index.py"))
            .args(args)
            .current_dir(machine.path("served"))
            .env("TOKEN", TOKEN);
        let mut server = command.stdout(Stdio::piped()).spawn().unwrap();
        let port = BufReader::new(server.stdout.take().unwrap())
            .lines()
            .next()
            .unwrap()
            .unwrap()
            .parse()
            .unwrap();
        Self { server, port }
    }
}

impl Drop for Index {
    fn drop(&mut self) {
        self.server.kill().and_then(|()| self.server.wait()).unwrap();
    }
}
