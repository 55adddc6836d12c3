//! Finds where this user may create cgroups, v1 or v2, and turns a sandbox's limits into cgroup settings.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use sandkit_core::{ByteSize, Capabilities, Capability, Limits, SandboxId};
use sandkit_protocol::config::{CgroupContent, CgroupMount};
use sandkit_protocol::plan::{Cgroup, MemoryWatch};
use sandkit_protocol::wire::ByteString;

const GUEST_CGROUP_ROOT: &str = "/sys/fs/cgroup";
const CPU_PERIOD_MICROS: f64 = 100_000.0;
// A kernel that does not account for swap lacks these two files.
const V1_SWAP_LIMIT: &str = "memory.memsw.limit_in_bytes";
const V2_SWAP_LIMIT: &str = "memory.swap.max";
/// Each controller, with the limit that it enforces.
const CONTROLLERS: [(&str, Capability); 3] = [
    ("memory", Capability::MemoryLimit),
    ("cpu", Capability::CpuLimit),
    ("pids", Capability::ProcessLimit),
];
const V1_CONTROLLERS_THAT_PROGRAMS_READ: [&str; 5] = ["memory", "cpu", "pids", "cpuacct", "cpuset"];

/// For each controller that this user can use, the cgroup under which sandboxes get their own.
#[derive(Debug, Default)]
pub struct Cgroups {
    parents: Vec<ParentCgroup>,
    /// The controllers of each v1 hierarchy from which programs read limits, such as `cpu,cpuacct`.
    v1_hierarchies: Vec<String>,
}

/// One sandbox's cgroups on the host. The default is none.
#[derive(Debug, Default)]
pub struct CgroupPlan {
    pub(super) cgroups: Vec<Cgroup>,
    /// The file that will count the OOM killer's kills.
    pub(super) oom_counter: Option<ByteString>,
    pub(super) memory_watch: Option<MemoryWatch>,
}

#[derive(Debug)]
struct ParentCgroup {
    controller: &'static str,
    path: PathBuf,
    version: Version,
}

#[derive(Debug, Clone, Copy)]
enum Version {
    V1,
    V2,
}

impl Cgroups {
    /// Looks at this process's cgroups. Changes nothing. Blocks.
    pub(super) fn probe() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        Self::from_tables(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"))
    }

    fn from_tables(mountinfo: &str, memberships: &str) -> Self {
        let v2_parent = CurrentCgroup::find(mountinfo, memberships, None).and_then(|own| own.best_v2_parent());
        let mut parents = Vec::new();
        for (controller, _) in CONTROLLERS {
            let (path, version) = match (
                CurrentCgroup::find(mountinfo, memberships, Some(controller)),
                &v2_parent,
            ) {
                (Some(own), _) if is_writable(&own.path) => (own.path, Version::V1),
                (None, Some((path, delegated))) if delegated.contains(&controller) => (path.clone(), Version::V2),
                _ => continue,
            };
            parents.push(ParentCgroup {
                controller,
                path,
                version,
            });
        }
        let v1_hierarchies = memberships
            .lines()
            .filter_map(|line| line.split(':').nth(1))
            .filter(|list| {
                list.split(',')
                    .any(|name| V1_CONTROLLERS_THAT_PROGRAMS_READ.contains(&name))
            })
            .map(str::to_owned)
            .collect();
        Self {
            parents,
            v1_hierarchies,
        }
    }

    /// Adds the limits that can be enforced to `capabilities`, and a fix for each of the others.
    pub fn declare_limits(&self, mut capabilities: Capabilities) -> Capabilities {
        for (controller, capability) in CONTROLLERS {
            capabilities = if self.parents.iter().any(|parent| parent.controller == controller) {
                capabilities.with(capability)
            } else {
                let fix = format!(
                    "this user cannot make a cgroup with the {controller} controller: run as root or under \
                     `systemd-run --user --scope`; in a container, move its processes to a child cgroup and write \
                     +{controller} to cgroup.subtree_control"
                );
                capabilities.without(capability, fix)
            };
        }
        capabilities
    }

