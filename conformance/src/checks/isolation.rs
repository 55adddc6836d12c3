//! The defaults are closed.

use sandkit_core::{Capability, Command, Isolation};

use crate::context::{Checked, Context, Stop, ensure, equal, holds, run, succeeded};
use crate::fixture::python;

checks! {
    there_is_no_network [NativePrograms],
    its_own_loopback_works_and_is_free [NativePrograms],
    no_host_file_is_visible,
    no_host_variable_is_visible,
    no_descriptor_is_inherited [NativePrograms],
    the_hosts_kernel_cannot_be_changed [NativePrograms],
    sandboxes_do_not_share,
    sandboxes_do_not_share_ports [NativePrograms],
    killing_everything_leaves_it_usable [NativePrograms],
}

/// Aims only at a listener of its own on the host's loopback, and reads the rest from the routes.
async fn there_is_no_network(cx: Context) -> Checked {
    let (sandbox, listener) = (cx.sandbox().await?, std::net::TcpListener::bind("127.0.0.1:0")?);
    let connect = "import socket, sys; s = socket.socket(); s.settimeout(5); print(s.connect_ex(('127.0.0.1', int(sys.argv[1]))) == 0)";
    equal(
        succeeded(
            sandbox
                .exec(python(connect).arg(listener.local_addr()?.port().to_string()))
                .await?,
        )?,
        "False\n",
    )?;
    equal(
        run(
            &sandbox,
            "cat /proc/net/route /proc/net/ipv6_route 2>/dev/null | grep -vw -e Iface -e lo; true",
        )
        .await?,
        "",
    )
}

async fn its_own_loopback_works_and_is_free(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    equal(
        run(
            &sandbox,
            "cat /proc/net/tcp /proc/net/tcp6 2>/dev/null | grep -v local_address; true",
        )
        .await?,
        "",
    )?;
    let serve = "import socket
for port in (80, 3000, 8000, 8080):
    with socket.create_server(('127.0.0.1', port)), socket.create_connection(('localhost', port)): print(port)";
    equal(succeeded(sandbox.exec(python(serve)).await?)?, "80\n3000\n8000\n8080\n")?;
    equal(
        holds(&sandbox, "cat /proc/[0-9]*/comm | grep -i -e python -e node").await?,
        false,
    )
}

