//! Finds the reply to a command.

use std::sync::{Arc, Mutex};

use sandkit_core::{Error, ErrorKind};
use sandkit_support::lock;

use crate::{Pattern, Reply, SeenCommand, SeenSandbox};

type Responder = dyn FnMut(&SeenCommand, &SeenSandbox) -> Reply + Send;

pub(crate) struct Rule {
    pattern: Pattern,
    responder: Mutex<Box<Responder>>,
}

impl Rule {
    pub(crate) fn reply(&self, command: &SeenCommand, sandbox: &SeenSandbox) -> Reply {
        lock(&self.responder)(command, sandbox)
    }
}

/// The rules, in the order in which they were added.
#[derive(Default)]
pub(crate) struct Rules(Mutex<Vec<Arc<Rule>>>);

impl Rules {
    pub(crate) fn add(&self, pattern: Pattern, responder: Box<Responder>) {
        let responder = Mutex::new(responder);
        lock(&self.0).push(Arc::new(Rule { pattern, responder }));
    }

    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }

    pub(crate) fn first_match(&self, command: &SeenCommand) -> Option<Arc<Rule>> {
        // A predicate may call the fake, so it runs without the lock.
        let rules = lock(&self.0).clone();
        rules.into_iter().find(|rule| rule.pattern.matches(command))
    }

    /// The error for a command that no rule matches.
    pub(crate) fn no_match_error(&self, command: &SeenCommand) -> Error {
        let rules = lock(&self.0);
        let mut message = format!("no rule matches the command {:?}\n  rules:", command.line);
        if rules.is_empty() {
            message.push_str(" none");
        }
        for rule in rules.iter() {
            message.push_str(&format!("\n    {:?}", rule.pattern));
        }
        let fix = format!("add a rule, such as `fake.on({:?}, Reply::success())`", command.line);
        Error::new(ErrorKind::Other, message).with_fix(fix)
    }
}
