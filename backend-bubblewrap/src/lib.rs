//! The bubblewrap backend: Linux namespaces and a seccomp filter, with no daemon and no root.
//!
//! Most programs reach it as `sandkit::open("bubblewrap")`.
//!
//! Opening the backend finds `bwrap` (module `bwrap`). For each spawn, the module `launch` builds bwrap's
//! command line, and sandkit-host has a keeper process run that command. `apparmor` has what Ubuntu's
//! restrictions change.

#![cfg(target_os = "linux")]
#![forbid(unsafe_code)]

mod apparmor;
mod builder;
mod bwrap;
mod launch;

use std::path::PathBuf;
use std::sync::Arc;

pub use builder::{BubblewrapBuilder, BubblewrapUsers};
use bwrap::Bwrap;
use sandkit_core::driver::{BackendDriver, BackendFactory, Description, Settings, async_trait};
use sandkit_core::internal::{Home, blocking};
use sandkit_core::{Capability, CaveatScope, Error, ErrorKind, Isolation, Result};
use sandkit_host::{
    Cgroups, ImageFormat, LAYER_STORE_CAPABILITIES, LocalBackend, LocalRuntime, NamespaceRunner, NoIdMap, RuntimePlan,
    SpawnContext, StaticProgram, capabilities_with_agent, caveats, find_id_map,
};
use sandkit_protocol::id_map::IdMap;
use sandkit_protocol::wire::ByteString;

/// Opens the backend named `bubblewrap`.
///
/// | Setting | Meaning | Default |
/// |---|---|---|
/// | `program` | The `bwrap` to run | The one on `PATH` |
/// | `users` | `one` gives each sandbox a single user, who owns every file | `several`, where this user has the ids |
/// | `home` | The folder for state and caches | `SANDKIT_HOME`, or the XDG folders |
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Bubblewrap;

impl Bubblewrap {
    /// The factory, for a [`Registry`](sandkit_core::Registry).
    pub fn new() -> Self {
        Self
    }
}

#[async_trait]
impl BackendFactory for Bubblewrap {
    fn name(&self) -> &str {
        Runtime::NAME
    }

    fn settings(&self) -> &[&str] {
        &["program", "users", "home"]
    }

    fn joins_auto(&self) -> bool {
        true
    }

    fn best_case(&self) -> Option<Description> {
        Some(best_case())
    }

    async fn open(&self, settings: Settings) -> Result<Arc<dyn BackendDriver>> {
        blocking(move || {
            let bwrap = Bwrap::find(settings.get("program"))?;
            let home = settings.get("home").map_or_else(Home::from_env, Home::at)?;
            let runtime = Runtime::new(bwrap, &settings, &home)?;
            Ok(Arc::new(LocalBackend::new(runtime, home)?) as _)
        })
        .await
    }
}

/// What the backend can do on a host that lacks nothing.
fn best_case() -> Description {
    use Capability::{CpuLimit, DetachedEgress, MemoryLimit, Mounts, PrivilegeEscalation, ProcessLimit, SeveralUsers};
    let escalation_fix =
        "bubblewrap never lets a program gain privileges: run the command as root, or use another backend";
    let capabilities = capabilities_with_agent(
        [
            Mounts,
            SeveralUsers,
            MemoryLimit,
            CpuLimit,
            ProcessLimit,
            DetachedEgress,
            Capability::Persistence,
            Capability::Tmpfs,
        ]
        .into_iter()
        .chain(LAYER_STORE_CAPABILITIES),
    )
    .without(PrivilegeEscalation, escalation_fix);
    Description::new(Runtime::NAME, Isolation::SharedKernel, capabilities)
}

/// bwrap, with the ids that this user can give to sandboxes.
struct Runtime {
    bwrap: Bwrap,
    id_map: std::result::Result<IdMap, NoIdMap>,
    static_program: PathBuf,
}

