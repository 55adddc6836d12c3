//! Typed settings, and locators.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use sandkit::backends::*;
use sandkit::driver::BackendFactory;
use sandkit::{ByteSize, Command, ErrorKind, Locator, Result, Spec};

const MINUTE: Duration = Duration::from_secs(60);

/// The keys of the rows in the tables of settings on a backend's page.
fn documented_keys(page: &str) -> BTreeSet<String> {
    let text = std::fs::read_to_string(format!("{}/../docs/backends/{page}.md", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let tables = text
        .split("\n\n")
        .filter(|paragraph| paragraph.starts_with("| Setting "));
    let first_cells = tables.flat_map(str::lines).filter_map(|row| row.split('|').nth(1));
    let keys = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    keys.map(String::from).collect()
}

/// Asserts that `built` sets every setting of `factory`, and returns their keys.
#[track_caller]
fn keys_of(factory: impl BackendFactory, built: Result<String>) -> BTreeSet<String> {
    let built = built.unwrap();
    let query = built.strip_prefix(&format!("{}?", factory.name())).unwrap();
    let keys = BTreeSet::from_iter(query.split('&').map(|pair| pair.split('=').next().unwrap().to_owned()));
    assert_eq!(keys, factory.settings().iter().map(|key| key.to_string()).collect());
    keys
}

macro_rules! with_hosted_settings {
    ($builder:expr) => {
        $builder
            .lease(MINUTE)
            .max_lifetime(MINUTE)
            .request_timeout(MINUTE)
            .create_wait(MINUTE)
            .to_backend_string()
    };
}

#[test]
fn every_documented_setting_has_a_method() {
    let bubblewrap = Bubblewrap::builder().program("a").users(BubblewrapUsers::One).home("a");
    let docker = Docker::builder()
        .host("a")
        .context("a")
        .runtime("a")
        .channel(DockerChannel::Engine)
        .agent("a")
        .home("a");
    let gvisor = Gvisor::builder()
        .program("a")
        .platform(GvisorPlatform::Ptrace)
        .terminal(GvisorTerminal::Basic)
        .home("a");
    let mut local = keys_of(Bubblewrap::new(), bubblewrap.to_backend_string());
    local.extend(keys_of(Docker::new(), docker.to_backend_string()));
    local.extend(keys_of(Gvisor::new(), gvisor.to_backend_string()));
    let firecracker = Firecracker::builder()
        .program("a")
        .jailer("none")
        .kernel("a")
        .memory(ByteSize::gib(1))
        .cpu_check(true)
        .home("a");
    let kubernetes = Kubernetes::builder()
        .kubeconfig("a")
        .context("a")
        .namespace("a")
        .runtime_class("a")
        .node_selector([("a", "b")])
        .tolerations(["a"])
        .pull_secrets(["a"])
        .pod_template("a")
        .init_image("a")
        .network(KubernetesNetwork::Policy)
        .lease(MINUTE)
        .max_lifetime(MINUTE)
        .schedule_timeout(MINUTE)
        .start_timeout(MINUTE)
        .agent("a");
    let e2b = E2b::builder()
        .template("a")
        .templates([("a", "b")])
        .image_env(false)
        .ports(E2bPorts::Public);
    let daytona = Daytona::builder().image("a").images([("a", "b")]);
    let vercel = Vercel::builder().image("a").images([("a", "b")]);
    let pages = [
        ("local", local),
        (
            "firecracker",
            keys_of(Firecracker::new(), firecracker.to_backend_string()),
        ),
        ("kubernetes", keys_of(Kubernetes::new(), kubernetes.to_backend_string())),
        ("e2b", keys_of(E2b::new(), with_hosted_settings!(e2b))),
        ("services", keys_of(Daytona::new(), with_hosted_settings!(daytona))),
        ("services", keys_of(Vercel::new(), with_hosted_settings!(vercel))),
        #[cfg(feature = "modal")]
        (
            "modal",
            keys_of(
                Modal::new(),
                with_hosted_settings!(Modal::builder().app("a").image("a").images([("a", "b")])),
            ),
        ),
    ];
    for (page, keys) in pages {
        let documented = documented_keys(page);
        assert!(
            !documented.is_empty() && documented.is_subset(&keys),
            "{page}: {documented:?}"
        );
    }
    assert!(Virtual::new().settings().is_empty());
}

#[tokio::test]
async fn any_path_reaches_the_backend_and_a_locator_finds_the_sandbox_there() {
    let scratch = tempfile::tempdir().unwrap();
    let home = scratch.path().join("a&b=c%41+ é?");
    let builder = Bubblewrap::builder().home(&home).users(BubblewrapUsers::One);
    let settings = builder.to_backend_string().unwrap();
    let sandbox = builder.open().await.unwrap().spawn(Spec::image("host")).await.unwrap();
    assert!(home.is_dir());
    sandbox.files().write("mark", "here").await.unwrap();

    assert_eq!(
        sandkit::connect(sandbox.id()).await.unwrap_err().kind(),
        ErrorKind::Gone
    );
    let stored = serde_json::to_string(&Locator::new(&settings, sandbox.id().clone()).unwrap()).unwrap();
    let found = sandkit::connect_at(&serde_json::from_str(&stored).unwrap())
        .await
        .unwrap();
    assert_eq!(found.files().read_text("mark").await.unwrap(), "here");
    assert!(Locator::new("docker", sandbox.id().clone()).is_err());
    sandbox.teardown().await.unwrap();
}

#[tokio::test]
async fn a_wrong_value_is_refused_by_name() {
    let on_loopback =
        Daytona::builder().variables([("DAYTONA_API_KEY", "k"), ("DAYTONA_V2_API_URL", "http://127.0.0.1:9")]);
    for (key, error) in [
        (
            "home",
            Docker::builder()
                .home(OsStr::from_bytes(b"\xff"))
                .to_backend_string()
                .unwrap_err(),
        ),
        (
            "pull_secrets",
            Kubernetes::builder()
                .pull_secrets(["a,b"])
                .to_backend_string()
                .unwrap_err(),
        ),
        (
            "templates",
            E2b::builder()
                .templates([("a", "b=c")])
                .to_backend_string()
                .unwrap_err(),
        ),
        ("program", Bubblewrap::builder().program("").open().await.unwrap_err()),
        ("lease", on_loopback.lease(Duration::ZERO).open().await.unwrap_err()),
    ] {
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert!(error.message().contains(&format!("`{key}`")), "{error}");
    }
}

#[test]
fn debug_shows_no_value() {
    let e2b = E2b::builder().variables([("E2B_API_KEY", "hunter2")]);
    let docker = Docker::builder().host("tcp://user:hunter2@127.0.0.1:9");
    let locator: Locator = "docker-1?host=hunter2".parse().unwrap();
    let shown = format!("{e2b:?} {docker:?} {locator:?}");
    assert!(shown.contains("host") && !shown.contains("hunter2"), "{shown}");
    assert_eq!(e2b.to_backend_string().unwrap(), "e2b");
}

#[tokio::test]
async fn a_global_wrapper_holds_for_a_builder_and_for_connect() {
    // Other tests may share this process, so the rule matches only this test's line.
    const LINE: &str = "echo refused everywhere";
    sandkit::wrap_backends(|backend| {
        backend.with_middleware(async move |call| {
            if call.line().is_some_and(|line| line == LINE) {
                return Err(call.deny("not this line"));
            }
            call.run().await
        })
    });
    let backend = Bubblewrap::builder().open().await.unwrap();
    let sandbox = backend.spawn(Spec::image("host")).await.unwrap();
    for handle in [sandkit::connect(sandbox.id()).await.unwrap(), sandbox] {
        let error = handle.exec(Command::shell(LINE)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    }
}
