//! Programs and files in one sandbox, through envd: E2B's daemon in each sandbox.

mod client;
mod events;
mod pids;

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use client::EnvdClient;
use pids::PidCache;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE};
use reqwest::{Method, RequestBuilder};
use sandkit_core::driver::async_trait;
use sandkit_core::internal::none_if_not_found;
use sandkit_core::{Error, ErrorKind, Result, Streamed};
use sandkit_e2b_protocol::connect::{self, Empty, STREAM_TYPE};
use sandkit_e2b_protocol::filesystem::PathRequest;
use sandkit_e2b_protocol::process::{Config, Input, ListResponse, Select, Selector, SendInput, SendSignal, Start};
use sandkit_e2b_protocol::{Base64, header};
use sandkit_remote::http::{RetryPolicy, as_unreachable, body_chunks, read_body};
use sandkit_remote::settings::long_timeout;
use sandkit_remote::supervised::ProgramRequest;
use sandkit_remote::vendor::{FileApi, ProcessApi, StartedProcess, Vm};

use crate::api::Api;
use crate::phrases;

/// An older envd ignores some fields of sandkit's requests.
const MIN_ENVD_VERSION: [u32; 3] = [0, 5, 7];
const MAX_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(50);
const ROOT: &str = "root";

/// envd reuses pids, so a program's tag also serves as its id.
pub(crate) struct Envd {
    client: EnvdClient,
    version: String,
    pids: PidCache,
}

impl Envd {
    pub(crate) fn new(api: Arc<Api>, vm: &Vm) -> Self {
        Self {
            client: EnvdClient::new(api, vm),
            version: vm.daemon_version.clone(),
            pids: PidCache::default(),
        }
    }

    fn file_request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client
            .request(method, "/files")
            .query(&[("path", path), ("username", ROOT)])
    }

    /// envd takes the user for a procedure from the name in HTTP basic authentication.
    fn rpc_as_root(&self, procedure: &str) -> RequestBuilder {
        let credentials = BASE64_STANDARD.encode(format!("{ROOT}:"));
        self.client
            .rpc(procedure)
            .header(AUTHORIZATION, format!("Basic {credentials}"))
    }

    /// Sends an ordinary request whose response holds nothing of use.
    async fn send_action(&self, request: RequestBuilder) -> Result<()> {
        self.client
            .send_action(request, self.client.timeout, RetryPolicy::IfUnavailable)
            .await
    }

    /// Returns a selector that holds the pid of the program with `tag`. Fails as `NotFound` if the program has exited.
    async fn process_selector(&self, tag: &str) -> Result<Selector> {
        if let Some(pid) = self.pids.get(tag) {
            return Ok(Selector::Pid(pid));
        }
        let client = &self.client;
        let request = client.rpc("/process.Process/List").json(&Empty {});
        let response = client.send(request, client.timeout, RetryPolicy::IfUnavailable).await?;
        let ListResponse { processes } = client.http.read_json(response, client.timeout).await?;
        match processes.iter().find(|process| process.tag.as_deref() == Some(tag)) {
            Some(process) => Ok(Selector::Pid(process.pid)),
            None => Err(Error::new(ErrorKind::NotFound, "the program has ended")),
        }
    }

    fn check_version(&self) -> Result<()> {
        let version = &self.version;
        let numbers = version.split('.').map(|part| part.parse().unwrap_or(0));
        if numbers.ge(MIN_ENVD_VERSION) {
            return Ok(());
        }
        let version = self.client.http.sanitize(version);
        let message = format!("the template's envd is {version}, and sandkit needs 0.5.7");
        Err(Error::new(ErrorKind::Unsupported, message).with_fix("build the template again"))
    }
}