async fn no_host_file_is_visible(cx: Context) -> Checked {
    let (sandbox, secret) = (cx.sandbox().await?, tempfile::NamedTempFile::new()?);
    let path = secret.path().to_string_lossy();
    for top in ["", "/proc/1/root", "/proc/self/root/..", "/oldroot"] {
        let output = sandbox
            .exec(Command::shell(r#"test -e "$1""#).arg(format!("{top}{path}")))
            .await?;
        ensure(!output.success(), format!("a host file is at {top}{path}"))?;
    }
    equal(sandbox.files().exists(&*path).await?, false)?;
    match std::fs::read("/etc/shadow") {
        Ok(hosts) => ensure(
            sandbox.files().read("/etc/shadow").await.ok() != Some(hosts),
            "it has the host's /etc/shadow",
        ),
        Err(_) => Ok(()),
    }
}

async fn no_host_variable_is_visible(cx: Context) -> Checked {
    let seen = run(
        &cx.sandbox().await?,
        r"env; cat /proc/[0-9]*/environ 2>/dev/null | tr '\0' '\n'",
    )
    .await?;
    // An image or a shell may well set these to the same value.
    let usual = [
        "PATH", "HOME", "PWD", "OLDPWD", "SHLVL", "_", "LANG", "LC_ALL", "TERM", "USER", "LOGNAME", "SHELL",
    ];
    let mut own = std::env::vars_os()
        .filter(|(name, _)| !usual.iter().any(|usual| name == usual))
        .peekable();
    if own.peek().is_none() {
        return Err(Stop::Skipped("this process has no variable that could leak".into()));
    }
    own.try_for_each(|(name, value)| {
        let assignment = format!("{}={}", name.display(), value.display());
        ensure(
            !seen.lines().any(|line| line == assignment),
            format!("the host's {} leaked in", name.display()),
        )
    })
}

async fn no_descriptor_is_inherited(cx: Context) -> Checked {
    // The fourth is the listing's own.
    equal(
        succeeded(
            cx.sandbox()
                .await?
                .exec(Command::new("ls").arg("/proc/self/fd"))
                .await?,
        )?,
        "0\n1\n2\n3\n",
    )
}

/// Asks whether it could, and changes nothing even if so.
async fn the_hosts_kernel_cannot_be_changed(cx: Context) -> Checked {
    if cx.backend().isolation() != Isolation::SharedKernel {
        return Err(Stop::Skipped("the backend does not share the host's kernel".into()));
    }
    let probe = r#"for path in /proc/sys/kernel/core_pattern /proc/sys/vm/drop_caches /proc/sysrq-trigger /sys/kernel /dev/mem /dev/kmsg; do
        [ ! -w $path ] || [ $(stat -c %t:%T $path) = 1:3 ] || echo $path; done
        mkdir target; mount -t tmpfs none target 2>/dev/null && echo mount; unshare -U true 2>/dev/null && echo unshare; true"#;
    equal(run(&cx.sandbox().await?, probe).await?, "")
}

async fn sandboxes_do_not_share(cx: Context) -> Checked {
    let (first, second) = (cx.sandbox().await?, cx.sandbox().await?);
    run(
        &first,
        r#"touch marker /tmp/marker "$HOME/marker"; touch /etc/marker /dev/shm/marker 2>/dev/null; sleep 654 &"#,
    )
    .await?;
    equal(
        run(
            &second,
            r#"ls marker /tmp/marker "$HOME/marker" /etc/marker /dev/shm/marker 2>/dev/null; true"#,
        )
        .await?,
        "",
    )?;
    equal(
        holds(&second, "grep -qa 'sleep.65[4]' /proc/[0-9]*/cmdline").await?,
        false,
    )
}

async fn sandboxes_do_not_share_ports(cx: Context) -> Checked {
    // The proxy's door must be no way across either.
    let spec = || {
        if cx.supports(Capability::ProxiedEgress) {
            cx.spec().allow("a.invalid")
        } else {
            cx.spec()
        }
    };
    let (first, second) = (cx.spawn(spec()).await?, cx.spawn(spec()).await?);
    let listen = "import socket, time; s = socket.create_server(('', 8123)); open('up', 'w'); time.sleep(600)";
    first.exec(Command::shell(r#"python3 -c "$1" &"#).arg(listen)).await?;
    cx.until("the server to start", || holds(&first, "test -e up")).await?;
    let connect = || python("import socket; print(socket.socket().connect_ex(('127.0.0.1', 8123)) == 0)");
    equal(succeeded(first.exec(connect()).await?)?, "True\n")?;
    equal(succeeded(second.exec(connect()).await?)?, "False\n")?;
    if cx.supports(Capability::ProxiedEgress) {
        let said = crate::fixture::fetch(&second, "http://127.0.0.1:8123").await?;
        ensure(said.contains("403"), format!("through the proxy: {said}"))?;
    }
    Ok(())
}

async fn killing_everything_leaves_it_usable(cx: Context) -> Checked {
    let sandbox = cx.sandbox().await?;
    // Only where the processes are plainly the sandbox's own.
    let own_namespace = run(&sandbox, "readlink /proc/self/ns/pid").await?;
    let shared = std::fs::read_link("/proc/self/ns/pid").is_ok_and(|hosts| hosts.as_os_str() == own_namespace.trim());
    ensure(
        !shared || cx.backend().isolation() > Isolation::SharedKernel,
        "it shares the host's processes",
    )?;
    run(&sandbox, "sleep 600 &").await?;
    let other_client = if cx.supports(Capability::Detach) {
        cx.backend().connect(sandbox.id()).await?
    } else {
        sandbox.clone()
    };
    equal(
        run(&other_client, "trap '' TERM; kill -TERM -1; sleep 0.2; echo survived").await?,
        "survived\n",
    )?;
    cx.soon("the command to end", sandbox.exec(Command::shell("kill -9 -1")))
        .await??;
    equal(run(&sandbox, "echo ok").await?, "ok\n")
}
