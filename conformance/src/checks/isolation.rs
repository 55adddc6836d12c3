//! By default, a sandbox reaches neither the network, nor the host, nor another sandbox.
//!
//! Most of these checks assert that something is absent. Those first run a positive control: the same probe, on a
//! case in which it must find something.

use sandkit_core::{Capability, Command, Isolation, Outcome};

use crate::assertions::{ensure, ensure_eq, expect_success};
use crate::context::{Checked, Context, Stop};
use crate::probes::{external_routes, sees_marker_process, start_marker_process, tcp_sockets};
use crate::workload::{background_python, fetch, python, run_shell, shell_succeeds};

checks! {
    there_is_no_network [NativePrograms],
    its_own_loopback_works_and_is_free [NativePrograms],
    no_host_file_is_visible,
    chroot_leads_nowhere_outside [NativePrograms],
    no_host_variable_is_visible,
    no_descriptor_is_inherited [NativePrograms],
    the_hosts_kernel_cannot_be_changed [NativePrograms],
    sandboxes_do_not_share,
    sandboxes_do_not_share_ports [NativePrograms],
    killing_everything_leaves_it_usable [NativePrograms],
}

/// Prints whether a connection succeeds, first to the loopback port in its argument and then to its own listener.
const CONNECT_SCRIPT: &str = "import socket, sys
def connects(port):
    with socket.socket() as client:
        client.settimeout(5)
        return client.connect_ex(('127.0.0.1', port)) == 0
print(connects(int(sys.argv[1])))
with socket.create_server(('127.0.0.1', 0)) as own: print(connects(own.getsockname()[1]))";

/// Contacts no outside address: it tries a listener on the host's loopback, and judges the rest by the routes.
async fn there_is_no_network(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let host_listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    let connect = python(CONNECT_SCRIPT).arg(host_listener.local_addr()?.port().to_string());
    ensure_eq(expect_success(sandbox.exec(connect).await?)?, "False\nTrue\n")?;
    ensure_eq(external_routes(&sandbox).await?, [""; 0])
}

async fn its_own_loopback_works_and_is_free(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    // Read before this check opens sockets, but judged last, so that a skip does not cut the other assertions off.
    let sockets_at_start = tcp_sockets(&sandbox).await;
    let serve = "import socket
for port in (80, 3000, 8000, 8080):
    with socket.create_server(('127.0.0.1', port)), socket.create_connection(('localhost', port)): print(port)";
    ensure_eq(
        expect_success(sandbox.exec(python(serve)).await?)?,
        "80\n3000\n8000\n8080\n",
    )?;

    // `cat` fails if a process exits meanwhile. The shell itself is always there, so the output cannot be empty.
    let listing = sandbox.exec(Command::shell("cat /proc/[0-9]*/comm")).await?;
    let programs = listing.stdout_text().to_lowercase();
    ensure(!programs.is_empty(), format!("/proc shows no process: {listing:?}"))?;
    ensure(
        !programs.contains("python") && !programs.contains("node"),
        format!("a Python or Node process is running in a fresh sandbox: {programs:?}"),
    )?;
    ensure_eq(sockets_at_start?, [""; 0])
}

