//! Pulls from a real registry with token login: logins, token servers that fail, redirects and mirrors.

use std::process::Output;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::common::registry::{PASSWORD, log_in};
use crate::common::token_registry::{IDENTITY_TOKEN, PRIVATE, PUBLIC, Server, TokenRegistry, response};
use crate::common::{Machine, host, json};

/// sandkit pulls for the first, as for gVisor and Firecracker. The engine pulls for the second.
const PULLERS: [&str; 2] = ["bubblewrap", "docker"];
const MIRRORS: &str = "SANDKIT_REGISTRY_MIRRORS";

/// Pulls `image`, runs it, and removes it from the engine.
#[track_caller]
fn assert_pulls(machine: &Machine, backend: &str, image: &str) {
    machine.ok(&format!("images pull --backend {backend} {image}"), None);
    machine.ok(
        &format!("run --backend {backend} --image {image} -- /busybox true"),
        None,
    );
    if backend == "docker" {
        host(machine, &format!("docker rmi {image}"));
    }
}

/// Returns the error, which must have all of `words` and no secret.
#[track_caller]
fn assert_fails(machine: &Machine, backend: &str, image: &str, words: &[&str]) -> String {
    let said = machine.failure(&format!("images pull --verbose --backend {backend} {image}"));
    assert!(words.iter().all(|word| said.contains(word)), "{backend}: {said}");
    assert!(!said.contains(PASSWORD) && !said.contains("refresh"), "{said}");
    said
}

fn write_docker_config(machine: &Machine, config: serde_json::Value) {
    machine.write("docker/config.json", config.to_string());
}

#[test]
fn a_password_or_no_login_gets_a_token_and_a_refusal_names_the_fix() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    let private = tokens.image(PRIVATE);
    for backend in PULLERS {
        write_docker_config(&machine, json!({}));
        assert_pulls(&machine, backend, &tokens.image(PUBLIC));
        assert_fails(&machine, backend, &private, &["if the image is private"]);
        log_in(&machine, &tokens.registry.address, "wrong");
        assert_fails(&machine, backend, &private, &["the login was refused"]);
        log_in(&machine, &tokens.registry.address, PASSWORD);
        assert_fails(
            &machine,
            backend,
            &format!("{private}0"),
            &["check the name and the tag"],
        );
        assert_pulls(&machine, backend, &private);
    }
}

#[test]
fn an_identity_token_is_exchanged() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    let log_in_with = |token| {
        let auths = json!({ &tokens.registry.address: { "identitytoken": token } });
        write_docker_config(&machine, json!({ "auths": auths }));
    };
    for backend in PULLERS {
        log_in_with(IDENTITY_TOKEN);
        assert_pulls(&machine, backend, &tokens.image(PRIVATE));
        log_in_with("expired");
        assert_fails(&machine, backend, &tokens.image(PRIVATE), &["the login was refused"]);
    }
}

#[test]
fn a_token_server_that_fails_is_tried_again() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    let hang_up = Vec::new();
    tokens.fail_tokens_with([response("503 Service Unavailable", ""), hang_up]);
    assert_pulls(&machine, "bubblewrap", &tokens.image(PUBLIC));
    assert_eq!(tokens.token_server.take_requests().len(), 3);
    tokens.fail_tokens_with([response("503 Service Unavailable", "")]);
    assert_pulls(&machine, "docker", &tokens.image(PUBLIC));
}

#[test]
fn a_token_server_that_keeps_failing_is_not_taken_for_a_wrong_name_or_login() {
    let check = |backend, fault, words: &[&str]| {
        let machine = Machine::new();
        let tokens = TokenRegistry::start();
        log_in(&machine, &tokens.registry.address, PASSWORD);
        tokens.fail_tokens_with(vec![fault; 100]);
        let said = assert_fails(&machine, backend, &tokens.image(PRIVATE), words);
        assert!(!said.contains("check the name"), "{backend}: {said}");
    };
    let busy = || response("429 Too Many Requests", "");
    let firewall = response("403 Forbidden", "<p>Blocked</p>");
    // Each case waits through all the retries.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            check(
                "bubblewrap",
                busy(),
                &["token server", "429", "wait for the rate limit"],
            )
        });
        scope.spawn(|| check("docker", busy(), &["wait for the rate limit"]));
        scope.spawn(|| check("bubblewrap", firewall, &["token server", "403", "firewall"]));
    });
}

#[test]
fn retry_after_is_waited_for_unless_it_is_long() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    tokens.fail_tokens_with([response("429 Too Many Requests\r\nRetry-After: 2", "")]);
    let started = Instant::now();
    machine.ok(&format!("images pull {}", tokens.image(PUBLIC)), None);
    assert!(started.elapsed() >= Duration::from_secs(2));

    let limited = Server::start(|_| response("429 Too Many Requests\r\nRetry-After: 3600", ""));
    let image = format!("{}/{PUBLIC}", limited.address);
    assert_fails(&machine, "bubblewrap", &image, &["a wait of 3600 s", MIRRORS]);
    assert_eq!(limited.take_requests().len(), 1);
}

