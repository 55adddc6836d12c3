//! The baseline for Docker: the engine's own API, through one reused bollard client.

use std::collections::HashMap;
use std::io::Read;
use std::time::{Duration, Instant};

use bollard::Docker;
use bollard::container::LogOutput;
use bollard::exec::{StartExecOptions, StartExecResults};
use bollard::models::{ContainerCreateBody, ExecConfig, HostConfig};
use bollard::query_parameters::{
    DownloadFromContainerOptions, ListContainersOptions, RemoveContainerOptions, UploadToContainerOptions,
};
use futures_util::TryStreamExt;
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, Result, SandboxId};
use sandkit_support::LogFailure;

use crate::calls::target::Target;
use crate::check_failed;
use crate::workload::{SHELL, TRUE_PROGRAM, expect_equal};

const WORK_FOLDER: &str = "/tmp";
const OUTPUT_BUFFER_SIZE: usize = 256 * 1024;
/// The container ends and removes itself after this long, so that an interrupted benchmark leaves nothing behind.
const LIFETIME_SECONDS: &str = "3600";

pub(super) struct Engine {
    api: Docker,
    image: String,
    container: String,
}

fn api_error(cause: impl std::fmt::Display) -> Error {
    check_failed(format!("the baseline's call to the engine failed: {cause}"))
}

impl Engine {
    /// Starts a container from the same image id that `sandbox` runs.
    pub(super) async fn start(address: &str, sandbox: &SandboxId) -> Result<Self> {
        let api = Docker::connect_with_host(address)
            .map_err(api_error)?
            .negotiate_version()
            .await
            .map_err(api_error)?;
        let filters = Some(HashMap::from([("label".into(), vec![format!("sandkit.id={sandbox}")])]));
        let listed = api
            .list_containers(Some(ListContainersOptions {
                filters,
                ..Default::default()
            }))
            .await;
        let image = listed
            .map_err(api_error)?
            .pop()
            .and_then(|container| container.image_id);
        let image = image.ok_or_else(|| api_error("it does not list the sandbox"))?;
        let mut engine = Self {
            api,
            image,
            container: String::new(),
        };
        engine.container = engine.launch().await?;
        Ok(engine)
    }

    /// Starts a container, and returns its id.
    async fn launch(&self) -> Result<String> {
        let host = HostConfig {
            network_mode: Some("none".into()),
            auto_remove: Some(true),
            ..Default::default()
        };
        let body = ContainerCreateBody {
            image: Some(self.image.clone()),
            entrypoint: Some(vec!["sleep".into(), LIFETIME_SECONDS.into()]),
            network_disabled: Some(true),
            host_config: Some(host),
            ..Default::default()
        };
        let id = self.api.create_container(None, body).await.map_err(api_error)?.id;
        match self.api.start_container(&id, None).await {
            Ok(()) => Ok(id),
            Err(cause) => {
                self.remove(&id).await.log_failure("remove the baseline's container");
                Err(api_error(cause))
            }
        }
    }

    async fn run(&self, container: &str, argv: &[&str], mut on_stdout: impl FnMut(&[u8]) + Send) -> Result<()> {
        let config = ExecConfig {
            cmd: Some(argv.iter().copied().map(String::from).collect()),
            working_dir: Some(WORK_FOLDER.into()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = self.api.create_exec(container, config).await.map_err(api_error)?.id;
        let options = StartExecOptions {
            output_capacity: Some(OUTPUT_BUFFER_SIZE),
            ..Default::default()
        };
        if let StartExecResults::Attached { mut output, .. } =
            self.api.start_exec(&exec, Some(options)).await.map_err(api_error)?
        {
            while let Some(frame) = output.try_next().await.map_err(api_error)? {
                if let LogOutput::StdOut { message } = frame {
                    on_stdout(&message);
                }
            }
        }
        let exit_code = self.api.inspect_exec(&exec).await.map_err(api_error)?.exit_code;
        expect_equal(argv[0], exit_code, Some(0))
    }

    async fn remove(&self, container: &str) -> Result<()> {
        let options = RemoveContainerOptions {
            force: true,
            v: true,
            ..Default::default()
        };
        self.api
            .remove_container(container, Some(options))
            .await
            .map_err(api_error)
    }
}

#[async_trait]
impl Target for Engine {
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>> {
        let mut stdout = Vec::new();
        self.run(&self.container, argv, |data| stdout.extend_from_slice(data))
            .await
            .map(|()| stdout)
    }

    async fn count_output(&self, line: &str) -> Result<u64> {
        let mut bytes = 0;
        self.run(&self.container, &[SHELL, "-c", line], |data| bytes += data.len() as u64)
            .await
            .map(|()| bytes)
    }

    async fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, content).map_err(api_error)?;
        let body = bollard::body_full(archive.into_inner().map_err(api_error)?.into());
        let options = UploadToContainerOptions {
            path: WORK_FOLDER.into(),
            ..Default::default()
        };
        self.api
            .upload_to_container(&self.container, Some(options), body)
            .await
            .map_err(api_error)
    }

    async fn read(&self, name: &str) -> Result<Vec<u8>> {
        let options = DownloadFromContainerOptions {
            path: format!("{WORK_FOLDER}/{name}"),
        };
        let chunks = self
            .api
            .download_from_container(&self.container, Some(options))
            .try_collect::<Vec<_>>();
        let archive = chunks.await.map_err(api_error)?.concat();
        let mut content = Vec::new();
        for entry in tar::Archive::new(&archive[..]).entries().map_err(api_error)? {
            entry
                .and_then(|mut entry| entry.read_to_end(&mut content))
                .map_err(api_error)?;
        }
        Ok(content)
    }

    async fn time_start(&self) -> Result<Duration> {
        let started = Instant::now();
        let container = self.launch().await?;
        let elapsed = self
            .run(&container, &[TRUE_PROGRAM], |_| ())
            .await
            .map(|()| started.elapsed());
        self.remove(&container).await.and(elapsed)
    }

    async fn close(&self) -> Result<()> {
        self.remove(&self.container).await
    }
}
