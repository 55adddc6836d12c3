//! A secret reaches its host, and nothing else.

use sandkit_core::{
    Capability, Command, ErrorKind, Export, Fork, Records, Sandbox, SandboxId, Secret, SnapshotKind, Spec,
};

use crate::context::{Checked, Context, ensure, equal, refused, run, succeeded};
use crate::fixture::{Fixture, HOST, fetching, python};

checks! {
    only_its_host_gets_the_value [Secrets],
    the_value_is_nowhere_to_be_found [Secrets],
    the_tunnel_the_handshake_and_the_request_must_agree [Secrets],
    its_host_must_prove_who_it_is [Secrets],
    a_later_client_supplies_it_again [Secrets, Detach],
    a_fork_has_it_and_a_restore_must_be_given_it [Secrets, FilesSnapshot],
}

/// A server, and a secret for it whose value is in no program.
struct Api {
    fixture: Fixture,
    value: String,
}

impl Api {
    async fn start() -> Checked<Self> {
        Ok(Self {
            fixture: Fixture::https(&[HOST]).await?,
            value: SandboxId::random("value")?.to_string(),
        })
    }

    fn secret(&self) -> Secret {
        Secret::new("TOKEN", self.fixture.address(), &self.value).trusting(&self.fixture.authority)
    }

    fn spec(&self, cx: &Context) -> Spec {
        cx.spec().allow(self.fixture.rule()).secret(self.secret())
    }

    async fn call(&self, sandbox: &Sandbox) -> Checked<String> {
        succeeded(sandbox.exec(fetching(&self.fixture.url()).arg(HEADER)).await?)
    }

    async fn expect_value_from(&self, sandbox: &Sandbox) -> Checked {
        equal(self.call(sandbox).await?, "hello")?;
        let request = self.fixture.seen().requests.pop().unwrap_or_default();
        ensure(
            request.contains(&format!("Authorization: Bearer {}\r\n", self.value)),
            "its host did not get the value",
        )
    }

    async fn expect_none_from(&self, sandbox: &Sandbox) -> Checked {
        let said = self.call(sandbox).await?;
        ensure(
            said.contains("403") && said.contains("lacks the value of TOKEN@"),
            format!("without the value: {said}"),
        )
    }
}

const HEADER: &str = "Authorization: Bearer $TOKEN";

async fn only_its_host_gets_the_value(cx: Context) -> Checked {
    let (api, other, plain) = (
        Api::start().await?,
        Fixture::https(&[HOST, "localhost"]).await?,
        Fixture::http().await?,
    );
    let over_http = Secret::new("TOKEN", plain.address(), &api.value);
    let spec = api
        .spec(&cx)
        .secret(over_http)
        .allow(plain.rule())
        .allow(other.rule())
        .allow("localhost");
    let (sandbox, placeholder) = (cx.spawn(spec).await?, api.secret().placeholder());
    equal(run(&sandbox, "printf %s $TOKEN").await?, placeholder.as_str())?;
    api.expect_value_from(&sandbox).await?;
    sandbox.files().write("/tmp/other.pem", other.authority.clone()).await?;
    for (fixture, url) in [
        (&other, other.url()),
        (&other, format!("https://localhost:{}", other.port)),
        (&plain, plain.url()),
    ] {
        let fetch = fetching(&url).arg(HEADER).env("SSL_CERT_FILE", "/tmp/other.pem");
        equal(succeeded(sandbox.exec(fetch).await?)?, "hello")?;
        let request = fixture.seen().requests.pop().unwrap_or_default();
        ensure(
            request.contains(&placeholder) && !request.contains(&api.value),
            format!("{url} got more than the placeholder"),
        )?;
    }
    let encode = "import base64, sys; print(base64.b64encode(b'git:' + sys.argv[1].encode()).decode(), end='')";
    let login = async |password: &str| succeeded(sandbox.exec(python(encode).arg(password)).await?);
    let (sent, expected) = (login(&placeholder).await?, login(&api.value).await?);
    let url = format!("{}/{placeholder}", api.fixture.url());
    succeeded(
        sandbox
            .exec(fetching(&url).arg(format!("Authorization: Basic {sent}")))
            .await?,
    )?;
    let request = api.fixture.seen().requests.pop().unwrap_or_default();
    ensure(
        request.contains(&expected) && !request.contains(&api.value),
        "a password must be filled in, and a path must not",
    )
}

