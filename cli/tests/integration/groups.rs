//! Groups, the router and `expose --listen`, from the command line.

use std::collections::BTreeSet;

use crate::common::{BACKENDS, Exposed, Machine, host, json, test_image, wait_until};

const SERVE_OWN_NAME: &str = "uname -n >name; python3 -m http.server 80 >/dev/null 2>&1 &
    until curl -sf --noproxy '*' localhost/name; do sleep 0.1; done";

/// The pids of the routers that run from the machine's home.
fn routers(machine: &Machine) -> Vec<String> {
    let found = host(
        machine,
        r#"pgrep -f "^$SANDKIT_HOME/cache/guest/sandkit-router" || true"#,
    );
    found.lines().map(String::from).collect()
}

#[test]
fn a_group_spans_the_local_backends_and_goes_down_as_one() {
    let machine = Machine::new();
    let image = test_image();
    let outsider = machine.create("");
    let members = BACKENDS.map(|backend| {
        let id = machine.create(&format!(
            "--backend {backend} --image {image} --group shop --hostname {backend}"
        ));
        machine.ok(&format!("exec {id}"), Some(SERVE_OWN_NAME));
        id
    });
    let fetch_all = format!("for name in {}; do curl -sS $name/name; done", BACKENDS.join(" "));
    for id in &members {
        assert_eq!(
            machine.ok(&format!("exec {id}"), Some(&fetch_all)),
            BACKENDS.join("\n") + "\n",
            "{id}"
        );
    }
    assert!(
        machine
            .failure("create --group shop --hostname docker")
            .contains("has a member named `docker`")
    );
    assert!(machine.failure("create --hostname docker").contains("set `group` too"));

    let listed = machine.ok("ls --quiet --group shop", None);
    assert_eq!(
        BTreeSet::from_iter(listed.lines()),
        members.iter().map(String::as_str).collect()
    );
    assert!(machine.ok("ls --group shop", None).contains("gvisor@shop"));
    assert_eq!(
        json(machine.ok("ls --json --group shop", None))[0]["hostname"],
        "bubblewrap"
    );
    assert_eq!(routers(&machine).len(), 3);

    let mixed = format!("create --backend docker?channel=engine --image {image} --group shop");
    assert!(machine.failure(&mixed).contains("the same `channel` setting"));
    assert_eq!(Machine::new().ok("ls --quiet --group shop", None), "");

    machine.ok("down shop", None);
    assert_eq!(machine.listed(), outsider + "\n");
    assert_eq!(
        host(&machine, "find home/state/groups-v1 home/state/docker -mindepth 1"),
        ""
    );
    wait_until("the routers to exit", || routers(&machine).is_empty());
    assert!(String::from_utf8_lossy(&machine.run("down shop", None).stderr).contains("has no member"));
}

#[test]
fn the_next_client_replaces_a_router_that_was_killed_and_no_router_outlives_its_sandbox() {
    let machine = Machine::new();
    let web = machine.create("--group shop --hostname web");
    machine.ok(&format!("exec {web}"), Some(SERVE_OWN_NAME));
    let client = machine.create("--group shop");
    host(&machine, &format!("kill -KILL {}", routers(&machine).join(" ")));
    wait_until("the routers to die", || routers(&machine).is_empty());
    assert_eq!(
        machine.ok(&format!("exec {client}"), Some("curl -sS web/name")),
        "web\n"
    );
    wait_until("the record", || {
        machine.ok(&format!("log {client}"), None).contains("web:80")
    });

    host(
        &machine,
        r#"pkill -KILL -f "^$SANDKIT_HOME/cache/guest/sandkit-guest-[0-9a-f]* keeper""#,
    );
    wait_until("the router to exit", || routers(&machine).is_empty());
    wait_until("gc to empty the registry", || {
        machine.ok("gc", None);
        host(&machine, "ls home/state/groups-v1").is_empty()
    });
}

#[test]
fn a_preview_keeps_its_address_across_a_restart() {
    let machine = Machine::new();
    let id = machine.create("");
    machine.ok(&format!("exec {id}"), Some(SERVE_OWN_NAME));
    let port = Exposed::start(&machine, &format!("{id} 80")).port;
    for address in [
        port.to_string(),
        format!("localhost:{port}"),
        format!("127.0.0.1:{port}"),
    ] {
        let exposed = Exposed::start(&machine, &format!("{id} 80 --listen {address}"));
        assert_eq!(exposed.port, port);
        assert_eq!(
            host(&machine, &format!("curl -sS --noproxy '*' 127.0.0.1:{port}/name")),
            "sandbox\n"
        );
        assert!(
            machine
                .failure(&format!("expose {id} 80 --listen {address}"))
                .contains("it is in use")
        );
    }
    assert!(
        machine
            .failure(&format!("expose {id} 80 --listen somewhere"))
            .contains("127.0.0.1:8080")
    );
}
