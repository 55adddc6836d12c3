//! Engines that we do not have, played by the real one in a [`Disguise`].

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};

use sandkit_core::{Capability, Caveat, ErrorKind, Mount, Spec};
use serde_json::{Value, json};

use crate::common::{docker, test_image};
use crate::disguise::Disguise;

fn has_caveat(caveats: &[Caveat], name: &str) -> bool {
    caveats.iter().any(|caveat| caveat.name() == name)
}

fn with_mount(source: &Path) -> Spec {
    Spec::image(test_image()).mount(Mount::read_only(source, "/data"))
}

fn data_mount(create_request: &mut Value) -> Option<&mut Value> {
    let mounts = create_request["HostConfig"]["Mounts"].as_array_mut()?;
    mounts.iter_mut().find(|mount| mount["Target"] == "/data")
}

fn make_folder_of_age(path: &Path, days: u64) {
    fs::create_dir_all(path).unwrap();
    let time = SystemTime::now() - Duration::from_secs(days * 24 * 3600);
    File::open(path).unwrap().set_modified(time).unwrap();
}

#[tokio::test]
async fn a_read_only_mount_is_recursive_only_where_the_kernel_and_the_runtime_can() {
    let folder = tempfile::tempdir().unwrap();
    for (kernel, mount_option, is_recursive) in [
        ("6.8.0-31-generic", "rro", true),
        ("4.18.0-553.el8_10.x86_64", "rro", false),
        // runsc does not list `rro`.
        ("6.8.0-31-generic", "ro", false),
    ] {
        let features = json!({ "mountOptions": [mount_option] }).to_string();
        let runtime = json!({ "status": { "org.opencontainers.runtime-spec.features": features } });
        let disguise = Disguise {
            version: json!({ "ApiVersion": "1.47" }),
            info: json!({ "KernelVersion": kernel, "DefaultRuntime": "runc", "Runtimes": { "runc": runtime } }),
            on_create: Box::new(|_| Err((500, "the request is all that this test needs".into()))),
        };
        let engine = disguise.start();
        engine
            .open("")
            .await
            .unwrap()
            .spawn(with_mount(folder.path()))
            .await
            .unwrap_err();
        let expected = if is_recursive {
            json!({ "ReadOnlyForceRecursive": true })
        } else {
            json!({ "NonRecursive": true })
        };
        let mut request = engine.last_create.lock().unwrap();
        assert_eq!(
            data_mount(&mut request).unwrap()["BindOptions"],
            expected,
            "{kernel} {mount_option}"
        );
    }
}

#[tokio::test]
async fn an_engine_in_a_local_virtual_machine_has_mounts() {
    for (name, component, has_mounts) in [
        ("colima", "Engine", true),
        ("colima-work", "Engine", true),
        ("lima-rancher-desktop", "Engine", true),
        ("orbstack", "Engine", true),
        ("localhost.localdomain", "Podman Engine", true),
        ("build-server", "Podman Engine", false),
        ("limassol", "Engine", false),
    ] {
        let disguise = Disguise {
            version: json!({ "Components": [{ "Name": component, "Version": "1" }] }),
            info: json!({ "Name": name }),
            ..Disguise::default()
        };
        let backend = disguise.start().open("").await.unwrap();
        assert_eq!(
            backend.capabilities().supports(Capability::Mounts),
            has_mounts,
            "{name}"
        );
    }
}

/// The virtual machine shares only `home`. It has an unrelated folder at `twin`, as `docker run -v` leaves behind.
#[tokio::test]
async fn a_folder_that_the_virtual_machine_does_not_share_is_refused() {
    let host = tempfile::tempdir().unwrap();
    let virtual_machine = tempfile::tempdir().unwrap();
    for name in ["home", "twin", "absent"] {
        make_folder_of_age(&host.path().join(name), 1);
    }
    make_folder_of_age(&virtual_machine.path().join("twin"), 2);
    fs::write(host.path().join("home/note"), "shared").unwrap();
    let own_disk = virtual_machine.path().to_owned();
    let disguise = Disguise {
        info: json!({ "Name": "colima" }),
        on_create: Box::new(move |request| {
            let Some(mount) = data_mount(request) else {
                return Ok(());
            };
            let source = mount["Source"].as_str().unwrap().to_owned();
            if source.ends_with("absent") {
                let reason = "invalid mount config for type \"bind\": bind source path does not exist";
                return Err((400, format!("{reason}: {source}")));
            }
            if source.ends_with("twin") {
                mount["Source"] = json!(own_disk.join("twin"));
            }
            Ok(())
        }),
        ..Disguise::default()
    };
    let engine = disguise.start();
    let backend = engine.open("").await.unwrap();

    for (source, guest) in [("home", "/data/note"), ("home/note", "/data")] {
        let sandbox = backend.spawn(with_mount(&host.path().join(source))).await.unwrap();
        assert_eq!(sandbox.files().read_text(guest).await.unwrap(), "shared");
        sandbox.teardown().await.unwrap();
    }
    for name in ["absent", "twin"] {
        let error = backend.spawn(with_mount(&host.path().join(name))).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert!(
            error.message().contains(name) && error.fix().unwrap().contains("Colima"),
            "{error}"
        );
    }
    let id = engine.last_create.lock().unwrap()["Labels"]["sandkit.id"].take();
    assert_eq!(
        docker(&format!("ps -aq --filter label=sandkit.id={}", id.as_str().unwrap())),
        ""
    );
}

