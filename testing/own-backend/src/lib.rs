//! A sandbox is a temporary folder, and each command gets namespaces of its own around it.

use std::{io, os::fd::AsFd, process::Stdio, sync::Arc, time::Duration, time::Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use sandkit::{Capability, Error, ErrorKind, Event, Exit, Isolation, Outcome, ProcessId, Result, driver::*};
use sandkit::{SandboxId, SandboxInfo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::{process::Child, sync::mpsc};
use tokio_util::sync::{CancellationToken, DropGuard};

const FLAGS: &str =
    "--unshare-all --cap-drop ALL --ro-bind /usr /usr --proc /proc --remount-ro /proc --dev /dev --remount-ro /dev";

pub struct Folders;

#[async_trait]
impl BackendDriver for Folders {
    /// The handles refuse every option whose capability is not named here.
    fn describe(&self) -> Description {
        Description::new(
            "folders",
            Isolation::SharedKernel,
            [Capability::Stdin].into_iter().collect(),
        )
    }

    async fn spawn(&self, SpawnRequest { spec, .. }: SpawnRequest) -> Result<Opened> {
        let info = SandboxInfo::new(SandboxId::random("folders")?, &spec);
        let Some(workdir) = info
            .workdir
            .to_str()
            .filter(|path| !path.contains("..") && info.image.is_empty())
        else {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "it takes no `image`, and only a plain `workdir`",
            ));
        };
        let root = tempfile::tempdir().map_err(failed)?;
        for folder in ["tmp", "root", workdir.trim_start_matches('/')] {
            std::fs::create_dir_all(root.path().join(folder)).map_err(failed)?;
        }
        for link in ["bin", "lib", "lib64"] {
            std::os::unix::fs::symlink(format!("usr/{link}"), root.path().join(link)).map_err(failed)?;
        }
        let (ended, lifetime) = (CancellationToken::new(), spec.get_lifetime());
        let expiring = ended.clone().drop_guard();
        tokio::spawn(async move { tokio::time::timeout(lifetime, expiring.token().cancelled()).await.ok() });
        Ok(Opened::new(
            Arc::new(Folder {
                root,
                info: info.clone(),
                ended: ended.drop_guard(),
            }),
            info,
        ))
    }
}

struct Folder {
    root: tempfile::TempDir,
    info: SandboxInfo,
    ended: DropGuard,
}

#[async_trait]
impl SandboxDriver for Folder {
    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        let info = self.info(InfoRequest::new()).await?;
        if matches!(request.stdin, Stdin::Open) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "it takes `stdin`, but not `open_stdin`",
            ));
        }
        let text = |bytes: Vec<u8>| <std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(bytes);
        let mut bwrap = tokio::process::Command::new("/usr/bin/setsid");
        bwrap
            .env_clear()
            .args(["/usr/bin/bwrap", "--bind"])
            .arg(self.root.path())
            .arg("/")
            .args(FLAGS.split(' '));
        // As arguments, so that no variable acts on the programs outside.
        let defaults = [("PATH", "/usr/bin"), ("HOME", "/root")].map(|(name, value)| (name.into(), value.into()));
        for (name, value) in defaults.into_iter().chain(info.env).chain(request.env) {
            bwrap.args(["--setenv", &name, &value]);
        }
        bwrap
            .arg("--chdir")
            .arg(text(request.cwd.as_bytes().into()))
            .arg("--")
            .args(request.argv.into_iter().map(text));
        let mut child = bwrap
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(failed)?;
        if let (Some(mut stdin), Stdin::Data(data)) = (child.stdin.take(), request.stdin) {
            tokio::spawn(async move { stdin.write_all(&data).await });
        }
        let (id, (events, mut receiver)) = (child.id().unwrap_or_default(), mpsc::channel(4));
        tokio::spawn(supervise(
            child,
            request.timeout.unwrap_or(Duration::MAX),
            events,
            self.ended.token().clone(),
        ));
        let events = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
        Ok(Execution::new(ProcessId::new(id.to_string()), Box::pin(events)))
    }

    async fn teardown(&self, _: TeardownRequest) -> Result<Done> {
        self.ended.token().cancel();
        std::fs::remove_dir_all(&self.root).ok();
        Ok(Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        if self.ended.token().is_cancelled() {
            Err(gone())
        } else {
            Ok(self.info.clone())
        }
    }
}

async fn supervise(mut child: Child, timeout: Duration, events: mpsc::Sender<Result<Event>>, ended: CancellationToken) {
    let group = child.id().and_then(|id| Pid::from_raw(id.cast_signed()));
    let (Some(group), Some(mut out), Some(mut err)) = (group, child.stdout.take(), child.stderr.take()) else {
        return;
    };
    let (start, exited) = (Instant::now(), CancellationToken::new());
    let wait = async {
        let outcome = tokio::select! {
            status = child.wait() => status.map(|status| Outcome::Exited(status.code().unwrap_or(137))).map_err(failed),
            () = tokio::time::sleep(timeout) => Ok(Outcome::TimedOut),
            () = events.closed() => Err(gone()),
            () = ended.cancelled() => Err(gone()),
        };
        if !matches!(outcome, Ok(Outcome::Exited(_))) {
            // The group has the namespace's first process, and its death takes the whole tree.
            kill_process_group(group, Signal::KILL).ok();
        }
        exited.cancel();
        outcome.map(|outcome| Event::Exit(Exit::new(outcome, start.elapsed())))
    };
    let (exit, (), ()) = tokio::join!(
        wait,
        relay(&mut out, Event::Stdout, &events, &exited),
        relay(&mut err, Event::Stderr, &events, &exited)
    );
    events.send(exit).await.ok();
    // Background children live on, and may keep writing, until the sandbox ends.
    let (mut sink, mut other_sink) = (tokio::io::sink(), tokio::io::sink());
    let drained = async {
        tokio::join!(
            tokio::io::copy(&mut out, &mut sink),
            tokio::io::copy(&mut err, &mut other_sink)
        )
    };
    if ended.run_until_cancelled(drained).await.is_none() {
        kill_process_group(group, Signal::KILL).ok();
    }
}

/// Passes output on until the exit, and then what is still in the pipe.
async fn relay(
    pipe: &mut (impl AsyncRead + AsFd + Unpin),
    event: fn(sandkit::Bytes) -> Event,
    events: &mpsc::Sender<Result<Event>>,
    exited: &CancellationToken,
) {
    let mut chunk = vec![0; 1 << 16];
    while !exited.is_cancelled()
        && let Some(Ok(length @ 1..)) = exited.run_until_cancelled(pipe.read(&mut chunk)).await
    {
        events.send(Ok(event(chunk[..length].to_vec().into()))).await.ok();
    }
    let (left, mut rest) = (rustix::io::ioctl_fionread(&*pipe).unwrap_or(0), Vec::new());
    if let Ok(1..) = pipe.take(left).read_to_end(&mut rest).await {
        events.send(Ok(event(rest.into()))).await.ok();
    }
}

fn failed(cause: io::Error) -> Error {
    Error::io("the host failed", cause)
}

fn gone() -> Error {
    Error::new(ErrorKind::Gone, "the sandbox has ended")
}
