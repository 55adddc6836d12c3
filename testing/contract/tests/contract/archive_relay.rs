//! One folder travels through seven backends, as an archive that each writes for the next.

use sandkit::{Export, Spec};
use sandkit_stand_ins::calls::run;
use sandkit_stand_ins::hosted::{ModalMock, Service};
use sandkit_stand_ins::{StandIn, client, provided};

const WORK: &str = r#"set -e; mkdir -p tree/empty tree/locked; cd tree
    git init -q .; seq 900000 >large; head -c 300000 /dev/urandom >noise; : >'a b'; echo x >"$(printf 'odd\n\377')"
    printf '#!/bin/sh\necho ran\n' >script; chmod 4751 script; ln -s script link; ln -s /nowhere dangling
    echo x >locked/file; git add .; git -c user.name=t -c user.email=t@t commit -qm first
    chmod 555 locked; chmod 1777 empty; find . -exec touch -h -d @1500000000 {} +; touch -d @1000000000 large"#;
const DESCRIBE: &str = r#"set -e; cd tree; find . -mindepth 1 -printf '%p %y %m %U:%G %Ts %l\n' | LC_ALL=C sort | od -An -c | cksum
    find . -type f -exec cksum {} + | LC_ALL=C sort | cksum; ./link; git log --format=%s"#;

#[tokio::main]
pub(crate) async fn relay() {
    let (image, folder, e2b) = (
        provided("SANDKIT_TEST_IMAGE"),
        tempfile::tempdir().unwrap(),
        StandIn::on("docker").await,
    );
    let hosted = async |service: Service| service.client(&service.start().await.0, "").await;
    let open = async |name| sandkit::open(name).await.unwrap();
    let mut sandbox = open("bubblewrap").await.spawn(Spec::image(&image)).await.unwrap();
    run(&sandbox, WORK).await;
    let before = run(&sandbox, DESCRIBE).await;
    assert!(before.ends_with("ran\nfirst\n"), "{before}");
    for (backend, image) in [
        (open("kubernetes").await, "debian:test"),
        (hosted(Service::Daytona).await, "default"),
        (hosted(Service::Vercel).await, "default"),
        (ModalMock::start().await.client("").await, "debian:bookworm-slim"),
        (client(&e2b.url, "").await, "base"),
        (open("docker").await, &image),
    ] {
        let archive = folder.path().join(backend.name());
        sandbox
            .export_with(&archive, Export::new().folder("/workspace"))
            .await
            .unwrap();
        sandbox.teardown().await.unwrap();
        sandbox = backend.spawn(Spec::archive(archive).with_image(image)).await.unwrap();
        assert_eq!(run(&sandbox, DESCRIBE).await, before, "on {}", backend.name());
        println!("The folder is intact on {}.", backend.name());
    }
    sandbox.teardown().await.unwrap();
}
