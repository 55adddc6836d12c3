//! The part of planning a sandbox that every local runtime shares.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rustix::thread::CapabilitySet;
use sandkit_core::{Error, ErrorKind, Mount, Result, SandboxId, SandboxInfo, Spec};
use sandkit_protocol::accounts::{self, Account};
use sandkit_protocol::boot::{Boot, Confinement};
use sandkit_protocol::layer::Disk;
use sandkit_protocol::plan::{Content, Overlay, Plan, Root, Transport};
use sandkit_protocol::wire::Raw;

use super::{Cgroups, Layout, Site, host_image, seccomp};
use crate::keeper::Launch;
use crate::{MemoryTerms, ROOT_CAPABILITIES, Record, Restoring, SavedMemory, host_mounts};

/// Folders in the sandbox's own folder.
const ROOT: &str = "root";
const CHANGES: &str = "changes";
const OVERLAY_WORK: &str = "work";
const SKELETON: &str = "skeleton";

/// A sandbox about to be planned.
#[derive(Debug)]
pub struct Start<'a> {
    /// What was asked for.
    pub spec: Spec,
    /// The same, with every default resolved.
    pub info: SandboxInfo,
    /// Its file system.
    pub layout: Layout,
    /// What it starts from.
    pub restoring: Option<Restoring>,
    /// The folder that its keeper will make.
    pub folder: PathBuf,
    /// The user and group that own every file, if the runtime has one user.
    pub sole_owner: Option<(u32, u32)>,
    /// The guest program on this host.
    pub program: &'a Path,
    /// Where cgroups can be made.
    pub cgroups: &'a Cgroups,
    env: BTreeMap<String, String>,
    /// The one that its saved processes may have loaded.
    authority: Option<sandkit_egress::Authority>,
}

impl<'a> Start<'a> {
    /// `root` is the image, unless that is `host`.
    pub(super) fn new(
        backend: &str,
        site: &'a Site,
        spec: Spec,
        root: Option<&sandkit_image::Root>,
        restoring: Option<Restoring>,
    ) -> Result<Self> {
        let mut info = SandboxInfo::new(SandboxId::random(backend)?, &spec);
        (info.image, info.image_id) = match root {
            Some(root) => (root.name.clone(), root.id.clone()),
            None => (host_image::NAME.into(), host_image::NAME.into()),
        };
        let env = root
            .map(|root| root.config.clone())
            .unwrap_or_default()
            .apply(&spec, &mut info);
        let mut layout = root.map_or_else(host_image::layout, |root| Layout::overlay(root.path.clone()));
        layout.check_image()?;
        layout.mount(host_mounts(&mut info, &site.home)?)?;
        let (folder, program) = (site.keepers.folder_of(&info.id), site.keepers.program());
        Ok(Self {
            spec,
            info,
            layout,
            restoring,
            folder,
            sole_owner: None,
            program,
            cgroups: &site.cgroups,
            env,
            authority: None,
        })
    }