    /// The cgroups with which the host's kernel enforces `limits`.
    pub fn plan(&self, id: &SandboxId, limits: &Limits) -> CgroupPlan {
        let mut plan = CgroupPlan::default();
        for parent in &self.parents {
            let Some(settings) = parent.settings(limits) else {
                continue;
            };
            let path = parent.child(id);
            if let (Version::V2, Some(holder)) = (parent.version, path.parent()) {
                // systemd withdraws from a slice each controller that none of its own units needs, and the limit would
                // go with it. Linux refuses that while a cgroup below hands the same controller down.
                let hand_down = ("cgroup.subtree_control".to_owned(), format!("+{}", parent.controller));
                plan.cgroup_at(holder.to_owned(), parent.version)
                    .settings
                    .push(hand_down);
            }
            if parent.controller == "memory" {
                let file = match parent.version {
                    Version::V1 => "memory.oom_control",
                    Version::V2 => "memory.events",
                };
                plan.oom_counter = Some(ByteString::from_os_str(path.join(file)));
            }
            let cgroup = plan.cgroup_at(path, parent.version);
            for (file, value) in settings {
                if [V1_SWAP_LIMIT, V2_SWAP_LIMIT].contains(&file) {
                    cgroup.optional_settings.push((file.to_owned(), value));
                } else {
                    cgroup.settings.push((file.to_owned(), value));
                }
            }
        }
        plan
    }

    /// What a sandbox in the cgroups of [`plan`](Self::plan) must mount, for programs to see its `limits`.
    pub fn mounts(&self, limits: &Limits) -> Vec<CgroupMount> {
        let limited: Vec<_> = self
            .parents
            .iter()
            .filter(|parent| parent.settings(limits).is_some())
            .collect();
        let mount = |controllers: &str, is_own| CgroupMount {
            controllers: controllers.to_owned(),
            content: if is_own {
                CgroupContent::SandboxCgroup
            } else {
                CgroupContent::Hidden
            },
        };
        let is_limited = |name: &str| limited.iter().any(|parent| parent.controller == name);
        match limited.first().map(|parent| parent.version) {
            None => Vec::new(),
            Some(Version::V2) => vec![mount("", true)],
            Some(Version::V1) => self
                .v1_hierarchies
                .iter()
                .map(|controllers| mount(controllers, controllers.split(',').any(is_limited)))
                .collect(),
        }
    }

    /// The host path of each cgroup of [`plan`](Self::plan), and the guest path at which programs look for its limit.
    pub fn bind_mounts(&self, id: &SandboxId, limits: &Limits) -> BTreeSet<(PathBuf, PathBuf)> {
        let limited = self.parents.iter().filter(|parent| parent.settings(limits).is_some());
        let folders = |parent: &ParentCgroup| {
            let guest = match parent.version {
                Version::V1 => Path::new(GUEST_CGROUP_ROOT).join(parent.controller),
                Version::V2 => GUEST_CGROUP_ROOT.into(),
            };
            (parent.child(id), guest)
        };
        limited.map(folders).collect()
    }

    /// The cgroups for gVisor, whose own kernel limits processes, and whose memory limit the keeper enforces.
    ///
    /// The runtime may use `overhead` bytes besides the workload's limit. The cgroup's hard limit is
    /// `margin` bytes above both, which gives the keeper time to have a process killed.
    pub fn plan_with_memory_watch(&self, id: &SandboxId, limits: &Limits, overhead: u64, margin: u64) -> CgroupPlan {
        let workload_limit = limits.memory.map(ByteSize::as_u64);
        let mut host_limits = limits.clone();
        host_limits.memory = workload_limit.map(|limit| ByteSize::bytes(limit.saturating_add(overhead + margin)));
        host_limits.pids = None;
        let mut plan = self.plan(id, &host_limits);
        if let (Some(oom_counter), Some(limit)) = (&plan.oom_counter, workload_limit) {
            plan.memory_watch = Some(MemoryWatch {
                stat_file: ByteString::from_os_str(oom_counter.as_path().with_file_name("memory.stat")),
                limit,
                runtime_overhead: overhead,
            });
        }
        plan
    }
}