#[async_trait]
impl ProcessApi for Envd {
    async fn start(&self, program: ProgramRequest) -> Result<StartedProcess> {
        self.check_version()?;
        let pid = self.pids.entry(&program.tag);
        let start = Start {
            process: Config {
                cmd: program.program.into(),
                args: program.args,
                envs: program.env,
                cwd: Some("/".into()),
            },
            pty: None,
            tag: Some(program.tag.clone()),
            stdin: Some(program.has_stdin),
        };
        let client = &self.client;
        let keepalive_interval = MAX_KEEPALIVE_INTERVAL.min(client.timeout * 2);
        // No `connect-timeout-ms` is sent: at that timeout envd would kill the supervisor and leave its children.
        let request = self
            .rpc_as_root("/process.Process/Start")
            .header(CONTENT_TYPE, STREAM_TYPE)
            .header(header::KEEPALIVE, keepalive_interval.as_secs())
            .body(connect::message(&start));
        let response = client.send(request, client.timeout, RetryPolicy::IfUnavailable).await?;
        let body = body_chunks(response, keepalive_interval + client.timeout);
        Ok(StartedProcess {
            id: program.tag,
            events: events::program_events(body, pid, client.http.clone()),
        })
    }

    /// Sends no request, since each later call looks the tag up anyway.
    async fn find_by_tag(&self, tag: &str) -> Result<Option<String>> {
        Ok(Some(tag.into()))
    }

    async fn write_stdin(&self, tag: &str, data: Bytes) -> Result<()> {
        let process = self.process_selector(tag).await?;
        if data.is_empty() {
            let request = self.client.rpc("/process.Process/CloseStdin").json(&Select { process });
            return self.send_action(request).await;
        }
        let input = Input::Stdin(Base64(data));
        let request = self
            .client
            .rpc("/process.Process/SendInput")
            .json(&SendInput { process, input });
        // envd answers only once the program has read the input.
        let timeout = long_timeout(self.client.timeout);
        match self
            .client
            .send_action(request, timeout, RetryPolicy::NonIdempotent)
            .await
        {
            Err(error) if error.kind() == ErrorKind::Other && phrases::error_has(&error, phrases::STDIN_CLOSED) => {
                Err(Error::new(ErrorKind::StdinClosed, error.message()))
            }
            written => written,
        }
    }

    async fn kill(&self, _: &str, tag: &str) -> Result<()> {
        let process = self.process_selector(tag).await?;
        let signal = "SIGNAL_SIGKILL".into();
        let request = self
            .client
            .rpc("/process.Process/SendSignal")
            .json(&SendSignal { process, signal });
        self.send_action(request).await
    }

    fn files(&self) -> Option<&dyn FileApi> {
        Some(self)
    }
}

#[async_trait]
impl FileApi for Envd {
    /// envd reports the kernel's virtual files as empty, so an empty response says nothing.
    async fn download(&self, path: &str) -> Result<Option<Streamed<Bytes>>> {
        let timeout = self.client.timeout;
        let request = self.file_request(Method::GET, path);
        let sent = self.client.send(request, timeout, RetryPolicy::IfUnavailable).await;
        let response = sent.map_err(as_unreachable)?;
        let is_empty = response.content_length() == Some(0);
        Ok((!is_empty).then(|| body_chunks(response, timeout)))
    }

    async fn upload(&self, path: &str, content: Streamed<Bytes>) -> Result<()> {
        let client = &self.client;
        let request = self
            .file_request(Method::POST, path)
            .header(CONTENT_TYPE, "application/octet-stream");
        let response = client.http.upload(request, content, client.timeout).await?;
        let checked = client.check_status(response, RetryPolicy::Idempotent).await;
        let response = checked.map_err(|rejection| rejection.error)?;
        read_body(response, client.timeout).await?;
        Ok(())
    }

    async fn remove(&self, path: &str) -> Result<()> {
        let body = PathRequest {
            path: path.into(),
            depth: 0,
        };
        let request = self.rpc_as_root("/filesystem.Filesystem/Remove").json(&body);
        none_if_not_found(self.send_action(request).await)?;
        Ok(())
    }
}
