//! Calls to envd, the agent in E2B's sandboxes.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE};
use reqwest::{Method, RequestBuilder, Response, StatusCode};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, ErrorKind, Result, SandboxInfo, Streamed};
use sandkit_e2b_protocol::connect::{self, Empty, EndOfStream, Frame, RpcError, STREAM_TYPE};
use sandkit_e2b_protocol::filesystem::AtPath;
use sandkit_e2b_protocol::process::{
    Config, Event, Input, Listed, Output, Reply, Select, Selector, SendInput, SendSignal, Start,
};
use sandkit_e2b_protocol::{Base64, ENVD_PORT, header};
use sandkit_remote::http::{self, Http, Repeat};
use sandkit_remote::{Launch, Leased, Manner, Printed, Service};
use sandkit_support::Backoff;
use serde::Serialize;

use crate::pids;
use crate::remote::Remote;

const OLDEST_ENVD: [u32; 3] = [0, 5, 7];
const ROOT: &str = "root";
/// How often a request is sent while the proxy cannot find a sandbox that runs, as during a snapshot.
const TRIES: u32 = 5;

#[derive(Clone)]
pub(crate) struct Envd(pub(crate) Arc<Remote>);

impl Envd {
    fn http(&self) -> &Http {
        &self.0.api.http
    }

    fn deadline(&self) -> Duration {
        self.0.api.config.deadline
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let (id, access) = (self.0.id.local(), &self.0.access);
        let url = self.0.api.config.envd_url(id, access.domain.as_deref()) + path;
        let request = self
            .http()
            .client
            .request(method, url)
            .header(header::SANDBOX_ID, id)
            .header(header::SANDBOX_PORT, ENVD_PORT);
        let token = access.envd_access_token.as_deref().and_then(http::secret);
        token
            .into_iter()
            .fold(request, |request, token| request.header(header::ACCESS_TOKEN, token))
    }

    fn rpc(&self, method: &str) -> RequestBuilder {
        self.request(Method::POST, method)
            .header("connect-protocol-version", "1")
    }

    fn as_root(request: RequestBuilder) -> RequestBuilder {
        request.header(
            AUTHORIZATION,
            format!("Basic {}", BASE64_STANDARD.encode(format!("{ROOT}:"))),
        )
    }

    /// Anything but a success is an error.
    async fn send(&self, request: RequestBuilder, deadline: Duration, repeat: Repeat) -> Result<Response> {
        for tried in 1..TRIES {
            let Some(copy) = request.try_clone() else { break };
            match self
                .check(self.http().send(copy, deadline, repeat).await?, repeat)
                .await
            {
                Err(Refused::Unrouted(_)) => tokio::time::sleep(Backoff::REMOTE_CALL.delay_after(tried)).await,
                checked => return checked.map_err(Refused::into_error),
            }
        }
        self.check(self.http().send(request, deadline, repeat).await?, repeat)
            .await
            .map_err(Refused::into_error)
    }

    async fn check(&self, reply: Response, repeat: Repeat) -> Result<Response, Refused> {
        if reply.status().is_success() {
            return Ok(reply);
        }
        let refusal = self.http().refusal(reply, self.deadline()).await;
        if refusal.status != StatusCode::BAD_GATEWAY {
            return Err(Refused::Finally(refusal.into_error(repeat)));
        }
        // The proxy's other words, that the port is not open, also follow a request that was cut.
        let is_unrouted = refusal.message.contains("was not found");
        let error = refusal.into_error(if is_unrouted { Repeat::Always } else { repeat });
        let doubt = (error.kind() == ErrorKind::OutcomeUnknown).then(|| Error::new(error.kind(), error.message()));
        let explained = self.0.explain(error).await;
        Err(match explained.kind() {
            ErrorKind::Unreachable if is_unrouted => Refused::Unrouted(explained),
            ErrorKind::Paused => Refused::Finally(doubt.unwrap_or(explained)),
            _ => Refused::Finally(explained),
        })
    }

    async fn select(&self, tag: &str) -> Result<Selector> {
        if let Some(pid) = self.0.pids.get(tag) {
            return Ok(Selector::Pid(pid));
        }
        let reply = self
            .send(
                self.rpc("/process.Process/List").json(&Empty {}),
                self.deadline(),
                Repeat::IfRefused,
            )
            .await?;
        let listed: Listed = self.http().json(reply, self.deadline()).await?;
        let found = listed
            .processes
            .into_iter()
            .find(|process| process.tag.as_deref() == Some(tag));
        found
            .map(|process| Selector::Pid(process.pid))
            .ok_or_else(|| Error::new(ErrorKind::NotFound, "the program has ended"))
    }