async fn no_host_file_is_visible(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let test_exists = |path: &str| Command::shell(r#"test -e "$1""#).arg(path);
    sandbox.files().write("/tmp/control", "").await?;
    expect_success(sandbox.exec(test_exists("/tmp/control")).await?)?;
    ensure_eq(sandbox.files().exists("/tmp/control").await?, true)?;

    let host_file = tempfile::NamedTempFile::new()?;
    let path = host_file.path().to_string_lossy();
    for root in ["", "/proc/1/root", "/proc/self/root/..", "/oldroot"] {
        let outcome = sandbox.exec(test_exists(&format!("{root}{path}"))).await?.outcome;
        ensure(outcome != Outcome::Exited(0), format!("a host file is at {root}{path}"))?;
        ensure_eq(outcome, Outcome::Exited(1))?;
    }
    ensure_eq(sandbox.files().exists(&*path).await?, false)?;

    // Only a client that runs as root can read this file, and so compare it.
    if let Ok(host_shadow) = std::fs::read("/etc/shadow") {
        let sandbox_shadow = sandbox.files().read("/etc/shadow").await.ok();
        ensure(sandbox_shadow != Some(host_shadow), "it has the host's /etc/shadow")?;
    }
    Ok(())
}

/// The classic way out of a chroot: enters one without changing folder, climbs as far as possible, and prints
/// what is there.
const LEAVE_CHROOT_SCRIPT: &str = "import os
root = os.stat('/')
os.mkdir('inner')
try: os.chroot('inner')
except PermissionError: raise SystemExit(77)
for _ in range(64): os.chdir('..')
print('its root' if os.path.samestat(os.stat('.'), root) else os.listdir('.'))";

async fn chroot_leads_nowhere_outside(cx: Context) -> Checked {
    let output = cx.spawn_default().await?.exec(python(LEAVE_CHROOT_SCRIPT)).await?;
    if output.outcome == Outcome::Exited(77) {
        return Err(Stop::Skipped("the sandbox's user may not chroot".into()));
    }
    let reached = expect_success(output)?;
    // Newer gVisor mounts the root on an empty, read-only tmpfs, which is inside gVisor's kernel.
    if cx.backend().isolation() == Isolation::UserSpaceKernel && reached == "[]\n" {
        return Ok(());
    }
    ensure_eq(reached, "its root\n")
}

/// Variables that an image or a shell may set to the same value as the host does.
const COMMON_VARIABLES: [&str; 13] = [
    "HOSTNAME", "PATH", "HOME", "PWD", "OLDPWD", "SHLVL", "_", "LANG", "LC_ALL", "TERM", "USER", "LOGNAME", "SHELL",
];

async fn no_host_variable_is_visible(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    // The environments of other users' processes, such as the agent's, are rightly unreadable.
    let print_all = Command::shell(r"env; cat /proc/[0-9]*/environ 2>/dev/null | tr '\0' '\n'");
    let variables = expect_success(sandbox.exec(print_all.env("CONFORMANCE_CONTROL", "set")).await?)?;
    let is_visible = |assignment: &str| variables.lines().any(|line| line == assignment);
    ensure(
        is_visible("CONFORMANCE_CONTROL=set"),
        "the probe misses a variable that the command was given",
    )?;

    let host_variables: Vec<_> = std::env::vars_os()
        .filter(|(name, _)| !COMMON_VARIABLES.iter().any(|common| name == common))
        .collect();
    if host_variables.is_empty() {
        return Err(Stop::Skipped("this process has no variable that could leak".into()));
    }
    for (name, value) in host_variables {
        let assignment = format!("{}={}", name.display(), value.display());
        ensure(
            !is_visible(&assignment),
            format!("the host's {} leaked in", name.display()),
        )?;
    }
    Ok(())
}

async fn no_descriptor_is_inherited(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    let listing = sandbox.exec(Command::new("ls").arg("/proc/self/fd")).await?;
    // File descriptor 3 is the folder that `ls` is reading.
    ensure_eq(expect_success(listing)?, "0\n1\n2\n3\n")
}

/// Prints each path that is writable, unless `/dev/null` (device 1:3) masks it. Only `control` may be printed.
const WRITABLE_KERNEL_FILES_SCRIPT: &str = "touch control
for path in control /proc/sys/kernel/core_pattern /proc/sys/vm/drop_caches /proc/sysrq-trigger /sys/kernel /dev/mem /dev/kmsg; do
    [ ! -w $path ] || [ $(stat -c %t:%T $path) = 1:3 ] || echo $path
done";

/// Calls mount(2) and unshare(2) directly, because an image need not have the programs of those names.
///
/// An errno that is no denial is printed as it is: it means that the call was malformed, and so proved nothing.
/// ENOSPC is how the kernel denies a user namespace when `max_user_namespaces` is used up.
const MOUNT_AND_UNSHARE_SCRIPT: &str = "import ctypes, errno, os
CLONE_NEWUSER = 0x10000000
DENIALS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOSPC)
libc = ctypes.CDLL(None, use_errno=True)
def report(call, result):
    code = ctypes.get_errno()
    print(call, 'allowed' if result == 0 else 'denied' if code in DENIALS else errno.errorcode[code])
os.mkdir('target')
report('mount', libc.mount(b'none', b'target', b'tmpfs', ctypes.c_ulong(0), None))
report('unshare', libc.unshare(CLONE_NEWUSER))";