#[tokio::test]
async fn a_runtime_can_be_named_by_its_shim_from_docker_23_on() {
    const KATA: &str = "io.containerd.kata.v2";

    let engine_of = |api_version: &str| Disguise {
        version: json!({ "ApiVersion": api_version, "MinAPIVersion": "1.24" }),
        on_create: Box::new(|request| {
            let runtime = request["HostConfig"]["Runtime"].take();
            if runtime.is_null() || runtime == KATA {
                return Ok(());
            }
            Err((
                400,
                format!("failed to start shim: failed to resolve runtime path: runtime {runtime} binary not installed"),
            ))
        }),
        ..Disguise::default()
    };
    let engine = engine_of("1.42").start();
    let backend = engine.open(&format!("runtime={KATA}")).await.unwrap();
    let sandbox = backend.spawn(Spec::image(test_image())).await.unwrap();
    assert_eq!(engine.last_create.lock().unwrap()["HostConfig"]["Runtime"], KATA);
    sandbox.teardown().await.unwrap();

    let backend = engine.open("runtime=io.containerd.absent.v2").await.unwrap();
    let error = backend.spawn(Spec::image(test_image())).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unavailable && error.fix().unwrap().contains("shim"),
        "{error}"
    );

    for (api_version, runtime) in [("1.41", KATA), ("1.42", "kata"), ("1.42", "/bin/shim.v2")] {
        let refused = engine_of(api_version).start().open(&format!("runtime={runtime}")).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unavailable, "{runtime}");
    }
}

#[tokio::test]
async fn selinux_is_a_caveat_of_a_sandbox_with_a_mount_and_stays_on() {
    let folder = tempfile::tempdir().unwrap();
    let engine_with = |option: &str| Disguise {
        info: json!({ "SecurityOptions": ["name=seccomp,profile=default", option] }),
        ..Disguise::default()
    };
    let backend = engine_with("name=apparmor").start().open("").await.unwrap();
    assert!(!has_caveat(backend.caveats(), "selinux_mounts"));

    let engine = engine_with("name=selinux").start();
    let backend = engine.open("").await.unwrap();
    assert!(has_caveat(backend.caveats(), "selinux_mounts"));
    for (spec, expected) in [(Spec::image(test_image()), false), (with_mount(folder.path()), true)] {
        let sandbox = backend.spawn(spec).await.unwrap();
        assert_eq!(
            has_caveat(&sandbox.info().await.unwrap().caveats, "selinux_mounts"),
            expected
        );
        assert!(!engine.last_create.lock().unwrap().to_string().contains("label="));
        sandbox.teardown().await.unwrap();
    }
}

#[tokio::test]
async fn storage_with_no_upper_folder_to_read_is_a_caveat() {
    let backend_with = async |driver: &str, runtime: &str| {
        let disguise = Disguise {
            info: json!({ "Driver": driver, "DefaultRuntime": runtime }),
            ..Disguise::default()
        };
        disguise.start().open("").await.unwrap()
    };
    for (driver, runtime, expected) in [
        ("overlay2", "runsc", false),
        ("overlayfs", "runc", false),
        ("overlayfs", "runsc", true),
        ("zfs", "runc", true),
    ] {
        let backend = backend_with(driver, runtime).await;
        assert_eq!(
            has_caveat(backend.caveats(), "changes_by_size_and_time"),
            expected,
            "{driver} {runtime}"
        );
    }
    let sandbox = backend_with("btrfs", "runc")
        .await
        .spawn(Spec::image(test_image()))
        .await
        .unwrap();
    assert!(has_caveat(sandbox.caveats(), "changes_by_size_and_time"));
    sandbox.teardown().await.unwrap();
}
