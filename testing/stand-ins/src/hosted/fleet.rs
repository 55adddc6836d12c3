//! The machines and programs behind either stand-in. As on both services, output is taken whether or not anyone reads it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use sandkit::{Backend, Command, Event, Outcome, Process, Sandbox, SnapshotId, SnapshotKind, Spec};
use serde_json::Value;
use tokio::sync::watch;

/// How many programs that have ended a machine remembers.
const REMEMBERED: usize = 200;

pub struct Fleet {
    backend: Backend,
    pub(super) machines: Mutex<BTreeMap<String, Arc<Machine>>>,
    /// With what the service says of each.
    pub(super) snapshots: Mutex<BTreeMap<String, (SnapshotId, Value)>>,
    /// How much of each log is kept.
    pub retention: AtomicUsize,
    /// Changing it makes every token expire.
    pub epoch: AtomicUsize,
    numbers: AtomicUsize,
}

pub(super) struct Machine {
    pub(super) id: String,
    pub(super) sandbox: Sandbox,
    pub(super) started_at: SystemTime,
    /// `None` once it has stopped.
    pub(super) ends_at: watch::Sender<Option<SystemTime>>,
    /// What its service keeps about it.
    facts: Mutex<Value>,
    pub(super) programs: Mutex<Vec<Arc<Program>>>,
}

pub(super) struct Program {
    pub(super) id: String,
    /// The request that started it.
    pub(super) request: Value,
    pub(super) process: Process,
    pub(super) log: watch::Sender<Log>,
    /// How much input it has been given.
    pub(super) written: tokio::sync::Mutex<usize>,
}

#[derive(Default)]
pub(super) struct Log {
    pub(super) frames: VecDeque<(&'static str, Bytes)>,
    pub(super) evicted: usize,
    size: usize,
    /// The inner `None` is for a machine that stopped.
    pub(super) end: Option<Option<Outcome>>,
}

pub(super) enum Logged {
    /// With its number, from 1.
    Frame(usize, &'static str, Bytes),
    /// The frames up to this one are lost.
    Gap(usize),
    End(Option<Outcome>),
}

impl Fleet {
    pub(super) async fn new() -> Arc<Self> {
        let (machines, snapshots, epoch, numbers) = Default::default();
        let backend = sandkit::open("docker").await.unwrap();
        Arc::new(Self {
            backend,
            machines,
            snapshots,
            retention: usize::MAX.into(),
            epoch,
            numbers,
        })
    }

    pub(super) fn fresh(&self, prefix: &str) -> String {
        format!("{prefix}_{:08}", self.numbers.fetch_add(1, Ordering::Relaxed))
    }

