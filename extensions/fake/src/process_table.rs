//! The commands of one sandbox.

use std::collections::BTreeSet;

use sandkit_core::driver::ExecMode;
use sandkit_core::{Error, ErrorKind, ProcessId, ProcessInfo, Result};
use tokio::time::Instant;

use crate::process::ScriptedProcess;

/// How many ended commands from `start` a sandbox lists, as the contract says.
const MAX_LISTED_ENDED: usize = 64;

/// Every command that a sandbox has run. A command keeps its index for good.
#[derive(Clone, Default)]
pub(crate) struct ProcessTable {
    all: Vec<ScriptedProcess>,
    /// Kept apart, so that the cost of a call does not grow with the number of earlier commands.
    running: BTreeSet<usize>,
    entrypoint: Option<usize>,
    /// The commands before this index ran before a stop, and can no longer be looked up.
    first_known: usize,
}

impl ProcessTable {
    pub(crate) fn next_index(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn add(&mut self, process: ScriptedProcess) {
        if process.info.id == ProcessId::entrypoint() {
            self.entrypoint = Some(self.next_index());
        }
        self.running.insert(self.next_index());
        self.all.push(process);
    }

    pub(crate) fn get(&self, index: usize) -> &ScriptedProcess {
        &self.all[index]
    }

    pub(crate) fn update<T>(&mut self, index: usize, change: impl FnOnce(&mut ScriptedProcess) -> T) -> T {
        let result = change(&mut self.all[index]);
        if !self.all[index].is_running() {
            self.running.remove(&index);
        }
        result
    }

    pub(crate) fn update_running(&mut self, change: impl Fn(&mut ScriptedProcess)) {
        for index in self.running.clone() {
            self.update(index, &change);
        }
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = &ScriptedProcess> {
        self.running.iter().map(|index| &self.all[*index])
    }

    /// The process that has something to do soonest, and when.
    pub(crate) fn next_due(&self, is_frozen: bool) -> Option<(Instant, usize)> {
        let due = |index: &usize| Some((self.all[*index].due_at(is_frozen)?, *index));
        self.running.iter().filter_map(due).min()
    }

    pub(crate) fn find(&self, id: &ProcessId) -> Result<usize> {
        let index = if *id == ProcessId::entrypoint() {
            self.entrypoint
        } else {
            id.as_str().parse().ok()
        };
        index
            .filter(|index| (self.first_known..self.all.len()).contains(index))
            .ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no process {:?}", id.as_str())))
    }

    pub(crate) fn forget_all(&mut self) {
        self.first_known = self.all.len();
    }

    /// The running commands, the entry point, and the latest ended commands from `start`, oldest first.
    pub(crate) fn list(&self) -> Vec<ProcessInfo> {
        let known = self.first_known..self.all.len();
        let has_ended_in_background = |index: &usize| {
            let process = &self.all[*index];
            process.mode == ExecMode::Start && process.info.exit.is_some() && process.info.id != ProcessId::entrypoint()
        };
        let mut listed = self.running.clone();
        listed.extend(self.entrypoint.filter(|index| known.contains(index)));
        listed.extend(known.rev().filter(has_ended_in_background).take(MAX_LISTED_ENDED));
        listed.into_iter().map(|index| self.all[index].info.clone()).collect()
    }
}
