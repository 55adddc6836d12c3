//! For Kubernetes: the API's own exec call, through one reused kube client, with `cat` for files.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, DeleteParams, PostParams, WatchEvent, WatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, Result, Sandbox};
use serde_json::json;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::calls::side::Side;
use crate::workload::{SHELL, TRUE, expect};
use crate::wrong;

/// So that an interrupted benchmark leaves nothing running for long.
const LIVES_FOR: &str = "3600";
const WRITE_TRIES: usize = 4;
const BUFFER: usize = 1 << 18;

pub(super) struct Cluster {
    pods: Api<Pod>,
    model: Pod,
    pod: String,
}

fn failed(cause: impl std::fmt::Display) -> Error {
    wrong(format!("the baseline's call to the cluster failed: {cause}"))
}

impl Cluster {
    /// Uses the image and the kind of node that `sandbox` has.
    pub(super) async fn start(details: &BTreeMap<String, String>, sandbox: &Sandbox) -> Result<Self> {
        let config = match details.get("context") {
            Some(context) => {
                let found = details
                    .get("kubeconfig")
                    .map_or_else(Kubeconfig::read, Kubeconfig::read_from);
                let options = KubeConfigOptions {
                    context: Some(context.clone()),
                    ..KubeConfigOptions::default()
                };
                Config::from_custom_kubeconfig(found.map_err(failed)?, &options)
                    .await
                    .map_err(failed)?
            }
            None => Config::incluster().map_err(failed)?,
        };
        let info = sandbox.info().await?;
        let place = info.details.get("pod").and_then(|pod| pod.split_once('/'));
        let (namespace, name) = place.ok_or_else(|| wrong("the sandbox does not name its pod"))?;
        let pods = Api::<Pod>::namespaced(Client::try_from(config).map_err(failed)?, namespace);
        let theirs = pods.get(name).await.map_err(failed)?.spec.unwrap_or_default();
        let container = json!({
            "name": "baseline",
            "image": info.image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["sleep", LIVES_FOR],
            "workingDir": "/tmp",
            "resources": theirs.containers.iter().find(|container| container.name == "sandbox").map(|found| &found.resources),
        });
        let spec = json!({
            "containers": [container],
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "runtimeClassName": theirs.runtime_class_name,
            "nodeSelector": theirs.node_selector,
            "tolerations": theirs.tolerations,
            "imagePullSecrets": theirs.image_pull_secrets,
        });
        let model = serde_json::from_value(json!({"metadata": {"generateName": "sandkit-baseline-"}, "spec": spec}));
        let mut cluster = Self {
            pods,
            model: model.map_err(failed)?,
            pod: String::new(),
        };
        cluster.pod = cluster.launch().await?;
        Ok(cluster)
    }

    async fn launch(&self) -> Result<String> {
        let created = self
            .pods
            .create(&PostParams::default(), &self.model)
            .await
            .map_err(failed)?;
        let (name, version) = (created.name_any(), created.resource_version().unwrap_or_default());
        let running = async {
            let only = WatchParams::default().fields(&format!("metadata.name={name}"));
            let mut events = std::pin::pin!(self.pods.watch(&only, &version).await.map_err(failed)?);
            while let Some(WatchEvent::Modified(pod)) = events.try_next().await.map_err(failed)? {
                if let Some(phase) = pod
                    .status
                    .and_then(|status| status.phase)
                    .filter(|phase| phase != "Pending")
                {
                    return expect("the baseline's pod", phase.as_str(), "Running");
                }
            }
            Err(failed("its pod did not start"))
        };
        if let Err(error) = running.await {
            self.remove(&name).await.ok();
            return Err(error);
        }
        Ok(name)
    }

    async fn run(&self, pod: &str, argv: &[&str], input: &[u8], output: &mut (impl AsyncWrite + Unpin)) -> Result<u64> {
        let streams = AttachParams::default()
            .stdin(!input.is_empty())
            .stderr(false)
            .max_stdout_buf_size(BUFFER);
        let mut process = self.pods.exec(pod, argv.to_vec(), &streams).await.map_err(failed)?;
        let mut stdin = process.stdin();
        if let Some(stdin) = &mut stdin {
            stdin.write_all(input).await.map_err(failed)?;
        }
        let (stdout, status) = process
            .stdout()
            .zip(process.take_status())
            .ok_or_else(|| failed("it gave no streams"))?;
        let mut stdout = tokio::io::BufReader::with_capacity(BUFFER, stdout);
        let bytes = tokio::io::copy_buf(&mut stdout, output).await.map_err(failed)?;
        let status = status.await.unwrap_or_default();
        if status.status.as_deref() == Some("Success") {
            Ok(bytes)
        } else {
            Err(failed(status.message.unwrap_or_default()))
        }
    }

    async fn remove(&self, pod: &str) -> Result<()> {
        self.pods
            .delete(pod, &DeleteParams::default().grace_period(0))
            .await
            .map(drop)
            .map_err(failed)
    }
}

#[async_trait]
impl Side for Cluster {
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>> {
        let mut stdout = Vec::new();
        self.run(&self.pod, argv, b"", &mut stdout).await.map(|_| stdout)
    }

    async fn count_output(&self, line: &str) -> Result<u64> {
        self.run(&self.pod, &[SHELL, "-c", line], b"", &mut tokio::io::sink())
            .await
    }

    /// By its length, since not every cluster can close stdin. An exec's stdin now and then ends early, so that is checked.
    async fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        let argv = [
            SHELL,
            "-c",
            r#"[ $(head -c "$1" | tee "$0" | wc -c) = "$1" ]"#,
            name,
            &content.len().to_string(),
        ];
        let attempt = async || {
            self.run(&self.pod, &argv, content, &mut tokio::io::sink())
                .await
                .map(drop)
        };
        for _ in 1..WRITE_TRIES {
            if attempt().await.is_ok() {
                return Ok(());
            }
        }
        attempt().await
    }

    async fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.exec(&["/bin/cat", name]).await
    }

    async fn time_start(&self) -> Result<Duration> {
        let start = Instant::now();
        let pod = self.launch().await?;
        let taken = self
            .run(&pod, &[TRUE], b"", &mut tokio::io::sink())
            .await
            .map(|_| start.elapsed());
        self.remove(&pod).await.and(taken)
    }

    async fn close(&self) -> Result<()> {
        self.remove(&self.pod).await
    }
}
