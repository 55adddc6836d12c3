//! Single calls on Docker, beside the engine's own API through one reused bollard client.
//!
//! `SANDKIT_TEST_IMAGE` names the image.

#![allow(clippy::unwrap_used, reason = "a benchmark that fails should stop")]

use std::collections::HashMap;

use bollard::Docker;
use bollard::exec::StartExecResults;
use bollard::models::{ContainerCreateBody, ExecConfig, HostConfig};
use bollard::query_parameters::{
    DownloadFromContainerOptions, ListContainersOptions, RemoveContainerOptions, UploadToContainerOptions,
};
use futures_util::TryStreamExt;
use sandkit::{Sandbox, Spec};
use sandkit_bench::{Comparisons, TRUE, exec_true, time_to_first_result, timed};

struct Baseline {
    api: Docker,
    image: String,
}

impl Baseline {
    /// Uses the very image that `sandbox` runs.
    async fn beside(sandbox: &Sandbox) -> Self {
        let api = Docker::connect_with_defaults().unwrap();
        let filters = HashMap::from([("label".into(), vec![format!("sandkit.id={}", sandbox.id())])]);
        let listed =
            api.list_containers(Some(ListContainersOptions { filters: Some(filters), ..Default::default() })).await;
        Self { image: listed.unwrap().remove(0).image_id.unwrap(), api }
    }

    async fn start(&self) -> String {
        let body = ContainerCreateBody {
            image: Some(self.image.clone()),
            cmd: Some(vec!["sleep".into(), "3600".into()]),
            network_disabled: Some(true),
            host_config: Some(HostConfig { network_mode: Some("none".into()), ..Default::default() }),
            ..Default::default()
        };
        let id = self.api.create_container(None, body).await.unwrap().id;
        self.api.start_container(&id, None).await.unwrap();
        id
    }

    async fn exec_true(&self, id: &str) {
        let config = ExecConfig {
            cmd: Some(vec![TRUE.into()]),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = self.api.create_exec(id, config).await.unwrap().id;
        if let StartExecResults::Attached { output, .. } = self.api.start_exec(&exec, None).await.unwrap() {
            output.try_for_each(async |_| Ok(())).await.unwrap();
        }
        assert_eq!(self.api.inspect_exec(&exec).await.unwrap().exit_code, Some(0));
    }

    async fn write(&self, id: &str, content: &[u8]) {
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, "file", content).unwrap();
        let options = UploadToContainerOptions { path: "/tmp".into(), ..Default::default() };
        self.api
            .upload_to_container(id, Some(options), bollard::body_full(archive.into_inner().unwrap().into()))
            .await
            .unwrap();
    }

    async fn read(&self, id: &str) -> Vec<u8> {
        let chunks =
            self.api.download_from_container(id, Some(DownloadFromContainerOptions { path: "/tmp/file".into() }));
        let (archive, mut content) = (chunks.try_collect::<Vec<_>>().await.unwrap().concat(), Vec::new());
        std::io::copy(&mut tar::Archive::new(&archive[..]).entries().unwrap().next().unwrap().unwrap(), &mut content)
            .unwrap();
        content
    }

    async fn remove(&self, id: &str) {
        self.api
            .remove_container(id, Some(RemoveContainerOptions { force: true, ..Default::default() }))
            .await
            .unwrap();
    }
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let spec = Spec::image(std::env::var("SANDKIT_TEST_IMAGE").expect("set SANDKIT_TEST_IMAGE to an image"));
    let backend = runtime.block_on(sandkit::open("docker")).unwrap();
    let sandbox = runtime.block_on(backend.spawn(spec.clone())).unwrap();
    let baseline = runtime.block_on(Baseline::beside(&sandbox));
    let (container, files, content) = (runtime.block_on(baseline.start()), sandbox.files(), [7; 1024]);
    runtime.block_on(files.write("/tmp/file", content)).unwrap();
    runtime.block_on(baseline.write(&container, &content));

    let mut comparisons = Comparisons::from_args();
    comparisons.compare(
        "exec",
        || timed(|| runtime.block_on(exec_true(&sandbox))),
        || timed(|| runtime.block_on(baseline.exec_true(&container))),
    );
    comparisons.compare(
        "write",
        || timed(|| runtime.block_on(files.write("/tmp/file", content)).unwrap()),
        || timed(|| runtime.block_on(baseline.write(&container, &content))),
    );
    comparisons.compare(
        "read",
        || timed(|| assert_eq!(runtime.block_on(files.read("/tmp/file")).unwrap(), content)),
        || timed(|| assert_eq!(runtime.block_on(baseline.read(&container)), content)),
    );
    let start_baseline = || {
        let mut started = None;
        let taken =
            timed(|| runtime.block_on(async { baseline.exec_true(started.insert(baseline.start().await)).await }));
        runtime.block_on(baseline.remove(&started.unwrap()));
        taken
    };
    comparisons.compare("start", || runtime.block_on(time_to_first_result(&backend, &spec)), start_baseline);
    runtime.block_on(baseline.remove(&container));
    runtime.block_on(sandbox.teardown()).unwrap();
    comparisons.finish();
}
