//! Chooses the host's ids for one sandbox's users, and gets the image with its owners under those ids.

use sandkit_core::driver::Reporter;
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Caveat, CaveatScope, Mount, Result, Spec};
use sandkit_image::{BaseImage, ImageFormat, NamespaceRunner, UnpackedImage, check_base_image};
use sandkit_protocol::id_map::IdMap;
use sandkit_protocol::layer::LayerFolders;

use super::id_map::{needs_supplementary_group, with_host_user_mapped_to};
use super::{BackendResources, SpawnContext, host_image};
use crate::caveats;

/// How a sandbox's users are mapped to the host's.
#[derive(Debug)]
pub(super) enum Users {
    /// The backend has no id map. bubblewrap then has a single user, and the other runtimes map users themselves.
    Unmapped,
    /// The keeper starts the runtime in a user namespace with these ids.
    Several(IdMap),
    /// The backend has several users, but this sandbox can have only one. `fix` tells the user how to get several.
    ReducedToOne { fix: &'static str },
}

impl Users {
    /// The backend's id map, unless a mount or `SANDKIT_HOME` needs a supplementary group.
    pub(super) async fn choose(id_map: Option<&IdMap>, spec: &Spec, home: &Home) -> Result<Self> {
        let Some(id_map) = id_map else {
            return Ok(Self::Unmapped);
        };
        if id_map.has_subordinate_ids() {
            let needed_permissions = |mount: &Mount| if mount.is_writable() { 0o7 } else { 0o5 };
            let mounts = spec
                .get_mounts()
                .iter()
                .filter(|mount| mount.is_host_path())
                .map(|mount| (mount.host().to_owned(), needed_permissions(mount)));
            let paths: Vec<_> = mounts
                .chain(home.folders().map(|folder| (folder.to_owned(), 0o7)))
                .collect();
            if blocking(move || Ok(paths.iter().any(|(path, bits)| needs_supplementary_group(path, *bits)))).await? {
                let fix = "only a single user keeps the supplementary group through which you reach a mount or \
                           SANDKIT_HOME: use folders that you reach without that group";
                return Ok(Self::ReducedToOne { fix });
            }
        }
        Ok(Self::Several(id_map.clone()))
    }

    /// The users of an existing sandbox, whatever this backend would choose now.
    pub(super) fn owning(folders: &LayerFolders) -> Self {
        match (&folders.id_map, folders.single_user) {
            (Some(id_map), _) => Self::Several(id_map.clone()),
            (None, Some(_)) => Self::ReducedToOne {
                fix: "fork the sandbox, which was created with a single user",
            },
            (None, None) => Self::Unmapped,
        }
    }

    pub(super) fn id_map(&self) -> Option<&IdMap> {
        match self {
            Self::Several(id_map) => Some(id_map),
            Self::Unmapped | Self::ReducedToOne { .. } => None,
        }
    }

    /// Finds the spec's image in the cache, or pulls it. Returns `None` for the image `host`.
    ///
    /// If the image cannot be had, but the cache has it without its owners, the sandbox gets that copy and one user.
    pub(super) async fn prepare_image(
        &mut self,
        resources: &BackendResources,
        spec: &Spec,
        base: Option<&BaseImage>,
        progress: &Reporter,
    ) -> Result<Option<UnpackedImage>> {
        let Some(name) = spec.get_image().filter(|name| *name != host_image::NAME) else {
            check_base_image(base, host_image::NAME, host_image::NAME)?;
            return Ok(None);
        };
        let single_user_store = resources.images.clone().with_format(ImageFormat::Folder);
        let store = match self {
            Self::Unmapped => return resources.images.for_sandbox(name, base, progress).await.map(Some),
            Self::ReducedToOne { .. } => return single_user_store.for_sandbox(name, base, progress).await.map(Some),
            Self::Several(id_map) if id_map.has_subordinate_ids() => {
                let runner = NamespaceRunner {
                    program: resources.keepers.program().to_owned(),
                    id_map: id_map.clone(),
                };
                resources
                    .images
                    .clone()
                    .with_format(ImageFormat::FolderWithMappedOwners(runner))
            }
            Self::Several(_) => resources.images.clone(),
        };
        let error = match store.for_sandbox(name, base, progress).await {
            Ok(image) => return Ok(Some(image)),
            Err(error) => error,
        };
        let Some(image) = single_user_store.find_cached(name, base).await? else {
            return Err(error);
        };
        tracing::debug!(image = ?name, kind = ?error.kind(), "the image cannot be had, so its copy without owners is used");
        let fix = "make the image's source available again, since its cached copy has no owners";
        *self = Self::ReducedToOne { fix };
        Ok(Some(image))
    }

    /// With subordinate ids, the caller's host uid normally maps to the sandbox's root. Maps it to the spec's user instead
    /// if that user must own the mounts, or has no id in the map. `None` if the map can stay. Blocks.
    ///
    /// Each map needs its own copy of the image.
    pub(super) fn remap_if_needed(&self, context: &SpawnContext) -> Result<Option<Self>> {
        let Some(id_map) = self.id_map().filter(|id_map| id_map.has_subordinate_ids()) else {
            return Ok(None);
        };
        let (uid, gid) = context.user_ids()?;
        if !context.info.mounts.iter().any(Mount::is_host_path) && id_map.has_uid(uid) && id_map.has_gid(gid) {
            return Ok(None);
        }
        let rearranged = with_host_user_mapped_to(id_map, uid, gid);
        let is_unchanged = (rearranged.uids[0], rearranged.gids[0]) == (id_map.uids[0], id_map.gids[0]);
        Ok((!is_unchanged).then_some(Self::Several(rearranged)))
    }

    /// The caveat of a sandbox with these users, on `image`.
    pub(super) fn caveat(&self, image: Option<&UnpackedImage>) -> Option<Caveat> {
        match self {
            Self::Unmapped => None,
            Self::ReducedToOne { fix } => Some(caveats::single_user(CaveatScope::Always, *fix)),
            Self::Several(id_map) => {
                let (uid, gid) = image?.highest_owner;
                (!id_map.has_uid(uid) || !id_map.has_gid(gid)).then(|| caveats::unmapped_owners(uid.max(gid)))
            }
        }
    }
}
