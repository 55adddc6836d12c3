//! `up` and `down` on small services: order, networks, mounts, limits, failures and ports.

use std::io::Read;
use std::net::TcpStream;

use crate::common::busybox::{BASE_IMAGE, machine_with_base_image};
use crate::common::project::Project;
use crate::common::{BACKENDS, Machine, json, wait_until};

/// Every service can merge `*idle` or `*server` in.
fn write_compose(machine: &Machine, body: &str) {
    let anchors = format!(
        "x-idle: &idle {{image: '{BASE_IMAGE}', command: sleep 1000}}
x-server: &server
  <<: *idle
  command: nc -ll -p 80 -e hostname
  healthcheck: {{test: nc localhost 80 </dev/null, interval: 1s, retries: 60}}"
    );
    machine.write("shop/compose.yaml", format!("{anchors}\n{body}"));
}

#[test]
fn services_start_in_order_and_stop_in_reverse_and_volumes_last_until_deleted() {
    let machine = machine_with_base_image();
    let log = |word| format!("echo {word} >>/log/order");
    let service = |name: &str, start: String| {
        let script = format!(
            "trap '{}; exit' INT TERM; {start}; while sleep 0.1; do :; done",
            log(format!("{name}-stops"))
        );
        format!("  {name}:\n    <<: *idle\n    volumes: [log:/log]\n    command: [sh, -c, \"{script}\"]\n")
    };
    let db = service("db", format!("sleep 0.3; {}; touch /tmp/ready", log("db".into())));
    let app = service("app", log("app".into()));
    let body = format!(
        "services:
{db}    healthcheck: {{test: [CMD, test, -e, /tmp/ready], interval: 1s, retries: 60}}
    stop_signal: SIGINT
  migrate:
    <<: *idle
    volumes: [log:/log]
    command: sh -c 'sleep 0.2; echo migrate >>/log/order'
    depends_on: {{db: {{condition: service_healthy}}}}
{app}    depends_on: {{migrate: {{condition: service_completed_successfully}}}}
  debug: {{<<: *idle, profiles: [debug], privileged: true}}
volumes: {{log: }}"
    );
    write_compose(&machine, &body);
    let project = Project::up(&machine, "-f shop/compose.yaml");
    assert_eq!((project.group.as_str(), project.ids.len()), ("shop", 3));
    wait_until("the app's start", || {
        project.exec("app", "cat /log/order") == "db\nmigrate\napp\n"
    });
    assert!(machine.failure("up -f shop").contains("is up already"));
    drop(project);
    assert_eq!(machine.sandbox_folders(), 0);
    let order = machine.ok("run --volume shop_log:/log", Some("cat /log/order"));
    assert_eq!(order, "db\nmigrate\napp\napp-stops\ndb-stops\n");

    machine.write("thief/compose.yaml", machine.read("shop/compose.yaml") + "\nname: shop");
    assert!(machine.failure("up -f thief").contains("--allow-volume shop_log"));
    machine.write(
        "thief/compose.yaml",
        format!("{{name: shop, services: {{a: {{image: '{BASE_IMAGE}'}}}}}}"),
    );
    assert!(
        machine
            .failure("up -f thief")
            .contains("of a project in another folder")
    );
    machine.ok("down shop --volumes", None);
    assert_eq!(machine.ok("volumes --json", None), "[]\n");
}

#[test]
fn networks_keep_services_apart_and_each_key_takes_effect_on_every_backend() {
    let machine = machine_with_base_image();
    let outside = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = outside.local_addr().unwrap().port();
    std::thread::spawn(move || {
        outside
            .incoming()
            .for_each(|client| drop(std::io::Write::write_all(&mut client.unwrap(), b"outside\n")))
    });
    machine.write("shop/site/page", "mounted\n");
    let body = "services:
  web:
    <<: *server
    networks: [front, back]
    links: ['Data_Base:linked']
    extra_hosts: ['the-host.test:host-gateway', 'fixed.test:127.0.0.1']
    volumes: ['./site:/site:ro', ./made:/made, /site-cache]
    tmpfs: ['/scratch:size=1m,mode=750']
    shm_size: 2mb
    user: app
    working_dir: /data
    environment: {FROM_BASE: changed, NUMBER: 1.50}
  Data_Base:
    <<: *server
    hostname: primary
    container_name: db-container
    networks: {back: {aliases: [db.internal]}}
  client: {<<: *idle, networks: [front]}
  loner: {<<: *idle, network_mode: none}
networks: {front: , back: {internal: true}}";
    write_compose(&machine, body);
    for backend in BACKENDS {
        let group = format!("keys-{backend}-{}", std::process::id());
        let project = Project::up(
            &machine,
            &format!("--backend {backend} -f shop --group {group} --allow host.sandkit.internal:{port}"),
        );
        let reach = |from: &str, targets: &str| {
            let script = format!(
                "for to in {targets}; do nc ${{to%:*}} ${{to#*:}} </dev/null 2>/dev/null | grep . || echo none; done"
            );
            project.exec(from, &script).replace('\n', " ")
        };
        let outside = format!("host.sandkit.internal:{port}");
        let names = format!(
            "data_base:80 primary:80 db-container:80 db.internal:80 linked:80 fixed.test:80 the-host.test:{port}"
        );
        assert_eq!(
            reach("web", &names),
            format!("{}web outside ", "primary ".repeat(5)),
            "{backend}"
        );
        let all = format!("web:80 primary:80 {outside}");
        assert_eq!(reach("client", &all), "web none outside ", "{backend}");
        assert_eq!(reach("Data_Base", &all), "web primary none ", "{backend}");
        assert_eq!(reach("loner", &all), "none none none ", "{backend}");
        let script =
            "echo $(whoami) $PWD $FROM_BASE $NUMBER; cat /site/page; stat -c %a /scratch; ls -d /made /site-cache
            head -c 3000000 /dev/zero 2>/dev/null >/dev/shm/big || echo full";
        let expected = "app /data changed 1.50\nmounted\n750\n/made\n/site-cache\nfull\n";
        assert_eq!(project.exec("web", script), expected, "{backend}");
    }
    assert_eq!(machine.ok("volumes --json", None), "[]\n");
}

