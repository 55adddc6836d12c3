//! Finding the engine through the environment, as the docker CLI does.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;

use crate::common::{Machine, host, json};

#[test]
fn contexts_and_variables_pick_the_same_engine_as_the_docker_cli() {
    let machine = Machine::new();
    host(
        &machine,
        "unset DOCKER_HOST; for name in one two; do docker context create $name --docker host=unix://$PWD/$name.sock; done; docker context use one",
    );
    for variables in ["", "DOCKER_CONTEXT=two", "DOCKER_HOST=unix://$PWD/three.sock"] {
        let ask = |line: &str| {
            host(
                &machine,
                &format!("unset DOCKER_HOST DOCKER_CONTEXT; {variables} {line}"),
            )
        };
        let chosen = ask("docker context inspect -f {{.Endpoints.docker.Host}}");
        let reason = json(ask("$SANDKIT doctor --backend docker --json || true"))[0]["reason"].to_string();
        assert!(
            reason.contains(chosen.trim()),
            "{variables}: {reason} is not about {chosen}"
        );
    }
}

#[test]
fn an_engine_that_refuses_permission_names_the_group() {
    let mut machine = Machine::new();
    let socket = machine.path("shut.sock");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o000)).unwrap();
    host(&machine, "cp $SANDKIT sandkit; chmod 755 .");
    machine.program = machine.path("sandkit");
    let mut command = machine.command(&format!("ls --backend docker?host=unix://{}", socket.display()), None);
    if rustix::process::getuid().is_root() {
        command.uid(65534).gid(65534);
    }
    let said = String::from_utf8(command.output().unwrap().stderr).unwrap();
    assert!(
        said.contains("Permission denied") && said.contains("`docker` group"),
        "{said}"
    );
}
