//! Reports the proxy's activity to observers, such as the audit log.

use std::sync::{Arc, Mutex};

use sandkit_core::record::Activity;
use sandkit_support::lock;

const MAX_BACKLOG: usize = 256;

/// Is told of each connection that is allowed, refused or closed.
pub type Observer = Arc<dyn Fn(Activity) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Observers {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    observers: Vec<Observer>,
    /// Activity that is kept for the first observer, because a restored sandbox may connect before its spawn returns.
    backlog: Vec<Activity>,
}

impl Observers {
    pub(crate) fn add(&self, observer: Observer) {
        let mut state = lock(&self.state);
        // The backlog is replayed under the lock, so that no newer activity can overtake it.
        for activity in std::mem::take(&mut state.backlog) {
            observer(activity);
        }
        state.observers.push(observer);
    }

    /// Calls the observers outside the lock, so that a slow one holds up no other connection.
    ///
    /// A connection's own reports stay in order, because the connection makes them one after another.
    pub(crate) fn report(&self, activity: Activity) {
        let observers = {
            let mut state = lock(&self.state);
            if state.observers.is_empty() {
                if state.backlog.len() < MAX_BACKLOG {
                    state.backlog.push(activity);
                }
                return;
            }
            state.observers.clone()
        };
        for observer in observers {
            observer(activity.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backlog_is_replayed_and_later_reports_hold_no_lock() {
        let observers = Arc::new(Observers::default());
        let activity = || Activity::allowed("a.test".to_owned(), 80, None);
        observers.report(activity());

        let (sender, was_unlocked) = std::sync::mpsc::channel();
        let observed = Arc::clone(&observers);
        observers.add(Arc::new(move |_| {
            sender.send(observed.state.try_lock().is_ok()).unwrap()
        }));
        observers.report(activity());
        assert_eq!(was_unlocked.try_iter().collect::<Vec<_>>(), [false, true]);
    }
}