impl CgroupPlan {
    /// The planned cgroup at `path`, which is added if it is new. Controllers of one hierarchy share a cgroup.
    fn cgroup_at(&mut self, path: PathBuf, version: Version) -> &mut Cgroup {
        let existing = self.cgroups.iter().position(|cgroup| cgroup.path.as_path() == path);
        let index = existing.unwrap_or(self.cgroups.len());
        if existing.is_none() {
            let join_file = match version {
                // Moving one thread through `tasks` avoids a global lock that costs milliseconds.
                Version::V1 => "tasks",
                Version::V2 => "cgroup.procs",
            };
            self.cgroups.push(Cgroup {
                path: ByteString::from_os_str(path),
                settings: Vec::new(),
                optional_settings: Vec::new(),
                join_file: join_file.to_owned(),
            });
        }
        &mut self.cgroups[index]
    }
}

impl ParentCgroup {
    /// The cgroup that has the processes and the limits of the sandbox `id`.
    fn child(&self, id: &SandboxId) -> PathBuf {
        let outermost = self.path.join(format!("sandkit-{id}"));
        match self.version {
            Version::V1 => outermost,
            Version::V2 => outermost.join("sandbox"),
        }
    }

    /// The controller's files and their values. `None` if `limits` has nothing for this controller.
    fn settings(&self, limits: &Limits) -> Option<Vec<(&'static str, String)>> {
        let bytes = || limits.memory.map(|limit| limit.as_u64().to_string());
        let quota = || limits.cpus.map(|cores| format!("{:.0}", cores * CPU_PERIOD_MICROS));
        Some(match (self.controller, self.version) {
            ("memory", Version::V2) => vec![("memory.max", bytes()?), (V2_SWAP_LIMIT, "0".into())],
            ("memory", Version::V1) => vec![
                ("memory.limit_in_bytes", bytes()?),
                ("memory.swappiness", "0".into()),
                (V1_SWAP_LIMIT, bytes()?),
            ],
            ("cpu", Version::V2) => vec![("cpu.max", format!("{} {CPU_PERIOD_MICROS}", quota()?))],
            ("cpu", Version::V1) => vec![
                ("cpu.cfs_period_us", CPU_PERIOD_MICROS.to_string()),
                ("cpu.cfs_quota_us", quota()?),
            ],
            _ => vec![("pids.max", limits.pids?.to_string())],
        })
    }
}

/// This process's cgroup in one hierarchy.
struct CurrentCgroup {
    /// The hierarchy's mount point.
    mount_point: PathBuf,
    path: PathBuf,
}

impl CurrentCgroup {
    /// Looks in the v1 hierarchy of `controller`, or for `None` in the v2 hierarchy.
    fn find(mountinfo: &str, memberships: &str, controller: Option<&str>) -> Option<Self> {
        // In `/proc/self/cgroup`, the v2 hierarchy has an empty list of controllers.
        let has_controller = |list: &str| list.split(',').any(|name| name == controller.unwrap_or(""));
        let membership = memberships.lines().find_map(|line| {
            let (_hierarchy_id, rest) = line.split_once(':')?;
            let (controllers, path) = rest.split_once(':')?;
            has_controller(controllers).then_some(Path::new(path))
        })?;
        mountinfo.lines().find_map(|line| {
            // A line is `ID PARENT DEVICE ROOT MOUNT_POINT … - TYPE SOURCE OPTIONS`.
            let (mount, file_system) = line.split_once(" - ")?;
            let mut file_system = file_system.split(' ');
            let is_wanted = match controller {
                Some(_) => file_system.next()? == "cgroup" && has_controller(file_system.nth(1)?),
                None => file_system.next()? == "cgroup2",
            };
            if !is_wanted {
                return None;
            }
            let mut mount = mount.split(' ');
            let below_root = membership.strip_prefix(mount.nth(3)?).ok()?;
            let mount_point = PathBuf::from(mount.next()?);
            Some(Self {
                path: mount_point.join(below_root),
                mount_point,
            })
        })
    }