#[test]
fn a_login_that_cannot_be_read_stops_only_private_pulls() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    write_docker_config(&machine, json!({ "credsStore": "absent" }));
    for backend in PULLERS {
        machine.ok(
            &format!("images pull --backend {backend} {}", tokens.image(PUBLIC)),
            None,
        );
        let words = ["docker-credential-absent", "PATH", "config.json"];
        assert_fails(&machine, backend, &tokens.image(PRIVATE), &words);
    }
    host(&machine, &format!("docker rmi {}", tokens.image(PUBLIC)));
    machine.write("docker/config.json", "{");
    assert_pulls(&machine, "bubblewrap", &tokens.image(PUBLIC));
    assert_fails(&machine, "bubblewrap", &tokens.image(PRIVATE), &["is not valid JSON"]);
}

#[test]
fn a_credential_helper_is_asked_in_spite_of_an_empty_entry() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    let auths = json!({ &tokens.registry.address: { "auth": "" } });
    write_docker_config(&machine, json!({ "credsStore": "test", "auths": auths }));
    let login = json!({ "Username": "tester", "Secret": PASSWORD });
    let pull_with_helper = |exit_code: u8, repository| {
        let helper = format!("#!/bin/sh\ncat >/dev/null; echo '{login}'; exit {exit_code}");
        machine.write("bin/docker-credential-test", helper);
        let image = tokens.image(repository);
        let pull = format!("PATH=$PWD/bin:$PATH $SANDKIT images pull --backend bubblewrap {image}");
        host(&machine, &format!("chmod +x bin/*; {pull} 2>&1 && echo pulled || true"))
    };
    assert!(pull_with_helper(0, PRIVATE).ends_with("pulled\n"));
    assert!(pull_with_helper(1, PUBLIC).ends_with("pulled\n"));
    let said = pull_with_helper(1, PRIVATE);
    assert!(said.contains("docker-credential-test failed"), "{said}");
    assert!(!said.contains(PASSWORD), "{said}");
}

#[test]
fn a_registry_may_ask_for_the_login_at_the_repository_alone_or_at_its_root_alone() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    let real = tokens.registry.address.clone();
    let open_root = Server::start(move |request| match request.target() {
        "/v2/" => response("200 OK", "{}"),
        _ => request.forward_to(&real),
    });
    let real = tokens.registry.address.clone();
    let hides_repositories = Server::start(move |request| match request.header("authorization") {
        None if request.target() != "/v2/" => response("404 Not Found", ""),
        _ => request.forward_to(&real),
    });
    for front in [open_root, hides_repositories] {
        log_in(&machine, &front.address, PASSWORD);
        assert_pulls(&machine, "bubblewrap", &format!("{}/{PRIVATE}:1", front.address));
    }
}

#[test]
fn a_token_that_expires_is_renewed_and_follows_no_redirect_to_another_host() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    let real = tokens.registry.address.clone();
    let authorization = format!("Authorization: Bearer {}", tokens.user_token);
    // The second redirect stays on the storage's host, which must not bring the token back.
    let storage = Server::start(move |request| {
        if !request.target().ends_with("?signed") {
            return response(&format!("302 Found\r\nLocation: {}?signed", request.target()), "");
        }
        let mut request = request.without_login();
        request.head.push(authorization.clone());
        request.forward_to(&real)
    });
    let real = tokens.registry.address.clone();
    let redirect = format!("307 Temporary Redirect\r\nLocation: http://{}", storage.address);
    let mut has_expired = false;
    let front = Server::start(move |request| {
        if !request.target().contains("/blobs/") {
            request.forward_to(&real)
        } else if !std::mem::replace(&mut has_expired, true) {
            request.without_login().forward_to(&real)
        } else {
            response(&format!("{redirect}{}", request.target()), "")
        }
    });
    log_in(&machine, &front.address, PASSWORD);
    assert_pulls(&machine, "bubblewrap", &format!("{}/{PRIVATE}:1", front.address));
    assert_eq!(tokens.token_server.take_requests().len(), 2);
    let requests = storage.take_requests();
    let has_no_login = requests.iter().all(|request| request.header("authorization").is_none());
    assert!(requests.len() == 4 && has_no_login, "{requests:?}");
}

#[test]
fn an_identity_token_follows_no_redirect_to_another_host() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    let auths = json!({ &tokens.registry.address: { "identitytoken": IDENTITY_TOKEN } });
    write_docker_config(&machine, json!({ "auths": auths }));
    let other = Server::start(|_| response("200 OK", "{}"));
    let redirect = format!("307 Temporary Redirect\r\nLocation: http://{}/", other.address);
    tokens.fail_tokens_with([response(&redirect, "")]);
    assert_fails(
        &machine,
        "bubblewrap",
        &tokens.image(PRIVATE),
        &["redirects", &other.address],
    );
    assert!(other.take_requests().is_empty());
}

