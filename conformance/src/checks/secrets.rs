//! A secret's value reaches the host that the secret is for, and nothing else. The sandbox sees only a placeholder.

use sandkit_core::{
    Capability, Command, ErrorKind, Export, Fork, Records, Sandbox, SandboxId, Secret, SnapshotKind, Spec,
};

use crate::assertions::{ensure, ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};
use crate::test_server::{HOST, TestServer};
use crate::workload::{fetch, fetch_command, python, run_shell};

checks! {
    only_its_host_gets_the_value [Secrets],
    the_value_is_nowhere_to_be_found [Secrets],
    the_tunnel_the_handshake_and_the_request_must_agree [Secrets],
    its_host_must_prove_who_it_is [Secrets],
    it_needs_no_proxy_variable [Secrets, TransparentEgress],
    other_authorities_stay_trusted [Secrets],
    a_later_client_supplies_it_again [Secrets, Detach],
    a_fork_has_it_and_a_restore_must_be_given_it [Secrets, FilesSnapshot],
}

/// An HTTPS server and a secret for it. The secret's value is random, so that no program can contain it by chance.
struct Api {
    server: TestServer,
    value: String,
}

impl Api {
    async fn start() -> Checked<Self> {
        Ok(Self {
            server: TestServer::https(&[HOST]).await?,
            value: SandboxId::random("value")?.to_string(),
        })
    }

    fn secret(&self) -> Secret {
        Secret::new("TOKEN", self.server.address(), &self.value).trusting(&self.server.ca_certificate)
    }

    fn spec(&self, cx: &Context) -> Spec {
        cx.spec().allow(self.server.allow_rule()).secret(self.secret())
    }

    /// Sends the server a request with the secret's placeholder in a header.
    async fn call(&self, sandbox: &Sandbox) -> Checked<String> {
        expect_success(
            sandbox
                .exec(fetch_command(&self.server.url()).arg(AUTHORIZATION_HEADER))
                .await?,
        )
    }

    /// Fails unless the proxy replaces the placeholder in a request from `sandbox` with the value.
    async fn expect_value_from(&self, sandbox: &Sandbox) -> Checked {
        ensure_eq(self.call(sandbox).await?, "hello")?;
        let request = self.server.traffic().requests.pop().unwrap_or_default();
        ensure(
            request.contains(&format!("Authorization: Bearer {}\r\n", self.value)),
            "its host did not get the value",
        )
    }

    /// Fails unless the proxy refuses a request from `sandbox`, for lack of the value.
    async fn expect_value_missing_from(&self, sandbox: &Sandbox) -> Checked {
        let response = self.call(sandbox).await?;
        ensure(
            response.contains("403") && response.contains("lacks the value of TOKEN@"),
            format!("without the value: {response}"),
        )
    }
}

const AUTHORIZATION_HEADER: &str = "Authorization: Bearer $TOKEN";

async fn only_its_host_gets_the_value(cx: Context) -> Checked {
    let api = Api::start().await?;
    let other = TestServer::https(&[HOST, "localhost"]).await?;
    let plain = TestServer::http().await?;
    let over_http = Secret::new("TOKEN", plain.address(), &api.value);
    let spec = api
        .spec(&cx)
        .secret(over_http)
        .allow(plain.allow_rule())
        .allow(other.allow_rule())
        .allow("localhost");
    let sandbox = cx.spawn(spec).await?;
    let placeholder = api.secret().placeholder();
    ensure_eq(run_shell(&sandbox, "printf %s $TOKEN").await?, placeholder.as_str())?;
    api.expect_value_from(&sandbox).await?;
    sandbox
        .files()
        .write("/tmp/other.pem", other.ca_certificate.clone())
        .await?;
    for (server, url) in [
        (&other, other.url()),
        (&other, format!("https://localhost:{}", other.port)),
        (&plain, plain.url()),
    ] {
        let fetch = fetch_command(&url)
            .arg(AUTHORIZATION_HEADER)
            .env("SSL_CERT_FILE", "/tmp/other.pem");
        ensure_eq(expect_success(sandbox.exec(fetch).await?)?, "hello")?;
        let request = server.traffic().requests.pop().unwrap_or_default();
        ensure(
            request.contains(&placeholder) && !request.contains(&api.value),
            format!("{url} got more than the placeholder"),
        )?;
    }
    let encode = "import base64, sys; print(base64.b64encode(b'git:' + sys.argv[1].encode()).decode(), end='')";
    let encode_basic_auth = async |password: &str| expect_success(sandbox.exec(python(encode).arg(password)).await?);
    let sent = encode_basic_auth(&placeholder).await?;
    let expected = encode_basic_auth(&api.value).await?;
    let url = format!("{}/{placeholder}", api.server.url());
    expect_success(
        sandbox
            .exec(fetch_command(&url).arg(format!("Authorization: Basic {sent}")))
            .await?,
    )?;
    let request = api.server.traffic().requests.pop().unwrap_or_default();
    ensure(
        request.contains(&expected) && !request.contains(&api.value),
        "a password must be filled in, and a path must not",
    )
}