    /// The nearest writable ancestor that delegates the most controllers, with those controllers.
    ///
    /// A v2 cgroup that holds processes, as this process's own does, cannot delegate controllers to children.
    fn best_v2_parent(&self) -> Option<(PathBuf, Vec<&'static str>)> {
        self.path
            .ancestors()
            .take_while(|folder| folder.starts_with(&self.mount_point))
            .filter(|folder| is_writable(folder))
            .map(|folder| (folder.to_owned(), delegated_controllers(folder)))
            // Of equal candidates, `min_by_key` returns the first, and `max_by_key` the last.
            .min_by_key(|(_, controllers)| Reverse(controllers.len()))
    }
}

fn delegated_controllers(cgroup: &Path) -> Vec<&'static str> {
    let enabled = fs::read_to_string(cgroup.join("cgroup.subtree_control")).unwrap_or_default();
    let names = CONTROLLERS.into_iter().map(|(name, _)| name);
    names
        .filter(|name| enabled.split_whitespace().any(|word| word == *name))
        .collect()
}

fn is_writable(cgroup: &Path) -> bool {
    access(cgroup, Access::WRITE_OK).is_ok() && access(cgroup.join("cgroup.procs"), Access::WRITE_OK).is_ok()
}

#[cfg(test)]
mod tests {
    use sandkit_core::Spec;

    use super::*;

    /// Plain folders mock the kernel's, so that both versions are covered on any host.
    fn hierarchy(cgroups: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, delegated) in cgroups {
            let folder = root.path().join(path);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("cgroup.procs"), "").unwrap();
            fs::write(folder.join("cgroup.subtree_control"), delegated).unwrap();
        }
        root
    }

    fn planned(cgroups: &Cgroups, root: &Path) -> Vec<String> {
        let limits = Spec::new().memory(ByteSize::mib(64)).cpus(0.5).pids(20).get_limits();
        let planned = cgroups.plan(&"b-1".parse().unwrap(), &limits).cgroups;
        let lines = planned.iter().flat_map(|cgroup| {
            let path = cgroup.path.as_path().strip_prefix(root).unwrap().display();
            cgroup
                .settings
                .iter()
                .chain(&cgroup.optional_settings)
                .map(move |(file, value)| format!("{path}/{file}={value}"))
        });
        lines.collect()
    }

    #[test]
    fn v2_holds_on_to_the_controllers_of_the_ancestor_that_offers_most() {
        let root = hierarchy(&[
            ("", "cpu memory pids"),
            ("a", "cpuset cpu memory pids"),
            ("a/b", "memory"),
            ("a/b/own", ""),
        ]);
        let mounts = format!("30 1 0:26 / {} rw - cgroup2 cgroup2 rw", root.path().display());
        let cgroups = Cgroups::from_tables(&mounts, "0::/a/b/own");
        let expected = [
            "cgroup.subtree_control=+memory",
            "cgroup.subtree_control=+cpu",
            "cgroup.subtree_control=+pids",
            "sandbox/memory.max=67108864",
            "sandbox/cpu.max=50000 100000",
            "sandbox/pids.max=20",
            "sandbox/memory.swap.max=0",
        ];
        assert_eq!(
            planned(&cgroups, root.path()),
            expected.map(|setting| format!("a/sandkit-b-1/{setting}"))
        );
    }

    #[test]
    fn v1_nests_under_our_own_cgroup_and_refuses_what_is_not_mounted() {
        let root = hierarchy(&[("own", "")]);
        let mounts = format!(
            "30 1 0:26 /outer {} rw - cgroup cgroup rw,cpu,cpuacct",
            root.path().display()
        );
        let cgroups = Cgroups::from_tables(&mounts, "4:memory:/x\n2:cpu,cpuacct:/outer/own\n0::/");
        assert_eq!(
            planned(&cgroups, root.path()),
            [
                "own/sandkit-b-1/cpu.cfs_period_us=100000",
                "own/sandkit-b-1/cpu.cfs_quota_us=50000"
            ]
        );
        let declared = cgroups.declare_limits(Capabilities::default());
        assert_eq!(declared.iter().collect::<Vec<_>>(), [Capability::CpuLimit]);
        assert!(
            declared
                .fix_for(Capability::MemoryLimit)
                .unwrap()
                .contains("run as root")
        );
    }
}
