//! Ends a group's server in the middle of the group's life, and checks that a replacement takes over its name.

use fastrand::Rng;
use sandkit::{Command, ErrorKind, Ready, Sandbox};
use tokio::time::timeout;

use crate::lifecycles::Soak;
use crate::{Result, host};

const PORT: u16 = 8000;

impl Soak {
    pub(crate) async fn replace_group_member(&self, random: &mut Rng) -> Result {
        let group = self.backend.group(format!("soak-{:x}", random.u64(..)));
        let client = self.backend.spawn(self.spec()?.group(group.name())).await?;
        let server = self.spawn_server(group.name(), "first").await?;
        expect_page(&client, "first").await?;

        if random.bool() {
            host::kill_from_outside(server.id()).await?;
        }
        server.teardown().await?;
        let _replacement = self.spawn_server(group.name(), "second").await?;
        expect_page(&client, "second").await?;

        if let Ok(ended) = timeout(self.random_delay(random, 1.0), group.teardown()).await {
            ended?;
        }
        group.teardown().await?;
        match client.exec(Command::new("true")).await {
            Err(error) if error.kind() == ErrorKind::Gone => Ok(()),
            other => Err(format!("a member of a group that was torn down gave {other:?}").into()),
        }
    }

    async fn spawn_server(&self, group: &str, page: &str) -> Result<Sandbox> {
        let server = self.backend.spawn(self.spec()?.group(group).hostname("server")).await?;
        // Perl starts in a fraction of Python's time.
        let serve = format!(
            "use IO::Socket::INET; $SIG{{PIPE}} = 'IGNORE'; \
             my $server = IO::Socket::INET->new(LocalPort => {PORT}, Listen => 8) or die $!; \
             while (my $client = $server->accept) {{ print $client '{page}' }}"
        );
        let process = server.start(Command::new("perl").args(["-e", &serve])).await?;
        process.wait_ready(Ready::port(PORT)).await?;
        Ok(server)
    }
}

async fn expect_page(client: &Sandbox, page: &str) -> Result {
    let fetch = Command::new("bash").args(["-c", &format!("cat </dev/tcp/server/{PORT}")]);
    let output = client.exec(fetch).await?;
    if output.stdout_text() != page {
        return Err(format!("a member asked for `{page}`, and got {output:?}").into());
    }
    Ok(())
}
