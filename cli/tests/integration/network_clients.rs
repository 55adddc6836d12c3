//! Real programs that know no proxy, against real servers. Every server is on the host's loopback, or is a member.

use std::io::{Read, Write};
use std::net::TcpListener;

use crate::common::index::Index;
use crate::common::ordinary_user::{Ids, ordinary_machine, without_root};
use crate::common::{Exposed, Machine, provided, wait_until};

const SERVERS: &str = include_str!("../egress/servers.sh");
const CLIENTS: &str = include_str!("../egress/clients.sh");
const EVERY_CLIENT: &str = "socket\npsql\ngit\njava\nnode\napt\n";

/// An HTTP server, PostgreSQL and sshd, each on a port of the host's loopback.
struct Servers {
    index: Index,
    postgresql: Exposed,
    ssh: Exposed,
}

impl Servers {
    fn expose(machine: &Machine, sandbox: &str) -> Self {
        Self {
            index: Index::start(machine, &[]),
            postgresql: Exposed::start(machine, &format!("{sandbox} 5432")),
            ssh: Exposed::start(machine, &format!("{sandbox} 22")),
        }
    }

    fn ports(&self) -> [u16; 3] {
        [self.index.port, self.postgresql.port, self.ssh.port]
    }
}

/// One test, so that the large image is unpacked as seldom as possible.
#[test]
fn real_clients_reach_only_what_is_allowed() {
    let image = provided("SANDKIT_TEST_PROGRAMS_IMAGE");
    let machine = Machine::new();
    let group = format!("clients-{}", std::process::id());
    let db = machine.create(&format!("--image {image} --group {group} --hostname db"));
    let key = machine.ok(&format!("exec {db}"), Some(SERVERS));
    let allowed = Servers::expose(&machine, &db);
    let other = Servers::expose(&machine, &db);

    let rules = allowed
        .ports()
        .map(|port| format!("--allow 127.0.0.1:{port}"))
        .join(" ");
    let [allowed_ports, other_ports] =
        [&allowed, &other].map(|servers| servers.ports().map(|port| port.to_string()).join(" "));
    let script = format!(
        "export KEY='{key}'; cat >/tmp/clients <<'SCRIPT'\n{CLIENTS}SCRIPT
        sh /tmp/clients {allowed_ports}; echo other:; sh /tmp/clients {other_ports}"
    );
    let expected = format!("{EVERY_CLIENT}other:\n");
    let is_root = rustix::process::getuid().is_root();
    // Only on Docker can an ordinary user gain root. Root's own sudo still clears the variables.
    let mut backends = vec!["bubblewrap", "docker --user user --allow-privilege-escalation"];
    if is_root {
        backends.push("gvisor");
    }
    let become_sudoer = "echo 'user ALL=NOPASSWD: ALL' >/etc/sudoers.d/user";
    for backend in backends {
        let id = machine.create(&format!("--image {image} {rules} --backend {backend}"));
        machine.ok(&format!("exec --user root {id}"), Some(become_sudoer));
        let output = machine.run(&format!("exec {id}"), Some(&script));
        assert_eq!(
            String::from_utf8_lossy(&output.stdout),
            expected,
            "{backend}: {output:?}"
        );
        machine.ok(&format!("rm {id}"), None);
    }

    a_download_in_tmux_outlives_its_exec(&machine, &image);
    only_members_reach_postgresql(&machine, &image, &group);

    if is_root {
        let ordinary = ordinary_machine(&image);
        let command = ordinary.command(&format!("run --image image.tar {rules}"), Some(&script));
        let output = without_root(&ordinary, command, Ids::Subordinate);
        assert_eq!(String::from_utf8_lossy(&output.stdout), expected, "{output:?}");
    }
}

fn a_download_in_tmux_outlives_its_exec(machine: &Machine, image: &str) {
    const SIZE: usize = 3_000_000;

    for backend in ["bubblewrap", "docker"] {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        server.set_nonblocking(true).unwrap();
        let port = server.local_addr().unwrap().port();
        machine.write(&format!("{backend}/placeholder"), "");
        let mount = format!("--mount {backend}:/signal");
        let id = machine.create(&format!(
            "--backend {backend} --image {image} --allow 127.0.0.1:{port} {mount}"
        ));
        let download = format!("until [ -e /signal/go ]; do sleep 0.1; done; curl -o got host.sandkit.internal:{port}");
        machine.ok(
            &format!("exec {id}"),
            Some(&format!("tmux new-session -d '{download}'")),
        );

        // No client is connected from here to the last `exec`.
        machine.write(&format!("{backend}/go"), "");
        let mut accepted = None;
        wait_until("the download to start", || {
            accepted = server.accept().ok();
            accepted.is_some()
        });
        let (mut client, _) = accepted.unwrap();
        assert!(client.read(&mut [0; 1000]).unwrap() > 0);
        let response = [b"HTTP/1.0 200 OK\r\n\r\n", &[0; SIZE][..]].concat();
        client.write_all(&response).unwrap();
        drop(client);
        let closed = format!(r#""received":{}"#, response.len());
        wait_until("the record", || {
            machine.ok(&format!("log --json {id}"), None).contains(&closed)
        });
        let size = || machine.ok(&format!("exec {id}"), Some("wc -c <got"));
        wait_until("the whole file", || size() == format!("{SIZE}\n"));
    }
}

/// `db`, on bubblewrap, is a member of `group`.
fn only_members_reach_postgresql(machine: &Machine, image: &str, group: &str) {
    let query = "psql -h db -U postgres -Atc 'select 6 * 7'";
    let app = machine.create(&format!(
        "--backend docker --image {image} --group {group} --hostname app"
    ));
    assert_eq!(machine.ok(&format!("exec {app}"), Some(query)), "42\n");
    let outsider = machine.run(&format!("run --image {image} --group other-{group}"), Some(query));
    assert!(
        String::from_utf8_lossy(&outsider.stderr).contains("could not translate host name"),
        "{outsider:?}"
    );
}
