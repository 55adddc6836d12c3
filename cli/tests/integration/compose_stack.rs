//! A web application, PostgreSQL and Redis come up from the one compose file in `stack/`.

use crate::common::{BACKENDS, Machine, host, provided};

/// The programs image, without the large programs that no service runs.
const MAKE_BASE: &str = r#"tar --delete --wildcards <"$SANDKIT_TEST_PROGRAMS_IMAGE" >base.tar \
    '*/usr/lib/chromium' '*/usr/lib/jvm' '*/usr/lib/go-*' '*/usr/share/go-*' '*/usr/lib/gcc' '*/usr/local/bin/uv'
    "$SANDKIT" images --backend bubblewrap tag ./base.tar localhost:5000/shop-base; rm base.tar"#;

/// Prints the counts of two visits, and whether the visitor reaches the database.
const VISIT: &str = r#"
    up() { "$SANDKIT" up -f stack --group $GROUP --env REGISTRY=localhost:5000 >services; }
    visit() { "$SANDKIT" exec $(awk '$1 == "visitor" {print $2}' services) -- "$@"; }
    trap '"$SANDKIT" down $GROUP --volumes' EXIT
    up; visit curl -sS web:8000; visit curl -sS web:8000; visit pg_isready -qh db || echo apart"#;

fn machine_with_stack() -> Machine {
    let machine = Machine::new();
    host(
        &machine,
        &format!(
            "cp -r {}/tests/integration/stack .; {MAKE_BASE}",
            env!("CARGO_MANIFEST_DIR")
        ),
    );
    machine
}

#[test]
fn the_stack_comes_up_on_each_local_backend_and_keeps_its_database() {
    let machine = machine_with_stack();
    for backend in BACKENDS {
        let engine = if backend == "docker" {
            ""
        } else {
            "DOCKER_HOST=unix:///no/engine"
        };
        let settings = format!(
            "export SANDKIT_BACKEND={backend} GROUP=stack-{} {engine}",
            std::process::id()
        );
        let again = r#""$SANDKIT" down $GROUP; up; visit curl -sS web:8000"#;
        assert_eq!(
            host(&machine, &format!("{settings}{VISIT}\n{again}")),
            "1 1\n2 2\napart\n3 1\n",
            "{backend}"
        );
    }
}

#[test]
fn kubernetes() {
    let machine = machine_with_stack();
    let save = r#"export SANDKIT_BACKEND=bubblewrap; "$SANDKIT" build stack -t localhost:5000/shop-web
        for name in base web; do "$SANDKIT" images save localhost:5000/shop-$name $name.tar; done"#;
    host(&machine, save);
    machine.write(
        "registry.yml",
        "{version: 0.1, storage: {filesystem: {rootdirectory: registry}}, http: {addr: 'localhost:5000'}}",
    );
    let in_lab = format!(
        r#"{} serve registry.yml >/dev/null 2>&1 & registry=$!
        trap 'kill $registry' EXIT
        for name in base web; do
            skopeo copy -q --retry-times 5 --dest-tls-verify=false --dest-compress-level 1 \
                docker-archive:$name.tar docker://localhost:5000/shop-$name
        done
        (export SANDKIT_BACKEND=kubernetes GROUP=stack{VISIT}); kubectl get pods -o name"#,
        provided("SANDKIT_TEST_REGISTRY")
    );
    machine.write("in-lab.sh", in_lab);
    let printed = host(
        &machine,
        &format!("{}/../scripts/kube-lab sh -e in-lab.sh", env!("CARGO_MANIFEST_DIR")),
    );
    assert_eq!(printed, "1 1\n2 2\napart\n");
}
