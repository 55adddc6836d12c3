//! The user's own images, in every form, on every backend.

use crate::common::registry::{PASSWORD, Registry, log_in};
use crate::common::{BACKENDS, Machine, host, json, test_image};

const DOCKERFILE: &str = r#"
FROM scratch
COPY busybox /bin/busybox
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN mkdir -p /etc /opt/t/bin /opt/old/sub /opt/remade /app && echo app:x:1234:1234::/home/app:/bin/sh >/etc/passwd \
 && echo 1 >/opt/old/sub/file && echo 2 >/opt/remade/before && echo 3 >/opt/doomed && echo 4 >/opt/edited \
 && printf '#!/bin/sh\necho tool\n' >/opt/t/bin/tool && chmod 755 /opt/t/bin/tool && chown 1234 /app
RUN rm -r /opt/old /opt/remade /opt/doomed && mkdir /opt/remade && echo 5 >/opt/remade/after && echo 6 >>/opt/edited \
 && echo 7 >/opt/one && ln /opt/one /opt/two && ln -s ../opt/one /opt/link && head -c 3000000 /dev/urandom >/opt/large \
 && mkdir -m 711 /opt/empty && chmod 4755 /opt/one
ENV A="from the image" B=image PATH=/opt/t/bin:/bin
WORKDIR /app
USER app
VOLUME /data
ENTRYPOINT ["/bin/false"]
HEALTHCHECK --interval=1s CMD ["/bin/false"]
"#;

const SURVEY: &str = r#"env | sort; pwd; id -u; tool; touch here "$HOME/there" /tmp/too; cd /opt
    find . ! -type d -exec stat -c '%N %F %a %s' {} + | sort; find . -maxdepth 1 -type d -exec stat -c '%n %a' {} + | sort
    md5sum edited large one two t/bin/tool; ls remade; [ one -ef two ] && echo linked"#;

/// A multi-layer image that is in a registry, and no longer in the engine.
struct Published {
    registry: Registry,
    name: String,
}

impl Published {
    fn new(machine: &Machine) -> Self {
        let registry = Registry::start();
        let name = format!("{}/team/app:1", registry.address);
        log_in(machine, &registry.address, PASSWORD);
        machine.write("build/Dockerfile", DOCKERFILE);
        host(
            machine,
            &format!(
                "cp /bin/busybox build; docker build -q --no-cache --network none -t {name} build; docker push -q {name}"
            ),
        );
        host(machine, &format!("docker save -o saved.tar {name}; docker rmi {name}"));
        Self { registry, name }
    }
}

/// Removes from the engine what the test made it pull or load.
fn forget(machine: &Machine, name: &str) {
    let here = machine.path("").display().to_string();
    let loaded = format!(
        "$(docker images -q --filter label=sandkit.source | xargs -r docker inspect -f '{{{{.Id}}}} {{{{.Config.Labels}}}}' | grep '{here}' | cut -d' ' -f1)"
    );
    host(machine, &format!("docker rmi {name} {loaded} 2>/dev/null || true"));
}

fn half_images(machine: &Machine) -> String {
    host(machine, "find home/cache -name '*.partial' -o -name files -prune")
}

#[test]
fn every_form_gives_the_same_on_every_backend() {
    let machine = Machine::new();
    let Published {
        name,
        registry: _registry,
    } = &Published::new(&machine);
    let skopeo = "skopeo --insecure-policy copy -q docker-archive:saved.tar";
    host(
        &machine,
        &format!(
            "{skopeo} oci:layout; {skopeo} oci-archive:oci.tar --dest-compress --dest-compress-format zstd; gzip -1k saved.tar"
        ),
    );

    let survey = |backend: &str, image: &str| {
        machine.ok(
            &format!("run --backend {backend} --image {image} --env B=sandbox"),
            Some(SURVEY),
        )
    };
    let expected = survey("docker", name);
    for line in [
        "A=from the image",
        "B=sandbox",
        "HOME=/home/app",
        "/app",
        "1234",
        "tool",
        "./one regular file 4755 2",
        "./empty 711",
        "after",
        "linked",
    ] {
        assert!(expected.lines().any(|seen| seen == line), "no {line:?} in {expected}");
    }
    // Not `remade/before`: on fuse-overlayfs, `docker build` can leave its deletion out of the layer.
    assert!(
        !["old", "doomed"].iter().any(|removed| expected.contains(removed)),
        "{expected}"
    );
    for backend in BACKENDS {
        for image in [name, "saved.tar", "saved.tar.gz", "layout", "oci.tar"] {
            assert_eq!(survey(backend, image), expected, "{image} on {backend}");
        }
    }
    forget(&machine, name);
}

