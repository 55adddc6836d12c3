//! What is given as an image is recognised by its content.

use crate::common::{Machine, host};

#[test]
fn an_archives_members_may_come_in_any_order_and_in_one_folder() {
    let machine = Machine::new();
    let tag = format!("sandkit-test-order:{}", std::process::id());
    host(
        &machine,
        &format!(
            "tar -cC /bin busybox | docker import --change 'ENV FROM=config' --change 'VOLUME /store' - {tag}
            mkdir saved; docker save {tag} | tar -xC saved; docker rmi {tag}
            echo notes >saved/README; echo junk >saved/._manifest.json
            (cd saved; tar -cf ../readme-first.tar README ._manifest.json $(ls | grep -vx README))
            mkdir localhost:1; tar -czf ./localhost:1/app saved"
        ),
    );
    // The second name is also a registry reference, on loopback.
    for image in ["readme-first.tar", "localhost:1/app"] {
        let variables = machine.ok(&format!("run --image {image} -- /busybox env"), None);
        assert!(variables.contains("FROM=config"), "{image}: {variables}");
        machine.ok(&format!("run --image {image} -- /busybox test -d /store"), None);
    }
}

#[test]
fn what_is_mistaken_for_an_image_is_refused_with_the_fix() {
    let machine = Machine::new();
    machine.write("project/Dockerfile", "\u{feff}# syntax\r\nfrom scratch\r\n");
    machine.write("project/bin/tool", "");
    let id = machine.create("");
    machine.ok(&format!("export {id} saved.tar"), None);
    host(
        &machine,
        "tar -cf context.tar project; mkdir unpacked; tar -xf saved.tar -C unpacked; mkfifo pipe; mkdir -p root/bin root/usr/bin; touch root/bin/sh root/usr/bin/env; tar -cf wrapped.tar root",
    );

    for backend in ["bubblewrap", "docker"] {
        for (image, fix) in [
            ("context.tar", "sandkit build"),
            ("./pipe", "as a file"),
            ("wrapped.tar", "tar -C"),
            ("saved.tar", "--from"),
            ("./unpacked", "--from"),
        ] {
            let refusal = machine.failure(&format!("run --backend {backend} --image {image} -- true"));
            assert!(refusal.contains(fix) && refusal.contains(image), "{backend}: {refusal}");
        }
    }
    let snapshot = machine.id(&format!("snapshot {id}"));
    let refusal = machine.failure(&format!("run --backend virtual --image {snapshot} -- true"));
    assert!(
        refusal.contains("the id of a snapshot") && refusal.contains("--from"),
        "{refusal}"
    );
}
