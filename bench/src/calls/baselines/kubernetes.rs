//! The baseline for Kubernetes: the API's own exec call, through one reused kube client, with `cat` for files.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, DeleteParams, PostParams, WatchEvent, WatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, ResourceExt};
use sandkit_core::driver::async_trait;
use sandkit_core::{Error, Result, Sandbox};
use sandkit_support::LogFailure;
use serde_json::json;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::calls::target::Target;
use crate::check_failed;
use crate::workload::{SHELL, TRUE_PROGRAM, expect_equal};

/// The pod ends after this long, so that an interrupted benchmark leaves nothing running for long.
const LIFETIME_SECONDS: &str = "3600";
const MAX_WRITE_ATTEMPTS: usize = 4;
const OUTPUT_BUFFER_SIZE: usize = 256 * 1024;

pub(super) struct Cluster {
    pods: Api<Pod>,
    template: Pod,
    pod: String,
}

fn api_error(cause: impl std::fmt::Display) -> Error {
    check_failed(format!("the baseline's call to the cluster failed: {cause}"))
}

/// The client configuration that the backend uses, found from the backend's `details`.
async fn client_config(details: &BTreeMap<String, String>) -> Result<Config> {
    let Some(context) = details.get("context") else {
        return Config::incluster().map_err(api_error);
    };
    let kubeconfig = match details.get("kubeconfig") {
        Some(path) => Kubeconfig::read_from(path),
        None => Kubeconfig::read(),
    };
    let options = KubeConfigOptions {
        context: Some(context.clone()),
        ..KubeConfigOptions::default()
    };
    Config::from_custom_kubeconfig(kubeconfig.map_err(api_error)?, &options)
        .await
        .map_err(api_error)
}

impl Cluster {
    /// Starts a pod with the image and the kind of node that `sandbox` has.
    pub(super) async fn start(details: &BTreeMap<String, String>, sandbox: &Sandbox) -> Result<Self> {
        let config = client_config(details).await?;
        let info = sandbox.info().await?;
        let namespaced_name = info.details.get("pod").and_then(|pod| pod.split_once('/'));
        let (namespace, name) = namespaced_name.ok_or_else(|| check_failed("the sandbox does not name its pod"))?;
        let pods = Api::<Pod>::namespaced(Client::try_from(config).map_err(api_error)?, namespace);
        let sandbox_pod = pods.get(name).await.map_err(api_error)?.spec.unwrap_or_default();
        let container = json!({
            "name": "baseline",
            "image": info.image,
            "imagePullPolicy": "IfNotPresent",
            "command": ["sleep", LIFETIME_SECONDS],
            "workingDir": "/tmp",
            "resources": sandbox_pod.containers.iter().find(|container| container.name == "sandbox").map(|found| &found.resources),
        });
        let spec = json!({
            "containers": [container],
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "runtimeClassName": sandbox_pod.runtime_class_name,
            "nodeSelector": sandbox_pod.node_selector,
            "tolerations": sandbox_pod.tolerations,
            "imagePullSecrets": sandbox_pod.image_pull_secrets,
        });
        let template = serde_json::from_value(json!({"metadata": {"generateName": "sandkit-baseline-"}, "spec": spec}));
        let mut cluster = Self {
            pods,
            template: template.map_err(api_error)?,
            pod: String::new(),
        };
        cluster.pod = cluster.launch().await?;
        Ok(cluster)
    }

    /// Creates a pod, waits until it runs, and returns its name.
    async fn launch(&self) -> Result<String> {
        let created = self
            .pods
            .create(&PostParams::default(), &self.template)
            .await
            .map_err(api_error)?;
        let name = created.name_any();
        let version = created.resource_version().unwrap_or_default();
        let running = async {
            let watch_params = WatchParams::default().fields(&format!("metadata.name={name}"));
            let mut events = std::pin::pin!(self.pods.watch(&watch_params, &version).await.map_err(api_error)?);
            while let Some(WatchEvent::Modified(pod)) = events.try_next().await.map_err(api_error)? {
                if let Some(phase) = pod
                    .status
                    .and_then(|status| status.phase)
                    .filter(|phase| phase != "Pending")
                {
                    return expect_equal("the baseline's pod", phase.as_str(), "Running");
                }
            }
            Err(api_error("its pod did not start"))
        };
        if let Err(error) = running.await {
            self.remove(&name).await.log_failure("delete the baseline's pod");
            return Err(error);
        }
        Ok(name)
    }

    /// Runs `argv` in `pod`, and returns how many bytes of stdout went to `output`.
    async fn run(&self, pod: &str, argv: &[&str], input: &[u8], output: &mut (impl AsyncWrite + Unpin)) -> Result<u64> {
        let streams = AttachParams::default()
            .stdin(!input.is_empty())
            .stderr(false)
            .max_stdout_buf_size(OUTPUT_BUFFER_SIZE);
        let mut process = self.pods.exec(pod, argv.to_vec(), &streams).await.map_err(api_error)?;
        let mut stdin = process.stdin();
        if let Some(stdin) = &mut stdin {
            stdin.write_all(input).await.map_err(api_error)?;
        }
        let (stdout, status) = process
            .stdout()
            .zip(process.take_status())
            .ok_or_else(|| api_error("it gave no streams"))?;
        let mut stdout = tokio::io::BufReader::with_capacity(OUTPUT_BUFFER_SIZE, stdout);
        let bytes = tokio::io::copy_buf(&mut stdout, output).await.map_err(api_error)?;
        let status = status.await.unwrap_or_default();
        if status.status.as_deref() == Some("Success") {
            Ok(bytes)
        } else {
            Err(api_error(status.message.unwrap_or_default()))
        }
    }

    async fn remove(&self, pod: &str) -> Result<()> {
        self.pods
            .delete(pod, &DeleteParams::default().grace_period(0))
            .await
            .map(drop)
            .map_err(api_error)
    }
}

#[async_trait]
impl Target for Cluster {
    async fn exec(&self, argv: &[&str]) -> Result<Vec<u8>> {
        let mut stdout = Vec::new();
        self.run(&self.pod, argv, b"", &mut stdout).await.map(|_| stdout)
    }

    async fn count_output(&self, line: &str) -> Result<u64> {
        self.run(&self.pod, &[SHELL, "-c", line], b"", &mut tokio::io::sink())
            .await
    }

    /// `head -c` ends the input by its length, since not every cluster can close stdin. An exec's stdin sometimes
    /// ends early, so the length that arrived is checked and the write is retried.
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
        for _ in 1..MAX_WRITE_ATTEMPTS {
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
        let started = Instant::now();
        let pod = self.launch().await?;
        let elapsed = self
            .run(&pod, &[TRUE_PROGRAM], b"", &mut tokio::io::sink())
            .await
            .map(|_| started.elapsed());
        self.remove(&pod).await.and(elapsed)
    }

    async fn close(&self) -> Result<()> {
        self.remove(&self.pod).await
    }
}