    pub(super) fn get(&self, id: &str) -> Option<Arc<Machine>> {
        self.machines.lock().unwrap().get(id).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Machine>> {
        self.machines.lock().unwrap().values().cloned().collect()
    }

    /// `None` if there is no such snapshot.
    pub(super) async fn create(
        &self,
        id: String,
        from: Option<&str>,
        lasts: Duration,
        facts: Value,
    ) -> Option<Arc<Machine>> {
        let spec = match from {
            Some(snapshot) => Spec::snapshot(self.snapshots.lock().unwrap().get(snapshot)?.0.clone()),
            None => Spec::image(super::super::provided("SANDKIT_TEST_IMAGE"))
                .workdir("/")
                .allow_privilege_escalation(),
        };
        let (sandbox, started_at) = (self.backend.spawn(spec).await.unwrap(), SystemTime::now());
        let (ends_at, programs) = (watch::Sender::new(Some(started_at + lasts)), Mutex::default());
        let machine = Arc::new(Machine {
            id: id.clone(),
            sandbox,
            started_at,
            ends_at,
            facts: facts.into(),
            programs,
        });
        self.machines.lock().unwrap().insert(id, Arc::clone(&machine));
        tokio::spawn(Arc::clone(&machine).stop_in_time());
        Some(machine)
    }

    pub(super) async fn delete(&self, machine: &Machine) {
        self.machines.lock().unwrap().remove(&machine.id);
        machine.stop().await;
    }

    pub(super) async fn save(&self, machine: &Machine, id: String, facts: Value) {
        let snapshot = machine.sandbox.snapshot(SnapshotKind::Files).await.unwrap();
        self.snapshots.lock().unwrap().insert(id, (snapshot.id, facts));
    }

    pub(super) async fn discard(&self, id: &str) -> Option<Value> {
        let (snapshot, facts) = self.snapshots.lock().unwrap().remove(id)?;
        self.backend.delete_snapshot(&snapshot).await.unwrap();
        Some(facts)
    }

    /// Deletes everything, and returns how many machines and snapshots there were.
    pub async fn empty(&self) -> (usize, usize) {
        let (machines, snapshots) = (
            self.all(),
            self.snapshots.lock().unwrap().keys().cloned().collect::<Vec<_>>(),
        );
        for machine in &machines {
            self.delete(machine).await;
        }
        for snapshot in &snapshots {
            self.discard(snapshot).await;
        }
        (machines.len(), snapshots.len())
    }

    /// `None` if the machine has stopped.
    pub(super) async fn start(&self, machine: &Machine, request: &Value, command: Command) -> Option<Arc<Program>> {
        let variables = request["env"].as_object().into_iter().flatten();
        let command = variables.fold(command, |command, (name, value)| {
            command.env(name, value.as_str().unwrap())
        });
        let process = machine
            .sandbox
            .start(request["cwd"].as_str().into_iter().fold(command, Command::cwd))
            .await
            .ok()?;
        let (mut events, retention) = (process.output(), self.retention.load(Ordering::Relaxed));
        let (log, written) = Default::default();
        let program = Arc::new(Program {
            id: self.fresh("cmd"),
            request: request.clone(),
            process,
            log,
            written,
        });
        let mut programs = machine.programs.lock().unwrap();
        let mut surplus = programs.len().saturating_sub(REMEMBERED);
        programs.retain(|old| {
            surplus == 0 || old.end().is_none() || {
                surplus -= 1;
                false
            }
        });
        programs.push(Arc::clone(&program));
        let logged = Arc::clone(&program);
        tokio::spawn(async move {
            let end = loop {
                match events.next().await {
                    Some(Ok(Event::Stdout(data))) => logged.log.send_modify(|log| log.push("stdout", data, retention)),
                    Some(Ok(Event::Stderr(data))) => logged.log.send_modify(|log| log.push("stderr", data, retention)),
                    Some(Ok(Event::Exit(exit))) => break Some(exit.outcome),
                    _ => break None,
                }
            };
            logged.log.send_modify(|log| log.end = Some(end));
        });
        Some(program)
    }
}

impl Machine {
    pub(super) fn facts(&self) -> MutexGuard<'_, Value> {
        self.facts.lock().unwrap()
    }

    pub(super) fn end(&self) -> Option<SystemTime> {
        *self.ends_at.borrow()
    }

    pub(super) fn move_end(&self, to: impl FnOnce(SystemTime) -> SystemTime) {
        self.ends_at.send_modify(|end| *end = end.map(to));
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
        self.ends_at.send_replace(None);
        self.sandbox.teardown().await.unwrap();
    }

    async fn stop_in_time(self: Arc<Self>) {
        let mut changes = self.ends_at.subscribe();
        while let Some(end) = self.end() {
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

    /// Its log from the start, to its end.
    pub(super) fn follow(&self) -> impl Stream<Item = Logged> + use<> {
        let items = stream::unfold((self.log.subscribe(), Some(0)), async |(mut changes, seen)| {
            let seen = seen?;
            let log = changes
                .wait_for(|log| log.evicted + log.frames.len() > seen || log.end.is_some())
                .await
                .ok()?;
            let (item, seen) = match seen.checked_sub(log.evicted).map(|index| log.frames.get(index)) {
                None => (Logged::Gap(log.evicted), Some(log.evicted)),
                Some(Some((channel, data))) => (Logged::Frame(seen + 1, channel, data.clone()), Some(seen + 1)),
                Some(None) => (Logged::End(log.end?), None),
            };
            drop(log);
            Some((item, (changes, seen)))
        });
        items.boxed()
    }
}