#[test]
fn limits_reach_the_sandbox() {
    let machine = machine_with_base_image();
    let body = "services:
  own: {<<: *idle, mem_limit: 0.25gb, cpus: 0.5}
  deployed: {<<: *idle, deploy: {resources: {limits: {memory: 64M, pids: 50}, reservations: {memory: 1M}}}}";
    write_compose(&machine, body);
    let project = Project::up(
        &machine,
        &format!("--backend docker -f shop --group limits-{}", std::process::id()),
    );
    assert!(
        project
            .notes
            .contains("`deploy.resources.reservations.memory` sets nothing aside")
    );
    let members = json(machine.ok(&format!("ls --json --group {}", project.group), None));
    let limits_of = |name: &str| {
        members
            .as_array()
            .unwrap()
            .iter()
            .find(|member| member["hostname"] == name)
            .unwrap()["limits"]
            .clone()
    };
    assert_eq!(
        (&limits_of("own")["memory"], &limits_of("own")["cpus"]),
        (&json((256 << 20).to_string()), &json("0.5"))
    );
    assert_eq!(
        (&limits_of("deployed")["memory"], &limits_of("deployed")["pids"]),
        (&json((64 << 20).to_string()), &json("50"))
    );
}

#[test]
fn a_failed_service_is_reported_with_its_log_and_nothing_is_left() {
    let machine = machine_with_base_image();
    for (keys, cause) in [
        (
            "command: sh -c 'echo bad config >&2; exit 3', healthcheck: {test: 'false'}",
            "exited with code 3",
        ),
        ("command: sh -c 'echo bad config; exit 3'", "exited with code 3"),
        (
            "command: sh -c 'echo bad config; exit 3', restart: always",
            "keeps exiting",
        ),
        (
            "command: sh -c 'echo bad config; sleep 1000', healthcheck: {test: 'false', interval: 100ms}",
            "is unhealthy",
        ),
    ] {
        write_compose(
            &machine,
            &format!("services:\n  good: *server\n  bad: {{<<: *idle, {keys}}}"),
        );
        let error = machine.failure("up -f shop");
        assert!(
            error.contains("compose.yaml:8: the service `bad`") && error.contains(cause),
            "{error}"
        );
        assert!(error.contains("| bad config"), "{error}");
        assert_eq!(machine.sandbox_folders(), 0);
    }
}

#[test]
fn a_port_is_published_on_the_loopback_until_down() {
    let machine = machine_with_base_image();
    write_compose(&machine, "services:\n  web: {<<: *server, ports: [80]}");
    let project = Project::up(&machine, "-f shop");
    let address = project
        .notes
        .lines()
        .find_map(|line| line.strip_prefix("sandkit: web:80 is at "))
        .unwrap()
        .to_owned();
    assert!(address.starts_with("127.0.0.1:"));
    let mut answer = String::new();
    TcpStream::connect(&address)
        .unwrap()
        .take(4)
        .read_to_string(&mut answer)
        .unwrap();
    assert_eq!(answer, "web\n");

    machine.write(
        "other/compose.yaml",
        machine
            .read("shop/compose.yaml")
            .replace("[80]", &format!("['{address}:80']")),
    );
    assert!(
        machine
            .failure("up -f other")
            .contains("compose.yaml:7: `ports`: cannot listen")
    );
    drop(Project::up(&machine, "-f other --no-ports"));
    drop(project);
    wait_until("the port to close", || TcpStream::connect(&address).is_err());
    assert_eq!(machine.sandbox_folders(), 0);
}
