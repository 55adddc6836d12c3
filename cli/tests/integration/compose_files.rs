//! How compose files are read: variables, includes, overrides, refusals, limits, and what a stranger's file can reach.

use crate::common::busybox::{BASE_IMAGE, machine_with_base_image};
use crate::common::project::Project;
use crate::common::{Machine, host};

#[test]
fn a_key_that_cannot_be_honoured_is_refused_by_name_with_its_line() {
    let machine = Machine::new();
    machine.write("outside/Dockerfile", "FROM scratch");
    host(
        &machine,
        "mkdir shop; ln -s ../outside shop/link; ln -s ../outside/Dockerfile shop/Dockerfile",
    );
    let outside = "is outside the compose file's folder";
    for (key, cause) in [
        ("privileged: true", "`privileged` is not supported"),
        ("cap_add: [SYS_ADMIN]", "`SYS_ADMIN` in `cap_add` is not supported"),
        (
            "security_opt: [seccomp=unconfined]",
            "in `security_opt` is not supported",
        ),
        ("network_mode: host", "`host` in `network_mode` is not supported"),
        ("pid: host", "`pid` is not supported"),
        (
            "deploy: {resources: {reservations: {devices: [{}]}}}",
            "`deploy.resources.reservations.devices` is not",
        ),
        ("enviroment: {A: b}", "`enviroment` is not supported"),
        ("ports: ['53:53/udp']", "`udp` in `ports` is not supported"),
        ("mem_limit: lots", "`mem_limit` must be a size"),
        ("depends_on: [nobody]", "depends on `nobody`"),
        ("networks: [nowhere]", "the network `nowhere` is not among"),
        ("volumes: ['data:/data']", "the volume `data` is not among"),
        ("command: ${NEEDED:?set it}", "the variable NEEDED is required: set it"),
        ("image: twice", "the key `image` is there twice"),
        ("volumes: ['/etc:/host']", outside),
        ("volumes: ['~/.ssh:/host']", outside),
        ("volumes: ['./missing/../../outside:/host']", outside),
        ("volumes: [{type: bind, source: link, target: /host}]", outside),
        ("env_file: ../outside/Dockerfile", outside),
        ("build: link", outside),
        ("build: .", "is a link that leads out"),
        ("build: {context: ., dockerfile: ../outside/Dockerfile}", outside),
    ] {
        machine.write(
            "shop/compose.yaml",
            format!("services:\n  app:\n    image: localhost:1/app\n    {key}\n"),
        );
        let error = machine.failure("up -f shop");
        assert!(
            error.contains("shop/compose.yaml:4: ") && error.contains(cause),
            "{error}"
        );
        if key == "build: link" {
            assert_eq!(machine.ok("up -f shop --check --allow-path outside", None), "app\n");
        }
    }
    for (text, cause) in [
        ("include: [../outside/compose.yaml]", outside),
        ("include: [compose.yaml]", "leads back"),
        ("services: {app: {image: /etc}}", "is not the name of an image"),
        (
            "services: {a: {image: 'localhost:1/a', depends_on: [a]}}",
            "has a cycle",
        ),
        (
            "{services: {a: {image: 'localhost:1/a', volumes: ['v:/v']}}, volumes: {v: {driver_opts: {device: /}}}}",
            "driver_opts",
        ),
        (
            "{services: {a: {image: 'localhost:1/a', volumes: ['v:/v']}}, volumes: {v: {name: pip}}}",
            "--allow-volume pip",
        ),
        ("services: [", "not valid YAML"),
        ("", "the file is empty"),
    ] {
        machine.write("shop/compose.yaml", text);
        let error = machine.failure("up -f shop");
        assert!(error.contains("shop/compose.yaml:") && error.contains(cause), "{error}");
    }
}