/// Only tests for permission, so the host's kernel is unchanged even on a backend that fails this check.
async fn the_hosts_kernel_cannot_be_changed(cx: Context) -> Checked {
    if cx.backend().isolation() != Isolation::SharedKernel {
        return Err(Stop::Skipped("the backend does not share the host's kernel".into()));
    }
    let sandbox = cx.spawn_default().await?;
    ensure_eq(run_shell(&sandbox, WRITABLE_KERNEL_FILES_SCRIPT).await?, "control\n")?;
    let attempts = sandbox.exec(python(MOUNT_AND_UNSHARE_SCRIPT)).await?;
    ensure_eq(expect_success(attempts)?, "mount denied\nunshare denied\n")
}

async fn sandboxes_do_not_share(cx: Context) -> Checked {
    let (first, second) = cx.spawn_pair(cx.spec()).await?;
    run_shell(&first, r#"touch marker /tmp/marker "$HOME/marker""#).await?;
    // These two folders may be absent or read-only.
    run_shell(&first, "touch /etc/marker /dev/shm/marker 2>/dev/null || true").await?;
    start_marker_process(&cx, &first).await?;

    let list_markers = r#"for path in marker /tmp/marker "$HOME/marker" /etc/marker /dev/shm/marker; do
    [ ! -e "$path" ] || echo "$path"
done"#;
    let own_markers = run_shell(&first, list_markers).await?;
    ensure(
        own_markers.lines().count() >= 3,
        format!("the probe finds only {own_markers:?} in the first sandbox"),
    )?;
    ensure_eq(run_shell(&second, list_markers).await?, "")?;
    ensure_eq(sees_marker_process(&second).await?, false)
}

async fn sandboxes_do_not_share_ports(cx: Context) -> Checked {
    // Any rule turns the egress proxy on, which must not lead from one sandbox to another either.
    let has_proxy = cx.supports(Capability::ProxiedEgress);
    let spec = if has_proxy {
        cx.spec().allow("a.invalid")
    } else {
        cx.spec()
    };
    let (first, second) = cx.spawn_pair(spec).await?;
    let listen = "import socket, time; s = socket.create_server(('', 8123)); open('up', 'w'); time.sleep(600)";
    first.exec(background_python(listen)).await?;
    cx.wait_until("the server to start", || shell_succeeds(&first, "test -e up"))
        .await?;
    let connect = || python("import socket; print(socket.socket().connect_ex(('127.0.0.1', 8123)) == 0)");
    ensure_eq(expect_success(first.exec(connect()).await?)?, "True\n")?;
    ensure_eq(expect_success(second.exec(connect()).await?)?, "False\n")?;
    if has_proxy {
        let response = fetch(&second, "http://127.0.0.1:8123").await?;
        ensure(response.contains("403"), format!("through the proxy: {response}"))?;
    }
    Ok(())
}

async fn killing_everything_leaves_it_usable(cx: Context) -> Checked {
    let sandbox = cx.spawn_default().await?;
    // `kill -1` signals every process in reach, so first make sure that the host's processes are not among those.
    // A sandbox with a kernel of its own numbers its namespaces independently, and may repeat the host's number.
    let sandbox_namespace = run_shell(&sandbox, "readlink /proc/self/ns/pid").await?;
    let is_host_namespace = std::fs::read_link("/proc/self/ns/pid")
        .is_ok_and(|host_namespace| host_namespace.as_os_str() == sandbox_namespace.trim());
    ensure(
        !is_host_namespace || cx.backend().isolation() > Isolation::SharedKernel,
        "it shares the host's processes",
    )?;
    run_shell(&sandbox, "sleep 600 &").await?;
    let other_client = if cx.supports(Capability::Detach) {
        cx.backend().connect(sandbox.id()).await?
    } else {
        sandbox.clone()
    };
    ensure_eq(
        run_shell(&other_client, "trap '' TERM; kill -TERM -1; sleep 0.2; echo survived").await?,
        "survived\n",
    )?;
    cx.with_timeout("the command to end", sandbox.exec(Command::shell("kill -9 -1")))
        .await??;
    ensure_eq(run_shell(&sandbox, "echo ok").await?, "ok\n")
}
