//! Images, confinement and failures that are particular to bubblewrap.

use std::fs;
use std::os::unix::fs::symlink;

use crate::common::{open, provided, stdout};
use sandkit_core::{ByteSize, Capability, Command, ErrorKind, Mount, NotStarted, Outcome, Sandbox, Spec};

async fn spawn(spec: Spec) -> sandkit_core::Result<Sandbox> {
    open("").await?.spawn(spec).await
}

/// One static program, and nothing else.
fn bare_image() -> tempfile::TempDir {
    let image = tempfile::tempdir().unwrap();
    fs::copy("/bin/busybox", image.path().join("busybox")).unwrap();
    image
}

fn spec_of(image: &tempfile::TempDir) -> Spec {
    Spec::image(image.path().to_str().unwrap())
}

#[tokio::test]
async fn an_image_needs_no_shell_no_libc_and_no_etc() {
    let sandbox = spawn(spec_of(&bare_image()).user("4321")).await.unwrap();
    sandbox.files().write("note", "hello").await.unwrap();
    assert_eq!(
        sandbox
            .exec(Command::new("/busybox").args(["cat", "note"]))
            .await
            .unwrap()
            .stdout,
        b"hello"
    );
    assert_eq!(sandbox.files().list(".").await.unwrap().len(), 1);
    let shell = sandbox.exec(Command::shell("true")).await.unwrap();
    assert_eq!(shell.outcome, Outcome::NotStarted(NotStarted::NoSuchProgram));
    assert!(shell.stderr_text().contains("the image has no shell"));
}

#[tokio::test]
async fn a_changed_folder_is_a_new_image_and_is_never_written() {
    let image = bare_image();
    for text in ["first", "second"] {
        fs::write(image.path().join("version"), text).unwrap();
        let files = spawn(spec_of(&image)).await.unwrap().files();
        assert_eq!(files.read_text("/version").await.unwrap(), text);
        files.remove("/busybox").await.unwrap();
    }
    assert_eq!(image.path().read_dir().unwrap().count(), 2);
}

#[tokio::test]
async fn changes_to_an_image_stay_in_their_sandbox() {
    let spec = Spec::image(provided("SANDKIT_TEST_IMAGE"));
    let (first, second) = (
        open("users=one")
            .await
            .unwrap()
            .spawn(spec.clone().user("user"))
            .await
            .unwrap(),
        spawn(spec).await.unwrap(),
    );
    assert_eq!(
        stdout(
            &first,
            "id -un; echo $HOME; echo changed >/etc/debian_version; rm /usr/bin/curl"
        )
        .await,
        "user\n/home/user\n"
    );
    // The kernel refuses to rename a folder of the image, so this one is copied.
    first.files().rename("/usr/share/git-core", "/moved").await.unwrap();
    stdout(
        &first,
        "test -d /moved/templates/hooks && test ! -e /usr/share/git-core",
    )
    .await;
    stdout(
        &second,
        "! grep changed /etc/debian_version && test -e /usr/bin/curl && test -d /usr/share/git-core",
    )
    .await;
}

#[tokio::test]
async fn an_images_links_cannot_steer_a_mount_onto_the_host() {
    let (image, victim, data) = (
        bare_image(),
        tempfile::tempdir_in("/var/tmp").unwrap(),
        tempfile::tempdir().unwrap(),
    );
    symlink(
        format!("/oldroot{}", victim.path().display()),
        image.path().join("data"),
    )
    .unwrap();
    let backend = open(&format!("program={}", provided("SANDKIT_TEST_OLD_BWRAP")))
        .await
        .unwrap();
    let sandbox = backend
        .spawn(spec_of(&image).mount(Mount::writable(data.path(), "/data/inner")))
        .await
        .unwrap();
    sandbox.files().write("/data/inner/file", "").await.unwrap();
    assert_eq!(
        (
            victim.path().read_dir().unwrap().count(),
            data.path().join("file").exists()
        ),
        (0, true)
    );

    symlink(victim.path(), image.path().join("dev")).unwrap();
    assert_eq!(
        backend.spawn(spec_of(&image)).await.unwrap_err().kind(),
        ErrorKind::InvalidImage
    );
}

