//! For Docker: the engine's own API, through one reused bollard client.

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

use crate::calls::side::Side;
use crate::workload::{SHELL, TRUE, expect};
use crate::wrong;

const FOLDER: &str = "/tmp";
/// With `auto_remove`, so that an interrupted benchmark leaves nothing for long.
const LIVES_FOR: &str = "3600";

pub(super) struct Engine {
    api: Docker,
    image: String,
    container: String,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    wrong(format!("the baseline's call to the engine failed: {cause}"))
}

impl Engine {
    /// Uses the very image that `sandbox` runs.
    pub(super) async fn start(address: &str, sandbox: &SandboxId) -> Result<Self> {
        let api = Docker::connect_with_host(address)
            .map_err(failed)?
            .negotiate_version()
            .await
            .map_err(failed)?;
        let filters = Some(HashMap::from([("label".into(), vec![format!("sandkit.id={sandbox}")])]));
        let listed = api
            .list_containers(Some(ListContainersOptions {
                filters,
                ..Default::default()
            }))
            .await;
        let image = listed.map_err(failed)?.pop().and_then(|container| container.image_id);
        let image = image.ok_or_else(|| failed("it does not list the sandbox"))?;
        let mut engine = Self {
            api,
            image,
            container: String::new(),
        };
        engine.container = engine.launch().await?;
        Ok(engine)
    }

    async fn launch(&self) -> Result<String> {
        let host = HostConfig {
            network_mode: Some("none".into()),
            auto_remove: Some(true),
            ..Default::default()
        };
        let body = ContainerCreateBody {
            image: Some(self.image.clone()),
            entrypoint: Some(vec!["sleep".into(), LIVES_FOR.into()]),
            network_disabled: Some(true),
            host_config: Some(host),
            ..Default::default()
        };
        let id = self.api.create_container(None, body).await.map_err(failed)?.id;
        match self.api.start_container(&id, None).await {
            Ok(()) => Ok(id),
            Err(cause) => {
                self.remove(&id).await.ok();
                Err(failed(cause))
            }
        }
    }

    async fn run(&self, container: &str, argv: &[&str], mut take: impl FnMut(&[u8]) + Send) -> Result<()> {
        let config = ExecConfig {
            cmd: Some(argv.iter().copied().map(String::from).collect()),
            working_dir: Some(FOLDER.into()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = self.api.create_exec(container, config).await.map_err(failed)?.id;
        let options = StartExecOptions {
            output_capacity: Some(1 << 18),
            ..Default::default()
        };
        if let StartExecResults::Attached { mut output, .. } =
            self.api.start_exec(&exec, Some(options)).await.map_err(failed)?
        {
            while let Some(printed) = output.try_next().await.map_err(failed)? {
                if let LogOutput::StdOut { message } = printed {
                    take(&message);
                }
            }
        }
        expect(
            argv[0],
            self.api.inspect_exec(&exec).await.map_err(failed)?.exit_code,
            Some(0),
        )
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
            .map_err(failed)
    }
}

#[async_trait]
impl Side for Engine {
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
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, content).map_err(failed)?;
        let body = bollard::body_full(archive.into_inner().map_err(failed)?.into());
        let options = UploadToContainerOptions {
            path: FOLDER.into(),
            ..Default::default()
        };
        self.api
            .upload_to_container(&self.container, Some(options), body)
            .await
            .map_err(failed)
    }

    async fn read(&self, name: &str) -> Result<Vec<u8>> {
        let options = DownloadFromContainerOptions {
            path: format!("{FOLDER}/{name}"),
        };
        let chunks = self
            .api
            .download_from_container(&self.container, Some(options))
            .try_collect::<Vec<_>>();
        let (archive, mut content) = (chunks.await.map_err(failed)?.concat(), Vec::new());
        for entry in tar::Archive::new(&archive[..]).entries().map_err(failed)? {
            entry
                .and_then(|mut entry| entry.read_to_end(&mut content))
                .map_err(failed)?;
        }
        Ok(content)
    }

    async fn time_start(&self) -> Result<Duration> {
        let start = Instant::now();
        let container = self.launch().await?;
        let taken = self.run(&container, &[TRUE], |_| ()).await.map(|()| start.elapsed());
        self.remove(&container).await.and(taken)
    }

    async fn close(&self) -> Result<()> {
        self.remove(&self.container).await
    }
}
