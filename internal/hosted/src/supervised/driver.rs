//! The contract's calls on commands.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandkit_core::driver::{
    AttachRequest, Control, ControlRequest, DialRequest, Dialled, Done, ExecMode, ExecRequest, Execution, InfoRequest,
    Listing, ProcessesRequest, SandboxDriver, Stdin, TeardownRequest, UploadRequest, WaitRequest, WatchRequest,
    WriteRequest, async_trait,
};
use sandkit_core::{Error, ErrorKind, Event, Exit, ProcessId, ProcessInfo, Result, SandboxInfo, Streamed, WatchEvent};

use super::follow::{Follower, Reading};
use super::frames::{Frames, malformed, parse_exit, split};
use super::parcel::Job;
use super::scripts::Script;
use super::{Supervised, files, ports};
use crate::{CleanupGuard, to_the_end};

const MAX_TITLE: usize = 1024;

/// What the contract's request cannot say of a command.
#[derive(Default)]
pub(super) struct Errand {
    /// In place of the request's stdin.
    pub(super) input: Option<Streamed<Bytes>>,
    /// Keeps sandkit's own commands out of the list.
    pub(super) is_hidden: bool,
    /// How long it may go on once its output is dropped. `Duration::MAX` lets it finish.
    pub(super) grace: Duration,
}

pub(super) fn unknown(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("a service cannot take {what}"))
}

fn tag(id: &ProcessId) -> String {
    format!("sandkit-{id}")
}

impl Supervised {
    pub(super) async fn run(&self, request: ExecRequest, errand: Errand) -> Result<Execution> {
        let (stdin, input) = match (errand.input, request.stdin) {
            (Some(input), _) => ("data", Some(input)),
            (None, Stdin::Data(data)) => ("data", Some(stream::iter([Ok(data)]).boxed())),
            (None, Stdin::Open) => ("open", None),
            (None, Stdin::Closed) => ("closed", None),
            _ => return Err(unknown("this kind of stdin")),
        };
        // The time comes first, so that ids sort by age.
        let millis = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default()
            .as_millis();
        let id = ProcessId::new(format!("{millis:012x}{}", &crate::random_name()?[..12]));
        let title: Vec<u8> = request.argv.join(&b' ').into_iter().take(MAX_TITLE).collect();
        let variables = self
            .defaults
            .env
            .iter()
            .chain(&request.env)
            .flat_map(|(name, value)| [name, value]);
        let (is_tied, window) = (request.mode != ExecMode::Start, self.service.manner().window);
        let job = Job::new()
            .with("id", id.as_str())
            .with_all("argv", &request.argv)
            .with_all("title", (!errand.is_hidden).then_some(title))
            .with("cwd", &request.cwd)
            .with_all("env", variables)
            .with("user", request.user.as_ref().unwrap_or(&self.defaults.user))
            .with("stdin", stdin)
            .with_all("timeout", request.timeout.map(|limit| limit.as_secs_f64().to_string()))
            .with_all(
                "terminal",
                request
                    .terminal
                    .iter()
                    .flat_map(|size| [size.columns, size.rows])
                    .map(|n| n.to_string()),
            )
            .flag("may_escalate", self.defaults.privilege_escalation)
            .with("window", window.to_string())
            .flag("tied", is_tied);
        let parcel = job.pack(&self.service, input).await?;

        let mut follower = Follower::new(self.clone(), id.clone(), Reading::Everything);
        let (service, sandbox, doomed, grace) = (Arc::clone(&self.service), self.clone(), id.clone(), errand.grace);
        follower.tie = (is_tied && grace != Duration::MAX).then(|| {
            CleanupGuard::new("clean up", async move {
                tokio::time::sleep(grace).await;
                sandbox.kill_when_resumed(&doomed).await
            })
        });
        if follower.tie.is_none() && window > 0 {
            let (sandbox, id) = (self.clone(), id.clone());
            let release = async move { sandbox.request(&id, ["release".into()]).await?.reply().await.map(drop) };
            follower.tie = Some(CleanupGuard::new("clean up", release));
        }
        // A kill that overtook the start would find nothing.
        to_the_end(async move {
            let launched = parcel
                .launch(&*service, Script::Supervise, &tag(&id), stdin == "open")
                .await;
            follower.begin(launched.map(Frames::printed)).await
        })
        .await
    }

    async fn kill_when_resumed(&self, id: &ProcessId) -> Result<()> {
        loop {
            match self.control(ControlRequest::new(id.clone(), Control::Kill)).await {
                Err(error) if error.kind() == ErrorKind::Paused => tokio::time::sleep(Duration::from_secs(2)).await,
                killed => return killed.map(drop),
            }
        }
    }

