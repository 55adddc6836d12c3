//! `build`: refusals, failures, the cache, the network, the context's limits, and what becomes of the image.

use crate::common::busybox::{BASE_IMAGE, machine_with_base_image};
use crate::common::{BACKENDS, Machine, host, json};

const IMAGE: &str = "localhost:1/built";
const RANDOM_STEP: &str = "RUN head -c 12 /dev/urandom | base64 >/random";

fn write_dockerfile(machine: &Machine, instructions: &str) {
    machine.write("app/Dockerfile", format!("FROM {BASE_IMAGE}\n{instructions}\n"));
}

/// How many steps came from the cache.
fn build(machine: &Machine, flags: &str) -> u64 {
    let report = json(machine.ok(&format!("build app -t {IMAGE} --json {flags}"), None));
    report["cached_steps"].as_u64().unwrap()
}

fn in_image(machine: &Machine, script: &str) -> String {
    machine.ok(&format!("run --image {IMAGE}"), Some(script))
}

#[test]
fn what_cannot_be_built_is_refused_with_its_line_before_any_step() {
    let machine = machine_with_base_image();
    machine.write("outside", "secret");
    host(
        &machine,
        "mkdir app; ln -s ../outside app/up; ln -s $PWD/outside app/absolute; ln -s $PWD app/folder; mkdir localhost:1; ln -s /etc localhost:1/Link:latest",
    );
    for (instruction, cause) in [
        ("ONBUILD RUN true", "ONBUILD is not supported"),
        ("COPY --link a b", "`COPY --link` is not supported"),
        ("ADD https://example.invalid/a /", "a URL as a source is not supported"),
        (
            "RUN --mount=type=bind,target=/a true",
            "`RUN --mount=type=bind` is not supported",
        ),
        ("RUN --network=host true", "`RUN --network` is not supported"),
        (
            "RUN --mount=type=secret,id=a,required true",
            "the secret `a` is required",
        ),
        ("RNU true", "`RNU` is no instruction"),
        ("RUN <<EOF", "no line ends the heredoc `EOF`"),
        ("EXPOSE http", "`http` is not a port"),
        ("FROM --platform=linux/s390x scratch", "the platform `linux/s390x`"),
        ("COPY --from=/etc a b", "`/etc` is not the name of an image"),
        (
            "COPY --from=localhost:1/Link / /",
            "is also a path in the current folder",
        ),
        ("COPY missing /", "`missing` is not in the context"),
        ("COPY ../outside /", "which a path or a link cannot leave"),
        ("COPY up /", "which a path or a link cannot leave"),
        ("COPY absolute /", "which a path or a link cannot leave"),
        ("COPY folder/outside /", "is not in the context"),
    ] {
        write_dockerfile(&machine, &format!("RUN echo started\n{instruction}"));
        let error = machine.failure(&format!("build app -t {IMAGE}"));
        assert!(error.contains("app/Dockerfile:3: ") && error.contains(cause), "{error}");
        assert!(!error.contains("started"), "{error}");
    }
    for linked in [".dockerignore", "Dockerfile"] {
        host(
            &machine,
            &format!("mkdir -p linked; echo FROM scratch >linked/Dockerfile; ln -sf ../outside linked/{linked}"),
        );
        let error = machine.failure(&format!("build linked -t {IMAGE}"));
        assert!(error.contains(&format!("{linked} is a link that leads out")), "{error}");
    }
    write_dockerfile(&machine, &"ENV A=x$A$A$A$A\n".repeat(20));
    assert!(
        machine
            .failure(&format!("build app -t {IMAGE}"))
            .contains("expand to over 8MiB")
    );
    assert!(
        machine
            .failure("build app -t Not-Lower-Case")
            .contains("cannot be an image's name")
    );
    assert!(machine.failure("build --backend virtual app -t a").contains("`build`"));
}

#[test]
fn a_failure_has_the_line_and_the_output_and_keeps_the_earlier_image() {
    let machine = machine_with_base_image();
    write_dockerfile(&machine, "RUN echo first >/version");
    build(&machine, "");
    write_dockerfile(
        &machine,
        "RUN echo second >/version\nRUN printf 'out\\033[2J\\n'; \\\n  echo err >&2; exit 7",
    );
    let error = machine.failure(&format!("build app -t {IMAGE} --quiet"));
    assert!(
        error.contains("app/Dockerfile:3: `RUN printf") && error.contains("exited with code 7"),
        "{error}"
    );
    assert!(error.contains("| out\\u{1b}[2J") && error.contains("| err"), "{error}");
    assert_eq!(in_image(&machine, "cat /version"), "first\n");
    assert_eq!(machine.sandbox_folders(), 0);
}