impl Runtime {
    /// Blocks.
    fn new(mut bwrap: Bwrap, settings: &Settings, home: &Home) -> Result<Self> {
        let users = settings.get("users");
        let static_program = StaticProgram::GUEST.install(home)?;
        let mut id_map = match users {
            None | Some("several") => find_id_map(&static_program, &bwrap.path),
            Some("one") => Err(NoIdMap {
                fix: "leave the setting `users=one` out".into(),
            }),
            Some(other) => {
                let error = Error::new(ErrorKind::InvalidInput, format!("`{other}` is no value for `users`"));
                return Err(error.with_fix("use several or one"));
            }
        };
        // Finding subordinate ids has tried a capability already. The user's own program may be a wrapper that confines.
        let may_be_confined = id_map.is_err() && (apparmor::is_enabled() || settings.get("program").is_some());
        if may_be_confined
            && !rustix::process::getuid().is_root()
            && apparmor::is_confined(&bwrap.path, &static_program)
        {
            bwrap.is_confined = true;
            id_map = Err(NoIdMap {
                fix: "apply the fix of the caveat `no_capabilities`, which `sandkit doctor` shows".into(),
            });
        }
        if let (Some("several"), Err(NoIdMap { fix })) = (users, &id_map) {
            let fix = if bwrap.is_confined {
                &apparmor::allow_capabilities_fix(&bwrap.path)
            } else {
                fix
            };
            return Err(Error::new(ErrorKind::Unavailable, "this user cannot map several users").with_fix(fix));
        }
        tracing::debug!(?id_map, "looked for the ids of a sandbox's users");
        Ok(Self {
            bwrap,
            id_map,
            static_program,
        })
    }
}

impl LocalRuntime for Runtime {
    const NAME: &'static str = "bubblewrap";

    fn describe(&self, cgroups: &Cgroups) -> Description {
        let mut description = best_case();
        description.capabilities = cgroups.declare_limits(description.capabilities);
        if let Err(NoIdMap { fix }) = &self.id_map {
            description.capabilities = description.capabilities.without(Capability::SeveralUsers, fix);
            description.caveats.push(caveats::single_user(CaveatScope::Images, fix));
        }
        if self.bwrap.is_confined {
            let caveat = apparmor::no_capabilities(&self.bwrap.path);
            // The agent cannot create the sandbox's network interface.
            for capability in [Capability::TransparentEgress, Capability::Groups] {
                description.capabilities = description.capabilities.without(capability, caveat.fix());
            }
            description.caveats.push(caveat);
        }
        if !self.bwrap.can_size_tmpfs() {
            let fix = "use bubblewrap 0.7 or later";
            description.capabilities = description.capabilities.without(Capability::Tmpfs, fix);
        }
        description.caveats.extend(caveats::sockets_in_32_bit_programs());
        description.details.insert("runtime".into(), self.bwrap.to_string());
        description
    }

    fn image_format(&self) -> ImageFormat {
        match &self.id_map {
            Ok(id_map) if id_map.has_subordinate_ids() => ImageFormat::FolderWithMappedOwners(NamespaceRunner {
                program: self.static_program.clone(),
                id_map: id_map.clone(),
            }),
            Ok(_) => ImageFormat::FolderWithOwners,
            Err(_) => ImageFormat::Folder,
        }
    }

    fn id_map(&self) -> Option<&IdMap> {
        self.id_map.as_ref().ok()
    }

    fn layer_reader_prefix(&self) -> Vec<ByteString> {
        launch::user_namespace_prefix(&self.bwrap, &[])
    }

    fn overlay_mounter(&self) -> Option<PathBuf> {
        (self.bwrap.is_confined && self.bwrap.has_overlay_flags()).then(|| self.bwrap.path.clone())
    }

    fn single_user(&self, context: &SpawnContext) -> Result<Option<(u32, u32)>> {
        launch::single_user(context)
    }

    fn plan(&self, context: &SpawnContext) -> Result<RuntimePlan> {
        launch::plan(&self.bwrap, context)
    }

    fn diagnose(&self, error: Error) -> Error {
        self.bwrap.explain_failed_start(error, &self.static_program)
    }
}
