//! The shell blocks, each run by bash in a reader's folder. A replacement makes one fit this machine, or shortens it.

use std::os::unix::fs::symlink;
use std::process::{Command, Stdio};

use super::{ROOT, block};
use crate::common::{Machine, data_image, test_image};

pub(crate) fn reader() -> Machine {
    let machine = Machine::new();
    machine.write("my-project/README.md", "# My project\n");
    machine.write(
        "my-project/test_it.py",
        "import unittest\nclass It(unittest.TestCase):\n  def test(self): pass\n",
    );
    for folder in ["bin", "docs/reference", "scripts"] {
        std::fs::create_dir_all(machine.path(folder)).unwrap();
    }
    // `scripts/run` itself makes a release build, and `scripts/test-install` runs that.
    for name in ["bin/sandkit", "scripts/run"] {
        symlink(&machine.program, machine.path(name)).unwrap();
    }
    for name in [
        "backend-kubernetes",
        "scripts/kube-lab",
        "scripts/kube-lab-init",
        "scripts/lib.sh",
        "scripts/test-image",
    ] {
        symlink(format!("{ROOT}/{name}"), machine.path(name)).unwrap();
    }
    machine
}

/// Both streams of a script that must succeed, run under the program and arguments in `wrapper`.
fn printed_under(wrapper: &[&str], machine: &Machine, script: &str) -> String {
    let script = format!("exec 2>&1\n{}", script.replace("python:3.12", &test_image()));
    let argv = [wrapper, &["bash", "-euo", "pipefail", "-c", &script]].concat();
    let path = format!("{}:{}", machine.path("bin").display(), std::env::var("PATH").unwrap());
    let mut bash = Command::new(argv[0]);
    bash.args(&argv[1..])
        .current_dir(machine.path(""))
        .env("PATH", path)
        .env("SANDKIT_HOME", &machine.home);
    let output = bash.stdin(Stdio::null()).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{script}\n{printed}");
    printed
}

#[track_caller]
fn assert_has(printed: &str, expected: &[&str]) {
    assert!(
        expected.iter().all(|part| printed.contains(part)),
        "not all of {expected:?} are in:\n{printed}"
    );
}

#[track_caller]
fn prints(script: &str, expected: &[&str]) {
    assert_has(&printed_under(&[], &reader(), script), expected);
}

/// In a network of its own, where the manual's hosts and ports are mock servers.
#[track_caller]
fn prints_among_hosts(script: &str, expected: &[&str]) {
    let hosts = format!("{ROOT}/cli/tests/integration/manual/hosts.py");
    let wrapper = [
        "unshare",
        "--map-root-user",
        "--net",
        "--mount",
        "/usr/bin/python3",
        &hosts,
    ];
    assert_has(&printed_under(&wrapper, &reader(), script), expected);
}

#[test]
fn the_readmes_job() {
    prints(&block("scripts/run run"), &["Ran 1 test"]);
}

#[test]
fn choosing() {
    let printed = printed_under(&[], &reader(), &format!("{}\nuname -r", block("sandkit doctor  ")));
    assert_has(&printed, &["isolation: shared-kernel", "isolation: user-space-kernel"]);
    let kernels: Vec<_> = printed.lines().rev().take(2).collect();
    assert!(
        kernels[1].starts_with(char::is_numeric) && kernels[1] != kernels[0],
        "{printed}"
    );
}

#[test]
fn an_agent_for_another_system() {
    let build = r#"docker run --rm -v "$PWD:/src" -w /src rust:1.95 cargo run -p sandkit-host --example agent --"#;
    let own = r#""$(dirname "$(realpath bin/sandkit)")"/examples/agent"#;
    let without = "SANDKIT_AGENT=/dev/null sandkit doctor --backend docker || true";
    prints(
        &format!("{}\n{without}", block("docker run --rm").replace(build, own)),
        &["Python 3", "there is no agent"],
    );
}

#[test]
fn a_detached_sandbox() {
    let script = block("id=$(sandkit create").replace(
        "sandkit exec -it \"$id\" -- bash",
        "echo 'tty; exit' | script -qec \"sandkit exec -it $id -- bash\" /dev/null",
    );
    prints(
        &format!("{script}\necho \"left: $(sandkit ls --quiet --backend bubblewrap).\""),
        &["Ran 1 test", "/dev/pts/", "left: ."],
    );
}

#[test]
fn images() {
    prints(
        &format!("export SANDKIT_BACKEND=bubblewrap\n{}", block("sandkit images  ")),
        &[&test_image()],
    );
}

/// The manual's Dockerfile and compose file, on a base that no registry has.
pub(crate) fn with_project_files(folder: &std::path::Path, base_image: &str) {
    for (name, text) in [
        ("Dockerfile", block("FROM python")),
        ("compose.yaml", block("services:")),
    ] {
        std::fs::write(folder.join(name), text.replace("python:3.12", base_image)).unwrap();
    }
}