async fn the_value_is_nowhere_to_be_found(cx: Context) -> Checked {
    let api = Api::start().await?;
    let folder = tempfile::tempdir()?;
    let records = Records::at(folder.path());
    let sandbox = cx.track(cx.backend().with_records(&records).spawn(api.spec(&cx)).await?);
    api.expect_value_from(&sandbox).await?;
    // The search is given only the value's start and end, or its own command line would hold the value. A decoy with
    // the same start and end is the positive control.
    let (start, end) = api.value.split_at(api.value.len() - 8);
    let end = &end[2..];
    run_shell(&sandbox, &format!("printf '%s!!%s' {start} {end} >decoy")).await?;
    let searched_paths =
        "/workspace /tmp /etc /root /home /run /var/tmp /var/log /dev/shm /proc/[0-9]*/environ /proc/[0-9]*/cmdline";
    let search = Command::shell(format!(
        r#"grep -rahoE -D skip "$1(!!|[0-9a-f]{{2}})$2" . {searched_paths} 2>/dev/null | sort -u"#
    ));
    ensure_eq(
        expect_success(sandbox.exec(search.args([start, end])).await?)?,
        format!("{start}!!{end}\n"),
    )?;

    let archive = folder.path().join("archive");
    let export = if cx.supports(Capability::LayerArchives) {
        Export::new()
    } else {
        Export::new().folder(".")
    };
    sandbox.export_with(&archive, export).await?;
    let described = format!("{:?} {sandbox:?} {:?}", sandbox.info().await?, api.spec(&cx));
    sandbox.teardown().await?;
    for (source, bytes, expected) in [
        ("archive", std::fs::read(&archive)?, format!("{start}!!{end}")),
        ("record", std::fs::read(records.path(sandbox.id()))?, "TOKEN@".into()),
        ("description", described.into_bytes(), "TOKEN@".into()),
    ] {
        let text = String::from_utf8_lossy(&bytes);
        ensure_eq(
            (source, text.contains(&expected), text.contains(&api.value)),
            (source, true, false),
        )?;
    }
    Ok(())
}

async fn the_tunnel_the_handshake_and_the_request_must_agree(cx: Context) -> Checked {
    let api = Api::start().await?;
    let sandbox = cx.spawn(api.spec(&cx)).await?;
    let script = r"import os, socket, ssl, sys, urllib.parse
proxy, target = urllib.parse.urlparse(os.environ['https_proxy']), sys.argv[1]
own, lax = target.split(':')[0], ssl._create_unverified_context()
def ask(name, start, hosts):
    s = socket.create_connection((proxy.hostname, proxy.port))
    s.sendall(f'CONNECT {target} HTTP/1.1\r\n\r\n'.encode()); answer = b''
    while not answer.endswith(b'\r\n\r\n'): answer += s.recv(1)
    try: s = lax.wrap_socket(s, server_hostname=name)
    except OSError: return 'closed'
    lines = [start + ' HTTP/1.1', 'X-Key: ' + os.environ['TOKEN']] + ['Host: ' + host for host in hosts]
    s.sendall('\r\n'.join(lines + ['', '']).encode())
    return s.recv(12).decode()[9:]
print(ask('other.invalid', 'GET /', [target]), ask(None, 'GET /', [target]), ask(own, 'GET /', ['other.invalid']),
    ask(own, 'GET /', [own]), ask(own, 'GET /', ['other.invalid:443@' + target]), ask(own, 'GET /', []), ask(own, 'GET /', [target, 'other.invalid']),
    ask(own, 'GET https://other.invalid/', [target]), ask(own, 'TRACE /', [target]), ask(own, 'GET /', [target]))";
    // The script tries two wrong TLS server names, six wrong `Host` headers or request targets, the `TRACE` method,
    // and last a correct request. It prints the status of each.
    let response = expect_success(sandbox.exec(python(script).arg(api.server.address())).await?)?;
    ensure_eq(
        (response.as_str(), api.server.traffic().requests.len()),
        ("closed closed 421 421 421 421 421 421 405 200\n", 1),
    )
}

