//! Finds where this user may make cgroups, v1 or v2, and words limits for them.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use sandkit_core::{ByteSize, Capabilities, Capability, Limits, SandboxId};
use sandkit_protocol::plan::{Cgroup, MemoryWatch};
use sandkit_protocol::wire::Raw;

const CPU_PERIOD_MICROS: f64 = 100_000.0;
/// A kernel that does not account for swap lacks these.
const V1_SWAP: &str = "memory.memsw.limit_in_bytes";
const V2_SWAP: &str = "memory.swap.max";
const CONTROLLERS: [(&str, Capability); 3] = [
    ("memory", Capability::MemoryLimit),
    ("cpu", Capability::CpuLimit),
    ("pids", Capability::ProcessLimit),
];

/// For each controller that can be had, the cgroup under which sandboxes get theirs.
#[derive(Debug, Default)]
pub struct Cgroups {
    parents: Vec<Parent>,
}

#[derive(Debug)]
struct Parent {
    controller: &'static str,
    path: PathBuf,
    unified: bool,
}

impl Cgroups {
    /// Looks at this process's cgroups. Changes nothing. Blocks.
    pub(super) fn probe() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        Self::from_tables(&read("/proc/self/mountinfo"), &read("/proc/self/cgroup"))
    }

    fn from_tables(mounts: &str, memberships: &str) -> Self {
        let names = CONTROLLERS.map(|(name, _)| name);
        // A v2 cgroup that holds processes cannot hand controllers down, so ours go under the
        // nearest ancestor that hands down the most.
        let unified = own_cgroup(mounts, memberships, None).and_then(|(root, own)| {
            let offers = own
                .ancestors()
                .take_while(|folder| folder.starts_with(&root))
                .filter(|folder| is_writable(folder))
                .map(|folder| {
                    let enabled = fs::read_to_string(folder.join("cgroup.subtree_control")).unwrap_or_default();
                    (
                        folder.to_owned(),
                        names
                            .into_iter()
                            .filter(|name| enabled.split_whitespace().any(|word| word == *name))
                            .collect::<Vec<_>>(),
                    )
                });
            offers.min_by_key(|(_, offered)| std::cmp::Reverse(offered.len()))
        });
        let parents = names.into_iter().filter_map(|controller| {
            match (own_cgroup(mounts, memberships, Some(controller)), &unified) {
                (Some((_, path)), _) => is_writable(&path).then_some(Parent {
                    controller,
                    path,
                    unified: false,
                }),
                (None, Some((path, offered))) if offered.contains(&controller) => Some(Parent {
                    controller,
                    path: path.clone(),
                    unified: true,
                }),
                _ => None,
            }
        });
        Self {
            parents: parents.collect(),
        }
    }

    /// Adds the limits that can be enforced to `capabilities`, and the fix for the others.
    pub fn declare(&self, capabilities: Capabilities) -> Capabilities {
        CONTROLLERS.into_iter().fold(capabilities, |capabilities, (controller, capability)| match self.parent(controller) {
            Some(_) => capabilities.with(capability),
            None => capabilities.without(
                capability,
                format!("this user cannot make a cgroup with the {controller} controller: run as root or under `systemd-run --user --scope`; in a container, move its processes to a child cgroup and write +{controller} to cgroup.subtree_control"),
            ),
        })
    }

    fn parent(&self, controller: &str) -> Option<&Parent> {
        self.parents.iter().find(|parent| parent.controller == controller)
    }

    /// The cgroups that enforce `limits`, and the file that will count out-of-memory kills.
    pub(super) fn plan(&self, id: &SandboxId, limits: &Limits) -> (Vec<Cgroup>, Option<Raw>) {
        let (mut cgroups, mut oom_counter) = (Vec::<Cgroup>::new(), None);
        for parent in &self.parents {
            let Some(settings) = self.settings(parent, limits) else {
                continue;
            };
            let path = parent.path.join(format!("sandkit-{id}"));
            if parent.controller == "memory" {
                oom_counter = Some(Raw::os(path.join(if parent.unified {
                    "memory.events"
                } else {
                    "memory.oom_control"
                })));
            }
            let known = cgroups.iter().position(|cgroup| cgroup.path.as_path() == path);
            let index = known.unwrap_or_else(|| {
                // Moving one thread through `tasks` avoids a global lock that costs milliseconds.
                let join_file = if parent.unified { "cgroup.procs" } else { "tasks" }.to_owned();
                cgroups.push(Cgroup {
                    path: Raw::os(path),
                    settings: Vec::new(),
                    optional_settings: Vec::new(),
                    join_file,
                });
                cgroups.len() - 1
            });
            for (file, value) in settings {
                let Cgroup {
                    settings,
                    optional_settings,
                    ..
                } = &mut cgroups[index];
                if [V1_SWAP, V2_SWAP].contains(&file) {
                    optional_settings
                } else {
                    settings
                }
                .push((file.to_owned(), value));
            }
        }
        (cgroups, oom_counter)
    }

    /// The same for a runtime with a kernel of its own, which limits processes itself and may use
    /// `allowance` besides the workload's memory. The cap is `margin` over both, which leaves time to kill a hog.
    pub fn plan_with_watch(
        &self,
        id: &SandboxId,
        limits: &Limits,
        allowance: u64,
        margin: u64,
    ) -> (Vec<Cgroup>, Option<Raw>, Option<MemoryWatch>) {
        let (limit, mut capped) = (limits.memory.map(ByteSize::as_u64), limits.clone());
        (capped.memory, capped.pids) = (
            limit.map(|limit| ByteSize::bytes(limit.saturating_add(allowance + margin))),
            None,
        );
        let (cgroups, oom_counter) = self.plan(id, &capped);
        let statistics = oom_counter
            .as_ref()
            .map(|counter| Raw::os(counter.as_path().with_file_name("memory.stat")));
        (
            cgroups,
            oom_counter,
            statistics.zip(limit).map(|(statistics, limit)| MemoryWatch {
                statistics,
                limit,
                allowance,
            }),
        )
    }

    fn settings(&self, parent: &Parent, limits: &Limits) -> Option<Vec<(&'static str, String)>> {
        let bytes = || limits.memory.map(|limit| limit.as_u64().to_string());
        let quota = || limits.cpus.map(|cores| format!("{:.0}", cores * CPU_PERIOD_MICROS));
        Some(match (parent.controller, parent.unified) {
            ("memory", true) => vec![("memory.max", bytes()?), (V2_SWAP, "0".into())],
            ("memory", false) => {
                vec![
                    ("memory.limit_in_bytes", bytes()?),
                    ("memory.swappiness", "0".into()),
                    (V1_SWAP, bytes()?),
                ]
            }
            ("cpu", true) => vec![("cpu.max", format!("{} {CPU_PERIOD_MICROS}", quota()?))],
            ("cpu", false) => {
                vec![
                    ("cpu.cfs_period_us", CPU_PERIOD_MICROS.to_string()),
                    ("cpu.cfs_quota_us", quota()?),
                ]
            }
            _ => vec![("pids.max", limits.pids?.to_string())],
        })
    }
}

