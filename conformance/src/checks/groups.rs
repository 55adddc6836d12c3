//! The members of a group reach each other by host name, and nobody else reaches them.
//!
//! The checks of an owner's death, in `lifetime`, have members among the owner's sandboxes.

use std::net::{Ipv4Addr, TcpListener};

use sandkit_core::{ErrorKind, Fork, Network, Sandbox, Spec};

use crate::assertions::{ensure_eq, expect_error, expect_success};
use crate::context::{Checked, Context};
use crate::test_server::TestServer;
use crate::workload::{fetch_without_proxy, python, read_until, run_shell, serve_page};

checks! {
    members_reach_each_other_and_outsiders_reach_neither [Groups, Processes],
    peers_limit_and_rename_what_a_member_reaches [Groups, Processes],
    a_connection_is_whole_and_no_policy_concerns_it [Groups, Processes, ProxiedEgress],
    it_is_listed_and_torn_down_as_one [Groups, Labels, Detach],
    a_name_belongs_to_one_member_at_a_time [Groups, Processes],
    a_fork_joins_only_the_group_that_it_names [Groups, Processes, FilesSnapshot],
    members_talk_with_no_client_connected [Groups, Processes, DetachedEgress],
}

/// The spec of a member of this check's own group.
fn member(cx: &Context, hostname: &str) -> Spec {
    cx.spec().group(&cx.run_id).hostname(hostname)
}

async fn spawn_app_and_db(cx: &Context) -> Checked<(Sandbox, Sandbox)> {
    let (app, db) = tokio::join!(cx.spawn(member(cx, "app")), cx.spawn(member(cx, "db")));
    Ok((app?, db?))
}

async fn members_reach_each_other_and_outsiders_reach_neither(cx: Context) -> Checked {
    // While this port is taken on the host, no backend can have opened it there for a member.
    let taken_on_host = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = taken_on_host.local_addr()?.port();
    let other_group = cx.spec().group(format!("{}-other", cx.run_id)).hostname("stranger");
    let (members, stranger, loner) = tokio::join!(
        spawn_app_and_db(&cx),
        cx.spawn(other_group),
        cx.spawn(cx.spec().allow("other.invalid"))
    );
    let (app, db) = members?;
    serve_page(&app, "from app", &["0.0.0.0:80"]).await?;
    serve_page(&db, "from db", &[&format!("0.0.0.0:{port}"), "db:81", "127.0.0.1:82"]).await?;
    ensure_eq(run_shell(&db, "uname -n; printenv HOSTNAME").await?, "db\ndb\n")?;

    let db_address = format!("db:{port}");
    ensure_eq(
        fetch_without_proxy(&app, &[&db_address, "DB:81", "db:82", "db:83", "app:80", "stranger:80"]).await?,
        ["from db", "from db", "refused", "refused", "from app", "no such name"],
    )?;
    ensure_eq(fetch_without_proxy(&db, &["app:80"]).await?, ["from app"])?;
    let look_up = python("import socket; print(socket.gethostbyname('db'))");
    let db_by_number = format!("{}:{port}", expect_success(app.exec(look_up).await?)?.trim());
    for outsider in [stranger?, loner?] {
        ensure_eq(
            fetch_without_proxy(&outsider, &[&db_address, "app:80", &db_by_number]).await?,
            ["no such name", "no such name", "refused"],
        )?;
    }
    Ok(())
}

async fn peers_limit_and_rename_what_a_member_reaches(cx: Context) -> Checked {
    let limited = member(&cx, "limited").peers([("database.internal", "db")]);
    let (members, limited) = tokio::join!(spawn_app_and_db(&cx), cx.spawn(limited));
    let (app, db) = members?;
    serve_page(&app, "from app", &["0.0.0.0:80"]).await?;
    serve_page(&db, "from db", &["0.0.0.0:80"]).await?;
    ensure_eq(
        fetch_without_proxy(&limited?, &["database.internal:80", "db:80", "app:80"]).await?,
        ["from db", "no such name", "no such name"],
    )
}

async fn a_connection_is_whole_and_no_policy_concerns_it(cx: Context) -> Checked {
    let outside = TestServer::http().await?;
    let (app, db) = spawn_app_and_db(&cx).await?;
    let echo_after_end = "import socket
server = socket.create_server(('', 7000)); print('ready', flush=True)
with server.accept()[0] as client: client.sendall(client.makefile('rb').read())";
    read_until(&mut db.start(python(echo_after_end)).await?.output(), "ready\n").await?;
    let send_on_demand = "import os, socket, sys
server = socket.create_connection(('db', 7000)); print('open', flush=True); input()
data = os.urandom(int(sys.argv[1])); server.sendall(data); server.shutdown(socket.SHUT_WR)
print(server.makefile('rb').read() == data)";
    let size = cx.scaled_amount(16 << 20, 2 << 20).to_string();
    let client = app.start(python(send_on_demand).arg(size).open_stdin()).await?;
    let mut output = client.output();
    read_until(&mut output, "open\n").await?;

    app.set_network(Network::allow([outside.allow_rule()])).await?;
    ensure_eq(fetch_without_proxy(&app, &[&outside.address()]).await?, ["hello"])?;
    ensure_eq(fetch_without_proxy(&db, &[&outside.address()]).await?, ["no such name"])?;
    app.set_network(Network::None).await?;
    client.write("\n").await?;
    ensure_eq(read_until(&mut output, "\n").await?, "True\n")
}