    /// Looks the user up from outside, for a runtime that maps it when the sandbox starts.
    pub fn account(&self) -> Result<Account> {
        let mut tables =
            [("/etc/passwd", host_image::PASSWD), ("/etc/group", host_image::GROUP)].map(|(path, built_in)| {
                (
                    path,
                    if self.layout.lower.is_some() {
                        self.layout.read(path)
                    } else {
                        built_in.into()
                    },
                )
            });
        self.restoring
            .iter()
            .for_each(|restoring| restoring.read_over(&mut tables));
        accounts::resolve(&self.info.user, &tables[0].1, &tables[1].1).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("the image has no user `{}`", self.info.user),
            )
            .with_fix("name a user from the image's /etc/passwd, or give a uid")
        })
    }

    /// The saved processes to restore, if any. Refuses what they, and the kernel that holds them,
    /// cannot be told.
    pub fn take_memory(&mut self, terms: &MemoryTerms, has_fixed_cpus: bool) -> Result<Option<SavedMemory>> {
        let Some(memory) = self.restoring.as_mut().and_then(|restoring| restoring.memory.take()) else {
            return Ok(None);
        };
        let refuse = |message: String, fix: &str| {
            Err(Error::new(ErrorKind::Unsupported, message).with_fix(format!("{fix}, or set `files_only`")))
        };
        if memory.terms.runtime != terms.runtime {
            return refuse(
                format!(
                    "the memory was saved by {}, and this is {}",
                    memory.terms.runtime, terms.runtime
                ),
                "use that one",
            );
        }
        self.authority = memory.terms.authority();
        let (then, now) = (&memory.source, &self.info);
        let places = |info: &SandboxInfo| {
            let place = |mount: &Mount| format!("{}{}", mount.guest(), if mount.is_writable() { ":rw" } else { "" });
            info.mounts.iter().map(place).collect::<Vec<_>>().join(", ")
        };
        if places(then) != places(now) {
            let message = format!(
                "saved processes need the mounts that they had, [{}], and the spec has [{}]",
                places(then),
                places(now)
            );
            return refuse(message, "give those mounts");
        }
        let changed = [
            ("memory", then.limits.memory != now.limits.memory),
            ("pids", then.limits.pids != now.limits.pids),
            ("cpus", then.limits.cpus != now.limits.cpus && has_fixed_cpus),
            ("disk", then.limits.disk != now.limits.disk),
            (
                "allow_privilege_escalation",
                then.privilege_escalation != now.privilege_escalation,
            ),
            ("flatten_owners", self.spec.flattens_owners()),
        ];
        match changed.into_iter().find(|(_, changed)| *changed) {
            Some((option, _)) => refuse(
                format!("`{option}` cannot change under saved processes"),
                "leave it out",
            ),
            None => Ok(Some(memory)),
        }
    }

    /// The image as the cache holds it, unless that is `host`.
    pub fn image(&self) -> Option<&Path> {
        self.layout.lower.as_deref()
    }

    /// What the agent gives up, keeping root's usual capabilities. With `own_kernel`, it guards
    /// against what Linux would itself refuse.
    pub fn confinement(&self, own_kernel: bool) -> Result<Confinement> {
        let seccomp = seccomp::program(own_kernel).map_err(|cause| {
            Error::new(
                ErrorKind::Unavailable,
                format!("no seccomp filter for this machine: {cause}"),
            )
        })?;
        Ok(Confinement {
            shield_host_root: false,
            capabilities: ROOT_CAPABILITIES
                .into_iter()
                .filter_map(CapabilitySet::from_name)
                .collect::<CapabilitySet>()
                .bits(),
            allow_escalation: self.info.privilege_escalation,
            process_limit: self.info.limits.pids.filter(|_| own_kernel),
            stops_by_tracing: own_kernel,
            seccomp,
        })
    }

    /// How to get the root ready, which a runtime may also do by its own means.
    pub fn root(&self) -> Root {
        let [target, upper, work] = [ROOT, CHANGES, OVERLAY_WORK].map(|name| Raw::os(self.folder.join(name)));
        Root {
            target,
            own_namespaces: false,
            overlay: self.layout.lower.as_ref().map(|lower| Overlay {
                lower: Raw::os(lower),
                upper,
                work,
            }),
            restore: self
                .restoring
                .as_ref()
                .map(|restoring| restoring.plan(&self.spec, &self.info.user, self.sole_owner)),
            mounted: self.layout.mounted(),
            hold_tmp: false,
        }
    }

    /// The start of a command line that gets `root` ready, and then runs the rest.
    pub fn preparing(&self, root: &Root) -> Result<[Raw; 3]> {
        let json =
            serde_json::to_vec(root).map_err(|cause| Error::io("cannot encode the sandbox's root", cause.into()))?;
        Ok([Raw::os(self.program), Raw::os("root"), Raw(json)])
    }

    /// What an overlay that was mounted once leaves in the way of mounting it again.
    pub fn stale_overlay() -> Raw {
        Raw::os(Path::new(OVERLAY_WORK).join("work"))
    }

    /// The plan to run `argv`, with the agent's stdin on its own and the limits on the host's cgroups.
    pub fn launch(self, argv: Vec<Raw>, confinement: Confinement) -> Result<Launch> {
        let (root, is_overlay) = (self.root(), self.layout.lower.is_some());
        let folders = if is_overlay {
            &[ROOT, CHANGES, OVERLAY_WORK][..]
        } else {
            &[ROOT]
        };
        let skeleton = self.layout.skeleton.iter().map(|content| content.clone().under(ROOT));
        let contents = folders
            .iter()
            .map(|name| Content::Folder(Raw::os(name)))
            .chain(skeleton)
            .collect();
        let (cgroups, oom_counter) = self.cgroups.plan(&self.info.id, &self.info.limits);
        let (written, image) = match root.overlay {
            Some(overlay) => (overlay.upper, overlay.lower),
            None => (root.target, Raw::os(self.folder.join(SKELETON))),
        };
        let mut record = Record::new(self.info)?;
        record.authority = self.authority.or(record.authority);
        let skeleton = (!is_overlay).then_some(self.layout.skeleton);
        record.disk = Some(Disk {
            written,
            image,
            skeleton,
            mounted: root.mounted,
            sole_owner: self.sole_owner,
        });
        let plan = Plan {
            folder: Raw::os(self.folder),
            image: self.layout.lower.map(Raw::os),
            contents,
            cgroups,
            oom_counter,
            memory_watch: None,
            argv,
            transport: Transport::Handover,
            checkpoints: None,
            machine: None,
            boot: Boot {
                confinement: Some(confinement),
                ..record.boot(self.env)
            },
            lifetime: self.spec.get_lifetime(),
        };
        Ok(Launch {
            plan,
            record,
            layer: self.restoring.map(|restoring| restoring.layer.tar),
        })
    }
}