#[test]
fn builds_entry_points_volumes_and_compose() {
    let machine = reader();
    with_project_files(&machine.path("my-project"), "localhost:1/python");
    let script = [
        "export SANDKIT_BACKEND=bubblewrap; sandkit images tag python:3.12 localhost:1/python".into(),
        block("sandkit build ./my-project"),
        block("server=$(sandkit create"),
        block("sandkit run --volume"),
        block("sandkit up"),
    ];
    let printed = printed_under(&[], &machine, &script.join("\n"));
    assert_has(
        &printed,
        &[
            "Ran 1 test",
            "test_it.py",
            "\nkept\n",
            "web is healthy",
            "GET /README.md",
        ],
    );
    assert_eq!(printed.matches("# My project").count(), 2, "{printed}");
    assert!(machine.path("my-project.tar").exists());
}

#[test]
fn workspaces() {
    prints(
        &format!(
            "{}\necho host: $(cat my-project/NOTES)",
            block("sandkit workspaces create")
        ),
        &["\n+done\n", "host: done"],
    );
}

#[test]
fn the_network() {
    let expected = [
        "port 443 got None\n",
        "port 8080 got None\n",
        "port 443 got Bearer the-value\n",
    ];
    prints_among_hosts(&block("sandkit run --allow '*.example.com"), &expected);
    prints_among_hosts(&block("sandkit run --allow db.example.com"), &["port 5432 got None\n"]);
    prints_among_hosts(&block("sandkit run --forward 5432"), &["port 5432 got None\n"]);
}

#[test]
fn a_group() {
    let script = block("sandkit create --group");
    prints(
        &format!("{script}\necho \"left: $(sandkit ls --quiet --group shop).\""),
        &["198.18.", "web@shop", "left: ."],
    );
}

#[test]
fn the_gateway() {
    let script = format!(
        "coproc {{ exec {}; }}\nhead -n 4 <&${{COPROC[0]}}\nkill $COPROC_PID\nwait",
        block("sandkit serve --backend")
    );
    let variables = block("export E2B_API_URL");
    prints_among_hosts(
        &script,
        &variables
            .lines()
            .map(|line| line.trim().trim_end_matches('…'))
            .collect::<Vec<_>>(),
    );
}

#[test]
fn the_gateways_interpreter() {
    let serve = block("sandkit serve --template").replace("data-analysis", &data_image());
    let script =
        format!("coproc {{ exec {serve} --listen 127.0.0.1:0; }}\nhead -n 1 <&${{COPROC[0]}}\nkill $COPROC_PID\nwait");
    prints(&script, &["export E2B_API_URL"]);
}

#[test]
fn conformance() {
    let one = " commands::";
    prints(
        &(block("sandkit conformance --backend docker") + one),
        &["passed, 0 failed"],
    );
}

/// `tests/bench.rs` runs every task, call and part of `scale`.
#[test]
fn benchmarks() {
    let shortened = |text: String| {
        let text = text
            .replace(" --runs 3", "")
            .replace("sandkit bench", "sandkit bench --runs 1");
        let text = text
            .replace(" --html", " --task dead_preview --html")
            .replace(" --svg", " --task dead_preview --svg");
        let text = text.replace("--backend docker,gvisor", "--backend bubblewrap");
        text.replace("calls", "calls --call read")
            .replace(",10,50,100,500", "")
            .replace("5,50", "1")
    };
    let machine = reader();
    let scripts = [
        block("sandkit bench --backend bubblewrap"),
        block("image=$(scripts/test-image)"),
    ];
    assert_has(
        &printed_under(&[], &machine, &shortened(scripts.join("\n"))),
        &["dead_preview", "read", "10000"],
    );
    assert!(
        machine.read("report.html").contains("gvisor") && machine.read("docs/reference/tasks.svg").contains("gvisor")
    );
}

#[test]
fn kubernetes() {
    let setup = block("kubectl create namespace")
        .replace("sandboxes", "manual")
        .replace("USER", "sandkit");
    let policy = block("apiVersion: networking.k8s.io");
    let (template, check) = (block("spec:\n  priorityClassName"), block("scripts/kube-lab sandkit"));
    let script = format!(
        "kubectl() {{ KUBECONFIG=$SANDKIT_LAB_ADMIN command kubectl \"$@\"; }}
        {}
        kubectl apply -f - <<<'{policy}'
        kubectl create priorityclass batch; echo '{template}' >pod.yaml
        id=$(sandkit create --backend 'kubernetes?pod_template=pod.yaml' --image debian:test); kubectl get pods -o yaml
        {} commands::a_failure_is_a_result",
        setup.replace("python:3.12", "debian:test"),
        check.strip_prefix("scripts/kube-lab ").unwrap()
    );
    let printed = printed_under(&[&format!("{ROOT}/scripts/kube-lab")], &reader(), &script);
    assert_has(
        &printed,
        &[
            "Python 3",
            "sandkit created",
            "priorityClassName: batch",
            "passed, 0 failed",
        ],
    );
}

#[test]
fn checking_a_spec() {
    let machine = reader();
    machine.write("sandbox.toml", "memory = \"1500MiB\"\ncpus = 0.5\n");
    let printed = printed_under(&[], &machine, &block("sandkit doctor --config sandbox.toml"));
    assert_has(
        &printed,
        &["virtual: refuses", "daytona: accepts", "caveat rounded_size"],
    );
}

#[test]
fn trying_a_backend_with_a_host_to_reach() {
    let script = "sandkit doctor --backend bubblewrap --live --reach https://api.example.com/";
    prints_among_hosts(script, &["ok    only_an_allowed_host_is_reached", " 0 failed"]);
}