#[tokio::test]
async fn the_host_image_shows_programs_read_only_and_no_secrets() {
    let sandbox = spawn(Spec::new()).await.unwrap();
    assert_eq!(
        sandbox.files().write("/usr/bin/planted", "").await.unwrap_err().kind(),
        ErrorKind::ReadOnly
    );
    let private = "ls -dA /home/* /root/.[!.]* /var/* /run/* /opt/* /etc/shadow /etc/ssh /etc/ssl/private /usr/local/etc/* 2>/dev/null; true";
    assert_eq!(stdout(&sandbox, private).await, "");
    let error = spawn(Spec::new().mount(Mount::read_only("/tmp", "/usr/missing")))
        .await
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[tokio::test]
async fn a_mount_that_would_be_covered_or_overreach_is_refused() {
    let data = tempfile::tempdir().unwrap();
    let mount = |guest| Mount::writable(data.path(), guest);
    let spec = Spec::image(provided("SANDKIT_TEST_IMAGE"));
    assert_eq!(
        spawn(spec.clone().mount(mount("/run/x")).mount(mount("/var/run/x")))
            .await
            .unwrap_err()
            .kind(),
        ErrorKind::InvalidInput
    );
    let single_user = open("users=one").await.unwrap();
    let refusal = single_user
        .spawn(spec.user("user").mount(mount("/data")))
        .await
        .err()
        .map(|error| error.kind());
    assert_eq!(
        refusal,
        rustix::process::getuid().is_root().then_some(ErrorKind::Unsupported)
    );
}

#[tokio::test]
async fn a_mount_does_not_show_sandkits_own_folders() {
    let parent = tempfile::tempdir().unwrap();
    // Also longer than a socket's path may be.
    let home = parent.path().join("long".repeat(40));
    let backend = open(&format!("home={}", home.display())).await.unwrap();
    let sandbox = backend
        .spawn(Spec::new().mount(Mount::writable(parent.path(), "/host")))
        .await
        .unwrap();
    assert_eq!(
        stdout(&sandbox, "cd /host/long*; find . | sort").await,
        ".\n./cache\n./state\n"
    );
    sandbox.teardown().await.unwrap();
}

#[tokio::test]
async fn the_agent_and_the_hosts_devices_are_out_of_reach() {
    let sandbox = spawn(Spec::new()).await.unwrap();
    // The modes that these files have anyway, so that a failure of this test harms nothing.
    let probes = "chmod 666 /dev/null && echo device; chmod 444 /proc/meminfo && echo proc; ls -A /sys/firmware; \
                  ls /sys/class/net | grep -vx lo; cat /proc/1/environ && echo environ; readlink /proc/1/fd/0; \
                  readlink /proc/$PPID/fd/0; test -w /dev/.sandkit && echo program; true";
    assert_eq!(stdout(&sandbox, probes).await, "");
}

#[tokio::test]
async fn the_seccomp_filter_refuses_what_namespaces_do_not_cover() {
    let calls = [
        ("keyctl", libc::SYS_keyctl, 0),
        ("io_uring", libc::SYS_io_uring_setup, 0),
        ("clone3", libc::SYS_clone3, 0),
        ("vsock", libc::SYS_socket, 40),
    ];
    let sandbox = spawn(Spec::new()).await.unwrap();
    let script = "import ctypes, errno, sys; c = ctypes.CDLL(None, use_errno=True); \
                  c.syscall(int(sys.argv[1]), int(sys.argv[2]), 0, 0); print(errno.errorcode[ctypes.get_errno()], end='')";
    for (name, number, argument) in calls {
        let output = sandbox
            .exec(Command::new("python3").args(["-c", script, &number.to_string(), &argument.to_string()]))
            .await
            .unwrap();
        assert_eq!(
            output.stdout_text(),
            if name == "clone3" { "ENOSYS" } else { "EPERM" },
            "{name}"
        );
    }
}

/// A 64-bit program can make 32-bit calls too, so these must meet the same filter.
#[cfg(target_arch = "x86_64")]
#[tokio::test]
async fn the_seccomp_filter_also_covers_32_bit_calls() {
    // Runs `push rbx; mov eax, NUMBER; mov ebx, ARGUMENT; xor ecx, ecx; xor edx, edx; int 0x80; pop rbx; ret`.
    const CALL_32_BIT: &str = "import ctypes, mmap, struct, sys
page = mmap.mmap(-1, 4096, prot=7)
page.write(struct.pack('<BBIBI', 0x53, 0xb8, int(sys.argv[1]), 0xbb, int(sys.argv[2])) + bytes.fromhex('31c931d2cd805bc3'))
print(ctypes.CFUNCTYPE(ctypes.c_int)(ctypes.addressof(ctypes.c_char.from_buffer(page)))(), end='')";
    let sandbox = spawn(Spec::new()).await.unwrap();
    for (name, number, argument, expected) in [
        ("getuid32", 199, 0, 0),
        ("unshare", 310, libc::CLONE_NEWUSER, -libc::EPERM),
        ("keyctl", 288, 0, -libc::EPERM),
        ("socket", 359, libc::AF_VSOCK, -libc::EPERM),
        ("socketcall", 102, 1, -libc::EPERM),
        ("clone3", 435, 0, -libc::ENOSYS),
    ] {
        let command = Command::new("python3").args(["-c", CALL_32_BIT, &number.to_string(), &argument.to_string()]);
        let output = sandbox.exec(command).await.unwrap();
        assert_eq!(output.stdout_text(), expected.to_string(), "{name}: {output:?}");
    }
}

#[tokio::test]
async fn a_sandbox_that_dies_at_its_memory_limit_says_so() {
    let backend = open("").await.unwrap();
    let spawned = backend.spawn(Spec::new().memory(ByteSize::mib(32))).await;
    if !backend.capabilities().supports(Capability::MemoryLimit) {
        return assert_eq!(spawned.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    // Files in memory belong to no command, so the kernel has only the agent to kill.
    let error = spawned
        .unwrap()
        .files()
        .write("/dev/large", vec![1; 64 << 20])
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.message()),
        (ErrorKind::Gone, "the sandbox died at its memory limit")
    );
}

/// By another process, or a fork by another test could hold it open and make it unrunnable.
fn write_program(path: &std::path::Path, script: &str) {
    let mut write = std::process::Command::new("sh");
    write
        .args(["-c", r#"printf %s "$1" >"$0"; chmod 755 "$0""#])
        .arg(path)
        .arg(script);
    assert!(write.status().is_ok_and(|status| status.success()));
}

#[tokio::test]
async fn a_host_mount_that_goes_during_the_start_costs_no_spawn() {
    let folder = tempfile::tempdir().unwrap();
    let (stub, tries) = (folder.path().join("bwrap"), folder.path().join("tries"));
    let script = format!(
        "#!/bin/sh\nPATH=/usr/bin:/bin\n[ \"$1\" = --version ] || echo >>{0}\n[ \"$1\" = --version ] || [ $(wc -l <{0}) -gt 2 ] && exec bwrap \"$@\"\n\
         echo \"bwrap: Can't bind mount / on /: Unable to apply mount flags: Invalid argument\" >&2; exit 1\n",
        tries.display()
    );
    write_program(&stub, &script);
    let sandbox = open(&format!("program={}", stub.display()))
        .await
        .unwrap()
        .spawn(Spec::new())
        .await
        .unwrap();
    assert_eq!(
        (&*stdout(&sandbox, "echo ok").await, fs::read(tries).unwrap().len()),
        ("ok\n", 3)
    );
    sandbox.teardown().await.unwrap();
}

/// A stub stands in for hosts that we do not have, and fails with their words.
#[tokio::test]
async fn a_host_that_forbids_namespaces_gets_the_cause_and_the_fix() {
    let folder = tempfile::tempdir().unwrap();
    for (index, (complaint, fix)) in [
        (
            "loopback: Failed RTM_NEWADDR: Operation not permitted",
            "apparmor_parser",
        ),
        ("setting up uid map: Permission denied", "apparmor_parser"),
        ("No permissions to create a new namespace", "namespaces"),
        (
            "Can't mount proc on /newroot/proc: Operation not permitted",
            "systempaths=unconfined",
        ),
    ]
    .into_iter()
    .enumerate()
    {
        let stub = folder.path().join(index.to_string());
        let script = format!(
            "#!/bin/sh\n[ \"$1\" = --version ] && exec echo bubblewrap 0.9.0\necho \"bwrap: {complaint}\" >&2; exit 1\n"
        );
        write_program(&stub, &script);
        let backend = open(&format!("program={}&home={}", stub.display(), folder.path().display()))
            .await
            .unwrap();
        let error = backend.spawn(Spec::new()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
        assert!(
            error.message().contains(complaint) && error.fix().unwrap().contains(fix),
            "{error}"
        );
        assert_eq!(folder.path().join("state/bubblewrap").read_dir().unwrap().count(), 0);
    }
}