async fn the_value_is_nowhere_to_be_found(cx: Context) -> Checked {
    let (api, folder) = (Api::start().await?, tempfile::tempdir()?);
    let records = Records::at(folder.path());
    let sandbox = cx.adopt(cx.backend().with_records(&records).spawn(api.spec(&cx)).await?);
    api.expect_value_from(&sandbox).await?;
    // The search is told only how the value starts and ends, and finds a decoy of that form.
    let (start, end) = api.value.split_at(api.value.len() - 8);
    let end = &end[2..];
    run(&sandbox, &format!("printf '%s!!%s' {start} {end} >decoy")).await?;
    let places =
        "/workspace /tmp /etc /root /home /run /var/tmp /var/log /dev/shm /proc/[0-9]*/environ /proc/[0-9]*/cmdline";
    let search = Command::shell(format!(
        r#"grep -rahoE -D skip "$1(!!|[0-9a-f]{{2}})$2" . {places} 2>/dev/null | sort -u"#
    ));
    equal(
        succeeded(sandbox.exec(search.args([start, end])).await?)?,
        format!("{start}!!{end}\n"),
    )?;

    let (archive, export) = (folder.path().join("archive"), Export::new());
    sandbox
        .export_with(
            &archive,
            if cx.supports(Capability::LayerArchives) {
                export
            } else {
                export.folder(".")
            },
        )
        .await?;
    let described = format!("{:?} {sandbox:?} {:?}", sandbox.info().await?, api.spec(&cx));
    sandbox.teardown().await?;
    for (place, bytes, expected) in [
        ("archive", std::fs::read(&archive)?, format!("{start}!!{end}")),
        ("record", std::fs::read(records.path(sandbox.id()))?, "TOKEN@".into()),
        ("description", described.into_bytes(), "TOKEN@".into()),
    ] {
        let text = String::from_utf8_lossy(&bytes);
        equal(
            (place, text.contains(&expected), text.contains(&api.value)),
            (place, true, false),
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
    let said = succeeded(sandbox.exec(python(script).arg(api.fixture.address())).await?)?;
    equal(
        (said.as_str(), api.fixture.seen().requests.len()),
        ("closed closed 421 421 421 421 421 421 405 200\n", 1),
    )
}

async fn its_host_must_prove_who_it_is(cx: Context) -> Checked {
    let (api, stranger) = (Api::start().await?, Fixture::https(&["other.invalid"]).await?);
    let sandbox = cx
        .spawn(
            api.spec(&cx)
                .allow(stranger.rule())
                .secret(Secret::new("TOKEN", stranger.address(), "x")),
        )
        .await?;
    let (for_api, for_stranger) = [&api.fixture, &stranger]
        .map(|fixture| Secret::new("TOKEN", fixture.address(), &api.value))
        .into();
    refused(
        sandbox.supply_secret(for_api.clone().trusting("no certificate")).await,
        ErrorKind::InvalidInput,
    )?;
    // An authority that the machine does not know, another authority, and another name.
    for (fixture, secret) in [
        (&api.fixture, for_api.clone()),
        (&api.fixture, for_api.trusting(&stranger.authority)),
        (&stranger, for_stranger.trusting(&stranger.authority)),
    ] {
        sandbox.supply_secret(secret).await?;
        let said = succeeded(sandbox.exec(fetching(&fixture.url()).arg(HEADER)).await?)?;
        ensure(
            said.contains("502") && said.contains("certificate"),
            format!("it was not refused: {said}"),
        )?;
        equal(fixture.seen().requests.len(), 0)?;
    }
    Ok(())
}

async fn a_later_client_supplies_it_again(cx: Context) -> Checked {
    let api = Api::start().await?;
    let owner = cx.spawn(api.spec(&cx)).await?;
    let later = cx.backend().connect(owner.id()).await?;
    api.expect_none_from(&later).await?;
    refused(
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
    let authority = async |sandbox| run(sandbox, "tail -n 5 $SSL_CERT_FILE").await;
    // Only cloned processes, which may have loaded it, keep their source's.
    equal(
        authority(&clone).await? == authority(&source).await?,
        cx.supports(Capability::MemorySnapshot),
    )?;
    ensure(
        authority(&restored).await? != authority(&source).await?,
        "two sandboxes have one authority",
    )?;
    api.expect_none_from(&restored).await?;
    restored.supply_secret(api.secret()).await?;
    api.expect_value_from(&restored).await
}