#[test]
fn files_that_expand_without_bound_are_refused() {
    let machine = Machine::new();
    let levels = |line: fn(usize, usize) -> String| String::from_iter((1..40).map(|level| line(level, level - 1)));
    let lists = levels(|level, below| format!("x-{level}: &l{level} [*l{below}, *l{below}, *l{below}]\n"));
    let merges = levels(|level, below| format!("x-{level}: &l{level} {{<<: [*l{below}, *l{below}]}}\n"));
    for (text, cause) in [
        (format!("x-0: &l0 [a]\n{lists}"), "expands to over 8MiB"),
        (format!("x-0: &l0 {{a: b}}\n{merges}"), "expands to over 8MiB"),
        (
            format!("x: {}", "[".repeat(100)) + &"]".repeat(100),
            "nests over 64 deep",
        ),
        ("#".repeat(2 << 20), "over the limit of 1MiB"),
    ] {
        machine.write("compose.yaml", text);
        let error = machine.failure("up --group g");
        assert!(error.contains(cause), "{error}");
    }
    machine.write(".env", format!("A=a\n{}", "A=$A$A\n".repeat(60)));
    assert!(
        machine
            .failure("up --group g")
            .contains("the variables expand to over 8MiB")
    );
}

#[test]
fn variables_includes_overrides_and_builds_combine_in_files_as_people_save_them() {
    let machine = machine_with_base_image();
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let main = "Version: '3.8'
include: [{path: db/compose.yml}]
Services:
  app:
    Build: {context: ., args: [FROM_FILE]}
    image: ${BASE}
    env_file: app.env
    environment:
      - FROM_FILE=$FROM_FILE
      - PASSED
      - HOME_OF_HOST=${SANDKIT_HOME:-unseen}
      - SANDKIT_BACKEND
      - DOLLAR=$$1
      - OVERRIDDEN=no
    x-anything: ${IGNORED:?never read}
    depends_on: [db]
";
    machine.write("My Shop/Docker-Compose.YML", windows(main));
    machine.write(
        "My Shop/docker-compose.override.yml",
        "services: {app: {environment: {OVERRIDDEN: yes}}}",
    );
    machine.write(
        "My Shop/.env",
        windows(&format!("BASE={BASE_IMAGE}\nFROM_FILE=\"é b\"\nPASSED=loses\n")),
    );
    machine.write("My Shop/app.env", windows("ONLY_HERE=1\nOVERRIDDEN=file\n"));
    machine.write(
        "My Shop/Dockerfile",
        format!("FROM {BASE_IMAGE}\nARG FROM_FILE\nRUN echo $FROM_FILE >/built\nCMD sleep 1000"),
    );
    machine.write(
        "My Shop/db/compose.yml",
        "services:\n  db: {build: ., environment: [OWN, PASSED]}",
    );
    machine.write("My Shop/db/Dockerfile", format!("FROM {BASE_IMAGE}\nCMD sleep 1000"));
    machine.write("My Shop/db/.env", "OWN=included\n");
    std::os::unix::fs::symlink("My Shop", machine.path("link")).unwrap();

    let project = Project::up(&machine, "-f link --env PASSED=wins");
    assert_eq!(project.group, "myshop");
    assert!(
        project.notes.contains("the variable SANDKIT_BACKEND has no value"),
        "{}",
        project.notes
    );
    let script =
        "cat /built; echo $FROM_FILE $PASSED $HOME_OF_HOST ${SANDKIT_BACKEND-unset} $DOLLAR $OVERRIDDEN $ONLY_HERE";
    assert_eq!(project.exec("app", script), "é b\né b wins unseen unset $1 yes 1\n");
    assert_eq!(project.exec("db", "echo $OWN $PASSED"), "included wins\n");
    // The file named the base as its `image`, and did not get to replace it.
    machine.ok(&format!("run --image {BASE_IMAGE}"), Some("test ! -e /built"));
}

#[test]
fn a_service_builds_on_another_and_its_command_keeps_every_word() {
    let machine = machine_with_base_image();
    machine.write(
        "lower/Dockerfile",
        format!("FROM {BASE_IMAGE}\nRUN echo lower >/origin"),
    );
    machine.write(
        "upper/Dockerfile",
        "FROM localhost:1/lower\nENTRYPOINT [\"sh\", \"-c\", \"echo $(cat /origin) $0 $@\"]",
    );
    let text = "services:
  lower: {build: lower, image: 'localhost:1/lower'}
  x-ray: {build: upper, depends_on: [lower], command: 'one #two three'}";
    machine.write("compose.yaml", text);
    let project = Project::up(&machine, "--group g");
    assert_eq!(
        machine.ok(&format!("log {} --entrypoint", project.ids["x-ray"]), None),
        "lower one #two three\n"
    );
}