#[test]
fn steps_are_cached_by_content() {
    let machine = machine_with_base_image();
    write_dockerfile(
        &machine,
        &format!("{RANDOM_STEP}\nCOPY note /\nARG A\nRUN cat /note >/copy; echo $A >>/copy"),
    );
    machine.write("app/note", "one\n");
    assert_eq!(build(&machine, ""), 0);
    let random = in_image(&machine, "cat /random");
    host(&machine, "touch -d 2001-01-01 app/note; touch app/unused");
    assert_eq!(build(&machine, ""), 3);
    assert_eq!(build(&machine, "--build-arg A=a"), 2);
    host(&machine, "echo two >app/note; touch -d 2001-01-01 app/note");
    assert_eq!(build(&machine, ""), 1);
    assert_eq!(in_image(&machine, "cat /random /copy"), format!("{random}two\n\n"));
    host(&machine, "chmod +x app/note");
    assert_eq!(build(&machine, ""), 1);

    machine.ok(&format!("images rm {IMAGE}"), None);
    assert!(!machine.ok("images", None).contains(IMAGE));
    assert_eq!(build(&machine, ""), 3);
    assert_eq!(in_image(&machine, "cat /random"), random);
    assert_eq!(build(&machine, "--no-cache"), 0);
    assert_eq!(build(&machine, ""), 3);
    assert_ne!(in_image(&machine, "cat /random"), random);
    assert_eq!(machine.ok("snapshots --quiet", None), "");
    machine.ok("images prune", None);
    assert_eq!(in_image(&machine, "cat /copy"), "two\n\n");
    assert_eq!(build(&machine, ""), 0);
}

#[test]
fn an_image_on_an_unpacked_base_has_its_deletions() {
    let machine = machine_with_base_image();
    assert_eq!(
        machine.ok(&format!("run --image {BASE_IMAGE}"), Some("ls /data/folder")),
        "inner\n"
    );
    let steps =
        "RUN rm -r /data /bin/vi /home/app; mkdir -p /data/folder; echo new >/data/folder/new; echo file >/home/app
        RUN rm /data-link; mkdir /data-link; ln /data/folder/new /data-link/hard";
    write_dockerfile(&machine, steps);
    build(&machine, "");
    let script = "find /data /data-link /home /bin/vi 2>/dev/null | sort; stat -c %h /data-link/hard; cat /home/app";
    let expected = "/data\n/data-link\n/data-link/hard\n/data/folder\n/data/folder/new\n/home\n/home/app\n2\nfile\n";
    assert_eq!(in_image(&machine, script), expected);
}

