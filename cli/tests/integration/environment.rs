//! What programs find in a sandbox besides the image, on each backend that runs here. See also `programs`.

use std::os::unix::net::UnixListener;

use crate::common::{BACKENDS, Machine, host, test_image};

fn is_root() -> bool {
    rustix::process::getuid().is_root()
}

/// An image of busybox, in the folder `image`, with these files.
fn small_image(machine: &Machine, files: &[(&str, &str)]) {
    host(
        machine,
        "mkdir -p image/bin; cp /bin/busybox image/bin; image/bin/busybox --list | grep -vx busybox | xargs -I{} ln -s busybox image/bin/{}",
    );
    for (path, text) in files {
        machine.write(&format!("image/{path}"), text);
    }
}

#[test]
fn root_has_the_same_capabilities_groups_and_devices_everywhere() {
    let machine = Machine::new();
    small_image(
        &machine,
        &[
            ("etc/passwd", "root:x:0:0::/root:/bin/sh\n"),
            ("etc/group", "root:x:0:\nwheel:x:10:root\n"),
        ],
    );
    let script = "grep -E 'CapEff|CapBnd' /proc/self/status; stat -c %a /dev/shm; stat -f -c '%b %S' /dev | { read count size; echo $((count * size >> 20)); }";
    for backend in BACKENDS {
        let run = |script| machine.ok(&format!("run --backend {backend} --image ./image"), Some(script));
        // gVisor's /dev is in its own kernel's memory, and reports no size.
        let found = run(script);
        let expected = "CapEff:\t00000000800425fb\nCapBnd:\t00000000800425fb\n1777\n";
        assert!(
            found.starts_with(expected) && (backend == "gvisor" || found.ends_with("\n64\n")),
            "{backend}: {found}"
        );
        if is_root() {
            assert_eq!(run("id -G"), "0 10\n", "{backend}");
        }
    }
    host(
        &machine,
        "docker rmi $(docker images -q --filter label=sandkit.source=$PWD/image)",
    );
}

#[test]
fn the_own_name_is_added_to_the_images_hosts_file_and_is_no_change() {
    let machine = Machine::new();
    small_image(&machine, &[("etc/hosts", "10.0.0.1 database")]);
    for backend in ["bubblewrap", "gvisor"] {
        let id = machine.create(&format!("--backend {backend} --image ./image"));
        let hosts = machine.ok(&format!("exec {id} -- cat /etc/hosts"), None);
        assert!(
            hosts.starts_with("10.0.0.1 database\n127.0.0.1\tlocalhost sandbox"),
            "{hosts}"
        );
        assert_eq!(machine.ok(&format!("diff {id}"), None), "");
    }
    machine.write("hosts", "10.0.0.2 mine\n");
    machine.ok("run --image ./image --mount hosts:/etc/hosts:rw -- true", None);
    assert_eq!(machine.read("hosts"), "10.0.0.2 mine\n");
}

#[test]
fn a_socket_in_a_mount_can_be_connected_to() {
    let machine = Machine::new();
    machine.write("data/file", "");
    let _listener = UnixListener::bind(machine.path("data/socket")).unwrap();
    for backend in BACKENDS {
        let words = format!("run --backend {backend} --image {} --mount data:/data", test_image());
        machine.ok(
            &words,
            Some(r#"python3 -c 'import socket as s; s.socket(s.AF_UNIX).connect("/data/socket")'"#),
        );
    }
}

#[test]
fn a_mount_is_usable_whoever_owns_it() {
    let machine = Machine::new();
    host(
        &machine,
        "mkdir -m 700 data; [ $(id -u) != 0 ] || chown 200000:200000 data",
    );
    machine.ok("run --mount data:/data:rw", Some("echo written >/data/file"));
    assert_eq!(machine.read("data/file"), "written\n");
}

#[test]
fn changes_under_a_volume_are_in_diffs_and_snapshots() {
    let machine = Machine::new();
    small_image(
        &machine,
        &[
            ("store/kept", "1"),
            ("store/edited", "2"),
            ("store/folder/deleted", "3"),
        ],
    );
    let tag = format!("sandkit-test-volume:{}", std::process::id());
    host(
        &machine,
        &format!("tar -cC image . | docker import --change 'VOLUME /store /new/empty' - {tag}"),
    );
    let id = machine.create(&format!("--backend docker --image {tag}"));
    let diff = |id: &str| machine.ok(&format!("diff {id}"), None);
    let unchanged = diff(&id);
    machine.ok(
        &format!("exec {id}"),
        Some("echo 4 >/store/edited; rm -r /store/folder; echo 5 >/new/empty/added"),
    );
    let clone = machine.id(&format!("fork {id}"));
    let files = machine.ok(&format!("exec {clone}"), Some("grep -r . /store /new | sort"));
    let diffs = [diff(&id), diff(&clone)];
    machine.ok(&format!("rm {id} {clone}"), None);
    host(&machine, &format!("docker rmi {tag}"));

    assert_eq!(unchanged, "");
    assert_eq!(files, "/new/empty/added:5\n/store/edited:4\n/store/kept:1\n");
    assert_eq!(diffs, ["A /new/empty/added\nC /store/edited\nD /store/folder\n"; 2]);
}

#[test]
fn a_copied_worktree_gets_a_warning_and_a_whole_repository_gets_none() {
    let machine = Machine::new();
    host(
        &machine,
        "git init -q main; git -C main -c user.name=n -c user.email=n@example.com commit -q --allow-empty -m first
        git -C main worktree add -q ../linked
        mkdir main/module; echo 'gitdir: ../.git/modules/module' >main/module/.git",
    );
    let warns = |folder: &str| {
        let output = machine.run(&format!("run --copy-in {folder}:project -- true"), None);
        String::from_utf8(output.stderr).unwrap().contains("git will not work")
    };
    assert_eq!(["linked", "main/module", "main"].map(warns), [true, true, false]);
}

#[test]
fn the_host_image_has_the_settings_to_which_usr_links() {
    // Debian's Python, which the tests install, links to this file.
    let script = "python3 -c 'import sitecustomize' && test ! -e /etc/shadow";
    Machine::new().ok("run", Some(script));
}