#[test]
fn an_image_with_no_shell_works_as_a_folder_and_is_loaded_once() {
    let machine = Machine::new();
    host(&machine, "mkdir bare; cp /bin/busybox bare");
    machine.write("note", "hello");
    for backend in BACKENDS {
        let run = format!(
            "run --backend {backend} --image ./bare --user 4321 --copy-in note:note --copy-out copy:{backend} -- /busybox cp note copy"
        );
        let (first, second) = (machine.run(&run, None), machine.run(&run, None));
        assert!(
            first.status.success() && !first.stderr.is_empty() && second.stderr.is_empty(),
            "{first:?} {second:?}"
        );
        assert_eq!(machine.read(backend), "hello");
    }
    forget(&machine, "");
}

#[test]
fn the_main_job_gives_the_same_result_and_sudo_is_opt_in() {
    let (machine, image) = (Machine::new(), test_image());
    machine.write(
        "project/test_it.py",
        "import unittest\nclass T(unittest.TestCase):\n def test(self): print(__file__)",
    );
    for backend in BACKENDS {
        let job = format!(
            "run --backend {backend} --image {image} --copy-in ./project:/workspace/p --cwd /workspace/p -- python3 -m unittest"
        );
        assert_eq!(machine.ok(&job, None), "/workspace/p/test_it.py\n");
    }
    let as_user = format!("run --backend auto --image {image} --user user");
    assert!(!machine.run(&format!("{as_user} -- sudo id -u"), None).status.success());
    let output = machine.run(&format!("{as_user} --allow-privilege-escalation -- sudo id -u"), None);
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"0\n"[..], &b""[..]));
}

#[test]
fn auto_finds_an_image_that_only_the_engine_holds() {
    let machine = Machine::new();
    let Published { name, registry } = Published::new(&machine);
    drop(registry);
    host(&machine, "docker load -q -i saved.tar");
    assert_eq!(
        machine.ok(&format!("run --backend auto --image {name} -- tool"), None),
        "tool\n"
    );
    forget(&machine, &name);
}

#[test]
fn many_processes_pull_once_and_prune_spares_what_runs() {
    let machine = Machine::new();
    let Published { registry, name } = &Published::new(&machine);
    let blobs: usize = host(&registry.files, "find data -path '*/_layers/*' -name link | wc -l")
        .trim()
        .parse()
        .unwrap();
    // gVisor would share bubblewrap's downloads.
    for backend in ["bubblewrap", "docker"] {
        let before = registry.blob_downloads();
        let runs: Vec<_> = (0..8)
            .map(|_| {
                machine
                    .command(&format!("run --backend {backend} --image {name} -- tool"), None)
                    .spawn()
                    .unwrap()
            })
            .collect();
        let outputs: Vec<_> = runs.into_iter().map(|run| run.wait_with_output().unwrap()).collect();
        assert!(outputs.iter().all(|output| output.stdout == b"tool\n"), "{outputs:?}");
        assert_eq!(
            outputs
                .iter()
                .filter(|output| output.stderr.starts_with(b"sandkit: pulling"))
                .count(),
            1
        );
        assert!((1..=blobs).contains(&(registry.blob_downloads() - before)), "{backend}");
        assert!(machine.ok(&format!("images --backend {backend}"), None).contains(name));
    }
    let id = machine.ok(&format!("create --image {name}"), None);
    assert_eq!(machine.ok("images prune --json", None), "[]\n");
    assert_eq!(machine.ok(&format!("exec {id} -- tool"), None), "tool\n");
    machine.ok(&format!("rm {id}"), None);
    assert_eq!(json(machine.ok("images prune --json", None))[0]["name"], **name);
    assert_eq!(host(&machine, "find home/cache/images-v1 -mindepth 2"), "");
    forget(&machine, name);
}

#[test]
fn a_wrong_password_an_unknown_tag_and_a_corrupt_layer_name_the_fix() {
    let machine = Machine::new();
    let Published { registry, name } = &Published::new(&machine);
    let expect = |image: &str, words: &[&str]| {
        for backend in BACKENDS {
            let said = machine.failure(&format!("images pull --backend {backend} {image}"));
            assert!(
                words.iter().all(|word| said.contains(word)) && !said.contains(PASSWORD),
                "{backend}: {said}"
            );
        }
    };
    expect(&name.replace("app:1", "app:2"), &["fix: check the name and the tag"]);
    log_in(&machine, &registry.address, "wrong");
    expect(name, &["the login was refused", "docker login 127.0.0.1"]);
    log_in(&machine, "elsewhere", PASSWORD);
    expect(name, &["if the image is private"]);

    log_in(&machine, &registry.address, PASSWORD);
    host(
        &registry.files,
        "printf XXXX | dd of=$(find data -type f -size +2M) bs=1 seek=100000 conv=notrunc",
    );
    expect(name, &["fix: build", "again"]);
    assert_eq!(half_images(&machine), "");
}