    /// An older one ignores some of what is asked of it.
    fn require_known_version(&self) -> Result<()> {
        let version = &self.0.access.envd_version;
        if version.split('.').map(|part| part.parse().unwrap_or(0)).ge(OLDEST_ENVD) {
            return Ok(());
        }
        let message = format!(
            "the template's envd is {}, and sandkit needs 0.5.7",
            self.http().printable(version)
        );
        Err(Error::new(ErrorKind::Unsupported, message).with_fix("build the template again"))
    }

    async fn unary(
        &self,
        request: RequestBuilder,
        body: &(impl Serialize + Sync),
        deadline: Duration,
        repeat: Repeat,
    ) -> Result<()> {
        // It has been done, whatever becomes of the body.
        http::whole(self.send(request.json(body), deadline, repeat).await?, self.deadline())
            .await
            .ok();
        Ok(())
    }

    /// Reads a file as root. `None` if it seems empty, as the kernel's own files do to envd.
    pub(crate) async fn download(&self, path: &str) -> Result<Option<Streamed<Bytes>>> {
        let request = self
            .request(Method::GET, "/files")
            .query(&[("path", path), ("username", ROOT)]);
        let (reply, remote) = (
            self.send(request, self.deadline(), Repeat::IfRefused).await,
            Arc::clone(&self.0),
        );
        let reply = reply.map_err(|error| match error.kind() {
            ErrorKind::OutcomeUnknown => Error::new(ErrorKind::Unreachable, error.message()),
            _ => error,
        })?;
        if reply.content_length() == Some(0) {
            return Ok(None);
        }
        let explained = http::chunks(reply, self.deadline()).or_else(move |cut| {
            let remote = Arc::clone(&remote);
            async move { Err(remote.explain(cut).await) }
        });
        Ok(Some(explained.boxed()))
    }

    /// The next thing that a program printed, or `None` at the stream's end.
    async fn next(
        &self,
        chunks: &mut Streamed<Bytes>,
        received: &mut BytesMut,
        entry: &pids::Entry,
    ) -> Result<Option<Printed>> {
        let malformed = |cause: serde_json::Error| self.http().malformed(cause);
        loop {
            match connect::take_frame(received).map_err(|cause| self.http().malformed(cause))? {
                Some(Frame::Message(json)) => match serde_json::from_slice::<Reply>(&json).map_err(malformed)?.event {
                    Event::Data(Output::Stdout(data) | Output::Pty(data)) => return Ok(Some(Printed::Stdout(data.0))),
                    Event::Data(Output::Stderr(data)) => return Ok(Some(Printed::Stderr(data.0))),
                    Event::End(end) => {
                        entry.set(None);
                        return Ok(Some(Printed::End(end.exited.then_some(end.exit_code))));
                    }
                    Event::Start { pid } => entry.set(Some(pid)),
                    Event::Keepalive(_) => {}
                },
                Some(Frame::End(json)) => {
                    if let Some(error) = serde_json::from_slice::<EndOfStream>(&json).map_err(malformed)?.error {
                        return Err(self.stream_failure(error));
                    }
                }
                None => match chunks.try_next().await? {
                    Some(chunk) => received.extend_from_slice(&chunk),
                    None => return Ok(None),
                },
            }
        }
    }

    fn stream_failure(&self, RpcError { code, message }: RpcError) -> Error {
        let kind = match code.as_str() {
            "invalid_argument" | "unimplemented" => ErrorKind::Unsupported,
            "unauthenticated" | "permission_denied" => ErrorKind::Unauthorized,
            "out_of_range" | "resource_exhausted" => ErrorKind::LimitExceeded,
            _ => ErrorKind::OutcomeUnknown,
        };
        Error::new(
            kind,
            format!(
                "envd could not run sandkit's script: {}",
                self.http().printable(&message)
            ),
        )
    }
}

enum Refused {
    /// The proxy did not pass it on, though the sandbox runs.
    Unrouted(Error),
    Finally(Error),
}

impl Refused {
    fn into_error(self) -> Error {
        let (Self::Unrouted(error) | Self::Finally(error)) = self;
        error
    }
}