async fn its_host_must_prove_who_it_is(cx: Context) -> Checked {
    let api = Api::start().await?;
    let misnamed_server = TestServer::https(&["other.invalid"]).await?;
    let sandbox = cx
        .spawn(api.spec(&cx).allow(misnamed_server.allow_rule()).secret(Secret::new(
            "TOKEN",
            misnamed_server.address(),
            "x",
        )))
        .await?;
    let for_api = Secret::new("TOKEN", api.server.address(), &api.value);
    let for_misnamed_server = Secret::new("TOKEN", misnamed_server.address(), &api.value);
    expect_error(
        sandbox.supply_secret(for_api.clone().trusting("no certificate")).await,
        ErrorKind::InvalidInput,
    )?;
    // The server's certificate is, in turn: from a CA that the host does not trust, from another CA than the secret
    // trusts, and for another host name.
    for (server, secret) in [
        (&api.server, for_api.clone()),
        (&api.server, for_api.trusting(&misnamed_server.ca_certificate)),
        (
            &misnamed_server,
            for_misnamed_server.trusting(&misnamed_server.ca_certificate),
        ),
    ] {
        sandbox.supply_secret(secret).await?;
        let response = expect_success(
            sandbox
                .exec(fetch_command(&server.url()).arg(AUTHORIZATION_HEADER))
                .await?,
        )?;
        ensure(
            response.contains("502") && response.contains("certificate"),
            format!("it was not refused: {response}"),
        )?;
        ensure_eq(server.traffic().requests.len(), 0)?;
    }
    Ok(())
}

async fn it_needs_no_proxy_variable(cx: Context) -> Checked {
    let api = Api::start().await?;
    let spec = ["https_proxy", "HTTPS_PROXY"]
        .into_iter()
        .fold(api.spec(&cx), |spec, name| spec.env(name, ""));
    let sandbox = cx.spawn(spec).await?;
    ensure_eq(run_shell(&sandbox, "printf %s $https_proxy $HTTPS_PROXY").await?, "")?;
    api.expect_value_from(&sandbox).await
}

async fn other_authorities_stay_trusted(cx: Context) -> Checked {
    let api = Api::start().await?;
    let of_spec = TestServer::https(&[HOST]).await?;
    let of_command = TestServer::https(&[HOST]).await?;
    let spec = api.spec(&cx).allow(of_spec.allow_rule()).allow(of_command.allow_rule());
    let sandbox = cx.spawn(spec.env("SSL_CERT_FILE", "/tmp/spec.pem")).await?;
    sandbox
        .files()
        .write("/tmp/spec.pem", of_spec.ca_certificate.clone())
        .await?;
    sandbox
        .files()
        .write("/tmp/command.pem", of_command.ca_certificate.clone())
        .await?;
    api.expect_value_from(&sandbox).await?;
    ensure_eq(fetch(&sandbox, &of_spec.url()).await?, "hello")?;
    let untrusted = fetch(&sandbox, &of_command.url()).await?;
    ensure(untrusted.contains("CERTIFICATE_VERIFY_FAILED"), untrusted)?;
    for server in [&api.server, &of_command] {
        let command = fetch_command(&server.url()).env("SSL_CERT_FILE", "/tmp/command.pem");
        ensure_eq(expect_success(sandbox.exec(command).await?)?, "hello")?;
    }
    Ok(())
}

async fn a_later_client_supplies_it_again(cx: Context) -> Checked {
    let api = Api::start().await?;
    let owner = cx.spawn(api.spec(&cx)).await?;
    let later = cx.backend().connect(owner.id()).await?;
    api.expect_value_missing_from(&later).await?;
    expect_error(
        later.supply_secret(Secret::new("TOKEN", "other.invalid", "x")).await,
        ErrorKind::NotFound,
    )?;
    later.supply_secret(api.secret()).await?;
    api.expect_value_from(&later).await
}

async fn a_fork_has_it_and_a_restore_must_be_given_it(cx: Context) -> Checked {
    let api = Api::start().await?;
    let source = cx.spawn(api.spec(&cx)).await?;
    let clone = cx.fork(&source, 1, Fork::new()).await?.remove(0);
    api.expect_value_from(&clone).await?;
    let restored = cx.restore(&cx.snapshot(&source, SnapshotKind::Files).await?).await?;
    let ca_certificate = async |sandbox| run_shell(sandbox, "tail -n 5 $SSL_CERT_FILE").await;
    // Only a clone with the source's memory keeps the source's CA certificate, which its processes may have loaded.
    ensure_eq(
        ca_certificate(&clone).await? == ca_certificate(&source).await?,
        cx.supports(Capability::MemorySnapshot),
    )?;
    ensure(
        ca_certificate(&restored).await? != ca_certificate(&source).await?,
        "two sandboxes have the same CA certificate",
    )?;
    api.expect_value_missing_from(&restored).await?;
    restored.supply_secret(api.secret()).await?;
    api.expect_value_from(&restored).await
}