#[test]
fn builds_that_run_at_once_share_each_step() {
    let machine = machine_with_base_image();
    write_dockerfile(&machine, &format!("{RANDOM_STEP}; sleep 1\nRUN sleep 0.2"));
    let builds = [0, 1, 2, 3].map(|n| {
        machine
            .command(&format!("build app -t {IMAGE}:{n} --json"), None)
            .spawn()
            .unwrap()
    });
    let reports = builds.map(|build| json(build.wait_with_output().unwrap().stdout));
    assert_eq!(
        reports
            .iter()
            .map(|report| report["cached_steps"].as_u64().unwrap())
            .sum::<u64>(),
        6
    );
    let results = [0, 1, 2, 3].map(|n| machine.ok(&format!("run --image {IMAGE}:{n}"), Some("cat /random")));
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
fn the_network_is_closed_unless_this_build_opens_it() {
    let machine = machine_with_base_image();
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    std::thread::spawn(move || {
        server
            .incoming()
            .for_each(|client| drop(std::io::Write::write_all(&mut client.unwrap(), b"hi\n")))
    });
    let fetch = format!("RUN nc host.sandkit.internal {port} </dev/null | grep hi");
    write_dockerfile(&machine, &fetch);
    assert!(machine.failure(&format!("build app -t {IMAGE}")).contains("--allow"));
    build(&machine, &format!("--allow host.sandkit.internal:{port}"));
    // The second step starts from a snapshot that was taken with the network open.
    write_dockerfile(&machine, &format!("{fetch}\n{fetch}"));
    assert!(
        machine
            .failure(&format!("build app -t {IMAGE}"))
            .contains("Dockerfile:3")
    );
}

#[test]
fn no_secret_and_no_cache_mount_is_stored_with_the_image() {
    let machine = machine_with_base_image();
    machine.write("token", "hunter2");
    let steps = "RUN --mount=type=secret,id=token,env=TOKEN --mount=type=secret,id=token test $TOKEN = $(cat /run/secrets/token)
        RUN --mount=type=cache,target=/made/cache echo run >>/made/cache/runs; cp /made/cache/runs /runs";
    write_dockerfile(&machine, steps);
    build(&machine, "--secret id=token,src=token");
    build(&machine, "--secret id=token,src=token --no-cache");
    assert_eq!(
        in_image(&machine, "cat /runs; ls -d /made /run 2>/dev/null || echo clean"),
        "run\nrun\nclean\n"
    );
    assert_eq!(host(&machine, "grep -rl hunter2 home || echo nowhere"), "nowhere\n");
}

#[test]
fn files_as_people_save_them_give_the_same_image() {
    let machine = machine_with_base_image();
    let text =
        format!("# syntax=docker/dockerfile:1\nfrom {BASE_IMAGE}\ncopy . /app\nrun <<EOF\necho é \\\n b >/out\nEOF\n");
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = Vec::from_iter(windows(&text).encode_utf16().flat_map(u16::to_le_bytes));
    machine.write("app/.dockerignore", windows("**nored\n*ocker*\n"));
    machine.write("app/ignored", "");
    machine.write("app/kept", "");
    for (saved, cached_steps) in [
        (text.clone().into_bytes(), 0),
        (windows(&text).into_bytes(), 2),
        (utf16, 2),
    ] {
        machine.write("app/dockerfile", saved);
        assert_eq!(build(&machine, ""), cached_steps);
    }
    assert_eq!(in_image(&machine, "cat /out; ls -A /app"), "é b\nkept\n");
}

#[test]
fn every_backend_runs_the_image_and_docker_loads_it() {
    let machine = machine_with_base_image();
    write_dockerfile(
        &machine,
        "RUN echo built >/file\nUSER app\nENTRYPOINT [\"cat\"]\nCMD [\"/file\"]",
    );
    build(&machine, "");
    let loaded = format!("localhost:1/loaded-{}", std::process::id());
    machine.ok(&format!("images tag {IMAGE} {loaded}"), None);
    machine.ok(&format!("images rm {IMAGE}"), None);
    for backend in BACKENDS {
        let printed = machine.ok(
            &format!("run --backend {backend} --image {loaded}"),
            Some("cat /file; whoami"),
        );
        assert_eq!(printed, "built\napp\n", "{backend}");
    }
    machine.ok(&format!("images save {loaded} saved.tar"), None);
    machine.ok(&format!("images rm {loaded}"), None);
    let line = format!("docker load <saved.tar >/dev/null; docker run --rm --pull never --network none {loaded}");
    assert_eq!(host(&machine, &line), "built\n");

    // An image that only the engine has can be the base of a build there, and can be handed to the other backends.
    machine.write("child/Dockerfile", format!("FROM {loaded}\nRUN cp /file /tmp/copy"));
    machine.ok(&format!("build --backend docker child -t {IMAGE}"), None);
    machine.ok(&format!("images tag --backend docker {loaded} {IMAGE}:copy"), None);
    host(&machine, &format!("docker rmi {loaded}"));
    assert_eq!(in_image(&machine, "cat /tmp/copy"), "built\n");
    assert_eq!(
        machine.ok(&format!("run --image {IMAGE}:copy"), Some("cat /file")),
        "built\n"
    );
}

#[test]
fn a_dockerfile_or_its_folder_serves_as_an_image() {
    let machine = machine_with_base_image();
    machine.write(
        "task/environment/Dockerfile",
        format!("FROM {BASE_IMAGE}\n{RANDOM_STEP}\nCOPY note /"),
    );
    machine.write("task/environment/note", "one\n");
    let read = |image: &str| machine.ok(&format!("run --image {image}"), Some("cat /note /random"));
    let first = read("./task");
    assert_eq!(read("task/environment"), first);
    machine.write("task/environment/note", "two\n");
    assert_eq!(read("task/environment/Dockerfile"), first.replace("one\n", "two\n"));
    machine.ok("images prune", None);
    assert!(!machine.ok("images", None).contains("sandkit-build"));
}
