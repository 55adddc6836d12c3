//! The VMs and programs of a mock server. As on both services, output is buffered whether or not anyone reads it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use sandkit::{
    Backend, ByteSize, Capability, Command, Event, Outcome, Process, Sandbox, SnapshotId, SnapshotKind, Spec,
};
use serde_json::Value;
use tokio::sync::watch;

use crate::plan::{Limiter, Plan};

/// When a VM has more programs than this, it forgets the oldest ones that have exited.
const MAX_REMEMBERED_PROGRAMS: usize = 200;

/// A mock server's state: its VMs and snapshots.
pub struct Fleet {
    backend: Backend,
    pub(super) vms: Mutex<BTreeMap<String, Arc<MockVm>>>,
    /// Each snapshot's id on the local backend and its JSON in the service's API, by the service's id.
    pub(super) snapshots: Mutex<BTreeMap<String, (SnapshotId, Value)>>,
    /// How many bytes of each program's log are kept.
    pub retention: AtomicUsize,
    /// Part of every access token, so changing this number makes all tokens expire.
    pub epoch: AtomicUsize,
    /// The body with which each idempotency key first came.
    pub(super) first_bodies: Mutex<BTreeMap<String, Value>>,
    next_id: AtomicUsize,
    limiter: Limiter,
}

pub(super) struct MockVm {
    pub(super) id: String,
    pub(super) sandbox: Sandbox,
    pub(super) started_at: SystemTime,
    /// When the VM will stop, or `None` once the VM has stopped.
    pub(super) deadline: watch::Sender<Option<SystemTime>>,
    /// The service's own data about the VM, such as its labels and network policy.
    metadata: Mutex<Value>,
    pub(super) programs: Mutex<Vec<Arc<Program>>>,
}

pub(super) struct Program {
    pub(super) id: String,
    /// The body of the request that started the program.
    pub(super) request: Value,
    pub(super) process: Process,
    pub(super) log: watch::Sender<Log>,
    /// How many bytes have been written to the program's stdin.
    pub(super) stdin_bytes: tokio::sync::Mutex<usize>,
}

#[derive(Default)]
pub(super) struct Log {
    pub(super) frames: VecDeque<(&'static str, Bytes)>,
    pub(super) evicted: usize,
    size: usize,
    /// `None` while the program runs, and `Some(None)` if its VM stopped first.
    pub(super) end: Option<Option<Outcome>>,
}

pub(super) enum LogItem {
    /// A chunk of output: its number counted from 1, its stream's name, and its data.
    Frame(usize, &'static str, Bytes),
    /// The frames up to and including this number were evicted.
    Gap(usize),
    End(Option<Outcome>),
}

impl Fleet {
    pub(super) async fn new(backend: &str) -> Arc<Self> {
        let (vms, snapshots, epoch, next_id) = Default::default();
        let backend = sandkit::open(backend).await.unwrap();
        Arc::new(Self {
            backend,
            vms,
            snapshots,
            retention: usize::MAX.into(),
            epoch,
            next_id,
            first_bodies: Mutex::default(),
            limiter: Limiter::default(),
        })
    }

    pub fn limit_creations(&self, plan: Plan) {
        self.limiter.set_plan(plan);
    }

    /// Admits a creation that uses `cost` of the plan's quota, or says in how many seconds to come back.
    pub(super) fn admit(&self, cost: u32) -> Result<(), u64> {
        let running = self.all().iter().filter(|vm| vm.deadline().is_some()).count();
        self.limiter.admit(cost, running)
    }

