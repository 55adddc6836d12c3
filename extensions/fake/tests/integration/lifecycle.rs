//! Specs, snapshots, and how sandboxes are found and end.

use sandkit_core::{
    ByteSize, Capability, Command, EndCause, ErrorKind, Filter, ImageConfig, Isolation, Mount, PoolOptions, Registry,
    Secret, SnapshotKind, Spec, Tmpfs,
};
use sandkit_fake::{Fake, Reply};
use tokio::time::sleep;

use crate::{kind, seconds, spawn};

#[tokio::test]
async fn a_spec_with_every_option_is_taken() {
    let spec = Spec::image("registry.example/app:1")
        .memory(ByteSize::gib(64))
        .cpus(32.0)
        .pids(100)
        .disk(ByteSize::gib(500))
        .shared_memory(ByteSize::gib(1))
        .lifetime(seconds(600))
        .user("app")
        .allow("pypi.org")
        .secret(Secret::new("TOKEN", "api.example.com", "value"))
        .mount(Mount::read_only("./missing", "/data"))
        .mount(Mount::volume("cache", "/cache"))
        .mount(Mount::tmpfs("/scratch", Tmpfs::new()))
        .label("job", "42")
        .group("team")
        .hostname("db")
        .min_isolation(Isolation::VirtualMachine)
        .allow_privilege_escalation()
        .run_entrypoint()
        .wait_healthy()
        .persistent();
    let fake = Fake::new();
    let backend = fake.backend();
    drop(backend.spawn(spec.clone()).await.unwrap());

    assert_eq!((fake.specs().len(), fake.alive().len()), (1, 1));
    assert_eq!(fake.specs()[0].get_limits(), spec.get_limits());
    assert_eq!(fake.file_calls(), []);
    let listed = backend.list(Filter::all().label("job", "42")).await.unwrap();
    let sandbox = backend.connect(&listed[0].id).await.unwrap();
    sandbox.files().write("/cache/a", "").await.unwrap();
    assert_eq!(kind(backend.spawn(spec).await), Some(ErrorKind::AlreadyExists));
    assert_eq!(backend.volumes().await.unwrap().len(), 1);
    assert_eq!(Fake::new().backend().volumes().await.unwrap().len(), 0);
}

#[tokio::test]
async fn a_lacking_capability_is_refused() {
    let fake = Fake::new()
        .without(Capability::AllowList)
        .isolation(Isolation::SharedKernel);
    for spec in [
        Spec::new().allow("pypi.org"),
        Spec::new().min_isolation(Isolation::VirtualMachine),
    ] {
        assert_eq!(kind(fake.backend().spawn(spec).await), Some(ErrorKind::Unsupported));
    }
}

#[tokio::test]
async fn a_registry_opens_the_fake_by_name() {
    let fake = Fake::new().named("docker");
    let mut registry = Registry::new();
    registry.register(fake.clone()).unwrap();
    let backend = registry.open("docker").await.unwrap();
    let sandbox = backend.spawn(Spec::new()).await.unwrap();
    assert_eq!(sandbox.id().backend(), "docker");
    assert_eq!(fake.alive()[0].id(), sandbox.id());
}

#[tokio::test]
async fn a_configured_image_runs_its_own_entry_point() {
    let mut config = ImageConfig::default();
    config.command = vec!["postgres".into()];
    config.workdir = "/srv".into();
    let fake = Fake::new();
    fake.configure_image("db", config).on("postgres", Reply::exit(4));
    let sandbox = fake.backend().spawn(Spec::image("db").run_entrypoint()).await.unwrap();
    assert_eq!(sandbox.entrypoint().wait().await.unwrap().outcome.code(), Some(4));
    assert_eq!(fake.commands()[0].cwd, "/srv");
}

#[tokio::test]
async fn snapshots_and_forks_are_independent() {
    let (fake, sandbox) = spawn().await;
    sandbox.files().write("a", "saved").await.unwrap();
    let snapshot = sandbox.snapshot(SnapshotKind::Files).await.unwrap();
    sandbox.files().write("a", "forked").await.unwrap();
    let clones = sandbox.fork(2).await.unwrap();
    clones[0].files().write("a", "changed").await.unwrap();
    sandbox.restore(&snapshot.id).await.unwrap();
    let _restored = fake.backend().spawn(Spec::snapshot(snapshot.id)).await.unwrap();
    let contents = Vec::from_iter(fake.alive().iter().filter_map(|sandbox| sandbox.read_text("a")));
    assert_eq!(contents, ["saved", "changed", "forked", "saved"]);
}

#[tokio::test(start_paused = true)]
async fn each_end_has_its_cause() {
    let fake = Fake::new();
    let backend = fake.backend();
    let spec = Spec::new().lifetime(seconds(60));
    let torn_down = backend.spawn(spec.clone()).await.unwrap();
    torn_down.teardown().await.unwrap();
    drop(backend.spawn(spec.clone()).await.unwrap());
    drop(backend.spawn(spec.clone().detached()).await.unwrap());
    let extended = backend.spawn(spec).await.unwrap();
    extended.extend_lifetime(seconds(120)).await.unwrap();
    drop(backend.connect(extended.id()).await.unwrap());
    sleep(seconds(61)).await;

    let causes = Vec::from_iter(fake.sandboxes().iter().map(|sandbox| sandbox.end_cause()));
    use EndCause::*;
    assert_eq!(causes, [Some(TornDown), Some(OwnerGone), Some(Expired), None]);
    assert_eq!(kind(torn_down.exec(Command::new("x")).await), Some(ErrorKind::Gone));
    assert_eq!(kind(backend.connect(torn_down.id()).await), Some(ErrorKind::Gone));
}

#[tokio::test(start_paused = true)]
async fn a_stop_keeps_files_and_ends_commands() {
    let fake = Fake::new();
    fake.on("serve", Reply::hang().write_file("a", "kept"));
    let spec = Spec::new().persistent().stop_when_idle(seconds(30));
    let sandbox = fake.backend().spawn(spec).await.unwrap();
    sandbox.start(Command::new("serve")).await.unwrap();
    sleep(seconds(60)).await;
    assert!(!sandbox.info().await.unwrap().stopped);
    sandbox.stop().await.unwrap();
    assert_eq!(kind(sandbox.files().read("a").await), Some(ErrorKind::Stopped));

    let again = fake.backend().start(sandbox.id()).await.unwrap();
    assert_eq!(again.files().read_text("a").await.unwrap(), "kept");
    assert!(again.processes().await.unwrap().is_empty());
    sleep(seconds(31)).await;
    assert!(again.info().await.unwrap().stopped);
}

#[tokio::test]
async fn a_pool_needs_no_rules() {
    let fake = Fake::new();
    let pool = fake.backend().pool(PoolOptions::new(Spec::new(), 1)).await.unwrap();
    pool.fill().await.unwrap();
    pool.take().await.unwrap().teardown().await.unwrap();
    pool.shutdown().await.unwrap();
    assert_eq!((fake.lines().len(), fake.alive().len()), (0, 0));
}