    pub(super) async fn request(&self, id: &ProcessId, words: impl IntoIterator<Item = String>) -> Result<Frames> {
        if !(1..=64).contains(&id.as_str().len()) || !id.as_str().bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::new(ErrorKind::NotFound, format!("no such process: {id}")));
        }
        self.ask(
            Script::Control,
            Job::new().with("id", id.as_str()).with_all("request", words),
        )
        .await
    }

    /// With no data, it closes the input.
    pub(super) async fn feed(&self, id: &ProcessId, mut data: Bytes) -> Result<()> {
        loop {
            let step = data.split_to(data.len().min(self.service.manner().input_step));
            let is_closing = step.is_empty();
            match self.service.feed(&tag(id), step).await {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StdinClosed) => {
                    // The service forgets a command as it ends, and its record tells that from one that never was.
                    self.request(id, ["describe".into()]).await?.reply().await?;
                    let why = "its input is closed: it has ended, closed it, or was not started with `open_stdin`";
                    return if is_closing {
                        Ok(())
                    } else {
                        Err(Error::new(ErrorKind::StdinClosed, why))
                    };
                }
                Ok(()) if !data.is_empty() => {}
                fed => return fed,
            }
        }
    }
}

#[async_trait]
impl SandboxDriver for Supervised {
    async fn exec(&self, request: ExecRequest) -> Result<Execution> {
        self.run(request, Errand::default()).await
    }

    async fn teardown(&self, _: TeardownRequest) -> Result<Done> {
        self.service.teardown().await.map(|()| Done::new())
    }

    async fn info(&self, _: InfoRequest) -> Result<SandboxInfo> {
        self.service.info().await
    }

    async fn control(&self, ControlRequest { id, action, .. }: ControlRequest) -> Result<Done> {
        let words = match action {
            Control::Write(data) if data.is_empty() => vec!["describe".into()],
            Control::Write(data) => return self.feed(&id, data).await.map(|()| Done::new()),
            Control::CloseStdin => return self.feed(&id, Bytes::new()).await.map(|()| Done::new()),
            Control::Resize(size) => vec!["resize".into(), size.columns.to_string(), size.rows.to_string()],
            Control::Signal(signal) if (1..=31).contains(&signal.number()) => {
                vec!["signal".into(), signal.number().to_string()]
            }
            Control::Signal(signal) => {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("{} is not a signal from 1 to 31", signal.number()),
                ));
            }
            Control::Kill => vec!["kill".into()],
            _ => return Err(unknown("this action")),
        };
        self.request(&id, words).await?.reply().await.map(|_| Done::new())
    }

    async fn wait(&self, request: WaitRequest) -> Result<Exit> {
        let mut events = Follower::new(self.clone(), request.id, Reading::OnlyTheExit)
            .attach()
            .await?
            .events;
        if let Some(Event::Exit(exit)) = events.try_next().await? {
            Ok(exit)
        } else {
            Err(malformed())
        }
    }

    async fn attach(&self, request: AttachRequest) -> Result<Execution> {
        Follower::new(self.clone(), request.id, Reading::From(request.offset))
            .attach()
            .await
    }

    async fn processes(&self, _: ProcessesRequest) -> Result<Listing<ProcessInfo>> {
        let frames = self.ask(Script::Control, Job::new().with("request", "list")).await?;
        Ok(Listing::new(stream::try_unfold(
            frames,
            async |mut frames| match frames.next().await? {
                Some((b'l', facts)) => {
                    let [id, pid, title, exit] = split(facts)?;
                    let mut info = ProcessInfo::new(
                        ProcessId::new(id),
                        title,
                        (!exit.is_empty()).then(|| parse_exit(&exit)).transpose()?,
                    );
                    info.pid = pid.parse().ok();
                    Ok(Some((info, frames)))
                }
                Some((b'r', _)) => {
                    frames.finish();
                    Ok(None)
                }
                _ => Err(malformed()),
            },
        )))
    }

    async fn write(&self, request: WriteRequest) -> Result<Done> {
        files::write(self, request).await
    }

    async fn upload(&self, request: UploadRequest) -> Result<Done> {
        files::upload(self, request).await
    }

    async fn watch(&self, request: WatchRequest) -> Result<Listing<WatchEvent>> {
        files::watch(self, request.at).await
    }

    async fn dial(&self, request: DialRequest) -> Result<Dialled> {
        ports::dial(self, request.port).await.map(Dialled::new)
    }
}
