//! Gets the static program to the engine once, in a volume that every sandbox mounts read-only.

use std::collections::HashMap;
use std::time::{Instant, SystemTime};

use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType, MountVolumeOptions};
use bollard::query_parameters::{
    ContainerArchiveInfoOptions, CreateContainerOptions, ListVolumesOptions, RemoveVolumeOptions,
    UploadToContainerOptions,
};
use sandkit_core::{Error, ErrorKind, Result, SandboxId};
use sandkit_host::PortableAgent;
use sandkit_image::Store;
use sandkit_support::LogFailure;

use crate::container_config::common_labels;
use crate::container_name::NameState;
use crate::engine::{Engine, LOOKUP_TIMEOUT, OPERATION_TIMEOUT};

/// Where a sandbox mounts the volume. `/dev` is a tmpfs, so the mount point does not count as a change to the image.
const MOUNT_POINT: &str = "/dev/.sandkit";
pub(crate) const PROGRAM_PATH: &str = "/dev/.sandkit/sandkit";
/// Where the helper container that fills the volume mounts it.
const HELPER_MOUNT_POINT: &str = "/.sandkit";
const PROGRAM_NAME: &str = "sandkit";
const VOLUME_LABEL: &str = "sandkit.agent";

/// The volume for one build of the agent.
pub(crate) struct AgentVolume {
    /// Ends with the program's hash, so that each build has its own volume.
    name: String,
    agent: PortableAgent,
}

impl AgentVolume {
    /// Loads the agent from `agent_path`, or the default one, and checks that the engine can run it.
    pub(crate) async fn for_engine(agent_path: Option<&str>, engine_architecture: &str) -> Result<Self> {
        let agent = PortableAgent::load(agent_path).await?;
        let architecture = agent.architecture;
        if architecture != engine_architecture {
            let message =
                format!("the engine runs on {engine_architecture}, and the agent is built for {architecture}");
            return Err(Error::new(ErrorKind::Unavailable, message).with_fix(PortableAgent::FIX));
        }
        Ok(Self {
            name: format!("sandkit-agent-{}", agent.hash()),
            agent,
        })
    }

    /// The read-only mount for a container that runs the program.
    pub(crate) fn mount(&self) -> Mount {
        Mount {
            read_only: Some(true),
            ..self.writable_mount(MOUNT_POINT)
        }
    }

    /// If the volume is missing, the engine creates an empty one for this mount.
    fn writable_mount(&self, target: &str) -> Mount {
        Mount {
            typ: Some(MountType::VOLUME),
            source: Some(self.name.clone()),
            target: Some(target.to_owned()),
            read_only: Some(false),
            volume_options: Some(MountVolumeOptions {
                no_copy: Some(true),
                labels: Some(HashMap::from([(VOLUME_LABEL.to_owned(), String::new())])),
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    /// Uploads the program to the volume, through a helper container of `image` that never starts.
    pub(crate) async fn fill(&self, engine: &Engine, store: &Store, image: &str) -> Result<()> {
        let started = Instant::now();
        let _fill_lock = store.lock_task(&self.name).await?;
        let id = SandboxId::random(crate::NAME)?;
        let container_id = self.create_helper(engine, &id, image).await?;
        let uploaded = self.upload_unless_present(engine, &container_id, id.local()).await;
        let removed = engine.remove_container(&container_id).await;
        if uploaded.is_err() {
            removed.log_failure("remove the helper container");
            return uploaded;
        }
        tracing::debug!(volume = %self.name, elapsed = ?started.elapsed(), "the agent volume is ready");
        removed.map(drop)
    }

    /// Returns the engine's id for the container.
    async fn create_helper(&self, engine: &Engine, id: &SandboxId, image: &str) -> Result<String> {
        let config = ContainerCreateBody {
            image: Some(image.to_owned()),
            entrypoint: Some(vec![PROGRAM_PATH.to_owned()]),
            labels: Some(common_labels(id)),
            network_disabled: Some(true),
            host_config: Some(HostConfig {
                mounts: Some(vec![self.writable_mount(HELPER_MOUNT_POINT)]),
                ..Default::default()
            }),
            ..Default::default()
        };
        let options = CreateContainerOptions {
            name: Some(NameState::new(SystemTime::now()).encode(id)),
            ..Default::default()
        };
        let created = engine
            .call(OPERATION_TIMEOUT, engine.api.create_container(Some(options), config))
            .await?;
        Ok(created.id)
    }

    async fn upload_unless_present(&self, engine: &Engine, container_id: &str, unique_name: &str) -> Result<()> {
        let options = ContainerArchiveInfoOptions {
            path: format!("{HELPER_MOUNT_POINT}/{PROGRAM_NAME}"),
        };
        let stat = engine.api.get_container_archive_info(container_id, Some(options));
        if engine.call_optional(LOOKUP_TIMEOUT, stat).await?.is_some() {
            return Ok(());
        }
        let archive = Self::archive(&self.agent.bytes().await?, unique_name)
            .map_err(|cause| Error::io("cannot pack the agent", cause))?;
        let options = UploadToContainerOptions {
            path: HELPER_MOUNT_POINT.into(),
            ..Default::default()
        };
        let upload = engine
            .api
            .upload_to_container(container_id, Some(options), bollard::body_full(archive.into()));
        engine.call(OPERATION_TIMEOUT, upload).await
    }

    /// A tar of the program under `unique_name`, followed by a symbolic link to it.
    ///
    /// In that order, the link never leads to half a program, even if another client is filling the volume too.
    fn archive(program: &[u8], unique_name: &str) -> std::io::Result<Vec<u8>> {
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o555);
        header.set_size(program.len() as u64);
        archive.append_data(&mut header, unique_name, program)?;
        header.set_entry_type(tar::EntryType::Symlink);
        header.set_size(0);
        archive.append_link(&mut header, PROGRAM_NAME, unique_name)?;
        archive.into_inner()
    }

    /// Removes the volumes of other builds that no container uses.
    pub(crate) async fn prune_others(&self, engine: &Engine) -> Result<()> {
        let filters = HashMap::from([
            ("label".to_owned(), vec![VOLUME_LABEL.to_owned()]),
            ("dangling".to_owned(), vec!["true".to_owned()]),
        ]);
        let list = engine
            .api
            .list_volumes(Some(ListVolumesOptions { filters: Some(filters) }));
        let unused = engine.call(LOOKUP_TIMEOUT, list).await?.volumes.unwrap_or_default();
        for volume in unused.iter().filter(|volume| volume.name != self.name) {
            let remove = engine.api.remove_volume(&volume.name, None::<RemoveVolumeOptions>);
            match engine.call_optional(OPERATION_TIMEOUT, remove).await {
                Ok(_) => {}
                // A 409: a container has started to use the volume.
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