fn is_writable(cgroup: &Path) -> bool {
    [cgroup, &cgroup.join("cgroup.procs")]
        .into_iter()
        .all(|path| access(path, Access::WRITE_OK).is_ok())
}

/// The mount point of the v1 hierarchy of `controller`, or of v2, and this process's cgroup in it.
fn own_cgroup(mounts: &str, memberships: &str, controller: Option<&str>) -> Option<(PathBuf, PathBuf)> {
    let has = |list: &str| list.split(',').any(|name| name == controller.unwrap_or(""));
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        has(controllers).then_some(Path::new(path))
    })?;
    mounts.lines().find_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let (mount, source): (Vec<_>, Vec<_>) = (mount.split(' ').collect(), source.split(' ').collect());
        let fits = match controller {
            Some(_) => *source.first()? == "cgroup" && has(source.get(2)?),
            None => *source.first()? == "cgroup2",
        };
        let (below_root, point) = (own.strip_prefix(mount.get(3)?).ok()?, Path::new(mount.get(4)?));
        fits.then(|| (point.to_owned(), point.join(below_root)))
    })
}

#[cfg(test)]
mod tests {
    use sandkit_core::Spec;

    use super::*;

    /// Plain folders stand in for the kernel's, so that both versions are covered on any host.
    fn hierarchy(cgroups: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, handed_down) in cgroups {
            let folder = root.path().join(path);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("cgroup.procs"), "").unwrap();
            fs::write(folder.join("cgroup.subtree_control"), handed_down).unwrap();
        }
        root
    }

    fn planned(cgroups: &Cgroups, root: &Path) -> Vec<String> {
        let limits = Spec::new().memory(ByteSize::mib(64)).cpus(0.5).pids(20).get_limits();
        let (planned, _) = cgroups.plan(&"b-1".parse().unwrap(), &limits);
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
    fn v2_uses_one_cgroup_under_the_ancestor_that_offers_most() {
        let root = hierarchy(&[
            ("", "cpu memory pids"),
            ("a", "cpuset cpu memory pids"),
            ("a/b", "memory"),
            ("a/b/own", ""),
        ]);
        let mounts = format!("30 1 0:26 / {} rw - cgroup2 cgroup2 rw", root.path().display());
        let cgroups = Cgroups::from_tables(&mounts, "0::/a/b/own");
        let expected = [
            "memory.max=67108864",
            "cpu.max=50000 100000",
            "pids.max=20",
            "memory.swap.max=0",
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
        let declared = cgroups.declare(Capabilities::default());
        assert_eq!(declared.iter().collect::<Vec<_>>(), [Capability::CpuLimit]);
        assert!(
            declared
                .fix_for(Capability::MemoryLimit)
                .unwrap()
                .contains("run as root")
        );
    }
}
