//! Wraps a backend so that it has four limitations of envd, E2B's daemon:
//!
//! - A kill reaches only the main process.
//! - A command does not end while a background child holds its output open.
//! - The number of a fatal signal is not reported.
//! - Output is lost while no client is connected.
//!
//! As on E2B, a sandbox that boots from saved files also starts with an empty `/tmp`.

use std::sync::Arc;

use futures_util::TryStreamExt;
use sandkit::driver::*;
use sandkit::{Event, Result, SandboxInfo, Signal, SnapshotKind};

/// A Perl script that runs a command as envd does. On SIGUSR1 the script sends the command SIGKILL, and on SIGUSR2 it
/// sends SIGTERM.
const ENVD_LIKE_SCRIPT: &str = r#"
    my $limit = shift;
    pipe OUT, OUT_END; pipe ERR, ERR_END;
    my $pid = fork // die $!;
    if (!$pid) { setpgrp; open STDOUT, '>&OUT_END'; open STDERR, '>&ERR_END'; exec @ARGV; exit 127 }
    close $_ for OUT_END, ERR_END, STDIN;
    my %open = (fileno(OUT) => [\*OUT, \*STDOUT], fileno(ERR) => [\*ERR, \*STDERR]);
    $SIG{USR1} = $SIG{ALRM} = sub { kill KILL => $pid; %open = () };
    $SIG{USR2} = sub { kill TERM => $pid; %open = () };
    $SIG{TERM} = 'IGNORE';
    alarm $limit;
    while (%open) {
        my $ready = '';
        vec($ready, $_, 1) = 1 for keys %open;
        select($ready, undef, undef, 1) > 0 or next;
        for (grep { vec $ready, $_, 1 } keys %open) {
            my ($from, $to) = @{ $open{$_} // next };
            sysread($from, my $data, 32768) or delete $open{$_};
            syswrite $to, $data;
        }
    }
    waitpid $pid, 0;
    $? & 127 ? kill KILL => $$ : exit $? >> 8;
"#;

pub(super) struct EnvdLike<T>(pub(super) T);

fn make_envd_like(opened: Opened) -> Opened {
    Opened::new(Arc::new(EnvdLike(opened.driver)), opened.info)
}

#[async_trait]
impl BackendDriver for EnvdLike<Arc<dyn BackendDriver>> {
    fn inner(&self) -> Option<&dyn BackendDriver> {
        Some(&*self.0)
    }

    fn describe(&self) -> Description {
        self.0.describe()
    }

    async fn spawn(&self, request: SpawnRequest) -> Result<Opened> {
        let boots_from_files = matches!(
            request.spec.get_origin(),
            Some(Origin::Snapshot {
                kind: SnapshotKind::Files,
                ..
            })
        );
        let opened = self.0.spawn(request).await?;
        if boots_from_files {
            let argv = ["find", "/tmp", "-mindepth", "1", "-delete"].map(Vec::from);
            let mut empty_tmp = ExecRequest::new(argv.into(), "/".into());
            empty_tmp.user = Some("0".into());
            let mut events = opened.driver.exec(empty_tmp).await?.events;
            while let Some(Event::Stdout(_) | Event::Stderr(_)) = events.try_next().await? {}
        }
        Ok(make_envd_like(opened))
    }

    async fn connect(&self, request: ConnectRequest) -> Result<Opened> {
        self.0.connect(request).await.map(make_envd_like)
    }
}

#[async_trait]
impl SandboxDriver for EnvdLike<Arc<dyn SandboxDriver>> {
    fn inner(&self) -> Option<&dyn SandboxDriver> {
        Some(&*self.0)
    }

    async fn exec(&self, mut request: ExecRequest) -> Result<Execution> {
        if request.mode == ExecMode::Start {
            let limit = request
                .timeout
                .take()
                .map_or(0, |limit| limit.as_secs().max(1))
                .to_string();
            request
                .argv
                .splice(..0, ["perl", "-e", ENVD_LIKE_SCRIPT, &limit].map(Vec::from));
        }
        self.0.exec(request).await
    }

    async fn control(&self, mut request: ControlRequest) -> Result<Done> {
        request.action = match request.action {
            Control::Kill => Control::Signal(Signal::USR1),
            Control::Signal(_) => Control::Signal(Signal::USR2),
            other => other,
        };
        self.0.control(request).await
    }

    async fn attach(&self, request: AttachRequest) -> Result<Execution> {
        // Attaching past the log's end fails, and the error's message holds the log's length. Attaching at that
        // offset skips all earlier output, as envd does.
        let out_of_range = self
            .0
            .attach(AttachRequest::new(request.id.clone(), u64::MAX))
            .await
            .unwrap_err();
        let log_end = out_of_range
            .message()
            .split(' ')
            .rev()
            .find_map(|word| word.parse().ok())
            .unwrap();
        self.0.attach(AttachRequest::new(request.id, log_end)).await
    }

    async fn teardown(&self, request: TeardownRequest) -> Result<Done> {
        self.0.teardown(request).await
    }

    async fn info(&self, request: InfoRequest) -> Result<SandboxInfo> {
        self.0.info(request).await
    }
}
