//! What the backend `e2b` sends, beside what the official SDK sends for the same operations.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sandkit::{Command, ErrorKind, Filter, Migration, Network, SnapshotKind, Spec};
use sandkit_stand_ins::proxy::{Fault, Proxy, Seen};
use sandkit_stand_ins::{StandIn, client, provided, variables};
use serde_json::Value;

/// The rest only tell who the client is, or belong to HTTP.
const HEADERS: [&str; 8] = [
    "authorization",
    "connect-protocol-version",
    "content-type",
    "e2b-sandbox-id",
    "e2b-sandbox-port",
    "keepalive-ping-interval",
    "x-access-token",
    "x-api-key",
];

async fn python(url: &str, script: &str) {
    let program = format!("{}/2.68.0/bin/python", provided("SANDKIT_TEST_E2B_SDKS"));
    let script = format!("{}/tests/sdk/{script}", env!("CARGO_MANIFEST_DIR"));
    let output = tokio::process::Command::new(program)
        .arg(script)
        .envs(variables(url))
        .output()
        .await
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Each field of `value` with its type. What a user names is left out.
fn fields(prefix: &str, value: &Value, found: &mut BTreeSet<String>) {
    let kind = match value {
        Value::Object(_)
            if ["metadata", "envVars", "envs"]
                .iter()
                .any(|name| prefix.ends_with(name)) =>
        {
            "map"
        }
        Value::Object(inner) => {
            return inner
                .iter()
                .for_each(|(key, value)| fields(&format!("{prefix}.{key}"), value, found));
        }
        Value::Array(_) => "list",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        _ => "text",
    };
    found.insert(format!("{prefix}: {kind}"));
}

/// For each route: the headers, the query's keys and the body's fields.
fn forms(seen: Vec<Seen>) -> BTreeMap<String, BTreeSet<String>> {
    let mut forms = BTreeMap::<String, BTreeSet<String>>::new();
    for Seen {
        route,
        uri,
        headers,
        body,
        ..
    } in seen
    {
        let is_id = |part: &str| part.len() >= 24 && !part.contains('.');
        let route: Vec<_> = route
            .split('/')
            .map(|part| if is_id(part) { "ID" } else { part })
            .collect();
        let form = forms.entry(route.join("/")).or_default();
        for (name, value) in HEADERS
            .iter()
            .filter_map(|name| Some((name, headers.get(*name)?.to_str().unwrap())))
        {
            let varies = ["e2b-sandbox-id", "x-access-token"].contains(name);
            form.insert(format!("{name}: {}", if varies { "…" } else { value }));
        }
        let pairs = uri.query().into_iter().flat_map(|query| query.split('&'));
        form.extend(pairs.map(|pair| {
            format!(
                "?{}",
                if pair.starts_with("metadata") {
                    pair
                } else {
                    pair.split('=').next().unwrap()
                }
            )
        }));
        let is_framed = headers
            .get("content-type")
            .is_some_and(|kind| kind == "application/connect+json");
        if let Ok(json) = serde_json::from_slice(&body[if is_framed { 5 } else { 0 }..]) {
            fields("", &json, form);
        }
    }
    forms
}

#[tokio::test]
async fn requests_have_the_sdks_form() {
    let gateway = StandIn::on("docker").await;
    let proxy = Proxy::before(&gateway.url).await;
    python(&proxy.url, "same_operations.py").await;
    let theirs = forms(proxy.take());

    let backend = client(&proxy.url, "").await;
    proxy.take();
    let sandbox = backend.spawn(Spec::new().label("a b", "c&d").detached()).await.unwrap();
    backend.list(Filter::all().label("a b", "c&d")).await.unwrap();
    let process = sandbox.start(Command::shell("cat").open_stdin()).await.unwrap();
    process.write("input").await.unwrap();
    process.close_stdin().await.unwrap();
    process.wait().await.unwrap();
    sandbox.files().write("large", vec![0; 1 << 20]).await.unwrap();
    sandbox.files().read("large").await.unwrap();
    sandbox.extend_lifetime(Duration::from_secs(4000)).await.unwrap();
    let snapshot = sandbox.snapshot(SnapshotKind::Files).await.unwrap();
    backend.delete_snapshot(&snapshot.id).await.unwrap();
    sandbox.pause().await.unwrap();
    sandbox.resume().await.unwrap();
    sandbox.teardown().await.unwrap();
    let mut ours = forms(proxy.take());

    // The one difference: a tag lets another client find the supervisor.
    assert!(
        ours.get_mut("POST /process.Process/Start")
            .unwrap()
            .remove(".tag: text")
    );
    assert_eq!(ours.len(), 16, "{:?}", ours.keys());
    assert_eq!(ours, theirs);
}

/// Or the contract's passing on it would prove little.
#[tokio::test]
async fn the_stand_in_has_envds_weaknesses() {
    python(&StandIn::on("docker").await.url, "weaknesses.py").await;
}

/// This gateway gives no network, so the proxy plays the service, and only the requests are checked.
#[tokio::test]
async fn the_network_policy_is_mapped_or_refused() {
    let gateway = StandIn::on("docker").await;
    let proxy = Proxy::before(&gateway.url).await;
    proxy.inject("/health", 1, Fault::Answer(200, &[], String::new()));
    let backend = client(&proxy.url, "").await;
    let sandbox = backend.spawn(Spec::new().detached()).await.unwrap();
    let sent = |route: &str| -> Value {
        serde_json::from_slice(
            &proxy
                .take()
                .into_iter()
                .find(|seen| seen.route.ends_with(route))
                .unwrap()
                .body,
        )
        .unwrap()
    };
    let created = sent("/v2/sandboxes");
    assert_eq!(
        [
            &created["allow_internet_access"],
            &created["network"]["allowPublicTraffic"]
        ],
        [false, false]
    );
    for (network, body) in [
        (
            Network::allow(["*.Example.com", "192.0.2.0/24"]),
            r#"{"allowOut":["*.example.com","192.0.2.0/24"],"denyOut":["0.0.0.0/0"]}"#,
        ),
        (Network::Public, r#"{"allow_internet_access":true}"#),
        (
            Network::None,
            r#"{"allow_internet_access":false,"denyOut":["0.0.0.0/0"]}"#,
        ),
    ] {
        proxy.inject("/network", 1, Fault::Answer(204, &[], String::new()));
        sandbox.set_network(network).await.unwrap();
        assert_eq!(sent("/network"), serde_json::from_str::<Value>(body).unwrap());
    }
    for spec in [Spec::new().allow("example.com:443"), Spec::new().allow("example.com")] {
        assert_eq!(backend.spawn(spec).await.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    assert_eq!(
        backend.spawn(Spec::image("python:3.12")).await.unwrap_err().kind(),
        ErrorKind::ImageNotFound
    );
    assert_eq!(gateway.empty().await, 1);
}

#[tokio::test]
async fn a_folder_moves_from_docker_to_e2b_and_back() {
    const FILL: &str = r#"git init -q repo; cd repo; python3 -m venv --without-pip venv; seq 300000 >large; mkdir empty
        echo x >"$(printf 'odd\n\377')"; ln -s nowhere dangling; git add large; git -c user.name=n -c user.email=e commit -qm first
        chown -hR 1234:55 venv; chmod 4751 large"#;
    const LIST: &str = r"cd repo; find . -mindepth 1 -printf '%p %y %m %U:%G %Ts %l\n' | sort; find . -type f -exec sha256sum {} + | sort";
    let list = async |sandbox: &sandkit::Sandbox| sandbox.exec(Command::shell(LIST)).await.unwrap().stdout;
    let (gateway, docker, image) = (
        StandIn::on("docker").await,
        sandkit::open("docker").await.unwrap(),
        provided("SANDKIT_TEST_IMAGE"),
    );
    let source = docker.spawn(Spec::image(&image)).await.unwrap();
    assert!(
        source
            .exec(Command::shell(format!("set -e; {FILL}")))
            .await
            .unwrap()
            .success()
    );
    let moving = |image: &str| Migration::new().folder("repo").spec(Spec::image(image));
    let there = source
        .migrate_with(&client(&gateway.url, "").await, moving("base"))
        .await
        .unwrap()
        .sandbox;
    let back = there.migrate_with(&docker, moving(&image)).await.unwrap().sandbox;
    let listings =
        [list(&source).await, list(&there).await, list(&back).await].map(|text| text.escape_ascii().to_string());
    assert!(listings[0].contains("./large f 4751 0:0") && listings[0].contains(".git/HEAD"));
    assert_eq!([&listings[1], &listings[2]], [&listings[0]; 2]);
    tokio::try_join!(source.teardown(), there.teardown(), back.teardown()).unwrap();
}

#[tokio::test]
async fn another_client_restores_a_snapshot_with_its_settings() {
    let gateway = StandIn::on("docker").await;
    let source = client(&gateway.url, "")
        .await
        .spawn(Spec::new().env("A", "1").user("user").workdir("/tmp/w"))
        .await
        .unwrap();
    source.files().write("file", "kept").await.unwrap();
    let (id, other) = (
        source.snapshot(SnapshotKind::Files).await.unwrap().id,
        client(&gateway.url, "").await,
    );
    let copy = other.spawn(Spec::snapshot(id.clone())).await.unwrap();
    assert_eq!(
        copy.exec(Command::shell("echo $A $(whoami) $PWD; cat file"))
            .await
            .unwrap()
            .stdout_text(),
        "1 user /tmp/w\nkept"
    );
    other.delete_snapshot(&id).await.unwrap();
    assert_eq!(gateway.empty().await, 2);
}