    pub(super) fn new_id(&self, prefix: &str) -> String {
        format!("{prefix}_{:08}", self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    pub(super) fn get(&self, id: &str) -> Option<Arc<MockVm>> {
        self.vms.lock().unwrap().get(id).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<MockVm>> {
        self.vms.lock().unwrap().values().cloned().collect()
    }

    /// Creates a VM. Returns `None` if the snapshot to start from does not exist.
    ///
    /// The VM is limited to the `memory_mib` and `cpus` in `metadata`, if it has those and the backend has limits.
    pub(super) async fn create(
        &self,
        id: String,
        snapshot_id: Option<&str>,
        time_to_live: Duration,
        metadata: Value,
    ) -> Option<Arc<MockVm>> {
        let fresh = Spec::image(super::super::provided("SANDKIT_TEST_IMAGE")).workdir("/");
        let mut spec = match snapshot_id {
            Some(snapshot) => Spec::snapshot(self.snapshots.lock().unwrap().get(snapshot)?.0.clone()),
            None if self.backend.capabilities().supports(Capability::PrivilegeEscalation) => {
                fresh.allow_privilege_escalation()
            }
            None => fresh,
        };
        if self.backend.capabilities().supports(Capability::Sizing) {
            if let Some(memory_mib) = metadata["memory_mib"].as_u64() {
                spec = spec.memory(ByteSize::mib(memory_mib));
            }
            if let Some(cpus) = metadata["cpus"].as_f64() {
                // Docker refuses more than the host has.
                let host_cpus = u32::try_from(std::thread::available_parallelism().unwrap().get()).unwrap();
                spec = spec.cpus(cpus.min(host_cpus.into()));
            }
        }
        let (sandbox, started_at) = (self.backend.spawn(spec).await.unwrap(), SystemTime::now());
        let (deadline, programs) = (watch::Sender::new(Some(started_at + time_to_live)), Mutex::default());
        let vm = Arc::new(MockVm {
            id: id.clone(),
            sandbox,
            started_at,
            deadline,
            metadata: metadata.into(),
            programs,
        });
        self.vms.lock().unwrap().insert(id, Arc::clone(&vm));
        tokio::spawn(Arc::clone(&vm).stop_at_deadline());
        Some(vm)
    }

    pub(super) async fn delete(&self, vm: &MockVm) {
        self.vms.lock().unwrap().remove(&vm.id);
        vm.stop().await;
    }

    pub(super) async fn save_snapshot(&self, vm: &MockVm, id: String, metadata: Value) {
        let snapshot = vm.sandbox.snapshot(SnapshotKind::Files).await.unwrap();
        self.snapshots.lock().unwrap().insert(id, (snapshot.id, metadata));
    }

    pub(super) async fn delete_snapshot(&self, id: &str) -> Option<Value> {
        let (snapshot, metadata) = self.snapshots.lock().unwrap().remove(id)?;
        self.backend.delete_snapshot(&snapshot).await.unwrap();
        Some(metadata)
    }

    /// Deletes everything, and returns how many VMs and snapshots there were.
    pub async fn empty(&self) -> (usize, usize) {
        let (vms, snapshots) = (
            self.all(),
            self.snapshots.lock().unwrap().keys().cloned().collect::<Vec<_>>(),
        );
        for vm in &vms {
            self.delete(vm).await;
        }
        for snapshot in &snapshots {
            self.delete_snapshot(snapshot).await;
        }
        (vms.len(), snapshots.len())
    }

    /// Starts a program, and a task that logs its output. Returns `None` if the VM has stopped.
    pub(super) async fn start(&self, vm: &MockVm, request: &Value, command: Command) -> Option<Arc<Program>> {
        let variables = request["env"].as_object().into_iter().flatten();
        let command = variables.fold(command, |command, (name, value)| {
            command.env(name, value.as_str().unwrap())
        });
        let process = vm
            .sandbox
            .start(request["cwd"].as_str().into_iter().fold(command, Command::cwd))
            .await
            .ok()?;
        let (mut events, retention) = (process.output(), self.retention.load(Ordering::Relaxed));
        let (log, stdin_bytes) = Default::default();
        let program = Arc::new(Program {
            id: self.new_id("cmd"),
            request: request.clone(),
            process,
            log,
            stdin_bytes,
        });
        let mut programs = vm.programs.lock().unwrap();
        let mut excess = programs.len().saturating_sub(MAX_REMEMBERED_PROGRAMS);
        programs.retain(|old| {
            excess == 0 || old.end().is_none() || {
                excess -= 1;
                false
            }
        });
        programs.push(Arc::clone(&program));
        let logging_program = Arc::clone(&program);
        tokio::spawn(async move {
            let end = loop {
                match events.next().await {
                    Some(Ok(Event::Stdout(data))) => logging_program
                        .log
                        .send_modify(|log| log.push("stdout", data, retention)),
                    Some(Ok(Event::Stderr(data))) => logging_program
                        .log
                        .send_modify(|log| log.push("stderr", data, retention)),
                    Some(Ok(Event::Exit(exit))) => break Some(exit.outcome),
                    _ => break None,
                }
            };
            logging_program.log.send_modify(|log| log.end = Some(end));
        });
        Some(program)
    }
}

impl MockVm {
    pub(super) fn metadata(&self) -> MutexGuard<'_, Value> {
        self.metadata.lock().unwrap()
    }

    pub(super) fn deadline(&self) -> Option<SystemTime> {
        *self.deadline.borrow()
    }

    pub(super) fn move_deadline(&self, to: impl FnOnce(SystemTime) -> SystemTime) {
        self.deadline.send_modify(|end| *end = end.map(to));
    }

    pub(super) fn program(&self, id: &str) -> Option<Arc<Program>> {
        self.programs
            .lock()
            .unwrap()
            .iter()
            .find(|program| program.id == id)
            .cloned()
    }

    pub(super) async fn stop(&self) {
        self.deadline.send_replace(None);
        self.sandbox.teardown().await.unwrap();
    }

    async fn stop_at_deadline(self: Arc<Self>) {
        let mut changes = self.deadline.subscribe();
        while let Some(end) = self.deadline() {
            let Ok(left) = end.duration_since(SystemTime::now()) else {
                return self.stop().await;
            };
            tokio::time::timeout(left, changes.changed()).await.ok();
        }
    }
}

impl Log {
    fn push(&mut self, channel: &'static str, data: Bytes, retention: usize) {
        self.size += data.len();
        self.frames.push_back((channel, data));
        while self.size > retention {
            (self.size, self.evicted) = (self.size - self.frames.pop_front().unwrap().1.len(), self.evicted + 1);
        }
    }
}

impl Program {
    pub(super) fn end(&self) -> Option<Option<Outcome>> {
        self.log.borrow().end
    }

    pub(super) async fn wait(&self) {
        self.log.subscribe().wait_for(|log| log.end.is_some()).await.unwrap();
    }

    /// Streams the program's log from its start until the program ends.
    pub(super) fn follow(&self) -> impl Stream<Item = LogItem> + use<> {
        let items = stream::unfold((self.log.subscribe(), Some(0)), async |(mut changes, seen)| {
            let seen = seen?;
            let log = changes
                .wait_for(|log| log.evicted + log.frames.len() > seen || log.end.is_some())
                .await
                .ok()?;
            let (item, seen) = match seen.checked_sub(log.evicted).map(|index| log.frames.get(index)) {
                None => (LogItem::Gap(log.evicted), Some(log.evicted)),
                Some(Some((channel, data))) => (LogItem::Frame(seen + 1, channel, data.clone()), Some(seen + 1)),
                Some(None) => (LogItem::End(log.end?), None),
            };
            drop(log);
            Some((item, (changes, seen)))
        });
        items.boxed()
    }
}
