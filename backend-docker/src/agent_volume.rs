//! Gets the agent to the engine once, in a volume that every sandbox mounts read-only.

use std::borrow::Cow;
use std::collections::HashMap;

use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType, MountVolumeOptions};
use bollard::query_parameters::{
    CreateContainerOptions, ListVolumesOptions, RemoveVolumeOptions, UploadToContainerOptions,
};
use sandkit_core::{Error, ErrorKind, Result, SandboxId};
use sandkit_host::{GuestProgram, PortableAgent};
use sha2::{Digest, Sha256};

use crate::engine::{QUICK, SLOW};
use crate::{Host, container, inventory};

/// On the container's own `/dev`, so that it is no change to the image.
const FOLDER: &str = "/dev/.sandkit";
pub(crate) const PROGRAM: &str = "/dev/.sandkit/sandkit";
const LABEL: &str = "sandkit.agent";

pub(crate) struct AgentVolume {
    name: String,
    program: Cow<'static, [u8]>,
}

impl AgentVolume {
    pub(crate) async fn for_engine(chosen: Option<&str>, architecture: &str) -> Result<Self> {
        let PortableAgent {
            program,
            architecture: built_for,
        } = PortableAgent::load(chosen).await?;
        let hash = match &program {
            Cow::Owned(program) => hex::encode(&Sha256::digest(program)[..8]),
            Cow::Borrowed(_) => GuestProgram::HASH.to_owned(),
        };
        if built_for != architecture {
            return Err(Error::new(
                ErrorKind::Unavailable,
                format!("the engine runs on {architecture}, and the agent is built for {built_for}"),
            )
            .with_fix(PortableAgent::FIX));
        }
        Ok(Self {
            name: format!("sandkit-agent-{hash}"),
            program,
        })
    }

    pub(crate) fn mount(&self) -> Mount {
        self.mount_at(FOLDER, true)
    }

    /// The engine makes the volume, empty, if it is missing.
    fn mount_at(&self, target: &str, read_only: bool) -> Mount {
        let labels = HashMap::from([(LABEL.to_owned(), String::new())]);
        Mount {
            typ: Some(MountType::VOLUME),
            source: Some(self.name.clone()),
            target: Some(target.to_owned()),
            read_only: Some(read_only),
            volume_options: Some(MountVolumeOptions {
                no_copy: Some(true),
                labels: Some(labels),
                ..Default::default()
            }),
            ..Default::default()
        }
    }

    /// The program under a name of its own, then a link to it. So the link never leads to half a
    /// program, whoever else is filling the volume.
    fn archive(&self, unique: &str) -> std::io::Result<Vec<u8>> {
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_mode(0o555);
        header.set_size(self.program.len() as u64);
        archive.append_data(&mut header, unique, &*self.program)?;
        header.set_entry_type(tar::EntryType::Symlink);
        header.set_size(0);
        archive.append_link(&mut header, "sandkit", unique)?;
        archive.into_inner()
    }
}

/// Fills the volume, through a container of `image` that never starts.
pub(crate) async fn fill(host: &Host, image: &str) -> Result<()> {
    let Host { engine, agent, .. } = host;
    let _turn = host.store.turn(&agent.name).await?;
    let id = SandboxId::random(crate::NAME)?;
    let body = ContainerCreateBody {
        image: Some(image.to_owned()),
        entrypoint: Some(vec![PROGRAM.to_owned()]),
        labels: Some(inventory::labels(&id, None)),
        network_disabled: Some(true),
        host_config: Some(HostConfig {
            mounts: Some(vec![agent.mount_at("/.sandkit", false)]),
            ..Default::default()
        }),
        ..Default::default()
    };
    let options = CreateContainerOptions {
        name: Some(inventory::name(&id, std::time::SystemTime::now())),
        ..Default::default()
    };
    let helper = engine
        .call(SLOW, engine.api.create_container(Some(options), body))
        .await?
        .id;
    let filled = async {
        let link = bollard::query_parameters::ContainerArchiveInfoOptions {
            path: "/.sandkit/sandkit".into(),
        };
        if engine
            .find(QUICK, engine.api.get_container_archive_info(&helper, Some(link)))
            .await?
            .is_some()
        {
            return Ok(());
        }
        let archive = agent
            .archive(id.local())
            .map_err(|cause| Error::io("cannot pack the agent", cause))?;
        let options = UploadToContainerOptions {
            path: "/.sandkit".into(),
            ..Default::default()
        };
        engine
            .call(
                SLOW,
                engine
                    .api
                    .upload_to_container(&helper, Some(options), bollard::body_full(archive.into())),
            )
            .await
    };
    let filled = filled.await;
    filled.and(container::remove(engine, &helper).await)
}

/// Removes the volumes of other builds that no container uses.
pub(crate) async fn prune(Host { engine, agent, .. }: &Host) -> Result<()> {
    let filters = HashMap::from([
        ("label".to_owned(), vec![LABEL.to_owned()]),
        ("dangling".to_owned(), vec!["true".to_owned()]),
    ]);
    let listed = engine
        .call(
            QUICK,
            engine
                .api
                .list_volumes(Some(ListVolumesOptions { filters: Some(filters) })),
        )
        .await?;
    for volume in listed
        .volumes
        .into_iter()
        .flatten()
        .filter(|volume| volume.name != agent.name)
    {
        match engine
            .find(
                SLOW,
                engine.api.remove_volume(&volume.name, None::<RemoveVolumeOptions>),
            )
            .await
        {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