#[test]
fn an_index_may_have_an_entry_with_no_platform() {
    let machine = Machine::new();
    let tokens = TokenRegistry::start();
    let manifests = format!("http://{}/v2/{PUBLIC}/manifests", tokens.registry.address);
    let curl = format!("curl -fsS -H 'Authorization: Bearer {}'", tokens.user_token);
    let media_type = "application/vnd.docker.distribution.manifest.v2+json";
    let store = |file: &str, media_type: &str| {
        let put = format!("{curl} -X PUT -H 'Content-Type: {media_type}' --data-binary @{file} {manifests}/{file}");
        let digest = host(&machine, &format!("{put}; sha256sum {file} | head -c 64"));
        json!({ "mediaType": media_type, "digest": format!("sha256:{digest}"), "size": machine.read(file).len() })
    };
    let mut manifest = json(host(
        &machine,
        &format!("{curl} -H 'Accept: {media_type}' {manifests}/1"),
    ));
    machine.write("image", manifest.to_string());
    manifest["layers"] = json!([]);
    machine.write("other", manifest.to_string());
    let mut own = store("image", media_type);
    let architecture = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
    own["platform"] = json!({ "os": "linux", "architecture": architecture });
    let index_type = "application/vnd.oci.image.index.v1+json";
    let entries = [store("other", media_type), own];
    let index = json!({ "schemaVersion": 2, "mediaType": index_type, "manifests": entries });
    machine.write("index", index.to_string());
    store("index", index_type);
    let image = format!("{}/{PUBLIC}:index", tokens.registry.address);
    assert_pulls(&machine, "bubblewrap", &image);
}

fn run_with_mirrors(machine: &Machine, mirrors: &str, words: &str) -> Output {
    machine.command(words, None).env(MIRRORS, mirrors).output().unwrap()
}

#[test]
fn a_mirror_serves_an_image_under_its_own_name_and_gets_only_its_own_login() {
    let mirror = TokenRegistry::start();
    let origin = Server::start(|_| response("404 Not Found", ""));
    let empty = Server::start(|_| response("404 Not Found", ""));
    let from = &origin.address;
    let to = &mirror.registry.address;
    let mirrors = format!("{from}={}, {from}=http://{to}/public/, {from}={to}", empty.address);
    let digest_file = format!("data/docker/registry/v2/repositories/{PUBLIC}/_manifests/tags/1/current/link");
    let digest = mirror.registry.files.read(&digest_file);
    for backend in PULLERS {
        let machine = Machine::new();
        let run = |name: &str| {
            let words = format!("run --backend {backend} --image {from}/{name} -- /busybox cat /origin");
            run_with_mirrors(&machine, &mirrors, &words)
        };
        let assert_runs = |name: &str| {
            let output = run(name);
            assert_eq!(output.stdout, format!("{to}\n").as_bytes(), "{backend}: {output:?}");
        };
        log_in(&machine, from, PASSWORD);
        assert_runs("app:1");
        let listed = machine.ok(&format!("images --backend {backend}"), None);
        assert!(
            listed.contains(&format!("{from}/app:1")) && !listed.contains(to),
            "{listed}"
        );
        assert_runs(&format!("app@{digest}"));
        assert!(origin.take_requests().is_empty());

        // The origin's password would open the mirror's private repository, if the mirror were sent it.
        let said = String::from_utf8(run(&format!("{PRIVATE}:1")).stderr).unwrap();
        assert!(said.contains(&format!("the mirror {to}")), "{backend}: {said}");
        assert!(!origin.take_requests().is_empty());
        let requests = mirror.token_server.take_requests();
        assert!(requests.iter().all(|request| request.header("authorization").is_none()));
        log_in(&machine, to, PASSWORD);
        assert_runs(&format!("{PRIVATE}:1"));
        mirror.token_server.take_requests();
        if backend == "docker" {
            let image_id = format!("$(docker inspect -f '{{{{.Id}}}}' {from}/app:1)");
            host(&machine, &format!("docker rmi -f {image_id}"));
        }
    }
}

#[test]
fn a_mirror_that_fails_midway_is_passed_over_and_a_malformed_one_is_refused() {
    let machine = Machine::new();
    let origin = TokenRegistry::start();
    let real = origin.registry.address.clone();
    let mirror = Server::start(move |request| {
        if request.target().contains("/blobs/") {
            response("404 Not Found", "")
        } else {
            request.forward_to(&real)
        }
    });
    let mirrors = format!("{}={}", origin.registry.address, mirror.address);
    for backend in PULLERS {
        let pull = format!("images pull --backend {backend} {}", origin.image(PUBLIC));
        let refused = run_with_mirrors(&machine, "a.example=ftp://127.0.0.1:1", &pull);
        assert!(
            String::from_utf8_lossy(&refused.stderr).contains(MIRRORS),
            "{refused:?}"
        );
        let pulled = run_with_mirrors(&machine, &mirrors, &pull);
        assert!(pulled.status.success(), "{pulled:?}");
        let requests = mirror.take_requests();
        assert!(requests.iter().any(|request| request.target().contains("/blobs/")));
    }
    host(&machine, &format!("docker rmi {}", origin.image(PUBLIC)));
}