async fn it_is_listed_and_torn_down_as_one(cx: Context) -> Checked {
    let (members, outsider) = tokio::join!(spawn_app_and_db(&cx), cx.spawn_default());
    let (app, db) = members?;
    let group = cx.backend().group(&cx.run_id);
    let mut hostnames: Vec<_> = group
        .members()
        .await?
        .into_iter()
        .flat_map(|info| info.hostname)
        .collect();
    hostnames.sort();
    ensure_eq(hostnames, ["app", "db"])?;

    ensure_eq(group.teardown().await?.len(), 2)?;
    for former_member in [app, db] {
        expect_error(former_member.info().await, ErrorKind::Gone)?;
    }
    ensure_eq(group.members().await?.len(), 0)?;
    ensure_eq(run_shell(&outsider?, "echo alive").await?, "alive\n")
}

async fn a_name_belongs_to_one_member_at_a_time(cx: Context) -> Checked {
    let (app, first) = spawn_app_and_db(&cx).await?;
    serve_page(&first, "first", &["0.0.0.0:80"]).await?;
    expect_error(cx.spawn(member(&cx, "db")).await, ErrorKind::AlreadyExists)?;
    ensure_eq(fetch_without_proxy(&app, &["db:80"]).await?, ["first"])?;

    first.teardown().await?;
    let second = cx.spawn(member(&cx, "db")).await?;
    serve_page(&second, "second", &["0.0.0.0:80"]).await?;
    cx.wait_until("the new member", || async {
        Ok(fetch_without_proxy(&app, &["db:80"]).await? == ["second"])
    })
    .await
}

async fn a_fork_joins_only_the_group_that_it_names(cx: Context) -> Checked {
    let (app, db) = spawn_app_and_db(&cx).await?;
    serve_page(&db, "from db", &["0.0.0.0:80"]).await?;
    ensure_eq(fetch_without_proxy(&app, &["db:80"]).await?, ["from db"])?;

    // With an allow-list, the clone has a DNS server that could give the group away.
    let with_dns = Fork::new().spec(Spec::new().allow("other.invalid"));
    let outsider = cx.fork(&app, 1, with_dns).await?.remove(0);
    let info = outsider.info().await?;
    ensure_eq((info.group, info.hostname), (None, None))?;
    ensure_eq(run_shell(&outsider, "uname -n").await?, "sandbox\n")?;
    ensure_eq(fetch_without_proxy(&outsider, &["db:80"]).await?, ["no such name"])?;

    let as_member = Fork::new().spec(Spec::new().group(&cx.run_id).hostname("copy"));
    expect_error(app.fork_with(2, as_member.clone()).await, ErrorKind::InvalidInput)?;
    let copy = cx.fork(&app, 1, as_member).await?.remove(0);
    serve_page(&copy, "from copy", &["copy:80"]).await?;
    ensure_eq(fetch_without_proxy(&copy, &["db:80"]).await?, ["from db"])?;
    ensure_eq(fetch_without_proxy(&app, &["copy:80"]).await?, ["from copy"])
}

async fn members_talk_with_no_client_connected(cx: Context) -> Checked {
    const PAGES_WITHOUT_CLIENT: usize = 8;

    let witness = TestServer::http().await?;
    // Tells the witness of each page that it gets from the other member.
    let script = "import sys, time, urllib.request as u
while True:
    try: u.urlopen(sys.argv[1] + '/' + u.urlopen('http://db').read().decode()).read()
    except OSError: pass
    time.sleep(0.1)";
    let talk = async {
        let db = cx.backend().spawn(member(&cx, "db").detached()).await?;
        let app = cx
            .backend()
            .spawn(member(&cx, "app").allow(witness.allow_rule()).detached())
            .await?;
        serve_page(&db, "from-db", &["0.0.0.0:80"]).await?;
        app.start(python(script).arg(witness.url())).await?;
        drop((app, db));
        let page_count = || {
            witness
                .traffic()
                .requests
                .iter()
                .filter(|head| head.contains("/from-db"))
                .count()
        };
        cx.wait_until("pages with no client connected", || async {
            Ok(page_count() >= PAGES_WITHOUT_CLIENT)
        })
        .await
    };
    let outcome = talk.await;
    cx.backend().group(&cx.run_id).teardown().await?;
    outcome
}