#[async_trait]
impl Service for Envd {
    async fn launch(
        &self,
        Launch {
            program,
            args,
            env,
            tag,
            has_stdin,
            ..
        }: Launch,
    ) -> Result<Streamed<Printed>> {
        self.require_known_version()?;
        let entry = self.0.pids.entry(&tag);
        let process = Config {
            cmd: program.into(),
            args,
            envs: env,
            cwd: Some("/".into()),
        };
        let start = connect::message(&Start {
            process,
            pty: None,
            tag: Some(tag),
            stdin: Some(has_stdin),
        });
        let keepalive = self.0.api.config.keepalive();
        // It gets no deadline, at which envd would kill the supervisor and leave the tree.
        let request = Self::as_root(self.rpc("/process.Process/Start")).header(CONTENT_TYPE, STREAM_TYPE);
        let request = request.header(header::KEEPALIVE, keepalive.as_secs()).body(start);
        let reply = self.send(request, self.deadline(), Repeat::IfRefused).await?;
        let state = (
            self.clone(),
            http::chunks(reply, keepalive + self.deadline()),
            BytesMut::new(),
            entry,
        );
        let printed = stream::try_unfold(state, async |(envd, mut chunks, mut received, entry)| {
            Ok(envd
                .next(&mut chunks, &mut received, &entry)
                .await?
                .map(|printed| (printed, (envd, chunks, received, entry))))
        });
        Ok(printed.fuse().boxed())
    }

    async fn feed(&self, tag: &str, data: Bytes) -> Result<()> {
        let process = self.select(tag).await?;
        if data.is_empty() {
            return self
                .unary(
                    self.rpc("/process.Process/CloseStdin"),
                    &Select { process },
                    self.deadline(),
                    Repeat::IfRefused,
                )
                .await;
        }
        // It is answered only once the command has read it.
        let (body, deadline) = (
            SendInput {
                process,
                input: Input::Stdin(Base64(data)),
            },
            self.0.api.config.long_deadline(),
        );
        self.unary(self.rpc("/process.Process/SendInput"), &body, deadline, Repeat::Never)
            .await
            .map_err(|error| {
                let is_closed = ["closed", "broken pipe"]
                    .iter()
                    .any(|words| error.message().contains(words));
                if error.kind() == ErrorKind::Other && is_closed {
                    Error::new(ErrorKind::StdinClosed, error.message())
                } else {
                    error
                }
            })
    }

    async fn stop(&self, tag: &str) -> Result<()> {
        let killed = async {
            let body = SendSignal {
                process: self.select(tag).await?,
                signal: "SIGNAL_SIGKILL".into(),
            };
            self.unary(
                self.rpc("/process.Process/SendSignal"),
                &body,
                self.deadline(),
                Repeat::IfRefused,
            )
            .await
        };
        http::unless_missing(killed.await).map(drop)
    }

    fn manner(&self) -> Manner {
        // A command with its variables may have 1 MiB.
        Manner {
            inline: 384 << 10,
            input_step: 1 << 20,
            window: 0,
            is_text_only: false,
        }
    }

    async fn put(&self, path: &str, content: Streamed<Bytes>) -> Result<()> {
        let request = self
            .request(Method::POST, "/files")
            .query(&[("path", path), ("username", ROOT)]);
        let reply = match self
            .http()
            .upload(
                request.header(CONTENT_TYPE, "application/octet-stream"),
                content,
                self.deadline(),
            )
            .await
        {
            // A refusal that comes before the body has gone may be lost with the connection.
            Err(error) if error.kind() == ErrorKind::Unreachable => return Err(self.0.explain(error).await),
            sent => sent?,
        };
        http::whole(
            self.check(reply, Repeat::Always).await.map_err(Refused::into_error)?,
            self.deadline(),
        )
        .await
        .map(drop)
    }

    async fn delete(&self, path: &str) -> Result<()> {
        let (request, body) = (
            Self::as_root(self.rpc("/filesystem.Filesystem/Remove")),
            AtPath {
                path: path.into(),
                depth: 0,
            },
        );
        http::unless_missing(self.unary(request, &body, self.deadline(), Repeat::IfRefused).await).map(drop)
    }

    async fn info(&self) -> Result<SandboxInfo> {
        self.0.info().await
    }

    async fn teardown(&self) -> Result<()> {
        self.0.kill().await
    }
}