/// Each free inode lets the start go one step further.
#[test]
fn a_start_on_a_full_disk_says_so_and_never_gives_a_read_only_root() {
    let machine = Machine::new();
    machine.write(
        "starts.sh",
        r#"mount -t tmpfs none home
        start() { $SANDKIT run --backend bubblewrap --image ./image -- /busybox touch /new 2>&1 && echo ok; }
        # With no /proc in the image, bubblewrap is the first to write. With one, the agent is.
        for folders in "tmp root workspace" "proc dev sys/devices/system sys/fs/cgroup"; do
            (cd image && mkdir -p $folders)
            mount -o remount,nr_inodes=10000 home
            start >/dev/null
            for spare in $(seq 0 25); do
                mount -o remount,nr_inodes=$(($(df --output=iused home | tail -n 1) + spare)) home
                start | grep -v 'caveat single_user' | head -n 1
            done
        done"#,
    );
    let said = host(
        &machine,
        "mkdir -p home image; cp /bin/busybox image; unshare --map-root-user --mount sh starts.sh",
    );
    let is_right = |line: &str| line == "ok" || line.to_lowercase().contains("no space left");
    assert!(
        said.lines().all(is_right) && said.contains("mounted read-only") && said.ends_with("ok\n"),
        "{said}"
    );
}

#[test]
fn a_rate_limit_is_waited_out_and_a_cut_or_a_full_disk_leaves_nothing() {
    let machine = Machine::new();
    let Published { registry, name } = &Published::new(&machine);
    // The disk has room for the agent, and not for the image too.
    let said = host(
        &machine,
        &format!(
            "mkdir home; bwrap --bind / / --dev /dev --size 6000000 --tmpfs \"$PWD/home\" sh -c '$SANDKIT images pull --backend bubblewrap {name}; find home -name \"*.partial\" -o -name files' 2>&1"
        ),
    );
    assert!(
        said.contains("No space left") && said.trim_end().ends_with("move SANDKIT_HOME"),
        "{said}"
    );

    let through = |relay: String| {
        log_in(&machine, &relay, PASSWORD);
        format!("images pull {}", name.replace(&registry.address, &relay))
    };
    assert!(
        machine
            .failure(&through(registry.faulty(0, 2_000_000)))
            .contains("the download was cut")
    );
    assert!(
        machine
            .failure(&through(registry.faulty(99, u64::MAX)))
            .contains("rate limit")
    );
    assert_eq!(half_images(&machine), "");
    machine.ok(&through(registry.faulty(2, u64::MAX)), None);
}

#[test]
fn a_snapshot_rests_on_its_image_and_holds_a_volume() {
    let machine = Machine::new();
    let Published {
        name,
        registry: _registry,
    } = &Published::new(&machine);
    let change = "echo new >/opt/new; echo 7 >>/opt/edited; rm /opt/large; echo data >/data/file";
    let look = "cat /opt/new /opt/edited; ls /opt/large 2>/dev/null; cat /data/file 2>/dev/null; true";
    for backend in BACKENDS {
        let id = machine.create(&format!("--backend {backend} --image {name} --user root"));
        machine.ok(&format!("exec {id}"), Some(&format!("mkdir -p /data; {change}")));
        let snapshot = json(machine.ok(&format!("snapshot --json {id}"), None));
        assert_eq!(snapshot["left_out"], serde_json::json!([]));
        machine.ok(&format!("rm {id}"), None);

        let from = format!("run --backend {backend} --from {}", snapshot["id"].as_str().unwrap());
        let expected = "new\n4\n6\n7\ndata\n";
        // The identity does not depend on the form.
        assert_eq!(machine.ok(&format!("{from} --image saved.tar"), Some(look)), expected);
        if backend != "docker" {
            assert_eq!(
                machine.ok(&format!("images prune --json --backend {backend}"), None),
                "[]\n"
            );
        }
        assert_eq!(machine.ok(&from, Some(look)), expected);
    }
    forget(&machine, name);
}
