//! A compose project that is taken down when it is dropped.

use std::collections::BTreeMap;

use super::{Machine, json};

pub(crate) struct Project<'a> {
    machine: &'a Machine,
    pub(crate) group: String,
    /// Each service's sandbox, by name.
    pub(crate) ids: BTreeMap<String, String>,
    /// What `up` wrote to stderr.
    pub(crate) notes: String,
}

impl<'a> Project<'a> {
    pub(crate) fn up(machine: &'a Machine, flags: &str) -> Self {
        let output = machine.run(&format!("up --json {flags}"), None);
        let notes = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "up {flags}: {notes}");
        let mut printed = json(output.stdout);
        Self {
            machine,
            group: printed["group"].as_str().unwrap().to_owned(),
            ids: serde_json::from_value(printed["services"].take()).unwrap(),
            notes,
        }
    }

    pub(crate) fn exec(&self, service: &str, script: &str) -> String {
        self.machine.ok(&format!("exec {}", self.ids[service]), Some(script))
    }
}

impl Drop for Project<'_> {
    fn drop(&mut self) {
        self.machine.run(&format!("down {}", self.group), None);
    }
}
